"""Which frozen weights a checkpoint stores, and the check of those that it leaves to `like`."""

from pathlib import Path
from typing import Any, NamedTuple

from fmpt.checkpoint import base
from fmpt.checkpoint.whole import changed_weights
from fmpt.errors import CheckpointError, listing
from fmpt.pretrained import holdings
from fmpt.sharding.comm.vote import Vote
from fmpt.sharding.layout.originals import Fingerprints, FrozenWeights
from fmpt.state import State, frozen_of, layout_of, static_of, template_of


def describe(state: State, weights: FrozenWeights, frozen: bool | None) -> dict[str, Any]:
    """Give the manifest's entries for the frozen `weights` of `state`, under `save(frozen=)`. Collective."""
    fingerprints = weights.fingerprints()
    left_out: set[str] = set()
    if frozen is False:
        left_out = fingerprints.keys() - changed_weights(state, weights)
    elif frozen is None and _is_mostly_frozen(state):
        left_out = in_a_source(state, {name: both.exact for name, both in fingerprints.items()})
    return {
        "frozen": {name: _text(both.exact) for name, both in fingerprints.items() if name not in left_out},
        "left_out": {name: list(map(_text, both)) for name, both in fingerprints.items() if name in left_out},
    }


def _text(fingerprint: int) -> str:
    return f"{fingerprint:016x}"


def _is_mostly_frozen(state: State) -> bool:
    """Otherwise a checkpoint that needs no other file is worth the little that it costs."""
    layout = layout_of(state)
    trained = sum(weight.size.numel() for weight in layout.trained)
    total = sum(weight.size.numel() for weight in layout.weights)
    return 2 * trained < total


def in_a_source(state: State, fingerprints: dict[str, int]) -> set[str]:
    """Name the weights that the model's own files hold with these `fingerprints`.

    Collective: the ranks share out the reading.
    """
    static = static_of(state)
    layout = layout_of(state)
    world = layout.mesh.world
    missing = sorted(fingerprints)[world.rank :: world.size]
    with Vote(world, "a look at the files that the model came from"):
        for source in holdings.sources_of(static.template, static.weights):
            if missing:
                held = holdings.holdings(static.template, source, missing, layout.device)
                missing = [name for name in missing if fingerprints[name] not in held.get(name, ())]
    return fingerprints.keys() - set(world.union(missing))


class ToLoad(NamedTuple):
    """The frozen weights whose values a checkpoint has."""

    other: set[str]  # than those of `like`
    same: set[str]  # which the loaded state can share with it


def to_load(found: Path, body: dict[str, Any], like: State) -> ToLoad:
    """Compare the frozen weights with those of `like`. Raise unless it has the ones that were left out. Collective."""
    if isinstance(body["frozen"], bool):  # format 1 has all or none
        if body["frozen"]:
            return ToLoad(body["weights"].keys() - set(body["trained"]), set())
        if "base" in body:
            _require_none(base.other_than_sketched(body["base"], like), found, like)
        return ToLoad(set(), set())
    present = frozen_of(like).fingerprints()
    differing = [name for name, saved in body["left_out"].items() if not _is_same_base(saved, present[name])]
    _require_none(differing, found, like)
    same = {name for name, saved in body["frozen"].items() if saved == _text(present[name].exact)}
    return ToLoad(body["frozen"].keys() - same, same)


def _is_same_base(saved: list[str], present: Fingerprints) -> bool:
    """A base that one run was given exactly and the other already rounded is the same."""
    exact, rounded = (int(text, 16) for text in saved)
    return exact in present or rounded == present.exact


def _require_none(differing: list[str], found: Path, like: State) -> None:
    if not differing:
        return
    remedy = "Make the state from the model or the weights= that its run started from, in the same dtype."
    if not holdings.sources_of(template_of(like), static_of(like).weights):
        remedy += " If those weights are drawn at random, seed them alike."
    raise CheckpointError(
        f"{found} was trained on another base: the frozen weights {listing(differing, 3)} differ, and it does not "
        f"store them. {remedy}"
    )
