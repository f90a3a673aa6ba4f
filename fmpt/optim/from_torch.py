"""`from_torch`: any `torch.optim.Optimizer` class, made anew for each weight in each step, with its state held here."""

import functools
import inspect
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor, nn

from fmpt.errors import ConfigError, invalid, require_number
from fmpt.optim import fused
from fmpt.optim.protocol import RESERVED, Optimizer, Setting, Slot, Slots, has_one_by_weight, is_by_weight
from fmpt.optim.weight import Weight
from fmpt.runtime import rng
from fmpt.sharding.comm.devices import compute_device

_FUSED: dict[type, Callable[..., Optimizer]] = {
    torch.optim.SGD: fused.sgd,
    torch.optim.Adam: fused.adam,
    torch.optim.AdamW: fused.adamw,
}
_OF_SPEED = {"foreach", "fused", "capturable"}
_ELEMENTWISE = {"Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"}
# What `compact` may round. Other state stays in fp32, since rounding it to zero could make a step without bound.
_HOLDS = dict.fromkeys(["exp_avg", "momentum_buffer"], "mean") | dict.fromkeys(["exp_avg_sq", "square_avg"], "squares")
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64}
_TRIAL_STEPS = 12


def from_torch(cls: type, /, *, lr_scale: Setting = 1, **arguments: Setting) -> Optimizer:
    """Update as `cls(weights, **arguments)` does, where any argument may also be a schedule or differ by weight.

    torch's elementwise classes run on each rank's piece of a weight. Any other class is given whole weights, and the
    ranks share those out. It is first tried on small ones, and refused if it couples weights or hides its state.
    """
    if not isinstance(cls, type) or not issubclass(cls, torch.optim.Optimizer):
        raise invalid("cls", cls, "a class such as torch.optim.RAdam, and not an instance of one")
    closure = inspect.signature(cls.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise ConfigError(
            f"{cls.__name__} needs a closure, to take more gradients within its step. Write that with step.gradients "
            "and step.update, or choose another optimizer."
        )
    of_arithmetic = {key: value for key, value in arguments.items() if key not in _OF_SPEED}
    if cls in _FUSED and of_arithmetic.keys() <= inspect.signature(_FUSED[cls]).parameters.keys():
        return _FUSED[cls](**of_arithmetic, lr_scale=lr_scale)

    defaults = {key: parameter.default for key, parameter in inspect.signature(cls).parameters.items()}
    functions = {}  # arguments that the class itself takes as functions, and so are no schedules
    for key in list(arguments):
        if _is_a_function(defaults.get(key)):
            functions[key] = arguments.pop(key)
    lr = arguments.pop("lr", defaults.get("lr"))
    has_rate = lr is not None and lr is not inspect.Parameter.empty
    if not has_rate:
        lr = 1.0
    settings = {"lr": lr, **arguments}
    stepper = Stepper(cls, functools.partial(_instance, cls, functions, has_rate), settings)
    optimizer = Optimizer(cls.__name__, stepper.update, settings=settings, slots=stepper.slots, lr_scale=lr_scale)
    if not any(has_one_by_weight(key, value) for key, value in settings.items()):  # those need a weight's name
        stepper.require_independent_weights(2)
    return optimizer


def _is_a_function(default: object) -> bool:
    return callable(default) and default is not inspect.Parameter.empty


def _instance(
    cls: type, functions: dict[str, Any], has_rate: bool, weights: list[nn.Parameter], lr: float, **settings: Any
) -> torch.optim.Optimizer:
    """A rate of 0 is set as a scheduler would set it, since some classes refuse to start with one."""
    if not has_rate:
        if lr != 1:
            raise ConfigError(f"{cls.__name__} has no rate for lr_factor or lr_scale to multiply. Give it an lr.")
        return cls(weights, **functions, **settings)
    instance = cls(weights, lr=lr or 1e-3, **functions, **settings)
    instance.param_groups[0]["lr"] = lr
    return instance


class Memory(NamedTuple):
    """What a class keeps for a weight of one shape: in its `state`, and in the entries of its group that it changes."""

    structure: Any
    examples: list[Any]  # for each leaf a number, or an empty tensor of its dtype on its device
    slots: dict[str, Slot]  # in the order of the leaves
    of_group: list[str]


class Stepper:
    """Gives an `Optimizer` its `slots` and its `update` from a torch class.

    `make(weights, **settings)` gives a new instance of `cls`.
    """

    def __init__(self, cls: type, make: Callable[..., torch.optim.Optimizer], settings: dict[str, Setting]) -> None:
        self.make = make
        self.name = cls.__name__
        self.is_elementwise = self.name in _ELEMENTWISE and cls is getattr(torch.optim, self.name)
        self._settings = settings
        self._memories: dict[tuple, Memory] = {}
        self._tried: set[tuple] = set()

    def slots(self, name: str, shape: torch.Size) -> Slots:
        """Give the slots that hold the class's state for one weight."""
        self.require_independent_weights(len(shape), name)
        return self.memory(shape, name).slots

    def update(self, weight: Weight, lr: Tensor, **settings: Any) -> Generator[Any, Any, None]:
        """Step one weight: this rank's piece if the class is elementwise, or else the whole."""
        memory = self.memory(weight.shape, weight.name)
        step = functools.partial(self._step, memory, settings | {"lr": float(lr)}, int(weight.count) == 1)
        tensors = [weight.master, weight.grad, *(weight.slots[key] for key in memory.slots)]
        if self.is_elementwise:
            step(*tensors)
        else:
            yield weight.whole(step, *tensors)

    def require_independent_weights(self, dimensions: int, name: str = "") -> None:
        """Refuse a class unless two weights that one instance steps together end as they do here, apart."""
        shape = torch.Size(range(3, 3 + min(dimensions, 4))) + (1,) * (dimensions - 4)
        memory = self.memory(shape, name)
        settings = self._first_settings(name, shape)
        if self.is_elementwise or _kind(shape, settings) in self._tried:
            return
        starts = _random(2, *shape)
        grads = _random(_TRIAL_STEPS, 2, *shape)
        starts[1] *= 3
        grads[:, 1] *= 5
        grads[-1, 1] *= 1e3  # which reaches a threshold on the norm of all gradients
        together = [nn.Parameter(start.clone()) for start in starts]
        apart = list(starts.clone())
        kept = [[_zeros(slot, shape) for slot in memory.slots.values()] for _ in apart]
        with rng.borrowed(compute_device()) as seed:
            seed(0)
            instance = self.make(together, **settings)
            for pair in grads:
                together[0].grad, together[1].grad = pair.clone()
                instance.step()
            seed(0)
            for at, pair in enumerate(grads):
                for master, grad, slots in zip(apart, pair, kept, strict=True):
                    self._step(memory, settings, at == 0, master, grad, *slots)
        wanted = torch.stack([weight.detach() for weight in together])
        errors = (torch.stack(apart) - wanted).view(2, -1).norm(dim=1)
        moves = (wanted - starts).view(2, -1).norm(dim=1)
        if not (errors <= 1e-3 * moves).all():
            raise ConfigError(
                f"{self.name} gives another result when it steps weights one at a time: it shares a statistic between "
                "them, or keeps state outside optimizer.state. Write that part with step.gradients, or as a transform."
            )
        self._tried.add(_kind(shape, settings))

    @torch.no_grad()
    def _step(
        self, memory: Memory, settings: dict[str, Any], is_first: bool, master: Tensor, grad: Tensor, *slots: Tensor
    ) -> None:
        """The class makes its own first state, which need not be zeros."""
        weight = nn.Parameter(master)
        weight.grad = grad
        instance = self.make([weight], **settings)
        if not is_first:
            leaves = map(_as_it_was, slots, memory.examples)
            instance.state[weight], of_group = memory.structure.unflatten(leaves)
            instance.param_groups[0].update(of_group)
        instance.step()
        leaves, structure = optree.tree_flatten(_kept(instance, weight, memory.of_group))
        if structure != memory.structure:
            raise ConfigError(f"{self.name} changes the form of its state as it goes, and a state's form is fixed.")
        for slot, leaf in zip([master, *slots], [weight, *leaves], strict=True):
            slot.copy_(torch.as_tensor(leaf, dtype=slot.dtype).reshape(slot.shape))

    def memory(self, shape: torch.Size, name: str) -> Memory:
        """Find what the class keeps for one weight."""
        settings = self._first_settings(name, shape)
        key = _kind(shape, settings)
        if key not in self._memories:
            try:
                with rng.borrowed(compute_device()), torch.no_grad():
                    self._memories[key] = self._found_by_a_step(shape, settings)
            except (ValueError, TypeError, RuntimeError, AssertionError, IndexError) as error:
                whose = f", the shape of {name}," if name else ""
                raise ConfigError(
                    f"{self.name} with these arguments cannot step a weight of shape {list(shape)}{whose} from a "
                    f"dense gradient and without a closure: {str(error)[:300]}"
                ) from error
        return self._memories[key]

    def _found_by_a_step(self, shape: torch.Size, settings: dict[str, Any]) -> Memory:
        if self.is_elementwise:  # any shape will do, so that no memory is needed for a large weight
            shape = torch.Size([2])
        weight = nn.Parameter(_random(*shape))
        weight.grad = weight.detach().neg()
        instance = self.make([weight], **settings)
        before = dict(instance.param_groups[0])
        instance.step()
        of_group = [key for key, value in instance.param_groups[0].items() if before.get(key) is not value]
        paths, leaves, structure = optree.tree_flatten_with_path(_kept(instance, weight, of_group))
        slots = dict(zip(map(_slot_name, paths), self._slots(paths, leaves, weight), strict=True))
        examples = [leaf.new_empty(0) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        return Memory(structure, examples, slots, of_group)

    def _slots(self, paths: list[tuple], leaves: list[Any], weight: Tensor) -> Iterator[Slot]:
        for path, leaf in zip(paths, leaves, strict=True):
            if type(leaf) in _NUMBERS:
                yield Slot(shape=(), dtype=_NUMBERS[type(leaf)])
            elif not isinstance(leaf, Tensor):
                raise TypeError(f"its state[{path[1]!r}] has a {type(leaf).__name__}, and not tensors and numbers")
            elif (leaf.shape, leaf.dtype) == (weight.shape, torch.float32) and weight.ndim:
                yield Slot(_HOLDS.get(path[1]))
            else:
                yield Slot(shape=tuple(leaf.shape), dtype=leaf.dtype)

    def _first_settings(self, name: str, shape: torch.Size) -> dict[str, Any]:
        """What the weight has in its first step, but with a rate that is not 0."""

        def first(key: str, value: Any) -> Any:
            if type(value) in (tuple, list):
                return tuple(first(key, member) for member in value)
            if is_by_weight(key, value):
                return first(key, value(name, shape))
            return value(0) if callable(value) else value

        settings = {key: first(key, value) for key, value in self._settings.items()}
        require_number("lr", settings["lr"])
        return settings | {"lr": settings["lr"] or 1e-3}


def _kind(shape: torch.Size, settings: dict[str, Any]) -> tuple:
    return shape, *map(_what_decides_the_state, optree.tree_leaves(settings))


def _what_decides_the_state(setting: Any) -> Any:
    """Of a number only whether it is 0, as a momentum of 0 needs no buffer."""
    if isinstance(setting, bool | str):
        return setting
    return setting == 0


def _kept(instance: torch.optim.Optimizer, weight: Tensor, of_group: list[str]) -> tuple[dict, dict]:
    group = instance.param_groups[0]
    return dict(instance.state[weight]), {key: group[key] for key in of_group}


def _slot_name(path: tuple) -> str:
    is_of_group, *keys = path
    name = ".".join(map(str, keys))
    if is_of_group or name in RESERVED:
        return f"own.{name}"
    return name


def _as_it_was(slot: Tensor, example: Any) -> Any:
    """torch keeps its count of steps on the CPU, and other classes keep it as a number."""
    if isinstance(example, Tensor):
        return slot.to(example.device)
    return slot.item()


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)), device="cpu").to(compute_device())


def _zeros(slot: Slot, shape: torch.Size) -> Tensor:
    if slot.shape is not None:
        shape = torch.Size(slot.shape)
    return torch.zeros(shape, dtype=slot.dtype, device=compute_device())
