"""Says along which dimensions of its first argument a call of torch works, where it depends on the order there."""

from typing import Any

from torch import Tensor

_LAST = -1
# By name: the place of `dim` among the arguments, and its default. None stands for all dimensions.
BY_ORDER: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(["topk", "kthvalue", "diff"], (2, _LAST)),
    **dict.fromkeys(["sort", "argsort", "mode", "softmax", "log_softmax"], (1, _LAST)),
    **dict.fromkeys(["argmax", "argmin", "median", "nanmedian"], (1, None)),
    **dict.fromkeys(["cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"], (1, None)),
    **dict.fromkeys(["quantile", "nanquantile"], (2, None)),
}


def dimensions_of(name: str, args: tuple, kwargs: dict) -> tuple[list[int], str]:
    """Give those dimensions, and for an index the places that it picks there."""
    if name == "__getitem__":
        return _picked(args[1] if type(args[1]) is tuple else args[1:])
    if name not in BY_ORDER or not args or not isinstance(args[0], Tensor) or not args[0].ndim:
        return [], ""
    place, default = BY_ORDER[name]
    dim = args[place] if len(args) > place else kwargs.get("dim", kwargs.get("axis", default))
    if dim is None:
        return list(range(args[0].ndim)), ""
    return [dim % args[0].ndim] if isinstance(dim, int) else [], ""


def _picked(index: tuple[Any, ...]) -> tuple[list[int], str]:
    """Find the dimensions of which an index takes the first few places. One alone mostly stands for all."""
    dimensions = []
    bounds = []
    for at, part in enumerate(part for part in index if part is not None):
        if not isinstance(part, int | slice):
            break
        if (
            isinstance(part, slice)
            and not part.start
            and not part.step
            and isinstance(part.stop, int)
            and part.stop > 1
        ):
            dimensions.append(at)
            bounds.append(str(part.stop))
    return dimensions, " ".join(bounds)
