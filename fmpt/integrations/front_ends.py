"""What the front ends share: their libraries' versions, and keywords that a trainer's own settings also decide."""

import contextlib
import importlib.metadata
import re
from collections.abc import Iterator, Mapping
from typing import Any

import fmpt


def require_version(package: str, least: tuple[int, int], tested: str) -> None:
    """Refuse a library that is missing or too old.

    The next major version is refused too, since a front end overrides methods that are not public there.
    """
    major, minor = least
    remedy = f'Install it with: pip install "{package}>={major}.{minor},<{major + 1}". {tested} was tested.'
    try:
        version = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        raise ImportError(f"This front end of fmpt needs {package}. {remedy}") from None
    installed = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if not least <= installed < (major + 1, 0):
        raise ImportError(f"This front end of fmpt does not work with {package} {version}. {remedy}")


def check_keywords(keywords: Mapping[str, Any]) -> None:
    """Refuse keywords that `build_step` would refuse, or that no trainer can honour."""
    if "optimizer" in keywords:
        raise fmpt.ConfigError(
            "optimizer= cannot be honoured here: the trainer's own optimizer is followed, so choose it there."
        )
    fmpt.build_step(len, **keywords)


def plain_value(keyword: Any) -> Any:
    """Give the value that a keyword's transform stands for."""
    if isinstance(keyword, fmpt.Transform):
        return next(iter(keyword.settings.values()), True)
    return keyword


def reconciled(keywords: Mapping[str, Any], theirs: Mapping[str, tuple[Any, str]]) -> dict[str, Any]:
    """Add to `keywords` those that the trainer's settings give, and refuse any on which they disagree.

    `theirs` has each value with the setting that it is from.
    """
    merged = dict(keywords)
    for key, (value, source) in theirs.items():
        if key in keywords and plain_value(keywords[key]) != plain_value(value):
            raise fmpt.ConfigError(f"{key}={keywords[key]!r} disagrees with {source}. Set it in one place, the latter.")
        merged.setdefault(key, value)
    return merged


def splits_the_model(keywords: Mapping[str, Any]) -> bool:
    """Tell whether no rank holds the whole model with these keywords."""
    return plain_value(keywords.get("zero")) == 3 or any(size_of(keywords, key) > 1 for key in ("tp", "pp", "ep"))


def needs_other_ranks(keywords: Mapping[str, Any]) -> bool:
    """Tell whether no rank is to run the model alone with these keywords."""
    return splits_the_model(keywords) or size_of(keywords, "cp") > 1


def size_of(keywords: Mapping[str, Any], key: str) -> int:
    """Count the ranks in a group of `tp`, `pp`, `cp` or `ep`."""
    return plain_value(keywords.get(key, 1))


@contextlib.contextmanager
def changed(owner: object, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of one of a trainer's objects for a while. It may hide a method of the object's class."""
    before = getattr(owner, name)
    was_its_own = name in vars(owner)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if was_its_own or name not in vars(owner):  # the second is a property
            setattr(owner, name, before)
        else:
            delattr(owner, name)
