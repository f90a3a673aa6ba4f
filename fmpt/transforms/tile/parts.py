"""Goes down from a block to its outermost modules that are position-wise, at each call of the block."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from fmpt._compat import has_hooks, never_compiled, own_children
from fmpt.errors import listing
from fmpt.model.blocks import Block, Delegate, is_layer, without_numbers
from fmpt.model.index import dotted
from fmpt.positions.arguments import Arguments
from fmpt.positions.verdict import Verdict
from fmpt.runtime.recomputations import AroundRecomputations
from fmpt.runtime.scopes import patched
from fmpt.step.transform import RunBlock
from fmpt.transforms.tile.tiles import count_tiles, run_in_tiles

Judge = Callable[[Block, Arguments], Verdict]


class Tiler(NamedTuple):
    """What one call of a block needs. It is a tuple, so that no snapshot of the block takes it for the model's."""

    positions: int
    judge: Judge
    note: Callable[[Block], None]  # is told of each part that runs in tiles

    def around(self, inner: RunBlock, block: Block, args: tuple, kwargs: dict) -> Any:
        """Run a block through the hooks that lie `inner`, which see one call of it."""
        arguments = Arguments(args, kwargs)
        if not arguments.length or math.prod(arguments.leaves[arguments.hidden].shape[:-1]) <= self.positions:
            return inner(block, args, kwargs)
        return inner(block._replace(forward=Delegate(self._run, block)), args, kwargs)

    @never_compiled
    def _run(self, run: RunBlock, part: Block, args: tuple, kwargs: dict) -> Any:
        """Run a module in tiles, or else as a whole, with the modules below it in tiles."""
        arguments = Arguments(args, kwargs)
        count = count_tiles(arguments, self.positions)
        if count > 1 and _may_be_tiled(part.module, arguments):
            verdict = self.judge(part, arguments)
            if verdict.is_position_wise:
                self.note(part)
                return run_in_tiles(functools.partial(run, part), part, arguments, verdict, count)
        delegates = {}
        for module, name in _parts_below(part.name, part.module):
            delegates[module] = Delegate(self._run, Block(name, module, module.forward))
        return _with_delegates(delegates, run, part, args, kwargs)


def _with_delegates(delegates: dict[nn.Module, Delegate], function: Callable[..., Any], /, *args: Any) -> Any:
    """Call `function` while the modules have these forwards, as they do when a checkpoint in it recomputes."""

    def again(recompute: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(_with_delegates, delegates, recompute)

    with contextlib.ExitStack() as stack:
        for module, delegate in delegates.items():
            stack.enter_context(patched(vars(module), {"forward": delegate}))
        stack.enter_context(AroundRecomputations(again, is_innermost=True))  # after others have wrapped the modules
        return function(*args)


def summary(names: Iterable[str]) -> str:
    """List the parts, with one name for those that are numbered."""
    return listing(list(dict.fromkeys(map(without_numbers, names))))


def _may_be_tiled(module: nn.Module, arguments: Arguments) -> bool:
    """A hook below the module must see whole rows, and a cache must be filled once."""
    if not _has_inner_activations(module) or arguments.caches:
        return False
    return not any(has_hooks(each) for each in module.modules() if each is not module)


def _parts_below(prefix: str, parent: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Yield the outermost modules below `parent` that tiles could save memory in, with their names."""
    if _is_one_product(parent):
        return
    for key, child in own_children(parent).items():
        if child is None or isinstance(child, ParametrizationList) or isinstance(child.forward, Delegate):
            continue
        if _has_inner_activations(child):
            yield child, dotted(prefix, key)
        else:
            yield from _parts_below(dotted(prefix, key), child)


def _has_inner_activations(module: nn.Module) -> bool:
    """torch's own layers are one kernel, or mix positions. Its containers have no forward, but for `Sequential`."""
    if isinstance(module, nn.Sequential):
        return True
    is_torchs = str(getattr(type(module).forward, "__module__", "")).startswith("torch.nn.")
    return not is_torchs and not _is_one_product(module)


def _is_one_product(module: nn.Module) -> bool:
    """A layer, with or without an adapter, keeps little but its input."""
    return is_layer(module) or "base_layer" in own_children(module)
