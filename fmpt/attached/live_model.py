"""The user's own model in the place of a working copy, for front ends whose hooks and logging need that very object.

Only its weights are the state's. Its attributes, buffers, modes and random numbers are its own, as in plain PyTorch.
A module holds the call's weights only while it runs, so all other code of a script sees its own parameters.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn

from fmpt._compat import (
    CALL_IN_ITS_PLACE,
    call_with_hooks,
    never_compiled,
    own_buffers,
    own_children,
    own_parameters,
    version,
)
from fmpt.attached.mirrors import Mirrors, is_fetched, show_write, show_write_at_once
from fmpt.attached.parameters import AttachedParameter
from fmpt.errors import ModelError
from fmpt.model.attributes import Edits
from fmpt.model.binding import Binding
from fmpt.model.bitsandbytes import ordinary_for_now
from fmpt.model.blocks import run_block
from fmpt.model.index import ModelIndex, ParamRef
from fmpt.model.runnable import Prepare, Runnable
from fmpt.runtime.functions import around_functions
from fmpt.runtime.lazy.tensor import fetched
from fmpt.runtime.scopes import NOTHING, Scope, patched
from fmpt.sharding.layout.layout import Layout
from fmpt.step.call import Call, current
from fmpt.step.step import recipe_of

if TYPE_CHECKING:
    from fmpt.attached.holder import Holder


class LiveModel:
    """Where the calls on an attached state run. During one, `running` has its weights."""

    def __init__(self, holder: "Holder") -> None:
        self.holder = holder
        self.model = holder.model
        self.as_ordinary = ordinary_for_now(holder.model)
        self.running: PreparedModel | None = None

    def prepared(self) -> "PreparedModel":
        """Give the model of the call that is running."""
        assert self.running is not None
        return self.running

    def name_of(self, ref: ParamRef) -> str:
        """Name the state's weight that a module holds, if any. The script may have moved or replaced parameters."""
        if id(ref.tensor) in self.holder.names:
            return self.holder.names[id(ref.tensor)]
        if ref.name in self.holder.weights.parameters:
            return ""
        return ref.name  # a 4-bit layer's

    def runnable(self, layout: Layout, prepare: Prepare) -> Runnable:
        """Prepare the model for the calls of one layout."""
        with self.as_ordinary():
            return PreparedModel(self, layout, prepare)


class _Place(NamedTuple):
    """Where a module holds a weight."""

    owner: dict[str, Any]
    key: str
    parameter: Tensor  # the script's own
    number: int  # of the weight


class _Subtree(NamedTuple):
    """A module with all that are below it."""

    attributes: list[dict[str, Any]]  # of each that has weights at or below it
    places: list[_Place]


