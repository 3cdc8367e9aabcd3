"""The manual's server. As a program, it takes its port from the environment."""

import os
from wsgiref.simple_server import make_server


def app(request, start_response):
    body = request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
    start_response("200 OK", [])
    return [body]


if __name__ == "__main__":
    make_server("127.0.0.1", int(os.environ["PORT"]), app).serve_forever()
