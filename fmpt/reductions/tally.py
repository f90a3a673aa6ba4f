"""Adds up the parts of pieces into totals, on one rank and then over the data ranks."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from fmpt.ops.copies import to_device
from fmpt.reductions.terms import How, Part
from fmpt.runtime.scalars import as_tensor
from fmpt.sharding.comm.group import Group

Form = tuple[
    int, int, str, tuple[int, ...], bool
]  # a total's key, `How`, dtype and shape, and whether it is on the host


class Tally:
    """Totals so far. One whose parts differ in shape has no meaning, and is `ragged`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.totals: dict[int, Any] = {}
        self.starts: dict[tuple[int, int], int] = {}  # of each piece's gathered rows, by key and the piece's number
        self.ragged: set[int] = set()
        self._how: dict[int, How] = {}

    def add(self, parts: Iterable[Part], piece: int = 0) -> None:
        """Add the parts of one piece."""
        for part in parts:
            value = part.value
            if isinstance(value, Tensor):
                value = value.detach()
            if part.how == How.ROWS:
                self.starts[part.key, piece] = len(self.totals.get(part.key, ()))
            self._add(part.key, part.how, value)

    def include(self, other: "Tally") -> None:
        """Add another batch's sums and maxima."""
        self.ragged |= other.ragged
        for key, value in other.totals.items():
            if other._how[key] != How.ROWS:
                self._add(key, other._how[key], value)

    def forms(self) -> list[Form]:
        """Describe the totals. A ragged one is listed with two shapes."""
        found: list[Form] = []
        for key, value in sorted(self.totals.items()):
            how = self._how[key]
            if isinstance(value, Tensor):
                shape = value.shape[1:] if how == How.ROWS else value.shape
                found.append((key, how, str(value.dtype).removeprefix("torch."), tuple(shape), value.is_cpu))
            else:
                found.append((key, how, "float32", (), False))
            if key in self.ragged:
                found.append((key, how, "float32", (-1,), False))
        return found

    def sum_over(self, group: Group, are_alike: bool) -> None:
        """Make these the totals of all ranks in `group`. `are_alike` says that all have the same `forms`."""
        if group.size > 1:
            forms = self.forms()
            if not are_alike:
                forms = _all_forms(group, forms)
            forms = self._without_ragged(forms)
            self.exchange(group, [form for form in forms if form[1] != How.ROWS])()
            for form in forms:
                if form[1] == How.ROWS:
                    self._join_rows(group, form)
        for key in self.ragged:
            self.totals.pop(key, None)

    def exchange(self, group: Group, forms: list[Form]) -> Callable[[], None]:
        """Get ready to combine the sums and maxima of these `forms` over the ranks, in one collective."""
        if not forms:
            return lambda: None
        message = torch.cat([self._as_sent(form) for form in forms])

        def send() -> None:
            if any(form[1] == How.MAX for form in forms):
                everyones = group.all_gather(message)
                combined = {How.SUM: everyones.sum(0), How.MAX: everyones.amax(0)}
            else:
                combined = {How.SUM: group.sum(message)}
            start = 0
            for key, how, dtype, shape, is_cpu in forms:
                stop = start + torch.Size(shape).numel()
                total = combined[How(how)][start:stop].view(shape).to(getattr(torch, dtype))
                self.totals[key] = total.cpu() if is_cpu and shape else total
                start = stop

        return send

    def _add(self, key: int, how: How, value: Any) -> None:
        self._how[key] = how
        if key not in self.totals:
            self.totals[key] = value
            return
        total = self.totals[key]
        first = 1 if how == How.ROWS else 0
        if getattr(total, "shape", ())[first:] != getattr(value, "shape", ())[first:]:
            self.ragged.add(key)
        elif how == How.SUM:
            self.totals[key] = total + value
        elif how == How.MAX:
            self.totals[key] = torch.maximum(total, value)
        else:
            self.totals[key] = torch.cat([total, value])

    def _without_ragged(self, forms: list[Form]) -> list[Form]:
        by_key: dict[int, Form] = {}
        for form in forms:
            key, _, dtype, shape, _ = form
            if key in by_key and by_key[key][3] != shape:
                self.ragged.add(key)
            if key not in by_key or "float" in dtype:
                by_key[key] = form
        return [form for key, form in sorted(by_key.items()) if key not in self.ragged]

    def _as_sent(self, form: Form) -> Tensor:
        key, how, _, shape, _ = form
        value = self.totals.get(key, 0.0 if how == How.SUM else -torch.inf)
        if isinstance(value, Tensor):
            return to_device(value, self.device).double().reshape(-1)
        return as_tensor(float(value), torch.float64, self.device).expand(shape).reshape(-1)

    def _join_rows(self, group: Group, form: Form) -> None:
        key, _, dtype, shape, _ = form
        own = self.totals.get(key, ())
        counts = group.all_gather_object(len(own))
        padded = torch.zeros(max(counts), *shape, dtype=getattr(torch, dtype), device=self.device)
        if len(own):
            padded[: len(own)] = own
        everyones = group.all_gather(padded)
        self.totals[key] = torch.cat([rows[:count] for rows, count in zip(everyones, counts, strict=True)])
        for place in self.starts:
            if place[0] == key:
                self.starts[place] += sum(counts[: group.rank])


def _all_forms(group: Group, own: list[Form]) -> list[Form]:
    found = []
    for forms in group.all_gather_object(own):
        for key, how, dtype, shape, is_cpu in forms:
            found.append((key, how, dtype, tuple(shape), is_cpu))
    return found
