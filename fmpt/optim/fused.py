"""The optimizers that the fused kernels run: SGD, Adam, AdamW and Lion."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fmpt.errors import ConfigError, invalid, require_flag, require_number
from fmpt.ops.operands import Rule, Settings
from fmpt.optim.protocol import Check, Optimizer, Setting, Slot, Slots, varies

ADAM_SLOTS = {"exp_avg": Slot("mean"), "exp_avg_sq": Slot("squares")}


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Fused(Optimizer):
    """An optimizer that a kernel runs. Its `update` gives the kernel's `Settings`, and `rule` does the rest."""

    rule: Rule


def sgd(
    lr: Setting = 1e-3,
    momentum: Setting = 0,
    weight_decay: Setting = 0,
    nesterov: Setting = False,
    *,
    lr_scale: Setting = 1,
) -> Optimizer:
    """Update as `torch.optim.SGD` does."""
    settings = {"lr": lr, "momentum": momentum, "nesterov": nesterov, "weight_decay": weight_decay}
    plain = _fused("sgd", Rule.SGD, {}, settings, lr_scale)
    if varies(momentum) or momentum:
        return _fused("sgd", Rule.MOMENTUM, {"momentum_buffer": Slot("mean")}, settings, lr_scale)
    if nesterov:
        raise ConfigError("nesterov=True needs momentum. Pass momentum=0.9, for example.")
    return plain


def adam(
    lr: Setting = 1e-3,
    betas: Setting = (0.9, 0.999),
    eps: Setting = 1e-8,
    weight_decay: Setting = 0,
    *,
    lr_scale: Setting = 1,
) -> Optimizer:
    """Update as `torch.optim.Adam` does: weight decay is added to the gradient."""
    settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
    return _fused("adam", Rule.ADAM, ADAM_SLOTS, settings, lr_scale)


def adamw(
    lr: Setting = 1e-3,
    betas: Setting = (0.9, 0.999),
    eps: Setting = 1e-8,
    weight_decay: Setting = 1e-2,
    *,
    lr_scale: Setting = 1,
) -> Optimizer:
    """Update as `torch.optim.AdamW` does: weight decay shrinks the weights directly.

    >>> adamw(3e-4, weight_decay=lambda name, shape: 0.1 if len(shape) > 1 else 0.0)
    adamw(lr=0.0003, betas=(0.9, 0.999), eps=1e-08, weight_decay=<lambda>)
    """
    settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
    return _fused("adamw", Rule.ADAMW, ADAM_SLOTS, settings, lr_scale)


def lion(
    lr: Setting = 1e-4, betas: Setting = (0.9, 0.99), weight_decay: Setting = 0, *, lr_scale: Setting = 1
) -> Optimizer:
    """Move each value by the rate, against the sign of a mix of momentum and gradient: Lion (Chen et al., 2023)."""
    settings = {"lr": lr, "betas": betas, "weight_decay": weight_decay}
    return _fused("lion", Rule.LION, {"exp_avg": Slot("mean")}, settings, lr_scale)


def require_betas(name: str, betas: Any) -> None:
    """Refuse what is not two numbers from 0 to below 1."""
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise invalid(name, betas, "two numbers, such as (0.9, 0.999)")
    for at, beta in enumerate(betas):
        require_number(f"{name}[{at}]", beta, below=1)


CHECKS: dict[str, Check] = {"betas": require_betas, "nesterov": require_flag}
CHECKS |= dict.fromkeys(["momentum", "eps", "weight_decay"], require_number)


def _fused(name: str, rule: Rule, slots: Slots, settings: Mapping[str, Setting], lr_scale: Setting) -> Fused:
    return Fused(name, _for_a_kernel, settings=settings, slots=slots, lr_scale=lr_scale, checks=CHECKS, rule=rule)


def _for_a_kernel(
    lr_scale: float,
    weight_decay: float,
    momentum: float = 0,
    betas: tuple[float, float] | None = None,
    eps: float = 0,
    nesterov: bool = False,
) -> Settings:
    beta1, beta2 = betas or (momentum, 0)
    return Settings(lr_scale, weight_decay, beta1, beta2, eps, nesterov)
