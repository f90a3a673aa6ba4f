"""Finds a model's blocks, which are its repeated modules or those that the user names, and runs them through a hook."""

import contextlib
import fnmatch
import functools
import types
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


def find_blocks(index: ModelIndex, blocks: Blocks = None) -> tuple[str, ...]:
    """Name the outermost modules that match the patterns or classes in `blocks`; by default, the repeated ones."""
    found: set[str] = set()
    if blocks is None:
        for prefix, module in index.modules.items():
            found.update(_repeated(prefix, module))
    else:
        for wanted in _listed(blocks):
            found.update(_matching(index, wanted))
    outermost: list[str] = []
    for name in index.modules:  # parents come first, and a module's descendants directly follow it
        if outermost and name.startswith(outermost[-1] + "."):
            continue
        if name in found:
            outermost.append(name)
    return tuple(outermost)


def _matching(index: ModelIndex, wanted: str | type) -> list[str]:
    if isinstance(wanted, type):
        names = [name for name, module in index.modules.items() if isinstance(module, wanted)]
    else:
        names = [name for name in index.modules if matches(name, wanted)]
    if not names:
        raise no_match("blocks", wanted, index.modules)
    return names


def _repeated(prefix: str, parent: nn.Module) -> list[str]:
    if isinstance(parent, nn.utils.parametrize.ParametrizationList):
        return []
    children = {}
    for key, child in own_children(parent).items():
        if child is None or type(child).forward is nn.Module.forward:
            continue
        if next(child.parameters(), None) is not None:
            children[key] = child
    kinds = Counter(map(type, children.values()))
    repeated = [key for key, child in children.items() if kinds[type(child)] > 1]
    if isinstance(parent, nn.Sequential | nn.ModuleDict):
        keys = repeated
    elif isinstance(parent, nn.ModuleList):
        keys = list(children)
    else:
        # block1, block2, ... as plain attributes. An encoder and a decoder of one class are not numbered.
        keys = [key for key in repeated if key[-1].isdigit()]
    return [dotted(prefix, key) for key in keys]


def by_block(index: ModelIndex, blocks: Iterable[str] | None = None) -> dict[str, list[str]]:
    """Give the names of the weights and buffers `OUTSIDE` the blocks, and then of those in each."""
    if blocks is None:
        blocks = find_blocks(index)
    groups: dict[str, list[str]] = {block: [] for block in (OUTSIDE, *blocks)}
    for name in index.tensors:
        block = name
        while block not in groups:
            block = block.rpartition(".")[0]
        groups[block].append(name)
    return groups


def require_blocks(blocks: object) -> None:
    """Refuse a value of `blocks=` that is not None, a pattern, a class, or a list of those."""
    if blocks is None:
        return
    wanted = _listed(blocks)
    is_a_list = isinstance(wanted, list | tuple | set | frozenset)
    if not is_a_list or not all(isinstance(each, str | type) and each for each in wanted):
        raise invalid("blocks", blocks, 'a pattern such as "h.*", a class of modules, or a list of those')


def _listed(blocks: Any) -> Any:
    if isinstance(blocks, str | type):
        return [blocks]
    return blocks


def run_block(block: Block, args: tuple, kwargs: dict) -> Any:
    """Run a block as it is."""
    return block.forward(*args, **kwargs)


