"""Checks of single values. Each returns the value in a plain type, or raises an error that names it."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from inspect import iscoroutinefunction
from numbers import Integral, Real
from typing import Any, TypeGuard

from forerun.errors import ForerunError, must_be

ANY_VOCABULARY = 2**24  # the bound of token ids until a model is loaded
_MAX_STOPS, _MAX_STOP_LENGTH = 256, 1024
_MAX_WORDS, _MAX_WORD_LENGTH, _MAX_WORD_IDS = 4096, 128, 2**18


def whole_number(name: str, value: object, low: float = 1, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        bounds = f"from {low} to {high}" if high < math.inf else f"of at least {low}"
        raise must_be(name, value, f"a whole number {bounds}")
    return int(value)


def real_number(name: str, value: Any, low: float, high: float, *, above: bool = False) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not low <= value <= high or (above and value == low):
        bounds = f"above {low} up to {high}" if above else f"from {low} to {high}"
        raise must_be(name, value, f"a number {bounds}")
    return float(value)


def is_list(value: object) -> TypeGuard[Collection[Any]]:
    """Whether it holds items in an order, as an array does too, and is no text."""
    is_sized = isinstance(value, Collection) and getattr(value, "shape", None) != ()
    return is_sized and not isinstance(value, str | bytes | Mapping | Set)


def checked_stop(name: str, value: object, vocab_size: int) -> tuple[str, ...]:
    return _strings(name, value, _MAX_STOPS, _MAX_STOP_LENGTH)


def checked_words(name: str, value: object, vocab_size: int) -> tuple[str, ...]:
    return _strings(name, value, _MAX_WORDS, _MAX_WORD_LENGTH)


def _strings(name: str, value: object, most: int, longest: int) -> tuple[str, ...]:
    strings = [value] if isinstance(value, str) else value
    if not isinstance(strings, Sequence) or not all(isinstance(each, str) and each for each in strings):
        raise must_be(name, value, "a string or a list of strings, none of them empty")
    if len(strings) > most or any(len(each) > longest for each in strings):
        raise ForerunError(f"{name} takes up to {most} strings of up to {longest} characters.")
    return tuple(strings)


def checked_ids(name: str, value: object, vocab_size: int) -> tuple[int, ...]:
    if not isinstance(value, list | tuple | set | frozenset) or len(value) > _MAX_STOPS:
        raise must_be(name, value, f"a list of up to {_MAX_STOPS} token ids")
    return tuple(whole_number(f"A token id in {name}", token, 0, vocab_size - 1) for token in value)


def checked_word_ids(name: str, value: object, vocab_size: int) -> tuple[tuple[int, ...], ...]:
    if not isinstance(value, list | tuple) or not all(
        isinstance(word, list | tuple) and word for word in value[: _MAX_WORD_IDS + 1]
    ):
        raise must_be(name, value, "a list of lists of token ids, none of them empty")
    lengths = [*map(len, value[: _MAX_WORD_IDS + 1])]
    if sum(lengths) > _MAX_WORD_IDS or max(lengths, default=0) > _MAX_WORD_LENGTH:
        raise ForerunError(f"{name} takes up to {_MAX_WORD_IDS:,} ids, in lists of up to {_MAX_WORD_LENGTH}.")
    return tuple(checked_ids(name, word, vocab_size) for word in value)


def checked_function(name: str, value: object, vocab_size: int) -> Callable[..., object]:
    # A coroutine and an instance are both true, so either would end every reply at its first token.
    if not callable(value) or isinstance(value, type) or iscoroutinefunction(value):
        raise must_be(name, value, "a function or a callable object, and neither async nor a class")
    return value


def checked_functions(name: str, value: object, vocab_size: int) -> tuple[Callable[..., object], ...]:
    if not isinstance(value, list | tuple):
        raise must_be(name, value, "a list of functions")
    return tuple(checked_function(f"{name}[{index}]", each, vocab_size) for index, each in enumerate(value))


def checked_biases(name: str, value: object, vocab_size: int) -> dict[int, float]:
    """False bans its token."""
    if not isinstance(value, Mapping):
        raise must_be(name, value, "a mapping from token ids to numbers")
    return {
        whole_number(f"A token id in {name}", token, 0, vocab_size - 1): (
            -math.inf if bias is False else real_number(f"{name}[{token}]", bias, -100, 100)
        )
        for token, bias in value.items()
    }
