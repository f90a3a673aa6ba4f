"""The optimizers that config files name."""

from collections.abc import Callable, Sequence
from typing import Any

from fmpt import optim
from fmpt.errors import listing, shown, suggestion
from fmpt.integrations.configs.config import Made, made
from fmpt.integrations.configs.section import Section
from fmpt.optim.schedules import Rate

_SPEED = "foreach fused capturable set_grad_none fp32_optimizer_states nvme_offload_*"


def sgd(params: Section, lr: Rate) -> Made:
    """Read the settings of SGD."""
    settings = {key: params.get(key, float, 0.0) for key in ("momentum", "weight_decay")}
    nesterov = params.get("nesterov", bool, False)
    params.close(_SPEED, "dampening maximize")
    return made(optim.sgd, lr, **settings, nesterov=nesterov)


def adam(params: Section, lr: Rate, decoupled: bool, decay: float) -> Made:
    """Read the settings of Adam, or of AdamW if it is `decoupled`. `decay` is the default weight decay."""
    settings = _adam_settings(params, 1e-8, decay)
    if not params.get("bias_correction", bool, True):
        params.refuse("bias_correction", "Adam here always corrects its bias")
    params.close(_SPEED, "amsgrad maximize max_grad_norm")
    return made(_adam_kind(decoupled), lr, **settings)


def lion(params: Section, lr: Rate) -> Made:
    """Read the settings of Lion, with the defaults of DeepSpeed's, which are not the paper's."""
    betas = tuple(params.get("betas", list, (0.9, 0.999)))
    decay = params.get("weight_decay", float, 0.0)
    params.close(_SPEED)
    return made(optim.lion, lr, betas=betas, weight_decay=decay)


def deepspeeds_lamb(params: Section, lr: Rate) -> Made:
    """Read the settings of DeepSpeed's LAMB, which bounds its trust ratio and corrects the rate."""
    correction = "rate" if params.get("bias_correction", bool, True) else False
    trust = params.get("min_coeff", float, 0.01), params.get("max_coeff", float, 10.0)
    settings = _adam_settings(params, 1e-8, 0.0)
    params.close(_SPEED, "amsgrad max_grad_norm eps_inside_sqrt")
    return made(optim.lamb, lr, **settings, bias_correction=correction, trust=trust)


def colossalais_lamb(params: Section, lr: Rate) -> Made:
    """Read the settings of ColossalAI's LAMB, which corrects no bias."""
    settings = _adam_settings(params, 1e-6, 0.0)
    params.close(_SPEED, "adam")
    return made(optim.lamb, lr, **settings, bias_correction=False)


def deepspeeds_muon(params: Section, rate_of: Callable[[float], Rate]) -> Made:
    """Read DeepSpeed's Muon: Muon for the matrices that are not named as embeddings are, and Adam for the rest."""
    of_muon = of_adam = params.get("lr", float)
    if of_muon is None:
        of_muon = 0.02
        of_adam = 3e-4
    of_muon = params.get("muon_lr", float, of_muon)
    of_adam = params.get("adam_lr", float, of_adam)
    momentum = params.get("momentum", float, 0.95)
    decoupled = params.get("adam_w_mode", bool, True)
    adams = _adam_settings(params, 1e-8, 0.0)
    params.close(f"{_SPEED} ns_method torch_adam", "per_head_muon max_grad_norm")
    muon = made(optim.muon, rate_of(of_muon), weight_decay=adams["weight_decay"], momentum=momentum)
    rest = made(_adam_kind(decoupled), rate_of(of_adam), **adams)
    hidden = 'lambda name, shape: len(shape) > 1 and "embed" not in name.lower() and "lm_head" not in name.lower()'
    text = f"fmpt.optim.partition({{{hidden}: {muon}}}, {rest})"
    return Made(optim.partition({_is_hidden: muon.value}, rest.value), text)


def _adam_kind(decoupled: bool) -> Callable[..., optim.Optimizer]:
    return optim.adamw if decoupled else optim.adam


def _is_hidden(name: str, shape: Sequence[int]) -> bool:
    return len(shape) > 1 and "embed" not in name.lower() and "lm_head" not in name.lower()


def _adam_settings(params: Section, eps: float, decay: float) -> dict[str, Any]:
    return {
        "betas": tuple(params.get("betas", list, (0.9, 0.999))),
        "eps": params.get("eps", float, eps),
        "weight_decay": params.get("weight_decay", float, decay),
    }


def unknown(block: Section, name: object, known: Sequence[str]) -> None:
    """Refuse an optimizer that is none of those `known`."""
    hint = suggestion(str(name), known, 0.75).rstrip("?")
    named = "it is missing, and so" if name is None else f"the optimizer {shown(name)}"
    remedy = hint or " Leave it out of the file, and pass optimizer=fmpt.optim.from_torch(its class)"
    block.refuse("type", f"{named} is none of {listing(known)}.{remedy}")
