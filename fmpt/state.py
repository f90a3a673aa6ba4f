"""The training state: an immutable pytree whose leaves are tensors. The functions after it are for fmpt's own use."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Generic, NoReturn, TypeVar

import optree
import torch
from torch import Tensor

from fmpt.errors import StateError, listing, suggestion
from fmpt.model.attributes import Edits
from fmpt.model.template import Template
from fmpt.ops.stored import Stored, decoded, store
from fmpt.report import Report, Reported
from fmpt.runtime import pool
from fmpt.runtime.immutable import Frozen, refuse_change
from fmpt.runtime.interrupts import uninterrupted
from fmpt.runtime.scaler import Scaler
from fmpt.runtime.scopes import refuse_function_transforms
from fmpt.sharding.comm.group import ALONE
from fmpt.sharding.comm.vote import Vote
from fmpt.sharding.layout import masters
from fmpt.sharding.layout.conform import conform, masters_following
from fmpt.sharding.layout.flat import Flat, is_flat
from fmpt.sharding.layout.layout import HOST, Bucket, Layout
from fmpt.sharding.layout.originals import FrozenWeights, Originals

T = TypeVar("T")
FIELDS = ("master", "params", "opt_state", "scaler", "buffers", "step", "calls", "lr_factor", "rng", "extras")
AVERAGE = "moving_average"  # the extra that a step writes beside the masters, and that is donated with them
_UNSEEN_BY_THE_LOSS = {"lr_factor", "extras", "opt_state"}


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Static:
    """What a state holds besides tensors. Its identity tells states apart, and a pytree compares only the template."""

    template: Template
    edits: Edits | Callable[[], Edits] = ()  # the model's plain attributes, or a function that gives them
    bookmark: Any = None  # where in its data `fit` left off
    lineage: Any = None  # JSON by which `fit` knows the run that the state descends from
    originals: Originals = dataclasses.field(default_factory=dict)  # of the frozen weights that `params` has rounded
    given: Mapping[str, int] = dataclasses.field(
        default_factory=dict
    )  # the weights' fingerprints at `step.init(model)`
    weights: Path | None = None  # what `weights=` led to then
    seed: int | None = None  # that `step.init(model)` was given, or else torch's
    loaded: str | None = None  # stands for the checkpoint that was last loaded, wherever it is copied to

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self.template == other.template

    def __hash__(self) -> int:
        return hash(self.template)


class _Field(Generic[T]):
    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, state: "State", owner: type) -> T:
        if state is None:
            return self
        fields = state._fields
        fields["master"].lease.check_first()
        return fields[self.name]


class State(Reported):
    """Everything that training changes. Make one with `step.init`, and changed copies with `replace`."""

    master = _Field[Flat]()
    params = _Field[Flat]()
    opt_state = _Field[Frozen]()
    scaler = _Field[Scaler]()
    buffers = _Field[Frozen]()
    step = _Field[Tensor]()
    calls = _Field[Tensor]()
    lr_factor = _Field[Tensor]()
    rng = _Field[Tensor]()
    extras = _Field[Frozen]()

    _fields: dict[str, Any]
    _static: Static
    _trusted: bool  # made by fmpt, and not by `tree_map`, so its leaves are as its layout says
    _notes: dict[str, Any]  # what the host has learnt about the leaves; no result depends on it

    def __init__(self, static: Static, fields: dict[str, Any], trusted: bool = True) -> None:
        vars(self).update(_static=static, _fields=fields, _trusted=trusted, _notes={})

    __setattr__ = __delattr__ = refuse_change

    def replace(self, **changes: Any) -> "State":
        """Make a copy with some fields changed.

        `master` and `params` follow each other, and take a dict of the weights to change, or the result of
        `optree.tree_map(..., namespace="fmpt")` over them. Changing either is collective at ZeRO levels 1 and 2.
        """
        refuse_function_transforms("state.replace")
        require_alive(self)
        for name, value in changes.items():
            if name not in FIELDS:
                hint = suggestion(name, FIELDS)
                raise StateError(f"A state has no field {name!r}.{hint} It has {listing(FIELDS, 10)}.")
            changes[name] = conform(name, value, self._fields[name])
        if "params" in changes and "master" not in changes:
            changes["master"] = masters_following(self.master, changes["params"])
        static = self._static
        if not changes.keys() <= _UNSEEN_BY_THE_LOSS:
            static = dataclasses.replace(static)
        state = State(static, self._fields | changes, self._trusted)
        if "master" in changes:
            return _republished(state)
        return state

    def _report(self) -> Report:
        if not is_alive(self):
            return Report("State (donated)")
        scalars = {"step": self.step, "calls": self.calls, "loss scale": self.scaler.scale, "lr_factor": self.lr_factor}
        if not all(isinstance(value, Tensor) and value.numel() == 1 for value in scalars.values()):
            return Report(f"State of {type(self.step).__name__} leaves")
        layout = layout_of(self)
        trainable = sum(weight.size.numel() for weight in layout.trained)
        everything = sum(weight.size.numel() for weight in layout.weights)
        rows = [
            ("layout", layout.settings),
            (
                "trainable",
                f"{trainable:,} values in {len(layout.trained)} weights",
            ),
            ("frozen", f"{everything - trainable:,} values"),
            ("sharded", ", ".join(sorted(layout.sharded)) or "nothing"),
            ("moments", ", ".join(moments_of(self)) or "none"),
        ]
        if self.extras:
            rows.append(("extras", ", ".join(self.extras)))
        rows += [(name, f"{value.item():.10g}") for name, value in scalars.items()]
        return Report(f"State of {type(template_of(self).index.model).__name__}", rows=rows)

    def __copy__(self) -> "State":
        return self

    def __deepcopy__(self, memo: dict) -> "State":
        return map_storage(torch.clone, self)

    def __reduce__(self) -> NoReturn:
        raise StateError("A state is not pickled. Use fmpt.save(state, path), or torch.save(fmpt.state_dict(state)).")

    def __tree_flatten__(self) -> tuple[list[Any], Static, tuple[str, ...]]:
        return [self._fields[name] for name in FIELDS], self._static, FIELDS

    @classmethod
    def __tree_unflatten__(cls, static: Static, values: Iterable[Any]) -> "State":
        return cls(static, dict(zip(FIELDS, values, strict=True)), trusted=False)


optree.register_pytree_node(State, State.__tree_flatten__, State.__tree_unflatten__, namespace="fmpt")


def require_state(value: object, call: str) -> State:
    """Refuse anything but a state, in the name of `call`."""
    if not isinstance(value, State):
        raise StateError(f"{call} takes a State, not a {type(value).__name__}. Make one with state = step.init(model).")
    return value


def layout_of(state: State) -> Layout:
    """Give the state's layout, even if it was donated."""
    return state._fields["params"].layout


