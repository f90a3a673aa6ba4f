"""What a step reports, and the weighted means that it is made from."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from fmpt.errors import LossError, printable
from fmpt.ops.copies import to_device
from fmpt.runtime.scalars import HostCopy

Path = tuple[str | int | None, ...]  # to a value in aux. That of a `Sum` ends in None.


@dataclass(frozen=True)
class Sum:
    """In `aux`, a count that is added up over microbatches and ranks, and not averaged. It arrives in float64."""

    value: Tensor | float


class _Scalars:
    aux: Any

    def as_dict(self) -> dict[str, float]:
        """Give plain floats, with aux values under "aux/name". On a GPU this waits for the step."""
        return on_host(self)()

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={value:.6g}" for name, value in self.as_dict().items())
        return f"{type(self).__name__}({printable(shown)})"


def by_name(scalars: Any) -> dict[str, Tensor]:
    """Flatten `Metrics` or an `Evaluation`, with aux values under "aux/name"."""
    named = {field.name: getattr(scalars, field.name) for field in fields(scalars) if field.name != "aux"}
    for path, value in flatten(scalars.aux):
        named["/".join(map(str, ("aux", *path)))] = value
    return named


def on_host(scalars: Any) -> Callable[[], dict[str, float]]:
    """Start to copy `Metrics` or an `Evaluation` to the host. The result waits for nothing that was queued later."""
    named = by_name(scalars)
    copy = HostCopy(list(named.values()))
    return lambda: dict(zip(named, copy.numbers(), strict=True))


@dataclass(frozen=True, repr=False)
class Metrics(_Scalars):
    """One step's figures as 0-d tensors, equal on all ranks."""

    loss: Tensor
    weight: Tensor
    grad_norm: Tensor
    loss_scale: Tensor
    skipped: Tensor
    lr: Tensor
    aux: Any


@dataclass(frozen=True, repr=False)
class Evaluation(_Scalars):
    """The result of `step.evaluate`. It also unpacks as `loss, aux`."""

    loss: Tensor
    weight: Tensor
    aux: Any

    def __iter__(self) -> Iterator[Any]:
        return iter((self.loss, self.aux))


def loss_and_aux(result: Any) -> tuple[Tensor, Any]:
    """Check what `loss_fn` returned, and give the scalar loss and the aux."""
    loss = result
    aux = None
    if type(result) in (tuple, list) and len(result) == 2:
        loss, aux = result
    if not isinstance(loss, Tensor):
        hint = ""
        if loss is None:
            hint = " A Hugging Face model gives a loss only if the batch has labels."
        elif hasattr(loss, "loss"):
            hint = " Return its .loss."
        raise LossError(
            f"loss_fn returned a {type(loss).__name__}. It must return a scalar tensor or (loss, aux).{hint}"
        )
    if loss.numel() != 1 or not loss.is_floating_point():
        raise LossError(
            f"loss_fn returned a {loss.dtype} tensor of shape {list(loss.shape)}. The loss must be a floating-point "
            "scalar: return its .mean()."
        )
    if loss.ndim:
        loss = loss.reshape(())
    return loss, aux


class Means:
    """This rank's share of the whole batch's mean loss and aux. An aux value is averaged where it was given."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.paths: list[Path] = []  # of the aux values that the ranks add up
        self._loss: Tensor | None = None
        self._aux: dict[Path, tuple[Tensor, float]] = {}  # a sum, and the share of the batch that is in it

    def add(self, loss: Tensor, aux: Any, share: float) -> None:
        """Add one microbatch's results. `share` is its part of the whole batch's weight."""
        self.add_loss(loss, share)
        if aux is None:
            return
        for path, value in flatten(aux):
            self.add_aux(path, value, share)
        self.paths = list(self._aux)

    def add_loss(self, loss: Tensor, share: float) -> None:
        """Add one share of the loss."""
        part = loss.detach().float()
        if share != 1:
            part = part * share
        if self._loss is not None:
            part = self._loss + part
        self._loss = part

    def add_aux(self, path: Path, value: Any, share: float) -> None:
        """Add one share of a value in aux."""
        part = to_device(_scalar(path, value), self.device)
        if not is_of_a_sum(path):
            part = part * share
        total, shares = self._aux.get(path, (0, 0.0))
        self._aux[path] = total + part, shares + share

    @property
    def size(self) -> int:
        """How many `values` there are."""
        return 1 + 2 * len(self.paths)

    def values(self) -> list[Tensor]:
        """List what the ranks add up: the loss, and then the sum and the share of each aux value."""
        if self._loss is not None and not self.paths:
            return [self._loss]
        zero = torch.zeros((), device=self.device)
        values = [zero if self._loss is None else self._loss]
        for path in self.paths:
            total, share = self._aux.get(path, (zero, 0.0))
            values += [total, zero + share]
        return values


def means(values: list[Tensor], paths: list[Path]) -> tuple[Tensor, Any]:
    """Make the loss and aux from the sums over ranks of `Means.values`."""
    if not paths:
        return values[0].float(), {}
    found = {}
    for path, total, share in zip(paths, values[1::2], values[2::2], strict=True):
        if is_of_a_sum(path):
            found[path[:-1]] = total.double()
        else:
            found[path] = total.float() / share.float()
    return values[0].float(), _unflatten(found)


def is_of_a_sum(path: Path) -> bool:
    """Tell whether a path leads to a `Sum`."""
    return path[-1:] == (None,)


def _scalar(path: Path, value: Any) -> Tensor:
    if isinstance(value, Tensor | int | float) and torch.as_tensor(value).numel() == 1:
        dtype = torch.float64 if is_of_a_sum(path) else torch.float32
        return torch.as_tensor(value, dtype=dtype).detach().reshape(())
    form = f"type {type(value).__name__}"
    if isinstance(value, Tensor):
        form = f"shape {list(value.shape)}"
    place = "".join(f"[{key!r}]" for key in path if key is not None)
    raise LossError(
        f"aux{place} has {form}. aux holds scalars, which are averaged like the loss. Reduce it in loss_fn, or compute "
        "it with fmpt.predict."
    )


def flatten(aux: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield each value in aux, after its path."""
    if isinstance(aux, Mapping):
        for key, value in aux.items():
            yield from flatten(value, (*path, str(key)))
    elif isinstance(aux, tuple | list):
        for key, value in zip(getattr(aux, "_fields", range(len(aux))), aux, strict=True):
            yield from flatten(value, (*path, key))
    elif isinstance(aux, Sum):
        yield (*path, None), aux.value
    elif aux is not None:
        yield path, aux


def _unflatten(found: dict[Path, Tensor]) -> Any:
    if () in found:
        return found[()]
    branches: dict[Any, dict[Path, Tensor]] = {}
    for path, value in found.items():
        branches.setdefault(path[0], {})[path[1:]] = value
    nested = {key: _unflatten(branch) for key, branch in branches.items()}
    if nested and list(nested) == list(range(len(nested))):
        return tuple(nested.values())
    return nested
