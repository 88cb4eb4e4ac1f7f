"""The operators' schemas, made from `Inputs` and `Options`.

A stored program passes its arguments by position, so those of the first release keep their places. A schema has room
for only 64, so later tensors share one list, in the order of `Inputs`. Later options go by keyword.
"""

import typing
from collections.abc import Collection, Sequence

import torch

from attnkit.problem import MODS, Inputs, Options, Tangents

FIRST_TENSORS = (
    "q k v bias sinks mask alibi_slopes q_offset key_start key_end cu_seqlens_q cu_seqlens_k rng_state q_descale "
    "k_descale v_descale block_map by_query by_key run_count run_offset column_count column_index block_table "
    "cache_batch_idx"
).split()
FIRST_OPTIONS = (
    "layout scale left right q_offset max_seqlen_q max_seqlen_k softcap dropout_p fill_masked deterministic out_dtype "
    "tf32 check backend block_q block_k fp8 appended num_splits"
).split()
LATER_TENSORS = tuple(x for x in Inputs._fields if x not in (*FIRST_TENSORS, *(mod.words for mod in MODS)))
IMPLIED = ("row_maxima", "v_in_k", "only_first")
"""Options that go with an operator, or that it finds when it runs."""
TANGENTS = tuple(f"tangent_{name}" for name in Tangents._fields)
TYPES = {str: "str", float: "float", int: "SymInt", bool: "bool", torch.dtype: "ScalarType"}


def schema(
    name: str,
    tensors: Sequence[str] = (),
    settings: Sequence[str] = (),
    *,
    results: int,
    written: Sequence[str] = (),
    without: Collection[str] = (),
) -> str:
    """`tensors` and `settings` are the operator's own. It lacks the tensors in `without`."""

    def tensor(name: str) -> str:
        mark = f"({name}!)" if name in written else ""
        return f"Tensor{mark}? {name}=None" if name not in ("q", "k", "v") else f"Tensor{mark} {name}"

    def option(name: str, suffix: str) -> str:
        kind, *optional = typing.get_args(Options.__annotations__[name]) or [Options.__annotations__[name]]
        return f"{TYPES[kind]}{'?' * len(optional)} {name}{suffix}={Options._field_defaults[name]!r}"

    later = [option(x, "") for x in Options._fields if x not in (*FIRST_OPTIONS, *IMPLIED)]
    arguments = [
        *(tensor(x) for x in (*FIRST_TENSORS, *tensors) if x not in without),
        *(option(x, "_") for x in FIRST_OPTIONS),
        *settings,
        *("Tensor?[]? later=None", "*", "float[]? mod_floats=None", "SymInt[]? mod_ints=None", *later),
    ]
    return f"{name}({', '.join(arguments)}) -> ({', '.join(['Tensor'] * results)})"
