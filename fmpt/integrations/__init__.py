"""The front ends for Lightning and the Hugging Face Trainer, and the readers of other trainers' configs."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    """A front end imports its library, so it is imported only when it is asked for."""
    if name not in ("lightning", "transformers"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
