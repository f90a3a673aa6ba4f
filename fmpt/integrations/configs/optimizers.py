"""The optimizers that config files name."""

from fmpt import optim
from fmpt.errors import suggestion
from fmpt.integrations.configs.config import Made, made
from fmpt.integrations.configs.section import Section
from fmpt.optim.schedules import Rate

_SPEED = "foreach fused capturable set_grad_none fp32_optimizer_states nvme_offload_*"


def sgd(params: Section, lr: Rate) -> Made:
    settings = {key: params.get(key, float, 0.0) for key in ("momentum", "weight_decay")}
    nesterov = params.get("nesterov", bool, False)
    params.close(_SPEED, "dampening maximize")
    return made(optim.sgd, lr, **settings, nesterov=nesterov)


def adam(params: Section, lr: Rate, decoupled: bool, decay: float) -> Made:
    betas, eps = tuple(params.get("betas", list, (0.9, 0.999))), params.get("eps", float, 1e-8)
    decay = params.get("weight_decay", float, decay)
    if not params.get("bias_correction", bool, True):
        params.refuse("bias_correction", "Adam here always corrects its bias")
    params.close(_SPEED, "amsgrad maximize max_grad_norm")
    return made(optim.adamw if decoupled else optim.adam, lr, betas=betas, eps=eps, weight_decay=decay)


def unknown(block: Section, name: object) -> None:
    hint = suggestion(str(name), ["SGD", "Adam", "AdamW"], 0.75).rstrip("?")
    named = "it is missing, and so" if name is None else f"the optimizer {name!r}"
    block.refuse("type", f"{named} is none of SGD, Adam and AdamW{'.' * bool(hint)}{hint}")
