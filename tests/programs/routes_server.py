"""A server whose routes leak, fail, or answer in odd ways. It writes each request to a file.

Its arguments are a port, and for TLS a file with a certificate and its key.
"""

import ctypes
import json
import ssl
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

libc = ctypes.CDLL(None)
WHOLE = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n"
HINT = b"HTTP/1.1 103 Early Hints\r\nLink: </a.css>\r\n\r\n"
REPLIES = {
    "/fine": [WHOLE],
    "/leaky": [WHOLE],
    "/items": [WHOLE],
    "/short": [WHOLE[:-1]],
    "/broken-stream": [CHUNKED],
    "/stream": [CHUNKED, b"2\r\nok\r\n", b"0\r\n\r\n"],
    "/hinted": [HINT, WHOLE],
    "/hinted-failure": [HINT, WHOLE.replace(b"200 OK", b"500 No")],
    "/babble": [b"my password is swordfish\r\n\r\n"],
    "/silent": [],
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with open("received.jsonl", "a") as file:
            request = [self.command, self.path, dict(self.headers), body.decode("latin-1")]
            print(json.dumps(request), file=file)
        print(self.path, self.headers.get("Cookie"))
        route = "/" + self.path.partition("?")[0].split("/")[1]
        if route == "/leaky":
            libc.malloc(400)
        for number, part in enumerate(REPLIES.get(route, [WHOLE.replace(b"200 OK", b"404 No")])):
            time.sleep(0.02 * bool(number))
            self.wfile.write(part)

    do_POST = do_PUT = do_GET  # noqa: N815


class Server(HTTPServer):
    request_queue_size = 64


server = Server(("127.0.0.1", int(sys.argv[1])), Handler)
if sys.argv[2:]:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(sys.argv[2])
    server.socket = context.wrap_socket(server.socket, server_side=True)
server.serve_forever()
