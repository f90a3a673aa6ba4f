"""`Attached`: backward and the optimizer's step as a front end calls them, on a state that holds a model's weights."""

import collections
import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fmpt import optim
from fmpt.attached.live_model import LiveModel
from fmpt.attached.optimizer import following, form_of, group_numbers, to_torch_state, with_masters, with_torch_state
from fmpt.attached.parameters import AttachedWeights
from fmpt.build import build_step
from fmpt.errors import ConfigError, RankError, StateError, require_flag, require_function, require_kind, require_number
from fmpt.model.blocks import OUTSIDE, by_block
from fmpt.model.huggingface import adapters
from fmpt.model.index import ModelIndex
from fmpt.model.template import Template
from fmpt.pretrained.adapters import Adapted
from fmpt.runtime.batch import Microbatches, require_batches
from fmpt.runtime.interrupts import uninterrupted
from fmpt.sharding.comm.devices import as_current
from fmpt.sharding.comm.vote import Vote
from fmpt.sharding.layout.layout import dtype_name
from fmpt.state import State, layout_of, template_of, with_fields
from fmpt.step import init
from fmpt.step.apply import apply
from fmpt.step.batches import Batches
from fmpt.step.gradients import Accumulator
from fmpt.step.grads import Grads, belonging_to, effects_of
from fmpt.step.metrics import Metrics
from fmpt.step.step import Step, recipe_of, with_batches
from fmpt.step.transaction import StepTransaction
from fmpt.step.transform import Transform
from fmpt.transforms.amp.search import ScaleSearch

_PATIENCE = 20.0  # seconds for which a rank that has failed waits for the others, who may be in the front end's calls
_CARRIED = "opt_state", "scaler", "step", "calls", "rng"


def attach(
    model: nn.Module, optimizer: torch.optim.Optimizer | None = None, /, *transforms: Transform, **keywords: Any
) -> "Attached":
    """Move the weights of `model` into a state, to be trained as `optimizer` would train them. Collective.

    The rest are `build_step`'s. The model stays the object that runs, so a front end's hooks and logging work on it.
    """
    return Attached(model, optimizer, transforms, keywords)


