"""Keeps `optimizer.state` real while the state holds the optimizer's moments.

It is filled when a script reads it. Before each update the script's changes are taken in, and it is emptied again. So
a script that leaves it alone pays nothing, and one that keeps an entry sees each update in it.
"""

import collections
import dataclasses
import socket
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

import psutil
import torch
from torch import Tensor

from fmpt.attached import views
from fmpt.attached.optimizers.buckets import full_tensors, meet_if_spread
from fmpt.attached.optimizers.entries import Entries, Entry, Sharded, sharded
from fmpt.attached.optimizers.routes import Field, Fields
from fmpt.errors import StateError
from fmpt.optim.protocol import COUNT, WHOLE
from fmpt.sharding.layout.flat import Flat
from fmpt.sharding.layout.layout import HOST
from fmpt.state import layout_of

if TYPE_CHECKING:
    from fmpt.attached.holder import Holder

_SHARE_OF_FREE_MEMORY = 0.25  # that whole moments may take, beside the whole weights that a detached model has


@dataclasses.dataclass
class _Origin:
    """Where a view finds its slot: in the newest state, or in a copy once the script has taken it out."""

    holder: "Holder"
    slot: str
    own: Flat | None = None

    def __call__(self) -> Flat:
        if self.own is None:
            return self.holder.stored.opt_state[self.slot]
        return self.own


