# /// script
# dependencies = ["protobuf"]
# ///
"""The manual's `scenario.py`. Some releases of protobuf leak in it."""

from google.protobuf.descriptor_pb2 import FileDescriptorProto

PARAMS = {"batch": 1}


def setup():
    return FileDescriptorProto(name="reply")


def preprocess(message, i):
    return PARAMS["batch"]


def infer(message, batch):
    return [message.options.ByteSize() for _ in range(batch)]


def postprocess(message, sizes):
    return sum(sizes)
