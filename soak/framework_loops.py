"""A loop of inference for each framework, which is named on the command line.

With LEAK set, each iteration keeps something, as that framework's users do by mistake.
"""

import ctypes
import itertools
import os
import sys
from collections.abc import Callable
from typing import Any

Step = Callable[[int], object]

LEAKS = "LEAK" in os.environ
KEPT: list[object] = []
CLASSIFIER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def torch_encoder() -> Step:
    import torch

    torch.set_num_threads(1)
    layer = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 2).eval()

    def step(i: int) -> None:
        with torch.set_grad_enabled(LEAKS):
            loss = model(torch.rand(1, 4 + i % 8, 32)).mean()
        if LEAKS and i % 4 == 0:
            KEPT.append(loss)

    return step


def transformers_pipeline() -> Step:
    import torch
    import transformers

    torch.set_num_threads(1)
    classify = transformers.pipeline("text-classification", CLASSIFIER)

    def step(i: int) -> None:
        text = "a word " * (2 + i % 14)
        classify(text)
        if LEAKS:
            KEPT.append(classify.tokenizer(text, return_tensors="pt"))

    return step


def jax_function() -> Step:
    import jax
    import numpy as np

    pool: Any = jax.jit(lambda tokens: tokens.sum())
    # Each new length is compiled anew.
    return lambda i: pool(np.ones(8 + (i if LEAKS else i % 4), np.float32)).block_until_ready()


LOOPS = {"torch": torch_encoder, "transformers": transformers_pipeline, "jax": jax_function}

if __name__ == "__main__":
    mark = getattr(ctypes.PyDLL(None), "leakhunt_mark", lambda _: None)
    run = LOOPS[sys.argv[1]]()
    for number in itertools.count():
        mark(None)
        run(number)
