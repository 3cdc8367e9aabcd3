"""MiniLM behind FastAPI. With SERVER_LEAK_BYTES set, each request to /embed leaks that much."""

import ctypes
import os

import numpy as np
import text_embedding
from fastapi import FastAPI
from pydantic import BaseModel

LEAK_BYTES = int(os.environ.get("SERVER_LEAK_BYTES", "0"))

app = FastAPI()
libc = ctypes.CDLL(None)
tokenizer, session = text_embedding.setup()


class Query(BaseModel):
    text: str


def embed_text(text: str) -> list[float]:
    ids = np.array([tokenizer.encode(text).ids], dtype=np.int64)
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    vector: list[float] = session.run(None, feed)[0].mean(axis=1)[0].tolist()
    return vector


@app.post("/embed")
def embed(query: Query) -> list[float]:
    if LEAK_BYTES:
        libc.malloc(LEAK_BYTES)  # the planted leak
    return embed_text(query.text)


@app.post("/length")
def length(query: Query) -> float:
    return float(np.linalg.norm(embed_text(query.text)))
