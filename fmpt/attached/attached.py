"""`Attached`: backward and the optimizer's step as a front end calls them, on a state that holds a model's weights."""

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fmpt.attached import script_collectives, stopping
from fmpt.attached.backward import handled_by, in_evaluation, refuse_a_late_backward
from fmpt.attached.holder import Holder, run_given
from fmpt.attached.optimizers import Optimizers
from fmpt.attached.passes import NO_LOSS, run_script
from fmpt.attached.stages import IN_LOCKSTEP
from fmpt.build import build_step
from fmpt.errors import ConfigError, RankError, StateError, require_flag, require_function, require_kind, require_number
from fmpt.model.blocks import OUTSIDE, by_block
from fmpt.model.huggingface import adapters
from fmpt.pretrained.adapters import Adapted
from fmpt.runtime.batch import Microbatches, require_batches
from fmpt.runtime.interrupts import uninterrupted
from fmpt.sharding.layout.layout import dtype_name
from fmpt.state import State, layout_of, template_of
from fmpt.step.apply import apply_through
from fmpt.step.gradients import require_a_gradient
from fmpt.step.metrics import Metrics
from fmpt.step.recipe import Recipe
from fmpt.step.step import recipe_of
from fmpt.step.transform import RunBlock, Transform
from fmpt.transforms.accumulate import FirstBatchCheck
from fmpt.transforms.amp.search import ScaleSearch


def attach(model: nn.Module, optimizer: Any = None, /, *transforms: Transform, **keywords: Any) -> "Attached":
    """Move the weights of `model` into a state, to be trained as `optimizer` would train them. Collective.

    That is a torch optimizer, a list of them, or None. The rest are `build_step`'s. The model and its optimizers go on
    behaving as in plain PyTorch, so a front end's own loop and hooks work on them.
    """
    return Attached(model, optimizer, transforms, keywords)


