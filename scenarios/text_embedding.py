# /// script
# requires-python = ">=3.10"
# dependencies = ["huggingface-hub>=0.26", "numpy", "onnxruntime", "tokenizers>=0.21"]
# ///
"""Tokenise, embed and pool texts with MiniLM: on the fly or pre-tokenised, fp32 or quantised.

`leakhunt demo` soaks this. EMBEDDING_MODEL, if set, is the default `model`, and PLANTED_LEAK_BYTES
makes every request leak that much.
"""

import csv
import ctypes
import io
import json
import os
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

PARAMS: dict[str, Any] = {
    "texts": None,  # your own texts: a CSV or JSON Lines file, or plain text with one on each line
    "column": "text",  # the CSV column or JSON field that has them
    "model": None,  # a Hugging Face name or a folder, laid out like Xenova/all-MiniLM-L6-v2
    "pretokenised": False,  # tokenise every text once, in setup
    "quantised": False,  # run onnx/model_quantized.onnx in place of onnx/model.onnx
    "min_similarity": 0.0,  # afterwards, fail if an embedding's cosine to fp32's is under this
    "threads": 1,  # onnxruntime's threads for one request
}

LEAK_BYTES = int(os.environ.get("PLANTED_LEAK_BYTES", "0"))
MAX_TOKENS = 512  # BERT has no positions beyond
MOST_TEXT_BYTES = 128 << 20  # they are all held in memory, and a sample does as well
MOST_MODEL_BYTES = 2 << 30  # of each file, as in protobuf
WORDS = "the service reads a short report about markets and says what each part means".split()  # noqa: SIM905
TEXTS = [" ".join(random.Random(n).choices(WORDS, k=4 + n % 28)) for n in range(64)]
TOKENISED: list[Any] = []

libc = ctypes.CDLL(None)
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def csv_rows(content: str, delimiter: str, skipped_lines: int) -> Iterator[tuple[int, list[str]]]:
    """Each with its line. A stray quote would swallow the rows after it."""
    lines = io.StringIO(content).readlines()[skipped_lines:]
    rows, first = csv.reader(lines, delimiter=delimiter), 0
    for row in rows:
        line = skipped_lines + first + 1
        try:
            if rows.line_num > first + 1:
                next(csv.reader(lines[first : rows.line_num], delimiter=delimiter, strict=True))
        except csv.Error:
            raise ValueError(f'line {line} has a stray quote. Write " as ""') from None
        yield line, row
        first = rows.line_num


def csv_column(content: str, column: str) -> list[str]:
    """The header is the first row to name the column, which also shows the delimiter."""
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(content), delimiter=delimiter)
        headers = ([cell.strip().lower() for cell in row] for row in reader)
        if header := next((row for row in headers if column.lower() in row), None):
            rows = csv_rows(content, delimiter, reader.line_num)
            if len(header) == 1:  # any delimiter fits, so a comma is part of its text
                return [delimiter.join(row) for _, row in rows]
            at, texts = header.index(column.lower()), []
            for line, row in rows:
                if any(row[len(header) :]):
                    raise ValueError(f"line {line} has too many cells. Quote its text")
                texts += row[at : at + 1]
            return texts
    raise ValueError(f"no row names a column {column!r}. Choose one with --param column=NAME")


def json_field(line: str, number: int, field: str) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        raise ValueError(f"line {number} is not JSON. Put one whole record on each line") from None
    text = record.get(field, record) if isinstance(record, dict) else record
    if not isinstance(text, str | None):
        raise ValueError(f"line {number} has no text in {field!r}. Set --param column=NAME")
    return text or ""


