"""Names the parts of a step in a `torch.profiler` trace."""

from torch.profiler import record_function

from fmpt._compat import profiler_is_on
from fmpt.precision.scopes import NOTHING, Scope


def profiled(stage: str) -> Scope:
    """It costs nothing when no profiler runs."""
    if profiler_is_on():
        return record_function(f"fmpt.{stage}")
    return NOTHING
