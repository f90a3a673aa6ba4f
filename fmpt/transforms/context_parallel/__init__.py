"""Context parallelism: the ranks of a group have the same rows, and share out each row's positions inside the blocks.

Between blocks every rank has the whole row, so the model's other code and the loss run as they are.
`spreader.py` is the way in.
"""

import contextvars
import warnings
from dataclasses import replace

from torch.distributed.device_mesh import DeviceMesh

from fmpt.errors import MOST_RANKS, ConfigError, listing, require_count
from fmpt.model.index import ModelIndex
from fmpt.runtime.scopes import both, holding
from fmpt.sharding.layout.layout import Policy
from fmpt.step.call import Call, current
from fmpt.step.transform import Context, MakePolicy, RunInContext, Transform, remark
from fmpt.transforms import Depth
from fmpt.transforms.context_parallel.outline import outline_of
from fmpt.transforms.context_parallel.spreader import Spreader

_spreading: contextvars.ContextVar[Call | None] = contextvars.ContextVar("fmpt_spreading", default=None)


def context_parallel(mesh: DeviceMesh | int) -> Transform:
    """Spread each row's positions over the "cp" dimension of `mesh`, or over groups of that many ranks.

    All ranks of a group get the same rows. For ZeRO they count as data ranks, and `loss_fn` sees whole rows.
    """
    size = _size(mesh) if isinstance(mesh, DeviceMesh) else mesh
    require_count("cp (or mesh)", size, most=MOST_RANKS)

    def layout(inner: MakePolicy, index: ModelIndex | None, policy: Policy) -> Policy:
        if index and size > 1 and not outline_of(index).blocks:
            warnings.warn(f"cp={size} found no repeated blocks in the model, so it saves nothing.", stacklevel=2)
        return inner(index, replace(policy, mesh=policy.mesh.with_context(size)))

    def context(inner: RunInContext, context: Context) -> None:
        _run_spread(transform, inner, context)

    transform = Transform(
        "context_parallel", settings={"size": size}, depth=Depth.CONTEXT_PARALLEL, layout=layout, context=context
    )
    return transform


def _run_spread(transform: Transform, inner: RunInContext, context: Context) -> None:
    call = current.get()
    if call.layout.mesh.cp == 1 or _spreading.get() is call:  # each state among the arguments brings this hook too
        inner(context)
        return
    spreader = Spreader(call)
    with holding(_spreading, call):
        inner(context._replace(block_scope=lambda: both(context.block_scope(), spreader.installed())))
    if spreader.has_cut or spreader.whole:
        remark(transform, "positions", _described(spreader))


def _described(spreader: Spreader) -> str:
    share = f"1/{spreader.peers.size} of the positions"
    if not spreader.whole:
        return f"cp: every block runs on {share}."
    blocks = listing(spreader.whole, 3)
    text = f"cp: these blocks mix positions in a way that cannot be split, and get the whole row: {blocks}."
    parts = [name.rpartition(".")[2] for name in spreader.parts]
    if parts:
        text += f" These of their parts run on {share}: {listing(dict.fromkeys(parts), 12)}."
    return text


def _size(mesh: DeviceMesh) -> int:
    names = list(mesh.mesh_dim_names or ["cp"])
    is_in_order = mesh.mesh.flatten().tolist() == list(range(mesh.size())) and len(names) == mesh.ndim
    if not is_in_order or ("cp" in names and names[names.index("cp") + 1 :] not in ([], ["tp"])):
        raise ConfigError(
            'The mesh must hold all ranks in order, with "cp" last or before "tp". Make it with fmpt.mesh(cp=, tp=).'
        )
    if "cp" not in names:
        return 1
    return mesh.shape[names.index("cp")]
