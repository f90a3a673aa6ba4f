"""The errors that fmpt raises. Each message names the cause and the remedy."""

import difflib
import math
from collections.abc import Iterable
from numbers import Integral, Real


class Error(Exception):
    """Base of every error that fmpt raises."""


class ConfigError(Error, ValueError):
    """A setting is invalid, or does not suit the model or the ranks."""


class ModelError(Error, ValueError):
    """The model cannot be trained as it is."""


class BatchError(Error, ValueError):
    """A batch cannot be split or weighed."""


class LossError(Error, ValueError):
    """`loss_fn` did or returned something that a step cannot use."""


class StateError(Error, ValueError):
    """A state does not fit the step, or was donated."""


class DivergedError(Error, ArithmeticError):
    """Step after step was skipped, and no lower loss scale can help."""


class RankError(Error, RuntimeError):
    """Another rank failed, died, or made a different call."""


class CheckpointError(Error):
    """A checkpoint or a file of weights cannot be read or written."""


def listing(names: Iterable[object], most: int = 8) -> str:
    """The first few of `names`, for a message."""
    names = [str(name) for name in names]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.7) -> str:
    """A sentence that offers the nearest known word, or nothing."""
    close = difflib.get_close_matches(word[:200], list(known), n=1, cutoff=cutoff)
    return f" Did you mean {close[0]!r}?" if close else ""


def require_count(name: str, value: object, least: int = 1) -> None:
    """Refuse a setting that is not a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ConfigError(f"{name}={value!r} is not valid. Use a whole number of at least {least}.")


def require_number(
    name: str, value: object, least: float = 0, *, above: float = -math.inf, below: float = math.inf
) -> None:
    """Refuse a setting that is not a finite number in its range."""
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not (number >= least and above < number < below):
        low = f"above {above:g}" if above >= least else f"of at least {least:g}"
        high = f" and below {below:g}" if below < math.inf else ""
        raise ConfigError(f"{name}={value!r} is not valid. Use a finite number {low}{high}.")