class Moments:
    """The part of `state.opt_state` that belongs to one optimizer. `fields` describes it, by weight."""

    def __init__(self, holder: "Holder", optimizer: torch.optim.Optimizer) -> None:
        self.holder = holder
        self.optimizer = optimizer
        self.fields: dict[str, Fields] = {}
        self._mapping: Entries | None = None
        self._filled_from: Any = None  # the `opt_state` that the mapping shows, unless it is empty
        self._assigned: set[str] = set()  # weights that have a state, though perhaps a count of 0
        self._entries: weakref.WeakValueDictionary[str, Entry] = weakref.WeakValueDictionary()
        self._tensors: weakref.WeakValueDictionary[tuple[str, str], Tensor] = weakref.WeakValueDictionary()
        self._origins: dict[tuple[str, str], _Origin] = {}
        self._with_keys_of_the_script: list[Entry] = []

    def admit(self, fields: Mapping[str, Fields]) -> None:
        """Have the state hold these weights' moments too, from what `optimizer.state` has for them. Collective."""
        if not fields:
            return
        if self._mapping is None:
            self._install(self.optimizer.state)
        self._fill()
        self.fields |= fields
        self.take_in()

    def release(self, names: Collection[str]) -> None:
        """Give these weights' moments to `optimizer.state` for good, whole if they fit. Collective."""
        if not names:
            return
        self.take_in()
        if self._fits(names):
            values = self.full_values(names, keep=True)
        else:
            values = self._values(names, lambda flat, held, key: {name: sharded(flat, name, key) for name in held})
        self._disown([key for key in self._tensors if key[0] in names])
        for name in names:
            entry = self._entries.pop(name, None)
            if entry is not None or name in values:
                entry = Entry() if entry is None else entry
                entry.update(values.get(name, {}))
                self.unfilled()[self.holder.weights.parameters[name]] = entry
            del self.fields[name]
            self._assigned.discard(name)
        if not self.fields:
            self._uninstall()

    def drop_misfits(self) -> None:
        """Delete the entries that the script has left unfit for a step, so that `release` cannot fail."""
        if self.optimizer.state is self._mapping and self._filled_from is None:
            return
        for name, fields in self.fields.items():
            parameter = self.holder.weights.parameters[name]
            if misfit(fields, self.optimizer.state.get(parameter) or {}, parameter.shape):
                del self.optimizer.state[parameter]

    def unfilled(self) -> Any:
        """Give access to `optimizer.state` that does not fill it, for the parameters that are not in `fields`."""
        if self.optimizer.state is self._mapping:
            return _Unfilled(self.optimizer.state)
        return self.optimizer.state

    def full_values(self, names: Collection[str], keep: bool) -> dict[str, dict[str, Any]]:
        """Give copies in host memory of the state of those weights that have one. Collective if it is spread."""

        def read(flat: Flat, held: Collection[str], key: str) -> dict[str, Tensor]:
            found = {}
            for name, full in full_tensors(flat, held):  # every rank joins the all-gathers, even if it keeps nothing
                if keep:
                    found[name] = full.to(HOST, copy=True)
            return found

        meet_if_spread(self.holder, "optimizer.state_dict")
        return self._values(names, read)

    def take_in(self) -> None:
        """Copy into the state what the script has changed, and empty `optimizer.state` of what the state holds."""
        if self._mapping is None:
            return
        if self.optimizer.state is not self._mapping:
            self._fill()  # the script may have kept it
            self._mapping.before_access = None
            self._install(self.optimizer.state)
        elif self._filled_from is None:
            return
        self._fill()
        parameters = self.holder.weights.parameters
        entries = {name: dict.get(self._mapping, parameters[name]) for name in self.fields}
        for name, entry in entries.items():
            self._require_fitting(name, entry or {})
        self._entries.clear()
        self._with_keys_of_the_script = []
        taken_out = []
        for (name, key), tensor in self._tensors.items():
            if (entries[name] or {}).get(key) is not tensor:
                taken_out.append((name, key))
        self._disown(taken_out)
        self._write(entries)
        for name, entry in entries.items():
            if entry is not None:
                self._put_away(name, entry)
        self._filled_from = None

    def refresh(self) -> None:
        """After the state has changed, show that in whatever the script has kept of `optimizer.state`."""
        if self._entries or self._tensors:
            self._fill()

    def _install(self, contents: Mapping[Any, Any]) -> None:
        self._mapping = self.optimizer.state = Entries(Entry, contents)
        self._mapping.before_access = self._fill
        self._filled_from = self.holder.stored.opt_state

    def _uninstall(self) -> None:
        assert self._mapping is not None
        self._mapping.before_access = None
        contents = {}
        for key, entry in self._mapping.items():
            contents[key] = dict(entry) if type(entry) is Entry else entry
        self.optimizer.state = collections.defaultdict(dict, contents)
        self._mapping = self._filled_from = None
        self._with_keys_of_the_script = []

    def _put_away(self, name: str, entry: Mapping[str, Any]) -> None:
        dict.__delitem__(self._mapping, self.holder.weights.parameters[name])  # type: ignore[arg-type]
        if type(entry) is not Entry:
            entry = Entry(entry)
        self._entries[name] = entry
        if entry.keys() - self.fields[name].keys():
            self._with_keys_of_the_script.append(entry)

    def _counts(self) -> dict[str, int]:
        state = self.holder.stored
        return dict(zip(state.master, state.opt_state[COUNT].tolist(), strict=True))

    def _has_state(self, name: str, count: int) -> bool:
        return bool(self.fields[name]) and (count > 0 or name in self._assigned)

    def _fill(self) -> None:
        opt_state = self.holder.stored.opt_state
        if self._filled_from is opt_state or self._mapping is None:
            return
        self._filled_from = opt_state
        counts = self._counts()
        with torch.inference_mode(False):
            for name, fields in self.fields.items():
                entry = self._entries.get(name)
                if self._has_state(name, counts[name]):
                    entry = self._entries.setdefault(name, Entry())
                    for key, field in fields.items():
                        entry[key] = self._live_value(name, key, field, counts[name])
                if entry is not None:
                    dict.__setitem__(self._mapping, self.holder.weights.parameters[name], entry)

    def _live_value(self, name: str, key: str, field: Field, count: int) -> Any:
        """A tensor that the script still has stays the one that shows the value."""
        kept = self._tensors.get((name, key))
        if field.shape is not None:
            value = self._small_value(name, field, count)
        elif kept is None or type(kept) is Tensor:
            assert field.slot is not None
            origin = self._origins[name, key] = _Origin(self.holder, field.slot)
            value = views.view_of(self.holder, origin, name, f"The optimizer's {key} for {name}")
        else:
            return kept
        if not isinstance(value, Tensor):
            return value
        if type(kept) is type(value) is Tensor:
            kept.data = value
            return kept
        self._tensors[name, key] = value
        return value

    def _small_value(self, name: str, field: Field, count: int) -> Any:
        if field.slot is None:
            value = torch.tensor(float(count), device=HOST)
        else:
            value = self.holder.stored.opt_state[WHOLE][name][field.slot]
        if isinstance(field.kind, type):
            return field.kind(value.item())
        return value.to(field.kind, copy=True)

    def _values(self, names: Collection[str], read: Callable[..., dict[str, Tensor]]) -> dict[str, dict[str, Any]]:
        """`read` gives the values of one slot that is laid out like the masters, by weight."""
        counts = self._counts()
        with_state = {name for name in names if self._has_state(name, counts[name])}
        layout = layout_of(self.holder.stored)
        if layout.is_spread:  # an error may have stopped one rank halfway through a reset
            with_state = set(layout.mesh.world.union(with_state))
        found: dict[str, dict[str, Any]] = {}
        held: dict[tuple[str, Any], set[str]] = {}
        for name in filter(with_state.__contains__, names):
            found[name] = {}
            for key, field in self.fields[name].items():
                if field.shape is None:
                    held.setdefault((key, field.slot), set()).add(name)
                    continue
                value = self._small_value(name, field, counts[name])
                found[name][key] = value.to(HOST) if isinstance(value, Tensor) else value
        for (key, slot), weights in held.items():
            for name, value in read(self.holder.stored.opt_state[slot], weights, key).items():
                found[name][key] = value
        return found

    def _fits(self, names: Collection[str]) -> bool:
        layout = layout_of(self.holder.stored)
        if not layout.is_spread:
            return True
        needed = 0
        for name in names:
            moments = sum(field.shape is None for field in self.fields[name].values())
            needed += moments * layout.named[name].size.numel() * torch.float32.itemsize
        meet_if_spread(self.holder, "optimizer.state")
        everyones = layout.mesh.world.all_gather_object((socket.gethostname(), psutil.virtual_memory().available))
        ranks = collections.Counter(host for host, _ in everyones)
        return all(needed * ranks[host] <= free * _SHARE_OF_FREE_MEMORY for host, free in everyones)

    def _disown(self, keys: list[tuple[str, str]]) -> None:
        """Give memory of their own to tensors that the script has taken out of `optimizer.state`, and still has."""
        copies: dict[str, Flat] = {}
        for key in keys:
            tensor = self._tensors.pop(key, None)
            if type(tensor) is Tensor:
                tensor.data = tensor.clone()
            elif tensor is not None:
                origin = self._origins[key]
                if origin.slot not in copies:
                    copies[origin.slot] = origin().map_stored(torch.clone)
                origin.own = copies[origin.slot]

    def _require_fitting(self, name: str, entry: Mapping[str, Any]) -> None:
        if cause := misfit(self.fields[name], entry, self.holder.weights.parameters[name].shape):
            raise StateError(
                f"The optimizer's state for {name} has {cause}. Give it all that the optimizer keeps for a weight, or "
                "delete the weight's entry to start afresh."
            )

    @torch.no_grad()
    def _write(self, entries: Mapping[str, Mapping[str, Any] | None]) -> None:
        state = self.holder.stored
        counts = self._counts()
        left_sharded: dict[tuple[Any, Flat], set[str]] = {}
        for name, entry in entries.items():
            fields = self.fields[name]
            if entry is None or _is_empty(fields, entry):
                if self._has_state(name, counts[name]):
                    self._clear(name)
                    counts[name] = 0
                continue
            self._assigned.add(name)
            counts[name] = max(counts[name], 1)
            for key, field in fields.items():
                value = entry[key]
                if field.slot is None:
                    counts[name] = int(value)
                elif field.shape is not None:
                    slot = state.opt_state[WHOLE][name][field.slot]
                    slot.copy_(torch.as_tensor(value, dtype=slot.dtype))
                elif type(value) is Sharded:
                    left_sharded.setdefault((field.slot, value.flat), set()).add(name)
                elif value is not self._tensors.get((name, key)):
                    self._write_moment(name, key, field.slot, value)
        for (slot_name, flat), names in left_sharded.items():
            for name, full in full_tensors(flat, names):
                state.opt_state[slot_name].fill(layout_of(state).named[name], full.__getitem__)
        state.opt_state[COUNT].copy_(torch.tensor(list(counts.values()), device=HOST))

    def _write_moment(self, name: str, key: str, slot: str, value: Tensor) -> None:
        origin = _Origin(self.holder, slot)
        if type(value) is Tensor:
            origin().fill(origin().layout.named[name], value.__getitem__)
        else:
            views.view_of(self.holder, origin, name, f"The optimizer's {key} for {name}").copy_(value)

    def _clear(self, name: str) -> None:
        self._assigned.discard(name)
        clear(self.holder, name, self.fields[name])


