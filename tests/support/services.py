"""One service, with three routes, in each of several frameworks."""

import json
import sys

from places import PROGRAMS

FOLDER = PROGRAMS / "services"
PATHS = ("/embed", "/classify", "/models/7/rerank")
_GUNICORN = "-m gunicorn --no-control-socket --bind 127.0.0.1:{port}"
_UVICORN = "-m uvicorn --log-level critical --port {port}"
_COMMANDS = {
    "fastapi": f"{_UVICORN} with_fastapi:app",
    "starlette": f"{_UVICORN} with_starlette:app",
    "flask": f"{_GUNICORN} --workers 2 --threads 2 with_flask:app",
    "recycled flask": f"{_GUNICORN} --workers 2 --max-requests 400 --preload with_flask:app",
    "django": f"{_GUNICORN} with_django:app",
    "aiohttp": f"{_GUNICORN} --worker-class aiohttp.GunicornWebWorker with_aiohttp:app",
    "grpc": "-m with_grpc {port} sync",
    "async grpc": "-m with_grpc {port} async",
}


def flags_to_serve(framework, port, fault="native"):
    """The end of a `leakhunt run` command."""
    command = _COMMANDS[framework].format(port=port).split()
    return (
        "--env",
        f"PYTHONPATH={FOLDER}",
        "--env",
        f"FAULT={fault}",
        "--",
        sys.executable,
        *command,
    )


def write_traffic(path):
    """Every route gets long texts. Those of the third are on lines 15, 30 and 45."""
    with path.open("w") as file:
        for line in range(1, 61):
            text = "word " * (150 if line % 15 in (0, 1, 2) and 10 < line < 50 else line)
            text += "!" * (line == 30)
            print(json.dumps({"path": PATHS[(line - 1) % 3], "json": {"text": text}}), file=file)
