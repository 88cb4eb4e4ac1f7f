"""Dataclasses from parsed JSON that may be damaged: every value is held to its field's annotation."""

import reprlib
from dataclasses import MISSING, fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

LARGEST = 1e100  # beyond any measurement, and short of where arithmetic on it overflows


def parse(kind: Any, value: Any, where: str) -> Any:
    """`value` as a `kind`, or a ValueError that names the place at fault. `where` names the value."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        (present,) = set(arguments) - {NoneType}
        return None if value is None else parse(present, value, where)
    if origin is list and isinstance(value, list):
        return [parse(arguments[0], item, f"{where}[{number}]") for number, item in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        keys, items = arguments
        return {parse(keys, key, where): parse(items, x, f"{where}[{reprlib.repr(key)}]") for key, x in value.items()}
    if is_dataclass(kind) and isinstance(value, dict):
        return _record(kind, value, where)
    if _fits(kind, value):
        return value
    raise ValueError(f"{where} cannot be {reprlib.repr(value)}")


def _record(kind: Any, value: dict[str, Any], where: str) -> Any:
    kinds = get_type_hints(kind)
    if unknown := [name for name in value if name not in kinds]:
        raise ValueError(f"{where} has the unknown key {reprlib.repr(unknown[0])}")
    # A default that is computed would describe this process, and not the one that wrote the file.
    if absent := [field.name for field in fields(kind) if field.default is MISSING and field.name not in value]:
        raise ValueError(f"{where} has no {absent[0]!r}")
    return kind(**{name: parse(kinds[name], x, f"{where}.{name}") for name, x in value.items()})


def _fits(kind: Any, value: Any) -> bool:
    if get_origin(kind) is Literal:
        return value in get_args(kind)
    if kind in (int, float):
        return type(value) in (int, kind) and abs(value) <= LARGEST
    if kind is str:  # JSON can spell half a surrogate pair, which no stream can write
        return isinstance(value, str) and not any("\ud800" <= letter <= "\udfff" for letter in value)
    return kind is bool and isinstance(value, bool)
