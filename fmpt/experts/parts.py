"""Collects the weights of transformers' experts as this rank has them in one call, and makes the task for them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fmpt._compat import is_faking, outside_function_modes
from fmpt.experts.routed import Remote, Work
from fmpt.experts.tasks import Adapter, Matrices, Mlp, Projection
from fmpt.experts.weight import ExpertWeight
from fmpt.model.huggingface import experts as theirs
from fmpt.sharding.collectives.grid import Grid
from fmpt.sharding.collectives.split_weight import SplitWeight
from fmpt.sharding.collectives.summa import ACROSS
from fmpt.state import template_of
from fmpt.step.call import current


class Parts:
    """The weights of one `module` of experts. Those that are split are this rank's parts of them."""

    _task: Mlp

    def __init__(self, module: Any) -> None:
        self._module = module
        self._weights: list[Any] = []
        self._shared: list[int] = []  # the numbers of those that are whole, while the experts are split
        stack = getattr(module, theirs.DOWN)
        self.dtype = stack.dtype
        self.number: int = module.num_experts
        self.grid: Grid | None = stack.grid if isinstance(stack, SplitWeight) else None
        own = _own_part(stack)
        self._place = own.place if isinstance(own, ExpertWeight) else None
        self._dispatcher = self._place.dispatcher if self._place else None
        self.ranks = self._dispatcher.group.size if self._dispatcher else 1
        self._width = stack.shape[2 if module.is_transposed else 1]

    @classmethod
    def of(
        cls, name: str, module: nn.Module, wrappers: Sequence[Any], activation: Callable[[Tensor], Tensor]
    ) -> "Parts | None":
        """Collect the weights, or give None if they or the `activation` have changed."""
        parts = cls(module)
        up_key = theirs.up_key(module)
        adapters: dict[str, list[theirs.Lora]] = {up_key: [], theirs.DOWN: []}
        for wrapper in wrappers:
            active = theirs.active_adapters(wrapper)
            if active is None or wrapper.parameter_name not in adapters:
                return None
            adapters[wrapper.parameter_name] += active
        up = parts._projection(up_key, theirs.bias_key(module, up_key), adapters[up_key])
        down = parts._projection(theirs.DOWN, None, adapters[theirs.DOWN])
        if not parts._are_as_laid_out():
            return None
        is_encoded = any(isinstance(each, ExpertWeight) and each.place.bucket.codec for each in parts._weights)
        activations: list[Callable[[Tensor], Tensor]] = [functools.partial(theirs.activate, module), activation]
        if parts._place is not None and parts._dispatcher is not None:
            activations.append(_Activation(parts._place.model, name))
        if not _are_one_function(module, activations):
            return None
        parts._task = Mlp(up, down, activations[-1], is_encoded)
        return parts

    def work(self) -> Work:
        """Give the task with its weights."""
        fan_outs: dict[int, Callable[[Tensor], Tensor]] = {}
        if self.grid is not None:
            fan_outs = dict.fromkeys(self._shared, functools.partial(self.grid.fan_out, axis=ACROSS))
        if self._place is None or self._dispatcher is None:
            weights = [fan_outs.get(number, _as_it_is)(weight) for number, weight in enumerate(self._weights)]
            return Work(self._task, weights, self._width, None)
        infos = [weight.place.info for weight in self._weights]
        return Work(
            self._task, self._weights, self._width, Remote(self._dispatcher, self._place.model, infos, fan_outs)
        )

    def _projection(self, key: str, bias_key: str | None, adapters: list[theirs.Lora]) -> Projection:
        module = self._module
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
        up = getattr(self._module, theirs.up_key(self._module))
        if isinstance(up, SplitWeight) != (self.grid is not None):
            return False
        is_spread = [_is_a_spread_parameter(weight) for weight in self._weights]
        return all(is_spread) or (self._dispatcher is None and not any(is_spread))


@dataclass(frozen=True)
class _Activation:
    """A layer's activation, as another rank finds it: in the template, where no transform stands in front of it."""

    model: int  # the number of the state in the call
    name: str

    def __call__(self, features: Tensor) -> Tensor:
        module = template_of(current.get().states[self.model]).index.modules[self.name]
        return theirs.activate(module, features)


def _are_one_function(module: Any, activations: Sequence[Callable[[Tensor], Tensor]]) -> bool:
    """Try the activations. One that draws random numbers could not be repeated, and a script may have changed one."""
    if is_faking():
        return True
    features = getattr(module, theirs.up_key(module)).shape[2 if module.is_transposed else 1]
    with outside_function_modes():
        before = torch.get_rng_state()
        first, *others = [activation(_sample(features).clone()) for activation in activations]
        has_drawn = not torch.equal(before, torch.get_rng_state())
        torch.set_rng_state(before)
        return not has_drawn and all(torch.allclose(first, other, atol=1e-6) for other in others)


@functools.cache
def _sample(features: int) -> Tensor:
    """Give features of either sign, from small ones to those beyond any limit that they may be clamped at."""
    sizes = torch.tensor([[-1000], [-3], [1], [10], [1000]], dtype=torch.float32, device="cpu")
    return sizes * torch.linspace(0.5, 1, features, dtype=torch.float32, device="cpu")


def _is_a_spread_parameter(weight: Tensor) -> bool:
    return isinstance(weight, ExpertWeight) and weight.place.bucket.is_spread and weight.grad_fn is None


def _own_part(weight: Any) -> Any:
    return weight.local() if isinstance(weight, SplitWeight) else weight


def _as_it_is(weight: Tensor) -> Tensor:
    return weight
