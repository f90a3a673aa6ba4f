"""`with_fmpt`: a trainer that runs its own code, on models whose weights fmpt holds.

fmpt stands on both sides of the script's class. `_Above` opens scopes around whatever methods the trainer ends up with.
`_Below` comes between the script's class and `Trainer`, where `super()` leads. So no method of a subclass is hidden.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from accelerate.utils import convert_to_fp32, recursively_apply
from torch import Tensor
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

import fmpt
from fmpt.integrations import adapters
from fmpt.integrations.front_ends import changed, check_keywords, needs_other_ranks, splits_the_model
from fmpt.integrations.models import Models
from fmpt.integrations.transformers import deepspeed, settings, trl
from fmpt.integrations.transformers.accelerator import put_on_fmpt, unwrapped
from fmpt.integrations.transformers.data_ranks import DataRanks

Method = Callable[..., Any]


def with_fmpt(trainer: type, /, *, deepspeed: Any = None, **keywords: Any) -> type:
    """Make a subclass of `trainer` that runs on fmpt. The keywords are those of `fmpt.build_step`.

    `deepspeed` is a config, for scripts that do not name one in their `TrainingArguments`.
    """
    if not isinstance(trainer, type) or not issubclass(trainer, transformers.Trainer) or issubclass(trainer, _Above):
        raise fmpt.ConfigError("with_fmpt takes transformers.Trainer or a subclass of it, once, as its trainer.")
    if not isinstance(deepspeed, str | os.PathLike | dict | None):
        raise fmpt.ConfigError("deepspeed takes the path of a config, or a dict.")
    if "weight" in keywords:
        raise fmpt.ConfigError("weight= cannot be honoured: the Trainer weighs batches by num_items_in_batch.")
    check_keywords(keywords)
    bases: tuple[type, ...] = (_Above, trainer, _Below)
    if trainer is transformers.Trainer:
        bases = (_Above, _Below)
    members = {"_given": keywords, "_given_config": deepspeed, "__module__": trainer.__module__}
    return type(trainer.__name__, bases, members)


class _Above:
    """Sends the methods in `_AROUND` through their functions there, also those of a later subclass or an instance."""

    _models: Models | None = None
    _building: contextlib.ExitStack | None = None  # has what ends with the outermost `__init__`

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        own = cls.__init__

        @functools.wraps(own)
        def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
            if self._building is not None:
                own(self, *args, **kwargs)
                return
            with contextlib.ExitStack() as stack, changed(self, "_building", stack):
                own(self, *args, **kwargs)

        cls.__init__ = __init__  # type: ignore[assignment, method-assign]

    def __getattribute__(self, name: str) -> Any:
        found = super().__getattribute__(name)
        if name in _AROUND:  # `super()` does not come through here
            return functools.update_wrapper(functools.partial(_AROUND[name], self, found), found)
        return found

    @property
    def attached(self) -> "fmpt.Attached | None":
        """What holds the model's weights while the trainer trains or evaluates."""
        return self._models.attached if self._models else None


class _Below(transformers.Trainer):
    """What fmpt does in the place of `Trainer`, or right beside it."""

    _models: Models
    _ranks: DataRanks
    _config: Any  # DeepSpeed's
    lr_scheduler: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._models.watch(self.model)

    def _move_model_to_device(self, model: Any, device: torch.device) -> None:
        """A model that is to be split may not fit one GPU."""
        is_another = self.model is not None and model is not self.model
        if is_another or not splits_the_model(self._models.keywords):
            super()._move_model_to_device(model, device)

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any) -> tuple:
        settings.require_runnable(self)
        with deepspeed.optimizers_of(self, self._config, max_steps):
            prepared = super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        self._models.note_changes(resume_from_checkpoint)
        return prepared

    def _has_mixed_mesh_grads(self, model: Any) -> bool:
        """No gradient is a `DTensor`, and to look at them all would cost a pass."""
        return False

    def get_total_train_batch_size(self, args: Any) -> int:
        """Count the rows of one update."""
        return super().get_total_train_batch_size(args) // self._ranks.size

    def floating_point_ops(self, inputs: Any) -> int:
        """Count this rank's share of the operations on `inputs`."""
        return super().floating_point_ops(inputs) // self._ranks.size

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        with self._ranks.as_processes():
            return super()._get_train_sampler(*args, **kwargs)

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with self._ranks.as_processes():  # which gives the workers of a group one seed
            return super()._get_dataloader(*args, **kwargs)

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        super()._save(output_dir, state_dict)
        if self.args.should_save:
            adapters.add_changes(self.model, output_dir or self.args.output_dir, state_dict)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """The Trainer would load all of the optimizer's state onto each GPU."""
        files = [os.path.join(checkpoint or "", name) for name in (OPTIMIZER_NAME, SCHEDULER_NAME)]
        if checkpoint is None or not all(map(os.path.isfile, files)):
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        of_optimizer, of_scheduler = (torch.load(file, "cpu", weights_only=True, mmap=True) for file in files)
        self.optimizer.load_state_dict(of_optimizer)
        self.lr_scheduler.load_state_dict(of_scheduler)


def _create_accelerator(trainer: Any, own: Method) -> None:
    """Settle the keywords, which the first thing that `Trainer.__init__` makes depends on."""
    is_first = trainer._models is None
    if is_first:
        _settle_keywords(trainer)
    with changed(trainer.args, "parallelism_config", None):  # its sizes are among the keywords now
        own()
    put_on_fmpt(trainer, trainer._models, trainer._ranks)
    if is_first:
        trainer._building.enter_context(_session(trainer, None))


