"""Expert parallelism: each data rank holds some of a layer's experts, and tokens travel to them and back."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fmpt.errors import MOST_RANKS, ConfigError, invalid, listing, require_count
from fmpt.experts import layer
from fmpt.experts.find import Experts, factors_of, find_experts
from fmpt.experts.weight import ExpertWeight
from fmpt.model.binding import Binding
from fmpt.model.blocks import without_numbers
from fmpt.model.huggingface import experts as theirs
from fmpt.model.index import ModelIndex, dotted
from fmpt.model.runnable import Prepare
from fmpt.sharding.comm.mesh import Mesh, divisors
from fmpt.sharding.layout.layout import Layout, Policy
from fmpt.sharding.layout.split import EXPERTS, Cut
from fmpt.step.call import current
from fmpt.step.transform import Bind, Context, MakePolicy, RunInContext, Transform, tell
from fmpt.transforms import Depth

_FETCHED = (
    "ep fetches {} from other ranks, since the model or the loss uses it other than in a plain product. The result is "
    "right, but weights travel where tokens could."
)


def expert_parallel(mesh: DeviceMesh | int, experts: str | Sequence[str] | None = None) -> Transform:
    """Spread each layer's experts over the "ep" dimension of `mesh`, or over groups of that many data ranks.

    Each rank keeps its own rows, and no token is dropped. `experts` has patterns for the lists of experts, or for the
    modules that hold them as stacks of matrices. By default they are transformers', and those that are so named.
    """
    size = _size(mesh) if isinstance(mesh, DeviceMesh) else mesh
    require_count("ep (or mesh)", size, most=MOST_RANKS)
    patterns = _patterns(experts)

    def layout(inner: MakePolicy, index: ModelIndex | None, policy: Policy) -> Policy:
        policy = replace(policy, mesh=policy.mesh.with_experts(size), experts=patterns)
        if index is not None and size > 1:
            policy = _spread(index, _required(index, patterns), policy)
        return inner(index, policy)

    def context(inner: RunInContext, context: Context) -> None:
        inner(context)
        _tell_what_was_fetched(transform)

    settings: dict[str, Any] = {"size": size}
    if experts is not None:
        settings["experts"] = experts
    hooks: dict[str, Any] = {"layout": layout}
    if size > 1:
        hooks |= {"prepare": _prepare, "bind": _bind, "context": context}
    transform = Transform("expert_parallel", settings=settings, depth=Depth.EXPERT_PARALLEL, **hooks)
    return transform


def _tell_what_was_fetched(transform: Transform) -> None:
    call = current.get()
    dispatcher = call.collectives.dispatcher
    if call.takes_gradients and dispatcher is not None and dispatcher.fetched:
        tell(transform, _FETCHED.format(without_numbers(min(dispatcher.fetched))))


def _patterns(experts: Any) -> tuple[str, ...] | None:
    if experts is None:
        return None
    patterns = [experts] if isinstance(experts, str) else experts
    is_a_list = isinstance(patterns, list | tuple) and bool(patterns)
    if not is_a_list or not all(isinstance(each, str) and each for each in patterns):
        raise invalid("experts", experts, 'a pattern such as "layers.*.moe.experts", or a list of those')
    return tuple(patterns)


def _required(index: ModelIndex, patterns: Sequence[str] | None) -> list[Experts]:
    layers = find_experts(index, patterns)
    if not layers:
        raise ConfigError(
            "ep= found no experts in the model. If it has some, name their list or the module with their weights, as "
            'in fmpt.expert_parallel(2, experts="layers.*.moe.mlps"). Otherwise leave ep out, and use zero=3.'
        )
    return layers


def _spread(index: ModelIndex, layers: Sequence[Experts], policy: Policy) -> Policy:
    """Cut each stack between its experts, and give each expert of a list a home."""
    ranks = policy.mesh.ep
    cuts: dict[int, Cut] = {}  # these three are by the id of a weight, which may have several names
    homes: dict[int, int] = {}
    used_with: dict[int, str] = {}
    for experts in layers:
        _require_equal_parts(experts, policy.mesh)
        for name, cut in _cuts(index, experts, ranks).items():
            cuts[id(index.weights[name])] = cut
            used_with[id(index.weights[name])] = experts.name if experts.fused else name
        for number, matrices in enumerate(experts.matrices):
            for name in matrices:
                homes.setdefault(id(index.weights[name]), number * ranks // experts.number)
                used_with.setdefault(id(index.weights[name]), name)
    keys = {name: id(weight) for name, weight in index.weights.items()}
    splits = dict(policy.splits)
    for name, key in keys.items():
        if key in cuts:
            splits[name] = (*splits.get(name, ()), cuts[key])
    return replace(
        policy,
        splits=splits,
        spread={name: used_with[key] for name, key in keys.items() if key in used_with},
        homes={name: homes[key] for name, key in keys.items() if key in homes},
        dispatches_by_layer=all(experts.fused for experts in layers),
    )


def _require_equal_parts(experts: Experts, mesh: Mesh) -> None:
    ranks = mesh.ep
    if experts.stacks and experts.number % ranks:
        sizes = listing(divisors(experts.number, mesh.summed_ranks))
        raise ConfigError(
            f"ep={ranks} cannot share out the {experts.number} experts of {experts.stacks[0]}. These ranks allow "
            f"ep={sizes}."
        )


def _cuts(index: ModelIndex, experts: Experts, ranks: int) -> dict[str, Cut]:
    names = list(experts.stacks)
    cuts = {}
    if experts.fused is not None:
        module = index.modules[experts.fused.name]
        if bias_key := theirs.bias_key(module, theirs.up_key(module)):
            names.append(dotted(experts.fused.name, bias_key))
        for factors in factors_of(index, experts.fused):
            names.append(factors.a)
            rank = index.weights[factors.b].shape[1] // experts.number
            cuts[factors.b] = Cut(1, EXPERTS, ranks, (experts.number,) * rank)
    return cuts | {name: Cut(0, EXPERTS, ranks, (len(index.weights[name]),)) for name in names}


def _prepare(inner: Prepare, model: Any, layout: Layout) -> Any:
    index = ModelIndex(model)
    spread = layout.policy.spread
    layer.take_over(index, [each for each in find_experts(index) if spread.keys() & set(each.stacks)])
    return inner(model, layout)


def _bind(inner: Bind, binding: Binding, values: Sequence[Tensor] | None) -> list[Tensor]:
    """Have a product with an expert's weight run on the rank that holds it."""
    weights = inner(binding, values)
    for bucket in binding.layout.buckets:
        for weight in bucket.weights if bucket.is_spread else ():
            ExpertWeight.take_over(binding.leaf(weight), binding, weight)
    return weights


def _size(mesh: DeviceMesh) -> int:
    names = list(mesh.mesh_dim_names or ["ep"])
    is_in_order = mesh.mesh.flatten().tolist() == list(range(mesh.size())) and len(names) == mesh.ndim
    if not is_in_order or ("ep" in names and not set(names[names.index("ep") + 1 :]) <= {"cp", "tp"}):
        raise ConfigError(
            'The mesh must hold all ranks in order, with only "cp" and "tp" after "ep". Make it with fmpt.mesh(ep=).'
        )
    if "ep" not in names:
        return 1
    return mesh.shape[names.index("ep")]
