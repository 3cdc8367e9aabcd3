# /// script
# requires-python = ">=3.10"
# dependencies = ["numpy", "onnxruntime>=1.17"]
# ///
"""Does an ONNX model leak as you would run it? Use `leakhunt soak model.onnx`.

Inputs are made from the model's signature, and proved by trial runs. onnxruntime keeps some memory
for each new shape, so the soak cycles through a bounded set of them.
"""

import itertools
import re
import sys
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

PARAMS: dict[str, Any] = {
    "model": None,  # the .onnx file
    "inputs": None,  # an .npz with an array for some or all inputs, or a folder of those
    "axes": [],  # sizes of dynamic axes, such as batch=1..8,length=128,width=64..640/32
    "shapes": 8,  # how many sets of inputs to cycle through
    "provider": "cpu",  # the execution provider, such as cuda or tensorrt
    "arena": True,  # onnxruntime's CPU memory arena
    "memory_pattern": True,  # plan the memory of each shape once, and keep the plan
    "threads": 1,  # within an operator; 0 is one for each core
}

# For each kind of axis: its usual names, the sizes to try first, and those to vary it over.
KINDS = {
    "batch": ("batch|^[nb]$", [1], [1, 2]),
    "past": ("^past[^+]*$", [0, 1], []),
    "channels": ("channel|^c$", [3, 1], []),
    "features": ("feature|mel", [80, 128, 40], []),
    "height": ("height|^h$", [224, 48, 32, 256, 384, 512, 640], range(96, 289, 32)),
    "width": ("width|^w$", [224, 256, 384, 512, 640], range(96, 289, 32)),
    "samples": ("sample|audio", [16000, 512, 256], range(4000, 16001, 160)),
    "length": ("seq|len|token", [16, 1, 128, 512, 3000], range(8, 33)),
}
MOST_TRIALS = 200
MOST_SHAPES = 10_000
MOST_BYTES = 2 << 30  # of a model's own file, as in protobuf, and of the arrays that are given
HOW_TO_SUPPLY = "--param inputs=FILE.npz, as written by numpy.savez(FILE, NAME=array)"
Feed = dict[str, Any]


def open_session() -> Any:
    if not PARAMS["model"]:
        sys.exit("Name the model, with --param model=FILE.onnx.")
    model = Path(PARAMS["model"])
    if model.exists() and not (model.is_file() and model.stat().st_size <= MOST_BYTES):
        sys.exit(f"{model} is not an ONNX model, which is a file of up to {MOST_BYTES >> 30} GiB.")
    if re.search("[\udc80-\udcff]", str(model)):
        sys.exit(f"onnxruntime needs a path in UTF-8, and {model} is not. Rename it.")
    available = onnxruntime.get_available_providers()
    known = {name.lower().removesuffix("executionprovider"): name for name in available}
    provider = known.get(PARAMS["provider"].lower().removesuffix("executionprovider"))
    if not provider:
        sys.exit(
            f"This onnxruntime has no provider {PARAMS['provider']}, only {', '.join(known)}. "
            "Give --python an environment whose build has it, such as onnxruntime-gpu."
        )
    if provider == "CUDAExecutionProvider" or "tensorrt" in provider.lower():
        # The loader does not look where pip puts CUDA's libraries. Releases before 1.21 cannot.
        getattr(onnxruntime, "preload_dlls", lambda: None)()
    options = onnxruntime.SessionOptions()
    options.enable_cpu_mem_arena = PARAMS["arena"]
    options.enable_mem_pattern = PARAMS["memory_pattern"]
    options.intra_op_num_threads = PARAMS["threads"]
    try:
        session = onnxruntime.InferenceSession(PARAMS["model"], options, providers=[provider])
    except Exception as error:  # onnxruntime's errors have no common base
        sys.exit(f"onnxruntime cannot load {PARAMS['model']}: {error}")
    if provider not in session.get_providers():
        sys.exit(f"{provider} did not start. Check its driver and its libraries.")
    session.disable_fallback()
    return session


def kind_of(spec: Any, axis: int) -> str:
    """By the axis's name, or else by its place and the input's type."""
    for kind, (names, _, _) in KINDS.items():
        if re.search(names, spec.shape[axis] or "", re.I):
            return kind
    rank = len(spec.shape)
    if (axis == 0 and rank > 1) or re.search("state|^[hc]0?$", spec.name):
        return "batch"
    if rank == 4:
        return ("channels", "height", "width", "channels")[axis - (spec.shape[3] not in (1, 3))]
    if rank == 1:
        return "batch"
    is_sound = "float" in spec.type and (rank == 2 or spec.shape[1] == 1)
    return "samples" if is_sound and "mask" not in spec.name else "length"


