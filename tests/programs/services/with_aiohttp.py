import asyncio

from aiohttp import web
from work import tokenise


async def serve(request):
    text = (await request.json())["text"]
    await asyncio.sleep(0.001)
    return web.json_response(tokenise(text, "model" in request.match_info))


app = web.Application()
app.add_routes(web.post(each, serve) for each in ("/embed", "/classify", "/models/{model}/rerank"))
