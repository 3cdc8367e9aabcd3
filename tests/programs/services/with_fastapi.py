import asyncio

from fastapi import APIRouter, FastAPI
from pydantic import BaseModel
from work import tokenise

app, router = FastAPI(), APIRouter()


class Query(BaseModel):
    text: str


@app.post("/embed")
def embed(query: Query):
    return tokenise(query.text, False)


@app.post("/classify")
async def classify(query: Query):
    return tokenise(query.text, False)


@router.post("/{model}/rerank")
async def rerank(model: str, query: Query):
    await asyncio.sleep(0.001)
    return await asyncio.get_running_loop().run_in_executor(None, tokenise, query.text, True)


app.include_router(router, prefix="/models")
