"""Checks on options, with one wording everywhere."""

from collections.abc import Callable, Collection, Mapping
from inspect import signature
from numbers import Integral
from typing import Any

LOWEST_RATE = 400  # hertz; every audio rate that is given in kilohertz lies below it


def one_of(option: str, value: Any, names: Collection[str]) -> str:
    if not isinstance(value, str) or value not in names:
        raise ValueError(f"unknown {option} {value!r}: choose from {', '.join(names)}")
    return value


def choose[Choice](option: str, value: Any, choices: Mapping[str, Choice]) -> Choice:
    return choices[one_of(option, value, choices)]


def whole_number(option: str, value: Any, least: int, most: int | None = None) -> int:
    if not isinstance(value, Integral) or value < least or (most is not None and int(value) > most):
        allowed = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{option} must be a whole number, {allowed}, not {value!r}")
    return int(value)


def optional_count(option: str, value: Any) -> int | None:
    return None if value is None else whole_number(option, value, 1)


def check_sample_rate(sample_rate: float) -> float:
    if not LOWEST_RATE <= sample_rate < float("inf"):
        raise ValueError(f"sample_rate is in hertz (16000 for 16 kHz), at least {LOWEST_RATE}, not {sample_rate}")
    return sample_rate


def takes_any_keyword(target: Callable) -> bool:
    return any(one.kind == one.VAR_KEYWORD for one in signature(target).parameters.values())


def keywords(target: Callable) -> set[str]:
    """What ``target`` takes by name. A class that takes ``**options`` passes them on to its base."""
    names: set[str] = set()
    for each in getattr(target, "__mro__", [target]):
        parameters = signature(each).parameters.values()
        names |= {one.name for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)}
        if not takes_any_keyword(each):
            break
    return names


def check_keywords(owner: str, given: Collection[str], known: Collection[str]) -> None:
    if unknown := sorted(set(given) - set(known)):
        raise ValueError(f"{owner} has no option {unknown[0]!r}: choose from {', '.join(sorted(known))}")
