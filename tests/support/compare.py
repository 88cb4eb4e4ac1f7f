"""The error rule: against fp64, at most twice the error of eager PyTorch in the same dtype (three times for
gradients), plus a floor of about one rounding. It is applied to the largest error and to the mean error."""

import torch

import attnkit
from attnkit import reference

# One unit in the last place for the 16-bit types. The wider ones get room for a different order of summation.
UNIT = {torch.bfloat16: 2**-7, torch.float16: 2**-10, torch.float32: 1e-5, torch.float64: 1e-12}
LSE_TOLERANCE = {torch.bfloat16: 1e-3, torch.float16: 1e-3, torch.float32: 5e-5, torch.float64: 1e-11}
SUM_NOISE = 2**-20  # of a sum of products in fp32, over the sum of their sizes
NOT_IN_REFERENCE = ("rng_state", "deterministic", "batch_invariant", "out_dtype")


def describe(**arguments):
    """A call on one line: tensors by shape, small integer ones by value."""

    def show(x):
        if isinstance(x, tuple):
            return f"({', '.join(map(show, x))})"
        if not isinstance(x, torch.Tensor):
            return str(x)
        if x.dtype in (torch.int32, torch.int64) and x.numel() <= 8:
            return f"tensor({x.tolist()})"
        strides = "" if x.is_contiguous() else f" strides {x.stride()}"
        offset = f" offset {x.storage_offset()}" if x.storage_offset() else ""
        return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}{strides}{offset}"

    return " ".join(f"{name}={show(x)}" for name, x in arguments.items() if x is not None)


def _fault(name, got, want, error, allowed):
    """Where `error` exceeds `allowed`, in words, or None if nowhere."""
    wrong = ~(error <= allowed)
    if not wrong.any():
        return None
    places = wrong.nonzero()
    at = tuple(places[error[wrong].nan_to_num(torch.inf).argmax()].tolist())
    box = ", ".join(
        f"{low}..{high}" for low, high in zip(places.amin(0).tolist(), places.amax(0).tolist(), strict=True)
    )
    limit = torch.as_tensor(allowed).expand(error.shape)[at]
    return (
        f"{name}{list(at)} is {got[at].item():.5g}, not {want[at].item():.5g} +- {limit.item():.2g} "
        f"({len(places)} of {error.numel()} wrong, within [{box}])"
    )


def _distance(got, want):
    """Equal infinities are 0 apart. NaN stays NaN."""
    return (got.double() - want.double()).abs().masked_fill(got == want, 0)


def _raise(faults, label):
    __tracebackhide__ = True
    if faults := [fault for fault in faults if fault]:
        raise AssertionError(f"{'; '.join(faults)}\n  in {label}")


def assert_near(name, got, want, allowed, label=""):
    """No element of `got` is further than `allowed`, a number or a tensor, from `want`."""
    __tracebackhide__ = True
    assert got.shape == want.shape, f"{name} has shape {list(got.shape)}, not {list(want.shape)}, in {label}"
    _raise([_fault(name, got, want, _distance(got, want), allowed)], label)


def assert_same(got, want, label="", exactly=False):
    """Two dicts of results agree, bit for bit or to two roundings (sums by atomics come in any order)."""
    __tracebackhide__ = True
    assert got.keys() == want.keys()
    for name, x in want.items():
        size = x.nan_to_num(0, 0, 0).abs().max().item() if x.numel() else 0
        assert_near(name, got[name], x, 0 if exactly else 2 * UNIT[x.dtype] * size, label)


def assert_within(name, got, want, fraction, label=""):
    """The norm of the error is at most `fraction` of the norm of `want`: the measure for FP8."""
    __tracebackhide__ = True
    assert got.shape == want.shape, f"{name} has shape {list(got.shape)}, not {list(want.shape)}, in {label}"
    error, size = _distance(got, want).norm(), want.double().norm()
    assert error <= fraction * size, f"{name} is off by {error / size:.3g} of its norm, over {fraction}, in {label}"


def differentiate(function, inputs, dout, dlse=None):
    """{"out", "lse", "dq", ...} of `function(**inputs) -> (out, lse or None)`. Never waits for the device."""
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    out, lse = function(**leaves)
    results = {"out": out.detach()} if lse is None else {"out": out.detach(), "lse": lse.detach()}
    outputs, incoming = ([out], [dout]) if dlse is None else ([out, lse], [dout, dlse])
    incoming = [x.to(like.dtype) for x, like in zip(incoming, outputs, strict=True)]
    gradients = torch.autograd.grad(outputs, list(leaves.values()), incoming, materialize_grads=True)
    return results | {f"d{name}": x for name, x in zip(leaves, gradients, strict=True)}


