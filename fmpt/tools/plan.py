"""`fmpt.plan`: the memory that a rank needs at each setting, worked out without any weights."""

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from fmpt import optim
from fmpt.build import ADAMW, build_step
from fmpt.errors import ConfigError, require_count, require_number
from fmpt.model.blocks import find_blocks
from fmpt.model.template import Template
from fmpt.runtime.pool import KEPT
from fmpt.sharding import flat
from fmpt.sharding.comm.group import FEW
from fmpt.sharding.layout import Layout
from fmpt.sharding.mesh import Mesh
from fmpt.step import recipe_of
from fmpt.tools import activations
from fmpt.tools.table import Report, size_text


@dataclasses.dataclass(frozen=True)
class Setting:
    keywords: dict[str, Any]  # for `build_step`
    state: int  # weights, masters, moments and gradients on the device
    in_flight: int
    activations: int
    host: int  # what offload moves off the device

    @property
    def total(self) -> int:
        return self.state + self.in_flight + self.activations


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Plan(Report):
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
) -> Plan:
    """A rank's peak bytes at each ZeRO level, with and without `remat` and `offload`, and the cheapest that fits.

    `model` may be on the meta device. `memory` is a rank's, in bytes or as "80GiB". `batch` is one microbatch of one
    rank, of which only shapes are read; without it activations are left out. All settings donate.
    """
    require_count("ranks", ranks)
    limit, template = _bytes(memory), Template.of(model)
    loss_fn, mesh = loss_fn or activations.any_loss, Mesh.of(ranks)
    remats = [False, True] if batch is not None and find_blocks(template.index) else [False]
    peaks = dict.fromkeys(remats, 0)
    for remat in remats if batch is not None else ():
        recipe = recipe_of(build_step(loss_fn, amp=amp, remat=remat))
        peaks[remat] = activations.peak(recipe, template, recipe.layout(template, mesh), batch)

    settings = []
    for offload, remat, zero in itertools.product([False, True], remats, range(4 if ranks > 1 else 1)):
        keywords: dict[str, Any] = {"amp": amp, "zero": zero, "remat": remat, "offload": offload, "donate": True}
        layout = recipe_of(build_step(loss_fn, **keywords)).layout(template, mesh)
        device, host = _held(layout, len(optimizer.moments))
        settings.append(Setting(keywords, device, _in_flight(layout), peaks[remat], host))
    fitting = [setting for setting in settings if limit is None or setting.total <= limit]
    rows = [
        (
            *(str(setting.keywords[key]) for key in ("zero", "remat", "offload")),
            *map(size_text, (setting.state, setting.in_flight, setting.activations, setting.total, setting.host)),
            "" if limit is None else "yes" if setting in fitting else "no",
        )
        for setting in settings
    ]
    best = fitting[0].keywords if fitting else None
    notes = [
        f"The cheapest that fits: {', '.join(f'{key}={value!r}' for key, value in best.items())}."
        if best
        else "Nothing fits. Use more ranks or tp=, a smaller microbatch with accum=, or freeze weights as LoRA does.",
        "Activations are not counted: pass batch=." if batch is None else "The device's own runtime comes on top.",
    ]
    count = sum(weight.numel for weight in layout.weights)
    title = f"{count:,} parameters on {ranks} rank(s)" + (f" of {size_text(limit)}" if limit else "")
    header = ("zero", "remat", "offload", "state", "in flight", "activations", "total", "host", "fits" if limit else "")
    return Plan(title, header, rows, notes, settings=settings, best=best)


def _held(layout: Layout, moments: int) -> tuple[int, int]:
    """Bytes on the device, and on the host. Gradient sums are whole below level 2, as with several microbatches."""
    params = sum(size * dtype.itemsize for size, dtype, _ in flat.describe(layout, "params"))
    shards = [4 * size for size, _, _ in flat.describe(layout, "master")]
    masters = sum(
        size for size, bucket in zip(shards, layout.trainable, strict=True) if not layout.master_is_view(bucket)
    )
    grads = sum(shards) if "grads" in layout.sharded else sum(4 * bucket.size for bucket in layout.trainable)
    movable = masters + moments * sum(shards)
    return (params + grads, movable) if layout.policy.offload else (params + grads + movable, 0)


def _in_flight(layout: Layout) -> int:
    """Scratch buffers. For each size of bucket a few are kept; of the huge ones, one is in use at a time."""
    ranks, eager, depth = layout.mesh.data_ranks, "grads" in layout.sharded, layout.overlap
    narrow = eager and ranks <= FEW
    bins = Counter(b.size * (b.dtype.itemsize if narrow else 4) for b in layout.trainable)
    gathered = Counter(b.size * b.dtype.itemsize for b in layout.buckets if "params" in layout.sharded)
    has_inboxes = ranks <= FEW and (narrow or layout.device.type == "cpu")
    buffers = [(size // ranks, (ranks - 1) * min(count, depth)) for size, count in bins.items() if has_inboxes]
    buffers += [(size, min(count - 1, 1 + depth)) for size, count in bins.items() if eager]
    buffers += [(size, min(count, 2 + depth)) for size, count in gathered.items()]
    huge = [size * count for size, count in buffers if size > KEPT and count == 1]
    return sum(size * count for size, count in buffers) - sum(huge) + max(huge, default=0) * (len(huge) > 1)


def _bytes(memory: float | str | None) -> float | None:
    if isinstance(memory, str):
        found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([KMGT])(I?)B?\s*", memory.upper())
        if not found:
            raise ConfigError(f'memory={memory!r} is not a size. Write bytes as a number, or "24GB" or "80GiB".')
        memory = float(found[1]) * (1024 if found[3] else 1000) ** ("KMGT".index(found[2]) + 1)
    if memory is not None:
        require_number("memory", memory, least=1024)
    return memory