class Attached:
    """A model whose weights a state holds, made by `fmpt.attach`.

    Every method is collective. docs/front-ends.md has the rules.
    """

    def __init__(self, model: Any, optimizer: Any, transforms: Sequence[Transform], keywords: dict[str, Any]) -> None:
        require_kind("model", model, nn.Module, "a torch.nn.Module")
        if "optimizer" in keywords:
            raise ConfigError("attach runs the script's own torch optimizer. Pass that after the model, by position.")
        keywords = {"donate": True, "amp": _own_precision(model), **keywords}
        recipe = recipe_of(build_step(run_given, *transforms, **keywords))
        # amp's search is left out: a front end's scale falls as its own would, one skipped step at a time.
        if not all(isinstance(hook, ScaleSearch | FirstBatchCheck) for hook in recipe.gradients_hooks):
            raise ConfigError("attach takes one batch at a time, so none of its transforms may wrap `gradients`.")
        if keywords.get("scheduler") is not None:
            raise ConfigError("attach follows the torch optimizer's rates. Use a torch scheduler, and not scheduler=.")
        if recipe.mesh().stages > 1:
            transforms = [*transforms, IN_LOCKSTEP]
        self.holder = Holder(model, transforms, keywords)
        self._optimizers = Optimizers(self.holder, _listed(optimizer))
        try:
            self.reattach()
        except BaseException:  # such as a Ctrl-C that was held back. The caller gets nothing that could detach.
            self.detach()
            raise

    @property
    def state(self) -> State:
        """The newest state, with any writes to the model's weights in it. It may be assigned."""
        self._optimizers.settle()
        return self.holder.state

    @state.setter
    def state(self, state: State) -> None:
        self.holder.state = state

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        """The script's optimizers. They may be replaced, and their groups changed."""
        return self._optimizers.all

    @optimizers.setter
    def optimizers(self, optimizers: Any) -> None:
        self._optimizers.all = _listed(optimizers)

    @property
    def optimizer(self) -> torch.optim.Optimizer | None:
        """The first of `optimizers`. To assign it replaces them all."""
        return next(iter(self.optimizers), None)

    @optimizer.setter
    def optimizer(self, optimizer: Any) -> None:
        self.optimizers = optimizer

    @property
    def frozen(self) -> list["Attached"]:
        """Other attached models, such as a reference, which can run in each of this one's calls. It may be changed."""
        return self.holder.frozen

    @frozen.setter
    def frozen(self, others: Iterable["Attached"]) -> None:
        self.holder.frozen = list(others)

    @property
    def metrics(self) -> Metrics | None:
        """The metrics of the last update."""
        return self.holder.metrics

    @property
    def is_attached(self) -> bool:
        """Whether a state holds the model's weights, as it does until `detach`."""
        return self.holder.is_attached

    @uninterrupted
    @torch.inference_mode(False)
    def reattach(self) -> None:
        """Take the model's weights as they are now, after `detach`. The optimizers' state goes on."""
        if not self.is_attached:
            self.holder.prepare()
            self._optimizers.take_over()
            script_collectives.begin(self.holder)

    def detach(self) -> None:
        """Give the model its weights back, whole and in host memory."""
        self._detach(has_failed=False)

    def detach_after_an_error(self) -> None:
        """Raise the error that is being handled on the other ranks too, and detach with them.

        If the ranks have lost touch, sharded weights stay in `state`.
        """
        with contextlib.suppress(RankError, StateError):
            self._detach(has_failed=True)

    def share_error(self) -> None:
        """Raise the error that is being handled on the other ranks too, and wait until they call this as well."""
        stopping.share_error(self.holder)

    @uninterrupted
    @torch.inference_mode(False)  # or the model would get weights that cannot be trained
    def _detach(self, has_failed: bool) -> None:
        if self.is_attached:
            with stopping.leaving(self.holder, has_failed):
                self._optimizers.give_back()
                self.holder.release()

    def run(self, fn: Callable[[Any], Any], batch: Any, *, last: bool = True) -> Any:
        """Give `fn(batch)`, a training step that runs its own `loss.backward()`, in the state's precision.

        With `last=False` the ranks need not sum their gradients yet, as under DDP's `no_sync`.
        """
        require_function("fn", fn, "a batch")
        require_flag("last", last)
        if self.holder.is_in_a_call:
            return fn(batch)
        results = []

        def keep_the_result(piece: Any) -> Tensor:
            results.append(fn(piece))
            return NO_LOSS

        passes = self._run_script("attached.run", keep_the_result, batch, last, divisor=None, given=fn)
        if not passes.has_run_backward:
            refuse_a_late_backward(results[-1])
        return results[-1]

    def backward(self, loss_fn: Callable[[Any], Tensor], batch: Any, *, divisor: float = 1, last: bool = True) -> None:
        """Run `(loss_fn(batch) / divisor).backward()`, with the mean over the ranks. `last` says that `step` follows.

        With `weight=`, the batches of one step count by their weights, over all ranks.
        """
        require_function("loss_fn", loss_fn, "a batch")
        require_number("divisor", divisor, above=0)
        require_flag("last", last)
        if self.holder.is_in_a_call:
            (loss_fn(batch) / divisor).backward()
            return
        require_a_gradient(self._run_script("attached.backward", loss_fn, batch, last, divisor))

    @uninterrupted
    def clip_grad_norm_(self, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Do what torch's function of this name does. For the 2-norm of all gradients, that touches none of them."""
        require_kind("parameters", parameters, Iterable, "a parameter, or several")
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        for parameter in listed:
            require_kind("parameters", parameter, Tensor, "a parameter, or several")
        _require_limit("max_norm", max_norm)
        _require_limit("norm_type", norm_type)
        return self.holder.gradients.clip(listed, float(max_norm), float(norm_type))

    @uninterrupted
    def step(self) -> Metrics | None:
        """Make the optimizers' updates, and set all gradients to None. Gives None if there were none."""
        self._require_optimizer()
        self.holder.metrics = None
        self._optimizers.step()
        self.holder.gradients.clear()
        return self.metrics

    def apply(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `fn(*args, **kwargs)` in the state's precision, and without gradients unless `fn` turns them on."""
        require_function("fn", fn, "the arguments that follow")
        holder = self.holder
        if holder.is_in_a_call:
            return fn(*args, **kwargs)
        return self._apply(fn, args, kwargs)

    @uninterrupted
    def _apply(self, fn: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        holder = self.holder
        holder.share_random_numbers()

        def attempt(hook: RunBlock | None) -> Any:
            with stopping.watched(holder, fn) as watched:

                def call(*models: nn.Module) -> Any:
                    with handled_by(functools.partial(in_evaluation, holder)):
                        return watched(*args, **kwargs)

                return apply_through(hook, self.state, call, tuple(holder.companions()), {})

        return holder.retries.apply(fn, (args, kwargs), attempt)

    @uninterrupted
    def _run_script(
        self, call: str, fn: Callable[[Any], Any], batch: Any, last: bool, divisor: float | None, given: Any = None
    ) -> Any:
        """`given` is the script's own function, if `fn` only calls that."""
        self._optimizers.follow()
        self.holder.share_random_numbers()

        def attempt(recipe: Recipe) -> Any:
            with stopping.watched(self.holder, fn) as watched:
                return run_script(self.holder, recipe, call, watched, batch, last, divisor)

        self.holder.weights.take_in_writes()
        return self.holder.retries.train(call, given or fn, batch, attempt)

    def regrouped(self, batches: Sequence[Any]) -> list[Any]:
        """Give one step's batches as `unpad` would regroup them, and as many. It needs no other rank."""
        require_batches("batches", batches)
        return list(recipe_of(self.holder.step).microbatches(template_of(self.state).index, Microbatches(batches)))

    def whole_weights(self, *, base: bool = True) -> contextlib.AbstractContextManager:
        """Give a scope in which the model's weights can be read on any one rank, and written on all, in any layout.

        With `base=False`, the frozen blocks under a PEFT adapter are not gathered.
        """
        attached_weights = self.holder.weights
        with self._vote("attached.whole_weights"):
            require_flag("base", base)
            left_out = set() if base else self._under_the_adapter()
        wanted = []
        if layout_of(self.state).is_spread:
            wanted = [name for name in attached_weights.parameters if name not in left_out]
        return attached_weights.gathering(wanted)

    @uninterrupted
    def optimizer_state_dict(self, *, optimizer: Any = None, keep: bool = True) -> dict[str, Any]:
        """Give what `optimizer.state_dict()` would without fmpt. A rank that will not save it need not `keep` it."""
        require_flag("keep", keep)
        return self._optimizers.state_dict(self._require_optimizer(optimizer), keep)

    @uninterrupted
    def load_optimizer_state_dict(self, saved: Mapping[str, Any], *, optimizer: Any = None) -> None:
        """Load the optimizer's state as `optimizer.load_state_dict` does, from a dict made with fmpt or without."""
        if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= saved.keys():
            raise ConfigError('saved must be an optimizer\'s state_dict, with the keys "state" and "param_groups".')
        self._optimizers.load_state_dict(self._require_optimizer(optimizer), saved)

    def _require_optimizer(self, chosen: Any = None) -> torch.optim.Optimizer:
        if chosen is not None:
            require_kind("optimizer", chosen, torch.optim.Optimizer, "one of the attached torch optimizers")
            return chosen
        if self.optimizer is None:
            raise ConfigError("The model was attached without an optimizer, so it can only be evaluated. Pass one.")
        return self.optimizer

    def _under_the_adapter(self) -> set[str]:
        template = template_of(self.state)
        if not adapters.is_adapted(template.index.model):
            return set()
        outside = by_block(template.index)[OUTSIDE]
        return set(Adapted(template).names.values()) - set(outside) - set(self.state.master)

    @contextlib.contextmanager
    def _vote(self, call: str) -> Iterator[None]:
        layout = layout_of(self.state)
        if not layout.is_spread:
            yield
            return
        with self.holder.meeting(call):
            yield


def _listed(optimizers: Any) -> list[torch.optim.Optimizer]:
    if optimizers is None:
        return []
    if not isinstance(optimizers, list | tuple):
        optimizers = [optimizers]
    for optimizer in optimizers:
        require_kind("optimizer", optimizer, torch.optim.Optimizer, "a torch optimizer, several, or None to evaluate")
    return list(optimizers)


def _require_limit(name: str, value: Any) -> None:
    """Take what torch takes: a number of at least 0, which may be infinite or a tensor."""
    if isinstance(value, Tensor) and value.numel() == 1:
        return
    if not isinstance(value, float | str) or value not in (math.inf, "inf"):
        require_number(name, value, least=0)


def _own_precision(model: nn.Module) -> str | None:
    """A model that was loaded in 16 bits computes in them, as it does without fmpt."""
    counts: collections.Counter[torch.dtype] = collections.Counter()
    for weight in model.parameters():
        if nn.parameter.is_lazy(weight):  # which is refused by name later
            continue
        if weight.is_floating_point():
            counts[weight.dtype] += weight.numel()
    commonest = max(counts, key=counts.__getitem__, default=torch.float32)
    if commonest in (torch.float16, torch.bfloat16):
        return dtype_name(commonest)
    return None
