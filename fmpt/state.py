"""The training state: an immutable pytree whose leaves are tensors."""

from collections.abc import Callable, Iterable
from typing import Any, Generic, NoReturn, TypeVar

import optree
import torch
from torch import Tensor

from fmpt.errors import StateError, listing, require_number, suggestion
from fmpt.model.template import Template
from fmpt.scaler import Scaler
from fmpt.sharding import flat
from fmpt.sharding.comm.agree import Together
from fmpt.sharding.comm.group import Group
from fmpt.sharding.flat import Flat
from fmpt.sharding.layout import HOST, Layout
from fmpt.table import Report, Reported

T = TypeVar("T")
FIELDS = ("master", "params", "opt_state", "scaler", "buffers", "step", "calls", "lr_factor", "rng", "extras")


def tree_map(function: Callable[..., Any], *trees: Any) -> Any:
    return optree.tree_map(function, *trees, namespace="fmpt")


def _immutable(*args: Any, **kwargs: Any) -> NoReturn:
    raise _Immutable("A state is immutable. Make a changed copy with state.replace(field=value).")


class _Immutable(StateError, AttributeError, TypeError):
    pass


@optree.register_pytree_node_class(namespace="fmpt")
class Frozen(dict[str, Any]):
    """A dict that cannot be changed."""

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _immutable

    def __reduce__(self) -> tuple:
        return Frozen, (dict(self),)

    def __tree_flatten__(self) -> tuple[list[Any], tuple[str, ...], tuple[str, ...]]:
        keys = tuple(sorted(self))
        return [self[key] for key in keys], keys, keys

    @classmethod
    def __tree_unflatten__(cls, keys: tuple[str, ...], values: Iterable[Any]) -> "Frozen":
        return cls(zip(keys, values, strict=True))


class _Field(Generic[T]):
    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, state: "State", owner: type) -> T:
        if state is None:
            return self
        fields = state._fields
        for donations, stamp in fields["master"]._stamps:  # a step reads fields often, so only the first bucket tells
            if donations[0] != stamp:
                fields["master"].check()
            break
        return fields[self.name]


@optree.register_pytree_node_class(namespace="fmpt")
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
    _template: Template
    _trusted: bool  # made by fmpt, and not by `tree_map`, so its leaves are as its layout says
    _notes: dict[str, Any]  # what the host has learnt about the leaves; no result depends on it

    def __init__(self, template: Template, fields: dict[str, Any], trusted: bool = True) -> None:
        vars(self).update(_template=template, _fields=fields, _trusted=trusted, _notes={})

    __setattr__ = __delattr__ = _immutable

    @property
    def _layout(self) -> Layout:
        return self._fields["params"].layout

    def replace(self, **changes: Any) -> "State":
        """A copy with some fields changed.

        `master` and `params` follow each other, and take a `Flat` or a dict of the weights to change. Changing either
        is collective at ZeRO levels 1 and 2.
        """
        self._check()
        for name, value in changes.items():
            if name not in FIELDS:
                raise StateError(
                    f"A state has no field {name!r}.{suggestion(name, FIELDS)} It has {listing(FIELDS, 10)}."
                )
            changes[name] = _conform(name, value, self._fields[name])
        if "params" in changes and "master" not in changes:
            changes["master"] = _following(self.master, changes["params"])
        state = self._with(**changes)
        return state._republished() if "master" in changes else state

    def _with(self, **changes: Any) -> "State":
        return State(self._template, {**self._fields, **changes}, self._trusted)

    def _flats(self) -> list[Flat]:
        fields = self._fields
        return [
            part for part in (fields["master"], fields["params"], *fields["opt_state"].values()) if type(part) is Flat
        ]

    def _check(self) -> None:
        for part in self._flats():
            part.check()

    def _conformed(self) -> "State":
        """This state, with whatever `tree_map` did to its dtypes and devices undone or refused."""
        self._check()
        if self._trusted:
            return self
        device, buffers = self._layout.device, self._template.parts.buffers
        count = torch.zeros((), dtype=torch.int64, device=device)
        like = {
            **self._fields,
            "opt_state": {**self.opt_state, "count": count.expand(len(self.master))},
            "scaler": Scaler.start(1, device),
            "buffers": {n: buffers[n].new_empty((), device=device).expand_as(buffers[n]) for n in self.buffers},
            **{"step": count, "calls": count, "lr_factor": count.float(), "rng": count.to(HOST)},
        }
        return State(self._template, {name: _conform(name, self._fields[name], like[name]) for name in FIELDS}, False)

    def _republished(self) -> "State":
        """This state with trainable compute weights made afresh from the masters."""
        layout, trained = self._layout, len(self._layout.trainable)
        with Together(layout.groups.world if flat.is_partial(layout) else Group(), "state.replace"):
            fresh = [torch.empty_like(bucket) for bucket in self.params.buckets[:trained]]
        params = Flat(layout, "params", [*fresh, *self.params.buckets[trained:]])
        flat.publish(self.master, params)
        masters = [
            flat.master_part(layout, bucket, new) if layout.master_is_view(bucket) else old
            for bucket, old, new in zip(layout.trainable, self.master.buckets, fresh, strict=True)
        ]
        return self._with(master=Flat(layout, "master", masters), params=params)

    def _report(self) -> Report:
        try:
            self._check()
        except StateError:
            return Report("State (donated)")
        layout, moments = self._layout, [name for name in self.opt_state if name != "count"]
        sizes = [sum(torch.Size(w.shape).numel() for w in weights) for weights in (layout.trained, layout.weights)]
        scalars = {"step": self.step, "calls": self.calls, "loss scale": self.scaler.scale, "lr_factor": self.lr_factor}
        if not all(isinstance(value, Tensor) and value.numel() == 1 for value in scalars.values()):
            return Report(f"State of {type(self.step).__name__} leaves")
        rows = [
            ("layout", layout.settings),
            ("trainable", f"{sizes[0]:,} values in {len(layout.trained)} weights, fp32 masters"),
            ("frozen", f"{sizes[1] - sizes[0]:,} values"),
            ("sharded", ", ".join(sorted(layout.sharded)) or "nothing"),
            ("moments", ", ".join(moments) or "none"),
            *([("extras", ", ".join(self.extras))] if self.extras else []),
            *[(name, f"{value.item():.10g}") for name, value in scalars.items()],
        ]
        return Report(f"State of {type(self._template.parts.model).__name__}", rows=rows)

    def __copy__(self) -> "State":
        return self

    def __deepcopy__(self, memo: dict) -> "State":
        return tree_map(torch.clone, self)

    def __reduce__(self) -> NoReturn:
        raise StateError("A state is not pickled. Use fmpt.save(state, path), or torch.save(fmpt.state_dict(state)).")

    def __tree_flatten__(self) -> tuple[list[Any], Template, tuple[str, ...]]:
        return [self._fields[name] for name in FIELDS], self._template, FIELDS

    @classmethod
    def __tree_unflatten__(cls, template: Template, values: Iterable[Any]) -> "State":
        return cls(template, dict(zip(FIELDS, values, strict=True)), trusted=False)


