"""DeepSpeed's warm-up schedules. There, update n reads index n - 1, so the first two updates run at the bottom rate."""

import math

from fmpt.errors import shown, suggestion
from fmpt.integrations.configs.section import Section
from fmpt.optim.schedules import Rate, Schedule, cosine, join, linear

_TYPES = ("WarmupLR", "WarmupDecayLR", "WarmupCosineLR")


def schedule(scheduler: Section, lr: float | None) -> Rate | None:
    """Read the schedule of a "scheduler" block, for an optimizer whose rate is `lr`."""
    kind = scheduler.get("type", str)
    params = scheduler.section("params")
    scheduler.close()
    if kind not in _TYPES:
        scheduler.refuse(
            "type", f"{shown(kind)} is none of {', '.join(_TYPES)}.{suggestion(str(kind), _TYPES)}".rstrip(".")
        )
        return None
    steps = params.get("warmup_num_steps", float, 1000)
    total = 0 if kind == "WarmupLR" else params.get("total_num_steps", int)
    if total is None and not params.is_auto("total_num_steps"):
        params.refuse("total_num_steps", f"{kind} needs it")
    if 0 < steps < 1 and total:  # the Hugging Face Trainer's share of the run
        steps = math.ceil(steps * total)
    steps = max(2, int(steps))
    rest = max(1, (total or 0) - steps)
    if kind == "WarmupCosineLR":
        high = lr
        low = params.get("warmup_min_ratio", float, 0) * (lr or 0)
        end = params.get("cos_min_ratio", float, 1e-4) * (lr or 0)
    else:
        low = params.get("warmup_min_lr", float, 0.0)
        default_high = lr if kind == "WarmupLR" else 1e-3
        high = params.get("warmup_max_lr", float, default_high)
    shape = params.get("warmup_type", str, "log")
    if shape not in ("log", "linear"):
        params.refuse("warmup_type", f'{shown(shape)} is neither "log" nor "linear"')
    if params.get("last_batch_iteration", int, -1) != -1:
        params.refuse("last_batch_iteration", "a state carries its own step, so remove it")
    params.close()
    if high is None:
        if not params.is_auto("warmup_max_lr"):
            params.findings.missing.append("optimizer.params.lr")
        return None

    rising = linear(low, high, steps)
    if shape == "log":
        text = f"lambda i: {low} + {high - low} * math.log(i + 1) / math.log({steps})"
        rising = Schedule(text, lambda i: low + (high - low) * math.log(i + 1) / math.log(steps))
    if kind == "WarmupCosineLR":
        wave = cosine(high, rest, end)
        return join([0.0, rising, Schedule(f"lambda i: {wave}(i + 1)", lambda i: wave(i + 1))], [1, steps + 1])
    if kind == "WarmupLR":
        after: Rate = high
    elif (total or 0) > steps:
        after = linear(high, low, rest)
    else:
        after = low
    return join([low, rising, after], [1, steps + 1])
