"""The memory and arithmetic of one forward and backward pass, traced with tensors that have shapes and no values."""

import itertools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import flop_registry

from fmpt._compat import FakeTensorMode, TorchDispatchMode
from fmpt.errors import Error, ModelError
from fmpt.model.blocks import Block, blocks_through
from fmpt.model.copying import copy_model
from fmpt.model.template import Template
from fmpt.runtime.rows.leaves import map_leaves
from fmpt.runtime.scopes import autocast
from fmpt.sharding.layout.layout import Layout
from fmpt.step.recipe import Recipe
from fmpt.transforms.amp.context import half_arithmetic
from fmpt.transforms.pipeline.placement import blocks_to_stage


class Mark(NamedTuple):
    """How far forward has come."""

    kept: int = 0  # bytes, for backward
    flops: float = 0
    carried: int = 0  # bytes that go into a block, and have a gradient


class Part(NamedTuple):
    """One stage's share of a pass."""

    kept: int
    flops: float
    passed_on: int  # bytes to its neighbours


class Pass(NamedTuple):
    """The memory and arithmetic of one microbatch's forward and backward."""

    peak: int = 0  # bytes of activations, and of gradients that autograd has not yet handed over
    flops: float = 0
    blocks: Mapping[str, Mark] = {}  # as each is entered
    end: Mark = Mark()  # of forward

    def in_stages(self, staged: Mapping[str, int]) -> list[Part]:
        """Divide the pass among the stages. Backward is taken to divide as forward does."""
        marks = [Mark()]
        for stage in range(1, max(staged.values(), default=0) + 1):
            later = [mark for name, mark in self.blocks.items() if staged[name] >= stage]
            marks.append(later[0] if later else self.end)
        marks.append(self.end)
        times = self.flops / (self.end.flops or 1)
        return [
            Part(last.kept - first.kept, (last.flops - first.flops) * times, first.carried + last.carried)
            for first, last in itertools.pairwise(marks)
        ]


class _Meter(TorchDispatchMode):
    def __init__(self, known: list[Tensor]) -> None:
        super().__init__()
        self.sizes = {id(tensor.untyped_storage()): 0 for tensor in known}
        self.now = self.most = self.flops = 0
        self.blocks: dict[str, Mark] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = op(*args, **(kwargs or {}))
        for tensor in optree.tree_leaves(result):
            if not isinstance(tensor, Tensor) or tensor.is_sparse:
                continue
            storage = tensor.untyped_storage()
            if id(storage) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage))
        self.most = max(self.most, self.now)
        if count := flop_registry.get(getattr(op, "overloadpacket", op)):
            self.flops += count(*args, **(kwargs or {}), out_val=result)
        return result

    def block(self, block: Block, args: tuple, kwargs: dict) -> Any:
        """Run a block, and mark how far forward had come when it was first entered."""
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        carried = [tensor for tensor in tensors if tensor.requires_grad] or tensors[:1]
        self.blocks.setdefault(block.name, Mark(self.now, self.flops, sum(tensor.nbytes for tensor in carried)))
        return block.forward(*args, **kwargs)

    def _free(self, key: int) -> None:
        self.now -= self.sizes.pop(key)


def trace(recipe: Recipe, template: Template, layout: Layout, microbatch: Any) -> Pass:
    """Run one microbatch forward and backward on fake tensors, and measure it."""
    device = layout.device

    def fake(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(like.shape, dtype=dtype or like.dtype, device=device)

    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        blanks = {id(blank): fake(blank) for blank in template.index.buffers.values()}
        for weight in layout.weights:
            bucket = layout.buckets[weight.bucket]
            blank = template.index.weights[weight.name]
            blanks[id(blank)] = nn.Parameter(fake(blank, bucket.dtype), bucket.trainable)
            if bucket.trainable:
                blanks[id(blank)].register_post_accumulate_grad_hook(_drop_grad)
        batch = map_leaves(lambda _, leaf: fake(leaf) if isinstance(leaf, Tensor) else leaf, microbatch)
    index, _ = copy_model(template.index, blanks, device)
    model = recipe.model_hooks.prepare(index.model, layout)
    blocks = {name: index.modules[name] for name in recipe.blocks(template, layout)}
    try:
        with (
            mode,
            _Meter(list(blanks.values())) as meter,
            # With no dtypes it leaves out the fp32 products of a CPU that lacks 16-bit units, which need real memory.
            half_arithmetic(device, dtypes=set(), pool=recipe.pool),
            blocks_through(blocks, recipe.block),
            blocks_through({name: index.modules[name] for name in blocks_to_stage(index, None)}, meter.block),
        ):
            with autocast(device, layout.policy.dtype):
                loss, _ = recipe.forward(model, batch)
            end = Mark(meter.now, meter.flops)
            loss.backward()
    except Error:
        raise
    except Exception as error:
        raise ModelError(
            f"The model could not be traced without values ({type(error).__name__}: {str(error)[:200]}). If the batch "
            "is right, pass loss_fn=. A model that branches on its data cannot be traced: leave out batch=."
        ) from error
    return Pass(meter.most, meter.flops, meter.blocks, end)


def _drop_grad(weight: Tensor) -> None:
    weight.grad = None


def any_loss(model: Callable[..., Any], batch: Any) -> Tensor:
    """Give the model's own loss if it has one, or else the mean of its first output."""
    if hasattr(batch, "keys"):
        output = model(**batch)
    elif isinstance(batch, tuple | list):
        output = model(*batch)
    else:
        output = model(batch)
    loss = getattr(output, "loss", None)
    if loss is not None:
        return loss
    if not isinstance(output, Tensor):
        output = output[0]
    return output.float().mean()
