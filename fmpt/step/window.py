"""The gradients of several calls, added up as `.backward()` adds them, for callers that have one batch at a time."""

from fmpt.sharding.collectives.reduce import Reducer


class Window:
    """Its gradient is the weighted mean over all its calls. `divisor` keeps their sum in range, as a count would."""

    def __init__(self, divisor: float) -> None:
        self.divisor = divisor
        self.is_open = True  # set to False before its last call
        self.calls = 0
        self.weight = 0.0
        self.unit = 0.0  # the weight of a microbatch whose backward starts from the loss scale
        self.reducer: Reducer | None = None  # of the last call, with the sums so far

    @property
    def spans_calls(self) -> bool:
        return self.is_open or self.reducer is not None

    def add(self, weight: float) -> None:
        self.unit = self.unit or weight * self.divisor
        self.weight += weight
        self.calls += weight > 0