def template_of(state: State) -> Template:
    """Give the state's model, without weights."""
    return state._static.template


def static_of(state: State) -> Static:
    """Give what the state holds besides tensors."""
    return state._static


def fields_of(state: State) -> dict[str, Any]:
    """Give the state's fields, without the check for donation."""
    return state._fields


def notes_of(state: State) -> dict[str, Any]:
    """Give what the host has learnt about the state. No result depends on it."""
    return state._notes


def moments_of(state: State) -> list[str]:
    """Name the optimizer's slots that are laid out like the masters."""
    return [name for name, moment in state.opt_state.items() if is_flat(moment)]


def edits_of(state: State) -> Edits:
    """Give how the model's plain attributes differ from the template's."""
    edits = state._static.edits
    return edits() if callable(edits) else edits


def frozen_of(state: State) -> FrozenWeights:
    """Give a reader of the exact values of the state's frozen weights."""
    return FrozenWeights(state.params, state._static.originals)


def with_fields(state: State, /, **changes: Any) -> State:
    """Do as `replace` does, for values that are known to be in their fields' forms."""
    return State(state._static, state._fields | changes, state._trusted)


def successor(state: State, edits: Edits | Callable[[], Edits], /, **changes: Any) -> State:
    """Do as `with_fields` does, for a state that the gradients of this one do not belong to."""
    return State(dataclasses.replace(state._static, edits=edits), state._fields | changes, state._trusted)


def bookmark_of(state: State) -> Any:
    """Give where in its data `fit` left off."""
    return state._static.bookmark


def with_bookmark(state: State, bookmark: Any) -> State:
    """Make a copy that knows where in its data `fit` left off."""
    return with_static(state, bookmark=bookmark)


def lineage_of(state: State) -> Any:
    """Give the JSON by which `fit` knows the run that the state descends from, or None. Checkpoints store it."""
    return state._static.lineage


def with_lineage(state: State, lineage: Any) -> State:
    """Make a copy with another lineage."""
    return with_static(state, lineage=lineage)


def with_static(state: State, /, **changes: Any) -> State:
    """Make a copy with some of what it holds besides tensors changed."""
    return State(dataclasses.replace(state._static, **changes), state._fields, state._trusted)


