"""The trainer's `Accelerator`, whose public methods are served by fmpt."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import AutocastKwargs
from torch import Tensor, nn

import fmpt
from fmpt.integrations.front_ends import plain_value
from fmpt.integrations.models import Models
from fmpt.integrations.transformers.data_ranks import DataRanks


def put_on_fmpt(trainer: Any, models: Models, ranks: DataRanks) -> None:
    """Change the accelerator that `trainer` has made, which keeps its class's own methods."""
    accelerator = trainer.accelerator
    kind = type(accelerator)
    if not issubclass(kind, _Accelerator):
        accelerator.__class__ = type(kind.__name__, (_Accelerator, kind), {})
    accelerator._trainer = trainer
    accelerator._on_fmpt = models
    accelerator._ranks = ranks
    # A cast that is cached during a forward without gradients would carry none in the next.
    accelerator.autocast_handler = AutocastKwargs(cache_enabled=False)
    if accelerator.scaler is not None:
        accelerator.scaler = _LossScale(models)
    if ranks.size > 1:
        if accelerator.dispatch_batches:
            raise fmpt.ConfigError(f"{ranks.cause} cannot be honoured with dispatch_batches. Leave that out.")
        accelerator.dataloader_config.dispatch_batches = False


def unwrapped(optimizer: Any) -> Any:
    """Give the torch optimizer inside accelerate's."""
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


class _Accelerator(Accelerator):
    """Attaches models in the place of wrapping them. Its processes are the data ranks."""

    _trainer: Any
    _on_fmpt: Models
    _ranks: DataRanks

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> nn.Module:
        """Leave the trainer's model as it is, and take one that is only evaluated for a frozen state."""
        if model is self._trainer.model and self._on_fmpt.is_in_a_session:
            self._on_fmpt.needs_reduction |= not evaluation_mode
            self._on_fmpt.watch(model)
        elif not _is_only_run(model, evaluation_mode) or not self._on_fmpt.add_frozen(model):
            return super().prepare_model(model, device_placement, evaluation_mode)
        if model not in self._models:
            self._models.append(model)
        return model

    def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> AcceleratedOptimizer:
        """Wrap an optimizer as accelerate does. The trainer's own is attached along with its model."""
        prepared = super().prepare_optimizer(optimizer, device_placement=False)
        prepared.scaler = None
        self._on_fmpt.leave_to(prepared)
        is_training = self._on_fmpt.is_in_a_session and self._trainer.is_in_train
        if is_training and optimizer is self._trainer.optimizer:
            prepared.__class__ = _Optimizer
            prepared.on_fmpt = self._on_fmpt
            self._on_fmpt.attach(unwrapped(prepared))
        return prepared

    def clip_grad_norm_(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
        """Clip as torch does. For all gradients together this only changes a factor of the update."""
        attached = self._on_fmpt.attached
        if attached is None:
            return super().clip_grad_norm_(parameters, max_norm, norm_type)
        return attached.clip_grad_norm_(parameters, max_norm, norm_type)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Tensor]:
        """Give a model's whole weights. Collective where they are sharded, as it is under FSDP."""
        with self._on_fmpt.whole_weights(model):
            return super().get_state_dict(model, unwrap)

    @property
    def num_processes(self) -> int:
        """The number of data ranks."""
        return self._ranks.count

    @property
    def process_index(self) -> int:
        """This rank's place among the data ranks."""
        return self._ranks.index

    def gather(self, *args: Any, **kwargs: Any) -> Any:
        """Gather from each data rank once."""
        with self._ranks.counted():
            return super().gather(*args, **kwargs)

    def gather_for_metrics(self, *args: Any, **kwargs: Any) -> Any:
        """Gather from each data rank once, without the rows that fill the last batch."""
        with self._ranks.counted():
            return super().gather_for_metrics(*args, **kwargs)

    def reduce(self, *args: Any, **kwargs: Any) -> Any:
        """Reduce over the data ranks."""
        with self._ranks.counted():
            return super().reduce(*args, **kwargs)

    @contextlib.contextmanager
    def split_between_processes(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        """Give this data rank's share of the inputs."""
        with contextlib.ExitStack() as stack:
            with self._ranks.as_processes():
                share = stack.enter_context(super().split_between_processes(*args, **kwargs))
            yield share


def _is_only_run(model: nn.Module, evaluation_mode: bool) -> bool:
    if getattr(model, "hf_device_map", None):  # the script has placed it
        return False
    return evaluation_mode  # any other may be thawed later, as a discriminator is


class _Optimizer(AcceleratedOptimizer):
    """The trainer's optimizer, whose steps fmpt skips after an overflow."""

    on_fmpt: Models

    @property
    def step_was_skipped(self) -> bool:
        """Whether the last update overflowed. As without fmpt, a GPU is waited for only under fp16."""
        attached = self.on_fmpt.attached
        if attached is None or attached.metrics is None or plain_value(self.on_fmpt.keywords.get("amp")) != "fp16":
            return False
        return bool(attached.metrics.skipped)


class _LossScale(torch.amp.GradScaler):
    """A scaler that does nothing, since fmpt scales the loss. It shows, saves and loads the state's scale."""

    def __init__(self, models: Models) -> None:
        super().__init__(enabled=False)
        self._on_fmpt = models

    def get_scale(self) -> float:
        """Give the loss scale."""
        return float(self._attached().state.scaler.scale)

    def state_dict(self) -> dict[str, Any]:
        """Give what an enabled scaler would."""
        return {
            "scale": self.get_scale(),
            "growth_factor": 2.0,
            "backoff_factor": 0.5,
            "growth_interval": 2000,
            "_growth_tracker": int(self._attached().state.scaler.clean),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the scale, and the count of updates since it changed."""
        attached = self._attached()
        old = attached.state.scaler
        scale = torch.full_like(old.scale, state_dict["scale"])
        clean = torch.full_like(old.clean, state_dict["_growth_tracker"])
        attached.state = attached.state.replace(scaler=old._replace(scale=scale, clean=clean))

    def _attached(self) -> "fmpt.Attached":
        if self._on_fmpt.attached is None:
            raise fmpt.StateError("fmpt has a loss scale only during a run. Use the scaler from a callback.")
        return self._on_fmpt.attached