def _split(q, k, v, options):
    """The arguments that have a gradient, and the rest."""
    inputs = {"q": q, "k": k, "v": v} | {n: options[n] for n in ("bias", "sinks") if options.get(n) is not None}
    return inputs, {name: x for name, x in options.items() if name not in inputs}


def run(q, k, v, dout, dlse=None, **options):
    """attnkit's output, LSE and gradients."""
    inputs, rest = _split(q, k, v, options)
    return differentiate(lambda **x: attnkit.attention(**x, **rest, return_lse=True), inputs, dout, dlse)


def random_dout(q, v, dtype=None):
    return torch.randn(*q.shape[:-1], v.shape[-1], device=q.device).to(dtype or q.dtype)


def to_rows(x, layout):
    """From the output's layout, less its last axis, to the LSE's; and back."""
    return x if layout == "bhsd" else x.mT


def survivors(batch, heads, queries, keys, dropout_p, rng_state):
    """The dropout mask (B, H, Sq, Sk). It depends on the position alone, so a call with no other option shows it."""
    q, k = (torch.zeros(batch, n, heads, 16, dtype=torch.float16, device=rng_state.device) for n in (queries, keys))
    return ~attnkit.attention_probs(q, k, dropout_p=dropout_p, rng_state=rng_state).signbit()


def _survivors_of(q, k, options):
    layout = options.get("layout", "bshd")
    if layout == "thd":
        cu_q = options["cu_seqlens_q"]
        cu_k = options.get("cu_seqlens_k", cu_q)
        shape = (len(cu_q) - 1, q.shape[1], cu_q.diff().max().item(), cu_k.diff().max().item())
    else:
        q, k = (x if layout == "bhsd" else x.transpose(-3, -2) for x in (q, k))
        shape = (q.shape[:-3].numel(), *q.shape[-3:-1], k.shape[-2])
    return survivors(*shape, options["dropout_p"], options["rng_state"])


def oracle_for(q, k, options):
    """`oracle(dtype, **inputs) -> (out, lse)`: the reference under these options."""
    fixed = {name: x for name, x in options.items() if name not in (*NOT_IN_REFERENCE, "bias", "sinks")}
    if options.get("dropout_p") and "keep" not in fixed:
        fixed["keep"] = _survivors_of(q, k, options)

    def widened(x):
        # Added in 16 bits, a large mask would swallow the scores, and eager's error would excuse anything.
        return x.float() if isinstance(x, torch.Tensor) and x.dtype in (torch.float16, torch.bfloat16) else x

    def oracle(dtype, q, k, v, **terms):
        return reference.attention(q, k, v, dtype=dtype, **{n: widened(x) for n, x in (fixed | terms).items()})

    return oracle


def _exact_results(oracle, inputs, got_out, dout, dlse, layout, dtype):
    """The exact results, and the part of each gradient's error that comes from the rounding of the output.

    A fused backward takes rowsum(out * dout) from the rounded output. An error in that sum acts exactly as a gradient
    of the LSE does, so the oracle can tell its effect. It matters only where the true gradient cancels to nearly zero.
    Where a key is huge, the sum's own noise shows too: that of fp32, and in 16 bits that of the output's rest and of a
    logit. Being random, it may give any channel of a row of dq or dk the error of its largest.
    """
    leaves = {name: x.detach().to(dtype).requires_grad_() for name, x in inputs.items()}
    out, lse = oracle(dtype, **leaves)
    dout = dout.to(dtype)

    def gradients(outputs, cotangents):
        found = torch.autograd.grad(outputs, [*leaves.values()], cotangents, retain_graph=True, materialize_grads=True)
        return {f"d{name}": x for name, x in zip(leaves, found, strict=True)}

    exact = gradients(out, dout) if dlse is None else gradients((out, lse), (dout, dlse.to(lse.dtype)))
    delta_error = ((got_out.to(dtype) - out.detach()).nan_to_num(0, 0, 0) * dout).sum(-1)
    noise = SUM_NOISE
    if got_out.itemsize == 2:
        logit = to_rows(lse.detach(), layout).nan_to_num(0, 0, 0).abs().clamp(max=2**10)
        noise += UNIT[got_out.dtype] / 256 + 2**-22 * logit
    inherited = {name: x.abs() for name, x in gradients(lse, to_rows(delta_error, layout)).items()}
    for name, x in gradients(lse, to_rows(noise * (out.detach() * dout).abs().sum(-1), layout)).items():
        inherited[name] = inherited[name] + (x.abs().amax(-1, keepdim=True) if name in ("dq", "dk") else x.abs())
    return {"out": out.detach(), "lse": lse.detach()} | exact, inherited


