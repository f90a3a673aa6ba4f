"""Finds modules in a model: its repeated blocks, or those that the user names."""

import fnmatch
from collections import Counter
from collections.abc import Iterable, Sequence

from torch import nn

from fmpt.errors import ConfigError, listing, suggestion
from fmpt.model.template import Parts

Blocks = str | type | Sequence[str | type] | None


def matches(name: str, pattern: str) -> bool:
    """Whether the dotted `name` ends with `pattern`, whose wildcards stay within one part of the name."""
    parts, wanted = name.split("."), pattern.split(".")
    return len(parts) >= len(wanted) and all(map(fnmatch.fnmatchcase, parts[-len(wanted) :], wanted))


def no_match(setting: str, pattern: object, names: Iterable[str]) -> ConfigError:
    known = list(dict.fromkeys(".".join("*" if p.isdigit() else p for p in name.split(".")) for name in names if name))
    hint = suggestion(str(pattern), [name.split(".", cut)[-1] for name in known for cut in range(name.count(".") + 1)])
    return ConfigError(f"{setting}: {pattern!r} matches nothing in the model.{hint} It has {listing(known, 24)}.")


def find_blocks(parts: Parts, blocks: Blocks = None) -> tuple[str, ...]:
    """The outermost modules that match the patterns or classes in `blocks`; by default, the repeated ones."""
    if blocks is None:
        found = {name for prefix, module in parts.modules.items() for name in _repeated(prefix, module)}
    else:
        found = set()
        for wanted in [blocks] if isinstance(blocks, str | type) else blocks:
            named = {
                name
                for name, module in parts.modules.items()
                if (isinstance(module, wanted) if isinstance(wanted, type) else matches(name, wanted))
            }
            if not named:
                raise no_match("blocks", wanted, parts.modules)
            found |= named
    outermost: list[str] = []
    for name in parts.modules:  # parents come first, and a module's descendants directly follow it
        if name in found and not (outermost and name.startswith(outermost[-1] + ".")):
            outermost.append(name)
    return tuple(outermost)


def _repeated(prefix: str, parent: nn.Module) -> list[str]:
    if isinstance(parent, nn.utils.parametrize.ParametrizationList):
        return []
    children = {
        key: child
        for key, child in parent._modules.items()
        if child is not None
        and type(child).forward is not nn.Module.forward
        and next(child.parameters(), None) is not None
    }
    kinds = Counter(map(type, children.values()))
    if isinstance(parent, nn.Sequential | nn.ModuleDict):
        children = {key: child for key, child in children.items() if kinds[type(child)] > 1}
    elif not isinstance(parent, nn.ModuleList):
        # block1, block2, ... as plain attributes. An encoder and a decoder of one class are not numbered.
        children = {k: c for k, c in children.items() if kinds[type(c)] > 1 and k[-1].isdigit()}
    return [f"{prefix}.{key}" if prefix else key for key in children]