def require_state(value: object, call: str) -> State:
    if not isinstance(value, State):
        raise StateError(f"{call} takes a State, not a {type(value).__name__}. Make one with state = step.init(model).")
    return value


def _conform(name: str, value: Any, like: Any) -> Any:
    """`value` in the form of the field `like`. The kernels trust what passes here."""
    if name == "extras":
        if not isinstance(value, dict) or not all(map(torch.is_tensor, optree.tree_leaves(value, namespace="fmpt"))):
            raise StateError("state.extras must be a dict whose leaves are tensors. Wrap numbers in torch.tensor.")
        return Frozen(value)
    if isinstance(like, Flat):
        return _conform_flat(name, value, like)
    if isinstance(like, dict | Scaler):
        given, wanted = (item._asdict() if isinstance(item, Scaler) else item for item in (value, like))
        if not isinstance(given, dict) or set(given) != set(wanted):
            raise StateError(f"state.{name} must hold {listing(wanted) or 'nothing'}. Start from the old state.{name}.")
        parts = {key: _conform(f"{name}[{key!r}]", given[key], wanted[key]) for key in wanted}
        return Scaler(**parts) if isinstance(like, Scaler) else Frozen(parts)
    if name == "lr_factor" and not isinstance(value, Tensor):
        require_number(name, value)
    if not isinstance(value, Tensor | int | float) or torch.as_tensor(value).shape != like.shape:
        raise StateError(f"state.{name} must be a tensor of shape {list(like.shape)}.")
    return torch.as_tensor(value).detach().to(like.device, like.dtype).contiguous()


def _conform_flat(name: str, value: Any, like: Flat) -> Flat:
    if isinstance(value, dict):
        changed = Flat(like.layout, like.kind, [bucket.clone() for bucket in like.buckets])
        for key, values in value.items():
            if key not in changed or getattr(values, "shape", None) != changed[key].shape:
                wanted = f"a tensor of shape {list(changed[key].shape)}" if key in changed else "one of its weights"
                raise StateError(f"state.{name}[{key!r}] must be {wanted}.{suggestion(key, set(like) - {key})}")
            changed[key].copy_(values.detach())
        return changed
    if not isinstance(value, Flat) or (value.layout, value.kind) != (like.layout, like.kind):
        raise StateError(
            f"state.{name} takes a dict of weights, or a tree_map over the {name} of a state with the same layout. "
            "step.init(state) changes a state's layout."
        )
    parts = list(zip(value.buckets, flat.describe(like.layout, like.kind), strict=True))
    for bucket, (size, dtype, _) in parts:
        if not isinstance(bucket, Tensor) or bucket.shape != (size,) or bucket.dtype != dtype:
            raise StateError(f"A leaf of state.{name} is no longer {size} values of {dtype}. Keep each leaf's form.")
    return Flat(like.layout, like.kind, [bucket.detach().to(device).contiguous() for bucket, (_, _, device) in parts])


def _following(master: Flat, params: Flat) -> Flat:
    """Masters that round to `params`. Those that already do keep their extra digits."""
    layout, buckets = master.layout, []
    for bucket, old, values in zip(layout.trainable, master.buckets, params.buckets, strict=False):
        new = flat.master_part(layout, bucket, values).to(old.device)
        buckets.append(torch.where(old.to(new.dtype) == new, old, new))
    return Flat(layout, "master", buckets)