def assert_accurate(
    got, oracle, inputs, dout, dlse=None, *, label, layout="bshd", exact_dtype=torch.float64, slack=0.0, softcap=None
):
    """Hold every result in `got` to the error rule. `slack` raises the floor, relative to the size of the result."""
    __tracebackhide__ = True
    dtype = inputs["q"].dtype
    inputs, dout = {name: x.contiguous() for name, x in inputs.items()}, dout.contiguous()
    exact, inherited = _exact_results(oracle, inputs, got["out"], dout, dlse, layout, exact_dtype)
    eager = differentiate(lambda **x: oracle(dtype, **x), inputs, dout, dlse)
    # Sums that cancel leave the noise of fp32, which grows with the number of rows added up, as dv does.
    noise = 2 * min(UNIT[dtype], UNIT[torch.float32])
    gradient_noise = noise * max(1, exact["dv"].abs().max().item() if exact["dv"].numel() else 0)

    faults = []
    for name, x in got.items():
        want = exact[name]
        assert x.shape == want.shape, f"{name} has shape {list(x.shape)}, not {list(want.shape)}, in {label}"
        if x.numel() == 0:
            continue
        error, size = _distance(x, want), want.nan_to_num(0, 0, 0).abs()
        if name == "lse":
            # Eager's 16-bit LSE is too coarse to miss a key by. The hardware's tanh is good to 2^-11.
            tanh_error = 2**-10 * softcap if softcap and dtype.itemsize == 2 else 0
            faults.append(_fault(name, x, want, error, LSE_TOLERANCE[dtype] * (1 + size / 50) + tanh_error))
            continue
        factor, floor = (2, noise) if name == "out" else (3, gradient_noise)
        unit = max(UNIT[dtype], UNIT[x.dtype]) + slack
        error = (error - inherited[name]).clamp(min=0) if name in inherited else error
        eager_error = _distance(eager[name], want)
        assert eager_error.isfinite().all(), f"the reference's {name} is not finite in {label}"
        fault = _fault(name, x, want, error, (factor * eager_error.max() + unit * size.max() + floor).item())
        mean_allowed = factor * eager_error.mean() + unit * size.mean() + floor
        if not fault and error.mean() > mean_allowed:
            fault = f"{name} has a mean error of {error.mean():.3g}, over {mean_allowed:.3g}"
        faults.append(fault)

    blind = to_rows(exact["lse"].isneginf(), layout)
    faults += [f"{n} is not 0 in a row that sees no key" for n in ("out", "dq") if n in got and got[n][blind].any()]
    _raise(faults, label)


def assert_forward_accurate(out, lse, q, k, v, *, label, **options):
    """The error rule for a call that has no backward."""
    __tracebackhide__ = True
    inputs, _ = _split(q, k, v, options)
    rule = {"label": label, "layout": options.get("layout", "bshd"), "softcap": options.get("softcap")}
    assert_accurate({"out": out, "lse": lse}, oracle_for(q, k, options), inputs, random_dout(q, v), **rule)


def _leave_nan_in_free_memory(tensors):
    """The allocator hands these blocks out again, so an element that a kernel forgets to write is likely to show."""
    blocks = [x.new_full(x.shape, torch.nan, dtype=dtype) for x in tensors for dtype in (x.dtype, torch.float32)]
    del blocks


def check(q, k, v, *, dout=None, lse_gradient=False, exact_dtype=torch.float64, **options):
    """Run `attention` forward and backward, hold it to the error rule, and return its results."""
    __tracebackhide__ = True
    layout, out_dtype = options.get("layout", "bshd"), options.get("out_dtype") or q.dtype
    if options.get("dropout_p"):
        options.setdefault("rng_state", torch.randint(2**40, (2,), device=q.device))
    label = describe(q=q, k=k, v=v, dout=dout, lse_gradient=lse_gradient or None, **options)
    dout = random_dout(q, v) if dout is None else dout
    dlse = to_rows(torch.randn(q.shape[:-1], device=q.device), layout).contiguous() if lse_gradient else None
    inputs, _ = _split(q, k, v, options)
    watched = inputs | {"dout": dout}
    before = {name: x.clone() for name, x in watched.items()}

    _leave_nan_in_free_memory(watched.values())
    got = run(q, k, v, dout, dlse, **options)

    for name, x in watched.items():
        assert torch.equal(x.nan_to_num(), before[name].nan_to_num()), f"{name} was overwritten in {label}"
    dtypes = {name: x.dtype for name, x in got.items()}
    expected = {"out": out_dtype, "lse": torch.promote_types(q.dtype, torch.float32)}
    assert dtypes == expected | {f"d{name}": x.dtype for name, x in inputs.items()}, f"{dtypes} in {label}"
    rule = {"label": label, "layout": layout, "exact_dtype": exact_dtype, "softcap": options.get("softcap")}
    assert_accurate(got, oracle_for(q, k, options), inputs, dout, dlse, **rule)
    return got
