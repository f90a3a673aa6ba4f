"""Stands in for the forward of transformers' experts, with PEFT's adapters on them: one task for the whole layer.

An adapter stays two thin products, and is never added to the stack. Where anything is unusual, such as a hook inside,
the module's own forward runs, on weights that `weight.py` makes look whole.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function_unary

from fmpt._compat import as_plain_tensors, has_hooks, is_fake, never_compiled, without_fake_tensors
from fmpt.experts import routed
from fmpt.experts.find import Experts, Fused
from fmpt.experts.routed import Remote, Routing, Work
from fmpt.experts.tasks import Adapter, Matrices, Mlp, Projection
from fmpt.experts.weight import ExpertWeight, may_be_routed
from fmpt.model.huggingface import experts as theirs
from fmpt.model.index import ModelIndex
from fmpt.runtime.scopes import wrap_forward
from fmpt.sharding.collectives.grid import Grid
from fmpt.sharding.collectives.split_weight import SplitWeight
from fmpt.sharding.collectives.summa import ACROSS
from fmpt.state import template_of
from fmpt.step.call import current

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
        self._inner = list(index.modules[fused.entry].modules())[1:]

    @never_compiled
    def forward(self, own_forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Give what the module's `own_forward` gives."""
        given = [*args, *(kwargs[key] for key in _in_their_order(kwargs))]
        if len(given) != 3 or not self._is_usual(*given):
            return own_forward(*args, **kwargs)
        with as_plain_tensors():
            parts = _Parts.of(self)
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
        return may_be_routed() and not any(map(has_hooks, self._inner))


def _in_their_order(keywords: dict[str, Any]) -> list[str]:
    """Models name the three arguments in several ways."""
    return sorted(keywords, key=lambda key: ("weights" in key, "hidden" not in key))


def _weighted(biases: Tensor, choices: Tensor, scales: Tensor) -> Tensor:
    """Give each token the weighted sum of its experts' biases."""
    by_expert = scales.new_zeros(len(scales), len(biases) + 1).scatter_add(1, choices.long(), scales)
    return F.linear(by_expert[:, :-1].to(biases.dtype), biases.T)


def mixture(tokens: Tensor, choices: Tensor, scales: Tensor, parts: "_Parts") -> Tensor:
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


