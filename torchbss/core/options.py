"""Checks on options, with one wording everywhere."""

from collections.abc import Collection, Mapping
from numbers import Integral
from typing import Any, TypeVar

Choice = TypeVar("Choice")


def one_of(option: str, value: Any, names: Collection[str]) -> str:
    if not isinstance(value, str) or value not in names:
        raise ValueError(f"unknown {option} {value!r}: choose from {', '.join(names)}")
    return value


def choose(option: str, value: Any, choices: Mapping[str, Choice]) -> Choice:
    return choices[one_of(option, value, choices)]


def whole_number(option: str, value: Any, least: int, most: int | None = None) -> int:
    if not isinstance(value, Integral) or value < least or (most is not None and int(value) > most):
        allowed = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{option} must be a whole number, {allowed}, not {value!r}")
    return int(value)


def optional_count(option: str, value: Any) -> int | None:
    return None if value is None else whole_number(option, value, 1)
