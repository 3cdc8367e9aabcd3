"""A tiny text encoder with MiniLM's inputs and files, for machines that cannot download it."""

import json
import string
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

_WIDTH = 64
_ENCODER = f"""
<ir_version: 8, opset_import: ["": 17]>
small_encoder (
    int64[batch, tokens] input_ids,
    int64[batch, tokens] attention_mask,
    int64[batch, tokens] token_type_ids
) => (float[batch, tokens, {_WIDTH}] last_hidden_state) {{
    masked = Mul(input_ids, attention_mask)
    ids = Add(masked, token_type_ids)
    vectors = Gather(embeddings, ids)
    mixed = MatMul(vectors, mixer)
    last_hidden_state = Tanh(mixed)
}}
"""


def _tokenizer(vocabulary: list[str]) -> dict[str, object]:
    """Return a tokenizer's JSON, since the classes that build one differ between releases."""
    return {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "unk_token": vocabulary[0],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {token: number for number, token in enumerate(vocabulary)},
        },
    }


def _encoder(vocabulary_size: int) -> onnx.ModelProto:
    model, generator = parser.parse_model(_ENCODER), np.random.default_rng(0)
    for name, rows in (("embeddings", vocabulary_size), ("mixer", _WIDTH)):
        weights = generator.normal(size=(rows, _WIDTH)).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(weights, name))
    return model


def write_small_model(folder: Path) -> Path:
    letters = string.ascii_lowercase
    vocabulary = ["[UNK]", *letters, *(f"##{letter}" for letter in letters)]
    (folder / "onnx").mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(_tokenizer(vocabulary)))
    onnx.save(_encoder(len(vocabulary)), folder / "onnx/model.onnx")
    return folder
