"""What ring and Ulysses attention share: the checks of a call, and the dropout states of its parts."""

from typing import Any

from torch import Tensor

from attnkit.functional.arguments import AttentionOptions, parse
from attnkit.functional.attention import attention, explain
from attnkit.ops.checks import flag, require_tensors
from attnkit.ops.rng import draw_rng_state
from attnkit.ops.sharding import state_of_part
from attnkit.parallel.shards import check_shard
from attnkit.problem import Inputs, Options

_INDEX_OPTIONS = ("cu_seqlens_q", "cu_seqlens_k", "key_range")
# Listed by name, so that an option that `attention` gains is refused until it has a meaning across shards.
_OPTIONS = {
    *("layout", "scale", "softcap", "alibi_slopes", "mask", "bias", "sinks", "causal", "window", "q_offset"),
    *("max_seqlen_q", "max_seqlen_k", "dropout_p", "rng_state", "deterministic", "out_dtype", *_INDEX_OPTIONS),
}


def axes(layout: str) -> tuple[int, int]:
    """Where q, k, v and the output have their tokens and their heads."""
    return (-2, -3) if layout == "bhsd" else (-3, -2)


def check_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    size: int,
    zigzag: bool,
    return_lse: bool,
    options: AttentionOptions,
    own: tuple[str, ...] = (),
) -> tuple[Inputs[Tensor], Options]:
    """Raises what `attention` would for the whole sequence. Returns the arguments after autocast, with an RNG state.

    `own` lists the options that only this method takes.
    """
    require_tensors(q=q, k=k, v=v)
    flag(return_lse, "return_lse")
    for name, x in options.items():
        if name not in (*_OPTIONS, *own) and x is not None:
            where = "ring_attention; ulysses_attention takes it" if name == "score_mod" else "attention across ranks"
            raise TypeError(f"{name} is not an option of {where}")
    tensors, settings = parse(q, k, v, options)
    inputs, settled = Inputs(**tensors), Options(**{name: x for name, x in settings.items() if name in Options._fields})
    tokens, heads = axes(settled.layout)

    def whole(x: Tensor, name: str) -> Tensor:
        """Stands in for all the shards, and takes no memory."""
        if x.dim() < 3:
            raise ValueError(f"{name} has shape {tuple(x.shape)}; expected axes for tokens, heads and head size")
        check_shard(x, name, tokens, zigzag)
        shape = list(x.shape)
        shape[tokens] *= size
        return x.new_empty(()).expand(shape)

    q, k, v = whole(inputs.q, "q"), whole(inputs.k, "k"), whole(inputs.v, "v")
    explain(q, k, v, **options)
    indices: dict[str, Any] = {name: x for name, x in options.items() if name in _INDEX_OPTIONS and x is not None}
    if indices:
        # A call with no heads computes nothing, and checks the indices' values wherever `attention` does.
        attention(*(x.narrow(heads, 0, 0) for x in (q, k, v)), layout=settled.layout, **indices)
    if settled.dropout_p and inputs.rng_state is None:
        inputs = inputs._replace(rng_state=draw_rng_state(q.device))
    return inputs, settled


def rng_state_of_part(rng_state: Tensor | None, part: int) -> Tensor | None:
    return None if rng_state is None else state_of_part(rng_state, part)
