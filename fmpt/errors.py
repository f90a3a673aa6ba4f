"""The errors that fmpt raises. Each message names the cause and the remedy."""

import difflib
import math
import os
import re
import reprlib
import sys
from collections.abc import Iterable
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np

MOST_RANKS = 1 << 20
_FP32_MAX = 3.4e38  # the kernels take their settings in fp32


class Error(Exception):
    """Base of every error that fmpt raises. Control characters in its message, which may hold any name, are escaped."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(self._escaped(arg) if isinstance(arg, str) else arg for arg in args))

    @staticmethod
    def _escaped(message: str) -> str:
        return printable(message)


class ConfigError(Error, ValueError):
    """A setting is invalid, or does not suit the model or the ranks."""


class ModelError(Error, ValueError):
    """The model cannot be trained as it is."""


class StartAgain(Error):
    """Raised on all ranks by passes whose shortcut may not have been exact. It never reaches a step's caller."""


class BatchError(Error, ValueError):
    """A batch cannot be split or weighed."""


class RowsBelongTogether(BatchError):
    """Rows that the loss needs together are on different ranks, or in different microbatches."""


class Uncuttable(BatchError):
    """A batch does not show which part of each leaf belongs to which row. `cause` says why, in a clause."""

    cause = ""

    @classmethod
    def because(cls, cause: str, parts: int | None = None) -> "Uncuttable":
        """Make the error for a batch that was to be cut into `parts`."""
        into = f" into {parts}" if parts else ""
        error = cls(
            f"The batch cannot be cut{into}: {cause}. Give every tensor one row an example in dimension 0, "
            "or cut it yourself and pass each rank fmpt.Microbatches([...])."
        )
        error.cause = cause
        return error


class LossError(Error, ValueError):
    """`loss_fn` did or returned something that a step cannot use."""


class StateError(Error, ValueError):
    """A state does not fit the step, or was donated."""


class DivergedError(Error, ArithmeticError):
    """Step after step was skipped, and no lower loss scale can help."""


class RankError(Error, RuntimeError):
    """Another rank failed, died, or made a different call."""

    @staticmethod
    def _escaped(message: str) -> str:
        return "\n".join(map(printable, message.split("\n")))  # it may quote a traceback


class CheckpointError(Error):
    """A checkpoint or a file of weights cannot be read or written."""


class _Brief(reprlib.Repr):
    """Writes a few members of a few levels, so that containers which share members cost no more than others."""

    def __init__(self) -> None:
        super().__init__()
        self.maxlevel = 2
        self.maxstring = self.maxother = 60

    def repr_int(self, number: int, level: int) -> str:
        """Write a huge number by its size. Its digits would take quadratic time, and Python refuses to give them."""
        if abs(number) < 10**30:
            return repr(number)
        sign = "-" if number < 0 else ""
        return f"about {sign}10**{int(math.log10(abs(number)))}"


def printable(text: str) -> str:
    """Escape what a terminal would obey or hide: control characters, line breaks, and changes of direction."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def listing(names: Iterable[object], most: int = 8) -> str:
    """Join the first few of `names`, for a message."""
    names = [str(name) for name in names]
    first = printable(", ".join(names[:most]))
    if len(names) > most:
        return f"{first} and {len(names) - most} more"
    return first


def suggestion(word: object, known: Iterable[str], cutoff: float = 0.7) -> str:
    """Give a sentence that offers the nearest known word, or nothing."""
    close = difflib.get_close_matches(str(word)[:200], list(known), n=1, cutoff=cutoff)
    return f" Did you mean {close[0]!r}?" if close else ""


def shown(value: object) -> str:
    """Write a value for a message, briefly however large it is."""
    return printable(_Brief().repr(value))


def invalid(name: str, value: object, wanted: str) -> ConfigError:
    """Make the error for a setting that is not what is `wanted`."""
    return ConfigError(f"{name}={shown(value)} is not valid. Use {wanted}.")


def require_kind(name: str, value: object, kind: Any, wanted: str) -> None:
    """Refuse a setting that is not an instance of `kind`."""
    if not isinstance(value, kind):
        raise invalid(name, value, wanted)


def require_flag(name: str, value: object) -> None:
    """Refuse a setting that is not True, False, 0 or 1. A word such as "no" would count as true."""
    if not isinstance(value, Integral | np.bool_) or value not in (0, 1):
        raise invalid(name, value, "True or False")


def require_path(name: str, value: Any) -> Path:
    """Give a setting as a `Path`, or refuse it."""
    if not isinstance(value, str | os.PathLike) or not 0 < len(os.fspath(value)) < 4096 or "\0" in str(value):
        raise invalid(name, value, "a path, as a str or a Path")
    return Path(value)


def require_function(name: str, value: object, takes: str) -> None:
    """Refuse a setting that cannot be called. `takes` names its arguments, for the message."""
    if not callable(value):
        raise invalid(name, value, f"a function of {takes}")


def require_count(name: str, value: object, least: int = 1, most: float = sys.maxsize) -> None:
    """Refuse a setting that is not a whole number in its range."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise invalid(name, value, f"a whole number of at least {least}")
    if int(value) > most:
        raise invalid(name, value, f"a whole number of at most {most:,}")


def require_number(
    name: str, value: object, least: float = 0, *, above: float = -math.inf, below: float = math.inf
) -> None:
    """Refuse a setting that is not a finite number in its range."""
    if isinstance(value, Real) and not isinstance(value, bool) and -_FP32_MAX < value < _FP32_MAX:  # type: ignore[operator]
        number = float(value)
        if number >= least and above < number < below:
            return
    wanted = "a finite number"
    if least > above:
        wanted += f" of at least {least:g}"
    elif above > -math.inf:
        wanted += f" above {above:g}"
    if below < math.inf:
        wanted += f" and below {below:g}"
    raise invalid(name, value, wanted)


def require_size(name: str, value: object) -> int:
    """Give a setting in bytes, or refuse it. It is a number of them, or text such as "20GB", "20 GiB" or "1.5g"."""
    size = value
    if isinstance(value, str):
        found = re.fullmatch(r"\s*(\d[\d_]{0,30}\.?\d{0,30}|\.\d{1,30})\s*(?:([KMGT])(I?))?B?\s*", value.upper())
        if found:
            number, prefix, is_binary = found.groups()
            base = 1024 if is_binary else 1000
            size = float(number.replace("_", "")) * base ** " KMGT".index(prefix or " ")
    if isinstance(size, bool) or not isinstance(size, Real) or not 1024 <= size < _FP32_MAX:  # type: ignore[operator]
        raise invalid(name, value, 'a size such as "20GB" or "20GiB", or a number of bytes of at least 1024')
    return int(float(size))
