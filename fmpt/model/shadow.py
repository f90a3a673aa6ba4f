"""Changes entries of a dict, such as a module's weights or attributes, for the length of a scope."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any


@contextlib.contextmanager
def shadowed(owner: dict[str, Any], changes: Mapping[str, Any]) -> Iterator[None]:
    before = {key: owner[key] for key in changes if key in owner}
    owner.update(changes)
    try:
        yield
    finally:
        for key in changes.keys() - before.keys():
            owner.pop(key, None)
        owner.update(before)
