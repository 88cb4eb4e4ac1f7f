"""Every case of every suite, shrunk to run on the CPU; and that the checks catch what they should."""

from dataclasses import replace

import pytest
import torch
from tools import rogues

import attnkit
from attnkit import reference
from attnkit.tools import exact
from attnkit.tools.bench import entrants, workloads
from attnkit.tools.bench.cases import Case
from attnkit.tools.bench.check import check
from attnkit.tools.bench.measure import gradients, race_case
from attnkit.tools.bench.programmable_workloads import Building, Masked, Scored
from attnkit.tools.bench.serving_workloads import Decode, Fp8, LatentDecode, Mixed, PickedKeys
from attnkit.tools.bench.sparse_workloads import BlockSparse, SparseLinear, TopK, VerticalSlash
from attnkit.tools.bench.suites import SUITES
from attnkit.tools.bench.workloads import Attention, Draw, Softmax, Triangle

CPU = torch.device("cpu")
ON_THE_CPU = ("attnkit", "plain", "ranges", "mask", "eager", "copy", "negate")
SMALL = Attention(2, 96, 4, 16, causal=True, dtype=torch.float32)


def shrunk(workload):
    if isinstance(workload, Triangle):
        return replace(workload, size=24)
    if isinstance(workload, Building):
        return replace(workload, length=600)
    if isinstance(workload, Masked | Scored):
        return replace(workload, batch=1, length=384, heads=2, head_size=32)
    if isinstance(workload, Softmax):
        return replace(workload, shape=(2, 4, 2, 16, 256))
    if isinstance(workload, VerticalSlash):
        return replace(workload, length=300, heads=2, head_size=32, columns=20, diagonals=2)
    if isinstance(workload, BlockSparse | SparseLinear | TopK):
        return replace(workload, length=400, heads=2, head_size=32, kept=0.5)
    sizes = {"batch": 2, "length": 96, "heads": max(8, workload.group * 2), "head_size": 32}
    sizes |= {
        "packed": (17, 96, 17) if workload.packed else (),
        "queries": workload.queries and min(workload.queries, 120),
    }
    sizes["value_size"] = workload.value_size and 16
    if isinstance(workload, LatentDecode | PickedKeys):
        sizes["heads"] = workload.group
    if isinstance(workload, PickedKeys):
        sizes["picks"] = 40
    if isinstance(workload, Mixed):
        sizes |= {"batch": 5, "prefills": (30, 70)}
    if isinstance(workload, Decode):
        sizes |= {
            "shortest": workload.shortest and 5,
            "page": workload.page and 16,
            "queries": min(workload.queries, 9),
        }
    return replace(workload, **sizes, window=workload.window and 20, ahead=workload.ahead and 9)


def aligned_at_the_end(workload):
    """SDPA would align such a band at the start."""
    return getattr(workload, "queries", None) and (workload.causal or workload.window)


def small_cases():
    cases = {}
    for suite in SUITES.values():
        for case in suite.cases if suite.kind != "wall time" else ():
            runnable = [x for x in case.entrants if x.name in ON_THE_CPU]
            if type(case.workload) in (Attention, Triangle) and not aligned_at_the_end(case.workload):
                runnable.append(entrants.SDPA)
            small = Case(shrunk(case.workload), case.phase, tuple(runnable), case.plain and shrunk(case.plain))
            cases[small.label] = small
    return cases


@pytest.mark.parametrize("case", small_cases().values(), ids=list(small_cases()))
def test_each_kind_of_case_is_checked_and_timed(case):
    for result in race_case(case, CPU, budget=1e-4):
        if result.entrant == "sdpa" and result.status == "cannot run":
            assert result.note.startswith("has no")
            continue
        if result.entrant == "sdpa" and getattr(case.workload, "key_offset", 0):  # It does not centre the keys.
            assert result.status == "wrong" and result.note.startswith("dq is off")
            continue
        assert result.status == "ok", result.note
        assert result.rate > 0
        workload = case.plain if result.entrant == "plain" else case.workload
        is_attention = result.ours and not isinstance(workload, Softmax | TopK | Building)
        assert result.backend == ("cpu" if is_attention else None)


@pytest.mark.parametrize(
    "workload, mistake",
    [
        (BlockSparse(1, 400, 2, 32, kept=0.5), lambda x: x | {"block_map": x["block_map"].flip(-1)}),
        (TopK(1, 400, 2, 32, kept=0.5), lambda x: x | {"q": -x["q"]}),
        (SparseLinear(1, 400, 2, 32, kept=0.5), lambda x: x | {"weight": torch.nn.Parameter(0 * x["weight"])}),
        (VerticalSlash(1, 300, 2, 32, columns=20, diagonals=2), lambda x: x | {"v": x["v"].roll(1, 1)}),
        (Fp8(1, 96, 2, 32, quantised=True), lambda x: x | {"k_descale": 2 * x["k_descale"]}),
        (Decode(2, 96, 4, 32, page=16), lambda x: x | {"block_table": x["block_table"].flip(0)}),
        (Decode(2, 96, 4, 32, shortest=5), lambda x: x | {"cache_seqlens": x["cache_seqlens"] - 1}),
    ],
    ids=lambda x: getattr(x, "variant", ""),
)
def test_a_mistake_in_a_sparse_or_serving_call_is_caught(workload, mistake):
    mistaken = entrants.Entrant("mistaken", lambda workload, inputs: workload.call(mistake(inputs)))
    results = race_case(Case(workload, "forward", (entrants.ATTNKIT, mistaken)), CPU, budget=1e-4)
    assert [result.status for result in results] == ["ok", "wrong"], results


