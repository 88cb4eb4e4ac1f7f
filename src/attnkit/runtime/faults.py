"""Faults that only a kernel can see. It notes one in host memory, and the next call on its device raises it.

Nothing waits for the device. The note is one word: a cause's number in its low `CAUSE_BITS`, and above them the index
of the sequence, so programs that race to write it leave one whole note.
"""

import ctypes
import functools

import torch

from attnkit.runtime import internals

CAUSE_BITS = 8

_CAUSES: dict[int, str] = {}


def cause(number: int, message: str) -> int:
    """Gives a number its message, in which `{}` is the index. The number is compiled into kernels, so it is fixed."""
    assert 0 < number < 2**CAUSE_BITS and _CAUSES.setdefault(number, message) == message
    return number


class Mailbox:
    """Two words: the note, and whether it has been raised."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        with torch.inference_mode(False):
            self.tensor = torch.zeros(2, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
        self.words = (ctypes.c_int64 * 2).from_address(self.tensor.data_ptr())

    def raise_once(self) -> None:
        """Kernels that are still queued may note the same fault again, so the words are cleared behind them."""
        note, raised = self.words
        if raised or not note or (self.device.type == "cuda" and internals.is_capturing()):
            return
        self.words[1] = 1
        self.tensor.copy_(torch.zeros_like(self.tensor, device=self.device), non_blocking=True)
        message = _CAUSES[note % 2**CAUSE_BITS].format(note >> CAUSE_BITS)
        raise ValueError(
            f"in an earlier attnkit call on {self.device}, {message}. The rows concerned are NaN, and this call has "
            "not run. With ATTNKIT_CHECK=1 the faulty call raises at once"
        )


@functools.cache
def mailbox(device: torch.device) -> Mailbox:
    return Mailbox(device)
