"""A pipeline: each stage holds some of the model's blocks, and microbatches pass from one stage to the next."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fmpt.errors import MOST_RANKS, ConfigError, invalid, require_count
from fmpt.model.binding import Binding
from fmpt.model.blocks import Blocks, require_blocks
from fmpt.model.index import ModelIndex
from fmpt.sharding.layout.layout import Policy
from fmpt.state import layout_of
from fmpt.step.passes import Job, Passes
from fmpt.step.transform import Bind, MakePolicy, RunPasses, Transform
from fmpt.transforms import Depth
from fmpt.transforms.pipeline.lockstep.gate import in_lockstep
from fmpt.transforms.pipeline.placement import Cuts, place
from fmpt.transforms.pipeline.remote import RemoteTensor
from fmpt.transforms.pipeline.trace import run_in_stages


def pipeline(mesh: DeviceMesh | int, cuts: Cuts = None, blocks: Blocks = None) -> Transform:
    """Cut the model's repeated blocks into stages: those of the "pp" dimension of `mesh`, or that many.

    `cuts` has the first block of each stage after the first, by name or by number. By default the stages are balanced
    by cost. `blocks` names other modules than the repeated ones, by patterns or classes, in the order of their calls.
    """
    stages = _stages(mesh) if isinstance(mesh, DeviceMesh) else mesh
    require_count("pp (or mesh)", stages, most=MOST_RANKS)
    require_blocks(blocks)
    is_listed = isinstance(cuts, list | tuple) and all(type(cut) in (int, str) for cut in cuts)
    if cuts is not None and not (is_listed and len(cuts) == stages - 1):
        raise invalid("cuts", cuts, f"a list of {stages - 1} block(s), by name or by number, one for each later stage")

    def layout(inner: MakePolicy, index: ModelIndex | None, policy: Policy) -> Policy:
        policy = replace(policy, mesh=policy.mesh.with_stages(stages))
        if index is None or stages == 1:
            return inner(index, policy)
        placement = place(index, stages, blocks, cuts)
        return inner(index, replace(policy, staged=placement.blocks, stages=placement.weights))

    settings: dict[str, Any] = {"stages": stages}
    if cuts is not None:
        settings["cuts"] = cuts
    if blocks is not None:
        settings["blocks"] = blocks
    hooks: dict[str, Any] = {"layout": layout, "bind": _bind}
    if stages > 1:
        hooks |= {"schedule": _schedule, "context": in_lockstep}
    return Transform("pipeline", settings=settings, depth=Depth.PIPELINE, **hooks)


def _schedule(inner: RunPasses, job: Job) -> Passes:
    """Run a step's passes as 1F1B. Under a script's own loop, the script says when each runs."""
    if layout_of(job.plan.states[0]).policy.lockstep:
        return inner(job)
    return run_in_stages(inner, job)


def _bind(inner: Bind, binding: Binding, values: Sequence[Tensor] | None) -> list[Tensor]:
    """Bind other stages' parameters as remote tensors, or in lockstep as borrowed ones.

    A rank that runs the whole model, as in `apply`, all-gathers them.
    """
    layout = binding.layout
    if layout.mesh.stages == 1:
        return inner(binding, values)
    runs_all_stages = binding.collectives.gatherer.across_stages
    buckets = [bucket for bucket in layout.buckets if runs_all_stages or layout.on_this_stage(bucket)]
    if runs_all_stages or "params" in layout.sharded:
        present = binding.gathered(buckets)
    else:
        present = {bucket.index: binding.views(bucket, binding.params.stored[bucket.index]) for bucket in buckets}
    values = []
    for bucket in layout.buckets:
        if bucket.index in present:
            values += present[bucket.index]
        elif binding.collectives.lockstep is not None:
            values += binding.lazy(bucket, functools.partial(binding.collectives.borrower.fetch, binding.number))
        else:
            for weight in bucket.weights:
                values.append(RemoteTensor.like(weight.shape, bucket.dtype, layout.device, weight.name))
    return inner(binding, values)


def _stages(mesh: DeviceMesh) -> int:
    names = mesh.mesh_dim_names or ()
    if mesh.mesh.flatten().tolist() != list(range(mesh.size())) or "pp" in names[1:]:
        raise ConfigError(
            'The mesh must hold all ranks in order with "pp" first, since consecutive ranks form a stage. Make it with '
            "fmpt.mesh(pp=, tp=)."
        )
    if names and names[0] != "pp":
        return 1
    return mesh.shape[0]
