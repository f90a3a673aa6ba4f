"""Learning-rate schedules: functions of the count of updates applied so far, which is 0 for the first."""

from fmpt.optim.schedules import cosine, exponential, join, linear, warmup

__all__ = ["cosine", "exponential", "join", "linear", "warmup"]
