"""`Optimizers`: chooses a route for each of a script's optimizers, and has the state laid out to suit them."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fmpt import optim
from fmpt.attached.optimizers import by_weight, fused, moments, saving, strangers
from fmpt.attached.optimizers.driver import Driver
from fmpt.attached.optimizers.groups import inner_optimizers, outline, setting
from fmpt.attached.optimizers.methods import innermost
from fmpt.attached.optimizers.routes import STEP, Route, joined, with_any_rate
from fmpt.build import build_step
from fmpt.errors import ConfigError
from fmpt.model.index import ModelIndex
from fmpt.runtime.interrupts import uninterrupted
from fmpt.sharding.comm.devices import compute_device
from fmpt.sharding.comm.mesh import join
from fmpt.sharding.layout.layout import HOST, Policy
from fmpt.state import with_fields
from fmpt.step.step import recipe_of

if TYPE_CHECKING:
    from fmpt.attached.holder import Holder

_CARRIED = "scaler", *saving.COUNTERS
_WORTH_A_WARNING = 1 << 24  # values that each rank holds whole, where the script has asked to shard or shrink them

Plan = dict[Driver, dict[str, Route] | None]  # for each optimizer its weights' routes, or None if it runs itself


class Optimizers:
    """The optimizers of one attached model."""

    def __init__(self, holder: "Holder", optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self.holder = holder
        self.drivers: list[Driver] = []
        self._all = _servable(optimizers)
        self._outline: Any = None  # of the optimizers that the state was last laid out for
        self._summary: Any = None  # of their plan
        self._asking: list[str] = []
        self._trained: set[str] = set()
        self._carried: dict[str, Tensor] = {}
        self._stop_watching: Callable[[], object] = lambda: None

    @property
    def all(self) -> list[torch.optim.Optimizer]:
        """The optimizers, as the script gave them."""
        return self._all

    @all.setter
    def all(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._all = _servable(optimizers)
        if self.holder.is_attached:
            self._listed_drivers()

    @property
    def is_in_an_own_step(self) -> bool:
        """Whether some optimizer's own `step` is running, on plain parameters."""
        return any(driver.has_plain_parameters for driver in self.drivers)

    @functools.cached_property
    def has_plain_masters(self) -> bool:
        """Whether each rank has all masters and moments as they would be without fmpt."""
        recipe = recipe_of(build_step(lambda model, batch: batch, *self.holder.transforms, **self.holder.keywords))
        policy = recipe.policy(None, Policy(join(), compute_device()))
        is_sharded = bool(policy.sharded) and policy.mesh.shards > 1
        is_encoded = bool(policy.master_bits) or policy.moment_bits < 32
        is_split = policy.mesh.tp > 1 or policy.mesh.stages > 1 or policy.mesh.ep > 1
        return not (is_sharded or is_encoded or is_split or policy.offload)

    def take_over(self) -> None:
        """Have the holder take the model's weights, and the optimizers' state with them. Collective."""
        parameters = ModelIndex(self.holder.model).weights
        asking = [name for name, parameter in parameters.items() if parameter.requires_grad]
        try:
            self._lay_out(asking, parameters)
        except BaseException:
            if not self.holder.is_attached:
                self._let_go(self.drivers)
            raise
        self.holder.state = with_fields(self.holder.state, **self._carried)
        self._stop_watching = strangers.watch(self)

    def give_back(self) -> None:
        """Give the optimizers their state and their methods, before the holder lets go of its state. Collective."""
        self._carried = {name: getattr(self.holder.state, name) for name in _CARRIED}
        self._stop_watching()
        for driver in self.drivers:
            driver.moments.drop_misfits()
            driver.moments.release(list(driver.moments.fields))
            driver.place_own_state(HOST)
        self._let_go(self.drivers)
        self._outline = self._summary = None
        self._trained = set()

    def follow(self) -> bool:
        """Lay the state out anew, if the script has thawed weights or changed its optimizers. Collective.

        That must wait inside a call. Gives whether the state now suits the optimizers.
        """
        asking = self.holder.weights.asking_for_gradients()
        untrained = self.holder.gradients.names() - self._trained
        if untrained:
            asking += sorted(untrained.difference(asking))
        if asking == self._asking and self._present_outline() == self._outline:
            return True
        return self._lay_out(asking, self.holder.weights.parameters)

    def step(self) -> None:
        """Call each optimizer's `step`. Collective."""
        for optimizer in self.all:
            optimizer.step()

    def settle(self) -> None:
        """Have the state show what the script has changed in each `optimizer.state`."""
        with self.changing_the_state():
            pass

    @contextlib.contextmanager
    def changing_the_state(self) -> Iterator[None]:
        """Give a scope in which `state.opt_state` has the script's changes, and after which the script sees its own."""
        for driver in self.drivers:
            driver.moments.take_in()
        yield
        for driver in self.drivers:
            driver.moments.refresh()

    def state_dict(self, optimizer: torch.optim.Optimizer, keep: bool) -> dict[str, Any]:
        """Give `optimizer.state_dict()` for a checkpoint. A rank that will not save it need not `keep` it."""
        return self._driver(optimizer).checkpoint(keep)

    def load_state_dict(self, optimizer: torch.optim.Optimizer, saved: Mapping[str, Any]) -> None:
        """Load an optimizer's state as its `load_state_dict` does. Collective."""
        self._driver(optimizer).optimizer.load_state_dict(dict(saved))

    def _driver(self, optimizer: torch.optim.Optimizer) -> Driver:
        self.follow()
        for driver in self.drivers:
            if driver.optimizer is innermost(optimizer):
                return driver
        raise ConfigError(f"This {type(optimizer).__name__} is not attached. Add it to attached.optimizers first.")

    def _present_outline(self) -> list[Any]:
        return [outline(optimizer) for optimizer in self.all]

    def _listed_drivers(self) -> list[Driver]:
        """Give a driver for each of `all`, and for those inside them. Any that have left stay until the next layout."""
        known = {id(driver.optimizer): driver for driver in self.drivers}
        listed = {}
        optimizers = list(map(innermost, self.all))
        outermost = len(optimizers)
        for at, optimizer in enumerate(optimizers):
            if id(optimizer) in listed:
                continue
            if id(optimizer) not in known:
                known[id(optimizer)] = Driver(self, optimizer)
                self.drivers.append(known[id(optimizer)])
            listed[id(optimizer)] = known[id(optimizer)]
            listed[id(optimizer)].is_inside_another = at >= outermost
            optimizers += inner_optimizers(optimizer)
        return list(listed.values())

    def _let_go(self, drivers: Collection[Driver]) -> None:
        for driver in list(drivers):
            driver.let_go()
            self.drivers.remove(driver)

    @uninterrupted
    def _lay_out(self, asking: list[str], parameters: Mapping[str, Tensor]) -> bool:
        holder = self.holder
        listed = self._listed_drivers()
        trained = set(asking)
        for driver in listed:
            driver.read_groups()
        held = {name for driver in listed for name in driver.names}
        if not held.isdisjoint([*trained, *self._trained]):  # else a backward would have no bucket to fill
            trained &= held
        if holder.is_attached:
            trained |= self._trained

        plan: Plan = {}
        if trained != self._trained or self._present_outline() != self._outline:
            for driver in listed:
                plan[driver] = self._routes(driver, trained, parameters, plan)
            summary = trained, _summary_of(plan)
            if summary != self._summary:
                if holder.is_in_a_call:
                    return False
                self._carry_out(plan, trained)
                self._summary = summary
                self._trained = trained
        self._outline = self._present_outline()
        self._asking = asking
        return True

    def _routes(
        self, driver: Driver, trained: Collection[str], parameters: Mapping[str, Tensor], earlier: Plan
    ) -> dict[str, Route] | None:
        numbers = {name: number for name, number in driver.names.items() if name in trained}
        try:
            if driver.is_inside_another:
                return None
            if not driver.has_the_step_of_its_class:
                raise by_weight.Unsuited("its step has been replaced")
            if driver.has_a_weight_twice:
                raise by_weight.Unsuited("it has a weight twice")
            if any(not numbers.keys().isdisjoint(routes or ()) for routes in earlier.values()):
                raise by_weight.Unsuited("it shares weights with an earlier optimizer")
            routes = fused.routes(driver.optimizer, numbers, compute_device())
            if routes is None and not self.has_plain_masters:
                routes = by_weight.routes(driver.optimizer, numbers, parameters)
                _require_fitting_state(driver, routes, parameters)
        except by_weight.Unsuited as cause:
            routes = None
            if not self.has_plain_masters and sum(parameters[name].numel() for name in numbers) >= _WORTH_A_WARNING:
                warnings.warn(
                    f"Every rank runs {driver.label} on whole weights, and holds all of its state on the device, "
                    f"since {cause}. A class of torch.optim needs less memory.",
                    stacklevel=2,
                )
        return routes

    def _carry_out(self, plan: Plan, trained: Collection[str]) -> None:
        """Weights keep their slots through a new layout, unless their optimizer or its fields have changed."""
        for driver in self.drivers:
            kept = plan.get(driver) or {}
            held = driver.moments.fields
            driver.moments.release([name for name in held if name not in kept or kept[name].fields != held[name]])
        self._let_go([driver for driver in self.drivers if driver not in plan])

        parts: dict[str, optim.Optimizer] = {}
        for driver, routes in reversed(plan.items()):
            if routes is None and driver.names:  # the update only reports this rate
                idle = with_any_rate(optim.sgd(setting(driver.optimizer, driver.names, "lr")))
                parts |= dict.fromkeys(driver.names, idle)
        for routes in plan.values():
            parts |= {name: route.part for name, route in (routes or {}).items()}
        has_old_slots = self.holder.is_attached
        with self.changing_the_state():
            self.holder.lay_out(trained, joined(parts, optim.sgd()))
            for driver, routes in plan.items():
                driver.runs_itself = routes is None
                fields = {name: route.fields for name, route in (routes or {}).items()}
                new = {name: own for name, own in fields.items() if name not in driver.moments.fields}
                for name in new if has_old_slots else ():
                    moments.clear(self.holder, name, new[name])
                driver.moments.admit(new)
                if driver.runs_itself:
                    driver.gather_own_state()
                    driver.place_own_state(compute_device())