def _settle_keywords(trainer: Any) -> None:
    args = trainer.args
    trainer._config = deepspeed.take_config(args) or trainer._given_config
    config = None
    if trainer._config is not None:
        config = deepspeed.read(trainer._config, args, steps=1)
        deepspeed.require_agreement(config, args)
    keywords = settings.keywords_of(args, trainer._given, config)
    policy = functools.partial(_policy, trainer)  # a closure would tie a copy of the trainer to this one
    trainer._models = Models(policy, keywords, args.device, functools.partial(_finish, args))
    trainer._ranks = DataRanks(keywords, args.world_size, args.process_index)
    trl.count_data_ranks(args, trainer._ranks)


def _policy(trainer: Any) -> torch.nn.Module:
    settings.require_runnable(trainer)
    return trainer.model


def _finish(args: Any, outputs: Any) -> Any:
    if args.mixed_precision == "no":
        return outputs
    return recursively_apply(Tensor.float, outputs, test_type=_has_16_bits)  # as accelerate does


def _has_16_bits(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)


@contextlib.contextmanager
def _session(trainer: Any, policy: Any) -> Iterator[None]:
    with trainer._ranks.counted(), trainer._models.session(policy):
        yield


def _in_a_session(trainer: Any, own: Method, /, *args: Any, **kwargs: Any) -> Any:
    with _session(trainer, trainer.model):
        return own(*args, **kwargs)


def _evaluation_loop(trainer: Any, own: Method, /, *args: Any, **kwargs: Any) -> Any:
    with _session(trainer, trainer.model):
        trainer._models.attach()
        return own(*args, **kwargs)


def _get_batch_samples(trainer: Any, own: Method, epoch_iterator: Any, *args: Any, **kwargs: Any) -> tuple:
    """Fetch one update's batches."""
    if trainer.attached is None:
        return own(epoch_iterator, *args, **kwargs)
    keywords = trainer._models.keywords
    may_generate = type(trainer).get_batch_samples is not transformers.Trainer.get_batch_samples
    if may_generate and needs_other_ranks(keywords):  # and each rank as often as it likes
        fetched = _without_autocast(epoch_iterator, trainer.args.device)
        return trainer._models.apply(lambda: own(fetched, *args, **kwargs))
    return own(epoch_iterator, *args, **kwargs)


def _without_autocast(batches: Iterator[Any], device: torch.device) -> Iterator[Any]:
    """A collator computes in the precision that it asks for."""
    while True:
        with torch.autocast(device.type, enabled=False):
            try:
                batch = next(batches)
            except StopIteration:
                return
        yield batch


def _training_step(trainer: Any, own: Method, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
    if not trainer._models.is_in_a_session:
        if trainer._models.needs_reduction and trainer.args.world_size > 1:
            raise fmpt.StateError(
                "training_step was called after train() has ended, where fmpt does not sum the ranks' gradients. Put "
                "your loop in a subclass's train(), or call train() again."
            )
        return own(model, inputs, *args, **kwargs)
    attached = trainer._models.attach(unwrapped(trainer.optimizer))  # which a callback may have replaced
    is_last = trainer.accelerator.sync_gradients
    with attached.holder.retries.knowing([trainer, trainer.state]):  # which may keep metrics and counts
        return attached.run(lambda batch: own(model, batch, *args, **kwargs), inputs, last=is_last)


def _prediction_step(trainer: Any, own: Method, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    if trainer.attached is None:
        return own(model, inputs, *args, **kwargs)
    with trainer.attached.holder.retries.knowing([trainer, trainer.state]):
        return convert_to_fp32(trainer._models.apply(lambda batch: own(model, batch, *args, **kwargs), inputs))


def _save_model(trainer: Any, own: Method, /, *args: Any, **kwargs: Any) -> Any:
    trainer._models.note_changes()
    with trainer._models.whole_weights(trainer.model, to_save=True):
        return own(*args, **kwargs)


def _save_optimizer(trainer: Any, own: Method, /, *args: Any, **kwargs: Any) -> Any:
    """One rank asks for the optimizer's state, and all hold parts of it."""
    if trainer.attached is None:
        return own(*args, **kwargs)
    attached = trainer._models.attach(unwrapped(trainer.optimizer))
    saved = attached.optimizer_state_dict(keep=trainer.args.should_save)
    if not trainer.args.should_save:
        return own(*args, **kwargs)
    with changed(trainer.optimizer, "state_dict", lambda: saved):
        return own(*args, **kwargs)


def _load_best_model(trainer: Any, own: Method, /, *args: Any, **kwargs: Any) -> Any:
    trainer.accelerator.wait_for_everyone()  # one rank may still be writing it
    return own(*args, **kwargs)


_AROUND: dict[str, Method] = {
    "create_accelerator_and_postprocess": _create_accelerator,
    "train": _in_a_session,
    "_inner_training_loop": _in_a_session,  # after which a subclass's `train` finds ordinary models
    "evaluate": _in_a_session,
    "predict": _in_a_session,
    "evaluation_loop": _evaluation_loop,
    "get_batch_samples": _get_batch_samples,
    "training_step": _training_step,
    "prediction_step": _prediction_step,
    "save_model": _save_model,
    "_save_optimizer_and_scheduler": _save_optimizer,
    "_load_best_model": _load_best_model,
    "_precompute_ref_logps": trl.precompute,
}
