import importlib
import importlib.metadata
import importlib.util
import subprocess
import sys

import pytest
import torch

import attnkit
from attnkit import compat
from attnkit.compat import flag_gems as our_gems
from attnkit.compat import flash_attn as our_flash
from attnkit.compat._hand_back import handed_back
from attnkit.compat.flash_attn.utils import sparse_utils

ROOTS = ("flash_attn", "flash_attn_3", "flag_gems", "unicore", "cuequivariance_torch")
OTHERS = ("flash_attn_interface", "flash_attn_2_cuda", "cuequivariance_ops_torch", "kernels", "video")


REAL_FA4 = """
def flash_attn_func(
    q, k, v, qv=None, gather_kv_indices=None, softmax_scale=None, causal=False, window_size=None, learnable_sink=None,
    softcap=0, num_splits=1, pack_gqa=None, deterministic=False, score_mod=None,
):
    return 'real'
def flash_attn_varlen_func(q, k, v, cu_seqlens_q=None):  # as in a release that had no qv
    return 'real'
"""


def loaded():
    return [name for name in sys.modules if name.partition(".")[0] in ROOTS + OTHERS]


@pytest.fixture
def install():
    """`compat.install`, with every handle removed and every upstream module forgotten afterwards."""
    handles, before = [], {name: sys.modules.pop(name) for name in loaded()}
    yield lambda: handles.append(compat.install()) or handles[-1]
    for handle in handles:
        handle.remove()
    for name in loaded():
        del sys.modules[name]
    sys.modules.update(before)


@pytest.fixture
def bare():
    if any(importlib.util.find_spec(root) for root in ROOTS):
        pytest.skip("one of the real libraries is installed")


@pytest.fixture
def real(tmp_path, monkeypatch):
    """Small packages laid out as the real ones are."""
    files = {
        "flash_attn/__init__.py": "flash_attn_func = 'real'",
        "flash_attn/flash_attn_interface.py": "",
        "flash_attn/layers/__init__.py": "",
        "flash_attn/layers/rotary.py": "apply_rotary_emb = 'real'",
        "flash_attn/cute/__init__.py": "from .interface import flash_attn_func, flash_attn_varlen_func",
        "flash_attn/cute/interface.py": REAL_FA4,
        "flash_attn_3/__init__.py": "",
        "cuequivariance_torch/__init__.py": "from .primitives.triangle import *",
        "cuequivariance_torch/primitives/__init__.py": "",
        "cuequivariance_torch/primitives/triangle.py": "triangle_attention = len\nother = 'real'",
        "kernels.py": "def get_kernel(repo_id, version=None): return 'real'\ndef has_kernel(repo_id): return False",
        "video/wan/modules/attention.py": "import flash_attn_interface\nFLASH_ATTN_3_AVAILABLE = True",
        "flash_attn/bert_padding.py": "pad_input = 'real'",
        "flash_attn/rotary.py": "from flash_attn import flash_attn_func",
        "flash_attn/utils/__init__.py": "",
        "flash_attn/utils/benchmark.py": "timer = 'real'",
        "flag_gems/__init__.py": "from flag_gems.ops import *\ndevice = 'real'",
        "flag_gems/ops/__init__.py": "def flash_attention_forward(): return 'real'\nadd = 'real'",
        "unicore/__init__.py": "import unicore.modules",
        "unicore/modules/__init__.py": "from .softmax_dropout import softmax_dropout\nfrom . import layer",
        "unicore/modules/softmax_dropout.py": "def softmax_dropout(): return 'real'",
        "unicore/modules/layer.py": "from .softmax_dropout import softmax_dropout",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)


def test_imports_give_the_drop_ins_until_removal(bare, install):
    finders, handle = list(sys.meta_path), install()
    import flag_gems
    import flash_attn.bert_padding
    from flash_attn.flash_attn_interface import _flash_attn_forward, _wrapped_flash_attn_forward
    from flash_attn.utils.sparse_utils import get_block_map_meansim
    from unicore.modules import softmax_dropout

    assert get_block_map_meansim is sparse_utils.get_block_map_meansim
    assert flash_attn.flash_attn_func is our_flash.flash_attn_func
    assert flash_attn.bert_padding.pad_input is our_flash.bert_padding.pad_input
    assert _flash_attn_forward is _wrapped_flash_attn_forward is our_flash.flash_attn_interface._flash_attn_forward
    assert (flag_gems.device, flag_gems.ops.flash_attention_forward) == (
        our_gems.device,
        our_gems.flash_attention_forward,
    )
    assert softmax_dropout.__module__ == "attnkit.compat.unicore"
    assert our_flash.__spec__.name == "attnkit.compat.flash_attn"
    with pytest.raises(ModuleNotFoundError, match=r"flash_attn\.ops\.triton\.cross_entropy"):
        import flash_attn.ops.triton.cross_entropy  # so verl and OpenRLHF keep their fallbacks
    handle.remove()
    assert loaded() == [] and sys.meta_path == finders
    assert not any(importlib.util.find_spec(root) for root in ROOTS)


