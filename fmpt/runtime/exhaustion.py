"""Running out of memory: the errors that mean it, and letting go of what such an error holds."""

import contextvars
import errno
import gc
import re
import traceback

import torch

# Set while this rank would try its call again after a lack of memory. It may only if all ranks would.
would_retry = contextvars.ContextVar("fmpt_would_retry", default=False)
_FRAMES = 12  # of a traceback that are kept as text
# What torch's host allocator, C++, the CUDA runtime, Triton and NVIDIA's and AMD's libraries say in a RuntimeError.
_WORDS = re.compile(
    r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc|Cannot allocate memory"
    r"|(CUDA|HIP)( error:| driver error:|\]:)? out of memory"
    r"|\b(CU|HIP|MIOPEN)[A-Z_]*_ALLOC(ATION)?_FAILED|rocblas_status_memory_error|miopenStatusAllocFailed"
)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Tell whether an error is that of a failed allocation, on this rank or on another."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or is_shared(error):
        return True
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, RuntimeError) and _WORDS.search(str(error)) is not None


def is_shared(error: BaseException | None) -> bool:
    """Tell whether a vote has found that some rank lacks memory, and that all ranks `would_retry`."""
    return getattr(error, "all_retry", False)


def free_frames(error: BaseException) -> None:
    """Free the activations and gradients that the frames of an error hold, and those of the errors behind it.

    A frame that has been cleared still holds its function's closure, so each traceback becomes a note.
    """
    waiting: list[BaseException | None] = [error]
    while waiting:
        each = waiting.pop()
        if each is None or each.__traceback__ is None:
            continue
        if not hasattr(each, "__notes__"):
            each.add_note("".join(["It was raised at:\n", *traceback.format_tb(each.__traceback__, -_FRAMES)]))
        traceback.clear_frames(each.__traceback__)
        each.__traceback__ = None
        waiting += [each.__cause__, each.__context__]
    gc.collect()
