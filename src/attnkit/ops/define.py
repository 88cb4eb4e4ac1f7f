"""The one way to define an operator.

An `Operator` is called with two dictionaries, of the tensors and of the settings that are present. A call on plain
tensors, with nothing watching, runs at once. Every other call goes through `torch.ops.attnkit`, where the operator has
its fake, meta, autograd, vmap and FLOP rules. `sharding.py` has the rule for DTensors.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from attnkit.ops import sharding
from attnkit.runtime import internals
from attnkit.runtime.plan_cache import Settings, Tensors

Results = Sequence[Any]
"""Tensors, with None for one that a call lacks."""
Rule = Callable[[Tensors, Settings], Any]

PLAIN = (Tensor, torch.nn.Parameter)

LIST = "Optional[List[Optional[Tensor]]]"

_LIBRARY = torch.library.Library("attnkit", "FRAGMENT")
_FLOPS: dict[Any, Callable[..., int]] = {}


class Derivative(NamedTuple):
    save: Callable[[Tensors, Settings, Results], tuple[Tensors, Settings]]
    """What `backward` will need."""
    backward: Callable[[Tensors, Settings, Results, Collection[str]], dict[str, Any]]
    """From that, the results' gradients and the names of the inputs that want one, to those gradients."""
    constant: tuple[int, ...] = ()
    """The results that have no gradient."""
    tangent: Callable[[Tensors, Settings, Tensors], Results] | None = None
    """Forward mode: from what was saved and the tangents that the inputs have, to the results' tangents."""
    in_one_pass: Callable[[Tensors, Settings, Tensors], tuple[Results, Results] | None] | None = None
    """The same from the inputs themselves, to the results and their tangents. It may decline."""
    asks: Callable[[Tensors, Settings], Settings] = lambda *_: {}
    """More settings for a call that `backward` may follow. The schema must take them by keyword."""


