"""Batches whose rows begin alike, and ways to see what `unpad` has skipped of them."""

import math
import re
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fmpt
from fmpt.transforms.unpad import outline
from tests import models


def groups(prompts=(6, 4), answers=(5, 1, 3), side="right", seed=0, words=models.VOCABULARY, width=None):
    """Each prompt with each length of answer. Only answers have labels, and one token begins them all.

    With `side="middle"` prompts are padded on the left and answers on the right, as for GRPO.
    """
    generator = torch.Generator().manual_seed(seed)
    width = width or max(prompts) + max(answers) + 1
    ids = torch.zeros(len(prompts) * len(answers), width, dtype=torch.int64)
    labels = ids - 100
    for number, length in enumerate(prompts):
        prompt = torch.randint(4, words, (length,), generator=generator)
        for at, more in enumerate(answers):
            answer = torch.randint(4, words, (more,), generator=generator)
            answer[0] = 4
            start = {"right": 0, "middle": max(prompts) - length, "left": width - length - more, "inside": 0}[side]
            stop = start + length + more if side != "inside" else max(prompts) + more
            row = number * len(answers) + at
            ids[row, start : start + length] = prompt
            ids[row, stop - more : stop] = labels[row, stop - more : stop] = answer
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


def always_pays():
    """So that the default treats a tiny model as a large one."""
    return mock.patch.dict(outline._COSTS, dict.fromkeys(outline._COSTS, outline.Costs(-math.inf, 0)))


def savings(step):
    """Which of "padding", "prefixes" and "whole blocks" the step's report claims."""
    said = " ".join(re.findall(r"unpad: .*", repr(step)))
    claims = {"padding": "skips the padding", "prefixes": "shares prefixes", "whole blocks": "whole block"}
    return {name for name, words in claims.items() if words in said}


class Products(TorchDispatchMode):
    """Counts the multiply-adds of matrix products."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op.overloadpacket.__name__ in ("mm", "addmm", "_grouped_mm"):
            left = args[op.overloadpacket.__name__ == "addmm"]
            self.count += left.numel() * result.shape[-1]
        return result


def share_of_the_work(model, loss_fn, batch, *args, **keywords):
    """The products of a later call of a step, as a share of those with `unpad=False`."""
    counts = []
    for more in ({}, {"unpad": False}):
        step = fmpt.build_step(loss_fn, fuse=False, **keywords | more)
        state = step.init(model)
        others = [step.init(arg) for arg in args]
        step.gradients(state, batch, *others)
        with Products() as products:
            step.gradients(state, batch, *others)
        counts.append(products.count)
    return counts[0] / counts[1]
