# /// script
# requires-python = ">=3.10"
# dependencies = ["wasmtime>=25"]
# ///
"""Compile a WebAssembly module with wasmtime and drop it: the peak, the time and what stays."""

import sys
from pathlib import Path
from typing import Any

import wasmtime

PARAMS: dict[str, Any] = {
    "module": None,  # a .wasm or .wat file, in place of a small generated module
    "parallel": False,  # compile functions on every core
}

MOST_MODULE_BYTES = 1 << 30  # as in browsers
SUM_OF_MULTIPLES = """
  (func (export "sum{factor}") (param $n i32) (result i32) (local $sum i32)
    (loop $next
      (local.set $sum (i32.add (local.get $sum) (i32.mul (local.get $n) (i32.const {factor}))))
      (br_if $next (local.tee $n (i32.sub (local.get $n) (i32.const 1)))))
    (local.get $sum))"""
SMALL_MODULE = f"(module {''.join(SUM_OF_MULTIPLES.format(factor=n) for n in range(16))})"


def setup() -> tuple[wasmtime.Engine, bytes]:
    config = wasmtime.Config()
    config.parallel_compilation = PARAMS["parallel"]
    engine = wasmtime.Engine(config)
    path = Path(PARAMS["module"]) if PARAMS["module"] else None
    try:
        if path and (path.stat().st_size > MOST_MODULE_BYTES or not path.is_file()):
            raise OSError(f"It must be a plain file of up to {MOST_MODULE_BYTES >> 30} GiB.")
        code = path.read_bytes() if path else SMALL_MODULE.encode()
        if not code.startswith(b"\0asm"):
            code = bytes(wasmtime.wat2wasm(code.decode("utf-8-sig")))
        wasmtime.Module.validate(engine, code)
    except (OSError, UnicodeError, wasmtime.WasmtimeError) as error:
        sys.exit(f"Cannot load {PARAMS['module']}. Give a .wasm or .wat file. {error}")
    return engine, code


def step(state: tuple[wasmtime.Engine, bytes], i: int) -> None:
    engine, code = state
    wasmtime.Module(engine, code).close()
