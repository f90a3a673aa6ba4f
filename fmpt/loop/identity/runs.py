"""What tells one run from another: the model that it starts from, its optimizer and its data.

Random first weights, ranks, layout, precision and batch size are no part of it. The seed, the loss and the collator
are less sure signs, so they never keep a run from training on.
"""

import collections
import dataclasses
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from fmpt.checkpoint.frozen import in_a_source
from fmpt.errors import listing
from fmpt.loop.data.loaders import is_a_function, source_of
from fmpt.loop.identity import functions
from fmpt.loop.identity.datasets import Data
from fmpt.model.template import NORMS
from fmpt.optim import Optimizer
from fmpt.optim.protocol import has_one_by_weight
from fmpt.optim.settings import at_step, by_weight
from fmpt.optim.slots import assign
from fmpt.sharding.comm.vote import Vote, digest
from fmpt.sharding.layout import fingerprints
from fmpt.state import State, conformed, layout_of, static_of, template_of
from fmpt.step.step import Step, recipe_of

_STEPS = sorted({0, *(round(2 ** (power / 4)) for power in range(81))})  # at which schedules are compared
_ROLES = "loss", "collator", "data function"
_SAMPLED_WEIGHTS = 4
_SAME_PEAK = 0.1
_LARGEST_TYPED_SEED = 1 << 24  # Larger ones come from the clock or from the system.


@dataclasses.dataclass
class Origin:
    """The state that a run started from. It is JSON."""

    shapes: int  # a digest of the weights' names and shapes
    modules: dict[str, dict[str, list[Any]]]  # by class and setting, the values that modules have
    weights: dict[str, int]  # each weight's fingerprint in the model that `step.init` was given
    pretrained: list[str]  # some weights that are known to have come from files
    calls: int
    lr_factor: float
    parent: str | None  # the run or the checkpoint that the state came from
    masters: dict[str, int]  # if there is one, the fingerprints of some of the state's weights
    seed: int | None = None  # if the user seems to have chosen it


@dataclasses.dataclass
class Method:
    """How a run updates its model. It is JSON."""

    trained: int  # a digest of the names of the trainable weights
    settings: dict[str, Any]  # each is a constant, or {"at": [...]} with a schedule's values at `_STEPS`
    outlines: dict[str, Any] = dataclasses.field(default_factory=dict)  # of the user's functions, by role


class Identity(NamedTuple):
    """The run that `fit` has been asked for."""

    origin: Origin
    method: Method
    data: Data


def origin_of(state: State, parent: str | None) -> Origin:
    """Describe the state that a run is about to start from. Collective."""
    layout = layout_of(state)
    matrices = sorted(weight.name for weight in layout.weights if len(weight.shape) > 1)
    masters = {}
    with Vote(layout.mesh.world, "fmpt.fit"):
        if parent is not None:
            master = conformed(state).master
            for name in _some_of(sorted(master)):
                weight = layout.named[name]
                masters[name] = fingerprints.term_of(layout, weight, master.read(weight))
        modules = _modules_of(state)
        calls = int(state.calls)
        lr_factor = float(state.lr_factor)
    seed = static_of(state).seed
    own = Origin(
        shapes=digest(repr(sorted((weight.name, weight.shape) for weight in layout.weights))),
        modules=modules,
        weights=dict(static_of(state).given),
        pretrained=_from_files(state, _some_of(matrices)),
        calls=calls,
        lr_factor=lr_factor,
        parent=parent,
        masters=fingerprints.totals(layout, masters),
        seed=seed if seed is not None and seed <= _LARGEST_TYPED_SEED else None,
    )
    return Origin(**layout.mesh.world.all_gather_object(dataclasses.asdict(own))[0])


def other_origin(stored: Origin, present: Origin, state: State) -> str | None:
    """Say how `state`, which `present` describes, shows that it is not what the stored run started from. Collective."""
    if stored.shapes != present.shapes:
        return "another model: the names or the shapes of the weights differ"
    if cause := _other_modules(stored.modules, present.modules):
        return f"another model: {cause}"
    if names := _other_base(stored, present, state):
        return f"another base: the weights {listing(names, 3)} differ"
    if stored.calls != present.calls:
        return f"another first state: it started from one after {stored.calls} calls, and this one has {present.calls}"
    has_other_parent = None not in (stored.parent, present.parent) and stored.parent != present.parent
    if has_other_parent and stored.masters != present.masters:
        return "another first state, from another earlier run or checkpoint"
    if stored.lr_factor != present.lr_factor:
        return f"another optimizer: its first lr_factor was {stored.lr_factor:g}, and this is {present.lr_factor:g}"
    return None


