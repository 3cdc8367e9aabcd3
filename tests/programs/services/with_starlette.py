import asyncio

from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Mount, Route
from work import tokenise


async def serve(request):
    text = (await request.json())["text"]
    await asyncio.sleep(0.001)
    return JSONResponse(tokenise(text, request.url.path.endswith("/rerank")))


def post(path):
    return Route(path, serve, methods=["POST"])


app = Starlette(
    routes=[post("/embed"), post("/classify"), Mount("/models/{model}", routes=[post("/rerank")])]
)
