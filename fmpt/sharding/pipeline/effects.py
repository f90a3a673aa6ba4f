"""The tensors that a block leaves behind besides its output, as a router leaves its loss, and how to leave them again.

They are those that it gives to forward hooks inside it, and those that it puts in an attribute, a list or a dict.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from fmpt._compat import forward_hooks, pytree

Effect = tuple[str, str | int | None, Any]  # a place, the key there if it has keys, and the value
SCALARS = bool | int | float | str | None


@contextlib.contextmanager
def recorded(block: nn.Module, inputs: list[Any]) -> Iterator[list[Effect]]:
    found: list[Effect] = []
    containers = _containers(block, inputs)
    before = {place: container.copy() for place, container in containers.items()}
    with contextlib.ExitStack() as stack:
        for name, module in _hooked(block).items():
            stack.enter_context(module.register_forward_hook(functools.partial(_note, found, name), prepend=True))
        yield found
    for place, now in containers.items():
        then = before[place]
        if isinstance(now, list):
            found += [(place, None, value) for value in now[len(then) :]]
        else:
            found += [(place, key, value) for key, value in now.items() if value is not then.get(key)]
    found[:] = filter(_can_travel, found)


def replay(block: nn.Module, inputs: list[Any], effects: list[Effect]) -> None:
    containers, hooked = _containers(block, inputs), _hooked(block)
    for place, key, value in effects:
        if place in hooked:
            for hook, takes_keywords in forward_hooks(hooked[place]):
                hook(hooked[place], (), *[{}] * takes_keywords, value)
        elif isinstance(containers.get(place), list):
            containers[place].append(value)
        elif place in containers:
            containers[place][key] = value


def _note(found: list[Effect], name: str, module: nn.Module, args: tuple, output: Any) -> None:
    found.append((name, None, output))


def _can_travel(effect: Effect) -> bool:
    leaves = pytree.tree_leaves(effect)
    return any(isinstance(leaf, Tensor) for leaf in leaves) and all(isinstance(x, Tensor | SCALARS) for x in leaves)


def _hooked(block: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in block.named_modules() if name and forward_hooks(module)}


def _containers(block: nn.Module, inputs: list[Any]) -> dict[str, Any]:
    found = {f"input {at}": value for at, value in enumerate(inputs)}
    for name, module in block.named_modules():
        found[f"attributes of {name}"] = vars(module)
        found |= {f"{key} of {name}": value for key, value in vars(module).items() if not key.startswith("_")}
    return {place: value for place, value in found.items() if type(value) in (list, dict)}
