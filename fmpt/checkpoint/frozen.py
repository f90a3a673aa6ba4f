"""Which frozen weights a checkpoint stores, and the check of those that it leaves to `like`."""

from pathlib import Path
from typing import Any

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


def in_a_source(state: State, fingerprints: dict[str, int] | None = None) -> set[str]:
    """Name the weights that the model's own files hold with these `fingerprints`, or as `step.init` took them.

    Collective: the ranks share out the reading.
    """
    static = static_of(state)
    if fingerprints is None:
        fingerprints = dict(static.given)
    layout = layout_of(state)
    world = layout.mesh.world
    missing = sorted(fingerprints)[world.rank :: world.size]
    with Vote(world, "a look at the files that the model came from"):
        for source in holdings.sources_of(static.template, static.weights):
            if missing:
                held = holdings.holdings(static.template, source, missing, layout.device)
                missing = [name for name in missing if fingerprints[name] not in held.get(name, ())]
    return fingerprints.keys() - set(world.union(missing))


def stored_names(body: dict[str, Any]) -> set[str]:
    """Name the frozen weights whose values a checkpoint has."""
    if not isinstance(body["frozen"], bool):
        return set(body["frozen"])
    if body["frozen"]:  # format 1 has all or none
        return body["weights"].keys() - set(body["trained"])
    return set()


def require_same_base(found: Path, body: dict[str, Any], like: State) -> None:
    """Raise unless `like` has the frozen weights that the checkpoint left out. Collective."""
    if "base" in body:
        differing = base.other_than_sketched(body["base"], like)
    else:
        differing = _other_than_left_out(body.get("left_out", {}), like)
    if not differing:
        return
    remedy = "Make the state from the model or the weights= that its run started from, in the same dtype."
    if not holdings.sources_of(template_of(like), static_of(like).weights):
        remedy += " If those weights are drawn at random, seed them alike."
    raise CheckpointError(
        f"{found} was trained on another base: the frozen weights {listing(differing, 3)} differ, and it does not "
        f"store them. {remedy}"
    )


def _other_than_left_out(left_out: dict[str, list[str]], like: State) -> list[str]:
    """A base that one run was given exactly and the other already rounded is the same base."""
    named = layout_of(like).named
    differing = []
    for name, present in frozen_of(like).fingerprints(named[name] for name in left_out).items():
        saved = Fingerprints(*(int(text, 16) for text in left_out[name]))
        if saved.exact not in present and present.exact not in saved:
            differing.append(name)
    return differing