def other_seed(stored: Origin, present: Origin) -> str | None:
    """Say how the seeds differ, if the user has chosen both."""
    if None in (stored.seed, present.seed) or stored.seed == present.seed:
        return None
    return f"another seed: it was {stored.seed}, and is now {present.seed}"


def method_of(step: Any, state: State, args: tuple, loader: Any) -> Method:
    """Describe how `step` updates `state`. A user's own function does not show its optimizer. Collective."""
    layout = layout_of(state)
    settings: dict[str, Any] = {}
    called = {"collator": getattr(source_of(loader), "collate_fn", None)}
    if is_a_function(loader):
        called["data function"] = loader
    with Vote(layout.mesh.world, "fmpt.fit"):
        if isinstance(step, Step):
            settings |= _settings_of(step, state)
            called["loss"] = recipe_of(step).loss_fn
        outlines = {role: dataclasses.asdict(functions.outline_of(function)) for role, function in called.items()}
        settings |= {f"args[{at}]": value for at, value in enumerate(args) if isinstance(value, float)}
    trained = digest(repr(sorted(weight.name for weight in layout.trained)))
    return Method(trained, *layout.mesh.world.all_gather_object([settings, outlines])[0])


def other_function(stored: Method, present: Method, roles: tuple[str, ...] = _ROLES) -> str | None:
    """Say how the user's functions differ, if they do."""
    for role in roles:
        if role in stored.outlines and role in present.outlines:
            before = functions.Outline(**stored.outlines[role])
            now = functions.Outline(**present.outlines[role])
            if cause := functions.difference(before, now):
                return f"another {role}: {cause}"
    return None


def other_method(stored: Method, present: Method, updates: int | None = None, may_stretch: bool = False) -> str | None:
    """Say how two methods differ, if they do.

    Schedules may differ after the first `updates`. If the run's length has changed, a schedule `may_stretch`.
    """
    if stored.trained != present.trained:
        return "other trainable weights"
    names = stored.settings.keys() & present.settings.keys()
    if "optimizer" in names:  # both are of a `Step`
        names = stored.settings.keys() | present.settings.keys()
    for name in sorted(names, key=lambda name: (name != "optimizer", name)):
        before = stored.settings.get(name)
        now = present.settings.get(name)
        if not _is_same_setting(before, now, updates, may_stretch):
            if _is_a_schedule(before) and _is_a_schedule(now):
                return f"another optimizer: {name} follows another schedule"
            return f"another optimizer: {name} was {_shown(before)}, and is now {_shown(now)}"
    return None


def _modules_of(state: State) -> dict[str, dict[str, list[Any]]]:
    """Settings that leave the shapes alone, such as dropout. Of a user's own class, whole numbers may be seeds."""
    found: dict[str, dict[str, set[Any]]] = collections.defaultdict(lambda: collections.defaultdict(set))
    for module in template_of(state).index.modules.values():
        constants = getattr(module, "__constants__", ())
        settings = found[type(module).__name__]
        for name, value in vars(module).items():
            members = list(value.values()) if type(value) is dict else [value]  # PEFT has one for each adapter
            is_a_setting = {*map(type, members)} == {float} or (name in constants and type(value) in (int, str, tuple))
            if is_a_setting and not name.startswith("_"):
                settings[name].add(_plain(value))
    return {kind: {name: sorted(values) for name, values in own.items()} for kind, own in found.items()}


def _other_modules(stored: Mapping[str, Any], present: Mapping[str, Any]) -> str | None:
    if only_one := sorted(stored.keys() ^ present.keys()):
        return f"only one of the two has modules of {listing(only_one, 3)}"
    for kind, settings in stored.items():
        for name in sorted(settings.keys() & present[kind].keys()):
            if settings[name] != present[kind][name]:
                return f"{kind}.{name} was {listing(settings[name], 3)}, and is now {listing(present[kind][name], 3)}"
    return None


def _other_base(stored: Origin, present: Origin, state: State) -> list[str]:
    """List first weights that differ, and not just because they were drawn at random."""
    layout = layout_of(state)
    compared = [name for name in present.weights if name in stored.weights]
    differing = [name for name in compared if stored.weights[name] != present.weights[name]]
    if not differing:
        return []
    never_random = {*stored.pretrained, *_of_norms(state), *_from_files(state, differing)}
    trained = {weight.name for weight in layout.trained}
    # Trainable matrices that are as they were show that the script is seeded.
    drawn = [
        name for name in compared if name in trained and len(layout.named[name].shape) > 1 and present.weights[name]
    ]
    if drawn and set(drawn).isdisjoint(differing):
        never_random |= set(differing) - trained
    return [name for name in differing if name in never_random]


