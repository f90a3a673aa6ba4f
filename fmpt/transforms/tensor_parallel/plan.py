"""Tensor-parallel plans: the role of each layer, and the splits and pairs that follow from the roles.

The user's plan wins, then ours, then the model's own.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from fmpt._compat import has_hooks, own_children
from fmpt.errors import ConfigError, listing
from fmpt.model.blocks import is_layer, matches, no_match
from fmpt.model.huggingface import adapters
from fmpt.model.huggingface import layers as their_layers
from fmpt.model.index import ModelIndex, dotted
from fmpt.sharding.collectives.summa import ACROSS, DOWN
from fmpt.sharding.comm.mesh import Mesh, divisors
from fmpt.sharding.layout.split import Cut, Split
from fmpt.transforms.tensor_parallel.pairs import Pair, out_dim

_HEADS = ("num_heads", "n_heads", "n_head", "nhead", "heads", "num_attention_heads")
_HEAD_WIDTHS = ("head_dim", "head_size", "d_head", "dim_head", "attention_head_size")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_kv_head")
_HEAD_NORMS = ("q_norm", "k_norm")


class Role(NamedTuple):
    """How a plan wants one layer to be split."""

    kind: str  # "column", "row", "whole" or "replicate"
    sections: int = 0  # of a fused column layer; 0 where nobody has said
    by_token: bool = False
    given: bool = False  # by the user, who must be told if it cannot be honoured


def parse_plan(plan: Mapping[str, str] | None) -> dict[str, Role]:
    """Turn the user's plan into a role for each pattern."""
    if plan is None:
        return {}
    if not isinstance(plan, Mapping) or not all(isinstance(pattern, str) for pattern in plan):
        raise ConfigError(
            'plan maps patterns of layer names to roles, such as {"mlp.up": "column", "mlp.down": "row"}.'
        )
    return {pattern: _role(pattern, word)._replace(given=True) for pattern, word in plan.items()}


def _role(pattern: str, word: object) -> Role:
    ours = their_layers.THEIR_ROLES.get(str(word), str(word))
    found = re.fullmatch(r"(row|whole|replicate)|column(?::([1-9]\d*))?", ours)
    if not found:
        raise ConfigError(
            f'plan[{pattern!r}] is {word!r}. Use "column", "column:N" if fused, "row", "whole" or "replicate".'
        )
    return Role(found[1] or "column", int(found[2] or 0))


def layer_roles(index: ModelIndex, plan: Mapping[str, Role]) -> dict[str, Role]:
    """Choose the role of every layer."""
    layers = {name: Role("whole") for name, module in index.modules.items() if is_layer(module)}
    theirs = their_layers.own_plan(index.modules.values())
    for name in layers:
        prefix, _, key = name.rpartition(".")
        parent = index.modules.get(prefix)
        by_token = their_layers.treats_tokens_alone(parent)
        own_word = _first_match(name, theirs)
        if known := their_layers.known_role(parent, key):
            layers[name] = _role(name, known)._replace(by_token=by_token)
        elif isinstance(own_word, str) and own_word in their_layers.THEIR_ROLES:
            layers[name] = _role(name, own_word)._replace(sections=1, by_token=by_token)
    for pattern, role in plan.items():
        named = [name for name in layers if matches(name, pattern)]
        if not named:
            raise no_match("plan", pattern, layers)
        layers |= dict.fromkeys(named, role)
    return layers


def _first_match(name: str, plan: Mapping[str, object]) -> object:
    for pattern, word in plan.items():
        if matches(name, pattern):
            return word
    return None


def splits_and_pairs(
    index: ModelIndex, roles: Mapping[str, Role], mesh: Mesh
) -> tuple[dict[str, Split], tuple[Pair, ...]]:
    """Work out how each parameter is split, and between which layers activations stay split."""
    pairs = _pairs(index, roles, mesh)
    return _splits(index, roles, pairs, mesh), pairs


