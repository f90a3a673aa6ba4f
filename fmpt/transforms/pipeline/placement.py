"""Cuts a model's blocks into stages, and says which stages hold each weight. No result depends on these choices."""

import itertools
from collections import Counter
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
    blocks: dict[str, int]  # in their order, each with its stage
    weights: dict[str, tuple[int, ...]]  # by name. Every stage holds the others.


class _Vocabulary(NamedTuple):
    """Outside the blocks, only these modules are large enough to keep off some stages."""

    tables: dict[str, str]  # each with the block that follows it
    heads: list[str]


def place(index: ModelIndex, stages: int, blocks: Blocks, cuts: Cuts) -> Placement:
    names = blocks_to_stage(index, blocks)
    if len(names) < stages:
        raise ConfigError(
            f"pp={stages} needs a block for each stage, and the model has {len(names)}: {listing(names) or 'none'}. "
            "Use fewer stages, or name the blocks with fmpt.pipeline(stages, blocks=...)."
        )
    vocabulary = _vocabulary(index, names)
    starts = _balanced(_costs(index, names, vocabulary), stages) if cuts is None else _chosen(names, cuts)
    staged = {name: sum(start <= at for start in starts) for at, name in enumerate(names)}
    modules = [*staged.items(), *((table, staged[block]) for table, block in vocabulary.tables.items())]
    modules += [(head, stages - 1) for head in vocabulary.heads]
    members = by_block(index, dict(modules))
    weights: dict[str, tuple[int, ...]] = {}
    for module, stage in modules:
        for name in filter(index.weights.__contains__, members[module]):
            weights[name] = *weights.get(name, ()), stage
    return Placement(staged, weights)


def blocks_to_stage(index: ModelIndex, blocks: Blocks) -> list[str]:
    """Those that the user names come in the order of the patterns."""
    names = list(find_blocks(index, blocks))
    if blocks is None:
        stacks: Counter[str] = Counter()
        for name in names:
            stacks[name.rpartition(".")[0]] += _size(index.modules[name])
        names = [name for name in names if stacks[name.rpartition(".")[0]] * _MINOR >= max(stacks.values())]
    elif isinstance(blocks, list | tuple):
        in_order = [name for wanted in blocks for name in find_blocks(index, wanted)]
        names.sort(key=in_order.index)
    return list({index.modules[name]: name for name in reversed(names)}.values())[::-1]


def _vocabulary(index: ModelIndex, blocks: list[str]) -> _Vocabulary:
    outside = {name.rpartition(".")[0] for name in by_block(index, blocks)[OUTSIDE]}
    modules = {name: module for name, module in index.modules.items() if name in outside}
    lookups = {name: module for name, module in modules.items() if isinstance(module, nn.Embedding)}
    sizes = layers.output_widths(index.modules.values())
    sizes = sizes or {max((table.num_embeddings for table in lookups.values()), default=0)}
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
        return _Vocabulary(tables, [name for name, module in index.modules.items() if module in named])
    sizes -= {table.embedding_dim for table in lookups.values()}
    heads = [name for name, module in modules.items() if isinstance(module, nn.Linear) and module.out_features in sizes]
    return _Vocabulary(tables, heads[-1:] or list(tables))  # without a head, the model may multiply by its table


def _costs(index: ModelIndex, blocks: list[str], vocabulary: _Vocabulary) -> list[float]:
    costs: dict[str, float] = {name: _size(index.modules[name]) for name in blocks}
    for block in set(vocabulary.tables.values()):
        tables = nn.ModuleList(index.modules[table] for table, after in vocabulary.tables.items() if after == block)
        costs[block] += _LOOKUP * _size(tables)
    costs[blocks[-1]] += _size(nn.ModuleList(index.modules[head] for head in vocabulary.heads))
    return list(costs.values())


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _balanced(costs: list[float], stages: int) -> list[int]:
    """The first block of each stage but the first. From the head backwards, each takes its share of what is left."""
    starts, before = [len(costs)], [0, *itertools.accumulate(costs)]
    for left in range(stages, 1, -1):
        wanted = before[starts[0]] * (left - 1) / left
        starts.insert(0, _nearest(before, range(left - 1, starts[0]), wanted))
    return starts[:-1]


def _nearest(values: Sequence[float], places: Iterable[int], wanted: float) -> int:
    return min(places, key=lambda at: abs(values[at] - wanted))


def _chosen(blocks: list[str], cuts: Sequence[int | str]) -> list[int]:
    starts = []
    for cut in cuts:
        found = [cut] if isinstance(cut, int) else [at for at, name in enumerate(blocks) if matches(name, cut)]
        if not found:
            raise no_match("cuts", cut, blocks, "among the blocks")
        starts.append(found[0])
    if any(first >= second for first, second in itertools.pairwise([0, *starts, len(blocks)])):
        raise ConfigError(
            f"cuts={list(cuts)} leaves a stage without a block. Give the first block of each stage after the first, "
            f"in order, from {blocks[1]} (1) to {blocks[-1]} ({len(blocks) - 1})."
        )
    return starts
