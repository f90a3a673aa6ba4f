"""Names the place in the user's code from which a function of torch is called, alike on all ranks and in all calls."""

import functools
import inspect
import os
import zlib
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from fmpt._compat import is_a_compiled_call


class Site(NamedTuple):
    """The user's calls that lead from the loss, or from the block that is running, to a function of torch."""

    number: int
    line: str = ""  # the last of them, for a message
    is_recomputed: bool = False  # by an activation checkpoint of the user's own
    is_compiled: bool = False  # by a `torch.compile` of the user's own
    is_in_a_module: bool = False


def as_a_root(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function`, so that sites do not depend on how it was reached."""
    return function(*args, **kwargs)


def call_site(block: str, name: str) -> Site:
    """Give the site of the call of `name` that is being made, within `block`."""
    chain = []
    frame: FrameType | None = inspect.currentframe()
    while frame is not None and frame.f_code is not as_a_root.__code__:
        chain.append((frame.f_code, frame.f_lasti, frame.f_globals.get("__name__", "")))
        frame = frame.f_back
    return _site(block, name, tuple(chain))


@functools.lru_cache(1 << 14)
def _site(block: str, name: str, chain: tuple[tuple[CodeType, int, str], ...]) -> Site:
    """Frames of torch and of fmpt differ between passes, and are left out."""
    places = [block, name]
    modules = set()
    line = ""
    for code, instruction, module in chain:
        modules.add(module)
        if not str(module).startswith(("torch.", "fmpt.")):
            line_and_columns = list(code.co_positions())[instruction // 2]
            places.append(f"{code.co_qualname} {line_and_columns}")
            line = line or f" at {os.path.basename(code.co_filename)}:{line_and_columns[0]}"
    text = "\n".join(places).encode()
    number = zlib.crc32(text) << 20 | zlib.adler32(text) % (1 << 20)
    is_compiled = any(is_a_compiled_call(code) for code, _, _ in chain)
    return Site(number, line, "torch.utils.checkpoint" in modules, is_compiled, "torch.nn.modules.module" in modules)
