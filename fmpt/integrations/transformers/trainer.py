"""The trainer. It keeps its loop, data, callbacks and checkpoints; fmpt runs the passes and the update."""

import contextlib
import functools
import os
import types
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch
import transformers
from accelerate.utils import convert_to_fp32, recursively_apply
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

import fmpt
from fmpt.integrations import adapters
from fmpt.integrations.front_ends import check_keywords, plain_value, splits_the_model
from fmpt.integrations.transformers import deepspeed, settings


def with_fmpt(trainer: type, /, *, deepspeed: Any = None, **keywords: Any) -> type:
    """Make a subclass of `trainer` that runs on fmpt. The keywords are those of `fmpt.build_step`.

    `deepspeed` is a config, for scripts that do not name one in their `TrainingArguments`.
    """
    if not isinstance(trainer, type) or not issubclass(trainer, transformers.Trainer) or issubclass(trainer, _OnFmpt):
        raise fmpt.ConfigError("with_fmpt takes transformers.Trainer or a subclass of it, once, as its trainer.")
    if not isinstance(deepspeed, str | os.PathLike | dict | None):
        raise fmpt.ConfigError("deepspeed takes the path of a config, or a dict.")
    if "weight" in keywords:
        raise fmpt.ConfigError("weight= cannot be honoured: the Trainer weighs batches by num_items_in_batch.")
    check_keywords(keywords)
    members = {"_given": keywords, "_given_config": deepspeed, "__module__": trainer.__module__}
    return type(trainer.__name__, (_OnFmpt, trainer), members)


