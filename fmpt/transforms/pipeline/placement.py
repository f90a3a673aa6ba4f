"""Cuts a model's blocks into stages, and says which stages hold each weight. No result depends on these choices."""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import nn

from fmpt.errors import ConfigError, listing
from fmpt.model.blocks import OUTSIDE, Blocks, by_block, find_blocks, matches, no_match
from fmpt.model.huggingface import layers
from fmpt.model.index import ModelIndex

Cuts = Sequence[int | str] | None
_LOOKUP = 0.25  # of the cost of a matrix, since a table has a gradient and an update but no products
_MINOR = 32  # a stack of blocks that is so many times lighter than the heaviest is not staged


class Placement(NamedTuple):
    """Which stage runs each block, and which stages hold each parameter."""

    blocks: dict[str, int]  # in their order, each with its stage
    weights: dict[str, tuple[int, ...]]  # by name. Every stage holds the others.


class _Vocabulary(NamedTuple):
    """Outside the blocks, only these modules are large enough to keep off some stages."""

    tables: dict[str, str]  # each with the block that follows it
    heads: list[str]


def place(index: ModelIndex, stages: int, blocks: Blocks, cuts: Cuts) -> Placement:
    """Cut the blocks into stages, at `cuts` or else by cost, and put each parameter on the stages that use it."""
    names = blocks_to_stage(index, blocks)
    if len(names) < stages:
        raise ConfigError(
            f"pp={stages} needs a block for each stage, and the model has {len(names)}: {listing(names) or 'none'}. "
            "Use fewer stages, or name the blocks with fmpt.pipeline(stages, blocks=...)."
        )
    vocabulary = _vocabulary(index, names)
    if cuts is None:
        starts = _balanced(_costs(index, names, vocabulary), stages)
    else:
        starts = _chosen(names, cuts)
    staged = {name: bisect.bisect_right(starts, at) for at, name in enumerate(names)}
    modules = list(staged.items())
    modules += [(table, staged[block]) for table, block in vocabulary.tables.items()]
    modules += [(head, stages - 1) for head in vocabulary.heads]
    members = by_block(index, dict(modules))
    weights: dict[str, tuple[int, ...]] = {}
    for module, stage in modules:
        for name in members[module]:
            if name in index.weights:
                weights[name] = (*weights.get(name, ()), stage)
    return Placement(staged, weights)


def blocks_to_stage(index: ModelIndex, blocks: Blocks) -> list[str]:
    """List the blocks to cut into stages. Those that the user names come in the order of the patterns."""
    names = list(find_blocks(index, blocks))
    if blocks is None:
        names = _without_minor_stacks(index, names)
    elif isinstance(blocks, list | tuple):
        in_order: list[str] = []
        for wanted in blocks:
            in_order += find_blocks(index, wanted)
        names.sort(key=in_order.index)
    # A module that has several names goes by its first, in the place of its last.
    by_module = {index.modules[name]: name for name in reversed(names)}
    return list(reversed(by_module.values()))


def _without_minor_stacks(index: ModelIndex, blocks: list[str]) -> list[str]:
    stacks: Counter[str] = Counter()
    for name in blocks:
        stacks[_parent(name)] += _size(index.modules[name])
    heaviest = max(stacks.values(), default=0)
    return [name for name in blocks if stacks[_parent(name)] * _MINOR >= heaviest]


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _vocabulary(index: ModelIndex, blocks: list[str]) -> _Vocabulary:
    outside = {_parent(name) for name in by_block(index, blocks)[OUTSIDE]}
    modules = {name: module for name, module in index.modules.items() if name in outside}
    lookups = {name: module for name, module in modules.items() if isinstance(module, nn.Embedding)}
    sizes = layers.output_widths(index.modules.values())
    if not sizes:
        sizes = {max((table.num_embeddings for table in lookups.values()), default=0)}
    tables: dict[str, str] = {}
    waiting: list[str] = []
    for name in index.modules:
        if name in lookups and lookups[name].num_embeddings in sizes:
            waiting.append(name)
        elif name in blocks:
            tables |= dict.fromkeys(waiting, name)
            waiting = []
    if any(hasattr(module, "get_output_embeddings") for module in index.modules.values()):
        named = layers.output_layers(index.modules.values())
        heads = [name for name, module in index.modules.items() if module in named]
        return _Vocabulary(tables, heads)
    sizes -= {table.embedding_dim for table in lookups.values()}
    for name, module in reversed(modules.items()):
        if isinstance(module, nn.Linear) and module.out_features in sizes:
            return _Vocabulary(tables, [name])
    return _Vocabulary(tables, list(tables))  # without a head, the model may multiply by its table


def _costs(index: ModelIndex, blocks: list[str], vocabulary: _Vocabulary) -> list[float]:
    costs: dict[str, float] = {name: _size(index.modules[name]) for name in blocks}
    tables_before: defaultdict[str, nn.ModuleList] = defaultdict(nn.ModuleList)  # in one list, tied tables count once
    for table, block in vocabulary.tables.items():
        tables_before[block].append(index.modules[table])
    for block, tables in tables_before.items():
        costs[block] += _LOOKUP * _size(tables)
    costs[blocks[-1]] += _size(nn.ModuleList(index.modules[head] for head in vocabulary.heads))
    return list(costs.values())


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _balanced(costs: list[float], stages: int) -> list[int]:
    """Choose the first block of each stage but the first.

    From the head backwards, each takes its share of what is left.
    """
    starts = [len(costs)]
    before = [0, *itertools.accumulate(costs)]
    for left in range(stages, 1, -1):
        wanted = before[starts[0]] * (left - 1) / left
        starts.insert(0, _nearest(before, range(left - 1, starts[0]), wanted))
    return starts[:-1]


def _nearest(values: Sequence[float], places: Iterable[int], wanted: float) -> int:
    return min(places, key=lambda at: abs(values[at] - wanted))


def _chosen(blocks: list[str], cuts: Sequence[int | str]) -> list[int]:
    starts = [_place_of(cut, blocks) for cut in cuts]
    if any(first >= second for first, second in itertools.pairwise([0, *starts, len(blocks)])):
        raise ConfigError(
            f"cuts={list(cuts)} leaves a stage without a block. Give the first block of each stage after the first, "
            f"in order, from {blocks[1]} (1) to {blocks[-1]} ({len(blocks) - 1})."
        )
    return starts


def _place_of(cut: int | str, blocks: list[str]) -> int:
    if isinstance(cut, int):
        return cut
    for at, name in enumerate(blocks):
        if matches(name, cut):
            return at
    raise no_match("cuts", cut, blocks, "among the blocks")
