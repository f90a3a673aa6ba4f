"""The optimizers that look at a weight as a whole: LAMB and Adafactor by its sums, and Muon by its matrix."""

import functools
import math
from collections.abc import Generator
from typing import Any

import torch
from torch import Tensor

from fmpt.errors import ConfigError, invalid, require_count, require_flag, require_number
from fmpt.optim.fused import ADAM_SLOTS, CHECKS
from fmpt.optim.protocol import Optimizer, Setting, Slot, Slots
from fmpt.optim.weight import Weight

Update = Generator[Any, Any, None]

# LAMB


def lamb(
    lr: Setting = 1e-3,
    betas: Setting = (0.9, 0.999),
    eps: Setting = 1e-6,
    weight_decay: Setting = 1e-2,
    *,
    bias_correction: Setting = True,
    trust: Setting = None,
    lr_scale: Setting = 1,
) -> Optimizer:
    """Scale Adam's step and the decay together to the norm of the weight: LAMB (You et al., 2020).

    `trust` bounds that scale, as (least, most). `bias_correction="rate"` corrects the rate and not the moments, as
    DeepSpeed does.
    """
    settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
    settings |= {"bias_correction": bias_correction, "trust": trust}
    checks = CHECKS | {"bias_correction": _require_correction, "trust": _require_bounds}
    return Optimizer("lamb", _lamb, settings=settings, slots=ADAM_SLOTS, lr_scale=lr_scale, checks=checks)


def _lamb(
    weight: Weight, lr: Tensor, betas: tuple, eps: float, weight_decay: float, bias_correction: Any, trust: tuple | None
) -> Update:
    mean = weight.slots["exp_avg"].lerp_(weight.grad, 1 - betas[0])
    squares = weight.slots["exp_avg_sq"].lerp_(weight.grad.square_(), 1 - betas[1])
    of_mean, of_squares = ((1 - beta ** weight.count.double()).float() for beta in betas)
    if bias_correction == "rate":
        lr = lr * of_squares.sqrt() / of_mean
    elif bias_correction:
        mean = mean / of_mean
        squares = squares / of_squares
    step = (mean / squares.sqrt().add_(eps)).add_(weight.master, alpha=weight_decay)
    own, of_step = yield weight.sum(weight.master.square()), weight.sum(step.square())
    least, most = trust or (0, None)
    ratio = (own / of_step).sqrt().clamp(least, most)
    weight.master.sub_(step.mul_(lr * torch.where((own > 0) & (of_step > 0), ratio, 1)))


def _require_correction(name: str, value: Any) -> None:
    if not isinstance(value, str) or value != "rate":
        require_flag(name, value)


def _require_bounds(name: str, value: Any) -> None:
    if value is not None:
        _require_numbers(name, value, 2, "(least, most), or None")
        require_number(f"{name}[0]", value[0])
        require_number(f"{name}[1]", value[1], least=value[0])


def _require_numbers(name: str, value: Any, count: int, wanted: str) -> None:
    if not isinstance(value, tuple | list) or len(value) != count:
        raise invalid(name, value, wanted)
    for at, number in enumerate(value):
        require_number(f"{name}[{at}]", number, least=-math.inf)


# Adafactor


def adafactor(
    lr: Setting = 1e-2,
    beta2_decay: Setting = -0.8,
    eps: Setting = (None, 1e-3),
    d: Setting = 1.0,
    weight_decay: Setting = 0.0,
    *,
    lr_scale: Setting = 1,
) -> Optimizer:
    """Update as `torch.optim.Adafactor` does. For a matrix it keeps one number a row and one a column."""
    settings = {"lr": lr, "beta2_decay": beta2_decay, "eps": eps, "d": d, "weight_decay": weight_decay}
    checks = {**CHECKS, "eps": _require_two_floors}
    checks["d"] = functools.partial(require_number, least=1)
    checks["beta2_decay"] = functools.partial(require_number, least=-math.inf, below=math.ulp(0))
    return Optimizer("adafactor", _adafactor, settings=settings, slots=_factors, lr_scale=lr_scale, checks=checks)


def _factors(name: str, shape: torch.Size) -> Slots:
    if len(shape) < 2:
        return {"variance": Slot("squares")}
    return {"row_var": Slot(shape=(*shape[:-1], 1)), "col_var": Slot(shape=(*shape[:-2], 1, shape[-1]))}


