"""Experts' weights that look whole to the model, though they are in 4 bits or on other ranks.

A product with one expert's matrix, or with each expert's, runs where that is held. Any other use fetches what it reads.
So no model can get a wrong result from this, whatever it does with the weight.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import has_torch_function_unary

from fmpt._compat import (
    GROUPED_PRODUCTS,
    any_transform_is_on,
    as_plain_tensors,
    forward_mode_is_on,
    function_of,
    has_gradient_hooks,
    view_base,
)
from fmpt.experts import routed
from fmpt.experts.routed import Remote, Routing, Work
from fmpt.experts.tasks import Matrices, Product
from fmpt.model.binding import Binding
from fmpt.runtime.lazy.tensor import LazyTensor, extent
from fmpt.runtime.metadata import name_of
from fmpt.sharding.collectives.dispatch import Dispatcher
from fmpt.sharding.layout.layout import Bucket, ParamInfo

_MATMULS = {"matmul", "__matmul__", "mm", "bmm"}


class Place(NamedTuple):
    """Where a weight is held."""

    info: ParamInfo
    bucket: Bucket
    model: int
    dispatcher: Dispatcher | None  # if it is spread

    def remote(self) -> Remote | None:
        """Describe it for a task that has no other weight."""
        if self.dispatcher is None:
            return None
        return Remote(self.dispatcher, self.model, [self.info], {})


class ExpertWeight(LazyTensor):
    """A stack of experts' matrices, one expert's matrix, or a view of either."""

    is_used_in_parts = True
    place: Place

    @classmethod
    def take_over(cls, leaf: Any, binding: Binding, info: ParamInfo) -> None:
        """Turn one of a call's lazy parameters into this kind."""
        if type(leaf) is not LazyTensor:  # another stage's, or taken over already
            return
        bucket = binding.layout.buckets[info.bucket]
        dispatcher = binding.collectives.dispatcher if bucket.is_spread else None
        vars(leaf)["place"] = Place(info, bucket, binding.number, dispatcher)
        leaf.__class__ = cls

    def view_as_described(self, like: Tensor) -> "ExpertWeight":
        """Make another view of the same weight. In 4 bits, reading it expands only the experts that it spans."""
        view = ExpertWeight(like, self.device, self.source, True)
        view.place = self.place
        view.is_fetched_alone = self.place.dispatcher is None and like.numel() > 0
        return view

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Do what `F.linear` does with this weight."""
        result = None
        if not has_torch_function_unary(self):  # as inside that of a split weight
            result = _linear(x, self, bias)
        return F.linear(x, self, bias) if result is None else result

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        product = _product_for(function)
        if product is not None and all(issubclass(kind, cls) or kind is Tensor for kind in types):
            with as_plain_tensors():
                result = product(*args, **(kwargs or {}))
            if result is not None:
                return result
        return super().__torch_function__(function, types, args, kwargs)


def _product_for(function: Any) -> Callable[..., Tensor | None] | None:
    if function is F.linear:
        return _linear
    if function in GROUPED_PRODUCTS:
        return _grouped
    return _matmul if name_of(function) in _MATMULS else None


def _linear(input: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor | None:
    if not isinstance(weight, ExpertWeight) or weight.ndim != 2:
        return None
    result = _matmul(input, weight.T)
    if result is None or bias is None:
        return result
    return result + bias.to(result.dtype)


def _matmul(x: Any = None, matrices: Any = None, *others: Any, **options: Any) -> Tensor | None:
    """Multiply by one expert's matrix, or batch by batch by each expert's."""
    if others or options or not _are_operands(x, matrices):
        return None
    dtype = x.dtype
    if torch.is_autocast_enabled(x.device.type) and torch.float64 not in (dtype, matrices.dtype):
        dtype = torch.get_autocast_dtype(x.device.type)
    elif dtype != matrices.dtype:
        return None
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1]).to(dtype)
    if matrices.ndim == 2:
        result = _multiplied(rows, matrices, [len(rows)])
    elif x.ndim == 3 and len(x) == len(matrices):
        result = _multiplied(rows, matrices, [x.shape[1]] * len(x))
    else:
        return None
    return None if result is None else result.view(*x.shape[:-1], result.shape[1])


def _grouped(x: Any = None, matrices: Any = None, offs: Tensor | None = None, *others: Any, **options: Any) -> Any:
    """Do what `grouped_mm` does with rows that are sorted by expert. Those after the last group give zeros."""
    if offs is None or any(each is not None for each in (*others, *options.values())) or not _are_operands(x, matrices):
        return None
    if (x.ndim, matrices.ndim) != (2, 3) or offs.shape != matrices.shape[:1] or x.dtype != matrices.dtype:
        return None
    counts = offs.diff(prepend=offs.new_zeros(1)).tolist()
    if min(counts) < 0 or sum(counts) > len(x):
        return None
    result = _multiplied(x[: sum(counts)], matrices, counts)
    if result is None or len(result) == len(x):
        return result
    return F.pad(result, (0, 0, 0, len(x) - len(result)))


def _are_operands(x: Any, matrices: Any) -> bool:
    if not isinstance(matrices, ExpertWeight) or type(x) not in (Tensor, torch.nn.Parameter):
        return False
    if x.layout != torch.strided or x.is_nested or not x.is_floating_point() or x.device != matrices.device:
        return False
    return x.ndim > 0 and matrices.ndim in (2, 3) and x.shape[-1] == matrices.shape[-2] and may_be_routed()


def may_be_routed() -> bool:
    """Tell whether an autograd node of ours can stand for a product here."""
    return not any_transform_is_on() and not forward_mode_is_on()


def _multiplied(rows: Tensor, view: ExpertWeight, counts: Sequence[int]) -> Tensor | None:
    """Give the product of rows that are sorted by the view's matrices, or None if a rank's part cuts through those."""
    weight = _whole_behind(view)
    like = view.like
    if weight is None or not like.numel() or 0 in like.stride():
        return None
    place = view.place
    by_rank = _by_rank(place, like, counts)
    if by_rank is None:
        return None
    strides: Any = like.stride() if like.ndim == 3 else (0, *like.stride())
    matrices = Matrices(0, (like.shape[-2], like.shape[-1]), strides, int(like.storage_offset()) % place.info.numel)
    work = Work(Product(matrices, place.bucket.codec is not None), [weight], like.shape[-1], place.remote())
    return routed.run(work, Routing(torch.tensor(by_rank, device="cpu")), rows)


def _by_rank(place: Place, like: Tensor, counts: Sequence[int]) -> list[Sequence[int]] | None:
    """Give each rank the counts of its own matrices."""
    if place.dispatcher is None:
        return [counts]
    ranks = place.dispatcher.group.size
    if any(cut.dim for cut in place.info.expert_split):
        return None
    part, start = divmod(int(like.storage_offset()), place.info.numel)
    if start + extent(like.shape, like.stride()) <= place.info.numel:
        holder = part if place.bucket.home is None else place.bucket.home
        return [counts if rank == holder else [0] * len(counts) for rank in range(ranks)]
    each = len(counts) // ranks
    if like.ndim == 2 or len(counts) % ranks or each * like.stride(0) != place.info.numel:
        return None
    if start + extent((each, *like.shape[1:]), like.stride()) > place.info.numel:
        return None
    return [counts[rank * each : (rank + 1) * each] for rank in range(ranks)]


def _whole_behind(view: ExpertWeight) -> Tensor | None:
    """Give the weight that the view's gradient goes to, if nothing can see or change that on the way."""
    if not view.is_view and view.grad_fn is None:
        return view
    if view.grad_fn is None:  # it takes no gradient
        whole = view.place.bucket.blanks[view.place.info.index - view.place.bucket.indices.start]
        return None if view.requires_grad and view_base(view) is None else view.view_as_described(whole)
    node: Any = view.grad_fn
    while node.next_functions and function_of(node) is None:
        node, _ = node.next_functions[0]
    weight = getattr(node, "variable", None)
    if not isinstance(weight, ExpertWeight) or weight.is_view or has_gradient_hooks(view) or view.retains_grad:
        return None
    return weight
