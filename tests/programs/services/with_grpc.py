"""Its arguments are a port, and `sync` or `async`."""

import asyncio
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
from work import tokenise


def method(is_rerank):
    def serve(text, _):
        return b"%d" % tokenise(text, is_rerank)

    return grpc.unary_unary_rpc_method_handler(serve, request_deserializer=bytes.decode)


def prepare(server):
    methods = {name: method(name == "Rerank") for name in ("Embed", "Classify", "Rerank")}
    # As generated code does.
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("acme.Model", methods)])
    server.add_registered_method_handlers("acme.Model", methods)
    server.add_insecure_port(f"127.0.0.1:{sys.argv[1]}")
    return server


async def serve_async():
    server = prepare(grpc.aio.server())
    await server.start()
    await server.wait_for_termination()


if sys.argv[2] == "async":
    asyncio.run(serve_async())
else:
    server = prepare(grpc.server(ThreadPoolExecutor(4)))
    server.start()
    time.sleep(3600)
