"""Keeps the results of a block's fused attention kernels from its first run, and gives them to its recomputation.

Only the kernel is skipped. This acts below autograd, autocast and every mode, so all that leads to the kernel runs as
it did, and autograd saves what it would have saved. No other operator comes through Python.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmpt._compat import (
    BEFORE_THE_DEVICE,
    FUSED_ATTENTION,
    QuietDispatchMode,
    TemporaryKernels,
    argument_of,
    aten_operator,
    copy_on_write,
    is_for_shapes_alone,
    is_inside_an_autograd_function,
    outside_function_modes,
    pass_through,
    saved_tensors_hooks_in_force,
)
from fmpt.model.recompute import Fetch
from fmpt.runtime import rng
from fmpt.runtime.scopes import Scope

Wanted = Callable[[Tensor, Tensor], bool]  # tells from the query and the key whether to keep the results
_running: "contextvars.ContextVar[KeptAttention | None]" = contextvars.ContextVar("fmpt_attention", default=None)


class _Results(NamedTuple):
    form: tuple  # of the call
    values: list[Callable[[], Any]]
    generators: list[Tensor] | None  # their states after a kernel with dropout


class KeptAttention:
    """The attention of one call of a block. `save` may put a result elsewhere, as it does the block's inputs."""

    def __init__(self, is_wanted: Wanted, save: Callable[[Tensor], Fetch | None], is_fake: bool) -> None:
        self._is_wanted = is_wanted
        self._save = save
        self._is_fake = is_fake
        self._kept: dict[int, _Results] = {}  # by the number of the call
        self._runs = 0
        self._calls = 0  # of kernels, in this run
        self._hooks: Any = None  # of this run's checkpoint

    def around(self, inner: Callable[..., Any], *args: Any) -> Any:
        """Make the block's first run, or a recomputation. Results serve once, so a second recomputation has none."""
        self._runs += 1
        if self._runs > 1 and not self._kept:
            return inner(*args)
        with self._listening():
            return inner(*args)

    def attend(self, kernel: Callable[[], tuple], op: Any, args: tuple) -> tuple:
        """Give what `kernel()` gives, which is `op` on `args`."""
        query, key, value, *_ = args
        if not self._is_in_both_runs():
            return kernel()
        self._calls += 1
        number = self._calls
        form = op, query.shape, key.shape, value.shape, query.dtype
        if self._runs > 1:
            kept = self._kept.pop(number, None)
            if kept is None or kept.form != form:
                return kernel()
            if kept.generators is not None:
                rng.set_torch_states(query.device, kept.generators)
            return tuple(fetch() for fetch in kept.values)
        results = kernel()
        if self._is_wanted(query, key):
            generators = rng.torch_states(query.device) if argument_of(op, args, "dropout_p") else None
            self._kept[number] = _Results(form, list(map(self._keep, results)), generators)
        return results

    @contextlib.contextmanager
    def _listening(self) -> Iterator[None]:
        self._calls = 0
        self._hooks = saved_tensors_hooks_in_force()
        token = _running.set(self)
        listener: Scope = _OnFakeTensors(self) if self._is_fake else _kernels
        try:
            with listener:
                yield
        finally:
            _running.reset(token)
            self._hooks = None

    def _is_in_both_runs(self) -> bool:
        """A checkpoint needs both runs to save the same. Other calls, such as a trial's, may come in only one.

        Compiled code runs inside a Function, which saves for it.
        """
        if saved_tensors_hooks_in_force() != self._hooks:
            return False
        return torch.is_grad_enabled() or is_inside_an_autograd_function()

    def _keep(self, result: Any) -> Callable[[], Any]:
        """The model, or compiled code, may write to a result that backward does not need."""
        if not isinstance(result, Tensor):
            return lambda: result
        copy = result.detach() if self._is_fake else copy_on_write(result)
        return self._save(copy) or (lambda: copy)


def _kernel(op: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    kernel = functools.partial(pass_through, op, BEFORE_THE_DEVICE, keys, args, kwargs)
    attention = _running.get()
    if attention is None:
        _kernels.note_outsider()
    if attention is None or is_for_shapes_alone(keys):  # as while the compiler traces
        return kernel()
    with outside_function_modes():
        return attention.attend(kernel, op, args)


_OPERATORS = {name: aten_operator(name) for name in FUSED_ATTENTION}
_kernels = TemporaryKernels(
    BEFORE_THE_DEVICE, {name: functools.partial(_kernel, op) for name, op in _OPERATORS.items()}
)


class _OnFakeTensors(QuietDispatchMode):
    """Fake tensors reach no kernel. With this, `plan` counts the memory that is kept and the work that is saved."""

    def __init__(self, attention: KeptAttention) -> None:
        super().__init__()
        self._attention = attention

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kernel = functools.partial(op, *args, **(kwargs or {}))
        if op not in _OPERATORS.values():
            return kernel()
        return self._attention.attend(kernel, op, args)
