"""MiniLM with a pause after each request, as a scenario and as a program that marks its loop."""

import itertools
import sys
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "scenarios"))
import text_embedding

PAUSE_SECONDS = 0.03

setup = text_embedding.setup


def step(state: Any, i: int) -> None:
    tokens = text_embedding.preprocess(state, i)
    text_embedding.postprocess(state, text_embedding.infer(state, tokens))
    time.sleep(PAUSE_SECONDS)


if __name__ == "__main__":
    import leakhunt

    loaded = setup()
    for number in itertools.count():
        leakhunt.mark()
        step(loaded, number)
