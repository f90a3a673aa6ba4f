"""The blocks of a model: finding the repeated ones or those that the user names, and sending them through a hook."""

import contextlib
import fnmatch
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from fmpt._compat import own_children, own_parameters
from fmpt.errors import ConfigError, invalid, listing, suggestion
from fmpt.model.huggingface import layers as their_layers
from fmpt.model.index import ModelIndex, dotted
from fmpt.runtime.scopes import NOTHING, Scope, wrap_forward

Blocks = str | type | Sequence[str | type] | None
OUTSIDE = ""  # in the place of a block's name: all that is in no block


class Block(NamedTuple):
    """One repeated block, as the `block` hook sees it."""

    name: str
    module: nn.Module
    forward: Callable[..., Any]


def blocks_through(modules: Mapping[str, nn.Module], hook: Callable[..., Any]) -> Scope:
    """Within this, the forward of each of `modules` goes through `hook(block, args, kwargs)`."""
    if not modules:
        return NOTHING
    return _diverted(modules, hook)


@contextlib.contextmanager
def _diverted(modules: Mapping[str, nn.Module], hook: Callable[..., Any]) -> Iterator[None]:
    once_each = {module: name for name, module in modules.items()}
    with contextlib.ExitStack() as stack:
        for module, name in once_each.items():
            stack.callback(wrap_forward(module, functools.partial(_through, hook, name, module)))
        yield


def _through(
    hook: Callable[..., Any], name: str, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    return hook(Block(name, module, forward), args, kwargs)


def matches(name: str, pattern: str) -> bool:
    """Whether the dotted `name` ends with `pattern`, whose wildcards stay within one part of the name."""
    parts, wanted = name.split("."), pattern.split(".")
    return len(parts) >= len(wanted) and all(map(fnmatch.fnmatchcase, parts[-len(wanted) :], wanted))


def is_at_or_below(name: str, pattern: str) -> bool:
    """A pattern may name a weight, or any module above it."""
    return any(matches(name.rsplit(".", up)[0], pattern) for up in range(name.count(".") + 1))


def no_match(setting: str, pattern: object, names: Iterable[str], where: str = "in the model") -> ConfigError:
    known = list(dict.fromkeys(".".join("*" if p.isdigit() else p for p in name.split(".")) for name in names if name))
    hint = suggestion(str(pattern), [name.split(".", cut)[-1] for name in known for cut in range(name.count(".") + 1)])
    return ConfigError(f"{setting}: {pattern!r} matches nothing {where}.{hint} It has {listing(known, 24)}.")


def require_blocks(blocks: object) -> None:
    wanted = [blocks] if isinstance(blocks, str | type) else blocks
    is_listed = isinstance(wanted, list | tuple | set | frozenset) and all(
        isinstance(each, str | type) and each for each in wanted
    )
    if blocks is not None and not is_listed:
        raise invalid("blocks", blocks, 'a pattern such as "h.*", a class of modules, or a list of those')


def find_blocks(index: ModelIndex, blocks: Blocks = None) -> tuple[str, ...]:
    """The outermost modules that match the patterns or classes in `blocks`; by default, the repeated ones."""
    if blocks is None:
        found = {name for prefix, module in index.modules.items() for name in _repeated(prefix, module)}
    else:
        found = set()
        for wanted in [blocks] if isinstance(blocks, str | type) else blocks:
            named = {
                name
                for name, module in index.modules.items()
                if (isinstance(module, wanted) if isinstance(wanted, type) else matches(name, wanted))
            }
            if not named:
                raise no_match("blocks", wanted, index.modules)
            found |= named
    outermost: list[str] = []
    for name in index.modules:  # parents come first, and a module's descendants directly follow it
        if name in found and not (outermost and name.startswith(outermost[-1] + ".")):
            outermost.append(name)
    return tuple(outermost)


def _repeated(prefix: str, parent: nn.Module) -> list[str]:
    if isinstance(parent, nn.utils.parametrize.ParametrizationList):
        return []
    children = {
        key: child
        for key, child in own_children(parent).items()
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
    return [dotted(prefix, key) for key in children]


def by_block(index: ModelIndex, blocks: Iterable[str] | None = None) -> dict[str, list[str]]:
    """The names of the weights and buffers `OUTSIDE` the blocks, and then of those in each."""
    groups: dict[str, list[str]] = {
        block: [] for block in (OUTSIDE, *(find_blocks(index) if blocks is None else blocks))
    }
    for name in index.tensors:
        block = name
        while block not in groups:
            block = block.rpartition(".")[0]
        groups[block].append(name)
    return groups


def is_layer(module: nn.Module) -> bool:
    """Whether the module has a matrix that can be split."""
    if not isinstance(module, nn.Linear | nn.Embedding) and not their_layers.is_conv1d(module):
        return False
    weight = own_parameters(module).get("weight")
    return weight is not None and weight.ndim == 2 and weight.is_floating_point()