class Operator:
    """
    Args:
        schema: As `torch.library` takes it. A trailing "_" on a setting's name is dropped, so that a setting and a
            tensor can share one. Stored programs name these arguments, so a new one needs a default and goes last.
        run: Works out the results from plain tensors.
        fake: Makes empty results from tensors that may have no data, and symbolic sizes.
        derivative: Or a sentence that says why there is none. Asking for one then raises.
        axes: The axes along which a call falls apart into independent ones, for DTensors. Without any,
            they are replicated.
        batched: Makes one call of a batch of them, whose tensors are stacked along a first axis or else are shared.
            Returns that call's tensors, or None to have `torch.vmap` loop.
        flops: For `FlopCounterMode`.
        listed: The names of the tensors in the schema's one `Tensor?[]`, which may stop short. A new one goes last.
    """

    def __init__(
        self,
        schema: str,
        run: Rule,
        fake: Rule,
        derivative: Derivative | str,
        axes: Callable[[Tensors, Settings], list[sharding.Axis]] = lambda *_: [],
        batched: Callable[[Tensors, Settings, Collection[str], int], Tensors | None] | None = None,
        flops: Rule | None = None,
        listed: Sequence[str] = (),
    ) -> None:
        self.name, self.run, self.fake, self.axes, self.batched = schema.split("(")[0], run, fake, axes, batched
        self.derivative = _refusal(derivative) if isinstance(derivative, str) else derivative
        _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.op = getattr(torch.ops.attnkit, self.name).default
        arguments = internals.schema_of(self.op).arguments
        self.positional = [
            (x.name.removesuffix("_"), "Tensor" in str(x.type), x.default_value) for x in arguments if not x.kwarg_only
        ]
        """Each one's name, whether it is a tensor, and its default."""
        self.listed, self.list_at = listed, [str(x.type) for x in arguments].index(LIST) if listed else None
        self.keywords = [x.name for x in arguments if x.kwarg_only]
        self.written = [x.name for x in arguments if x.alias_info is not None]
        self.count = len(internals.schema_of(self.op).returns)

        compute = internals.outside_dynamo(functools.partial(self._kernel, run))
        _LIBRARY.impl(self.name, compute, "CompositeExplicitAutograd")
        _LIBRARY.impl(self.name, self._autograd_kernel, "Autograd", with_keyset=True)
        torch.library.register_fake(self.op, lambda *x, **y: self._kernel(self._fake, *x, **y), lib=_LIBRARY)
        torch.library.register_vmap(self.op, self._vmap, lib=_LIBRARY)
        if flops:
            _FLOPS[self.op.overloadpacket] = lambda *x, out_val, **y: flops(*self._by_name(x, y))
            internals.teach_flop_counter(_FLOPS)

    def __call__(self, tensors: Tensors, settings: Settings, only_first: bool = False) -> Results:
        """The dispatcher would add 30 µs. It gives an empty tensor in place of None.

        With `only_first` the caller reads no other result. Unless autograd does, `run` gets that as a setting.
        """
        if is_compiling() or internals.is_watched():
            return self._dispatch(tensors, settings)
        tracked: bool | None = False
        try:
            for x in tensors.values():
                if type(x) not in PLAIN or x.is_neg() or not x.data_ptr():
                    tracked = None
                    break
                tracked = tracked or x.requires_grad
        except RuntimeError:  # It has no storage.
            tracked = None
        if tracked is None:
            return self._dispatch(tensors, settings)
        if tracked and torch.is_grad_enabled():
            settings = settings | self.derivative.asks(tensors, settings)
            return _Tracked.apply((self, self.run, tensors, settings), *tensors.values())
        return self.run(tensors, {**settings, "only_first": True} if only_first else settings)

    def by_position(self, *arguments: Any) -> Any:
        """The same call, with arguments and results as the schema has them."""
        results = self(*self._by_name(arguments, {}))
        return results[0] if self.count == 1 else results

    def _dispatch(self, tensors: Tensors, settings: Settings) -> Results:
        if sharding.has_dtensor(tensors):
            return sharding.on_shards(self, self.axes(tensors, settings), self.written, tensors, settings)
        if not is_compiling():
            internals.teach_flop_counter(_FLOPS)
        arguments = [
            tensors.get(name) if is_tensor else settings.get(name, default)
            for name, is_tensor, default in self.positional
        ]
        if self.list_at is not None:
            count = max([0, *[at + 1 for at, name in enumerate(self.listed) if name in tensors]])
            arguments[self.list_at] = [tensors.get(name) for name in self.listed[:count]] or None
        keywords = {name: settings[name] for name in self.keywords if name in settings}
        if self.written and not is_compiling() and internals.is_functionalizing():
            results = internals.call_functionalized(self.op, arguments, keywords)
        else:
            results = self.op(*arguments, **keywords)
        return (results,) if self.count == 1 else results

    def _by_name(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> tuple[Tensors, Settings]:
        """The dispatcher leaves out the last arguments where they have their defaults."""
        tensors: Tensors = {}
        settings: Settings = {}
        for at, (name, is_tensor, default) in enumerate(self.positional):
            x = arguments[at] if at < len(arguments) else default
            if at == self.list_at:
                tensors |= {name: y for name, y in zip(self.listed, x or (), strict=False) if y is not None}
            elif x is not None:
                found: dict[str, Any] = tensors if is_tensor else settings
                found[name] = tuple(x) if isinstance(x, list) else x
        return tensors, settings | keywords

    def _kernel(self, rule: Rule, *arguments: Any, **keywords: Any) -> Any:
        results = [arguments[0].new_empty(0) if x is None else x for x in rule(*self._by_name(arguments, keywords))]
        return results[0] if self.count == 1 else tuple(results)

    def _fake(self, tensors: Tensors, settings: Settings) -> Results:
        """One meta tensor sends the whole call here, where it would get real results with nothing in them."""
        first = next(iter(tensors.values())).device
        for name, x in tensors.items():
            if x.device.type == "meta" and first.type != "meta":
                raise ValueError(f"{name} is on device meta; expected {first}")
        return self.fake(tensors, settings)

    def _autograd_kernel(self, keys: Any, *arguments: Any, **keywords: Any) -> Any:
        modes, (tensors, settings) = internals.grad_modes(), self._by_name(arguments, keywords)
        needs_gradient = modes[0] and any(x.requires_grad for x in tensors.values())
        if modes[1] and (rule := self.derivative.in_one_pass) and (duals := internals.unpacked_duals(tensors)):
            if (found := rule(duals[0], settings, duals[1])) and needs_gradient:
                return _Tracked.apply((self, _Found(*found), tensors, settings), *tensors.values())
            if found:
                return tuple(x if t is None else forward_ad.make_dual(x, t) for x, t in zip(*found, strict=True))
        if needs_gradient:
            keywords = keywords | self.derivative.asks(tensors, settings)
        if not (needs_gradient or (modes[1] and internals.may_have_tangents(tensors.values()))):
            return internals.below_autograd(self.op, keys, arguments, keywords, modes)

        def run(*_: Any) -> Results:
            results = internals.below_autograd(self.op, keys, arguments, keywords, modes)
            return (results,) if self.count == 1 else results

        with internals.in_autograd_kernel():
            results = _Tracked.apply((self, run, tensors, settings), *tensors.values())
        return results[0] if self.count == 1 else results

    def _vmap(self, info: Any, axes: Sequence[Any], *arguments: Any, **keywords: Any) -> tuple[Any, Any]:
        tensors, settings = self._by_name(arguments, keywords)
        mapped = {name: axis for (name, *_), axis in zip(self.positional, axes, strict=False) if isinstance(axis, int)}
        if self.list_at is not None and self.list_at < len(axes):
            mapped |= {name: x for name, x in zip(self.listed, axes[self.list_at] or (), strict=False) if x is not None}
        tensors |= {name: tensors[name].movedim(axis, 0) for name, axis in mapped.items()}
        if shared := [name for name in self.written if name not in mapped]:
            raise ValueError(f"{self.name} may write to {shared[0]}, which torch.vmap does not map; expected it mapped")
        if whole := self.batched and self.batched(tensors, settings, mapped, info.batch_size):
            results = [
                x if x.ndim > 1 or x.numel() else x.expand(info.batch_size, 0) for x in self._dispatch(whole, settings)
            ]
        else:
            calls = ({**tensors, **{name: tensors[name][at] for name in mapped}} for at in range(info.batch_size))
            results = [torch.stack(parts) for parts in zip(*(self._dispatch(x, settings) for x in calls), strict=True)]
        return (results[0], 0) if self.count == 1 else (tuple(results), (0,) * self.count)


class _Found(NamedTuple):
    """Stands in for `run`. A backward inside forward mode needs a node that saved the inputs with their tangents."""

    results: Results
    tangents: Results

    def __call__(self, *_: Any) -> Results:
        return [x.detach() for x in self.results]


class _Tracked(internals.KernelFunction):
    """A call in autograd's graph."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Operator, Rule, Tensors, Settings], *_: Tensor) -> Any:
        operator, run, tensors, settings = call
        results = run(tensors, settings)
        saved, ctx.settings = operator.derivative.save(tensors, settings, results)
        # Checkpointing matches what two runs save by position, and the two paths here order their tensors differently.
        ctx.operator, ctx.inputs, ctx.names = operator, [*tensors], sorted(saved)
        ctx.save_for_backward(*[saved[name] for name in ctx.names])
        if run is not operator.run:  # Only a call that came through the dispatcher can have tangents.
            ctx.save_for_forward(*[saved[name] for name in ctx.names])
            ctx.found = [run.tangents] if isinstance(run, _Found) else []
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[results[at] for at in operator.derivative.constant if results[at] is not None])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        saved = dict(zip(ctx.names, ctx.saved_tensors))  # noqa: B905
        wanted = [name for name, needed in zip(ctx.inputs, ctx.needs_input_grad[1:]) if needed]  # noqa: B905
        found = ctx.operator.derivative.backward(saved, ctx.settings, gradients, wanted)
        return None, *[found.get(name) for name in ctx.inputs]

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        if ctx.found:
            return tuple(ctx.found.pop())
        if (rule := ctx.operator.derivative.tangent) is None:
            raise NotImplementedError(f"attnkit's {ctx.operator.name} has no forward-mode derivative")
        given = {name: x for name, x in zip(ctx.inputs, tangents, strict=True) if x is not None}
        with internals.in_tangent_rule(ctx.saved_tensors) as primals:
            return tuple(rule(dict(zip(ctx.names, primals, strict=True)), ctx.settings, given))


def _refusal(reason: str) -> Derivative:
    """It stands in the graph so that asking for a derivative raises, where that would otherwise count as zero."""

    def backward(*_: Any) -> NoReturn:
        raise NotImplementedError(reason)

    return Derivative(lambda *_: ({}, {}), backward)


def save_inputs(tensors: Tensors, settings: Settings, _: Results) -> tuple[Tensors, Settings]:
    return tensors, settings


def require_derivatives(names: Collection[str], known: Collection[str], kind: str) -> None:
    """Raises for an input whose derivative would otherwise count as zero."""
    for name in names:
        if name not in known:
            what = "what score_mod captures" if name.startswith("captured") else name
            raise NotImplementedError(f"attnkit has no {kind} derivative by {what}; expected it detached")


def stacked(tensors: Tensors, mapped: Collection[str], size: int, whole: Sequence[str]) -> Tensors:
    """For `batched`: the tensors named in `whole` need the mapped axis, and the others may broadcast over it."""
    found = {
        name: tensors[name] if name in mapped else tensors[name].expand(size, *tensors[name].shape) for name in whole
    }
    rank = found[whole[0]].ndim
    for name, x in tensors.items():
        found.setdefault(name, x[(slice(None),) + (None,) * (rank - x.ndim)] if name in mapped else x)
    return found