class Attached:
    """A model whose weights a state holds, made by `fmpt.attach`.

    Every method is collective. docs/front-ends.md has the rules.
    """

    _state: State
    optimizer: torch.optim.Optimizer | None  # may be replaced, and its groups changed, between steps

    def __init__(self, model: Any, optimizer: Any, transforms: Sequence[Transform], keywords: dict[str, Any]) -> None:
        require_kind("model", model, nn.Module, "a torch.nn.Module")
        require_kind("optimizer", optimizer, torch.optim.Optimizer | None, "a torch optimizer, or None to evaluate")
        self.optimizer = optimizer
        self._model = model
        self._transforms = tuple(transforms)
        self._keywords: dict[str, Any] = {"donate": True, "weight": _as_under_ddp, "amp": _own_precision(model)}
        self._keywords |= keywords
        recipe = recipe_of(build_step(_run, *transforms, **self._keywords))
        # amp's search is left out: a front end's scale falls as its own would, one skipped step at a time.
        if not all(isinstance(hook, ScaleSearch) for hook in recipe.gradients_hooks):
            raise ConfigError("attach takes one batch at a time, so none of its transforms may wrap `gradients`.")
        if recipe.mesh().stages > 1:
            raise ConfigError("attach takes one batch at a time, so a pipeline could not fill. Use zero=3 or tp=.")
        self._weights: AttachedWeights | None = None
        self._kept: dict[str, Any] = {}
        self._accumulator: Accumulator | None = None
        self._grads: Grads | None = None
        self.reattach()

    @property
    def state(self) -> State:
        """The newest state, with any writes to the model's weights in it."""
        if self._weights is not None:
            self._weights.take_in_writes()
        return self._state

    @state.setter
    def state(self, state: State) -> None:
        """Have the model's weights be those of `state` from now on."""
        if self._weights is not None:
            self._weights.take_in_writes()  # or reads would go on seeing what was handed out
        self._state = state

    @property
    def is_attached(self) -> bool:
        """Whether a state holds the model's weights, as it does until `detach`."""
        return self._weights is not None

    @uninterrupted
    def reattach(self) -> None:
        """Take the model's weights as they are now, after `detach`. The optimizer's state goes on."""
        if self.is_attached:
            return
        live = LiveModel(self._model)
        weights = ModelIndex(self._model).weights
        self._names = {id(weight): name for name, weight in reversed(weights.items())}
        asking = [name for name, weight in weights.items() if weight.requires_grad]
        self._step, trained = self._built(asking)
        with live.as_ordinary(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The model is in eval mode")  # the front end sets the mode
            template = Template.of_live_model(live, self._model)
            self.state = init.init(recipe_of(self._step), self._model, None, None, trained.__contains__, template)
        self._weights = AttachedWeights(live, lambda: self._state, may_write=self._keywords["donate"])
        self._form = self._present_form()
        kept = self._kept
        self._kept = {}
        if kept.pop("layout", None) == layout_of(self.state):
            self.state = with_fields(self.state, **kept)
        elif self.optimizer is not None and self.optimizer.state:
            self.load_optimizer_state_dict(self.optimizer.state_dict())

    @uninterrupted
    def detach(self) -> None:
        """Give the model its weights back, whole and in host memory."""
        if self._weights is None:
            return
        with self._vote("attached.detach"):
            pass
        self._weights.restore()
        self._kept = {"layout": layout_of(self.state)}
        for name in _CARRIED:
            self._kept[name] = getattr(self.state, name)
        self._weights = None
        self._accumulator = None
        self._grads = None
        del self._state, self._step

    def detach_after_an_error(self) -> None:
        """Detach, if the other ranks come to it too. Else the model's weights stay in `state`."""
        if self._weights is None:
            return
        with contextlib.suppress(RankError, StateError):
            with self._hanging_up() as timer, self._vote("attached.detach_after_an_error"):
                timer()
            self.detach()

    @uninterrupted
    def backward(self, loss_fn: Callable[[Any], Tensor], batch: Any, *, divisor: float = 1, last: bool = True) -> None:
        """Run `(loss_fn(batch) / divisor).backward()`, with the mean over the ranks. `last` says that `step` follows.

        With `weight=`, the batches of one step count by their weights, over all ranks.
        """
        require_function("loss_fn", loss_fn, "a batch")
        require_number("divisor", divisor, above=0)
        require_flag("last", last)
        if self._grads is not None:
            raise StateError("backward was called again after last=True. Call step() first.")
        if self._accumulator is None:
            self._follow_the_optimizer()
            self._accumulator = Accumulator(recipe_of(self._step), divisor)
        with self._watched(loss_fn) as watched, StepTransaction("attached.backward", self.state) as transaction:
            self._accumulator.add(transaction, self.state, batch, (watched,), last)
            if not last:
                return
            grads = self._accumulator.finish(transaction)
        self._grads = belonging_to(self.state, grads)
        self._require_attached().put_buffers(effects_of(grads).buffers)  # rank 0's

    @uninterrupted
    def step(self) -> Metrics | None:
        """Clip and apply what `backward` has added up, at the optimizer's present settings. None if it has not run."""
        self._require_attached()
        if self._grads is None and self._accumulator is not None and self._accumulator.batches:
            self.backward(torch.as_tensor, Microbatches([]))  # completes the sums, and calls nothing
        grads = self._grads
        accumulator = self._accumulator
        self._grads = None
        self._accumulator = None
        if grads is None or accumulator is None:
            return None
        if accumulator.batches != accumulator.divisor:
            grads = grads.times(accumulator.batches / accumulator.divisor)
        self.state, metrics = self._step.update(self.state, grads)
        return metrics

    def apply(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `fn(*args, **kwargs)`, in which the model can be run, without gradients and in the state's precision."""
        require_function("fn", fn, "the arguments that follow")
        if self._require_attached().is_in_a_call:
            return fn(*args, **kwargs)
        with self._watched(fn) as watched:
            return apply(self.state, lambda model: watched(*args, **kwargs))

    def regrouped(self, batches: Sequence[Any]) -> list[Any]:
        """Give one step's batches as `unpad` would regroup them, and as many. It needs no other rank."""
        self._require_attached()
        require_batches("batches", batches)
        return list(recipe_of(self._step).microbatches(template_of(self.state).index, Microbatches(batches)))

    def whole_weights(self, *, base: bool = True) -> contextlib.AbstractContextManager:
        """Give a scope in which the model's weights can be read on any one rank, and written on all, in any layout.

        With `base=False`, the frozen blocks under a PEFT adapter are not gathered.
        """
        attached_weights = self._require_attached()
        with self._vote("attached.whole_weights"):
            require_flag("base", base)
            left_out = set() if base else self._under_the_adapter()
        wanted = []
        if layout_of(self.state).is_spread:
            wanted = [name for name in attached_weights.parameters if name not in left_out]
        return attached_weights.gathering(wanted)

    @uninterrupted
    def optimizer_state_dict(self, *, keep: bool = True) -> dict[str, Any]:
        """Give what `optimizer.state_dict()` would without fmpt. A rank that will not save it need not `keep` it."""
        attached_weights = self._require_attached()
        optimizer = self._require_optimizer()
        self._follow_the_optimizer()
        with self._vote("attached.optimizer_state_dict"):
            require_flag("keep", keep)
            half = {name for name, parameter in attached_weights.parameters.items() if parameter.itemsize < 4}
        return optimizer.state_dict() | to_torch_state(self.state, self._numbers(), half, keep)

    @uninterrupted
    def load_optimizer_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Load the optimizer's state as `optimizer.load_state_dict` does, from a dict made with fmpt or without."""
        self._require_attached()
        if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= saved.keys():
            raise ConfigError('saved must be an optimizer\'s state_dict, with the keys "state" and "param_groups".')
        self._require_optimizer().load_state_dict({"state": {}, "param_groups": saved["param_groups"]})
        self._follow_the_optimizer()
        self.state = with_torch_state(self.state, self._numbers(), saved)

    def _require_attached(self) -> AttachedWeights:
        if self._weights is None:
            raise StateError("The model has been detached. Call reattach() first.")
        return self._weights

    def _require_optimizer(self) -> torch.optim.Optimizer:
        if self.optimizer is None:
            raise ConfigError("The model was attached without an optimizer, so it can only be evaluated. Pass one.")
        return self.optimizer

    def _numbers(self) -> dict[str, int]:
        parameters = []
        for group in self._require_optimizer().param_groups:
            parameters += group["params"]
        numbers = {}
        for number, parameter in enumerate(parameters):
            if id(parameter) in self._names:
                numbers[self._names[id(parameter)]] = number
        return numbers

    def _built(self, asking: Sequence[str]) -> tuple[Step, set[str]]:
        """The step, and the weights that it trains, of those `asking` for gradients."""
        chosen = optim.sgd()
        trained = set(asking)
        if self.optimizer is not None:
            numbers = group_numbers(self.optimizer, self._names)
            chosen = self._keywords.get("optimizer") or following(self.optimizer, numbers)
            trained &= numbers.keys()
        keywords: dict[str, Any] = {**self._keywords, "optimizer": chosen}
        step = build_step(_run, *self._transforms, **keywords)
        return with_batches(step, Batches), trained  # each of a front end's losses is right as it is

    def _present_form(self) -> tuple:
        asking = self._require_attached().asking_for_gradients()
        if self.optimizer is None:
            return asking, None
        return asking, form_of(self.optimizer)

    def _follow_the_optimizer(self) -> None:
        """Callbacks freeze and thaw weights, and add groups."""
        attached_weights = self._require_attached()
        form = self._present_form()
        self._require_optimizer()
        if form == self._form:
            return
        asking, _ = form
        step, trained = self._built(asking)
        changing = trained.symmetric_difference(self.state.master)
        values = attached_weights.full_tensors(name for name in attached_weights.parameters if name in changing)
        with as_current(layout_of(self.state).device):
            state = step.init(self.state, trainable=trained.__contains__)
        thawed = {name: values[name] for name in values if name in trained}
        self.state = with_masters(state, thawed)
        self._step = step
        self._form = form
        attached_weights.exact = {name: exact for name, exact in attached_weights.exact.items() if name not in trained}
        attached_weights.keep_exact(values)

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
        with Vote(layout.mesh.world, call):
            yield

    @contextlib.contextmanager
    def _watched(self, function: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
        """If `function` raises, the other ranks may be waiting for this one in a collective that is not fmpt's."""
        with self._hanging_up() as timer:

            @functools.wraps(function, assigned=(), updated=())
            def watched(*args: Any, **kwargs: Any) -> Any:
                try:
                    return function(*args, **kwargs)
                except Exception:
                    timer()
                    raise

            yield watched

    @contextlib.contextmanager
    def _hanging_up(self) -> Iterator[Callable[[], None]]:
        """Gives a function after which the scope must end soon, or this rank disconnects."""
        world = layout_of(self.state).mesh.world
        timers: list[threading.Timer] = []

        def start_timer() -> None:
            if world.size > 1 and not timers:
                timers.append(threading.Timer(_PATIENCE, world.connections.hang_up))
                timers[0].start()

        try:
            yield start_timer
        finally:
            for timer in timers:
                timer.cancel()


def _run(model: nn.Module, batch: Any, loss_fn: Callable[[Any], Tensor]) -> Tensor:
    return loss_fn(batch)


def _as_under_ddp(batch: Any) -> int:
    return 1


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