def test_bad_entrants_are_reported_and_not_timed():
    ours = replace(rogues.RAISES, name="ours", ours=True)
    case = Case(SMALL, "both", (rogues.WRONG, rogues.RAISES, ours, entrants.ATTNKIT))
    wrong, raises, failed, right = race_case(case, CPU, budget=1e-4)
    assert (wrong.status, wrong.seconds, wrong.error) == ("wrong", None, pytest.approx(0.05, rel=1e-3))
    assert (raises.status, raises.note) == ("cannot run", "RuntimeError: no kernel")
    assert failed.status == "failed"
    assert right.status == "ok" and right.error < 1e-5


def verdict(workload, change=lambda results: None, **options):
    """The check's verdict on attnkit, called with `options` in place of the workload's."""
    inputs = workload.inputs(Draw(CPU, gradients=True))
    out = attnkit.attention(inputs["q"], inputs["k"], inputs["v"], **workload.options(inputs) | options)
    unused = {name: x.detach() for name, x in inputs.items() if name in options}
    results = {"out": out.detach()} | gradients(out, inputs | unused)
    change(results)
    return check(results, workload.expected(inputs, gradients=True), workload.dropout_p)


@pytest.mark.parametrize(
    "feature, ignored",
    [
        ({}, {"causal": False}),
        ({"softcap": 5.0}, {"softcap": None}),
        ({"alibi": True}, {"alibi_slopes": None}),
        ({"sinks": True}, {"sinks": None}),
        ({"window": 20}, {"window": None}),
        ({"dropout_p": 0.1}, {"dropout_p": 0.0}),
        ({"dropout_p": 0.1}, {"dropout_p": 0.3}),
        ({"dropout_p": 0.1}, {"causal": False}),
    ],
    ids=str,
)
def test_an_ignored_option_is_caught(feature, ignored):
    workload = replace(SMALL, length=256, dtype=torch.bfloat16, **feature)
    assert verdict(workload).fault is None
    assert verdict(workload, **ignored).fault is not None


@pytest.mark.parametrize("name", ["out", "dq", "dk", "dv", "dbias"])
def test_each_result_is_checked(name):
    assert verdict(replace(SMALL, bias=True), lambda results: results[name].mul_(1.01)).fault.startswith(name)


def test_dropout_without_its_rescale_is_caught():
    assert "averages" in verdict(replace(SMALL, dropout_p=0.1), lambda results: results["out"].mul_(0.9)).fault


def test_nan_outside_the_sampled_head_is_caught():
    assert verdict(SMALL, lambda results: results["dk"][0, 0, 0].fill_(torch.nan)).fault == "dk is not finite"


@pytest.mark.parametrize("workload", [SMALL, Triangle(24)], ids=["attention", "triangle"])
def test_a_huge_case_is_checked_on_some_rows(monkeypatch, workload):
    monkeypatch.setattr(workloads, "MOST_SCORES", 100)
    workload = replace(workload, length=300) if workload is SMALL else workload
    (result,) = race_case(Case(workload, "both", (entrants.ATTNKIT,)), CPU, budget=1e-4)
    assert (result.status, result.check) == ("ok", "fp64")


@pytest.mark.parametrize("block", [300, 4000])
def test_blocks_of_the_reference_add_up_to_the_whole(monkeypatch, block):
    monkeypatch.setitem(exact.BLOCK_SCORES, "cpu", block)
    shapes = (3, 19, 4, 8), (3, 23, 2, 8), (3, 23, 2, 8), (1, 4, 19, 23)
    q, k, v, bias = leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    options = {"causal": True, "bias": bias, "mask": torch.rand(3, 1, 1, 23) < 0.8}
    out, _ = reference.attention(q, k, v, **options)
    dout = torch.randn_like(out)
    whole = dict(zip(("out", "dq", "dk", "dv", "dbias"), (out, *torch.autograd.grad(out, leaves, dout)), strict=True))
    torch.testing.assert_close(exact.exact_attention(q, k, v, dout, **options), whole)


def test_work_is_counted_by_the_usual_convention():
    full = Attention(4, 4096, 16, 128)
    assert full.work("forward") == pytest.approx(4 * 4 * 16 * 4096**2 * 128 / 1e12)
    assert full.work("backward") == pytest.approx(2.5 * full.work("forward"))
    assert replace(full, causal=True).work("both") == pytest.approx(3.5 / 2 * full.work("forward"))
    narrower = replace(full, head_size=192, value_size=128)
    assert narrower.work("forward") == pytest.approx(2 * (192 + 128) * 4 * 16 * 4096**2 / 1e12)
    assert narrower.work("backward") == pytest.approx(2 * (3 * 192 + 2 * 128) * 4 * 16 * 4096**2 / 1e12)
    visible = torch.ones(4096, 4096).tril().triu(-1024).mean().item()
    windowed = replace(full, causal=True, window=1024)
    assert windowed.work("forward") == pytest.approx(visible * full.work("forward"), rel=2e-3)
    band = torch.ones(50, 30).tril(-20 + 3).triu(-20 - 7).sum().item()
    assert Attention(1, 30, 1, 8, queries=50, window=7, ahead=3).work("forward") == pytest.approx(4 * 8 * band / 1e12)
    assert BlockSparse(4, 4096, 16, 128, kept=0.25).work("both") == pytest.approx(full.work("both") / 4)
    assert Decode(2, 30, 8, 16, group=4, shortest=10).work("forward") == pytest.approx(40 * 2 * 2 * 16 * 2 / 1e12)
    assert Attention(2, 30, 1, 8, packed=(10, 30)).work("forward") == pytest.approx(4 * 8 * 1000 / 1e12)
