"""Every kernel compiles for the cards that we name, and fits them. No GPU is needed."""

import json
import os
import pathlib
import subprocess
import sys

import pytest
from compile.descriptors import stale_descriptors

pytest.importorskip("triton")

PORTABLE = {
    "sm_80": ("plain", "fp8", "decode-e4m3"),
    "sm_86": ("plain", "wide", "widest", "fp32", "terms", "lists", "ranges", "decode"),
    "sm_90": ("plain", "ranges", "bool-mask", "building", "decode", "decode-e4m3"),
    "sm_100": ("plain", "decode"),
    "sm_120": ("plain", "decode-e4m3"),
    "gfx942": ("plain", "terms", "decode-e4m3"),
}
BLACKWELL = ("sm_100", "sm_120")


def printed_by(script, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, pathlib.Path(__file__).with_name(script), *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and "leaked" not in result.stderr, result.stderr[-3000:]
    return [json.loads(line) for line in result.stdout.splitlines()]


def compiled(card, backend, *calls):
    kernels = printed_by("kernels.py", card, backend, *calls)
    assert {kernel["call"] for kernel in kernels} == set(calls)
    for kernel in kernels:
        assert kernel["shared"] <= kernel["limit"], kernel
        if card.startswith("sm_"):  # What `CudaCall` relies on.
            assert kernel["surprise"] is None and not kernel["stale"], kernel
    return kernels


@pytest.mark.parametrize("card", [x if x in BLACKWELL else pytest.param(x, marks=pytest.mark.slow) for x in PORTABLE])
def test_the_portable_kernels_fit(card):
    names = {kernel["name"] for kernel in compiled(card, "triton", *PORTABLE[card])}
    assert names >= {"portable_forward", "portable_dq", "portable_dkdv", "_append", "_merge_splits"}


@pytest.mark.parametrize(("card", "call"), [("sm_90", "indices-pages"), ("sm_86", "latent-128")])
def test_a_latent_cache_fits(card, call):
    assert "portable_forward" in {kernel["name"] for kernel in compiled(card, "triton", call)}


@pytest.mark.parametrize(("other_arm", "stale"), [("USGXT.U32 UR6, UR9, 0xe", []), ("UMOV UR8, UR9", [0x50])])
def test_a_descriptor_that_one_arm_of_a_branch_lacks_is_found(other_arm, stale):
    lines = ["UMOV UR7, 0x40000040", "@P0 BRA 0x40", "USGXT.U32 UR6, UR9, 0xe", "BRA 0x50", other_arm]
    lines += ["HGMMA.64x64x16.F32 R24, R8, gdesc[UR4], R24, gsb0", "EXIT"]
    assert stale_descriptors("".join(f"/*{16 * at:04x}*/ {line} ;\n" for at, line in enumerate(lines))) == stale


@pytest.mark.slow
def test_a_pattern_compiles_into_the_kernels_that_do_not_walk_it():
    names = [kernel["name"] for kernel in compiled("sm_90", "triton", "blocks-terms", "lists-terms")]
    assert names.count("portable_dbias") == names.count("portable_probabilities") == 2


@pytest.mark.slow
@pytest.mark.parametrize(("card", "call"), [("sm_86", "table"), ("gfx942", "gated")])
def test_a_score_function_and_its_gradients_fit(card, call):
    assert "portable_dcaptured" in {kernel["name"] for kernel in compiled(card, "triton", call)}


@pytest.mark.slow
@pytest.mark.parametrize(("card", "call"), [("sm_90", "second-arithmetic"), ("sm_86", "second-plain")])
def test_forward_mode_and_the_hessian_fit(card, call):
    assert {kernel["name"] for kernel in compiled(card, "triton", call)} >= {"portable_dual", "portable_hessian"}


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("call", "names"),
    [
        ("mixed", ["forward"]),
        ("latent-indices", ["latent", "indexed"]),
        pytest.param("drafts", ["forward"], marks=pytest.mark.slow),
        pytest.param("invariant-pages", ["forward"], marks=pytest.mark.slow),
        pytest.param("latent-128", ["latent"], marks=pytest.mark.slow),
        pytest.param("triangle", ["triangle"], marks=pytest.mark.slow),
        pytest.param("second-plain", ["dual"], marks=pytest.mark.slow),
    ],
)
def test_hopper_serves_with_kernels_of_its_own(call, names):
    kernels = [kernel for kernel in compiled("sm_90", "hopper", call) if kernel["name"].startswith("hopper_")]
    assert [kernel["name"].removeprefix("hopper_") for kernel in kernels] == names
    assert all(0 < 2 * kernel["waits"] < kernel["products"] for kernel in kernels), kernels


@pytest.mark.parametrize("call", ["narrow-values", "large-terms", pytest.param("crowded", marks=pytest.mark.slow)])
def test_hopper_keeps_its_operands_and_fits_beside_patterns_and_terms(call):
    assert "hopper_backward" in {kernel["name"] for kernel in compiled("sm_90", "hopper", call)}


@pytest.mark.slow
@pytest.mark.hopper
def test_hopper_takes_a_score_function_and_a_rule():
    kernels = [kernel for kernel in compiled("sm_90", "hopper", "flex") if kernel["name"].startswith("hopper_")]
    assert len(kernels) == 2 and all(0 < 2 * kernel["waits"] < kernel["products"] for kernel in kernels), kernels


@pytest.mark.hopper
@pytest.mark.parametrize(
    "calls",
    [
        ("plain",),
        pytest.param(("narrow", "odd", "pair", "fp8"), marks=pytest.mark.slow),
        pytest.param(("wide", "wide-terms", "terms", "blocks"), marks=pytest.mark.slow),
    ],
    ids="-".join,
)
def test_hopper_products_are_not_serialised(calls):
    """ptxas does that by putting a wait after each one."""
    kernels = [kernel for kernel in compiled("sm_90", "hopper", *calls) if kernel["name"].startswith("hopper_")]
    assert len(kernels) == 2 * len(calls) - ("fp8" in calls) + sum(call.startswith("wide") for call in calls)
    for kernel in kernels:
        assert 0 < 2 * kernel["waits"] < kernel["products"], kernel


@pytest.mark.parametrize(
    ("backend", "layout", "forward"), [("triton", "bshd", "portable"), ("hopper", "thd", "hopper")]
)
def test_all_sizes_fall_into_a_few_tile_classes(backend, layout, forward):
    (variants,) = printed_by("variants.py", backend, layout)
    assert f"{forward}_forward" in variants and max(variants.values()) <= 3, variants


@pytest.mark.hopper
def test_the_disk_cache_does_not_depend_on_the_order_of_calls():
    (keys,) = printed_by("cache_keys.py")
    assert keys and [keys] == printed_by("cache_keys.py", "reverse")


def test_a_few_plans_serve_all_sizes_as_their_own_plans_would():
    (plans,) = printed_by("run_time_sizes.py")
    assert plans and max(plans.values()) <= 16, plans
