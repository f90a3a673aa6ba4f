"""The trainer's own precision plugin on top of fmpt, which takes over its loss scale and its clipping by norm."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.amp import GradScaler

import fmpt
from fmpt.integrations.front_ends import changed
from fmpt.integrations.lightning.packages import package_of

_AMP = {"16-mixed": "fp16", "16-true": "fp16", "bf16-mixed": "bf16", "bf16-true": "bf16"}


def amp_of(plugin: Any) -> fmpt.Transform | None:
    """Give the transform that computes as `plugin` does."""
    _require_plain(plugin)
    scaler = _scaler_of(plugin)
    if scaler is not None:
        return fmpt.amp(
            "fp16",
            init_scale=scaler.get_scale(),
            growth_factor=scaler.get_growth_factor(),
            backoff_factor=scaler.get_backoff_factor(),
            growth_interval=scaler.get_growth_interval(),
        )
    if plugin.precision in _AMP:
        return fmpt.amp(_AMP[plugin.precision])
    return None


@contextlib.contextmanager
def served_by(attached: fmpt.Attached, plugin: Any) -> Iterator[None]:
    """Have fmpt scale the loss and clip by norm for `plugin`. What a subclass overrides stays its own."""
    plugins = _plugins_of(plugin)
    with contextlib.ExitStack() as stack:
        if _is_that_of(plugins.Precision, plugin, "clip_grad_by_norm"):
            clip = functools.partial(_clip_by_norm, attached, plugin)
            stack.enter_context(changed(plugin, "clip_grad_by_norm", clip))
        if _is_that_of(plugins.MixedPrecision, plugin, "clip_gradients"):
            # That refuses a fused optimizer, whose gradients would still be scaled. Ours never are.
            clip = functools.partial(plugins.Precision.clip_gradients, plugin)
            stack.enter_context(changed(plugin, "clip_gradients", clip))
        scaler = _scaler_of(plugin)
        if scaler is not None:
            ours = LossScale(attached, scaler)
            stack.enter_context(changed(plugin, "scaler", ours))
            stack.callback(ours.hand_back)
        yield


def in_backward(plugin: Any) -> contextlib.AbstractContextManager:
    """Give the scope of backward and its hooks, which divide by the scaler's scale to get true gradients."""
    scaler = getattr(plugin, "scaler", None)
    if isinstance(scaler, LossScale):
        return changed(scaler, "is_in_backward", True)
    return contextlib.nullcontext()


class LossScale(GradScaler):
    """Stands in for the plugin's `GradScaler`. It scales nothing, and shows, saves and loads the state's scale."""

    def __init__(self, attached: fmpt.Attached, own: GradScaler) -> None:
        super().__init__("cpu", enabled=False)
        self._attached = attached
        self._own = own
        self.is_in_backward = False

    def get_scale(self) -> float:
        """Give the loss scale. In backward's hooks give 1, since the loss and `.grad` that they see are not scaled."""
        if self.is_in_backward:
            return 1.0
        return float(self._attached.state.scaler.scale)

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        """Set the loss scale, if one is given. Otherwise fmpt's update has adjusted it already."""
        if new_scale is not None:
            self._set(scale=float(new_scale))

    def state_dict(self) -> dict[str, Any]:
        """Give what a `GradScaler` would save."""
        scaler = self._attached.state.scaler
        return self._own.state_dict() | {"scale": float(scaler.scale), "_growth_tracker": int(scaler.clean)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the scale and the count of clean steps that a `GradScaler` has saved."""
        self._own.load_state_dict(state_dict)
        self._set(scale=state_dict["scale"], clean=state_dict["_growth_tracker"])

    def hand_back(self) -> None:
        """Leave the scale in the plugin's own scaler, for a later checkpoint or run."""
        with contextlib.suppress(fmpt.StateError):  # an error has taken the state with it
            self._own.load_state_dict(self.state_dict())

    def _set(self, **values: float) -> None:
        state = self._attached.state
        fields = {name: torch.full_like(getattr(state.scaler, name), value) for name, value in values.items()}
        self._attached.state = state.replace(scaler=state.scaler._replace(**fields))


def _require_plain(plugin: Any) -> None:
    plugins = _plugins_of(plugin)
    package = plugins.__name__.removesuffix("plugins")
    lightnings = next(kind for kind in type(plugin).__mro__ if kind.__module__.startswith(package))
    if lightnings not in (plugins.Precision, plugins.MixedPrecision, plugins.HalfPrecision):
        raise fmpt.ConfigError(
            f'{type(plugin).__name__} cannot be honoured. Use precision="32", "16-mixed" or "bf16-mixed", and for 4 '
            'bits FmptStrategy(quantize="nf4").'
        )
    scaler = _scaler_of(plugin)
    if scaler is not None and not type(scaler).__module__.startswith("torch."):
        raise fmpt.ConfigError(
            f"The methods of {type(scaler).__name__} would not be called, since fmpt scales the loss itself. Give the "
            "plugin a torch.amp.GradScaler, or choose the scale with FmptStrategy(amp=fmpt.amp(...))."
        )


def _plugins_of(plugin: Any) -> Any:
    package = package_of(plugin)
    assert package is not None
    return package.plugins


def _scaler_of(plugin: Any) -> GradScaler | None:
    scaler = getattr(plugin, "scaler", None)
    if scaler is not None and scaler.is_enabled():
        return scaler
    return None


def _is_that_of(kind: type, plugin: Any, method: str) -> bool:
    return getattr(getattr(plugin, method), "__func__", None) is getattr(kind, method)


def _clip_by_norm(attached: fmpt.Attached, plugin: Any, optimizer: torch.optim.Optimizer, clip_val: float) -> None:
    attached.clip_grad_norm_(plugin.main_params(optimizer), clip_val)
