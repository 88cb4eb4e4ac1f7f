"""Files that appear whole or not at all."""

import json
import os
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
