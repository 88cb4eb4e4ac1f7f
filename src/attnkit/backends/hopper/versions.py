"""Every difference between the Triton versions that the Hopper kernels compile on. Gluon is still experimental."""

import atexit
from typing import Any

import triton
from triton._C.libtriton import gluon_ir, ir
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

COPIES_OPERANDS = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9)
"""It copies a wgmma's operand registers before each use, so one that is held takes twice as many."""

barrier = getattr(gl, "barrier", None) or gl.thread_barrier
copy_rows = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


@builtin
def _unnamed_tma_add(descriptor: Any, coordinates: Any, source: Any, _semantic: Any = None) -> None:
    """Triton 3.6 and 3.7 have this operation in their builder, but give it no name in Gluon."""
    coordinates = _semantic._convert_to_ir_values(coordinates, require_i64=False)
    kind = ir.DESCRIPTOR_REDUCE_KIND.ADD
    _semantic.builder.create_async_tma_reduce(kind, descriptor.handle, coordinates, source.handle)


tma_add = getattr(tma, "async_atomic_add", _unnamed_tma_add)


@builtin
def reinterpret(buffer: Any, dtype: Any, shape: Any, layout: Any, _semantic: Any = None) -> Any:
    method = getattr(buffer, "reinterpret", None) or buffer._reinterpret
    return method(dtype, shape, layout, _semantic=_semantic)


@atexit.register
def _free_default_arguments() -> None:
    """Once Triton 3.9 has inferred a layout, its builder outlives Python, and nanobind reports what that holds."""
    for name in [name for name in vars(gluon_ir.GluonOpBuilder) if name.startswith("create_")]:
        delattr(gluon_ir.GluonOpBuilder, name)
