"""Triton's driver for the simulated device, which it takes for an H100.

A launch goes through Triton's own binder, cache and compiler. The long profile compiles it for the older architectures
as well. Only the last step differs: the interpreter runs in the place of the binary, with the types and the addresses
that the binary would have been given.
"""

import collections
import contextlib
import fcntl
import functools
import threading
import types
from pathlib import Path
from unittest import mock

from tests.cuda import simulated  # isort: skip

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter

from tests.programs import LONG

ARCHITECTURES = 70, 80, 90
_variants = {}  # by hash, the source and the options
launches = collections.deque(maxlen=10_000)  # of the latest, the kernel's name and the hash of its variant
_language = threading.RLock()  # the interpreter replaces the functions of the language, which the compiler reads


def compiled(variant, arch, real=triton.compiler.compile):
    """Give a variant's kernel. Processes take turns at it, so that all but the first find it in Triton's cache."""
    source, options = _variants[variant]
    locks = Path(__file__).parents[2] / "build/triton-locks"
    locks.mkdir(exist_ok=True)
    with _language, open(locks / variant, "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return real(source, GPUTarget("cuda", arch, 32), options)


def _compile(source, target, options):
    with _language:
        variant = source.hash()
    _variants[variant] = source, {name: options[name] for name in ("num_warps", "enable_fp_fusion")}
    kernels = {arch: compiled(variant, arch) for arch in (ARCHITECTURES if LONG else [target.arch])}
    return kernels[target.arch]


class _Launcher:
    def __init__(self, source, metadata):
        self.source, self.variant = source, (source.name, source.hash())

    def __call__(self, x, y, z, stream, function, metadata, launch, on_enter, on_exit, *values):
        assert x < 2**31 and max(y, z) < 2**16, "CUDA has no such grid"
        kinds = self.source.signature
        arguments = {name: _argument(kinds[name], value) for name, value in zip(kinds, values, strict=True)}
        launches.append(self.variant)
        simulated.counters.operators += 1
        with _language, _interpreting():
            interpreter.interpreter_builder.set_grid_dim(x, y, z)
            for program in np.ndindex(x, y, z):
                interpreter.interpreter_builder.set_grid_idx(*program)
                self.source.fn(**arguments)


def _argument(kind, value):
    if kind == "constexpr":
        return value
    dtype = tl.str_to_ty(kind, None)
    if dtype.is_ptr():
        value = value.data_ptr()
        device, current = simulated.runtime.device_at(value), simulated.runtime.current_device()
        if value and device != current:
            raise ValueError(
                f"A kernel on cuda:{current} was given memory of {f'cuda:{device}' if ~device else 'the host'}"
            )
    return tl.tensor(interpreter.TensorHandle(np.array([value], interpreter._get_np_dtype(dtype)), dtype), dtype)


@functools.cache
def _interpreted(function):
    return interpreter.InterpretedFunction(function).rewrite()


@functools.cache
def _interpreters_language():
    """What the interpreter sets at every call of every function, which would be most of a test's time."""
    changes = {}

    def note(scope, owner, name, value):
        changes[owner, name] = value

    with mock.patch.object(interpreter._LangPatchScope, "set_attr", note):
        interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    changes[triton.JITFunction, "__call__"] = lambda jit, *args, **kwargs: _interpreted(jit.fn)(*args, **kwargs)
    return changes


@contextlib.contextmanager
def _interpreting():
    scope = interpreter._LangPatchScope()
    for (owner, name), value in _interpreters_language().items():
        scope.set_attr(owner, name, value)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        scope.restore()


triton.compiler.compile = _compile
triton.runtime.driver.set_active(
    types.SimpleNamespace(
        get_current_device=simulated.runtime.current_device,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        launcher_cls=_Launcher,
        utils=types.SimpleNamespace(
            load_binary=lambda name, binary, shared, device: (binary, name, 0, 0, 1024),
            unload_module=lambda module: None,
            get_device_properties=lambda device: {"max_shared_mem": 48 * 1024},  # which every GPU has
        ),
    )
)
