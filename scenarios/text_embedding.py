"""Tokenise a text, embed it with MiniLM in ONNX Runtime, and pool the result.

`leakhunt demo` soaks this. The model comes from Hugging Face, unless EMBEDDING_MODEL names a
folder with `tokenizer.json` and `onnx/model.onnx`. PLANTED_LEAK_BYTES, if set, makes every request
leak that much.
"""

import ctypes
import os
import random
from typing import Any

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

LEAK_BYTES = int(os.environ.get("PLANTED_LEAK_BYTES", "0"))
WORDS = "the service reads a short report about markets and says what each part means".split()  # noqa: SIM905
TEXTS = [" ".join(random.Random(n).choices(WORDS, k=4 + n % 28)) for n in range(64)]

libc = ctypes.CDLL(None)


def model_file(name: str) -> str:
    if folder := os.environ.get("EMBEDDING_MODEL"):
        return os.path.join(folder, name)
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", name)


def setup() -> tuple[Any, Any]:
    tokenizer: Any = Tokenizer.from_file(model_file("tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # tokenizers 1.0 and later
        tokenizer.padding = None
        tokenizer = tokenizer.compile()
    else:
        tokenizer.no_padding()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return tokenizer, onnxruntime.InferenceSession(model_file("onnx/model.onnx"), options)


def preprocess(state: tuple[Any, Any], i: int) -> dict[str, Any]:
    tokenizer, _ = state
    ids = np.array([tokenizer.encode(TEXTS[i % len(TEXTS)]).ids], dtype=np.int64)
    return {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "token_type_ids": np.zeros_like(ids),
    }


def infer(state: tuple[Any, Any], feed: dict[str, Any]) -> Any:
    _, session = state
    return session.run(None, feed)[0]


def postprocess(state: tuple[Any, Any], token_vectors: Any) -> Any:
    if LEAK_BYTES:
        libc.malloc(LEAK_BYTES)  # the planted leak: nothing frees this
    pooled = token_vectors.mean(axis=1)
    return pooled / np.linalg.norm(pooled)
