"""What a state holds on this rank, and how its layers are split."""

from collections import Counter
from dataclasses import dataclass

from torch import Tensor

from fmpt.model.blocks import is_layer
from fmpt.ops.stored import Encoded, arrays_of
from fmpt.report import Report, size_text
from fmpt.sharding.layout.flat import Flat
from fmpt.sharding.layout.layout import dtype_name
from fmpt.state import State, layout_of, require_state, template_of
from fmpt.step.contents import contents
from fmpt.transforms.tensor_parallel.pairs import out_dim


@dataclass(frozen=True, repr=False, kw_only=True)
class Memory(Report):
    total: int
    bytes: dict[tuple[str, str, str], int]  # by field, dtype and device


def memory(state: State) -> Memory:
    """The bytes that `state` holds on this rank, by field, dtype and device. Shared memory counts once."""
    layout, seen = layout_of(require_state(state, "fmpt.memory")), set()
    held: Counter[tuple[str, str, str]] = Counter()
    for path, item in sorted(contents(state).items(), key=lambda entry: entry[0] != "params"):
        for at, stored in enumerate(item.stored if isinstance(item, Flat) else [item]):
            field = _field(path, item) + " (frozen)" * (at >= len(layout.trainable) and path == "params")
            kind = stored.codec.name if isinstance(stored, Encoded) else dtype_name(stored.dtype)
            for storage in map(Tensor.untyped_storage, arrays_of(stored)):
                if storage.nbytes() and storage.data_ptr() not in seen:
                    seen.add(storage.data_ptr())
                    held[field, kind, str(stored.device)] += storage.nbytes()
    total = sum(held.values())
    rows = [*((*key, size_text(nbytes)) for key, nbytes in held.items()), ("total", "", "", size_text(total))]
    notes = ["A step adds gradients and activations, and a second state unless it donates."]
    title = f"Memory on rank {layout.mesh.rank} ({layout.settings})"
    return Memory(title, ("field", "dtype", "device", "size"), rows, notes, total=total, bytes=dict(held))


def _field(path: str, item: object) -> str:
    if isinstance(item, Flat):
        return path
    return next((field for field in ("buffers", "opt_state/whole") if path.startswith(f"{field}/")), "other")


def splits(state: State) -> Report:
    """Each layer, how tensor parallelism split it, and the shape that one rank holds."""
    layout, index = layout_of(require_state(state, "fmpt.splits")), template_of(state).index
    roles: dict[str, str] = {}
    for pair in layout.policy.pairs:
        roles |= dict.fromkeys(pair.columns, f"column, paired with {pair.row}")
        roles[pair.row] = f"row, paired with {', '.join(pair.columns)}"
    rows = []
    for name, module in index.modules.items():
        if is_layer(module):
            weight = layout.named[f"{name}.weight" if name else "weight"]
            by = ["outputs" if cut.dim == out_dim(module) else "inputs" for cut in weight.split]
            how = roles.get(name, f"by {' and '.join(by)}; whole tensors in and out" if by else "replicated")
            rows.append((name, str(list(weight.shape)), str(list(weight.local_shape)), how))
    return Report(f"Layers ({layout.settings})", ("layer", "whole", "on a rank", "split"), rows)
