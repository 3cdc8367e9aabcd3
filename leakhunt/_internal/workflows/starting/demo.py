"""The demo: a real text pipeline with a planted leak, under each allocator at hand."""

import importlib.util
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path

from ...errors import UsageError
from ...options.soak import SoakOptions
from ...paths import bundled, user_cache
from ..allocators import survey_allocators

MODEL = "Xenova/all-MiniLM-L6-v2"
LEAK_BYTES = 64
SCENARIO = bundled("scenarios/text_embedding.py")

_ALLOCATORS = ("system", "jemalloc", "mimalloc")
_PACKAGES = ("huggingface_hub", "onnx", "onnxruntime", "tokenizers")
_MODEL_FILES = ("tokenizer.json", "onnx/model.onnx")


def download_model() -> Path:
    from huggingface_hub import hf_hub_download

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        paths = [hf_hub_download(MODEL, name, local_files_only=True) for name in _MODEL_FILES]
    except OSError:
        paths = [hf_hub_download(MODEL, name) for name in _MODEL_FILES]
    return Path(paths[0]).parent


def find_model(say: Callable[[str], None]) -> Path:
    """Return MiniLM's folder, or else that of a small generated model with the same inputs."""
    if missing := [name for name in _PACKAGES if importlib.util.find_spec(name) is None]:
        raise UsageError(
            f"The demo needs {', '.join(missing)}. Install leakhunt with its `demo` extra: "
            "in a checkout, `pip install '.[demo]'`."
        )
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        folder = download_model()
    except Exception as error:  # the hub's errors have no common base class
        from .small_model import write_small_model

        say(
            f"{MODEL} could not be downloaded ({type(error).__name__}), "
            "so a small generated ONNX model stands in for it."
        )
        return write_small_model(user_cache() / "small-model")
    say(f"Soaking tokenisation, inference and pooling with {MODEL}.")
    return folder


def prepare_demo(
    with_leak: bool, say: Callable[[str], None], iterations: int = 2000, out: Path | None = None
) -> SoakOptions:
    model = find_model(say)
    if with_leak:
        say(f"A native leak of {LEAK_BYTES} bytes a request has been planted in postprocess.")
    else:
        say("No leak has been planted.")
    usable = []
    for allocator in survey_allocators():
        if allocator.name in _ALLOCATORS and allocator.state == "usable":
            usable.append(allocator.name)
        elif allocator.name in _ALLOCATORS:
            say(f"{allocator.name} is {allocator.state}, and is left out. {allocator.detail}")
    return SoakOptions(
        scenario=str(SCENARIO),
        python=sys.executable,
        allocators=tuple(usable),
        iterations=iterations,
        environment={
            "EMBEDDING_MODEL": str(model),
            "PLANTED_LEAK_BYTES": str(LEAK_BYTES if with_leak else 0),
        },
        out=out,
    )
