"""The peak memory of one forward and backward pass, traced with tensors that have shapes and no values."""

import weakref
from collections.abc import Callable
from typing import Any

import optree
import torch
from torch import Tensor, nn

from fmpt._compat import FakeTensorMode, TorchDispatchMode
from fmpt.errors import Error, ModelError
from fmpt.model.blocks import blocks_through
from fmpt.model.copying import copy_model
from fmpt.model.template import Template
from fmpt.precision.rules import autocast_rules
from fmpt.precision.scopes import autocast
from fmpt.runtime.batch import map_leaves
from fmpt.runtime.recipe import Recipe
from fmpt.sharding.layout import Layout


class _Peak(TorchDispatchMode):
    def __init__(self, known: list[Tensor]) -> None:
        super().__init__()
        self.sizes = {id(tensor.untyped_storage()): 0 for tensor in known}
        self.now = self.most = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = op(*args, **(kwargs or {}))
        for tensor in optree.tree_leaves(result):
            if (
                isinstance(tensor, Tensor)
                and not tensor.is_sparse
                and id(storage := tensor.untyped_storage()) not in self.sizes
            ):
                self.sizes[id(storage)] = storage.nbytes()
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage))
        self.most = max(self.most, self.now)
        return result

    def _free(self, key: int) -> None:
        self.now -= self.sizes.pop(key)


def peak(recipe: Recipe, template: Template, layout: Layout, microbatch: Any) -> int:
    """Bytes of activations and of gradients that autograd has not yet handed over."""
    device = layout.device

    def fake(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(like.shape, dtype=dtype or like.dtype, device=device)

    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        blanks = {id(blank): fake(blank) for blank in template.index.buffers.values()}
        for weight in layout.weights:
            bucket, blank = layout.buckets[weight.bucket], template.index.weights[weight.name]
            blanks[id(blank)] = nn.Parameter(fake(blank, bucket.dtype), bucket.trainable)
            if bucket.trainable:
                blanks[id(blank)].register_post_accumulate_grad_hook(_drop_grad)
        batch = map_leaves(lambda _, leaf: fake(leaf) if isinstance(leaf, Tensor) else leaf, microbatch)
    index, _ = copy_model(template.index, blanks, device)
    model = recipe.model_stages.prepare(index.model, layout)
    blocks = {name: index.modules[name] for name in recipe.blocks(template, layout)}
    try:
        with (
            mode,
            _Peak(list(blanks.values())) as found,
            autocast_rules(device),
            blocks_through(blocks, recipe.block),
        ):
            with autocast(device, layout.policy.dtype):
                loss, _ = recipe.forward(model, batch)
            loss.backward()
    except Error:
        raise
    except Exception as error:
        raise ModelError(
            f"The model could not be traced without values ({type(error).__name__}: {str(error)[:200]}). If the batch "
            "is right, pass loss_fn=. A model that branches on its data cannot be traced: leave out batch=."
        ) from error
    return found.most


def _drop_grad(weight: Tensor) -> None:
    weight.grad = None


def any_loss(model: Callable[..., Any], batch: Any) -> Tensor:
    """The model's own loss if it gives one, or else the mean of its first output."""
    output = (
        model(**batch) if hasattr(batch, "keys") else model(*batch) if isinstance(batch, tuple | list) else model(batch)
    )
    loss = getattr(output, "loss", None)
    return loss if loss is not None else (output if isinstance(output, Tensor) else output[0]).float().mean()
