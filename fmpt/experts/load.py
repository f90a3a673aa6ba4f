"""Counts the tokens that a model's routers give to each expert."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import optree
import torch
from torch import Tensor, nn

from fmpt._compat import is_in_backward, outside_function_modes
from fmpt.experts.find import Experts
from fmpt.positions.sandbox import is_open


class Load:
    """The tokens of each expert so far, by the name of its layer. A layer that hides its routing is left out."""

    def __init__(self, layers: Sequence[Experts]) -> None:
        self._layers = layers
        self.counts: dict[str, list[int]] = {}

    @contextlib.contextmanager
    def counting(self, module_named: Callable[[str], nn.Module]) -> Iterator[None]:
        """Open a scope in which the calls of the experts count."""
        with contextlib.ExitStack() as stack:
            for experts in self._layers:
                hooks = {experts.name: functools.partial(self._see_choices, experts)}
                if experts.members:
                    hooks = {name: functools.partial(self._see_rows, experts, name) for name in experts.members}
                for name, hook in hooks.items():
                    stack.enter_context(module_named(name).register_forward_pre_hook(hook, with_kwargs=True))
            yield

    def _see_choices(self, experts: Experts, module: nn.Module, args: tuple, kwargs: dict) -> None:
        choices = [leaf for leaf in _tensors(args, kwargs) if leaf.dtype in (torch.int64, torch.int32)]
        if len(choices) == 1 and _is_a_first_run():
            with outside_function_modes():
                counts = choices[0].flatten().bincount(minlength=experts.number).tolist()
            for number, count in enumerate(counts[: experts.number]):
                self._add(experts, number, count)

    def _see_rows(self, experts: Experts, member: str, module: nn.Module, args: tuple, kwargs: dict) -> None:
        tensors = _tensors(args, kwargs)
        if tensors and _is_a_first_run():
            self._add(experts, experts.members.index(member), math.prod(tensors[0].shape[:-1]))

    def _add(self, experts: Experts, number: int, tokens: int) -> None:
        self.counts.setdefault(experts.name, [0] * experts.number)[number] += tokens


def _is_a_first_run() -> bool:
    """Neither a trial nor a recomputation counts."""
    return not is_open.get() and not is_in_backward()


def _tensors(args: tuple, kwargs: dict) -> list[Tensor]:
    return [leaf for leaf in optree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]


def total(by_rank: Sequence[dict[str, list[int]]]) -> dict[str, list[int]]:
    """Add up the `counts` of several ranks."""
    found: dict[str, list[int]] = {}
    for counts in by_rank:
        for name, own in counts.items():
            found[name] = list(map(sum, zip(found.get(name, [0] * len(own)), own, strict=True)))
    return found


def described(counts: Sequence[int]) -> str:
    """Say in one line how evenly a layer's experts are used."""
    mean = sum(counts) / len(counts)
    busiest = counts.index(max(counts))
    text = f"{min(counts)} to {max(counts)} tokens an expert, {counts.count(0)} of {len(counts)} idle"
    if mean:
        text += f"; expert {busiest} has {max(counts) / mean:.1f}x the mean"
    return text