class _Unfilled:
    """Reads and writes an `Entries` as it is."""

    def __init__(self, entries: dict) -> None:
        self._entries = entries

    def get(self, key: Any) -> Any:
        return dict.get(self._entries, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        dict.__setitem__(self._entries, key, value)


def clear(holder: "Holder", name: str, fields: Fields) -> None:
    """Zero one weight's slots and its count, in place."""
    opt_state = holder.stored.opt_state
    weight = layout_of(holder.stored).named[name]
    for field in fields.values():
        if field.slot is None:
            continue
        if field.shape is None:
            with opt_state[field.slot].writing(weight) as (values, _):
                values.zero_()
        else:
            opt_state[WHOLE][name][field.slot].zero_()
    opt_state[COUNT][weight.index] = 0


def misfit(fields: Fields, entry: Mapping[str, Any], shape: torch.Size) -> str | None:
    """Say what `entry` lacks to be the state of a weight of this shape, if anything. An empty one lacks nothing."""
    if _is_empty(fields, entry):
        return None
    for key, field in fields.items():
        wanted = shape if field.shape is None else field.shape
        value = entry.get(key)
        if value is None or tuple(getattr(value, "shape", ())) != tuple(wanted):
            return f"no {key} of shape {list(wanted)}"
    return None


def _is_empty(fields: Fields, entry: Mapping[str, Any]) -> bool:
    return all(entry.get(key) is None for key in fields)
