"""One *turn*: some stages each run a task, and then all stages have all that came of each."""

import io
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from fmpt._compat import has_gradient_hooks
from fmpt.errors import ModelError
from fmpt.model.binding import Binding
from fmpt.runtime import rng
from fmpt.sharding.collectives.lockstep import Message
from fmpt.transforms.pipeline.lockstep import surroundings
from fmpt.transforms.pipeline.lockstep.gradients import Copy, Crossing, Graph
from fmpt.transforms.pipeline.lockstep.hooks import HookCall, Hooks, Place
from fmpt.transforms.pipeline.lockstep.surroundings import Change, Found, Path, Surroundings, Write

_OTHERWISE = "or use zero=3 in the place of pp."


class Task(NamedTuple):
    """What one stage runs in a turn. All stages describe it alike."""

    name: str
    module: nn.Module
    arguments: Any
    run: Callable[[], Any]

    @property
    def roots(self) -> dict[str, Any]:
        """What the paths of its surroundings start from."""
        return {"arguments": self.arguments, "module": self.module}


class _Weight(NamedTuple):
    """A weight of the call's own model, as a source."""

    number: int
    is_own_part: bool  # and not the whole, where `tp` splits it


class _Outcome(NamedTuple):
    """All that has come of a task. The output comes first, so its tensors do too."""

    output: Any
    changes: list[Change]
    writes: list[Write]
    hook_calls: list[HookCall]


class _Report(NamedTuple):
    """What a stage tells the other hosts of its task. The outcome's tensors follow."""

    outcome: bytes
    takes_gradients: list[bool]  # for each of those tensors
    outputs: int  # how many of them are in the output
    sources: list[Path | _Weight]  # what it has read with gradients, but for weights that no other stage cares about
    hooks: list[Place]
    generators: Any  # their states, if it has drawn


def take_turn(binding: Binding, tasks: Mapping[int, Task]) -> dict[int, Any]:
    """Have each stage run its task, if it has one, and give their outputs. `binding` has the weights that learn."""
    lockstep = binding.collectives.lockstep
    assert lockstep is not None
    own_stage = binding.layout.mesh.stage
    what = " and ".join(task.name for task in tasks.values())
    graph = Graph(lockstep, what, own_stage)
    own = None
    message = Message()
    if own_stage in tasks:
        own = _OwnRun(tasks[own_stage], binding, graph)
        message = own.message
    messages = lockstep.exchange(what, message)

    sources: list[list[Tensor | None]] = [[] for _ in messages]
    for stage, task in tasks.items():
        if own is not None and stage == own_stage:
            sources[stage] = own.sources
        else:
            sources[stage] = [_source(binding, task, each) for each in messages[stage].note.sources]
    tensors = _in_the_graph(graph, sources, messages, own_stage)

    outputs = {}
    for stage, task in tasks.items():
        if own is not None and stage == own_stage:
            outputs[stage] = own.output_with(tensors[stage])
        else:
            outputs[stage] = _repeat(task, messages[stage].note, tensors[stage])
            graph.note_inner(tensors[stage][messages[stage].note.outputs :])
        if (generators := messages[stage].note.generators) is not None:
            rng.set_portable_states(binding.layout.device, generators)
    return outputs


class _OwnRun:
    """Runs this stage's task, and describes the outcome in `message`."""

    def __init__(self, task: Task, binding: Binding, graph: Graph) -> None:
        self._task = task
        self._binding = binding
        self._graph = graph
        self.sources: list[Tensor | None] = []
        self._names: dict[Path | _Weight, int] = {}  # of the sources, each with its number

        before = self._before = Surroundings(task.roots, set(task.module.modules()))
        hooks = Hooks(task.name, task.module)
        has_drawn = rng.watch(binding.layout.device)
        with hooks.recorded(before.paths) as hook_calls:
            output = task.run()

        written = before.written()
        self._written = {id(found.tensor) for found in written}
        written += [found for found in before.statistics() if id(found.tensor) not in self._written]
        writes = [Write(found.path, found.tensor.view_as(found.tensor)) for found in written]
        paths = {key: path for key, path in before.paths.items() if key not in self._written}
        self._pickler = _Pickler(paths)
        self._outcome = self._pickled(_Outcome(output, list(before.changes()), writes, hook_calls))
        of_the_output = _Pickler(paths)
        of_the_output.dumps(output)
        outputs = len(of_the_output.tensors)
        tensors = list(map(self._ordinary, self._pickler.tensors))
        self._find_sources(tensors)

        generators = rng.portable_states(binding.layout.device) if has_drawn() else None
        takes_gradients = [tensor.requires_grad for tensor in tensors]
        self.message = Message(
            _Report(self._outcome, takes_gradients, outputs, list(self._names), hooks.places, generators), tensors
        )

    def output_with(self, tensors: Sequence[Tensor]) -> Any:
        """Give the output as the other stages get it, made of `tensors`."""
        return _Unpickler(self._outcome, tensors, self._pickler.named.__getitem__).load().output

    def _pickled(self, outcome: _Outcome) -> bytes:
        try:
            return self._pickler.dumps(outcome)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise ModelError(
                f"{self._task.name} returns or keeps something that cannot be sent to the pipeline's other stages: "
                f"{error}. Use tensors, numbers and classes that can be pickled, {_OTHERWISE}"
            ) from None

    def _ordinary(self, tensor: Tensor) -> Tensor:
        if type(tensor) is Tensor and (not tensor.requires_grad or self._graph.made(tensor)):
            return tensor
        return Copy.apply(tensor)

    def _find_sources(self, tensors: list[Tensor]) -> None:
        if not any(tensor.requires_grad for tensor in tensors):
            return
        known = {found.edge: found for found in self._before.tensors}
        weights = _weights_by_id(self._binding)
        for crossing in self._graph.crossings(tensors):
            weight = weights.get(crossing.edge)
            if weight is not None and self._concerns_other_stages(weight):
                self._capture(crossing, weight, crossing.leaf)
            elif weight is None and crossing.edge in known:
                self._capture_found(crossing, known[crossing.edge])
            elif weight is None and (crossing.leaf is None or isinstance(crossing.leaf, nn.Parameter)):
                raise ModelError(
                    f"{self._task.name} reads a tensor that takes a gradient, and is among neither its arguments nor "
                    f"its attributes. The pipeline's other stages would miss that gradient. Pass it in, {_OTHERWISE}"
                )

    def _concerns_other_stages(self, weight: _Weight) -> bool:
        """Tell whether another stage holds a weight too, or is to see its gradient in a hook.

        A weight that the script has thawed in this call has such a hook, or will get one.
        """
        layout = self._binding.layout
        info = layout.weights[weight.number]
        is_only_here = layout.buckets[info.bucket].stages == (layout.mesh.stage,)
        is_thawed = weight.number >= len(layout.trained)
        return not is_only_here or is_thawed or has_gradient_hooks(self._binding.leaf(info))

    def _capture_found(self, crossing: Crossing, found: Found) -> None:
        is_a_result_now = id(found.tensor) in self._written
        self._capture(crossing, found.path, None if is_a_result_now else found.tensor)

    def _capture(self, crossing: Crossing, name: Path | _Weight, tensor: Tensor | None) -> None:
        if name not in self._names:
            self._names[name] = len(self.sources)
            self.sources.append(tensor)
        self._graph.capture(crossing, self._names[name])