@pytest.mark.parametrize("root", ROOTS)
def test_probes_agree_before_and_after_the_import(bare, install, root):
    handle = install()
    assert importlib.util.find_spec(root).name == root
    version = importlib.metadata.version(root)
    assert version == importlib.metadata.version(root.replace("_", "-").upper())
    assert version == importlib.import_module(root).__version__
    assert importlib.util.find_spec(root).name == root
    handle.remove()
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version(root)


def test_the_drop_ins_stay_until_the_last_handle_goes(bare, install):
    first, second = install(), install()
    first.remove()
    first.remove()
    assert importlib.util.find_spec("flash_attn")
    second.remove()
    assert not importlib.util.find_spec("flash_attn")


def test_a_folder_with_a_librarys_name_is_not_the_library(bare, install, tmp_path, monkeypatch):
    (tmp_path / "flag_gems").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    install()
    assert importlib.import_module("flag_gems").device == our_gems.device


@pytest.mark.parametrize("imported_first", [False, True])
def test_real_flag_gems_and_unicore_keep_all_but_the_functions(real, install, imported_first):
    if imported_first:
        import flag_gems
        import unicore
    handle = install()
    assert bool(loaded()) == imported_first
    import flag_gems
    import unicore

    from attnkit.compat.unicore import softmax_dropout

    assert (flag_gems.device, flag_gems.ops.add) == ("real", "real")
    assert (
        flag_gems.flash_attention_forward is flag_gems.ops.flash_attention_forward is our_gems.flash_attention_forward
    )
    assert flag_gems.ops.flash_attention_backward is our_gems.flash_attention_backward
    assert unicore.modules.softmax_dropout is unicore.modules.layer.softmax_dropout is softmax_dropout
    handle.remove()
    assert flag_gems.flash_attention_forward() == flag_gems.ops.flash_attention_forward() == "real"
    assert not hasattr(flag_gems.ops, "flash_attention_backward")
    assert unicore.modules.softmax_dropout() == unicore.modules.layer.softmax_dropout() == "real"
    assert sys.modules["unicore"] is unicore


def test_a_failed_install_leaves_nothing_behind(real, install, monkeypatch):
    modules = [importlib.import_module(root) for root in ROOTS]
    finders = list(sys.meta_path)
    monkeypatch.setitem(sys.modules, "attnkit.compat.unicore", None)
    with pytest.raises(ImportError):
        install()
    assert sys.meta_path == finders and [sys.modules[root] for root in ROOTS] == modules
    assert sys.modules["flag_gems"].flash_attention_forward() == "real"


def test_a_real_flash_attn_is_hidden_but_for_its_other_modules(real, install):
    original = importlib.import_module("flash_attn.bert_padding"), sys.modules["flash_attn"]
    handle = install()
    from flash_attn import bert_padding, rotary

    assert bert_padding.pad_input is our_flash.bert_padding.pad_input
    assert rotary.flash_attn_func is our_flash.flash_attn_func
    assert importlib.import_module("flash_attn.layers.rotary").apply_rotary_emb == "real"
    assert importlib.import_module("flash_attn.utils.benchmark").timer == "real"
    assert importlib.import_module("flash_attn.utils.sparse_utils").block_map_lut is sparse_utils.block_map_lut
    handle.remove()
    assert (sys.modules["flash_attn.bert_padding"], sys.modules["flash_attn"]) == original
    assert importlib.import_module("flash_attn.rotary").flash_attn_func == "real"


