"""`fmpt.plan`: the settings that could train a model, and which of them fit, worked out without any weights."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from fmpt import optim
from fmpt.build import ADAMW, build_step
from fmpt.errors import (
    MOST_RANKS,
    ConfigError,
    invalid,
    listing,
    require_count,
    require_flag,
    require_function,
    require_number,
    require_size,
)
from fmpt.experts.find import find_experts
from fmpt.model.bitsandbytes import as_ordinary
from fmpt.model.template import Template
from fmpt.optim import slots
from fmpt.optim.protocol import require_optimizer
from fmpt.report import Report, size_text
from fmpt.sharding.comm.devices import compute_device
from fmpt.sharding.comm.mesh import Mesh, divisors
from fmpt.sharding.layout.bucketing import pack
from fmpt.sharding.layout.layout import Layout, Policy
from fmpt.step.step import recipe_of
from fmpt.step.transform import Transform
from fmpt.tools import activations, cost
from fmpt.tools.choices import ROUTED, Tracer, Way, expert_counts, stage_counts, zero_levels
from fmpt.tools.cost import Cluster, Costs, Setting
from fmpt.tools.timeline import Pass
from fmpt.transforms.pipeline.placement import blocks_to_stage

_SHOWN = 16  # rows


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Plan(Report):
    """What `fmpt.plan` found: the cost of each setting, and the best."""

    settings: list[Setting]  # the fastest first
    best: dict[str, Any] | None  # the keywords of the first that fits


def plan(
    model: Any,
    ranks: int = 1,
    memory: float | str | None = None,
    batch: Any = None,
    *,
    loss_fn: Callable[..., Any] | None = None,
    amp: str | None = "bf16",
    optimizer: optim.Optimizer = ADAMW,
    fuse: bool | None = None,
    unpad: bool | Transform | None = None,
    compact: bool | Transform = False,
    quantize: str | Transform | None = None,
    accum: int = 1,
    per_machine: int | None = None,
    bandwidths: Sequence[float | str] | None = None,
    flops: float = 4e14,
    ema: bool = False,
) -> Plan:
    """Give a rank's peak bytes under each setting, and the cheapest that fits.

    It tries each ZeRO level, `offload` and for a mixture `ep`, and with a `batch` also `remat`, `tile`, and each
    `tp` and `cp` that the model allows.

    `model` may be on the meta device. `memory` is a rank's, in bytes or as "80GiB". `batch` is one microbatch of one
    rank, of which only shapes are read; without it activations are left out. All settings donate, and have the
    keywords from `fuse` to `accum` as given. For `unpad` the mask is read too. For `fuse`, all positions have labels.
    `ema` counts the moving average of `fmpt.ema` too.

    With the ranks `per_machine` and two `bandwidths`, it adds pipelines and sharding within groups, and ranks all by
    a model of a step's time. Those are the bytes a second from a rank to its own machine, and from a machine to the
    others. `flops` is what a rank achieves a second. Ranks that share rows, under `pp`, `tp` or `cp`, take the
    microbatches of all of them.
    """
    require_count("ranks", ranks, most=MOST_RANKS)
    require_count("accum", accum)
    require_flag("ema", ema)
    require_optimizer(optimizer)
    if loss_fn is not None:
        require_function("loss_fn", loss_fn, "a model and a batch")
    limit = None if memory is None else require_size("memory", memory)
    cluster = _cluster(ranks, per_machine, bandwidths, flops)
    template = Template.of(as_ordinary(model))
    loss_fn = loss_fn or activations.any_loss
    given: dict[str, Any] = {"fuse": fuse, "unpad": unpad, "quantize": quantize}
    given = {name: value for name, value in given.items() if value is not None}
    if compact is not False:
        given["compact"] = compact
    ways = with_ep = [Way(1, 1, {"remat": False}, Pass(), Pass())]
    remarks = ["Activations and arithmetic are not counted: pass batch=."]
    if batch is not None:
        tracer = Tracer(template, batch, loss_fn, {"amp": amp, **given})
        ways = tracer.ways(ranks, cluster)
        remarks = tracer.remarks
        if ranks > 1 and find_experts(template.index):
            with_ep = Tracer(template, batch, loss_fn, tracer.keywords, ROUTED).ways(ranks, cluster)
            remarks.append("Each expert is taken to get as many tokens as the others.")

    assignment = slots.assign(optimizer, template)
    kept = cost.Slots(assignment.slots, ema)
    settings = []
    grids = sorted({way.tp for way in ways})
    for zero, layout in _layouts(template, ranks, cluster, grids, assignment.groups, {"amp": amp, **given}):
        costs = Costs(layout, kept, cluster)
        mesh = layout.mesh
        for way in with_ep if mesh.ep > 1 else ways:
            if way.tp == mesh.tp and mesh.shards % way.cp == 0:
                spread = {"zero": zero, **_sizes(mesh, way, accum)}
                keywords = {"amp": amp, **spread, **way.savings, "offload": layout.policy.offload}
                traced = way.traced if mesh.stages == 1 else way.in_a_pipeline
                settings.append(costs.estimate({**keywords, "donate": True, **given}, traced))
    settings.sort(key=_expense)
    count = sum(weight.size.numel() for weight in layout.weights)
    return _report(f"{count:,} parameters on {ranks} rank(s)", settings, limit, remarks)


def _layouts(
    template: Template,
    ranks: int,
    cluster: Cluster | None,
    grids: list[int],
    groups: Mapping[str, int],
    keywords: dict[str, Any],
) -> Iterator[tuple[Any, Layout]]:
    """Yield each layout of the state with its `zero`. Layers are split and staged once for all values of that."""
    index = template.index
    whole = Policy(Mesh.of(ranks), compute_device(), groups=groups)
    layers = find_experts(index)
    for tp, pp in itertools.product(grids, stage_counts(ranks, cluster, len(blocks_to_stage(index, None)))):
        if ranks % (tp * pp):
            continue
        policy = recipe_of(build_step(len, tp=tp, pp=pp, **keywords)).policy(index, whole)
        spread = []
        for ep in expert_counts(policy.mesh, cluster, layers):
            spread.append(recipe_of(build_step(len, ep=ep)).policy(index, policy))
        for zero, with_experts in itertools.product(zero_levels(policy.mesh, cluster), spread):
            sharded = recipe_of(build_step(len, zero=zero)).policy(index, with_experts)
            if sharded.mesh.shards % sharded.mesh.ep and sharded.mesh.ep % sharded.mesh.shards:
                continue
            layout = pack(template.specs, sharded)
            yield zero, layout
            offloaded = dataclasses.replace(layout.policy, offload=True)
            if ranks == 1:  # whose buckets are larger, unless they travel to the host
                layout = pack(template.specs, offloaded)
            yield zero, dataclasses.replace(layout, policy=offloaded)


def _sizes(mesh: Mesh, way: Way, accum: int) -> dict[str, int]:
    """Give the keywords that are above 1. Ranks that read the same rows take the microbatches of all of them."""
    pp = mesh.stages
    sizes = {"pp": pp, "tp": way.tp, "cp": way.cp, "ep": mesh.ep, "accum": accum * pp * way.tp * way.cp}
    return {name: size for name, size in sizes.items() if size > 1}


def _expense(setting: Setting) -> tuple:
    """What needs the host's memory comes last. Without times, so does what sends activations, and what recomputes."""
    keywords = setting.keywords
    recomputes = keywords["remat"]
    options = recomputes.settings if isinstance(recomputes, Transform) else {}
    tp = keywords.get("tp", 1)
    on_the_host = keywords["offload"], "offload" in options
    spread = tp * keywords.get("cp", 1), tp
    return on_the_host, setting.seconds or 0, spread, bool(recomputes), "tile" in keywords, bool(options)


