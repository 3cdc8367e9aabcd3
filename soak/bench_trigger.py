"""Times the search for three guilty lines in 1,000, on a server that answers 200 a second."""

import argparse
import json
import random
import socket
import sys
import tempfile
import time
from pathlib import Path

from leakhunt._internal.options.soak import RunOptions
from leakhunt._internal.session.listener import Listener, Progress
from leakhunt._internal.workflows.run import run

_LINES, _GUILTY = 1000, 3
# With four requests in flight, this pause makes about 200 a second.
_SERVER = """
import ctypes, json, sys, time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        if json.loads(self.rfile.read(int(self.headers["Content-Length"])))["leaks"]:
            libc.malloc(3000)
        time.sleep(0.0185)
        self.send_response_only(204)
        self.end_headers()

libc = ctypes.CDLL(None)
ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


class _SearchClock(Listener):
    began = 0.0

    def on_progress(self, progress: Progress) -> None:
        if progress.activity == "looking for the inputs that leak" and not self.began:
            self.began = time.monotonic()


def _measure(folder: Path, seed: int, routes: int) -> str:
    guilty = sorted(random.Random(seed).sample(range(1, _LINES + 1), _GUILTY))
    with (folder / "traffic.jsonl").open("w") as file:
        for line in range(1, _LINES + 1):
            request = {"path": f"/{line % routes}", "json": {"leaks": line in guilty}}
            print(json.dumps(request), file=file)
    (folder / "server.py").write_text(_SERVER)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = RunOptions(
        command=(sys.executable, str(folder / "server.py"), str(port)),
        urls=(f"http://127.0.0.1:{port}",),
        request_files=(folder / "traffic.jsonl",),
        out=folder / "run",
        logs_output=True,
    )
    result = run(options, clock := _SearchClock()).result
    assert clock.began, "The run never said that its search had begun."
    seconds, (command,) = time.monotonic() - clock.began, result.commands
    triggers = [it.trigger for each in result.runs for it in each.findings if it.trigger]
    is_right = [([it.line for it in each.inputs], each.is_complete) for each in triggers]
    assert command.requests is not None
    passes = seconds * command.requests.per_second / _LINES
    return (
        f"{routes} routes, {command.requests.per_second:.0f} a second: "
        f"{'right' if is_right == [(guilty, True)] else 'WRONG'} in {seconds:.0f} s, "
        f"as long as {passes:.1f} passes over the file"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=4)
    for seed in range(parser.parse_args().seeds):
        with tempfile.TemporaryDirectory() as folder:
            print(_measure(Path(folder), seed, routes=(1, 3)[seed % 2]), flush=True)


if __name__ == "__main__":
    main()
