"""usage: PORT LEAKED_BYTES REQUESTS_PER_WORKER. Two workers; each is replaced when it is done."""

import ctypes
import os
import signal
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

PORT, LEAKED_BYTES, REQUESTS_PER_WORKER = map(int, sys.argv[1:])
libc = ctypes.CDLL(None)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if body == b'"crash"':
            os.abort()
        if body == b'"hang"':
            signal.pause()
        if LEAKED_BYTES:
            libc.malloc(LEAKED_BYTES)
        is_allowed = self.headers["Authorization"] in (None, "Bearer open-sesame")
        status = {b'"bad"': 500, b'"moved"': 302}.get(body, 200) if is_allowed else 403
        self.send_response(status if self.path.startswith("/predict") else 404)
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    def log_message(self, *_):
        print(self.path, self.headers["Authorization"])


def start_worker():
    if os.fork() == 0:
        if os.geteuid() == 0:
            os.setuid(65534)  # as real servers do
        start_up = [bytes(100) for _ in range(2000)]
        for _ in range(REQUESTS_PER_WORKER):
            server.handle_request()
        os._exit(not start_up)


signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
server = HTTPServer(("127.0.0.1", PORT), Handler)
start_worker()
while True:
    start_worker()
    os.wait()
