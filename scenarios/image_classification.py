# /// script
# requires-python = ">=3.10"
# dependencies = [
#   "huggingface-hub>=0.26", "numpy", "onnx>=1.16", "onnxruntime", "pillow>=10", "safetensors",
# ]
# ///
"""Decode, resize and classify images of many sizes, some corrupt, with Pillow and onnxruntime."""

import io
import os
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image

PARAMS: dict[str, Any] = {
    "images": None,  # a folder of your own images, in place of generated JPEG, PNG and WebP ones
    "largest": 1600,  # the width of the largest generated image, in pixels
    "corrupt_every": 10,  # one request in this many is damaged on its way in; 0 for none
    "model": None,  # an .onnx classifier that takes [1, 3, size, size], in place of ResNet-18
    "size": 224,  # the side that images are resized to, in pixels
    "threads": 1,  # onnxruntime's threads for one request
}

IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)
MOST_IMAGE_BYTES = 256 << 20  # each is read whole, as a request's body is
OUTCOMES: Counter[str] = Counter()

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def resnet18() -> bytes:
    """timm publishes only the weights, so the graph is put together here."""
    from huggingface_hub import hf_hub_download
    from onnx import numpy_helper, parser
    from safetensors.numpy import load_file

    try:
        weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    except OSError as error:
        sys.exit(f"Cannot download ResNet-18. Give --param model=FILE.onnx. {error}")
    weights = {name.replace(".", "_"): value for name, value in weights.items() if value.ndim}

    def convolve(source: str, target: str, conv: str, norm: str, stride: int) -> str:
        pads = [weights[f"{conv}_weight"].shape[-1] // 2] * 4
        return f"""
        {conv} = Conv<strides={[stride] * 2}, pads={pads}>({source}, {conv}_weight)
        {target} = BatchNormalization(
            {conv}, {norm}_weight, {norm}_bias, {norm}_running_mean, {norm}_running_var)"""

    nodes = [convolve("image", "stem", "conv1", "bn1", 2), "active = Relu(stem)"]
    nodes += ["x0 = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(active)"]
    for n in range(8):
        block, stride, skip = f"layer{n // 2 + 1}_{n % 2}", 2 if n in (2, 4, 6) else 1, f"x{n}"
        nodes += [convolve(skip, f"a{n}", f"{block}_conv1", f"{block}_bn1", stride)]
        nodes += [f"b{n} = Relu(a{n})"]
        nodes += [convolve(f"b{n}", f"c{n}", f"{block}_conv2", f"{block}_bn2", 1)]
        if stride > 1:
            skip, down = f"skip{n}", f"{block}_downsample"
            nodes += [convolve(f"x{n}", skip, f"{down}_0", f"{down}_1", stride)]
        nodes += [f"d{n} = Add(c{n}, {skip})", f"x{n + 1} = Relu(d{n})"]
    model = parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        resnet18 (float[1, 3, height, width] image) => (float[1, 1000] logits) {{
            {" ".join(nodes)}
            pooled = GlobalAveragePool(x8)
            features = Flatten(pooled)
            logits = Gemm<transB=1>(features, fc_weight, fc_bias)
        }}""")
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in weights.items())
    return bytes(model.SerializeToString())


def generated_images() -> list[bytes]:
    generator, files = np.random.default_rng(0), []
    for width in np.geomspace(32, PARAMS["largest"], 7).round().astype(int):
        for form, mode in (("JPEG", "RGB"), ("PNG", "L"), ("WEBP", "RGB")):
            image = Image.fromarray(generator.integers(256, size=(12, 16, 3), dtype=np.uint8))
            image.convert(mode).resize((width, width * 3 // 4 + 1)).save(file := io.BytesIO(), form)
            files.append(file.getvalue())
    return files


def own_images(folder: Path) -> list[Path]:
    suffixes = Image.registered_extensions()
    paths = [p for p in sorted(folder.rglob("*")) if p.suffix.lower() in suffixes and p.is_file()]
    for path in paths:
        if path.stat().st_size > MOST_IMAGE_BYTES:
            sys.exit(
                f"{path} is larger than {MOST_IMAGE_BYTES >> 20} MiB. Take it out of the folder."
            )
    return paths or sys.exit(f"{folder} is not a folder with images in it.")


def setup() -> tuple[Any, Any]:
    if PARAMS["size"] < 1 or PARAMS["largest"] < 1:
        sys.exit("size and largest are in pixels. Give 1 or more.")
    if PARAMS["model"] and not os.path.isfile(PARAMS["model"]):
        sys.exit(f"{PARAMS['model']} is not a file. Give an .onnx model.")
    images = own_images(Path(PARAMS["images"])) if PARAMS["images"] else generated_images()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = PARAMS["threads"]
    return images, onnxruntime.InferenceSession(PARAMS["model"] or resnet18(), options)


def preprocess(state: tuple[Any, Any], i: int) -> Any:
    images, _ = state
    source = images[i % len(images)]
    content = source.read_bytes() if isinstance(source, Path) else source
    if (every := PARAMS["corrupt_every"]) and i % every == every - 1:
        # Cut short, without its header, or empty: each fails at another depth of the decoder.
        content = (content[: len(content) // 2], content[16:], b"")[i // every // 3 % 3]
    try:
        with Image.open(io.BytesIO(content)) as image:
            resized = image.convert("RGB").resize((PARAMS["size"], PARAMS["size"]))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return None
    pixels = (np.asarray(resized, np.float32) / 255 - IMAGENET_MEAN) / IMAGENET_DEVIATION
    return pixels.transpose(2, 0, 1)[None]


def infer(state: tuple[Any, Any], pixels: Any) -> Any:
    _, session = state
    return None if pixels is None else session.run(None, {session.get_inputs()[0].name: pixels})[0]


def postprocess(state: tuple[Any, Any], logits: Any) -> int | None:
    OUTCOMES["refused" if logits is None else "classified"] += 1
    return None if logits is None else int(logits.argmax())


def teardown(state: tuple[Any, Any]) -> None:
    print(f"{OUTCOMES['classified']} images classified, {OUTCOMES['refused']} refused as corrupt")
    if OUTCOMES["refused"] and not OUTCOMES["classified"]:
        raise ValueError("no image could be decoded, so the model never ran")
