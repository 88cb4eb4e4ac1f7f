"""A kernel that keeps some SMs of an NVIDIA GPU to itself, and does nothing with them.

Each block takes all the shared memory that a block may have. No other block then fits on its SM, since even one
that asks for none needs the KiB that CUDA reserves. It is in Gluon, where shared memory is explicit.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.runtime import driver


@gluon.jit
def _special(INSTRUCTION: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise(INSTRUCTION, "=l", [], dtype=gl.int64, is_pure=False, pack=1)


@gluon.jit(do_not_specialize=["milliseconds"])
def hold_sms(
    places: gl.tensor,
    release: gl.tensor,
    released: gl.tensor,
    sink: gl.tensor,
    milliseconds: gl.tensor,
    KIB: gl.constexpr,
) -> None:
    """Each block writes its SM's number to `places`, then waits until `release` is set or its time is up."""
    NOW: gl.constexpr = "mov.u64 $0, %globaltimer;"
    LAYOUT: gl.constexpr = gl.BlockedLayout([8], [32], [1], [0])
    block, words = gl.program_id(0), gl.arange(0, 256, layout=LAYOUT)
    ballast = gl.allocate_shared_memory(gl.int32, [KIB, 256], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    ballast.index(block % KIB).store(words)

    deadline = _special(NOW) + milliseconds.to(gl.int64) * 1_000_000
    gl.store(places + block, _special("{ .reg .u32 n; mov.u32 n, %smid; cvt.u64.u32 $0, n; }"), cache_modifier=".wt")
    told = gl.load(release, volatile=True)
    while (told == 0) & (_special(NOW) < deadline):
        told = gl.load(release, volatile=True)
    gl.store(released + block, told)
    gl.store(sink + block * 256 + words, ballast.index(block % KIB).load(LAYOUT))  # or the ballast is optimised away


class Holder:
    """Holds `count` SMs from a stream of its own, for `limit` seconds at most, whatever becomes of the host."""

    def __init__(self, count: int, device: torch.device, limit: float) -> None:
        self.count, self.device, self.limit = count, device, limit
        self._stream = torch.cuda.Stream(device, priority=-1)  # from another pool than the timed work's
        self._kib = driver.active.utils.get_device_properties(self._stream.device_index)["max_shared_mem"] // 1024
        self._places, self._released = (torch.empty(count, dtype=torch.int64, device=device) for _ in range(2))
        self._release = torch.empty(1, dtype=torch.int64, device=device)
        self._sink = torch.empty(count, 256, dtype=torch.int32, device=device)
        self._start(milliseconds=0)  # loading a kernel waits for those that run, so load each of ours now
        torch.cuda.synchronize(device)

    @contextmanager
    def hold(self) -> Iterator[None]:
        """The SMs are held until the work that the block queues on the current stream is done.

        Raises RuntimeError if they were not, as when the block waits for the whole device.
        """
        self._start(round(self.limit * 1e3))
        try:
            give_up = time.monotonic() + self.limit
            while min(places := self._places.tolist()) < 0 and time.monotonic() < give_up:
                pass
            if min(places) < 0 or len(set(places)) < self.count:
                raise RuntimeError(f"{self.count} SMs could not be held; the blocks ran on {places}")
            yield
        finally:
            self._release.fill_(1)
            torch.cuda.synchronize(self.device)
        if not all(self._released.tolist()):
            raise RuntimeError(f"the SMs were given up after {self.limit:g} s, before the work was done")

    def _start(self, milliseconds: int) -> None:
        self._places.fill_(-1)
        self._release.fill_(0)
        torch.cuda.synchronize(self.device)
        with torch.cuda.stream(self._stream):
            arguments = (self._places, self._release, self._released, self._sink, milliseconds)
            hold_sms[(self.count,)](*arguments, KIB=self._kib, num_warps=1)
