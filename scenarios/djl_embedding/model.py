# /// script
# requires-python = ">=3.10"
# dependencies = ["huggingface-hub>=0.26", "numpy", "onnxruntime", "tokenizers>=0.21"]
# ///
"""A DJL Serving model directory, whose handler embeds batches of texts with MiniLM.

Its options are in serving.properties. djl_python comes with the server, or from its repository.
"""

import os
from typing import Any

import numpy as np
import onnxruntime
from djl_python import Input, Output
from tokenizers import Tokenizer

MAX_TOKENS = 512  # BERT has no positions beyond


def model_file(model: str, name: str) -> str:
    if os.path.isdir(model):
        return os.path.join(model, name)
    from huggingface_hub import hf_hub_download

    return hf_hub_download(model, name)


class Embedder:
    def __init__(self, properties: dict[str, str]) -> None:
        model = properties.get("embedding_model", "Xenova/all-MiniLM-L6-v2")
        tokenizer: Any = Tokenizer.from_file(model_file(model, "tokenizer.json"))
        if hasattr(tokenizer, "compile"):  # tokenizers 1.0 and later
            tokenizer.padding = None
            self.tokenizer = tokenizer.compile()
        else:
            tokenizer.no_padding()
            self.tokenizer = tokenizer
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(properties.get("threads", 1))
        self.session = onnxruntime.InferenceSession(model_file(model, "onnx/model.onnx"), options)

    def embed(self, texts: list[str]) -> Any:
        rows = [self.tokenizer.encode(text).ids[:MAX_TOKENS] for text in texts]
        ids, mask = np.zeros((2, len(rows), max(map(len, rows))), np.int64)
        for at, row in enumerate(rows):
            ids[at, : len(row)], mask[at, : len(row)] = row, 1
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        pooled = (self.session.run(None, feed)[0] * mask[..., None]).sum(axis=1)
        return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


# DJL runs this file several times as it starts, so the model is loaded by the first call.
embedder: Embedder | None = None


def handle(inputs: Input) -> Output | None:
    global embedder  # noqa: PLW0603
    embedder = embedder or Embedder(inputs.get_properties())
    if inputs.is_empty():  # the warm-up call
        return None
    texts = [request.get_as_json()["inputs"] for request in inputs.get_batches()]
    output = Output()
    for at, vector in enumerate(embedder.embed(texts)):
        output.add_as_json(vector.tolist(), batch_index=at if inputs.is_batch() else None)
    return output