class PreparedModel(Runnable):
    """The user's model, for the calls of one layout. What `prepare` does to it is in force only during a call."""

    _call: Call  # while one runs
    mirrors: Mirrors

    def __init__(self, live: LiveModel, layout: Layout, prepare: Prepare) -> None:
        super().__init__()
        self._live = live
        self._model = model = live.model
        self._layout = layout
        self._unprepared = ModelIndex(model)
        self._prepared = _recorded(self._unprepared, lambda: prepare(model, layout))
        with self._as_prepared():
            self.index = ModelIndex(model)
        self._places: dict[nn.Module, dict[str, _Place]] = {}
        for ref in self._unprepared.weight_refs():
            name = live.name_of(ref)
            if name in layout.named:
                place = _Place(own_parameters(ref.module), ref.key, ref.tensor, layout.named[name].index)
                self._places.setdefault(ref.module, {})[ref.key] = place
        self._below: dict[nn.Module, list[nn.Module]] = {}  # for each module with weights at or below it
        for module in self._unprepared.modules.values():
            below = list(module.modules())
            if not self._places.keys().isdisjoint(below):
                self._below[module] = below
        self._entries = {module: functools.partial(self._run_module, module) for module in self._below}
        self._subtrees: dict[nn.Module, _Subtree] = {}
        self._buffer_refs = list(self._unprepared.buffer_refs())
        self._plain_calls: dict[int, Any] = {}  # what the entries stand in for, by the id of a module's attributes
        self._number = 0  # of its state in the call
        self._is_stale = False
        self._in_forward: Binding | None = None  # whose weights the module that is running holds
        self._written: set[str] = set()  # by the script, since the last backward
        self._replaced: int | None = None

    def bind(self, weights: Sequence[Tensor], buffers: Mapping[str, Tensor], edits: Edits) -> Any:
        """Give the user's model. Each of its modules takes the weights when it is called."""
        self._is_stale = False
        return self._model

    def call(self, function: Callable[[], None]) -> None:
        """Run `function` while the model is prepared, and its modules lead to the call's weights."""
        self._call = current.get()
        self._number = [bound.runnable for bound in self._call.bound].index(self)
        self._replaced = None
        self._written = set()
        self.mirrors = Mirrors(self._live.holder, takes_gradients=self._number == 0)
        self._live.running = self
        try:
            with self._live.as_ordinary(), self._as_prepared(), self._with_entries(), around_functions(_resolving):
                function()
        finally:
            self._live.running = None
            self.mirrors.close()
            del self._call, self.mirrors

    def weight(self, parameter: AttachedParameter) -> Tensor:
        """Give the call's weight for one of the script's parameters."""
        binding = self._binding()
        weight = self._layout.named[parameter.fmpt_name]
        self.mirrors.follow(binding, [(parameter, weight.index)])
        return binding.weights[weight.index]

    def weights_changed(self, written: str | None) -> None:
        """Use the holder's newest weights from here on. The script has `written` one, or made an update."""
        self._call.replace(self._number, self._live.holder.stored)
        self._is_stale = True
        if written is not None:
            self._written.add(written)
            if self._in_forward is not None:
                show_write_at_once(self._in_forward, self._live.holder.stored.params, written)

    def bindings(self) -> list[Binding]:
        """List the model's parameters in this call: the newest, and then those that an earlier graph may have."""
        newest = self._binding()
        return [newest, *(binding for binding in self._call.replaced if binding.number == self._number)]

    def show_writes(self, roots: list[Tensor]) -> None:
        """Have a backward from `roots` read what was written since forward, as it would in plain PyTorch."""
        if not self._written:
            return
        newest, *older = self.bindings()
        for name in sorted(self._written):
            weight = self._layout.named[name]
            is_cast = newest.weights[weight.index].dtype != self._live.holder.weights.dtypes[name]
            for binding in older:
                show_write(binding, newest, weight, is_cast, roots)
        self._written.clear()

    @contextlib.contextmanager
    def holding_weights(self, module: nn.Module) -> Iterator[None]:
        """Give a scope in which `module` and all below it hold the call's weights, and are called directly."""
        subtree = self._subtree(module)
        binding = self._binding()
        weights = binding.weights
        # The script may have put other tensors in a place, as `functional_call` does.
        places = [place for place in subtree.places if place.owner.get(place.key) is place.parameter]
        pairs = [(place.parameter, place.number) for place in places]
        entries = [attributes[CALL_IN_ITS_PLACE] for attributes in subtree.attributes]
        self.mirrors.follow(binding, pairs)
        try:
            for owner, key, _, number in places:
                owner[key] = weights[number]
            for attributes in subtree.attributes:
                attributes[CALL_IN_ITS_PLACE] = self._plain_calls[id(attributes)]
            yield
        finally:
            for attributes, entry in zip(subtree.attributes, entries, strict=True):
                attributes[CALL_IN_ITS_PLACE] = entry
            for owner, key, parameter, number in places:
                if owner.get(key) is not weights[number] and owner.get(key) is not parameter:
                    self._replaced = number
                owner[key] = parameter
        self.mirrors.pass_back(binding, pairs)

    def module(self, name: str) -> nn.Module:
        """Find a module by its name in the user's model."""
        return self._unprepared.modules[name]

    def in_eval_mode(self) -> Scope:
        """Leave the modes alone: the front end sets them."""
        return NOTHING

    def random_numbers(self) -> Scope:
        """Leave the process's generators alone: they are the script's."""
        return contextlib.nullcontext(lambda key: None)

    def buffers(self) -> dict[str, Any]:
        """Give the model's own buffers. A state's shapes are fixed, so it keeps any that were resized or removed."""
        buffers = dict(self._live.holder.stored.buffers)
        for ref in self._buffer_refs:
            own = own_buffers(ref.module).get(ref.key)
            if own is not None and ref.name in buffers and own.shape == buffers[ref.name].shape:
                buffers[ref.name] = own
        return buffers

    def edits(self, old: Edits, is_weight: Callable[[Tensor], bool]) -> Edits:
        """Refuse a weight that the call replaced. The model keeps its own attributes, so there are no new edits."""
        if self._replaced is not None:
            raise _written_in_forward(self._layout.weights[self._replaced].name)
        return old

    def restore(self) -> bool:
        """Do nothing, since `call` has already put the model back."""
        return True

    def _binding(self) -> Binding:
        if self._is_stale:
            self._call.rebind(self._number)
        return self._call.bound[self._number].binding

    def _run_module(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """A script's `torch.compile` may be on. It can trace the module, but not the exchange of its weights."""
        scope = self._forward(module, args, kwargs)
        _outside_the_compiler(scope.__enter__)
        try:
            return call_with_hooks(module)(*args, **kwargs)
        finally:
            _outside_the_compiler(scope.__exit__, None, None, None)

    @contextlib.contextmanager
    def _forward(self, module: nn.Module, args: tuple, kwargs: dict) -> Iterator[None]:
        if tries := self._live.holder.retries.running:
            tries.see_inputs(args, kwargs)
        outer = self._in_forward
        try:
            with self.holding_weights(module):
                self._in_forward = self._binding()
                yield
        finally:
            self._in_forward = outer
        self._take_in_writes()

    def _take_in_writes(self) -> None:
        """Pass on what a forward has written to its weights, as a momentum encoder or a norm constraint does."""
        binding = self._call.bound[self._number].binding
        if self._is_stale:
            return
        written = []
        for weight, differs in binding.copied().items():
            if version(binding.leaf(weight)) or differs:
                written.append(weight)
        if not written:
            return
        holder = self._live.holder
        recipe = holder.passes.recipe if holder.passes else recipe_of(holder.step)
        if recipe.block is not run_block:  # the forward may run again in backward
            raise _written_in_forward(written[0].name)
        weights = holder.weights
        for weight in written:
            leaf = binding.leaf(weight)
            dtypes = {leaf.dtype, self._layout.buckets[weight.bucket].dtype, weights.dtypes.get(weight.name)}
            is_in_parts = weight.split or self._layout.is_on_some_stages(self._layout.buckets[weight.bucket])
            if len(dtypes) > 1 or leaf.shape != weight.size or is_in_parts or is_fetched(leaf):
                raise _written_in_forward(weight.name)
        self._call.replaced.append(binding)  # which would else be refused for these writes
        for weight in written:
            weights.overwrite(weight.name, fetched(binding.leaf(weight).detach()))

    def _subtree(self, module: nn.Module) -> _Subtree:
        if module not in self._subtrees:
            subtree = self._subtrees[module] = _Subtree([], [])
            for each in self._below[module]:
                if each in self._entries:
                    subtree.attributes.append(vars(each))
                    subtree.places.extend(self._places.get(each, {}).values())
        return self._subtrees[module]

    @contextlib.contextmanager
    def _with_entries(self) -> Iterator[None]:
        try:
            for module, entry in self._entries.items():
                attributes = vars(module)
                self._plain_calls[id(attributes)] = attributes.get(CALL_IN_ITS_PLACE)
                attributes[CALL_IN_ITS_PLACE] = entry
            yield
        finally:
            for attributes in map(vars, self._entries):
                attributes[CALL_IN_ITS_PLACE] = self._plain_calls.get(id(attributes))

    @contextlib.contextmanager
    def _as_prepared(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for owner, changes in self._prepared:
                stack.enter_context(patched(owner, changes))
            yield


@never_compiled
def _outside_the_compiler(function: Callable[..., Any], *args: Any) -> None:
    function(*args)


def _written_in_forward(name: str) -> ModelError:
    return ModelError(
        f"A module's forward has replaced {name}, or changed it while it was rounded, sharded or recomputed. Change it "
        "outside forward, such as in the training step before the model is called, or make it a buffer."
    )


def _resolving(apply: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Give an autograd Function the call's weights. torch does not ask a subclass of tensor before it applies one."""
    given = [arg.resolved() if type(arg) is AttachedParameter else arg for arg in args]
    return apply(*given, **kwargs)


def _recorded(index: ModelIndex, change: Callable[[], object]) -> list[tuple[dict, dict]]:
    """Record what `change` does to the modules' attributes and children, and undo it."""
    owners: list[dict] = []
    for module in set(index.modules.values()):
        owners += [vars(module), own_children(module)]
    copies = list(map(dict, owners))
    found: list[tuple[dict, dict]] = []
    try:
        change()
    finally:
        for owner, before in zip(owners, copies, strict=True):
            changes = {}
            for key, value in owner.items():
                if key not in before or before[key] is not value:
                    changes[key] = value
            if changes:
                found.append((owner, changes))
                owner.clear()
                owner.update(before)
    return found
