"""The memory that an object keeps alive inside an arena or a pool, where malloc cannot see it."""

import sys
from typing import Any

Buffer = tuple[int, int]  # address, bytes


def _array_buffers(array: Any) -> list[Buffer]:
    # A view counts through the array at the end of its chain, and one that owns its data got it
    # from malloc. What is left was lent by native code, which hangs a capsule on the array.
    if type(array.base).__name__ != "PyCapsule":
        return []
    return [(array.__array_interface__["data"][0], array.nbytes)]


def _ort_value_buffers(value: Any) -> list[Buffer]:
    if not (value.has_value() and value.is_tensor() and value.device_name().lower() == "cpu"):
        return []
    size = getattr(value, "tensor_size_in_bytes", None)
    return [(value.data_ptr(), size() if size else value.numpy().nbytes)]


def _binding_buffers(binding: Any) -> list[Buffer]:
    outputs = binding.get_outputs()
    return [buffer for at in range(len(outputs)) for buffer in _ort_value_buffers(outputs[at])]


def _arrow_buffers(data: Any) -> list[Buffer]:
    parts = getattr(data, "columns", None) or getattr(data, "chunks", None)
    if parts:
        return [buffer for part in parts for buffer in _arrow_buffers(part)]
    buffers = data.buffers() if hasattr(data, "buffers") else [data]
    return [(buffer.address, buffer.size) for buffer in buffers if buffer is not None]


_ORT = "onnxruntime.capi.onnxruntime_pybind11_state"
_READERS = [
    ("numpy", "ndarray", _array_buffers),
    (_ORT, "OrtValue", _ort_value_buffers),
    (_ORT, "SessionIOBinding", _binding_buffers),
    *(
        ("pyarrow.lib", name, _arrow_buffers)
        for name in ("Array", "ChunkedArray", "RecordBatch", "Table", "Buffer")
    ),
]


def _reader_for(kind: type) -> Any:
    for module, name, reader in _READERS:
        known = getattr(sys.modules.get(module), name, None)
        if known and issubclass(kind, known):
            return reader
    return None


def may_lend(kind: type) -> bool:
    return _reader_for(kind) is not None


def foreign_buffers(lender: object) -> list[Buffer]:
    try:
        return list(_reader_for(type(lender))(lender))
    except Exception:  # these interfaces differ by release, and the finding stands without them
        return []
