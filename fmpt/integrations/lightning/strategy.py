"""The strategy. Lightning keeps its loops, launcher, hooks and checkpoints; fmpt runs the passes and the update."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from torchmetrics import Metric

import fmpt
from fmpt.integrations.front_ends import check_keywords, plain_value, splits_the_model
from fmpt.integrations.lightning import settings


class _Skipped(Exception):
    """`training_step` has returned None."""


class FmptStrategy(DDPStrategy):
    """A Lightning strategy that trains on fmpt. The keywords are those of `fmpt.build_step`.

    While a trainer runs, `attached` has the module's state.
    """

    strategy_name = "fmpt"

    def __init__(self, **keywords: Any) -> None:
        check_keywords(keywords)
        super().__init__()
        self.keywords = keywords
        self.attached: fmpt.Attached | None = None
        self._has_failed = False
        self._cleanup = contextlib.ExitStack()

    # One device needs no launcher, no process group and no sampler, and so also runs in a notebook.

    def _configure_launcher(self) -> None:
        if self.world_size > 1:
            super()._configure_launcher()

    def setup_distributed(self) -> None:
        """Join the process group, if there are several ranks."""
        if self.world_size > 1:
            super().setup_distributed()

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        """This rank's share of the data. Ranks that split one model read the same rows."""
        return {"num_replicas": self.world_size // self._tp, "rank": self.global_rank // self._tp}

    @property
    def _tp(self) -> int:
        return plain_value(self.keywords.get("tp", 1))

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """Reduce a logged value. Ranks that split one model log the same rows, which a sum counts once."""
        total = super().reduce(tensor, group, reduce_op)
        if self._tp > 1 and group is None and isinstance(reduce_op, str) and reduce_op == "sum":
            return total / self._tp
        return total

    @contextlib.contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Choose where a model is built: in host memory if it is to be split, since it may not fit one GPU."""
        device = "cpu" if splits_the_model(self.keywords) else self.root_device
        with super().tensor_init_context(empty_init), torch.device(device):
            yield

    def setup(self, trainer: pl.Trainer) -> None:
        """Check the trainer's settings, make the optimizer for `fit`, and attach the module."""
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        self._has_failed = False
        module = trainer.lightning_module
        optimizer = None
        keywords = settings.keywords_of(trainer, self.keywords)
        self._require_fmpts_device()
        self._cleanup.enter_context(_lightning_adapted(trainer, self._tp))
        if trainer.state.fn == "fit":
            settings.require_trainable(trainer, syncs_batch_norm=self._layer_sync is not None)
            self.setup_optimizers(trainer)
            (optimizer,) = self.optimizers
            settings.require_weights_to_train(optimizer)
            self._keep_the_summary_from_running_the_model(module)
        self.attached = fmpt.attach(module, optimizer, *settings.transforms_of(trainer), **keywords)

    def _keep_the_summary_from_running_the_model(self, module: pl.LightningModule) -> None:
        """It would do so on rank 0 alone."""
        if module.example_input_array is not None and self.world_size > 1 and splits_the_model(self.keywords):
            warnings.warn("No rank has the whole model, so its summary leaves out example_input_array.", stacklevel=2)
            _changed(self._cleanup, module, "example_input_array", None)

    def _require_fmpts_device(self) -> None:
        is_on_gloo = self.world_size > 1 and self.process_group_backend == "gloo"
        ours = "cuda" if torch.cuda.is_available() and not is_on_gloo else "cpu"
        if self.root_device.type != ours:
            raise fmpt.ConfigError(
                f"The trainer's accelerator is {self.root_device.type}, and fmpt trains on {ours} here. Pass "
                f'accelerator="{ours}", or hide the GPUs with CUDA_VISIBLE_DEVICES="".'
            )

    def _attached(self) -> "fmpt.Attached":
        assert self.attached is not None
        return self.attached

    def training_step(self, batch: Any, *args: Any) -> Any:
        """Run the module's `training_step` and its backward, and give what the module returned."""
        assert self.lightning_module is not None
        module = self.lightning_module
        attached = self._attached()
        outputs = []

        def loss_of(batch: Any) -> Any:
            outputs.append(module.training_step(batch, *args))
            if outputs[0] is None:
                raise _Skipped
            if isinstance(outputs[0], Mapping):
                return outputs[0].get("loss")
            return outputs[0]

        attached.optimizer = self.optimizers[0]
        trainer = module.trainer
        last = not trainer.fit_loop._should_accumulate()
        with contextlib.suppress(_Skipped):
            attached.backward(loss_of, batch, divisor=trainer.accumulate_grad_batches, last=last)
        if not outputs:  # a batch that weighs nothing is not run
            return torch.zeros(())
        return outputs[0]

    def backward(self, closure_loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Call the `on_before_backward` hooks. Backward itself has run already."""
        assert self.lightning_module is not None
        pl.plugins.Precision.pre_backward(self.precision_plugin, closure_loss, self.lightning_module)
        return closure_loss.detach()

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        """Run the last batch of an update, and make the update."""
        result = closure()
        self._attached().step()
        optimizer.step()  # without gradients it changes nothing, and schedulers and hooks see that it was called
        return result

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        """Run the module's `validation_step` on the attached weights."""
        return self._run("validation_step", *args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        """Run the module's `test_step` on the attached weights."""
        return self._run("test_step", *args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        """Run the module's `predict_step` on the attached weights."""
        return self._run("predict_step", *args, **kwargs)

    def _run(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return self._attached().apply(getattr(self.lightning_module, method), *args, **kwargs)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """Give the module's `state_dict`, with whole weights."""
        if self.attached is None or not self.attached.is_attached:
            return super().lightning_module_state_dict()
        with self.attached.whole_weights():
            return super().lightning_module_state_dict()

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """Give the optimizer's state in torch's form. Also after `fit`, when only that is still fmpt's."""
        attached = self._attached()
        if attached.optimizer is None:
            return super().optimizer_state(optimizer)
        if attached.is_attached:
            return attached.optimizer_state_dict(keep=self.is_global_zero)
        attached.reattach()
        with contextlib.ExitStack() as stack:
            stack.callback(attached.detach)
            return attached.optimizer_state_dict(keep=self.is_global_zero)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """Load the weights, also while attached: the tuner restores a checkpoint in the middle of a run."""
        is_attached = self.attached is not None and self.attached.is_attached
        if is_attached:
            self._attached().detach()
        super().load_model_state_dict(checkpoint, strict)
        if is_attached:
            self._attached().reattach()

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """Load a checkpoint's optimizer state into fmpt's."""
        (saved,) = checkpoint["optimizer_states"]
        self._attached().optimizer = self.optimizers[0]
        self._attached().load_optimizer_state_dict(saved)

    def on_exception(self, exception: BaseException) -> None:
        """Note the failure, for `teardown`."""
        self._has_failed = True

    def teardown(self) -> None:
        """Undo the changes to the trainer, and give the module its weights back."""
        self._cleanup.close()
        attached = self.attached
        if attached is not None:
            if self._has_failed:
                attached.detach_after_an_error()
            else:
                attached.detach()
        if attached is None or not attached.is_attached:
            super().teardown()


@contextlib.contextmanager
def _lightning_adapted(trainer: pl.Trainer, tp: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        change = functools.partial(_changed, stack)
        # fmpt runs outside inference mode, and could not update a metric that was reset inside it.
        for loop in (
            trainer.fit_loop.epoch_loop.val_loop,
            trainer.validate_loop,
            trainer.test_loop,
            trainer.predict_loop,
        ):
            change(loop, "inference_mode", False)
        if trainer.world_size == 1:
            change(trainer._accelerator_connector, "use_distributed_sampler", False)
        metrics = [module for module in trainer.lightning_module.modules() if isinstance(module, Metric)]
        if tp > 1 and metrics:
            group = fmpt.mesh(tp=tp).get_group("dp")
            for metric in metrics:
                change(metric, "process_group", metric.process_group or group)
        yield


def _changed(stack: contextlib.ExitStack, owner: object, name: str, value: Any) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