def _report(title: str, settings: list[Setting], limit: float | None, remarks: list[str]) -> Plan:
    fitting = [setting for setting in settings if limit is None or setting.total <= limit]
    listed = settings
    if len(settings) > _SHOWN:
        listed = fitting or sorted(settings, key=lambda setting: setting.total)
        listed = listed[:_SHOWN]
    given = set().union(*(setting.keywords for setting in listed))
    optional = [name for name in ("pp", "tp", "cp", "ep", "tile") if name in given]
    rows = [_row(setting, optional, limit) for setting in listed]
    best = None
    advice = "Nothing fits. Use more ranks, smaller microbatches, compact=True, or LoRA with quantize=."
    if fitting:
        best = fitting[0].keywords
        keywords = ", ".join(f"{key}={value!r}" for key, value in best.items())
        advice = f"The cheapest that fits: {keywords}."
    notes = [advice, "The device's own runtime comes on top.", *remarks]
    if len(listed) < len(settings):
        notes.append(f"{len(fitting)} of {len(settings)} settings fit. The report's .settings has them all.")
    if settings[0].seconds is not None:
        notes.append("Times are a model, without latency or overlap.")
    if limit:
        title += f" of {size_text(limit)}"
    return Plan(title, list(rows[0]), [list(row.values()) for row in rows], notes, settings=settings, best=best)


