"""Gives a CPU-only build of torch "cuda" devices. The first import compiles simulated.cpp, in about 20 s.

Mixing devices raises, each thread has a current one, CUDA's autocast applies, and memory can run out. It cannot show
speed, races between streams, cuDNN, flash attention, or the code that torch.compile writes for a GPU.
"""

import contextlib
import ctypes
import functools
import hashlib
import importlib.metadata
import subprocess
import sys
import tempfile
import types
import warnings
from pathlib import Path

from tests.cuda import TORCH

assert "torch" not in sys.modules, "the device must be registered before torch starts"


def _compiled():
    source = Path(__file__).with_suffix(".cpp")
    key = hashlib.sha256(source.read_bytes() + f"{TORCH} {importlib.metadata.version('torch')}".encode()).hexdigest()
    target = Path(__file__).parents[2] / "build" / f"simulated-cuda-{key[:16]}.so"
    if not target.exists():
        target.parent.mkdir(exist_ok=True)
        headers = [f"-I{TORCH}/include", f"-I{TORCH}/include/torch/csrc/api/include"]
        libraries = [f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-ltorch_cpu", "-lc10"]
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            draft = Path(folder, target.name)
            subprocess.run(
                ["g++", "-std=c++20", "-shared", "-fPIC", source, *headers, *libraries, "-o", draft], check=True
            )
            draft.replace(target)
    return str(target)


class Counters(ctypes.Structure):
    """`operators` counts launches. `waits` counts the host's waits for them all, as in a copy of pageable memory."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("waits", "waiting_is_an_error", "unobserved", "operators"),
            *("bytes", "peak_bytes", "byte_limit", "pinned_bytes"),
        )
    )


runtime = ctypes.CDLL(_compiled())
runtime.device_at.argtypes = [ctypes.c_void_p]
counters = Counters.in_dll(runtime, "counters")
machine = types.SimpleNamespace(gpus=1)  # that `torch.cuda.device_count` gives. A test may raise it up to 16.

import torch  # noqa: E402


@contextlib.contextmanager
def unobserved():
    """For copies that are the simulation's own, and no work of the device."""
    counters.unobserved += 1
    try:
        yield
    finally:
        counters.unobserved -= 1


@contextlib.contextmanager
def free_memory(nbytes):
    """Within this, the device has room for only so many more bytes."""
    before, counters.byte_limit = counters.byte_limit, counters.bytes + nbytes
    try:
        yield
    finally:
        counters.byte_limit = before


TOTAL = 1 << 40  # bytes, of the device
_allowed = types.SimpleNamespace(fraction=1.0, limits=[])


def _set_fraction(fraction, device=None):
    """A lower fraction lowers the limit, until the one before is set again."""
    if fraction < _allowed.fraction:
        _allowed.limits.append(counters.byte_limit)
        counters.byte_limit = min(counters.byte_limit, int(fraction * TOTAL))
    elif fraction > _allowed.fraction:
        counters.byte_limit = _allowed.limits.pop()
    _allowed.fraction = fraction


def _wait(*args):
    counters.waits += 1
    if counters.waiting_is_an_error:
        raise RuntimeError("called a synchronizing CUDA operation")


class Event:
    def __init__(self, *args, **kwargs):
        self.record()

    def record(self, stream=None):
        self.operators = counters.operators

    def synchronize(self):
        """The device stays busy if it has been given work since the event. If not, the host has waited for it all."""
        counters.waits += counters.operators == self.operators

    def wait(self, stream=None):
        pass

    def query(self):
        return True


class Stream:
    synchronize = _wait

    def __init__(self, *args, **kwargs):
        pass

    def wait_stream(self, other):
        pass

    def wait_event(self, event):
        pass

    def record_event(self, event=None):
        return Event()


class _Scope(contextlib.nullcontext):
    def __init__(self, *args):
        super().__init__()


def _set_device(device):
    index = torch.cuda._get_device_index(device, optional=True)
    if index >= machine.gpus:
        raise RuntimeError("CUDA error: invalid device ordinal")
    if index >= 0:
        runtime.set_device(index)


class _OnDevice(contextlib.ContextDecorator):
    def __init__(self, device):
        self.idx = torch.cuda._get_device_index(device, optional=True)

    def __enter__(self):
        self.before = runtime.current_device()
        _set_device(self.idx)

    def __exit__(self, *error):
        runtime.set_device(self.before)


_generator = torch.Generator()  # kernels draw from the CPU's, so this one only has to exist
vars(torch.cuda).update(
    _lazy_init=lambda: None,
    init=lambda: None,
    _initialized=True,
    is_available=lambda: True,
    device_count=lambda: machine.gpus,
    current_device=lambda: runtime.current_device(),
    get_device_name=lambda device=None: "a simulated device",
    get_device_properties=lambda device=None: types.SimpleNamespace(major=9, minor=0, total_memory=TOTAL),
    set_device=_set_device,
    synchronize=_wait,
    is_bf16_supported=lambda *args, **kwargs: True,
    is_current_stream_capturing=lambda: False,
    Stream=Stream,
    Event=Event,
    current_stream=Stream,
    stream=_Scope,
    device=_OnDevice,
    default_generators=(_generator,) * 16,
    manual_seed_all=lambda seed: None,
    get_rng_state=lambda device=0: _generator.get_state(),
    set_rng_state=lambda state, device=0: _generator.set_state(state),
    set_sync_debug_mode=lambda mode: setattr(counters, "waiting_is_an_error", mode == "error"),
    memory_allocated=lambda device=None: counters.bytes,
    memory_stats=lambda device=None: {"num_alloc_retries": 0},  # it keeps no free memory
    memory_reserved=lambda device=None: counters.bytes,
    mem_get_info=lambda device=None: (min(counters.byte_limit, TOTAL) - counters.bytes, TOTAL),
    get_per_process_memory_fraction=lambda device=None: _allowed.fraction,
    set_per_process_memory_fraction=_set_fraction,
    max_memory_allocated=lambda device=None: counters.peak_bytes,
    reset_peak_memory_stats=lambda device=None: setattr(counters, "peak_bytes", counters.bytes),
    empty_cache=lambda: None,
)
warnings.filterwarnings("ignore", "An output with one or more elements was resized")  # by the fallback to the CPU
torch.compile = functools.partial(torch.compile, backend="aot_eager")
torch._inductor.compile = lambda graph, inputs, options: torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
torch.cuda.amp.common.amp_definitely_not_available = lambda: False
# Its CUDA kernels need a real GPU. Without them it runs those that are written in PyTorch.
sys.modules["bitsandbytes.backends.cuda.ops"] = types.ModuleType("ops")


def _clone_storage(storage):
    """The CPU build's own cannot allocate on a device."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()


torch.UntypedStorage.clone = _clone_storage


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = input_gates + hidden_gates
    if input_bias is not None:
        gates = gates + input_bias + hidden_bias
    write, keep, new, read = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + write.sigmoid() * new.tanh()
    return read.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        input_gates, hidden_gates = input_gates + input_bias, hidden_gates + hidden_bias
    (reset, keep, new), (hidden_reset, hidden_keep, hidden_new) = input_gates.chunk(3, 1), hidden_gates.chunk(3, 1)
    new = (new + (reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return new + (keep + hidden_keep).sigmoid() * (hidden - new), input_gates


def _widening_first(kernel):
    """CUDA's softmax can read fp16 and write fp32, and the CPU's cannot."""
    return lambda values, dim, dtype=None: kernel(values.to(dtype or values.dtype), dim, False)


_only_cuda_has = torch.library.Library("aten", "IMPL")
_only_cuda_has.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradCUDA")
_only_cuda_has.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradCUDA")
_only_cuda_has.impl("softmax.int", _widening_first(torch._softmax), "AutogradCUDA")
_only_cuda_has.impl("log_softmax.int", _widening_first(torch._log_softmax), "AutogradCUDA")
