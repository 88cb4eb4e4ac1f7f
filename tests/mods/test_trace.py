"""A trace follows whatever its function reads, is reused where it can be, and says what it cannot lower."""

import functools
import itertools
import math
import types

import pytest
import torch

from attnkit.mods import derive, evaluate, graph, trace, trace_mask_mod, trace_score_mod

CPU = torch.device("cpu")
INPUTS = (torch.tensor([0.5, -2.0]), *torch.tensor([[0, 1], [1, 0], [3, 2], [1, 2]]))
SCALE = 1.0


def check(function):
    torch.testing.assert_close(evaluate.evaluate(trace_score_mod(function, CPU), *INPUTS), function(*INPUTS))


@pytest.fixture
def recorded(monkeypatch):
    """An entry for each time that a function is run to be traced."""
    runs, record = [], trace._record
    monkeypatch.setattr(trace, "_record", lambda *x: runs.append(1) or record(*x))
    monkeypatch.setattr(trace, "_traces", {})
    return runs


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bias, self.config = torch.nn.Embedding(4, 2), types.SimpleNamespace(cap=2.0)

    def modify(self, s, b, h, i, j):
        return torch.tanh(s / self.config.cap) + self.bias.weight[i, h]

    def forward(self, s, b, h, i, j):
        return s * self.config.cap + self.bias.weight[j, h]


def scaled(s, b, h, i, j):
    return s * SCALE


def test_a_new_closure_with_new_tensors_is_not_traced_again(recorded):
    def make(table, layer, width=2):
        inner = functools.partial(lambda s, j, by: s * math.sqrt(by) + table[j] / table.shape[0], by=width)
        return lambda s, b, h, i, j: inner(s, j) + layer.modify(s, b, h, i, j) + scaled(s, b, h, i, j)

    for _ in range(3):
        check(make(torch.randn(5), Layer()))
    assert len(recorded) == 1


def test_new_numbers_and_shapes_give_the_same_text():
    def make(table, cap, width):
        return lambda s, b, h, i, j: cap * torch.tanh(s / cap) + table[h, (i // width - j).clamp(0, width)]

    calls = [(torch.randn(2, 9), 2.0, 1), (torch.randn(7, 5), 1, 3), (torch.randn(2, 4).half(), 30.0, 2)]
    assert len({trace_score_mod(make(*x), CPU).text for x in calls}) == 1


def test_whatever_a_function_reads_may_change(monkeypatch):
    layer, items, named, table = Layer(), [1.0, torch.ones(4)], {"x": 1}, torch.ones(4)
    cell, twin, counter, step = 1.0, table, itertools.count(), torch.sin
    table.factor = 1.0

    def default(s, b, h, i, j, by=1.0, *, shift=0):
        return s * by + shift

    def read(holder):
        return holder.config.cap

    functions = [
        scaled,
        default,
        layer,
        layer.modify,
        functools.partial(default, shift=items[1][0]),
        lambda s, b, h, i, j: step(s) * cell + 1 / (s * 0 * cell).sigmoid(),
        lambda s, b, h, i, j: s * items[0] + items[1][j] + named["x"],
        lambda s, b, h, i, j: s * read(layer),
        lambda s, b, h, i, j: s * sum(x * cell * SCALE for x in (1, 2)),
        lambda s, b, h, i, j: s * table[i] + twin[j] * table.factor,
        lambda s, b, h, i, j: s * table.sum().item() + (2 * table)[j],
        lambda s, b, h, i, j: s if table[0] > 1 else -s,
        lambda s, b, h, i, j: s + len(table),
    ]
    for change in range(12):
        for function in functions:
            check(function)
        match change:
            case 0:
                monkeypatch.setitem(globals(), "SCALE", 3.0)
            case 1:
                default.__defaults__, default.__kwdefaults__ = (2.0,), {"shift": 5}
            case 2:
                layer.config.cap = 7.0
            case 3:
                layer.bias = torch.nn.Embedding(6, 2)
            case 4:
                cell = -2
            case 5:
                items[:], named["x"] = (4.0, torch.randn(4)), 2
            case 6:
                twin = torch.randn(4)
            case 7:
                table.mul_(3)
            case 8:
                table.factor = 2.0
            case 9:
                step = torch.cos
            case 10:
                table.resize_(6).fill_(0.5)
    assert [trace_score_mod(lambda s, *_: s + next(counter), CPU).floats for _ in "ab"] == [(0.0,), (1.0,)]


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda s, b, h, i, j: s if i > j else -s, "a branch"),
        (lambda s, b, h, i, j: s - s.sum(), "sum"),
        (lambda s, b, h, i, j: s - s.max(), "reduction max"),
        (lambda s, b, h, i, j: torch.lgamma(s), "lgamma"),
        (lambda s, b, h, i, j: math.exp(s), "a Python number"),
        (lambda s, b, h, i, j: s + INPUTS[0], r"shape \(2,\) that is not indexed"),
        (lambda s, b, h, i, j: s + INPUTS[0][s], "not an integer"),
        (lambda s, b, h, i, j: s + torch.ones(2, 2)[i].sum(), "sum of a tensor"),
        (lambda s, b, h, i, j: s & i, "bitwise_and of torch.float32"),
        (lambda s, b, h, i, j: s.round(decimals=2), "round with these arguments"),
    ],
)
def test_an_error_names_the_operation_and_the_line(function, named):
    line = function.__code__.co_firstlineno
    with pytest.raises(NotImplementedError, match=rf"(?s)score_mod .*{named}.*test_trace.py, line {line}: \(lambda"):
        trace_score_mod(function, CPU)