def _of_norms(state: State) -> Iterator[str]:
    """Name the weights that every initialiser sets to a constant. Some draw the gain of a BatchNorm."""
    for prefix, module in template_of(state).index.modules.items():
        if isinstance(module, nn.LayerNorm) or type(module).__name__.endswith("RMSNorm"):
            yield f"{prefix}.weight"
        if isinstance(module, NORMS):
            yield f"{prefix}.bias"


def _from_files(state: State, names: list[str]) -> list[str]:
    """List those of `names` whose first values are in the files that the model was loaded from. Collective."""
    given = static_of(state).given
    return sorted(in_a_source(state, {name: given[name] for name in names if name in given}))


def _some_of(names: list[str]) -> list[str]:
    return names[:: max(math.ceil(len(names) / _SAMPLED_WEIGHTS), 1)]


def _settings_of(step: Step, state: State) -> dict[str, Any]:
    recipe = recipe_of(step)
    parts = assign(recipe.optimizer, template_of(state)).parts
    settings: dict[str, Any] = {"optimizer": " and ".join(optimizer.name for optimizer, _ in parts)}
    for number, (optimizer, names) in enumerate(parts):
        suffix = f" of optimizer {number + 1}" if number else ""
        for key, value in _settings_by_weight(optimizer, sorted(names), state):
            settings[key + suffix] = value
        if number:
            settings[f"the weights{suffix}"] = f"{len(names)} with the checksum {digest(repr(sorted(names)))}"
    for transform in recipe.transforms:
        if transform.adjust is not None or transform.name == "ema":  # clipping has `adjust`
            settings |= {f"{transform.name}'s {key}": _sampled(value, {}) for key, value in transform.settings.items()}
    return settings


def _settings_by_weight(optimizer: Optimizer, names: list[str], state: State) -> Iterator[tuple[str, Any]]:
    """A setting that differs by weight is listed wherever it changes from one weight to the next."""
    known: dict[int, Any] = {}
    for key, setting in optimizer.all_settings.items():
        if not has_one_by_weight(key, setting):
            yield key, _sampled(setting, known)
            continue
        last = None
        for name in names:
            value = _sampled(by_weight(key, setting, layout_of(state).named[name]), known)
            if value != last:
                yield (key if last is None else f"{key} from {name} on"), value
            last = value


def _sampled(setting: Any, known: dict[int, Any]) -> Any:
    """Give a setting as JSON. `known` has the schedules that were sampled before, by their ids."""
    if type(setting) in (tuple, list):
        return [_sampled(member, known) for member in setting]
    if not callable(setting):
        return _constant(setting)
    if id(setting) not in known:
        values = []
        for number in _STEPS:
            try:
                values.append(_constant(at_step(setting, number)))
            except Exception:  # a schedule need not be defined beyond its run
                break
        known[id(setting)] = setting, {"at": values}
    return known[id(setting)][1]


def _constant(value: Any) -> Any:
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, int | float) and math.isfinite(value):
        return float(f"{value:.10g}")
    return _plain(value)


def _plain(value: Any) -> str:
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def _is_a_schedule(setting: Any) -> bool:
    return isinstance(setting, dict)


def _is_same_setting(before: Any, now: Any, updates: int | None, may_stretch: bool) -> bool:
    if isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        return all(_is_same_setting(*pair, updates, may_stretch) for pair in zip(before, now, strict=True))
    if not _is_a_schedule(before) or not _is_a_schedule(now):
        return before == now
    pairs = zip(_STEPS, before["at"], now["at"], strict=False)
    if all(first == second for number, first, second in pairs if updates is None or number < updates):
        return True
    return may_stretch and math.isclose(_peak(before["at"]), _peak(now["at"]), rel_tol=_SAME_PEAK)


def _peak(values: list[Any]) -> float:
    """Give the value at which a schedule first stops rising."""
    peak = -math.inf
    for value in values:
        if not isinstance(value, float) or value < peak:
            break
        peak = value
    return peak


def _shown(setting: Any) -> str:
    if _is_a_schedule(setting):
        return "a schedule"
    if isinstance(setting, list):
        return f"({', '.join(map(_shown, setting))})"
    if setting is None:
        return "not set"
    return f"{setting:g}" if isinstance(setting, float) else str(setting)