def read_texts(path: Path, column: str) -> list[str]:
    try:
        if path.stat().st_size > MOST_TEXT_BYTES or not path.is_file():
            raise ValueError(f"give a plain file of up to {MOST_TEXT_BYTES >> 20} MiB")
        is_utf16 = path.read_bytes()[:2] in (b"\xff\xfe", b"\xfe\xff")
        content = path.read_text("utf-16" if is_utf16 else "utf-8-sig")
        if "\0" in content[:2]:  # UTF-16 without its mark
            raise UnicodeError
        texts = content.split("\n")
        if path.suffix.lower() in (".csv", ".tsv"):
            texts = csv_column(content, column)
        elif path.suffix.lower() in (".jsonl", ".ndjson", ".jsonlines", ".json"):
            texts = [json_field(line, n, column) for n, line in enumerate(texts, 1) if line.strip()]
    except UnicodeError:
        sys.exit(f"{path} is not UTF-8 text. Save it as UTF-8.")
    except (OSError, ValueError, csv.Error) as error:
        sys.exit(f"Cannot read texts from {path}: {getattr(error, 'strerror', error)}.")
    return [text.strip() for text in texts if text.strip()] or sys.exit(f"{path} has no texts.")


def model_file(name: str) -> str:
    model = PARAMS["model"] or os.environ.get("EMBEDDING_MODEL") or "Xenova/all-MiniLM-L6-v2"
    if os.path.isdir(model):
        path = os.path.join(model, name)
        if not os.path.isfile(path):
            sys.exit(f"The model in {model} has no {name}.")
        if os.path.getsize(path) > MOST_MODEL_BYTES:
            sys.exit(
                f"{path} is larger than {MOST_MODEL_BYTES >> 30} GiB. Check the model's files."
            )
        return path
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(model, name)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot download {name} of {model}. Give --param model=FOLDER. {error}")


def load_session(quantised: bool) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = PARAMS["threads"]
    name = "onnx/model_quantized.onnx" if quantised else "onnx/model.onnx"
    return onnxruntime.InferenceSession(model_file(name), options)


def tokenise(tokenizer: Any, text: str) -> Any:
    # A copy, as a request's text would be. Python keeps the UTF-8 form of each string that it has
    # handed to native code, so the originals would grow all through the first pass.
    fresh = text.encode(errors="replace").decode()
    return np.array([tokenizer.encode(fresh).ids[:MAX_TOKENS]], dtype=np.int64)


def setup() -> tuple[Any, Any]:
    if PARAMS["texts"]:
        TEXTS[:] = read_texts(Path(PARAMS["texts"]), PARAMS["column"])
    tokenizer: Any = Tokenizer.from_file(model_file("tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # tokenizers 1.0 and later
        tokenizer.padding = None
        tokenizer = tokenizer.compile()
    else:
        tokenizer.no_padding()
    if PARAMS["pretokenised"]:
        TOKENISED[:] = (tokenise(tokenizer, text) for text in TEXTS)
    return tokenizer, load_session(PARAMS["quantised"])


def preprocess(state: tuple[Any, Any], i: int) -> dict[str, Any]:
    tokenizer, _ = state
    at = i % len(TEXTS)
    ids = TOKENISED[at] if TOKENISED else tokenise(tokenizer, TEXTS[at])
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


def teardown(state: tuple[Any, Any]) -> None:
    """The fp32 model is loaded only now, so that it is no part of what was measured."""
    if not PARAMS["min_similarity"]:
        return
    sides = state, (state[0], load_session(quantised=False))
    sample = range(0, len(TEXTS), len(TEXTS) // 500 + 1)
    cosines = [
        np.vdot(*(postprocess(side, infer(side, preprocess(side, i))) for side in sides))
        for i in sample
    ]
    summary = (
        f"Cosine to fp32 over {len(sample)} texts: mean {np.mean(cosines):.4f}, "
        f"lowest {np.min(cosines):.4f}, for {TEXTS[sample[np.argmin(cosines)]][:60]!r}"
    )
    print(summary)
    if not np.min(cosines) >= PARAMS["min_similarity"]:  # a NaN fails too
        raise ValueError(summary)