def _weights_by_id(binding: Binding) -> dict[int, _Weight]:
    found = {id(seen): _Weight(number, False) for number, seen in enumerate(binding.weights)}
    for weight in binding.layout.weights:
        found[id(binding.leaf(weight))] = _Weight(weight.index, True)
    return found


def _source(binding: Binding, task: Task, name: Path | _Weight) -> Tensor:
    if not isinstance(name, _Weight):
        return surroundings.at(task.roots, name)
    weight = binding.layout.weights[name.number]
    for part in binding.parts_of(weight):
        part.requires_grad = True  # the block itself may have thawed it
    if name.is_own_part:
        return binding.leaf(weight)
    return binding.weights[name.number]


def _in_the_graph(
    graph: Graph, sources: list[list[Tensor | None]], messages: list[Message], own_stage: int
) -> list[list[Tensor]]:
    """Give each stage's tensors, with a path for gradients to all stages' sources."""
    tensors = [list(message.tensors) for message in messages]
    places: list[tuple[int, int]] = []
    own = range(0)
    for stage, message in enumerate(messages):
        first = len(places)
        places += [(stage, at) for at in range(len(message.tensors)) if message.note.takes_gradients[at]]
        if stage == own_stage:
            own = range(first, len(places))
    if places:
        joined = graph.join(sources, [tensors[stage][at] for stage, at in places], own)
        for (stage, at), tensor in zip(places, joined, strict=True):
            tensors[stage][at] = tensor
    return tensors


def _repeat(task: Task, report: _Report, tensors: Sequence[Tensor]) -> Any:
    """Do here what another stage's task has done there, and give its output."""
    roots = task.roots
    outcome = _Unpickler(report.outcome, tensors, lambda path: surroundings.at(roots, path)).load()
    targets = [surroundings.at(roots, write.path) for write in outcome.writes]
    Hooks(task.name, task.module).repeat(outcome.hook_calls, report.hooks)
    for target, write in zip(targets, outcome.writes, strict=True):
        if write.values.requires_grad:
            target.copy_(write.values)
        elif target.shape == write.values.shape:
            target.data.copy_(write.values)
        else:
            target.data = write.values.clone()
    for change in outcome.changes:
        change.repeat()
    return outcome.output


class _Pickler(pickle.Pickler):
    """Names by its path what all stages have, and by its number in `tensors` each other tensor."""

    def __init__(self, paths: Mapping[int, Path]) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file)
        self._paths = paths
        self._numbers: dict[int, int] = {}
        self.named: dict[Path, Any] = {}
        self.tensors: list[Tensor] = []

    def dumps(self, value: Any) -> bytes:
        self.dump(value)
        return self._file.getvalue()

    def persistent_id(self, value: Any) -> Any:
        path = self._paths.get(id(value))
        if path is not None:
            self.named[path] = value
            return _as_an_id(path)
        if not isinstance(value, Tensor):
            return None
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self.tensors)
            self.tensors.append(value)
        return self._numbers[id(value)]


def _as_an_id(path: Path) -> bytes:
    """The pickler would ask for the ids of a tuple's members in turn."""
    return pickle.dumps(path)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, tensors: Sequence[Tensor], at: Callable[[Path], Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._tensors = tensors
        self._at = at

    def persistent_load(self, name: int | bytes) -> Any:
        if isinstance(name, int):
            return self._tensors[name]
        return self._at(pickle.loads(name))
