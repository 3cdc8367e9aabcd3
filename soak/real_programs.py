"""The commands of real programs that the benchmarks run under `leakhunt run`."""

import json
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
from framework_environments import JAX, WITH_TRANSFORMERS, python_with

from leakhunt._internal.store.folder import MONITOR_PID

SOAK = Path(__file__).resolve().parent
START_SECONDS = 300
BODIES = [{"text": "a word " * count} for count in range(2, 16)]
NAMES = ("torch", "transformers", "jax", "FastAPI", "JVM")


@dataclass(frozen=True)
class Program:
    command: list[str]
    port: int | None = None  # if it is a server

    def traffic_flags(self, scratch: Path) -> list[str]:
        if self.port is None:
            return []
        requests = scratch / "requests.jsonl"
        lines = (json.dumps({"path": "/embed", "json": body}) for body in BODIES)
        requests.write_text("\n".join(lines))
        return ["--url", f"http://127.0.0.1:{self.port}", "--requests", str(requests)]


def environment(leaks: bool) -> dict[str, str]:
    quiet = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    leak = {"LEAK": "1", "SERVER_LEAK_BYTES": "64"} if leaks else {}
    return quiet | leak | {"PYTHONPATH": f"{SOAK}:{SOAK.parent}/scenarios"}


def with_helpers(process: psutil.Process, folder: Path) -> list[psutil.Process]:
    """Return a process, its descendants, and the judge of a monitor's folder, which is none."""
    judge = folder / MONITOR_PID
    judges = [psutil.Process(int(judge.read_text()))] if judge.exists() else []
    return [process, *process.children(recursive=True), *judges]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port: int = listener.getsockname()[1]
        return port


def fastapi_server(workers: int = 0) -> Program:
    """Serve MiniLM from one process, or from workers under gunicorn."""
    port = free_port()
    server = ["uvicorn", "--port", str(port), "--no-access-log"]
    if workers:
        server = ["gunicorn", "-w", str(workers), "-k", "uvicorn_worker.UvicornWorker"]
        server += ["-b", f"127.0.0.1:{port}", "--timeout", str(START_SECONDS)]
    return Program([sys.executable, "-m", *server, "embedding_server:app"], port)


def torch_server() -> Program:
    python, port = python_with(*WITH_TRANSFORMERS), free_port()
    return Program([python, str(SOAK / "torch_server.py"), str(port)], port)


def jvm_server(scratch: Path) -> Program:
    subprocess.run(["javac", "-d", scratch, SOAK / "EmbeddingService.java"], check=True)
    port, flags = free_port(), ["-Xmx256m", "-Dsun.net.httpserver.nodelay=true"]
    return Program(["java", *flags, "-cp", str(scratch), "EmbeddingService", str(port)], port)


def program(name: str, scratch: Path) -> Program:
    if name == "FastAPI":
        return fastapi_server()
    if name == "JVM":
        return jvm_server(scratch)
    python = python_with(JAX) if name == "jax" else python_with(*WITH_TRANSFORMERS)
    return Program([python, str(SOAK / "framework_loops.py"), name])