def read_axes(specs: list[Any]) -> tuple[dict[str, list[Any]], dict[str, range]]:
    """Each input's shape, with a name for each dynamic axis, and the sizes that were asked for."""
    asked, shapes, names = {}, {}, set()
    for text in PARAMS["axes"]:
        match = re.fullmatch(r"(.+)=(\d+)(?:\.\.(\d+)(?:/([1-9]\d*))?)?", text)
        if not match or int(match[3] or match[2]) < int(match[2]):
            sys.exit(f"axes: write {text} as NAME=SIZE, NAME=LOW..HIGH or NAME=LOW..HIGH/STEP.")
        asked[match[1]] = range(int(match[2]), int(match[3] or match[2]) + 1, int(match[4] or 1))
    for spec in specs:
        shapes[spec.name] = list(spec.shape)
        for axis, size in enumerate(spec.shape):
            if not isinstance(size, int):
                aliases = [f"{spec.name}:{axis}", *([size] if size else []), kind_of(spec, axis)]
                shapes[spec.name][axis] = next((it for it in aliases if it in asked), aliases[-1])
                names.update(aliases)
    for name in asked.keys() - names:
        sys.exit(
            f"axes: no dynamic axis is {name}. There are: {', '.join(sorted(names)) or 'none'}."
        )
    return shapes, asked


def dtype_of(spec: Any) -> Any:
    name = re.sub(r"^(?:optional\()?tensor\((\w+)\)+$", r"\1", spec.type)
    if not re.fullmatch(r"u?int(8|16|32|64)|float(16)?|double|bool|string", name):
        sys.exit(
            f"The input {spec.name} is a {spec.type}, which neither its signature nor --param "
            "inputs can supply. `leakhunt init MODEL` writes a scenario in which you can make it."
        )
    return np.dtype({"float": "float32", "string": "object"}.get(name, name))


def unpacked_bytes(path: Path) -> int:
    try:
        if path.exists() and not path.is_file():
            raise ValueError("it is neither a file nor a folder of .npz files")
        with zipfile.ZipFile(path) as file:
            return sum(each.file_size for each in file.infolist())
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        sys.exit(f"Cannot use {path}: {error}. Give {HOW_TO_SUPPLY}.")


def read_arrays(path: Path, specs: list[Any]) -> Feed:
    known = {spec.name: spec for spec in specs}
    try:
        with np.load(path) as file:
            arrays = dict(file)
        for name in arrays.keys() - known.keys():
            sys.exit(f"{path} holds {name}, and the model's inputs are {', '.join(known)}.")
        return {
            name: array.astype(dtype_of(known[name]), casting="same_kind")
            for name, array in arrays.items()
        }
    except (OSError, EOFError, ValueError, TypeError, MemoryError, zipfile.BadZipFile) as error:
        sys.exit(f"Cannot use {path}: {error}. Give {HOW_TO_SUPPLY}.")


def make_array(spec: Any, shape: list[int], sizes: dict[str, int], ids: int) -> Any:
    """`ids` bounds what may be indices into a table."""
    dtype, name, random = dtype_of(spec), spec.name.lower(), np.random.default_rng(0)
    values: Any = 0
    if dtype.kind == "O":
        values = "a short text"
    elif "mask" in name or (dtype.kind == "f" and re.search("scale|speed|temperature", name)):
        values = 1
    elif dtype.kind == "f":
        values = random.random(shape)
    elif dtype.kind == "b" or re.search("type|segment|speaker|^sid$", name):
        values = 0
    elif "position" in name and shape:
        values = np.arange(shape[-1])
    elif re.search("len(gth)?s?$", name) and len(shape) < 2:
        values = next((size for axis, size in sizes.items() if axis != "batch"), 1)
    elif re.search("^sr$|rate", name):
        values = 16000
    else:
        values = random.integers(ids, size=shape)
    return np.broadcast_to(values, shape).astype(dtype)