class _Parts:
    """A layer's weights as this rank has them in one call, and the task that they make."""

    _task: Mlp

    def __init__(self, layer: _Layer) -> None:
        self._layer = layer
        self._weights: list[Any] = []
        self._shared: list[int] = []  # the numbers of those that are whole, while the experts are split
        stack = getattr(layer.module, theirs.DOWN)
        self.dtype = stack.dtype
        self.number: int = layer.module.num_experts
        self.grid: Grid | None = stack.grid if isinstance(stack, SplitWeight) else None
        own = _own_part(stack)
        self._place = own.place if isinstance(own, ExpertWeight) else None
        self._dispatcher = self._place and self._place.dispatcher
        self.ranks = self._dispatcher.group.size if self._dispatcher else 1
        self._width = stack.shape[2 if layer.module.is_transposed else 1]

    @classmethod
    def of(cls, layer: _Layer) -> "_Parts | None":
        """Collect the weights, or give None unless they are held as the layout has put them."""
        parts = cls(layer)
        up_key = theirs.up_key(layer.module)
        adapters: dict[str, list[theirs.Lora]] = {up_key: [], theirs.DOWN: []}
        for wrapper in layer.wrappers:
            active = theirs.active_adapters(wrapper)
            if active is None or wrapper.parameter_name not in adapters:
                return None
            adapters[wrapper.parameter_name] += active
        up = parts._projection(up_key, theirs.bias_key(layer.module, up_key), adapters[up_key])
        down = parts._projection(theirs.DOWN, None, adapters[theirs.DOWN])
        if not parts._are_as_laid_out():
            return None
        is_encoded = any(isinstance(each, ExpertWeight) and each.place.bucket.codec for each in parts._weights)
        activation: Callable[[Tensor], Tensor] = functools.partial(theirs.activate, layer.module)
        if parts._place is not None and parts._dispatcher is not None:
            activation = _Activation(parts._place.model, layer.name)
            if _settings(activation.module()) != _settings(layer.module):
                return None
        parts._task = Mlp(up, down, activation, is_encoded)
        return parts

    def work(self) -> Work:
        """Give the task with its weights."""
        fan_outs = {number: functools.partial(Grid.fan_out, self.grid, axis=ACROSS) for number in self._shared}
        if self._place is None or self._dispatcher is None:
            weights = [fan_outs.get(number, _as_it_is)(weight) for number, weight in enumerate(self._weights)]
            return Work(self._task, weights, self._width, None)
        infos = [weight.place.info for weight in self._weights]
        return Work(
            self._task, self._weights, self._width, Remote(self._dispatcher, self._place.model, infos, fan_outs)
        )

    def _projection(self, key: str, bias_key: str | None, adapters: list[theirs.Lora]) -> Projection:
        module = self._layer.module
        number, stack = self._add(getattr(module, key))
        _, rows, columns = stack.shape
        matrices = Matrices(number, (columns, rows), (rows * columns, 1, columns))
        if module.is_transposed:
            matrices = Matrices(number, (rows, columns), (rows * columns, columns, 1))
        bias = None
        if bias_key is not None:
            number, biases = self._add(getattr(module, bias_key))
            bias = Matrices(number, (1, biases.shape[1]), (biases.shape[1], biases.shape[1], 1))
        return Projection(matrices, bias, tuple(map(self._adapter, adapters)))

    def _adapter(self, lora: theirs.Lora) -> Adapter:
        own_experts = self.number // self.ranks
        number, a = self._add(lora.a.weight)
        rank = len(a) // self.number
        inputs = a.shape[1]
        first = Matrices(number, (inputs, rank), (rank * inputs, 1, inputs), gain=self._gain(number))
        number, b = self._add(lora.b.weight)
        second = Matrices(number, (rank, len(b)), (1, own_experts, rank * own_experts), gain=self._gain(number))
        return Adapter(first, second, float(lora.scale))

    def _add(self, weight: Any) -> tuple[int, Tensor]:
        """Give a weight its number in the task. Also gives the part that this rank's grid cell has."""
        number = len(self._weights)
        if self.grid is not None and not isinstance(weight, SplitWeight):
            self._shared.append(number)
        self._weights.append(_own_part(weight))
        return number, self._weights[-1]

    def _gain(self, number: int) -> int:
        """Each rank of a grid has a term of a shared weight's gradient, and `ExpertSums` averages them."""
        if self.grid is not None and self._dispatcher and number in self._shared:
            return self.grid.shape[ACROSS]
        return 1

    def _are_as_laid_out(self) -> bool:
        """The model may have put other tensors in the place of some, as a parametrization does."""
        up = getattr(self._layer.module, theirs.up_key(self._layer.module))
        if isinstance(up, SplitWeight) != (self.grid is not None):
            return False
        is_spread = [_is_a_spread_parameter(weight) for weight in self._weights]
        return all(is_spread) or (self._dispatcher is None and not any(is_spread))


class _Activation(NamedTuple):
    """A layer's activation, as another rank finds it: in the template, where no transform stands in front of it."""

    model: int  # the number of the state in the call
    name: str

    def module(self) -> nn.Module:
        return template_of(current.get().states[self.model]).index.modules[self.name]

    def __call__(self, features: Tensor) -> Tensor:
        return theirs.activate(self.module(), features)


def _settings(module: nn.Module) -> list[Any]:
    """List what an activation may depend on, and a script may have changed."""
    found: list[Any] = []
    for each in filter(None, [module, getattr(module, "act_fn", None)]):
        attributes = getattr(each, "__dict__", {})
        found += [getattr(each, "__name__", type(each).__name__)]
        found += [value for value in attributes.values() if type(value) in (int, float)]
    return found


def _is_a_spread_parameter(weight: Tensor) -> bool:
    return isinstance(weight, ExpertWeight) and weight.place.bucket.is_spread and weight.grad_fn is None


def _own_part(weight: Any) -> Any:
    return weight.local() if isinstance(weight, SplitWeight) else weight


def _as_it_is(weight: Tensor) -> Tensor:
    return weight
