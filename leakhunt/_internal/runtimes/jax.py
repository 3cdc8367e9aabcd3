"""Advises on jax's caches of compiled functions."""

from ..judge.remedies import Remedy
from ..judge.runtime import Runtime

_REMEDIES = (
    Remedy(
        cause="a function that is compiled for each new shape",
        is_scattered=True,
        frames=r"/jax/_src/compiler\.py|^trace_to_jaxpr\w* \S*/jax/|\b(llvm|mlir)::.* lib(jax|xla)",
        advice="jax keeps a program for every shape, and for every function that jax.jit is given. "
        "Pad the inputs to a few shapes, and call jax.jit once. JAX_LOG_COMPILES=1 shows each "
        "compilation.",
    ),
)

RUNTIME = Runtime(remedies=_REMEDIES)
