"""What importing attnkit loads and needs. Each test runs in a new interpreter; pyproject.toml has the static rules."""

import subprocess
import sys

TOOL_LIBRARIES = {"matplotlib", "rich", "safetensors", "typer"}
EXTRAS = {"diffusers", "transformers"}


def output_of(program):
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_import_loads_no_tool_extra_or_triton():
    loaded = set(output_of("import sys, attnkit; print(*sys.modules)").split())
    assert "attnkit.functional.attention" in loaded
    assert not loaded & {*TOOL_LIBRARIES, *EXTRAS, "triton"}


def test_the_cpu_needs_only_pytorch():
    program = f"""
import sys
sys.modules.update(dict.fromkeys({[*TOOL_LIBRARIES, *EXTRAS, "triton"]}))  # None makes an import fail
import attnkit, attnkit.compat, torch

q = torch.randn(1, 9, 2, 8, requires_grad=True)
attnkit.softmax_dropout(attnkit.attention(q, q, q, causal=True), 0.1).square().sum().backward()
assert q.grad.any()
with attnkit.use_backend("triton"):
    try:
        attnkit.attention(q, q, q)
    except ValueError as error:
        print(error)
"""
    assert "Triton is not installed" in output_of(program)
