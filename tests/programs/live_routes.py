"""A Flask service of which one route leaks."""

import flask

app = flask.Flask(__name__)
KEPT = []


def make(size):
    return bytes(size)


@app.get("/keeps")
def keeps():
    KEPT.append(make(20_000))
    return "done"


@app.get("/forgets")
def forgets():
    make(20_000)
    return "done"


print("up", flush=True)