class _OnFmpt(transformers.Trainer):
    """What `with_fmpt` puts in front of a trainer. While it trains or evaluates, `attached` has the model's state."""

    _given: dict[str, Any]
    _given_config: Any
    _created_lr_scheduler: bool
    lr_scheduler: Any
    attached: "fmpt.Attached | None" = None
    _of_training: "fmpt.Attached | None" = None  # which keeps the optimizer's state from one `train` to the next

    def create_accelerator_and_postprocess(self) -> None:
        """Settle the keywords, make the accelerator, and tell it which ranks split one model."""
        args = self.args
        self._config = deepspeed.take_config(args) or self._given_config
        self._keywords = settings.keywords_of(args, self._given, self._read_config(steps=1))
        super().create_accelerator_and_postprocess()
        if (tp := self.get_tp_size()) > 1:
            ranks = fmpt.mesh(tp=tp)
            mesh = DeviceMesh(ranks.device_type, ranks.mesh, mesh_dim_names=("dp_shard", "tp"))
            self.accelerator._prepare_device_mesh = lambda: mesh

    def _read_config(self, steps: int) -> Any:
        if self._config is None:
            return None
        config = deepspeed.read(self._config, self.args, steps)
        deepspeed.require_agreement(config, self.args)
        return config

    def get_tp_size(self) -> int:
        """Give the number of ranks that split one model."""
        return plain_value(self._keywords.get("tp", 1))

    def _move_model_to_device(self, model: Any, device: torch.device) -> None:
        """A model that is to be split may not fit one GPU."""
        if not splits_the_model(self._keywords):
            super()._move_model_to_device(model, device)

    @contextlib.contextmanager
    def _detaching(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if self.attached is not None:
                self.attached.detach_after_an_error()
            raise
        else:
            self._detach()
        finally:
            if self.attached is not None and not self.attached.is_attached:
                self.attached = None

    def _detach(self) -> None:
        if self.attached is not None:
            self.attached.detach()
            self.attached = None
            if not splits_the_model(self._keywords):
                self.model.to(self.args.device)

    # Training

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        with self._detaching():
            return super()._inner_training_loop(*args, **kwargs)

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any) -> tuple:
        settings.require_runnable(self, self._keywords)
        settings.require_trainable(self, super().training_step)
        if self._created_lr_scheduler:
            self.lr_scheduler = None
            self._created_lr_scheduler = False
        keywords = self._keywords | self._make_optimizer(max_steps)
        if self._of_training is None or self._of_training.optimizer is not self.optimizer:
            self._of_training = fmpt.attach(self.model, self.optimizer, **keywords)
        self._of_training.reattach()
        self.attached = self._of_training
        self._trained = list(self.attached.state.master)
        adapters.note_changes(self.model, self.attached.state, resume_from_checkpoint)
        self.model_wrapped = self.model
        self._tp_size = self.get_tp_size()
        self._outcome = types.SimpleNamespace(step_was_skipped=False)
        self.accelerator._optimizers.append(self._outcome)
        if resume_from_checkpoint is not None:
            self._load_optimizer_and_scheduler(resume_from_checkpoint)
        for name in ("model", "optimizer", "lr_scheduler"):
            setattr(self.callback_handler, name, getattr(self, name))
        self.callback_handler.train_dataloader = train_dataloader
        return self.model, train_dataloader

    def _make_optimizer(self, steps: int) -> dict[str, Any]:
        """Gives the optimizer of a DeepSpeed config, if there is one. The Trainer's then only shows the rate."""
        config = self._read_config(steps)
        base = self.args.learning_rate
        self.create_optimizer()
        self._scales_the_rate = config is not None and "optimizer" in config and config.schedule is None
        if config is not None and config.schedule is not None and self.lr_scheduler is None:
            self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda at: config.schedule(at) / base)
            self._created_lr_scheduler = True
        self.create_scheduler(num_training_steps=steps)
        if config is not None and "optimizer" in config:
            return {"optimizer": config["optimizer"]}
        return {}

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: torch.device) -> tuple:
        """Fetch one update's batches, and regroup them for `unpad` where that is safe or was asked for."""
        batches, items = super().get_batch_samples(epoch_iterator, num_batches, device)
        unpad = self._keywords.get("unpad")
        is_vouched_for = isinstance(unpad, fmpt.Transform)
        is_safe = items is not None and settings.counts_each_token_alike(self, super().compute_loss.__func__)
        if unpad and self.attached is not None and (is_vouched_for or is_safe):
            batches = self.attached.regrouped(batches)
        return batches, items

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Run the trainer's own as it is, but for its backward, which fmpt takes from the loss that it was given."""
        assert self.attached is not None
        own = super().training_step
        results = []

        def loss_of(inputs: Any) -> Any:
            losses: list[Tensor] = []
            with patch.object(self.accelerator, "backward", lambda loss, **options: losses.append(loss)):
                results.append(own(model, inputs, *args, **kwargs))
            if not losses:
                return results[0]
            return functools.reduce(torch.add, losses)

        self.attached.backward(loss_of, inputs, last=self.accelerator.sync_gradients)
        return results[0]

    def _clip_grad_norm(self, model: Any) -> None:
        """It is part of the update."""

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        """Makes the update. The optimizer's own step, which follows, finds no gradients."""
        attached = self.attached
        assert attached is not None
        if self._scales_the_rate:
            attached.state = attached.state.replace(lr_factor=self._get_learning_rate() / self.args.learning_rate)
        metrics = attached.step()
        if metrics is None:
            return None
        if self._trained != (trained := list(attached.state.master)):  # a callback has frozen or thawed some
            self._trained = trained
            adapters.note_changes(self.model, attached.state)
        if plain_value(self._keywords.get("amp")) == "fp16":  # as without fmpt, only then is a GPU waited for
            self._outcome.step_was_skipped = bool(metrics.skipped)
        return metrics.grad_norm

    # Evaluation

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Evaluate on fmpt, and attach the model for that time if it is not being trained."""
        with contextlib.ExitStack() as stack:
            if self.attached is None:
                settings.require_runnable(self, self._keywords)
                stack.enter_context(self._detaching())
                self.attached = fmpt.attach(self.model, **self._keywords)
            stack.enter_context(patch.object(self.accelerator, "prepare_model", lambda model, **options: model))
            if self.get_tp_size() > 1:
                self.gather_function = self._gather_each_row_once
            return super().evaluation_loop(*args, **kwargs)

    def _gather_each_row_once(self, values: Any) -> Any:
        gather = self.accelerator.gather
        ranks = self.args.world_size
        tp = self.get_tp_size()

        def of_each_group(gathered: Tensor) -> Tensor:
            return torch.cat(gathered.tensor_split(ranks)[::tp])

        with patch.object(self.accelerator, "gather", lambda own: recursively_apply(of_each_group, gather(own))):
            return self.accelerator.gather_for_metrics(values)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        """Run the trainer's own on the attached weights, and give its results in fp32."""
        if self.attached is None:
            return super().prediction_step(*args, **kwargs)
        return convert_to_fp32(self.attached.apply(super().prediction_step, *args, **kwargs))

    # Checkpoints, which are the Trainer's own

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        """Save as the trainer does, with the whole weights in the model."""
        with contextlib.ExitStack() as stack:
            if self.attached:
                base = adapters.has_changed_frozen_weights(self.model, self.attached.state)
                stack.enter_context(self.attached.whole_weights(base=base))
            super().save_model(*args, **kwargs)

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        super()._save(output_dir, state_dict)
        if self.args.should_save:
            adapters.add_changes(self.model, output_dir or self.args.output_dir, state_dict)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        assert self.attached is not None
        saved = self.attached.optimizer_state_dict(keep=self.args.should_save)
        with patch.object(self.optimizer, "state_dict", lambda: saved):
            super()._save_optimizer_and_scheduler(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        assert self.attached is not None
        files = [os.path.join(checkpoint, name) for name in (OPTIMIZER_NAME, SCHEDULER_NAME)]
        if all(map(os.path.isfile, files)):
            optimizer_state, schedule = (torch.load(file, "cpu", weights_only=True, mmap=True) for file in files)
            self.attached.load_optimizer_state_dict(optimizer_state)
            self.lr_scheduler.load_state_dict(schedule)

    def _save_scaler(self, output_dir: str) -> None:
        """The loss scale is with the optimizer's state."""

    def _load_best_model(self) -> None:
        self._detach()
        self.accelerator.wait_for_everyone()
        super()._load_best_model()
