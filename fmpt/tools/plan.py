"""`fmpt.plan`: the settings that could train a model, and which of them fit, worked out without any weights."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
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
    shown,
)
from fmpt.model.bitsandbytes import as_ordinary
from fmpt.model.blocks import find_blocks
from fmpt.model.template import Template
from fmpt.optim import slots
from fmpt.optim.protocol import require_optimizer
from fmpt.report import Report, size_text
from fmpt.runtime.batch import Microbatches
from fmpt.sharding.comm.mesh import Mesh, divisors
from fmpt.step.step import recipe_of
from fmpt.step.transform import Transform, notes_of, remarks_of
from fmpt.tools import activations, cost
from fmpt.tools.cost import Cluster, Setting, estimate
from fmpt.transforms.pipeline.placement import blocks_to_stage
from fmpt.transforms.zero_shard import zero_shard

_SHOWN = 12  # rows, of the many layouts of a cluster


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
    """Give a rank's peak bytes at each ZeRO level, with and without `remat` and `offload`, and the cheapest that fits.

    `model` may be on the meta device. `memory` is a rank's, in bytes or as "80GiB". `batch` is one microbatch of one
    rank, of which only shapes are read; without it activations are left out. All settings donate, and have the
    keywords from `fuse` to `accum` as given. For `unpad` the mask is read too. For `fuse`, all positions have labels.
    `ema` counts the moving average of `fmpt.ema` too.

    With the ranks `per_machine` and two `bandwidths`, it adds pipelines and sharding within groups, and ranks all by
    a model of a step's time. Those are the bytes a second from a rank to its own machine, and from a machine to the
    others. `flops` is what a rank achieves a second. A pipeline takes the microbatches of all of its ranks.
    """
    require_count("ranks", ranks, most=MOST_RANKS)
    require_count("accum", accum)
    require_flag("ema", ema)
    require_optimizer(optimizer)
    if loss_fn is not None:
        require_function("loss_fn", loss_fn, "a model and a batch")
    limit = None if memory is None else _bytes("memory", memory)
    cluster = _cluster(ranks, per_machine, bandwidths, flops)
    template = Template.of(as_ordinary(model))
    loss_fn = loss_fn or activations.any_loss
    mesh = Mesh.of(ranks)
    remats = [False]
    if batch is not None and find_blocks(template.index):
        remats.append(True)
    given: dict[str, Any] = {"fuse": fuse, "unpad": unpad, "quantize": quantize}
    given = {name: value for name, value in given.items() if value is not None}
    if compact is not False:
        given["compact"] = compact
    assignment = slots.assign(optimizer, template)
    kept = cost.Slots(assignment.slots, ema)
    passes = dict.fromkeys(remats, activations.Pass())
    remarks = ["Activations and arithmetic are not counted: pass batch=."]
    if batch is not None:
        for remat in remats:
            recipe = recipe_of(build_step(loss_fn, amp=amp, remat=remat, **given))
            (microbatch,) = recipe.microbatches(template.index, Microbatches([batch]))
            passes[remat] = activations.trace(recipe, template, recipe.layout(template, mesh), microbatch)
            remarks = [*remarks_of(recipe.transforms), *notes_of(recipe.transforms)]

    settings = []
    spreads = list(_spreads(ranks, cluster, len(blocks_to_stage(template.index, None)), accum))
    for offload, spread in itertools.product([False, True], spreads):
        step = build_step(loss_fn, amp=amp, offload=offload, **spread, **given)
        layout = recipe_of(step).layout(template, mesh, assignment.groups)
        for remat in remats:
            keywords = {"amp": amp, **spread, "remat": remat, "offload": offload, "donate": True, **given}
            settings.append(estimate(keywords, layout, kept, passes[remat], cluster))
    settings.sort(key=lambda each: (each.keywords["offload"], each.seconds or 0, each.keywords["remat"]))
    count = sum(weight.numel for weight in layout.weights)
    return _report(f"{count:,} parameters on {ranks} rank(s)", settings, limit, remarks)


def _spreads(ranks: int, cluster: Cluster | None, blocks: int, accum: int) -> Iterator[dict[str, Any]]:
    """Give each way to spread a model over the ranks. Stages and groups are whole machines, unless there is one."""
    machine = ranks
    stage_counts = [1]
    if cluster:
        machine = cluster.per_machine
        most_stages = ranks // machine if ranks > machine else ranks
        stage_counts = [count for count in divisors(most_stages) if count <= max(blocks, 1)]
    for pp in stage_counts:
        data_ranks = ranks // pp
        groups = [size for size in divisors(data_ranks)[:-1] if size % machine == 0 and size > 1]
        levels: list[Any] = [0]
        if data_ranks > 1:
            levels += [1, 2, 3]
        for level, size in itertools.product((1, 2, 3), groups):
            levels.append(zero_shard(level, within=size))
        more = {}
        if pp > 1:
            more["pp"] = pp
        if accum * pp > 1:
            more["accum"] = accum * pp
        for zero in levels:
            yield {"zero": zero, **more}


def _report(title: str, settings: list[Setting], limit: float | None, remarks: list[str]) -> Plan:
    fitting = [setting for setting in settings if limit is None or setting.total <= limit]
    is_timed = settings[0].seconds is not None
    listed = settings
    if is_timed:
        listed = fitting or sorted(settings, key=lambda setting: setting.total)
        listed = listed[:_SHOWN]
    rows = [_row(setting, limit) for setting in listed]
    best = None
    advice = "Nothing fits. Use more ranks or tp=, smaller microbatches, compact=True, or LoRA with quantize=."
    if fitting:
        best = fitting[0].keywords
        keywords = ", ".join(f"{key}={value!r}" for key, value in best.items())
        advice = f"The cheapest that fits: {keywords}."
    notes = [advice, "The device's own runtime comes on top.", *remarks]
    if is_timed:
        notes.append(f"{len(fitting)} of {len(settings)} settings fit. Times are a model, without latency or overlap.")
    if limit:
        title += f" of {size_text(limit)}"
    return Plan(title, list(rows[0]), [list(row.values()) for row in rows], notes, settings=settings, best=best)


def _row(setting: Setting, limit: float | None) -> dict[str, str]:
    keywords = setting.keywords
    zero = keywords["zero"]
    sharding = zero.settings if isinstance(zero, Transform) else {"level": zero}
    row = {"zero": str(sharding["level"]), "remat": str(keywords["remat"]), "offload": str(keywords["offload"])}
    row["state"] = size_text(setting.state)
    row["in flight"] = size_text(setting.in_flight)
    row["activations"] = size_text(setting.activations)
    row["total"] = size_text(setting.total)
    row["host"] = size_text(setting.host)
    if setting.seconds is not None and setting.across is not None:
        row = {"pp": str(keywords.get("pp", 1)), "within": str(sharding.get("within", "")), **row}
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
        return _bytes("bandwidths", rate)
    size = re.sub(r"(/s|ps)\s*$", "", rate)
    size, in_bits = re.subn(r"(?<=[KMGT])b(it)?$", "", size)
    if in_bits:
        return _bytes("bandwidths", size) / 8
    return _bytes("bandwidths", size)


def _bytes(name: str, size: float | str) -> float:
    if isinstance(size, str):
        found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([KMGT])(I?)B?\s*", size.upper())
        if not found:
            raise ConfigError(f'{name}={shown(size)} is not a size. Write bytes as a number, or "24GB" or "80GiB".')
        number, prefix, is_binary = found.groups()
        base = 1024 if is_binary else 1000
        size = float(number) * base ** ("KMGT".index(prefix) + 1)
    require_number(name, size, least=1024)
    return size
