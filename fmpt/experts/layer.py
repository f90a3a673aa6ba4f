"""Stands in for the forward of transformers' experts, with PEFT's adapters on them: one task for the whole layer.

An adapter stays two thin products, and is never added to the stack. Where anything is unusual, such as a hook inside,
the module's own forward runs, on weights that `weight.py` makes look whole.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from fmpt._compat import as_plain_tensors, has_global_hooks, has_hooks, is_fake, never_compiled, without_fake_tensors
from fmpt.experts import routed
from fmpt.experts.find import Experts, Fused
from fmpt.experts.parts import Parts
from fmpt.experts.routed import Routing
from fmpt.experts.weight import may_be_routed
from fmpt.model.huggingface import experts as theirs
from fmpt.model.index import ModelIndex
from fmpt.runtime.scopes import wrap_forward
from fmpt.sharding.collectives.summa import ACROSS

_MARK = "fmpt_experts"


def take_over(index: ModelIndex, layers: Sequence[Experts]) -> None:
    """Stand in front of the fused ones among `layers`, once, whichever transforms ask for it."""
    for experts in layers:
        entry = index.modules[experts.name]
        if experts.fused is not None and _MARK not in vars(entry):
            vars(entry)[_MARK] = True
            wrap_forward(entry, _Layer(index, experts.fused).forward)


class _Layer:
    """One layer of experts, in one copy of a model."""

    def __init__(self, index: ModelIndex, fused: Fused) -> None:
        self.module: Any = index.modules[fused.name]
        self.wrappers = [index.modules[name] for name in fused.wrappers]
        self.name = fused.name
        self._is_theirs = functools.partial(theirs.is_computed_by_transformers, self.module, type(self.module))
        self._activation = theirs.present_activation(self.module)  # for backward, when the module may have changed
        self._inner = list(index.modules[fused.entry].modules())[1:]

    @never_compiled
    def forward(self, own_forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Give what the module's `own_forward` gives."""
        given = [*args, *(kwargs[key] for key in _in_their_order(kwargs))]
        if len(given) != 3 or not self._is_usual(*given):
            return own_forward(*args, **kwargs)
        with as_plain_tensors():
            parts = Parts.of(self.name, self.module, self.wrappers, self._activation)
        if parts is None:
            return own_forward(*args, **kwargs)
        tokens, choices, scales = given
        module = self.module
        bias_key = theirs.bias_key(module, theirs.DOWN)
        if not theirs.has_a_norm(module):
            result = mixture(tokens, choices, scales, parts)
            if bias_key is not None:
                result = result + _weighted(getattr(module, bias_key), choices, scales)
            return result.to(tokens.dtype)
        experts = choices.reshape(-1, 1)
        copies = tokens.repeat_interleave(choices.shape[1], 0)
        rows = mixture(copies, experts, torch.ones_like(experts, dtype=scales.dtype), parts)
        is_real = experts < module.num_experts
        experts = experts.clamp(max=module.num_experts - 1).view(-1)
        if bias_key is not None:
            rows = rows + getattr(module, bias_key)[experts]
        rows = theirs.normalise(module, rows, experts) * (scales.reshape(-1, 1) * is_real)
        return rows.view(*choices.shape, rows.shape[1]).sum(1).to(tokens.dtype)

    def _is_usual(self, tokens: Any, choices: Any, scales: Any) -> bool:
        if not all(isinstance(each, Tensor) and each.ndim == 2 for each in (tokens, choices, scales)):
            return False
        if choices.shape != scales.shape or len(tokens) != len(choices) or choices.is_floating_point():
            return False
        if has_global_hooks() or any(map(has_hooks, self._inner)):
            return False
        return may_be_routed() and self._is_theirs()


def _in_their_order(keywords: dict[str, Any]) -> list[str]:
    """Models name the three arguments in several ways."""
    return sorted(keywords, key=lambda key: ("weights" in key, "hidden" not in key))


def _weighted(biases: Tensor, choices: Tensor, scales: Tensor) -> Tensor:
    """Give each token the weighted sum of its experts' biases."""
    by_expert = scales.new_zeros(len(scales), len(biases) + 1).scatter_add(1, choices.long(), scales)
    return F.linear(by_expert[:, :-1].to(biases.dtype), biases.T)


def mixture(tokens: Tensor, choices: Tensor, scales: Tensor, parts: Parts) -> Tensor:
    """Give each token the weighted sum of its experts' outputs. Whatever watches torch's calls sees this as one."""
    if has_torch_function_unary(tokens):
        return handle_torch_function(mixture, (tokens,), tokens, choices, scales, parts)
    routing = _routing(choices, parts.number, parts.ranks)
    tokens = tokens.to(parts.dtype)
    if parts.grid is None:
        return routed.run(parts.work(), routing, tokens, scales)
    tokens, scales = (parts.grid.fan_out(each, ACROSS) for each in (tokens, scales))
    return parts.grid.sum(routed.run(parts.work(), routing, tokens, scales), ACROSS)


def _routing(choices: Tensor, experts: int, ranks: int) -> Routing:
    """Sort the choices by expert. The number after the last expert's stands for none. On a GPU, the host waits."""
    chosen, order = choices.reshape(-1).sort(stable=True)
    if is_fake(choices):  # `plan` takes the load to be even
        with without_fake_tensors():
            ends = torch.arange(experts + 1, device="cpu") * choices.numel() // experts
            return Routing(ends.diff().view(ranks, -1), order, choices.shape[1])
    edges = torch.searchsorted(chosen, torch.arange(experts + 2, dtype=chosen.dtype, device=chosen.device)).cpu()
    if edges[0] or edges[-1] < len(order):
        raise IndexError(f"The router chose an expert outside 0 to {experts - 1}.")
    return Routing(edges[:-1].diff().view(ranks, -1), order[: edges[-2]], choices.shape[1])
