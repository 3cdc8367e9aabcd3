"""Serves a small torch encoder from a thread for each request, on the port that it is given."""

import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from framework_loops import torch_encoder

encode = torch_encoder()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        encode(len(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


if __name__ == "__main__":
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