def test_bad_results_and_captures():
    with pytest.raises(TypeError, match=r"mask_mod returns torch\.int64"):
        trace_mask_mod(lambda b, h, i, j: i - j, CPU)
    with pytest.raises(TypeError, match="score_mod returns None"):
        trace_score_mod(lambda *_: None, CPU)
    for tensors, message in (([torch.ones(0)], "with elements"), ([torch.ones(2, device="meta")], "on meta")):
        with pytest.raises(ValueError, match=message):
            trace_score_mod(lambda s, b, h, i, j, x=tensors[0]: x[i], CPU)
    with pytest.raises(ValueError, match="9 tensors"):
        trace_score_mod(lambda s, b, h, i, j: sum(torch.ones(2)[i] for _ in range(9)), CPU)


@pytest.mark.parametrize(
    "text",
    ["", "9", "exec:f:0: 5", "add:f:0,6: 5", "add:f:0,1: 5", "const:f::print() 5", "load:f:3:1 5", "float:f::-1 5"],
)
def test_a_stored_text_is_checked(text):
    with pytest.raises(ValueError, match="not a function"):
        graph.parse(text)


def test_only_a_function_that_may_be_nan_where_hidden_is_guarded():
    table = torch.ones(4)
    tame = [lambda s, b, h, i, j: torch.where(i > j, (s / table[h]).tanh() + (i - j), -math.inf)]
    wild = [
        lambda s, b, h, i, j: s / (i - j),
        lambda s, b, h, i, j: s + table[j],
        lambda s, b, h, i, j: s * torch.where(i > j, 1, -math.inf),
    ]
    assert [derive.is_tame(trace_score_mod(x, CPU).text) for x in tame + wild] == [True, False, False, False]


def test_torch_compile_makes_the_same_trace():
    def run(table, gain, layer):
        def function(s, b, h, i, j):
            bias = table[h, (i - j).clamp(0, 3)] + table[b][j // 2] + layer.bias(i)[h]
            return torch.where(i >= j, gain * layer.modify(s, b, h, i, j) + bias.float(), -math.inf)

        return tuple(trace_score_mod(function, CPU))

    arguments = (torch.randn(2, 4), torch.tensor(2.0), Layer())
    got, want = torch.compile(run, fullgraph=True, backend="eager")(*arguments), run(*arguments)
    assert (got[0], *got[2:]) == (want[0], *want[2:])
    assert all(x is y for x, y in zip(got[1], want[1], strict=True))
