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


@dataclass
class Route:
    """What the trace runs have shown must travel, and how far.

    A *source* is a weight, or an input or an output of one call of a block. Only sources travel.
    """

    needs: dict[str, int] = field(default_factory=dict)  # by source, the last stage that needs it and lacks it
    structures: dict[int, Any] = field(default_factory=dict)  # of blocks' results, by key
    has_effects: bool = False  # whether a stage needs what an earlier block has left behind
    aux_paths: list[Any] = field(default_factory=list)
    traced: set[Hashable] = field(default_factory=set)  # kinds of batch and arguments

    @property
    def knowledge(self) -> tuple[int, ...]:
        """Numbers that change whenever a trace run shows something new."""
        return sum(self.needs.values()), len(self.structures), self.has_effects

    def need(self, source: str, stage: int) -> None:
        """Note that a stage needs a source."""
        self.needs[source] = max(stage, self.needs.get(source, 0))

    def goes_beyond(self, source: str, stage: int) -> bool:
        """Tell whether a stage after this one needs the source."""
        return self.needs.get(source, 0) > stage


class BlockCall:
    """One call of a block. `name` tells it from earlier calls of the same block."""

    def __init__(self, name: str, block: Block, args: tuple, kwargs: dict) -> None:
        self.name = name
        self.block = block
        self.args = args
        self.kwargs = kwargs
        self.inputs: list[Any] = []
        for value in (*args, *kwargs.values()):
            if type(value) is tuple:
                self.inputs += value
            else:
                self.inputs.append(value)

    def input_sources(self) -> dict[str, Tensor]:
        """Give the tensors among the inputs, by their names as sources."""
        return {f"input {at} of {self.name}": x for at, x in enumerate(self.inputs) if isinstance(x, Tensor)}

    def output_source(self, at: int) -> str:
        """Name the source that is this leaf of the result."""
        return f"output {at} of {self.name}"

    def run(self, with_effects: bool) -> "Result":
        """Run the block, and note which inputs it changes in place."""
        versions = {at: version(x) for at, x in enumerate(self.inputs) if isinstance(x, Tensor)}
        with contextlib.ExitStack() as stack:
            effects: list[Effect] = []
            if with_effects:
                effects = stack.enter_context(recorded(self.block.module, self.inputs))
            output = self.block.forward(*self.args, **self.kwargs)
        changed = {at for at, before in versions.items() if version(self.inputs[at]) != before}
        return Result(self, output, effects, changed)

    def pass_over(self, report: Report, route: Route, tensor_for: Callable[..., Tensor]) -> Any:
        """Give the output that another stage has reported. `tensor_for` makes each new tensor from its form."""
        name, key, descriptions = report
        if name != self.name or key not in route.structures:
            raise Missing.of(f"the output of {self.name}")
        leaves: list[Any] = []
        for at, (kind, *details) in enumerate(descriptions):
            if kind == "new":
                shape, dtype, is_cpu = details
                leaves.append(tensor_for(self.output_source(at), shape, dtype, is_cpu))
            elif kind == "same":
                (place,) = details
                leaves.append([*self.inputs, *leaves][place])
            else:
                (value,) = details
                leaves.append(value)
        output, effects = pytree.tree_unflatten(leaves, route.structures[key])
        if effects:
            replay(self.block.module, self.inputs, effects)
        return output


class Result:
    """A call's output and effects as leaves. `new` has the places of the tensors that the call has made or changed."""

    def __init__(self, call: BlockCall, output: Any, effects: list[Effect], changed: set[int]) -> None:
        self.call = call
        self.output = output
        self.changed = changed
        known = {}  # by id: places among the inputs, and then among the leaves
        for at, value in enumerate(call.inputs):
            if at not in changed and not isinstance(value, SCALARS):
                known[id(value)] = at
        self.leaves, self.structure = pytree.tree_flatten((output, effects), lambda node: id(node) in known)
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
        """Give the result as it is when effects are not recorded."""
        return Result(self.call, self.output, [], self.changed)

    def output_with(self, replacements: dict[int, Tensor]) -> Any:
        """Give the output with some tensors replaced, by their ids."""
        leaves = [replacements.get(id(leaf), leaf) for leaf in self.leaves]
        output, _ = pytree.tree_unflatten(leaves, self.structure)
        return output


def form_of(tensor: Tensor) -> list[Any]:
    """Describe a tensor in JSON: its shape, its dtype, and whether it is on the CPU."""
    return [list(tensor.shape), str(tensor.dtype).removeprefix("torch."), tensor.is_cpu]


@contextlib.contextmanager
def recorded(block: nn.Module, inputs: list[Any]) -> Iterator[list[Effect]]:
    """Collect the effects of a block's call. The list is complete when the scope has ended."""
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
            for key, value in now.items():
                if value is not then.get(key):
                    found.append((place, key, value))
    found[:] = filter(_can_travel, found)


def replay(block: nn.Module, inputs: list[Any], effects: list[Effect]) -> None:
    """Do again what a block did on another stage: call its hooks, and fill its attributes, lists and dicts."""
    containers = _containers(block, inputs)
    hooked = _hooked(block)
    for place, key, value in effects:
        if place in hooked:
            for hook, takes_keywords in forward_hooks(hooked[place]):
                if takes_keywords:
                    hook(hooked[place], (), {}, value)
                else:
                    hook(hooked[place], (), value)
        elif isinstance(containers.get(place), list):
            containers[place].append(value)
        elif place in containers:
            containers[place][key] = value


def _note(found: list[Effect], name: str, module: nn.Module, args: tuple, output: Any) -> None:
    found.append((name, None, output))


def _can_travel(effect: Effect) -> bool:
    leaves = pytree.tree_leaves(effect)
    has_a_tensor = any(isinstance(leaf, Tensor) for leaf in leaves)
    return has_a_tensor and all(isinstance(leaf, Tensor | SCALARS) for leaf in leaves)


def _hooked(block: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in block.named_modules() if name and forward_hooks(module)}


def _containers(block: nn.Module, inputs: list[Any]) -> dict[str, Any]:
    found = {f"input {at}": value for at, value in enumerate(inputs)}
    for name, module in block.named_modules():
        found[f"attributes of {name}"] = vars(module)
        for key, value in vars(module).items():
            if not key.startswith("_"):
                found[f"{key} of {name}"] = value
    return {place: value for place, value in found.items() if type(value) in (list, dict)}
