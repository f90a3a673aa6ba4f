"""What must travel between the stages, and how one stage tells another of a block's call.

Besides its output, a block may have *effects*, as a router leaves its loss. They are the tensors that it gives to
forward hooks inside it, and those that it puts in an attribute, a list or a dict.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from fmpt._compat import forward_hooks, pytree, version
from fmpt.errors import ModelError
from fmpt.model.blocks import Block
from fmpt.sharding.comm.vote import digest
from fmpt.transforms.pipeline.remote import Missing

Effect = tuple[str, str | int | None, Any]  # a place, the key there if it has keys, and the value
SCALARS = bool | int | float | str | None
Report = list[Any]  # JSON: the name of a call, the key of its result's structure, and each leaf's description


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


@dataclass
class Route:
    """A *source* is a weight, or an input or an output of one call of a block. Only sources travel."""

    needs: dict[str, int] = field(default_factory=dict)  # by source, the last stage that needs it and lacks it
    structures: dict[int, Any] = field(default_factory=dict)  # of blocks' results, by key
    has_effects: bool = False  # whether a stage needs what an earlier block has left behind
    aux_paths: list[Any] = field(default_factory=list)
    traced: set[Hashable] = field(default_factory=set)  # kinds of batch and arguments

    @property
    def knowledge(self) -> tuple[int, ...]:
        """Changes whenever a trace run shows something new."""
        return sum(self.needs.values()), len(self.structures), self.has_effects

    def need(self, source: str, stage: int) -> None:
        self.needs[source] = max(stage, self.needs.get(source, 0))

    def goes_beyond(self, source: str, stage: int) -> bool:
        return self.needs.get(source, 0) > stage


class BlockCall:
    """One call of a block. `name` tells it from earlier calls of the same block."""

    def __init__(self, name: str, block: Block, args: tuple, kwargs: dict) -> None:
        self.name, self.block, self.args, self.kwargs = name, block, args, kwargs
        self.inputs: list[Any] = []
        for value in (*args, *kwargs.values()):
            self.inputs += value if type(value) is tuple else [value]

    def input_sources(self) -> dict[str, Tensor]:
        return {f"input {at} of {self.name}": x for at, x in enumerate(self.inputs) if isinstance(x, Tensor)}

    def output_source(self, at: int) -> str:
        return f"output {at} of {self.name}"

    def run(self, with_effects: bool) -> "Result":
        versions = {at: version(x) for at, x in enumerate(self.inputs) if isinstance(x, Tensor)}
        with contextlib.ExitStack() as stack:
            left = stack.enter_context(recorded(self.block.module, self.inputs)) if with_effects else []
            output = self.block.forward(*self.args, **self.kwargs)
        changed = {at for at, before in versions.items() if version(self.inputs[at]) != before}
        return Result(self, output, left, changed)

    def pass_over(self, report: Report, route: Route, tensor_for: Callable[..., Tensor]) -> Any:
        """The output that another stage has reported. `tensor_for(source, *form)` stands for each new tensor."""
        name, key, descriptions = report
        if name != self.name or key not in route.structures:
            raise Missing.of(f"the output of {self.name}")
        leaves: list[Any] = []
        for at, (kind, *details) in enumerate(descriptions):
            if kind == "new":
                leaves.append(tensor_for(self.output_source(at), *details))
            elif kind == "same":
                leaves.append([*self.inputs, *leaves][details[0]])
            else:
                leaves.append(details[0])
        output, left = pytree.tree_unflatten(leaves, route.structures[key])
        if left:
            replay(self.block.module, self.inputs, left)
        return output


class Result:
    """A call's output and effects as leaves. `new` has the places of the tensors that the call has made or changed."""

    def __init__(self, call: BlockCall, output: Any, left: list[Effect], changed: set[int]) -> None:
        self.call, self.output, self.changed = call, output, changed
        known = {id(x): at for at, x in enumerate(call.inputs) if at not in changed and not isinstance(x, SCALARS)}
        self.leaves, self.structure = pytree.tree_flatten((output, left), lambda node: id(node) in known)
        self.key = digest(repr(self.structure))
        self.new: list[int] = []
        descriptions: list[Any] = []
        for at, leaf in enumerate(self.leaves):
            if id(leaf) in known:
                descriptions.append(["same", known[id(leaf)]])
            elif isinstance(leaf, Tensor):
                descriptions.append(["new", *form_of(leaf)])
                known[id(leaf)] = len(call.inputs) + at
                self.new.append(at)
            elif isinstance(leaf, SCALARS):
                descriptions.append(["value", leaf])
            else:
                raise ModelError(
                    f"The block {call.block.name} returns a {type(leaf).__name__}, which cannot travel between the "
                    "stages of a pipeline. Return tensors in tuples, lists or dicts, or use zero=3 in the place of pp."
                )
        self.report: Report = [call.name, self.key, descriptions]

    def without_effects(self) -> "Result":
        return Result(self.call, self.output, [], self.changed)

    def output_with(self, replacements: dict[int, Tensor]) -> Any:
        leaves = [replacements.get(id(leaf), leaf) for leaf in self.leaves]
        return pytree.tree_unflatten(leaves, self.structure)[0]


def form_of(tensor: Tensor) -> list[Any]:
    return [list(tensor.shape), str(tensor.dtype).removeprefix("torch."), tensor.is_cpu]