def map_storage(function: Callable[..., Tensor], *states: State) -> State:
    """Map a function that only copies or chooses over whole buckets, as they are stored."""

    def on_node(first: Any, *others: Any) -> Any:
        if is_flat(first):
            return first.map_stored(function, *others)
        return function(first, *others)

    mapped = optree.tree_map(on_node, *states, is_leaf=is_flat, namespace="fmpt")
    own = mapped.master.stored
    if all(state._trusted for state in states):
        master = masters.over(mapped.params, lambda bucket: own[bucket.index])
        return State(mapped._static, mapped._fields | {"master": master})
    return mapped


def has_weights_of(state: State, origin: State | None) -> bool:
    """Tell whether `state` has the weights of `origin`, whose `Static` it shares. A `tree_map` may part them."""
    if state is origin or state._trusted:
        return True
    if origin is None:
        return False
    return all(map(torch.equal, conformed(state).master.buckets, conformed(origin).master.buckets))


def require_alive(state: State) -> None:
    """Raise if the state's memory was donated."""
    for part in _donated_parts(state):
        part.lease.check()


def is_alive(state: State) -> bool:
    """Tell whether the state's memory is still its own."""
    try:
        require_alive(state)
    except StateError:
        return False
    return True


def become(donated: State, latest_state: State) -> None:
    """Turn a donated state into a later one. No state that can still be read ever changes."""
    vars(donated).update(vars(latest_state))


def donate(state: State) -> None:
    """End the life of every state that shares the trainable memory of this one."""
    trainable = len(layout_of(state).trainable)
    for part in _donated_parts(state):
        part.lease.end(trainable)


def revived(state: State) -> State:
    """Give `state`, which shares memory with one that was donated, a life of its own."""
    fields = state._fields
    opt_state = dict(fields["opt_state"])
    for name, slot in opt_state.items():
        if is_flat(slot):
            opt_state[name] = slot.renewed()
    renewed = {
        "master": fields["master"].renewed(),
        "params": fields["params"].renewed(),
        "opt_state": Frozen(opt_state),
    }
    if is_flat(average := fields["extras"].get(AVERAGE)):
        renewed["extras"] = Frozen({**fields["extras"], AVERAGE: average.renewed()})
    alive = State(state._static, fields | renewed, state._trusted)
    alive._notes.update(state._notes)
    return alive


def conformed(state: State) -> State:
    """Undo or refuse whatever `tree_map` did to the state's dtypes and devices."""
    require_alive(state)
    if state._trusted:
        return state
    device = layout_of(state).device
    blanks = template_of(state).index.buffers
    count = torch.zeros((), dtype=torch.int64, device=device)
    forms = state._fields | {
        "opt_state": {**state.opt_state, "count": count.expand(len(state.master))},
        "scaler": Scaler.start(1, device),
        "buffers": {name: blanks[name].new_empty((), device=device).expand_as(blanks[name]) for name in state.buffers},
        "step": count,
        "calls": count,
        "lr_factor": count.float(),
        "rng": count.to(HOST),
    }
    return State(state._static, {name: conform(name, state._fields[name], forms[name]) for name in FIELDS}, False)


def ready(state: State) -> State:
    """Make `state` fit to run a model on. After a `tree_map`, that remakes `params`, collectively at levels 1 and 2."""
    if state._trusted:
        require_alive(state)
        return state
    remade = State(state._static, _republished(conformed(state))._fields)
    vars(remade)["_notes"] = state._notes
    return remade


def _donated_parts(state: State) -> list[Flat]:
    fields = state._fields
    others = [*fields["opt_state"].values(), fields["extras"].get(AVERAGE)]
    return [fields["master"], fields["params"], *filter(is_flat, others)]


@uninterrupted
def _republished(state: State) -> State:
    """`state` with trainable compute weights made afresh from the masters."""
    layout = layout_of(state)
    given = state.master.stored
    forms = layout.forms("master")

    def separate(bucket: Bucket) -> Stored:
        form = forms[bucket.index]
        if form.codec:
            return form.make(pool.zeros)
        return given[bucket.index]

    group = layout.mesh.world if layout.gathers_new_weights else ALONE
    with Vote(group, "state.replace"):
        params = masters.blank_params(layout, frozen=state.params)
        master = masters.over(params, separate)
        for target, values in zip(master.stored, given, strict=True):
            if target is not values:
                store(target, decoded(values))
    masters.publish(master, params)
    return with_fields(state, master=master, params=params)
