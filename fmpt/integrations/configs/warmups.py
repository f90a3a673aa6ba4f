"""DeepSpeed's warm-up schedules. There, update n reads index n - 1, so the first two updates run at the bottom rate."""

import math
from dataclasses import dataclass

from fmpt.errors import shown, suggestion
from fmpt.integrations.configs.section import Section
from fmpt.optim.schedules import Rate, Schedule, cosine, join, linear

_TYPES = ("WarmupLR", "WarmupDecayLR", "WarmupCosineLR")


@dataclass(frozen=True, repr=False)
class Warmup:
    """A "scheduler" block. Called with an optimizer's own rate, it gives the schedule that takes that one's place."""

    kind: str
    shape: str
    steps: int
    total: int
    low: float  # for the cosine, this and `end` are shares of the optimizer's rate
    high: float | None  # None stands for the optimizer's rate
    end: float = 0.0

    def __call__(self, lr: float) -> Rate:
        steps = self.steps
        high = lr if self.high is None else self.high
        low = self.low * lr if self.kind == "WarmupCosineLR" else self.low
        rest = max(1, self.total - steps)
        rising = linear(low, high, steps)
        if self.shape == "log":
            text = f"lambda i: {low} + {high - low} * math.log(i + 1) / math.log({steps})"
            rising = Schedule(text, lambda i: low + (high - low) * math.log(i + 1) / math.log(steps))
        if self.kind == "WarmupCosineLR":
            wave = cosine(high, rest, self.end * lr)
            return join([0.0, rising, Schedule(f"lambda i: {wave}(i + 1)", lambda i: wave(i + 1))], [1, steps + 1])
        if self.kind == "WarmupLR":
            after: Rate = high
        elif self.total > steps:
            after = linear(high, low, rest)
        else:
            after = low
        return join([low, rising, after], [1, steps + 1])

    def __repr__(self) -> str:
        """Write it as Python. Each schedule is linear in the optimizer's rate, so two rates say all."""
        if self.high is not None:
            return f"lambda lr: {self(self.high)}"
        if not self.low or self.kind == "WarmupCosineLR":
            return f"lambda lr: lambda step: lr * {self(1.0)}(step)"
        return f"lambda lr: lambda step: lr * {self(1.0)}(step) + (1 - lr) * {self(0.0)}(step)"


def read(scheduler: Section) -> Warmup | None:
    """Read a "scheduler" block, if the file has one."""
    if not scheduler.values:
        return None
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
    high = None
    end = 0.0
    if kind == "WarmupCosineLR":
        low = params.get("warmup_min_ratio", float, 0.0)
        end = params.get("cos_min_ratio", float, 1e-4)
    else:
        low = params.get("warmup_min_lr", float, 0.0)
        high = params.get("warmup_max_lr", float, None if kind == "WarmupLR" else 1e-3)
    shape = params.get("warmup_type", str, "log")
    if shape not in ("log", "linear"):
        params.refuse("warmup_type", f'{shown(shape)} is neither "log" nor "linear"')
    if params.get("last_batch_iteration", int, -1) != -1:
        params.refuse("last_batch_iteration", "a state carries its own step, so remove it")
    params.close()
    return Warmup(kind, shape, max(2, int(steps)), total or 0, low, high, end)
