"""A tiny text encoder with MiniLM's inputs and files, for machines that cannot download it."""

import json
import string
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_WIDTH = 64


def _tokenizer(vocabulary: list[str]) -> dict[str, object]:
    """Written out, since the classes that build one differ between releases of tokenizers."""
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
    generator = np.random.default_rng(0)
    shapes = {"embeddings": (vocabulary_size, _WIDTH), "mixer": (_WIDTH, _WIDTH)}
    graph = helper.make_graph(
        nodes=[
            helper.make_node("Mul", ["input_ids", "attention_mask"], ["masked"]),
            helper.make_node("Add", ["masked", "token_type_ids"], ["ids"]),
            helper.make_node("Gather", ["embeddings", "ids"], ["vectors"]),
            helper.make_node("MatMul", ["vectors", "mixer"], ["mixed"]),
            helper.make_node("Tanh", ["mixed"], ["last_hidden_state"]),
        ],
        name="small_encoder",
        inputs=[
            helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", "tokens"])
            for name in ("input_ids", "attention_mask", "token_type_ids")
        ],
        outputs=[
            helper.make_tensor_value_info(
                "last_hidden_state", TensorProto.FLOAT, ["batch", "tokens", _WIDTH]
            )
        ],
        initializer=[
            numpy_helper.from_array(generator.normal(size=shape).astype(np.float32), name)
            for name, shape in shapes.items()
        ],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def write_small_model(folder: Path) -> Path:
    letters = string.ascii_lowercase
    vocabulary = ["[UNK]", *letters, *(f"##{letter}" for letter in letters)]
    (folder / "onnx").mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(_tokenizer(vocabulary)))
    onnx.save(_encoder(len(vocabulary)), folder / "onnx/model.onnx")
    return folder
