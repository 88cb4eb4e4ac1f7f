"""Files that appear whole or not at all, and that replace no other by accident."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any


def check_writable(path: Path) -> None:
    """Refuse a path now, rather than after minutes of measuring."""
    if path.is_dir():
        raise ValueError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: the folder {path.parent} does not exist")
    if not os.access(path.parent, os.W_OK):
        raise ValueError(f"cannot write {path}: the folder {path.parent} is read-only")


@contextmanager
def unused(path: Path, *companions: str) -> Iterator[Path]:
    """The first of run.json, run.2.json, ... that is free, and is free with each suffix of `companions` too.

    An empty file holds the name against other processes. It is removed if nothing is written to it.
    """
    for number in count(1):
        free = path if number == 1 else path.with_suffix(f".{number}{path.suffix}")
        if not any(os.path.lexists(free.with_suffix(suffix)) for suffix in companions):
            with suppress(FileExistsError):
                free.touch(exist_ok=False)
                break
    try:
        yield free
    finally:
        if free.is_file() and not free.stat().st_size:
            free.unlink()


def write_whole(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    """A dataclass is written as its fields."""
    write_whole(path, (json.dumps(value, indent=1, allow_nan=False, default=vars) + "\n").encode())
