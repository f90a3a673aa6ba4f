"""Watches one trial run of a module. It leaves out dropout, and has each position attend to itself alone."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import optree
import torch
import torch.nn.functional as F
from torch import Tensor

from fmpt._compat import without_function_mode
from fmpt.positions.attention import Attention, OnAttention
from fmpt.positions.flow import Flow, Unfit
from fmpt.positions.lengths import with_lengths
from fmpt.positions.sandbox import Sandbox
from fmpt.runtime.metadata import GRADIENT_HOOKS, SHAPE, name_of, operands

_SAMPLE = 64  # values of a mask that are compared


class Form(NamedTuple):
    """How one call of attention has its positions. Its queries always have them."""

    has_own_keys: bool  # and not those of another sequence
    cut: tuple[tuple[str, int], ...]  # "mask", or the names of options, that are cut arguments; with the dimension


class Observer(OnAttention):
    """The mode of a run on `length` positions. `cut` has their dimension in each argument, by its id."""

    def __init__(self, sandbox: Sandbox, length: int, cut: Mapping[int, int], may_attend: bool, flow: Flow) -> None:
        super().__init__()
        self.flow = flow
        self.thresholds: list[float] = []  # the lengths at which the module would take another branch
        self.forms: list[Form] = []
        self.drops_out = False
        self._sandbox = sandbox
        self._length = length
        self._cut = cut
        self._may_attend = may_attend
        self._options: list[Any] = []  # of attention, which must not depend on the positions at hand
        self._dropped: set[torch.Size] = set()  # the shapes that dropout was given

    def is_like(self, other: "Observer") -> bool:
        """Tell whether a run of another length has attended alike, and has had dropout only along its positions."""
        if (self.forms, self._options) != (other.forms, other._options):
            return False
        return self._dropped.isdisjoint(other._dropped)

    def through_our_function(self, apply: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Take one of fmpt's own Functions for one operator. How a collective cuts its messages is not the module's."""
        with without_function_mode(self):
            result = apply(*args, **kwargs)
            self.flow.see_our_function([arg for arg in args if isinstance(arg, Tensor)], result)
        return result

    def around_a_recomputation(self, recompute: Callable[..., Any]) -> Callable[..., Any]:
        """Have a checkpoint inside the module run again as it ran here."""

        def run(*args: Any) -> Any:
            flow = Flow(self._length, (), (), keeps=False)
            with Observer(self._sandbox, self._length, self._cut, self._may_attend, flow):
                return recompute(*args)

        return run

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        name = name_of(function)
        if name in GRADIENT_HOOKS:  # which would see a part of a gradient, and at another scale
            raise Unfit
        if function is F.dropout:
            if kwargs["training"] and kwargs["p"]:
                self.drops_out = True
                self._dropped.add(args[0].shape)
                if kwargs["inplace"]:
                    return args[0].mul_(1)  # so that a write to an argument shows
            return args[0]
        if name in SHAPE - {"ndim", "dim", "__len__"}:
            return with_lengths(function(*args, **kwargs), self._length, self.thresholds)
        generators = self._sandbox.generators()
        result = super().__torch_function__(function, types, args, kwargs)
        is_a_key = name == "randint" and not result.ndim  # of the random numbers of a tensor-parallel pair
        if not is_a_key and not all(map(torch.equal, generators, self._sandbox.generators())):
            raise Unfit
        self._sandbox.note(result)
        self.flow.see(name, operands(function, args, kwargs), result)
        return result

    def attend(self, call: Attention) -> tuple[Tensor, Any]:
        """Give a result that depends on each position's own query, key and value."""
        if not self._may_attend or self.flow.has_branched:  # all parts of a row must attend together
            raise Unfit
        if not call.is_by_head or call.query.shape[2] != self._length:
            raise Unfit
        have_positions = call.key.shape[2] == self._length
        options = {"mask": call.mask, **call.options}
        cut = {name: self._cut[id(option)] for name, option in options.items() if id(option) in self._cut}
        self.forms.append(Form(have_positions, tuple(cut.items())))
        self.drops_out |= call.drops_out
        self._options.append(optree.tree_map(_described, {name: options[name] for name in options.keys() - cut}))
        key = call.key.float()
        value = call.value.float()
        if not have_positions:
            self._options.append(key.shape)
            key = key.mean(2, keepdim=True)
            value = value.mean(2, keepdim=True)
        key, value = (each.repeat_interleave(call.query.shape[1] // each.shape[1], 1) for each in (key, value))
        scores = F.cosine_similarity(call.query.float(), key, dim=-1)[..., None]
        weights = scores.mean()  # which no module can return or use unnoticed
        result = (value * (1 + scores)).to(call.value.dtype)
        self.flow.see("attention", [call.query], result)
        return result, weights


def _described(option: Any) -> Any:
    """Describe a tensor by its shape and a corner of its values."""
    if not isinstance(option, Tensor):
        return option
    corner = option
    while corner.numel() > _SAMPLE:
        longest = corner.shape.index(max(corner.shape))
        corner = corner.narrow(longest, 0, corner.shape[longest] // 2)
    return repr((option.shape, corner.tolist()))
