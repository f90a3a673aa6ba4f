"""Replaces methods on one optimizer object, among the wrappers that schedulers and scripts put there."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import lr_scheduler


class Replaced:
    """Has calls of a method go to `function`, until `undo`. `inner` is the method as it was."""

    def __init__(self, optimizer: torch.optim.Optimizer, name: str, function: Callable[..., Any]) -> None:
        self.inner = getattr(optimizer, name)
        self._optimizer = optimizer
        self._name = name
        self._before = vars(optimizer).get(name)
        self._function: Callable[..., Any] | None = function

        @functools.wraps(getattr(self.inner, "__func__", self.inner))
        def method(owner: torch.optim.Optimizer, /, *args: Any, **kwargs: Any) -> Any:
            if owner is not optimizer:  # a deep copy that took the instance's attributes
                return getattr(type(owner), name)(owner, *args, **kwargs)
            return (self._function or self.inner)(*args, **kwargs)

        self._method = types.MethodType(method, optimizer)  # a scheduler that wraps it asks for `__func__`
        setattr(optimizer, name, self._method)

    @property
    def was_the_class_own(self) -> bool:
        """Whether `inner` is the class's method, apart from wrappers that do nothing but note the call."""
        function = self.inner
        while True:
            function = getattr(function, "__func__", function)
            code = getattr(function, "__code__", None)
            if code is None or code.co_filename not in (__file__, lr_scheduler.__file__):
                return function is getattr(type(self._optimizer), self._name)
            function = function.__wrapped__

    def undo(self) -> None:
        """Put the method back. If it has been wrapped since, calls pass through."""
        self._function = None
        if vars(self._optimizer).get(self._name) is not self._method:
            return
        if self._before is None:
            delattr(self._optimizer, self._name)
        else:
            setattr(self._optimizer, self._name, self._before)


def innermost(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """Give the optimizer inside wrappers that have no state of their own, such as those of the front ends."""
    inner = getattr(optimizer, "optimizer", None)
    if not isinstance(inner, torch.optim.Optimizer) or "state" in vars(optimizer):
        return optimizer
    if getattr(optimizer, "state", None) is not inner.state:
        return optimizer
    return innermost(inner)