def _row(setting: Setting, optional: Sequence[str], limit: float | None) -> dict[str, str]:
    keywords = setting.keywords
    zero = keywords["zero"]
    sharding = zero.settings if isinstance(zero, Transform) else {"level": zero}
    row = {name: str(keywords.get(name, "")) for name in optional}
    row["zero"] = str(sharding["level"])
    if setting.seconds is not None:
        row["within"] = str(sharding.get("within", ""))
    row["remat"] = str(keywords["remat"]).removeprefix("remat(").removesuffix(")")
    row["offload"] = str(keywords["offload"])
    row["state"] = size_text(setting.state)
    row["in flight"] = size_text(setting.in_flight)
    row["activations"] = size_text(setting.activations)
    row["total"] = size_text(setting.total)
    row["host"] = size_text(setting.host)
    if setting.seconds is not None and setting.across is not None:
        row |= {"leaves a machine": size_text(setting.across), "seconds": f"{setting.seconds:.3g}"}
    if limit is not None:
        row["fits"] = "yes" if setting.total <= limit else "no"
    return row


def _cluster(ranks: int, per_machine: int | None, bandwidths: Any, flops: float) -> Cluster | None:
    require_number("flops", flops, above=0)
    if per_machine is None and bandwidths is None:
        return None
    if per_machine is None or bandwidths is None:
        raise ConfigError('per_machine and bandwidths go together, as in per_machine=8, bandwidths=("300GB", "25GB").')
    require_count("per_machine", per_machine)
    if ranks > per_machine and ranks % per_machine:
        raise invalid("per_machine", per_machine, f"one that divides the {ranks} ranks: {listing(divisors(ranks))}")
    if not isinstance(bandwidths, list | tuple) or len(bandwidths) != 2:
        raise invalid("bandwidths", bandwidths, 'bytes a second within a machine and out of it, as ("300GB", "25GB")')
    return Cluster(min(per_machine, ranks), _rate(bandwidths[0]), _rate(bandwidths[1]), flops)


def _rate(rate: float | str) -> float:
    """Networks are sold in bits, which a small b stands for."""
    if not isinstance(rate, str):
        return require_size("bandwidths", rate)
    size = re.sub(r"(/s|ps)\s*$", "", rate)
    size, in_bits = re.subn(r"(?<=[KMGT])b(it)?$", "", size)
    if in_bits:
        return require_size("bandwidths", size) / 8
    return require_size("bandwidths", size)