def _servable(optimizers: Sequence[torch.optim.Optimizer]) -> list[torch.optim.Optimizer]:
    if any(isinstance(innermost(optimizer), torch.optim.SparseAdam) for optimizer in optimizers):
        raise ConfigError("SparseAdam needs sparse gradients, and an attached model's are dense. Use Adam.")
    return list(optimizers)


def _summary_of(plan: Plan) -> list[Any]:
    """Give all of a plan that a layout and its update depend on."""
    summary: list[Any] = []
    for driver, routes in plan.items():
        summary += driver, driver.names, routes is None
        for name, route in (routes or {}).items():
            summary.append((name, route.part.name, route.fields))
    return summary


def _require_fitting_state(driver: Driver, routes: Mapping[str, Route], parameters: Mapping[str, Tensor]) -> None:
    """A class may put some of its state there when it is made, or keep more of it later than in its first step."""
    for name, route in routes.items():
        held = driver.moments.fields.get(name)
        if held == route.fields:
            continue
        entry = driver.optimizer.state.get(parameters[name]) or {}
        others = entry.keys() - route.fields.keys() - {STEP}
        if others or moments.misfit(route.fields, entry, parameters[name].shape):
            raise by_weight.Unsuited(f"its state for {name} is not of the form that a first step gives")
