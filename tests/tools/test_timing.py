import itertools
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from attnkit.tools import timing


@pytest.fixture
def clock(monkeypatch):
    """A clock that moves only when a call moves it, so that no test depends on the machine's load."""
    state = SimpleNamespace(now=0.0, log=[])

    def call(name, seconds):
        def run():
            state.now += seconds() if callable(seconds) else seconds
            state.log.append(name)

        return run

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: state.now))
    state.call = call
    return state


def test_gives_seconds_a_call_within_the_budget(clock):
    timings = timing.race({"a": clock.call("a", 0.001), "b": clock.call("b", 0.004)}, device="cpu", budget=0.12)
    assert timings["a"].seconds == pytest.approx(0.001)
    assert timings["b"].seconds == pytest.approx(0.004)
    assert clock.now == pytest.approx(0.24, rel=0.1)


def test_a_stall_does_not_move_the_median(clock):
    seconds = itertools.chain([0.01] * 4, [5.0], itertools.repeat(0.01))
    timings = timing.race({"a": clock.call("a", lambda: next(seconds))}, device="cpu", budget=0.06)
    assert timings["a"].seconds == pytest.approx(0.01)


def test_every_call_follows_every_other(clock):
    timing.race({name: clock.call(name, 0.01) for name in "abc"}, device="cpu", budget=0.06)
    timed = clock.log[6:]
    assert set(itertools.pairwise(timed)) >= set(itertools.permutations("abc", 2))


def test_a_long_call_gets_three_samples(clock):
    timing.race({"a": clock.call("a", 1.0)}, device="cpu", budget=0.06)
    assert len(clock.log) == 2 + 3


def test_copies_take_turns_inside_an_untimed_context(clock):
    @contextmanager
    def context():
        clock.now += 1
        clock.log.append("(")
        yield
        clock.log.append(")")

    copies = [clock.call("x", 0.01), clock.call("y", 0.01)]
    timings = timing.race({"a": copies}, device="cpu", budget=0.06, contexts={"a": context})
    assert timings["a"].seconds == pytest.approx(0.01)
    assert "".join(clock.log) == "(xyx)" + "(y)(x)" * 3


def test_a_disturbance_is_held_for_half_the_samples_and_entering_it_is_not_timed(clock):
    clock.factor = 1

    @contextmanager
    def disturbance():
        clock.now, clock.factor = clock.now + 5, 3
        yield
        clock.factor = 1

    calls = {"slowed": clock.call("a", lambda: 0.001 * clock.factor), "steady": clock.call("b", 0.002)}
    pairs, errors = timing.race_disturbed(calls, disturbance, device="cpu")
    assert pairs == {"slowed": pytest.approx((0.001, 0.003)), "steady": pytest.approx((0.002, 0.002))} and not errors


@pytest.mark.gpu
def test_a_short_backward_is_replayed_without_the_hosts_time():
    with timing.side_stream():
        x = torch.randn(1024, device="cuda", requires_grad=True)
        y = x.sin()
    result = timing.race({"a": lambda: torch.autograd.grad(y, x, y, retain_graph=True)}, graph_below=1.0)["a"]
    assert result.capture_error is None
    assert result.seconds < result.eager_seconds
