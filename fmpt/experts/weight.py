"""Experts' weights that look whole to the model, though they are in 4 bits or on other ranks.

A product with one expert's matrix, or with each expert's, runs where that is held. Any other use fetches what it reads.
So no model can get a wrong result from this, whatever it does with the weight.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import has_torch_function_unary

from fmpt._compat import (
    any_transform_is_on,
    as_plain_tensors,
    forward_mode_is_on,
    function_of,
    never_compiled,
    view_base,
)
from fmpt.errors import ModelError
from fmpt.experts import products, routed
from fmpt.experts.routed import Remote, Routing, Work
from fmpt.experts.tasks import Matrices, Product
from fmpt.model.binding import Binding
from fmpt.runtime.lazy.tensor import LazyTensor, extent
from fmpt.runtime.metadata import name_of
from fmpt.sharding.collectives.dispatch import Dispatcher
from fmpt.sharding.layout.layout import Bucket, ParamInfo

_WATCHING = "register_hook", "retain_grad"
_BYPASSED = "fmpt_bypassed"  # marks the node of a view whose gradient goes straight to the weight


class Place(NamedTuple):
    """Where a weight is held."""

    info: ParamInfo
    bucket: Bucket
    model: int
    dispatcher: Dispatcher | None  # if it is spread
    watched: list[bool]  # not empty once the gradient of any view is to be seen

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
        vars(leaf)["place"] = Place(info, bucket, binding.number, dispatcher, [])
        leaf.__class__ = cls

    def view_as_described(self, like: Tensor) -> "ExpertWeight":
        """Make another view of the same weight. Reading it expands or fetches only the experts that it spans."""
        view = ExpertWeight(like, self.device, self.source, True)
        view.place = self.place
        view.is_fetched_alone = like.numel() > 0 and _is_in_one_part(self.place, like)
        return view

    def times(self, rows: Tensor, counts: Sequence[int]) -> Tensor | None:
        """Multiply rows by these matrices, each so many. Gives None where a rank's part cuts through one."""
        like = self.like
        weight = _whole_behind(self)
        if weight is None or not like.numel() or 0 in like.stride() or not may_be_routed():
            return None
        place = self.place
        by_rank = _by_rank(place, like, counts)
        if by_rank is None:
            return None
        strides: Any = like.stride() if like.ndim == 3 else (0, *like.stride())
        offset = int(like.storage_offset()) % place.info.numel
        task = Product(Matrices(0, (like.shape[-2], like.shape[-1]), strides, offset), place.bucket.codec is not None)
        work = Work(task, [weight], like.shape[-1], place.remote())
        return routed.run(work, Routing(torch.tensor(by_rank, device="cpu")), rows)

    def watch(self) -> None:
        """Have all later products with this weight give autograd their gradients, since this view's is to be seen."""
        node: Any = self.grad_fn
        if self.place.dispatcher is not None and node is not None and node.metadata.get(_BYPASSED):
            raise ModelError(
                f"A hook was put on a view of {self.source.label} after a product with it, whose gradient ep leaves on "
                "the expert's rank. Register the hook before the product."
            )
        self.place.watched.append(True)

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Do what `F.linear` does with this weight."""
        result = None
        if not has_torch_function_unary(self):  # as inside that of a split weight
            result = products.linear(x, self, bias)
        return F.linear(x, self, bias) if result is None else result

    @classmethod
    @never_compiled  # the compiler would take a view for its base
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if name_of(function) in _WATCHING and args[0].is_view:
            args[0].watch()
        product = products.reader_of(function)
        if product is not None and all(issubclass(kind, LazyTensor) or kind is Tensor for kind in types):
            with as_plain_tensors():
                result = product(*args, **(kwargs or {}))
            if result is not None:
                return result
        return super().__torch_function__(function, types, args, kwargs)


def may_be_routed() -> bool:
    """Tell whether an autograd node of ours can stand for a product here."""
    return not any_transform_is_on() and not forward_mode_is_on()


def _is_in_one_part(place: Place, like: Tensor) -> bool:
    if any(cut.dim for cut in place.info.expert_split):
        return False
    return int(like.storage_offset()) % place.info.numel + extent(like.shape, like.stride()) <= place.info.numel


def _by_rank(place: Place, like: Tensor, counts: Sequence[int]) -> list[Sequence[int]] | None:
    """Give each rank the counts of its own matrices."""
    if place.dispatcher is None:
        return [counts]
    ranks = place.dispatcher.group.size
    if any(cut.dim for cut in place.info.expert_split):
        return None
    part, start = divmod(int(like.storage_offset()), place.info.numel)
    if _is_in_one_part(place, like):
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
    if not view.is_view:
        return view
    if view.grad_fn is None:
        if torch.is_grad_enabled() and view.requires_grad and view_base(view) is None:  # a parameter of its own
            return None
        return view.view_as_described(view.place.bucket.blank_of(view.place.info))
    node: Any = view.grad_fn
    while node.next_functions and function_of(node) is None:
        node.metadata[_BYPASSED] = not view.place.watched
        node, _ = node.next_functions[0]
    weight = getattr(node, "variable", None)
    if not isinstance(weight, ExpertWeight) or weight.is_view or view.place.watched:
        return None
    return weight