IMPORTS = {
    "flash_attn.bert_padding": "index_first_axis pad_input rearrange unpad_input",
    "flash_attn.cute": "flash_attn_func flash_attn_varlen_func",
    "flash_attn.flash_attn_interface": "flash_attn_gpu flash_attn_varlen_qkvpacked_func _wrapped_flash_attn_backward",
    "flash_attn.layers.rotary": "RotaryEmbedding apply_rotary_emb apply_rotary_emb_func apply_rotary_emb_qkv_",
    "flash_attn.ops.triton.rotary": "apply_rotary",
    "flash_attn.utils.distributed": "all_gather",
    "flash_attn_2_cuda": "varlen_bwd",
    "flash_attn_3.flash_attn_interface": "_flash_attn_forward _flash_attn_backward flash_attn_with_kvcache",
    "flash_attn_interface": "flash_attn_func flash_attn_varlen_func get_scheduler_metadata",
    "cuequivariance_torch": "triangle_multiplicative_update",
    "cuequivariance_torch.primitives.triangle": "triangle_attention triangle_multiplicative_update",
    "cuequivariance_ops_torch.triangle_attention": "CUEQ_TRIATTN_FALLBACK_THRESHOLD",
}


def test_what_real_programs_import_is_there(bare, install):
    install()
    for module, names in IMPORTS.items():
        assert [name for name in names.split() if not hasattr(importlib.import_module(module), name)] == []


def test_a_programs_own_module_of_that_name_is_left_alone(install, tmp_path, monkeypatch):
    (tmp_path / "flash_attn.py").write_text("mine = True")
    monkeypatch.syspath_prepend(tmp_path)
    install()
    assert importlib.import_module("flash_attn").mine


def test_a_real_cuequivariance_loses_only_its_attention(real, install):
    handle = install()
    import cuequivariance_torch as cue

    assert cue.triangle_attention is cue.primitives.triangle.triangle_attention
    assert cue.triangle_attention is compat.cuequivariance_torch.triangle_attention
    assert cue.other == "real"
    handle.remove()
    assert cue.triangle_attention is len


def test_a_real_fa4_gets_the_calls_that_attnkit_refuses(real, install):
    install()
    handed_back.clear()
    from flash_attn.cute import flash_attn_func, flash_attn_varlen_func

    q = torch.randn(1, 5, 2, 8)
    assert torch.equal(flash_attn_func(q, q, q)[0], attnkit.attention(q, q, q))
    assert flash_attn_func(q, q, q, score_mod=print) == flash_attn_varlen_func(q, q, q) == "real"
    assert handed_back == {("flash_attn.cute.interface", "flash_attn_func", "score_mod"): 1}


def test_the_kernels_package_gives_fa3_and_everything_else_as_before(real, install):
    handle = install()
    from kernels import get_kernel, has_kernel

    package = get_kernel("varunneal/flash-attention-3").flash_attn_interface
    assert package.flash_attn_func is compat.flash_attn_interface.flash_attn_func
    assert get_kernel("kernels-community/flash-attn3", version=1).flash_attn_func is package.flash_attn_func
    assert has_kernel("kernels-community/flash-attn3") and get_kernel("kernels-community/activation") == "real"
    handle.remove()
    assert sys.modules["kernels"].get_kernel("kernels-community/flash-attn3") == "real"


def test_wan_is_kept_from_the_path_that_expects_a_pair(real, install):
    install()
    assert importlib.import_module("video.wan.modules.attention").FLASH_ATTN_3_AVAILABLE is False


PROBE = """
import torch
from attnkit import compat
{first}
compat.install()
import transformers.modeling_flash_attention_utils as flash
from transformers import utils
assert utils.is_flash_attn_greater_or_equal("2.8.0") == {found}
assert utils.is_flash_attn_2_available() == ({found} and torch.cuda.is_available())
assert flash.is_flash_attn_3_available() == ({found} and torch.cuda.is_available())
assert not flash.is_flash_attn_4_available()
"""
LISTS_LATE = "(not hasattr(utils.import_utils, 'PACKAGE_DISTRIBUTION_MAPPING'))"


@pytest.mark.parametrize(("first", "found"), [("", True), ("import transformers", LISTS_LATE)])
def test_transformers_probes(bare, first, found):
    """In a new process, because transformers lists the installed distributions once: on import, or at first use."""
    if not importlib.util.find_spec("transformers"):
        pytest.skip("needs transformers")
    program = PROBE.format(first=first, found=found)
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_the_documented_modules_need_only_a_bare_import():
    names = "sdpa.patch aten.patch rocm unicore flag_gems.ops flash_attn.bert_padding flash_attn.utils.sparse_utils"
    names += " flash_attn.layers.rotary flash_attn.cute flash_attn_interface cuequivariance_torch"
    program = "import attnkit\n" + "\n".join(f"attnkit.compat.{name}" for name in names.split())
    run = subprocess.run([sys.executable, "-c", program + "\nattnkit.compat.spda"], capture_output=True, text=True)
    assert run.stderr.splitlines()[-1].startswith("AttributeError: module 'attnkit.compat' has no attribute 'spda'")
