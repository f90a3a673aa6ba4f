"""What a state holds on this rank, and how its layers are split."""

from collections import Counter
from dataclasses import dataclass

from torch import Tensor

from fmpt.experts.find import find_experts
from fmpt.model.blocks import is_layer
from fmpt.model.index import dotted
from fmpt.ops.stored import Encoded, arrays_of
from fmpt.report import Report, size_text
from fmpt.sharding.layout.flat import Flat
from fmpt.sharding.layout.layout import dtype_name
from fmpt.state import State, layout_of, require_state, static_of, template_of
from fmpt.step.contents import contents
from fmpt.transforms.tensor_parallel.pairs import out_dim


@dataclass(frozen=True, repr=False, kw_only=True)
class Memory(Report):
    """What `fmpt.memory` found: the bytes of a state on this rank."""

    total: int
    bytes: dict[tuple[str, str, str], int]  # by field, dtype and device


def memory(state: State) -> Memory:
    """Count the bytes that `state` holds on this rank, by field, dtype and device. Shared memory counts once."""
    layout = layout_of(require_state(state, "fmpt.memory"))
    seen = set()
    held: Counter[tuple[str, str, str]] = Counter()
    for path, item in sorted(contents(state).items(), key=lambda entry: entry[0] != "params"):
        buffers = item.stored if isinstance(item, Flat) else [item]
        for at, stored in enumerate(buffers):
            if path == "params" and layout.rounds_when_read(layout.buckets[at]):
                continue  # its memory is the masters'
            field = _field(path, item)
            if path == "params" and at >= len(layout.trainable):
                field += " (frozen)"
            kind = stored.codec.name if isinstance(stored, Encoded) else dtype_name(stored.dtype)
            for storage in map(Tensor.untyped_storage, arrays_of(stored)):
                if storage.nbytes() and storage.data_ptr() not in seen:
                    seen.add(storage.data_ptr())
                    held[field, kind, str(stored.device)] += storage.nbytes()
    total = sum(held.values())
    rows = [(field, kind, device, size_text(nbytes)) for (field, kind, device), nbytes in held.items()]
    rows.append(("total", "", "", size_text(total)))
    notes = ["A step adds gradients and activations, and a second state unless it donates."]
    on_disk = sum(each.part.nbytes for each in static_of(state).originals.values() if each.part is not None)
    if on_disk:
        notes.append(f"The exact values of rounded frozen weights take {size_text(on_disk)} in temporary files.")
    title = f"Memory on rank {layout.mesh.rank} ({layout.settings})"
    return Memory(title, ("field", "dtype", "device", "size"), rows, notes, total=total, bytes=dict(held))


def _field(path: str, item: object) -> str:
    if isinstance(item, Flat):
        return path
    for field in ("buffers", "opt_state/whole"):
        if path.startswith(f"{field}/"):
            return field
    return "other"


def splits(state: State) -> Report:
    """List each layer and stack of experts, how it is split, and the shape that one rank holds."""
    layout = layout_of(require_state(state, "fmpt.splits"))
    index = template_of(state).index
    roles: dict[str, str] = {}
    for pair in layout.policy.pairs:
        roles |= dict.fromkeys(pair.columns, f"column, paired with {pair.row}")
        roles[pair.row] = f"row, paired with {', '.join(pair.columns)}"
    fused = tuple(f"{experts.name}." for experts in find_experts(index) if experts.fused)
    rows = []
    for name, module in index.modules.items():
        if not is_layer(module) or name.startswith(fused):
            continue
        weight = layout.named[dotted(name, "weight")]
        if name in roles:
            how = roles[name]
        elif weight.split:
            by = ["outputs" if cut.dim == out_dim(module) else "inputs" for cut in weight.split]
            how = f"by {' and '.join(by)}; whole tensors in and out"
        else:
            how = "replicated"
        if (home := layout.buckets[weight.bucket].home) is not None:
            how = f"on rank {home} of each ep group; {how}".removesuffix("; replicated")
        rows.append((name, str(list(weight.shape)), str(list(weight.local_shape)), how))
    for weight in layout.by_name:
        if weight.expert_split or (weight.split and weight.name.startswith(fused)):
            by = ["experts" if cut in weight.expert_split else "inner features" for cut in weight.split]
            rows.append((weight.name, str(list(weight.shape)), str(list(weight.local_shape)), f"by {' and '.join(by)}"))
    return Report(f"Layers ({layout.settings})", ("layer", "whole", "on a rank", "split"), rows)
