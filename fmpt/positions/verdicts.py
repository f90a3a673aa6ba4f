"""Keeps the verdicts on a model's modules, and calls for a trial where none fits the call."""

import itertools
from collections.abc import Callable, Hashable
from typing import Any

from torch import nn

from fmpt._compat import (
    any_transform_is_on,
    forward_hooks,
    forward_mode_is_on,
    forward_pre_hooks,
    has_backward_hooks,
    has_hooks,
)
from fmpt.model.huggingface import caches
from fmpt.positions.arguments import Arguments, settings_of
from fmpt.positions.sandbox import is_open
from fmpt.positions.trial import Trial, needed_crowd
from fmpt.positions.verdict import Verdict


class Verdicts:
    """What is known of the modules of one model."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Verdict] = {}
        self.trials = 0

    def copy(self) -> "Verdicts":
        """Give the same verdicts, with no trials counted."""
        other = Verdicts()
        other._known = dict(self._known)
        return other

    def of(
        self,
        name: Hashable,
        module: nn.Module,
        forward: Callable[..., Any],
        arguments: Arguments,
        agreed: Callable[[bool], bool] = bool,
        may_attend: bool = True,
    ) -> Verdict:
        """Give the verdict on one call of a module, after a trial of its bare `forward` if this kind of call is new.

        Ranks that run the module together must decide alike: `agreed(flag)` tells whether all of them have the flag.
        Without `may_attend`, a module that calls attention is not position-wise, which takes less to find out.
        """
        if not arguments.length or any(map(_is_another_cache, arguments.leaves)) or not may_try():
            return Verdict()
        if has_inner_hooks(module):
            return Verdict()
        key = name, arguments.form, settings_of(module), may_attend
        known = self._known.get(key)
        if known is None or (known.is_position_wise and known.length < needed_crowd(arguments)):
            self.trials += 1
            known = Trial(module, forward, arguments, may_attend).verdict()
            if not agreed(known.is_position_wise):
                known = Verdict()
            self._known[key] = known
        if arguments.length >= known.threshold - 1:
            return Verdict()
        for at, layer in itertools.product(arguments.caches, known.cache_layers):
            if caches.has_states(arguments.leaves[at], layer):
                return Verdict()
        return known


def has_inner_hooks(module: nn.Module) -> bool:
    """Tell whether a hook below a module would see its positions. It must see whole rows, and no trial."""
    for inner in itertools.islice(module.modules(), 1, None):
        if not has_hooks(inner):
            continue
        if forward_pre_hooks(inner) or has_backward_hooks(inner):
            return True
        if not all(caches.is_an_idle_hook(hook) for hook, _ in forward_hooks(inner)):
            return True
    return False


def may_try() -> bool:
    """Tell whether a trial can run here: not in another, nor under torch.func or forward-mode differentiation."""
    return not (is_open.get() or any_transform_is_on() or forward_mode_is_on())


def _is_another_cache(leaf: Any) -> bool:
    return caches.is_a_cache(leaf) and not caches.only_appends(leaf)
