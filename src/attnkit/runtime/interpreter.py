"""A mend for Triton's interpreter, which broadcasts a comparison of scalars in its operands' dtype.

Its later releases then refuse the result as a mask.
"""

import functools
from typing import Any

import triton.language as tl
from triton.runtime import interpreter


@functools.cache
def keep_comparisons_bool() -> None:
    splat = interpreter.interpreter_builder.create_splat

    def create_splat(shaped: Any, x: Any) -> Any:
        return splat(shaped, interpreter.TensorHandle(x.data, tl.int1) if x.data.dtype == bool else x)

    interpreter.interpreter_builder.create_splat = create_splat