def _adafactor(weight: Weight, lr: Tensor, beta2_decay: float, eps: tuple, d: float, weight_decay: float) -> Update:
    least_variance = torch.finfo(torch.float32).eps if eps[0] is None else eps[0]
    count = weight.count.float()
    size = max(weight.shape.numel(), 1)
    squares = weight.grad.square()
    of_master = weight.sum(weight.master.square())
    if len(weight.shape) < 2:
        own = yield of_master
        variance = weight.slots["variance"].lerp_(squares, count**beta2_decay).clone()
    else:
        own, by_row, by_column = yield of_master, weight.sum(squares, -1), weight.sum(squares, -2)
        rows = weight.slots["row_var"].lerp_(by_row / weight.shape[-1], count**beta2_decay)
        columns = weight.slots["col_var"].lerp_(by_column / weight.shape[-2], count**beta2_decay)
        rows = rows / rows.mean(-2, keepdim=True).clamp(min=least_variance)
        variance = torch.mul(weight.piece_of(rows), weight.piece_of(columns), out=squares)
    step = variance.clamp_(min=least_variance**2).rsqrt_().mul_(weight.grad)
    of_step = yield weight.sum(step.square())
    rate = (own / size).sqrt().clamp(min=eps[1]) * torch.minimum(lr, count.rsqrt())
    weight.master.mul_(1 - lr * weight_decay).sub_(step.mul_(rate / ((of_step / size).sqrt() / d).clamp(min=1)))


def _require_two_floors(name: str, value: Any) -> None:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise invalid(name, value, "two numbers, such as (None, 1e-3)")
    if value[0] is not None:
        require_number(f"{name}[0]", value[0])
    require_number(f"{name}[1]", value[1])


# Muon

_MUON_RATES = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / max(columns, 1))),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}


def muon(
    lr: Setting = 1e-3,
    weight_decay: Setting = 0.1,
    momentum: Setting = 0.95,
    nesterov: Setting = True,
    ns_coefficients: Setting = (3.4445, -4.7750, 2.0315),
    eps: Setting = 1e-7,
    ns_steps: Setting = 5,
    adjust_lr_fn: Setting = None,
    *,
    lr_scale: Setting = 1,
) -> Optimizer:
    """Update as `torch.optim.Muon` does. It takes only matrices: `partition` gives the rest another optimizer."""
    settings = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov}
    settings |= {"ns_coefficients": ns_coefficients, "eps": eps, "ns_steps": ns_steps, "adjust_lr_fn": adjust_lr_fn}
    checks = {**CHECKS, "adjust_lr_fn": _require_muon_rate}
    checks["ns_coefficients"] = functools.partial(_require_numbers, count=3, wanted="three numbers")
    checks["ns_steps"] = functools.partial(require_count, least=0, most=99)
    return Optimizer("muon", _muon, settings=settings, slots=_momentum_of_a_matrix, lr_scale=lr_scale, checks=checks)


def _momentum_of_a_matrix(name: str, shape: torch.Size) -> Slots:
    if len(shape) != 2:
        raise ConfigError(
            f"Muon takes only matrices, and {name} has the shape {list(shape)}. Give it the hidden ones, as in "
            'fmpt.optim.partition({"*proj.weight": fmpt.optim.muon(lr)}, fmpt.optim.adamw(lr)).'
        )
    return {"momentum_buffer": Slot("mean")}


def _muon(
    weight: Weight,
    lr: Tensor,
    weight_decay: float,
    momentum: float,
    nesterov: bool,
    adjust_lr_fn: str | None,
    **ns: Any,
) -> Update:
    step = weight.slots["momentum_buffer"].lerp_(weight.grad, 1 - momentum)
    if nesterov:
        step = weight.grad.lerp_(step, momentum)
    step = step.bfloat16()
    yield weight.whole(functools.partial(_orthogonalise, **ns), step)
    rows, columns = weight.shape
    rate = lr * _MUON_RATES[adjust_lr_fn or "original"](rows, columns)
    weight.master.mul_(1 - lr * weight_decay).sub_(weight.grad.copy_(step).mul_(rate))


def _orthogonalise(matrix: Tensor, ns_coefficients: tuple, eps: float, ns_steps: int) -> None:
    """Newton-Schulz iterations, on the side of the smaller Gram matrix, bring all singular values near to 1."""
    linear, cubic, quintic = ns_coefficients
    wide = matrix.T if len(matrix) > len(matrix.T) else matrix
    x = wide.div_(wide.norm().clamp(min=eps))
    for _ in range(ns_steps):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    wide.copy_(x)


def _require_muon_rate(name: str, value: Any) -> None:
    if value is not None and (not isinstance(value, str) or value not in _MUON_RATES):
        raise invalid(name, value, '"original", "match_rms_adamw" or None')
