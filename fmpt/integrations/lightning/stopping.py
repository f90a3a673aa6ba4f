"""Has Lightning's handlers of errors and of SIGTERM keep the ranks in step."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fmpt.integrations.front_ends import changed
from fmpt.integrations.lightning import packages


@contextlib.contextmanager
def together(strategy: Any, trainer: Any) -> Iterator[None]:
    """Open the scope of a run on several ranks, in which one rank's error brings all to `on_exception`."""
    package = packages.package_of(strategy)
    assert package is not None
    signals = trainer._signal_connector
    with contextlib.ExitStack() as stack:
        first = package.Callback()  # the strategy's own hook runs after the callbacks', which may save
        first.on_exception = functools.partial(_share, strategy, stack)
        trainer.callbacks.insert(0, first)
        stack.callback(_remove, trainer, first)
        quiet = functools.partial(_without_broadcast, signals._sigterm_notifier_fn)
        stack.enter_context(changed(signals, "_sigterm_notifier_fn", quiet))
        yield


def _remove(trainer: Any, callback: Any) -> None:
    trainer.callbacks = [other for other in trainer.callbacks if other is not callback]


def _share(strategy: Any, stack: contextlib.ExitStack, trainer: Any, module: Any, error: BaseException) -> None:
    strategy.attached.share_error()
    for owner in (*trainer.callbacks, trainer.datamodule):
        if owner is not None:
            guarded = functools.partial(_tearing_down, strategy, owner.on_exception)
            stack.enter_context(changed(owner, "on_exception", guarded))


def _tearing_down(strategy: Any, on_exception: Callable[..., None], *args: Any) -> None:
    """Lightning tears nothing down after an `on_exception` that raises, as one that saves to a full disk does."""
    try:
        on_exception(*args)
    except BaseException as error:
        strategy.on_exception(error)
        strategy.teardown()
        raise


def _without_broadcast(handler: Callable[..., None], *args: Any) -> None:
    """No other rank would join the handler's broadcast. They hear of the signal when this rank's loop ends for it."""
    with changed(torch.distributed, "broadcast", lambda *args, **kwargs: None):
        handler(*args)
