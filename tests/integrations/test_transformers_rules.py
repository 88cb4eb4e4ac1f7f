"""Mask functions, however they are written, against their own elements."""

import pytest
import torch

from attnkit.integrations.transformers import register

transformers = pytest.importorskip("transformers")
register()

LENGTH = 12
TABLES = {
    "documents": [0] * 5 + [1] * 7,
    "positions": [*range(5), *range(7)],
    "strided": [*range(0, 10, 2), *range(7)],
    "scattered": [0, 0, 1, 1, 0, 0, 2, 2, 2, 1, 1, 1],
}


def within(table, rule):
    return lambda t, b, q, k: (t["documents"][b, q] == t["documents"][b, k]) & rule(t[table][b, q], t[table][b, k])


RANGES = {
    "causal": lambda t, b, q, k: q >= k,
    "lopsided window": lambda t, b, q, k: (k >= q - 3) & (k < q + 2),
    "two windows": lambda t, b, q, k: (torch.abs(q - k) < 4) & (q - k <= 2),
    "ahead only": lambda t, b, q, k: k >= q,
    "diagonal": lambda t, b, q, k: k == q,
    "documents": lambda t, b, q, k: t["documents"][b, k] == t["documents"][b, q],
    "window in positions": within("positions", lambda q, k: (k <= q) & (k > q - 3)),
}
SPANS = {
    "behind only": lambda t, b, q, k: (k <= q - 2) & (k > q - 6),
    "chunks": lambda t, b, q, k: (q - t["origins"][b]) // 4 == (k - t["origins"][b]) // 4,
    "window in chunks": lambda t, b, q, k: SPANS["chunks"](t, b, q, k) & (abs(q - k) < 2.5),
}
BITS = {
    "window in strided positions": within("strided", lambda q, k: (k <= q) & (k > q - 3)),
    "positions without documents": lambda t, b, q, k: t["positions"][b, k] <= t["positions"][b, q],
    "documents in pieces": lambda t, b, q, k: t["scattered"][b, q] == t["scattered"][b, k],
    "earlier documents": lambda t, b, q, k: t["documents"][b, k] <= t["documents"][b, q],
    "two tables": lambda t, b, q, k: t["documents"][b, q] >= t["positions"][b, k],
    "one pair more": lambda t, b, q, k: (k <= q) | ((q == 3) & (k == 7)),
    "prefix": lambda t, b, q, k: k < 5,
    "unequal": lambda t, b, q, k: q != k,
    "blocks": lambda t, b, q, k: q // 4 == k // 4,
    "fraction": lambda t, b, q, k: k > q - 2.5,
    "by row": lambda t, b, q, k: k <= q + b,
    "not pointwise": lambda t, b, q, k: t["documents"].index_select(0, b.reshape(1)).sum() // 2 + q >= k + 5,
}


@pytest.mark.parametrize("name", [*RANGES, *SPANS, *BITS])
def test_a_rule_keeps_its_meaning(device, calls, name):
    tables = {table: torch.tensor([values] * 2, device=device) for table, values in TABLES.items()}
    tables["origins"] = torch.tensor([0, 3], device=device)
    rule, index = (RANGES | SPANS | BITS)[name], torch.arange(LENGTH, device=device)
    mask = transformers.AttentionMaskInterface()["attnkit"](
        2, LENGTH, LENGTH, mask_function=lambda b, h, q, k: rule(tables, b, q, k), device=device
    )
    q, k, v = torch.randn(3, 2, 2, LENGTH, 16, device=device)
    out, _ = transformers.AttentionInterface()["attnkit"](torch.nn.Module(), q, k, v, mask)
    kept = torch.stack([rule(tables, b, index[:, None], index).expand(1, LENGTH, LENGTH) for b in index[:2]])
    weights = (q @ k.mT / 4).masked_fill(~kept, -torch.inf).softmax(-1).nan_to_num()
    torch.testing.assert_close(out.transpose(1, 2), weights @ v, atol=1e-4, rtol=0)
    inputs = calls[0][0]
    assert inputs.mask is None
    assert (inputs.range_starts is not None, inputs.tile_bits is not None) == (name in SPANS, name in BITS)
