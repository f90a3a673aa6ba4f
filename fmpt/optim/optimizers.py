"""Optimizers, with the arithmetic, argument names and defaults of `torch.optim`.

`lr` is a number or a function of the step. `weight_decay` and `lr_scale` are numbers, or functions of a weight's name
and whole shape.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from fmpt.errors import ConfigError, require_number
from fmpt.ops.operands import Rule
from fmpt.optim.schedules import Rate, describe

__all__ = ["adam", "adamw", "sgd"]

PerWeight = float | Callable[[str, tuple[int, ...]], float]
MOMENTS = ((), ("momentum_buffer",), ("exp_avg", "exp_avg_sq"))


@dataclass(frozen=True, repr=False)
class Optimizer:
    name: str
    rule: Rule
    lr: Rate
    weight_decay: PerWeight
    lr_scale: PerWeight
    settings: dict[str, object] = field(hash=False)

    def __post_init__(self) -> None:
        for name in ("lr", "weight_decay", "lr_scale"):
            if not callable(getattr(self, name)):
                require_number(name, getattr(self, name))

    @property
    def moments(self) -> tuple[str, ...]:
        """The keys of `state.opt_state` besides "count"."""
        return MOMENTS[self.rule.moments]

    def setting(self, setting: str, name: str, shape: tuple[int, ...]) -> float:
        """One weight's "weight_decay" or "lr_scale"."""
        value = getattr(self, setting)
        if callable(value):
            value = value(name, shape)
            require_number(f"{setting}({name!r}, ...)", value)
        return float(value)

    def __repr__(self) -> str:
        scale = {} if self.lr_scale == 1 else {"lr_scale": self.lr_scale}
        settings = {"lr": self.lr, **self.settings, "weight_decay": self.weight_decay, **scale}
        return f"{self.name}({', '.join(f'{key}={describe(value)}' for key, value in settings.items())})"


def sgd(
    lr: Rate = 1e-3,
    momentum: float = 0,
    weight_decay: PerWeight = 0,
    nesterov: bool = False,
    *,
    lr_scale: PerWeight = 1,
) -> Optimizer:
    """`torch.optim.SGD`."""
    require_number("momentum", momentum)
    if nesterov and not momentum:
        raise ConfigError("nesterov=True needs momentum. Pass momentum=0.9, for example.")
    rule = Rule(int(momentum > 0), float(momentum), nesterov=bool(nesterov))
    return Optimizer("sgd", rule, lr, weight_decay, lr_scale, {"momentum": momentum, "nesterov": nesterov})


def adam(
    lr: Rate = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: PerWeight = 0,
    *,
    lr_scale: PerWeight = 1,
) -> Optimizer:
    """`torch.optim.Adam`: weight decay is added to the gradient."""
    return _adam("adam", lr, betas, eps, weight_decay, lr_scale)


def adamw(
    lr: Rate = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: PerWeight = 1e-2,
    *,
    lr_scale: PerWeight = 1,
) -> Optimizer:
    """`torch.optim.AdamW`: weight decay shrinks the weights directly.

    >>> adamw(3e-4, weight_decay=lambda name, shape: 0.1 if len(shape) > 1 else 0.0)
    adamw(lr=0.0003, betas=(0.9, 0.999), eps=1e-08, weight_decay=<lambda>)
    """
    return _adam("adamw", lr, betas, eps, weight_decay, lr_scale)


def _adam(name: str, lr: Rate, betas: tuple[float, float], eps: float, decay: PerWeight, scale: PerWeight) -> Optimizer:
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise ConfigError(f"betas={betas!r} is not valid. Use two numbers, such as (0.9, 0.999).")
    for at, beta in enumerate(betas):
        require_number(f"betas[{at}]", beta, below=1)
    require_number("eps", eps)
    rule = Rule(2, float(betas[0]), float(betas[1]), float(eps), decoupled=name == "adamw")
    return Optimizer(name, rule, lr, decay, scale, {"betas": tuple(betas), "eps": eps})