def _pairs(index: ModelIndex, roles: Mapping[str, Role], mesh: Mesh) -> tuple[Pair, ...]:
    uses = Counter(map(id, index.weights.values()))
    pairs = []
    needs_all_heads = any(map(adapters.reaches_into_attention, index.roots.values()))
    for parent, columns, row in _candidates(roles):
        members = [*columns, row]
        obstacle = _obstacle(index, roles, parent, members, uses)
        if needs_all_heads and not roles[row].by_token:
            obstacle = "the adapter brings keys and values for all heads"
        found = obstacle or _pair(index, roles, parent, columns, row, mesh)
        if isinstance(found, Pair):
            pairs.append(found)
        elif any(roles[name].given for name in members):
            raise ConfigError(f'plan cannot pair {listing(members)}: {found}. Give these layers the role "whole".')
    return tuple(pairs)


def _splits(index: ModelIndex, roles: Mapping[str, Role], pairs: tuple[Pair, ...], mesh: Mesh) -> dict[str, Split]:
    """Split a tied weight as the first of its layers says. Those that the user has named come first."""
    paired: set[str] = set()
    for pair in pairs:
        paired.update(pair.columns)
    by_tensor: dict[int, Split] = {}
    settled: set[int] = set()
    for name in sorted(roles, key=lambda name: not roles[name].given):
        layer: Any = index.modules[name]
        if id(layer.weight) in settled:
            continue
        settled.add(id(layer.weight))
        role = roles[name]
        if role.kind == "column" and name not in paired:
            role = Role("whole")
        cuts = _cuts(layer, role, mesh)
        if cuts:
            by_tensor[id(index.weights[dotted(name, "weight")])] = cuts
        if name in paired and layer.bias is not None:
            by_tensor[id(index.weights[dotted(name, "bias")])] = (cuts[-1]._replace(dim=0),)
    splits = {}
    for name, weight in index.weights.items():
        if id(weight) in by_tensor:
            splits[name] = by_tensor[id(weight)]
    return splits


