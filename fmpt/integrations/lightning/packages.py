"""Lightning's two packages, `lightning.pytorch` and `pytorch_lightning`, which have equal code and share no class.

A trainer needs a strategy of its own package, but the strategy is made first. So our class passes for either package's
`DDPStrategy`, and each object gets one of them as its real base.
"""

import functools
import importlib
import importlib.metadata
import sys
from types import ModuleType
from typing import Any

from fmpt.integrations.front_ends import require_version

_MODULES = {"lightning": "lightning.pytorch", "pytorch-lightning": "pytorch_lightning"}
_require = functools.partial(require_version, least=(2, 5), tested="2.6.6")


def require_one() -> None:
    """Refuse to go on without Lightning, or with one that is too old."""
    _require(next(filter(_is_installed, _MODULES), "lightning"))


def register(strategy: type) -> list[ModuleType]:
    """Have `strategy` pass for a `DDPStrategy` of each package that the script has imported, and give those.

    The other is left alone, since the package that is imported last takes over the logging of both.
    """
    found = []
    for name, module in _MODULES.items():
        if module in sys.modules and _is_served(name):
            found.append(importlib.import_module(module))
    for package in found:
        package.strategies.DDPStrategy.register(strategy)
    return found


def likeliest(strategy: type) -> ModuleType:
    """Register `strategy`, and guess its trainer's package. If the script has imported none, import all."""
    if not register(strategy):
        for name, module in reversed(_MODULES.items()):
            if module in sys.modules:
                _require(name)
            if _is_served(name):
                importlib.import_module(module)
    return register(strategy)[0]


def package_of(value: object) -> ModuleType | None:
    """Find the package from whose classes `value` descends."""
    for kind in type(value).__mro__:
        for module in _MODULES.values():
            if kind.__module__.startswith(f"{module}."):
                return importlib.import_module(module)
    return None


def based_on(strategy: type, package: ModuleType) -> Any:
    """Give the subclass of `strategy` whose `super()` leads to the `DDPStrategy` of `package`."""
    return _joined(as_written(strategy), package.strategies.DDPStrategy)


def as_written(strategy: type) -> type:
    """Give the class that `based_on` started from."""
    return vars(strategy).get("written_as", strategy)


@functools.cache
def _joined(strategy: type, base: type) -> type:
    members = {"__module__": strategy.__module__, "__qualname__": strategy.__qualname__, "written_as": strategy}
    return type(strategy.__name__, (strategy, base), members)


def _is_installed(name: str) -> bool:
    try:
        importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return False
    return True


def _is_served(name: str) -> bool:
    try:
        _require(name)
    except ImportError:
        return False
    return True
