"""The strategy. Lightning runs its own loops, backward, clipping and optimizer steps, on a module that is attached."""

import contextlib
import functools
import importlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

import fmpt
from fmpt.integrations.front_ends import changed, check_keywords, size_of, splits_the_model
from fmpt.integrations.lightning import batch_norm, generators, packages, precision, settings, stopping
from fmpt.integrations.meshes import GROUPING, group_size, mesh_of, require_the_same_rows

if TYPE_CHECKING:
    from lightning.pytorch.strategies import DDPStrategy
else:
    DDPStrategy = object  # `packages` gives each object the one of its trainer's package


class FmptStrategy(DDPStrategy):
    """A Lightning strategy that trains on fmpt. The keywords are those of `fmpt.build_step`.

    While a trainer runs, `attached` has the module's state.
    """

    strategy_name = "fmpt"

    def __new__(cls, *args: Any, **keywords: Any) -> "FmptStrategy":
        return object.__new__(packages.based_on(cls, packages.likeliest(FmptStrategy)))

    def __init__(self, **keywords: Any) -> None:
        check_keywords(keywords)
        super().__init__()
        self.keywords = keywords
        self.attached: fmpt.Attached | None = None
        self._has_failed = False
        self._is_last = True  # of the batches of one update
        self._saved_generators: list[dict[str, Any]] = []
        self._until_teardown = contextlib.ExitStack()
        self._until_detached = contextlib.ExitStack()
        self._until_the_call_ends = contextlib.ExitStack()

    def __reduce__(self) -> tuple:
        package = packages.package_of(self)
        assert package is not None
        own: Any = self.__getstate__()
        state = own | {"attached": None}
        return _blank, (packages.as_written(type(self)), package.__name__), state

    @property
    def accelerator(self) -> Any:
        """The trainer's accelerator. It is the first thing that a trainer assigns, and tells its package."""
        return super().accelerator

    @accelerator.setter
    def accelerator(self, accelerator: Any) -> None:
        package = packages.package_of(accelerator)
        if package is not None:
            self.__class__ = packages.based_on(type(self), package)
        self._accelerator = accelerator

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
        """This rank's share of the data. The ranks of a group under `tp`, `pp` or `cp` read the same rows."""
        mesh = mesh_of(self.keywords, self.world_size, self.global_rank)
        return {"num_replicas": mesh.data_ranks, "rank": mesh.data_rank}

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """Reduce a logged value. The ranks of a group log the same rows, which a sum counts once."""
        total = super().reduce(tensor, group, reduce_op)
        readers = group_size(self.keywords)
        if readers > 1 and group is None and _is_a_sum(reduce_op):
            return total / readers
        return total

    # Setting up

    @contextlib.contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Choose where a model is built: in host memory if it is to be split, since it may not fit one GPU."""
        device = "cpu" if splits_the_model(self.keywords) else self.root_device
        with super().tensor_init_context(empty_init), torch.device(device):
            yield

    def setup(self, trainer: Any) -> None:
        """Check the trainer's settings, take `DDPStrategy`'s steps to prepare the module, and attach it."""
        self.accelerator.setup(trainer)
        self._has_failed = False
        module = trainer.lightning_module
        is_fitting = trainer.state.fn == "fit"
        keywords = settings.keywords_of(trainer, self.keywords)
        settings.require_fmpts_device(self.root_device, self.world_size > 1 and self.process_group_backend == "gloo")
        until_teardown = self._until_teardown.enter_context
        until_teardown(_lightning_adapted(trainer, self.keywords))
        if is_fitting and self._layer_sync:
            self.model = self._layer_sync.apply(module)
        if self.world_size > 1:
            until_teardown(batch_norm.synchronized(module))
        self.precision_plugin.convert_module(module)
        self.model_to_device()
        if is_fitting:
            self.configure_ddp()
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        self._require_unwrapped()
        if is_fitting:
            self._prepare_to_fit(trainer)
        self.attached = fmpt.attach(module, self._real_optimizers() if is_fitting else None, **keywords)
        until_teardown(precision.served_by(self.attached, self.precision_plugin))
        if self.world_size > 1:
            self._until_detached.enter_context(stopping.together(self, trainer))

    def model_to_device(self) -> None:
        """Do nothing. `fmpt.attach` moves this rank's share of the module."""

    def _setup_model(self, model: nn.Module) -> nn.Module:
        return model

    def _register_ddp_hooks(self) -> None:
        pass

    def _require_unwrapped(self) -> None:
        if self.model is not self.lightning_module:
            raise fmpt.ConfigError(
                f"{type(self).__name__} or {type(self.precision_plugin).__name__} has wrapped the module in a "
                f"{type(self.model).__name__}. fmpt reduces and shards the gradients itself, so leave the module as it "
                "is in configure_ddp, _setup_model and connect."
            )

    def _prepare_to_fit(self, trainer: Any) -> None:
        module = trainer.lightning_module
        settings.require_batches(module, self.keywords)
        until_teardown = self._until_teardown.enter_context
        # No public hook is around both a batch's forward and its backward.
        loop = trainer.fit_loop.epoch_loop.automatic_optimization
        until_teardown(changed(loop, "_make_closure", functools.partial(_Closure, self._call, loop._make_closure)))
        if module.example_input_array is not None and self.world_size > 1 and splits_the_model(self.keywords):
            # The summary would run the model on rank 0 alone.
            warnings.warn("No rank has the whole model, so its summary leaves out example_input_array.", stacklevel=2)
            until_teardown(changed(module, "example_input_array", None))

    def _real_optimizers(self) -> list[torch.optim.Optimizer]:
        """Without the empty one that Lightning makes when a module gives none."""
        return [optimizer for optimizer in self.optimizers if optimizer.param_groups]

    def _in_step_with_the_trainer(self) -> fmpt.Attached:
        """A script may assign `trainer.optimizers`, or change that list."""
        assert self.attached is not None
        optimizers = self._real_optimizers()
        if optimizers != self.attached.optimizers:
            self.attached.optimizers = optimizers
        return self.attached

    # Training and evaluation

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        """Let the ranks put off summing their gradients, since more batches follow."""
        with changed(self, "_is_last", False):
            yield

    def _call(self, fn: Callable[[Any], Any], batch: Any) -> Any:
        """The step gets Lightning's own batch, and not fmpt's copy of it."""

        def call(copy: Any) -> Any:
            with self._until_the_call_ends:
                return fn(batch)

        shown = batch if settings.reads_batches(self.keywords) else None
        attached = self._in_step_with_the_trainer()
        trainer: Any = self.lightning_module.trainer
        with attached.holder.retries.knowing([trainer._results, *_own_callbacks(trainer)], batch):
            return attached.run(call, shown, last=self._is_last)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """Run the module's `training_step`. Under manual optimization, that is all of one call."""
        step = super().training_step
        if self.lightning_module.automatic_optimization:
            return step(*args, **kwargs)
        if settings.fetches_its_batches(self.lightning_module):
            return self._call(lambda batch: step(*args, **kwargs), None)
        return self._call(lambda batch: step(batch, *args[1:], **kwargs), args[0])

    def post_training_step(self) -> None:
        """End autocast for the rest of the call, since Lightning runs the hooks that follow without it."""
        super().post_training_step()
        device = self.root_device.type
        if self.lightning_module.automatic_optimization and torch.is_autocast_enabled(device):
            self._until_the_call_ends.enter_context(torch.autocast(device, enabled=False))

    def backward(self, closure_loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Run backward, with its hooks."""
        with precision.in_backward(self.precision_plugin):
            return super().backward(closure_loss, optimizer, *args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        """Run the module's `validation_step` on the attached weights."""
        return self._evaluate(super().validation_step, args, kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        """Run the module's `test_step` on the attached weights."""
        return self._evaluate(super().test_step, args, kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        """Run the module's `predict_step` on the attached weights."""
        return self._evaluate(super().predict_step, args, kwargs)

    def _evaluate(self, step: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        assert self.attached is not None
        require_the_same_rows(self.attached, args[:1])
        has_gradients = torch.is_grad_enabled()  # a hook may have turned them on

        def call() -> Any:
            with torch.set_grad_enabled(has_gradients):
                return step(*args, **kwargs)

        with self.attached.holder.retries.knowing([self.lightning_module.trainer._results], *args[:1]):
            return self.attached.apply(call)

    # Checkpoints

    @property
    def _is_attached(self) -> bool:
        return self.attached is not None and self.attached.is_attached

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """Give the module's `state_dict`, with whole weights."""
        if self.attached is None or not self.attached.is_attached:
            return super().lightning_module_state_dict()
        with self.attached.whole_weights():
            return super().lightning_module_state_dict()

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        """Give the optimizer's state in torch's form. Only the rank that saves it gets all of it."""
        if not self._is_attached or not optimizer.param_groups:
            return super().optimizer_state(optimizer)
        attached = self._in_step_with_the_trainer()
        return attached.optimizer_state_dict(optimizer=optimizer, keep=self.is_global_zero)

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """Save a checkpoint. If a run can resume from it, add each rank's random number generators."""
        if "optimizer_states" in checkpoint:
            checkpoint = {**checkpoint, generators.KEY: generators.of_all_ranks(self.root_device, self.world_size)}
        super().save_checkpoint(checkpoint, *args, **kwargs)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """Load the weights. Before `setup`, which is when a run resumes, note the generators too."""
        if not self._is_attached:
            self._saved_generators = checkpoint.get(generators.KEY, [])
        super().load_model_state_dict(checkpoint, strict)

    def on_train_start(self) -> None:
        """Put a checkpoint's generators back, now that all that only starts a run has drawn its numbers."""
        super().on_train_start()
        self._until_teardown.enter_context(generators.resumed(self.lightning_module.trainer, self._saved_generators))
        self._saved_generators = []

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """Load the optimizers' states, and leave it to fmpt where they are kept."""
        if not self._is_attached:
            super().load_optimizer_state_dict(checkpoint)
            return
        self._in_step_with_the_trainer()
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(saved)

    # Stopping

    def on_exception(self, exception: BaseException) -> None:
        """Note the failure, for `teardown`."""
        self._has_failed = True

    def teardown(self) -> None:
        """Undo the changes to the trainer, and give the module its weights back."""
        self._saved_generators = []
        self._until_teardown.close()
        if self.attached is not None:
            if self._has_failed:
                self.attached.detach_after_an_error()
            else:
                self.attached.detach()
        self._until_detached.close()
        if not self._is_attached:
            super().teardown()


class _Closure:
    """Lightning's closure of one batch's forward, `zero_grad` and backward, which runs as one call of fmpt's."""

    def __init__(
        self, call: Callable[..., Any], make: Callable[..., Any], arguments: dict[str, Any], *more: Any
    ) -> None:
        self._call = call
        self._arguments = arguments  # of `training_step`, which the closure reads each time it runs
        self._batch = arguments.get("batch")
        self._closure = make(arguments, *more)

    def __call__(self) -> Tensor | None:
        return self._call(self._run, self._batch)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._closure, name)

    def _run(self, batch: Any) -> Tensor | None:
        if "batch" in self._arguments:
            self._arguments["batch"] = batch
        return self._closure()


def _is_a_sum(reduce_op: Any) -> bool:
    if isinstance(reduce_op, str):
        return reduce_op.lower() == "sum"
    return reduce_op is not None and reduce_op == torch.distributed.ReduceOp.SUM


def _own_callbacks(trainer: Any) -> list[Any]:
    """Lightning's own change nothing inside a step."""
    return [
        each for each in trainer.callbacks if not type(each).__module__.startswith(("lightning.", "pytorch_lightning."))
    ]


def _blank(strategy: type, package: str) -> FmptStrategy:
    return object.__new__(packages.based_on(strategy, importlib.import_module(package)))


@contextlib.contextmanager
def _lightning_adapted(trainer: Any, keywords: Mapping[str, Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        # fmpt runs outside inference mode, and could not update a metric that was reset inside it.
        for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            stack.enter_context(changed(loop, "inference_mode", False))
        if trainer.world_size == 1:
            stack.enter_context(changed(trainer._accelerator_connector, "use_distributed_sampler", False))
        sizes: dict[str, Any] = {key: size_of(keywords, key) for key in GROUPING if size_of(keywords, key) > 1}
        if sizes:
            from torchmetrics import Metric  # here, so that a missing Lightning is named before this dependency of it

            group = fmpt.mesh(**sizes).get_group("dp")
            sync = Metric.sync

            def over_data_ranks(metric: Metric, *args: Any, **kwargs: Any) -> None:
                with changed(metric, "process_group", metric.process_group or group):
                    sync(metric, *args, **kwargs)

            stack.enter_context(changed(Metric, "sync", over_data_ranks))
        yield
