"""A stand-in for djl_python, which is on no index: only what the tests' models and leakhunt call.

To run the same tests against the real one, set LEAKHUNT_TEST_DJL to the folder that holds it.
"""

import io
import json

import numpy as np

from . import np_util  # noqa: F401  (the real package imports it, and leakhunt counts on that)


def _number(value, width):
    return value.to_bytes(width, "big", signed=True)


def _sized(data):
    data = data.encode() if isinstance(data, str) else data
    return _number(len(data), 4) + data


class _Parts(list):
    def get_keys(self):
        return [key for key, _ in self]

    def get_values(self):
        return [value for _, value in self]


class Input:
    def __init__(self):
        self.properties, self.content = {}, _Parts()

    def read(self, connection):
        def take(width):
            return int.from_bytes(connection.recv(width), "big")

        def pairs():
            return [
                (connection.recv(take(4)).decode(), bytearray(connection.recv(take(4))))
                for _ in range(take(2))
            ]

        self.properties.update((name, value.decode()) for name, value in pairs())
        self.content.extend(pairs())

    def get_properties(self):
        return self.properties

    def is_empty(self):
        return not self.content

    def is_batch(self):
        return "batch_size" in self.properties

    def get_batches(self):
        if not self.is_batch():
            return [self]
        items = [Input() for _ in range(int(self.properties["batch_size"]))]
        for index, item in enumerate(items):
            prefix = f"batch_{index:03}."
            for name in filter(lambda each: each.startswith(prefix), self.properties):
                item.properties[name.removeprefix(prefix)] = self.properties[name]
            item.content.append(("data", dict(self.content)[prefix + "data"]))
        return items

    def get_as_bytes(self):
        return dict(self.content)["data"]

    def get_as_json(self):
        return json.loads(self.get_as_bytes())


class Output:
    def __init__(self, code=200, message="OK"):
        self.code, self.message, self.content = code, message, _Parts()
        self.stream_content = self._finalizer = None

    def add(self, value, batch_index=None):
        key = None if batch_index is None else f"batch_{batch_index}."
        self.content.append((key, value.encode() if isinstance(value, str) else value))
        return self

    def add_as_json(self, value, batch_index=None):
        return self.add(json.dumps(value, allow_nan=False), batch_index)

    def add_as_npz(self, arrays):
        file = io.BytesIO()
        np.savez(file, *arrays)
        return self.add(file.getvalue())

    def error(self, text, code=424):
        self.code = code
        return self.add_as_json({"error": text})

    def add_stream_content(self, chunks):
        self.stream_content = chunks
        return self

    def finalize(self, function, *arguments):
        self._finalizer = function, arguments
        return self

    def execute_finalize(self):
        if self._finalizer:
            self._finalizer[0](*self._finalizer[1])

    @staticmethod
    def binary_encode(fields):
        pairs = (_sized(name) + _sized(str(value)) for name, value in fields.items())
        return _number(len(fields), 2) + b"".join(pairs)

    def send(self, connection):
        connection.sendall(_number(self.code, 2) + _sized(self.message))
        if self.stream_content is None:
            return
        complaint = ""
        try:
            for chunk in self.stream_content:
                connection.sendall(b"\1" + _sized(json.dumps({"outputs": chunk}) + "\n"))
        except Exception as error:
            complaint = str(error)
        connection.sendall(b"\0" + _sized(complaint))