def _cuts(layer: Any, role: Role, mesh: Mesh) -> Split:
    rows, columns = mesh.grid
    out = out_dim(layer)
    outputs = _output_features(layer)
    inputs = _input_features(layer)
    sections = max(role.sections, 1)
    if role.kind == "replicate" or not layer.weight.numel():
        return ()
    by_outputs = Cut(out, ACROSS, columns, (outputs // sections,) * sections)
    if rows > 1:
        return Cut(1 - out, DOWN, rows, (inputs,)), by_outputs
    if role.kind == "row" or (role.kind == "whole" and outputs < columns <= inputs):
        return (Cut(1 - out, ACROSS, columns, (inputs,)),)
    return (by_outputs,)


def _candidates(roles: Mapping[str, Role]) -> Iterator[tuple[str, tuple[str, ...], str]]:
    """Give each possible pair, as its parent, its column layers and its row layer.

    A parent's only row layer goes with all its column layers. Of several, each goes with those before it.
    """
    families: dict[str, list[str]] = {}
    for name, role in roles.items():
        if role.kind in ("column", "row"):
            families.setdefault(name.rpartition(".")[0], []).append(name)
    for parent, names in families.items():
        kinds = [roles[name].kind for name in names]
        if kinds.count("row") == 1:
            names.sort(key=lambda name: roles[name].kind == "row")
        columns: list[str] = []
        for name in names:
            if roles[name].kind == "column":
                columns.append(name)
            elif columns:
                yield parent, tuple(columns), name
                columns = []


def _obstacle(
    index: ModelIndex, roles: Mapping[str, Role], parent: str, members: list[str], uses: Counter
) -> str | None:
    for name in members:
        if not is_plain(index.modules[name]):
            return f"{name} has a forward or hooks of its own"
        if any(uses[id(weight)] > 1 for weight in index.modules[name].parameters()):
            return f"{name} is tied to another layer"
    if not all(roles[name].given for name in members):
        # A plan that was not written for this very model must account for every weight that could lie between.
        known = {name.rpartition(".")[2] for name in members} | set(_HEAD_NORMS)
        for name, _ in index.modules[parent].named_parameters():
            if name.partition(".")[0] not in known:
                return f"{dotted(parent, name)} may lie between them"
    return None


def is_plain(module: nn.Module) -> bool:
    """Tell whether the module does nothing but its product, so that a pair may replace its forward."""
    if "forward" in vars(module) or has_hooks(module):
        return False
    return only_multiplies(module)


def only_multiplies(module: nn.Module) -> bool:
    """Tell whether the module's class has the forward of a `Linear` or a `Conv1D`."""
    return type(module).forward is nn.Linear.forward or their_layers.is_conv1d(module)


def _pair(
    index: ModelIndex, roles: Mapping[str, Role], parent: str, columns: tuple[str, ...], row: str, mesh: Mesh
) -> Pair | str:
    """Make the pair, or say why there is none."""
    module = index.modules[parent]
    _, ranks = mesh.grid
    width = _input_features(index.modules[row])
    first_outputs = _output_features(index.modules[columns[0]])
    if len(columns) == 1 and first_outputs != width and not roles[columns[0]].sections:
        raise ConfigError(
            f"{columns[0]} gives {first_outputs} features and {row} takes {width}, so it is fused. Give it the "
            'role "column:N" if N equal parts follow each other (3 for QKV), or "column:1" if they alternate.'
        )
    counts = {key: value for key, value in vars(module).items() if type(value) is int and value > 0}
    heads = _head_count(counts, width)
    if heads % ranks:
        raise _heads_do_not_divide(parent, heads, mesh)

    unit = width // heads if heads else 1  # the features that must stay on one rank
    uneven: dict[str, float] = {}  # the column layers whose units do not divide, and how many each has
    for name in columns:
        units = _output_features(index.modules[name]) / max(roles[name].sections, 1) / unit
        if units % ranks:
            uneven[name] = units
    grouped = "num_key_value_groups" in counts and all(units.is_integer() for units in uneven.values())
    if width % ranks or (uneven and not grouped):
        return f"their features or heads do not divide by {ranks}"

    shared = []
    for key in _HEAD_NORMS:
        norm = own_children(module).get(key)
        if norm is None:
            continue
        if any(weight.shape != (unit,) for weight in norm.parameters()):
            return "a norm between them spans all heads"
        shared.append(dotted(parent, key))

    return Pair(
        parent,
        columns,
        row,
        by_token=not heads and all(roles[name].by_token for name in columns),
        shared=tuple(shared),
        attributes=_attributes_on_one_rank(counts, heads, ranks, has_few_heads=bool(uneven)),
        few_heads=tuple((name, int(units), heads) for name, units in uneven.items()),
    )


def _input_features(layer: Any) -> int:
    return layer.weight.shape[1 - out_dim(layer)]


def _output_features(layer: Any) -> int:
    return layer.weight.shape[out_dim(layer)]


def _head_count(counts: Mapping[str, int], width: int) -> int:
    """Read the number of attention heads from a module's attributes. It is 0 if they do not tell."""
    for key in _HEADS:
        if key in counts:
            return counts[key]
    for key in _HEAD_WIDTHS:
        if key in counts:
            return width // counts[key]
    return 0


def _heads_do_not_divide(parent: str, heads: int, mesh: Mesh) -> ConfigError:
    rows, _ = mesh.grid
    sizes = [size for size in divisors(heads) if size > 1]
    if rows > 1:
        sizes = [size**2 for size in sizes]
    use = f"Use tp={listing(sizes)}, or" if sizes else "Please"
    return ConfigError(
        f"tp={mesh.tp} cannot split the {heads} attention heads of {parent}. {use} give its layers the role "
        '"whole" in plan=.'
    )


def _attributes_on_one_rank(
    counts: Mapping[str, int], heads: int, ranks: int, has_few_heads: bool
) -> tuple[tuple[str, int], ...]:
    attributes = {}
    for key in (*_HEADS, *_KV_HEADS, "split_size"):
        if heads and key in counts:
            attributes[key] = counts[key] // ranks
    if has_few_heads:  # each query head then gets its own copy of its key and value head
        attributes["num_key_value_groups"] = 1
        for key in _KV_HEADS:
            if key in counts:
                attributes[key] = heads // ranks
    return tuple(attributes.items())
