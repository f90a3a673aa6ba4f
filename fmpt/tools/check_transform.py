"""`fmpt.check_transform`: the composition laws, tried on a user's own transform."""

import copy
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fmpt import optim
from fmpt.build import build_step
from fmpt.checkpoint.load import load
from fmpt.checkpoint.save import save
from fmpt.errors import require_kind
from fmpt.report import Report
from fmpt.runtime import rng
from fmpt.sharding.comm.mesh import join
from fmpt.sharding.layout.flat import Flat
from fmpt.sharding.layout.layout import HOST
from fmpt.state import State, layout_of, map_storage
from fmpt.step.contents import contents
from fmpt.step.step import Step
from fmpt.step.transform import Transform
from fmpt.transforms.amp import amp
from fmpt.transforms.clip import clip

Values = dict[str, Tensor]


@dataclass(frozen=True, repr=False, kw_only=True)
class Laws(Report):
    """What `fmpt.check_transform` found: which of the laws are broken."""

    ok: bool
    broken: list[str]


def check_transform(*transforms: Transform) -> Laws:
    """Train a small model with `transforms` under many settings, and report which laws they keep. Collective.

    Run it on several ranks of one machine, as with `fmpt.launch`: on one rank nothing is sharded.
    """
    for transform in transforms:
        require_kind("transforms", transform, Transform, "a fmpt.Transform")
    trial = _Trial(transforms)
    world = join().world
    laws: dict[str, Callable[[], str | None]] = {
        "the order of transforms does not matter": trial.order,
        "a step is pure": trial.purity,
        "donating changes no bit": trial.donation,
        "a skip leaves no mark": trial.skip,
        "the loss scale does not matter": trial.scale,
        "layout and accumulation do not matter": trial.layouts,
        "a run survives resharding and a checkpoint": trial.resharding,
    }
    broken = []
    rows = []
    for law, test in laws.items():
        differences = [difference for difference in world.all_gather_object(test()) if difference]
        if differences:
            broken.append(law)
            rows.append((law, f"BROKEN: {differences[0]}"))
        else:
            rows.append((law, "holds"))
    title = f"Laws for {', '.join(map(repr, transforms))} on {world.size} rank(s)"
    return Laws(title, (), rows, ok=not broken, broken=broken)


def _loss(model: nn.Module, x: Tensor) -> Tensor:
    return (model(x).float() - x.sin()).square().mean()


def _values(state: State) -> Values:
    """All of a state, whole, whatever its layout."""
    found: Values = {}
    for path, item in contents(state).items():
        if isinstance(item, Flat):
            for bucket in item.layout.trainable:
                for weight, values in item.full_tensors(bucket):
                    found[f"{path}/{weight.name}"] = values.cpu().clone()
        elif path != "opt_state/count":  # its order is the layout's
            found[path] = item.cpu().clone()
    return found


def _differs(got: Values, want: Values, tolerance: float = 0, but: tuple[str, ...] = ()) -> str | None:
    for path, values in want.items():
        if path.startswith(but):
            continue
        distance = (got[path].double() - values.double()).norm()
        if not distance <= tolerance * values.double().norm():  # a NaN differs too
            return f"{path} differs"
    return None


class _Trial:
    """Each law gives a difference that it found, or None."""

    def __init__(self, transforms: tuple[Transform, ...]) -> None:
        self.transforms = transforms
        with rng.borrowed(HOST) as seed:
            seed(0)
            self.model = nn.Sequential(
                nn.Linear(7, 33), nn.LayerNorm(33), nn.Linear(33, 33), nn.Tanh(), nn.Linear(33, 7)
            )
            self.batches = list(torch.randn(4, 11, 7))
        self.plain = self.result(self.build())

    def build(self, *others: Transform, **keywords: Any) -> Step:
        """Build a step that has the user's transforms."""
        return build_step(_loss, *self.transforms, *others, optimizer=optim.sgd(0.1, momentum=0.9), **keywords)

    def run(self, step: Step, state: State | None = None, batches: slice = slice(None)) -> State:
        """Train on some of the batches, from `state` or from the start."""
        state = state or step.init(self.model, seed=0)
        for batch in self.batches[batches]:
            state, _ = step(state, step.shard(batch))
        return state

    def result(self, step: Step) -> Values:
        """Give all values of the state after a whole run."""
        return _values(self.run(step))

    def order(self) -> str | None:
        """Give the transforms forwards and backwards."""
        clipping = replace(clip(0.1), name="fmpt.clip")  # the user's own may be called "clip"
        backwards = build_step(_loss, clipping, *self.transforms[::-1], optimizer=optim.sgd(0.1, momentum=0.9))
        return _differs(self.result(backwards), self.result(self.build(clipping)))

    def purity(self) -> str | None:
        """Run from a state and from its copy. The state must stay as it was, and the results must be equal."""
        step = self.build(zero=3)
        state = self.run(step)
        before = _values(state)
        first = _values(self.run(step, state))
        if difference := _differs(_values(state), before):
            return difference
        second = _values(self.run(step, map_storage(torch.clone, state)))
        return _differs(second, first)

    def donation(self) -> str | None:
        """Run with and without donating."""
        donating = self.result(self.build(zero=2, donate=True))
        keeping = self.result(self.build(zero=2, donate=False))
        return _differs(donating, keeping)

    def skip(self) -> str | None:
        """Take a step on a batch of NaNs."""
        step = self.build(zero=3, donate=True)
        state = self.run(step)
        before = _values(state)
        after, _ = step(copy.deepcopy(state), step.shard(self.batches[0] * torch.nan))
        return _differs(_values(after), before, but=("scaler", "calls", "rng"))

    def scale(self) -> str | None:
        """Run at two loss scales."""
        low = self.result(self.build(amp=amp("bf16", loss_scale=1)))
        high = self.result(self.build(amp=amp("bf16", loss_scale=1024)))
        return _differs(high, low, 1e-4, but=("scaler",))

    def layouts(self) -> str | None:
        """Run at each ZeRO level, and with tensor parallelism."""
        tp = 1 if join().ranks % 2 else 2
        settings: list[dict[str, Any]] = [
            {"zero": 1, "accum": 3},
            {"zero": 2, "offload": True},
            {"zero": 3, "remat": True},
            {"tp": tp},
        ]
        differences = []
        for keywords in settings:  # every rank runs them all, since only some may see a difference
            if difference := _differs(self.result(self.build(**keywords)), self.plain, 1e-4):
                differences.append(f"{difference} with {keywords}")
        return next(iter(differences), None)

    def resharding(self) -> str | None:
        """Change the ZeRO level twice in a run, the second time through a checkpoint."""
        first = self.build(zero=3)
        second = self.build(zero=0)
        third = self.build(zero=2)
        state = self.run(first, batches=slice(2))
        state = self.run(second, second.init(state), slice(2, 3))
        world = layout_of(state).mesh.world
        own_folder = tempfile.mkdtemp() if world.rank == 0 else None
        folder = world.all_gather_object(own_folder)[0]
        try:
            state = load(save(state, folder), like=third.init(self.model))
        finally:
            if world.rank == 0:
                shutil.rmtree(folder)
        return _differs(_values(self.run(third, state, slice(3, 4))), self.plain, 1e-4)