class Delegate(functools.partial):
    """A module's forward that a `block` hook has taken over: `Delegate(hook, block)` calls `hook(run, block, ...)`.

    The hook may make any number of runs, now and in backward. So a hook further in that prepares modules for a run
    leaves this one alone, and sets `run` instead.
    """

    run: Callable[[Block, tuple, dict], Any] = staticmethod(run_block)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the hook."""
        return self.func(self.run, *self.args, args, kwargs)

    @property
    def __wrapped__(self) -> Callable[..., Any]:  # for code that reads a forward's signature
        return self.args[0].forward


def blocks_through(modules: Mapping[str, nn.Module], hook: Callable[..., Any]) -> Scope:
    """Give a scope in which the forward of each of `modules` goes through `hook(block, args, kwargs)`."""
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


class Diversion:
    """A scope like that of `blocks_through`, which can be entered again and again.

    It keeps its wrappers, which is quicker, and spares a script's `torch.compile` from starting anew for each call.
    """

    def __init__(self, modules: Mapping[str, nn.Module], hook: Callable[..., Any]) -> None:
        self.modules = {module: name for name, module in modules.items()}
        self._hook = hook
        self._attributes = list(map(vars, self.modules))
        self._wrapped: list[Any] | None = None  # what the wrappers are around
        self._wrappers: list[Any] = []
        self._outer: list[list[Any]] = []  # what each entry has found

    def earlier(self) -> list[Any]:
        """List the forward that is set on each module now, or None where it has its class's."""
        return [attributes.get("forward") for attributes in self._attributes]

    def forwards(self, earlier: list[Any]) -> dict[str, Callable[..., Any]]:
        """Give by name the forwards that the modules had when `earlier` was taken."""
        found = {}
        for (module, name), forward in zip(self.modules.items(), earlier, strict=True):
            found[name] = forward or types.MethodType(type(module).forward, module)
        return found

    def __enter__(self) -> None:
        earlier = self.earlier()
        if earlier != self._wrapped:
            self._wrapped = earlier
            self._wrappers = [self._wrapper(module, name) for module, name in self.modules.items()]
        self._outer.append(earlier)
        for attributes, wrapper in zip(self._attributes, self._wrappers, strict=True):
            attributes["forward"] = wrapper

    def __exit__(self, *error: object) -> None:
        for attributes, forward in zip(self._attributes, self._outer.pop(), strict=True):
            attributes.pop("forward", None)
            if forward is not None:
                attributes["forward"] = forward

    def _wrapper(self, module: nn.Module, name: str) -> Callable[..., Any]:
        wrapper = functools.partial(_through, self._hook, name, module, module.forward)
        vars(wrapper)["__wrapped__"] = module.forward  # `generate` reads the signature
        return wrapper


def _through(
    hook: Callable[..., Any], name: str, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    return hook(Block(name, module, forward), args, kwargs)


def matches(name: str, pattern: str) -> bool:
    """Tell whether the dotted `name` ends with `pattern`, whose wildcards stay within one part of the name."""
    parts = name.split(".")
    wanted = pattern.split(".")
    if len(parts) < len(wanted):
        return False
    return all(map(fnmatch.fnmatchcase, parts[-len(wanted) :], wanted))


def is_at_or_below(name: str, pattern: str) -> bool:
    """Tell whether `pattern` matches the weight `name`, or any module above it."""
    for up in range(name.count(".") + 1):
        above = name.rsplit(".", up)[0]
        if matches(above, pattern):
            return True
    return False


def no_match(setting: str, pattern: object, names: Iterable[str], where: str = "in the model") -> ConfigError:
    """Make the error for a pattern that matches none of `names`, with the nearest one that would."""
    patterns = [without_numbers(name) for name in names if name]
    known = list(dict.fromkeys(patterns))
    endings = []
    for name in known:
        for cut in range(name.count(".") + 1):
            endings.append(name.split(".", cut)[-1])
    hint = suggestion(str(pattern), endings)
    return ConfigError(f"{setting}: {pattern!r} matches nothing {where}.{hint} It has {listing(known, 24)}.")


def without_numbers(name: str) -> str:
    """Give the pattern that matches a dotted name, whatever its numbers are."""
    parts = name.split(".")
    for at, part in enumerate(parts):
        if part.isdigit():
            parts[at] = "*"
    return ".".join(parts)


def is_layer(module: nn.Module) -> bool:
    """Tell whether the module has a matrix that can be split."""
    if not isinstance(module, nn.Linear | nn.Embedding) and not their_layers.is_conv1d(module):
        return False
    weight = own_parameters(module).get("weight")
    return weight is not None and weight.ndim == 2 and weight.is_floating_point()
