"""`fmpt.load`: each rank reads the parts that its own layout gives it, whatever layout wrote them."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmpt.checkpoint import attributes, files, folder, frozen
from fmpt.checkpoint.background import finish
from fmpt.errors import CheckpointError, Error, listing, require_path
from fmpt.ops.stored import form_of, map_arrays
from fmpt.runtime.interrupts import uninterrupted
from fmpt.sharding.comm.vote import Vote
from fmpt.sharding.layout import flat, masters, split
from fmpt.sharding.layout.flat import Flat
from fmpt.sharding.layout.layout import HOST, ParamInfo
from fmpt.sharding.layout.originals import Keeper, Read
from fmpt.state import State, conformed, layout_of, require_state, static_of, with_static
from fmpt.step import contents

# What reading can raise on a manifest that has the right checksum but was not written by `save`.
_MALFORMED = (KeyError, IndexError, TypeError, ValueError, AttributeError, RuntimeError, ArithmeticError)


@uninterrupted
def load(path: str | os.PathLike, like: State) -> State:
    """Load the checkpoint at `path`, or the latest of a series there, laid out as `like` is. Collective.

    `like` is any state of the same model and optimizer, such as `step.init(model)`. It is left as it was.
    """
    world = layout_of(require_state(like, "fmpt.load(like=...)")).mesh.world
    with contextlib.ExitStack() as lock:
        with Vote(world, "fmpt.load"), folder.explained("read", path):
            finish()
            if require_path("path", path).is_dir() and world.rank == 0:
                lock.enter_context(folder.locked(Path(path), writes=False))
        return _load(path, like)


def _load(path: str | os.PathLike, like: State) -> State:
    world = layout_of(like).mesh.world
    with Vote(world, "fmpt.load") as vote:
        like = conformed(like)
        found = _find(path)
        body = folder.manifest(found)
        first_file = next(iter(body["files"]), "")  # whose name has the token of that save
        vote.same = f"the checkpoint {first_file}"
        with _reading(found):
            _check_match(found, body, like)
            stored = _Checkpoint(found, body)
    with _reading(found):
        to_load = frozen.to_load(found, body, like)
    with Vote(world, "fmpt.load"), _reading(found):
        loaded, keeper = _read(stored, like, to_load)
        edits = attributes.decode(body.get("attributes", []), like, stored.as_saved)
    originals, fingerprints = keeper.finish("fmpt.load")
    for name, original in static_of(like).originals.items():
        # Format 1 stored frozen weights rounded. If these are `like`'s, rounded, then it has their exact values.
        is_rounded = body["frozen"] is True and fingerprints[name] == original.fingerprints.rounded
        if name not in fingerprints or is_rounded:
            originals[name] = original
    masters.publish(loaded["master"], loaded["params"])
    state = contents.with_contents(like, loaded, edits)
    return with_static(state, originals=originals, lineage=body.get("lineage"), bookmark=None, loaded=first_file)


@contextlib.contextmanager
def _reading(found: Path) -> Iterator[None]:
    try:
        with folder.explained("read", found):
            yield
    except Error:
        raise
    except _MALFORMED as error:
        raise files.damaged(found / folder.MANIFEST, f"it does not describe its files ({error!r})") from error


def read_meta(path: str | os.PathLike) -> Any:
    """Read the `meta` that was given to `fmpt.save`. Any one rank may call this."""
    return folder.manifest(_find(path)).get("meta")


def _find(path: str | os.PathLike) -> Path:
    found = folder.latest(path)
    if found is None:
        raise CheckpointError(
            f"There is no checkpoint at {path}: no {folder.MANIFEST}. Test with fmpt.latest(path) first. To start "
            "from a file of weights, use step.init(model, weights=path)."
        )
    return found


def _check_match(found: Path, body: dict[str, Any], like: State) -> None:
    def refuse(what: str, stored: Any, wanted: Any, remedy: str) -> None:
        causes = []
        if only_stored := [name for name in stored if name not in wanted]:
            causes.append(f"Only the checkpoint has {listing(only_stored)}.")
        if only_wanted := [name for name in wanted if name not in stored]:
            causes.append(f"Only like has {listing(only_wanted)}.")
        if causes:
            raise CheckpointError(f"{found} was saved with {what}. {' '.join(causes)} {remedy}")

    shapes = {f"{name} {list(weight['shape'])}": 0 for name, weight in body["weights"].items()}
    wanted = {f"{weight.name} {list(weight.shape)}": 0 for weight in layout_of(like).weights}
    refuse("another model", shapes, wanted, "Build the model that was saved.")
    carry = "Load it with the settings that saved it, then change them with step.init(state)."
    refuse("other trainable weights", dict.fromkeys(body["trained"]), dict.fromkeys(like.master), carry)
    needed = contents.contents(like)
    if _starts_the_average(body, needed):
        del needed[contents.MOVING_AVERAGE]
    refuse("another optimizer, transforms or buffers", body["contents"], needed, carry)
    refuse("another optimizer", contents.absent(like), body.get("absent", []), carry)


def _starts_the_average(body: dict[str, Any], wanted: dict[str, Any]) -> bool:
    """A checkpoint that was saved without `fmpt.ema` begins the average at its own weights."""
    return flat.is_flat(wanted.get(contents.MOVING_AVERAGE)) and contents.MOVING_AVERAGE not in body["contents"]


def _read(stored: "_Checkpoint", like: State, to_load: frozen.ToLoad) -> tuple[dict[str, Any], Keeper]:
    layout = layout_of(like)
    body = stored.body
    master, params = masters.blank(layout, frozen=_frozen_to_fill(like.params, to_load.other))
    keeper = Keeper(params)
    loaded: dict[str, Any] = {"master": master, "params": params}
    wanted = contents.contents(like)
    for path, item in wanted.items():
        if path == contents.MOVING_AVERAGE and _starts_the_average(body, wanted):
            loaded[path] = master.map_buckets(torch.clone)
        elif path == "params":
            for weight in layout.weights[len(master) :]:
                if weight.name in to_load.other:
                    keeper.put(weight, stored.reader_of(path, params, weight))
                elif weight.name in to_load.same:
                    stored.verify(path, params, weight)
        elif isinstance(item, Flat):
            if path != "master":
                loaded[path] = flat.zeros(layout, item.kind, map(form_of, item.stored))
            for weight in item.held_weights():
                stored.fill(path, loaded[path], weight)
        else:
            values = stored.tensor(path, item)
            if path == contents.COUNT:
                counts = dict(zip(body["trained"], values.tolist(), strict=True))
                values = values.new_tensor([counts[name] for name in master])
            if not path.startswith("scaler/") or contents.keeps_scaler(body["loss_scale"], layout):
                loaded[path] = values
    return loaded, keeper


def _frozen_to_fill(params: Flat, names: set[str]) -> Flat:
    """Give `params` with a copy of each frozen bucket that has one of `names`. The others are shared."""
    buckets = []
    for bucket, values in zip(params.layout.buckets, params.stored, strict=True):
        if not names.isdisjoint(bucket.names):
            values = map_arrays(torch.clone, values)
        buckets.append(values)
    return Flat(params.layout, "params", buckets)


def _overlap(first: slice, second: slice) -> bool:
    return max(first.start, second.start) < min(first.stop, second.stop)


class _StoredPiece(NamedTuple):
    """A run of a tensor's elements. It starts at `start` in the flattened part that the file's grid cell holds."""

    start: int
    file: str


class _Checkpoint:
    """A checkpoint's tensors. A file is opened only if this rank needs something in it."""

    def __init__(self, found: Path, body: dict[str, Any]) -> None:
        self.found = found
        self.body = body
        self.reader = functools.cache(lambda name: files.Reader(found / name, body["files"][name]))
        self.pieces: dict[str, list[_StoredPiece]] = {}  # by key
        for name, record in body["files"].items():
            files.check_size(found / name, record)
            for key in record["chunks"]:
                piece = _StoredPiece(record["starts"].get(key, 0), name)
                self.pieces.setdefault(key, []).append(piece)

    def as_saved(self, key: str) -> Tensor:
        """Read a tensor that was saved in one piece, into host memory."""
        reader = self.reader(self.pieces[key][0].file)
        return self.tensor(key, torch.empty(reader.shape(key), dtype=reader.dtype(key), device=HOST))

    def tensor(self, key: str, like: Tensor) -> Tensor:
        """Read a tensor that was saved in one piece, with the dtype and the device of `like`."""
        reader = self.reader(self.pieces[key][0].file)
        if reader.shape(key) != like.shape:
            raise CheckpointError(
                f"{key} has shape {list(reader.shape(key))} in {self.found} and {list(like.shape)} in like. "
                "Build the model that was saved."
            )
        values = like.new_empty(like.shape)
        reader.read(key, 0, values.view(-1))
        return values

    def fill(self, path: str, target: Flat, weight: ParamInfo) -> None:
        """Read this rank's part of one weight of the field `path` into `target`."""
        key = f"{path}/{weight.name}"
        cuts = self._split_of(weight)
        if cuts == weight.split:
            with target.writing(weight) as (values, start):
                self._span(key, cuts, target.layout.mesh.place, start, values)
        else:
            target.fill(weight, self.reader_of(path, target, weight))

    def verify(self, path: str, target: Flat, weight: ParamInfo) -> None:
        """Read this rank's share of a weight that it has already, so that damage shows: later saves reuse its files."""
        layout = target.layout
        held, span = target.held(weight, layout.share(layout.buckets[weight.bucket]))
        scratch = torch.empty(span.stop - span.start, dtype=form_of(held).dtype, device=HOST)
        read = self.reader_of(path, target, weight)
        split.read_span(scratch, span.start, weight.shape, weight.split, layout.mesh.place, read)

    def reader_of(self, path: str, target: Flat, weight: ParamInfo) -> Read:
        """Give a reader of one whole weight of the field `path`, which loses nothing that `target` would round."""
        dtype = form_of(target.stored[weight.bucket]).dtype
        if dtype.is_floating_point:
            dtype = torch.float32
        return functools.partial(self._box, f"{path}/{weight.name}", weight.shape, self._split_of(weight), dtype)

    def _split_of(self, weight: ParamInfo) -> split.Split:
        """The cuts under which it was saved."""
        cuts = []
        for dim, axis, parts, sections in self.body["weights"][weight.name]["split"]:
            if not 0 < parts <= len(self.body["files"]) or sum(sections) != weight.shape[dim]:
                raise files.damaged(self.found / folder.MANIFEST, f"its split of {weight.name} is impossible")
            cuts.append(split.Cut(dim, axis, parts, tuple(sections)))
        return tuple(cuts)

    def _box(self, key: str, shape: split.Shape, cuts: split.Split, dtype: torch.dtype, box: split.Box) -> Tensor:
        """A box of a whole weight that was saved under the split `cuts`."""
        if not shape:
            return self._box(key, (1,), cuts, dtype, (slice(0, 1),))[0]
        row_shape = split.local_shape(shape, cuts)[1:]
        first = box[0].start
        rows = torch.empty((box[0].stop - first, *shape[1:]), dtype=dtype, device=HOST)
        if not cuts:
            self._span(key, cuts, split.FIRST_CELL, first * math.prod(row_shape), rows.view(-1))
            return rows[:, *box[1:]]
        for cell in split.owners(cuts):
            for there, here in split.boxes(shape, cuts, cell):
                low = max(first, there[0].start)
                high = min(box[0].stop, there[0].stop)
                if low < high and all(map(_overlap, there[1:], box[1:])):
                    part = rows.new_empty((high - low, *row_shape))
                    local_row = low + here[0].start - there[0].start
                    self._span(key, cuts, cell, local_row * math.prod(row_shape), part.view(-1))
                    rows[slice(low - first, high - first), *there[1:]] = part[:, *here[1:]]
        return rows[:, *box[1:]]

    def _span(self, key: str, cuts: split.Split, cell: split.Cell, start: int, target: Tensor) -> None:
        """Fill the flat `target` from `start` on in what `cell` held, out of as many files as that takes."""
        pieces = []
        for piece in sorted(self.pieces.get(key, [])):
            if split.first_alike(cuts, self.body["files"][piece.file]["cell"]) == split.first_alike(cuts, cell):
                pieces.append(piece)
        done = start
        stop = start + len(target)
        for at, piece in enumerate(pieces):
            if done >= stop or piece.start > done:
                break
            if at + 1 < len(pieces) and pieces[at + 1].start <= done:
                continue  # it ends too early, so its file need not be opened
            reader = self.reader(piece.file)
            end = min(stop, piece.start + reader.shape(key)[0])
            reader.read(key, done - piece.start, target[done - start : end - start])
            done = max(done, end)
        if done < stop:
            raise files.damaged(self.found / folder.MANIFEST, f"it lists no file with all of {key}")