class Inputs:
    """Finds feeds that the model accepts, around the arrays that were given."""

    def __init__(self, session: Any, specs: list[Any], given: Feed) -> None:
        self.session, self.specs, self.given = session, specs, given
        self.shapes, self.asked = read_axes(specs)
        for name, array in given.items():
            for axis, size in zip(self.shapes[name], array.shape, strict=False):
                if isinstance(axis, str):
                    self.asked[axis] = range(size, size + 1)
        used = (axis for shape in self.shapes.values() for axis in shape if isinstance(axis, str))
        self.axes = list(dict.fromkeys(used))
        self.complaint = ""

    def attempt(self, sizes: dict[str, int], ids: int) -> Feed | None:
        feed = dict(self.given)
        for spec in (each for each in self.specs if each.name not in feed):
            shape = [sizes.get(axis, axis) for axis in self.shapes[spec.name]]
            feed[spec.name] = make_array(spec, shape, sizes, ids)
        quiet = onnxruntime.RunOptions()
        quiet.log_severity_level = 4
        try:
            self.session.run(None, feed, quiet)
        except Exception as error:
            remedy = "Check the arrays that you gave. Or supply" if self.given else "Supply"
            self.complaint = self.complaint or (
                f"The model refused {describe(feed)}: {' '.join(str(error).split())}\n{remedy} "
                f"{', '.join(it for it in feed if it not in self.given) or 'other arrays'} with "
                f"{HOW_TO_SUPPLY}, or set the dynamic axes with --param axes=NAME=SIZE."
            )
            return None
        self.complaint = ""
        return feed

    def find(self, count: int) -> list[Feed]:
        firsts = [self.asked[it][:1] if it in self.asked else KINDS[it][1] for it in self.axes]
        guesses = [enumerate(each) for each in (*firsts, (100, 2, 1))]
        likeliest = sorted(itertools.product(*guesses), key=lambda it: sum(rank for rank, _ in it))
        for *first, ids in ([size for _, size in each] for each in likeliest[:MOST_TRIALS]):
            if self.attempt(dict(zip(self.axes, first, strict=True)), ids) is not None:
                break
        else:
            sys.exit(self.complaint)
        spreads, random = {}, np.random.default_rng(0)
        for axis, size in zip(self.axes, first, strict=True):
            span = self.asked.get(axis) or KINDS[axis][2] or [size]
            places = random.permutation(np.linspace(len(span) - 1, 0, count).round())
            spreads[axis] = [span[int(place)] for place in places]
        feeds = {}
        for drawn in dict.fromkeys(zip(*spreads.values(), strict=True)) or [()]:
            # Axes that will not vary go back to what worked, but never those that were asked for.
            choices = [
                [size] if axis in self.asked else dict.fromkeys([size, safe])
                for axis, size, safe in zip(self.axes, drawn, first, strict=True)
            ]
            for sizes in itertools.product(*choices):
                feed = self.attempt(dict(zip(self.axes, sizes, strict=True)), ids)
                if feed is not None:
                    feeds[sizes] = feed
                    break
            else:
                sys.exit(self.complaint)
        return list(feeds.values())


def describe(feed: Feed) -> str:
    return ", ".join(f"{name} {it.dtype}{list(it.shape)}" for name, it in feed.items())


def setup() -> tuple[Any, list[Feed]]:
    if not 1 <= PARAMS["shapes"] <= MOST_SHAPES or PARAMS["threads"] < 0:
        sys.exit(f"shapes must be 1 to {MOST_SHAPES:,}, and threads 0 or more.")
    session = open_session()
    # An input that has an initializer has a default, so it is optional too.
    specs = [*session.get_inputs(), *session.get_overridable_initializers()]
    required = {spec.name for spec in session.get_inputs() if not spec.type.startswith("optional")}
    given: list[Feed] = [{}]
    if PARAMS["inputs"]:
        path = Path(PARAMS["inputs"])
        files = sorted(path.glob("*.npz")) or [path]
        if sum(map(unpacked_bytes, files)) > MOST_BYTES:
            sys.exit(f"{path} holds more than {MOST_BYTES >> 30} GiB of arrays. Give a sample.")
        given = [read_arrays(each, specs) for each in files]
    count = max(1, PARAMS["shapes"] // len(given))
    feeds = []
    for arrays in given:
        used = [spec for spec in specs if spec.name in required or spec.name in arrays]
        feeds += Inputs(session, used, arrays).find(count)
    print("Cycling through these inputs:", *map(describe, feeds), sep="\n  ", flush=True)
    return session, feeds


def leakhunt_inputs(state: tuple[Any, list[Feed]]) -> list[str]:
    """With these, leakhunt can say which shapes leak."""
    _, feeds = state
    return [describe(feed) for feed in feeds]


def preprocess(state: tuple[Any, list[Feed]], i: int) -> Feed:
    _, feeds = state
    # Fresh arrays, as a service has, so that a runtime that kept them would show.
    return {name: array.copy() for name, array in feeds[i % len(feeds)].items()}


def infer(state: tuple[Any, list[Feed]], feed: Feed) -> Any:
    session, _ = state
    return session.run(None, feed)


def postprocess(state: tuple[Any, list[Feed]], outputs: Any) -> Any:
    return outputs
