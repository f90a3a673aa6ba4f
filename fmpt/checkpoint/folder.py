"""A checkpoint's folder, and a series of them. Renaming a manifest into place is what commits a save.

Files are deleted only on the word of a manifest that can be read, or of the mark that an unfinished save has left.
No link is followed to do so.
"""

import contextlib
import fcntl
import json
import os
import re
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fmpt.checkpoint.files import checksum, damaged, is_whole
from fmpt.errors import CheckpointError, listing, require_path

FORMAT = 2
MANIFEST = "fmpt-checkpoint.json"
UNFINISHED = "fmpt-unfinished.tmp"  # stands in for the manifest while a folder is filled, and while it is emptied
OURS = re.compile(r"fmpt-([0-9a-f]{16})-((rank|frozen)\d{5,}\.safetensors|manifest\.tmp)")
_NUMBERED = re.compile(r"checkpoint-(\d{6,})")


@contextlib.contextmanager
def explained(action: str, path: object) -> Iterator[None]:
    """Turn what the system says into an error of ours."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"Could not {action} {path}: {error}. Free some space, or use a folder that every rank may read and "
            "write. What was saved before is unharmed."
        ) from error


def sync(folder: Path) -> None:
    """Write the names in `folder` through to the disk."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def take_permissions(file: Path, source: Path) -> None:
    """Give `file` the mode, group and owner of `source`, as far as the system lets us."""
    status = source.stat()
    with contextlib.suppress(OSError):  # a group that the user is not in
        os.chown(file, -1, status.st_gid)
    with contextlib.suppress(OSError):  # only root may give a file away
        os.chown(file, status.st_uid, -1)
    with contextlib.suppress(OSError):  # a file system without modes, such as a mounted bucket
        file.chmod(stat.S_IMODE(status.st_mode))


def _seal(body: Any) -> str:
    return checksum(json.dumps(body).encode())


def commit(folder: Path, token: str, body: dict[str, Any]) -> None:
    """Put a manifest with `body` in place, atomically. From then on the folder holds that checkpoint.

    Its new files take the permissions of the manifest that it replaces.
    """
    draft = folder / f"fmpt-{token}-manifest.tmp"
    with open(draft, "x") as file:
        file.write(json.dumps({"format": FORMAT, "checksum": _seal(body), "body": body}))
        file.flush()
        os.fsync(file.fileno())
    if _is_committed(folder):
        for new in folder.glob(f"fmpt-{token}-*"):
            take_permissions(new, folder / MANIFEST)
    sync(folder)  # the files' names must reach the disk before the manifest that lists them
    if (folder / UNFINISHED).exists():  # one rename then takes the mark away and commits
        draft = draft.replace(folder / UNFINISHED)
    os.replace(draft, folder / MANIFEST)
    sync(folder)
    sync(folder.parent)


def manifest(folder: Path) -> dict[str, Any]:
    """Read and verify the body of the folder's manifest."""
    path = folder / MANIFEST
    try:
        with explained("read", path):
            found = json.loads(path.read_bytes())
        if found["format"] > FORMAT:
            raise CheckpointError(
                f"{path} has format {found['format']}, and this fmpt reads up to {FORMAT}. Upgrade fmpt."
            )
        if found["format"] < 1 or found["checksum"] != _seal(found["body"]):
            raise damaged(path, "it does not match its checksum")
        if not all(map(OURS.fullmatch, found["body"]["files"])):
            raise damaged(path, "it lists files that are not a checkpoint's")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise damaged(path, f"it is not a manifest ({type(error).__name__})") from None
    return found["body"]


def sweep(folder: Path) -> None:
    """Delete our files that the manifest does not list: those of a replaced or an interrupted save."""
    with contextlib.suppress(CheckpointError, OSError):  # with a manifest that we cannot read, everything stays
        if _is_lost(folder):
            return
        listed = manifest(folder)["files"] if _is_committed(folder) else ()
        for path in folder.iterdir():
            if OURS.fullmatch(path.name) and path.name not in listed and not path.is_symlink():
                path.unlink()
        (folder / UNFINISHED).unlink(missing_ok=True)


def _is_committed(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def _is_lost(folder: Path) -> bool:
    """Tell whether the folder held a checkpoint whose manifest is gone, and not what an interrupted save leaves."""
    try:
        names = os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return _NUMBERED.fullmatch(folder.name) is not None and folder.is_symlink()
    if MANIFEST in names:
        return not _is_committed(folder) and os.path.lexists(folder / MANIFEST)
    if UNFINISHED in names:
        return False
    for name in names:  # saves of format 1 left no mark, but a file that is cut short, or a draft, shows one too
        match = OURS.fullmatch(name)
        if match and f"fmpt-{match[1]}-manifest.tmp" not in names and is_whole(folder / name):
            return True
    return False


def _require_nothing_lost(folders: list[Path]) -> None:
    for folder in folders:
        if _is_lost(folder):
            raise CheckpointError(
                f"{folder} has lost its manifest, {MANIFEST}, so its checkpoint can be neither read nor replaced. "
                "Restore that from a copy. To start afresh, delete the folder or use another."
            )


def _numbered(root: Path) -> list[tuple[int, Path]]:
    """The folders that saves with `keep` have made, oldest first."""
    if not root.is_dir():
        return []
    found = []
    for name in os.listdir(root):
        if match := _NUMBERED.fullmatch(name):
            found.append((int(match[1]), root / name))
    return sorted(found)


def _series(root: Path) -> list[Path]:
    """Those that hold a complete checkpoint."""
    return [folder for _, folder in _numbered(root) if _is_committed(folder)]


@contextlib.contextmanager
def locked(root: Path, writes: bool) -> Iterator[None]:
    """Keep other jobs from saving in `root` meanwhile. The system releases the lock if this process dies."""
    descriptor = os.open(root, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # a file system without locks
            fcntl.flock(descriptor, fcntl.LOCK_EX if writes else fcntl.LOCK_SH)
        yield
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough if a loader has forked since
        os.close(descriptor)


def require_writable(root: Path, keep: int | None) -> None:
    """Make `root`, and raise unless a save there with `keep` could work."""
    with explained("save to", root):
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=root, buffering=0) as file:
            file.write(b"\0")
        _previous(root, keep)


def _require_one_kind(path: Path, keep: int | None) -> None:
    if keep and _is_committed(path):
        holds = "one checkpoint"
        save = "with"
    elif not keep and _series(path):
        holds = "a series of checkpoints"
        save = "without"
    else:
        return
    raise CheckpointError(
        f"{path} holds {holds} already, and a save {save} keep= would make it unclear which is the latest. "
        "Use another folder."
    )


class Checkpoint(NamedTuple):
    """A folder, and the body of its manifest."""

    folder: Path
    body: dict[str, Any]


def _previous(root: Path, keep: int | None) -> Checkpoint | None:
    """Give the checkpoint that a save to `root` replaces or follows. Raise if that save would harm or hide one."""
    _require_one_kind(root, keep)
    latest(root)
    if not keep and _is_committed(root):
        previous = Checkpoint(root, manifest(root))
        _require_own_link(previous)
        return previous
    failures = []
    for folder in reversed(_series(root)):
        try:
            return Checkpoint(folder, manifest(folder))
        except CheckpointError as error:
            failures.append(error)
    if failures:
        raise failures[0]
    return None


def _require_own_link(previous: Checkpoint) -> None:
    """A link to a folder on another disk is one thing, and a link to another run's checkpoint another."""
    link = previous.folder
    if not link.is_symlink():
        return
    if "place" in previous.body:
        is_own = previous.body["place"].get("link") == _name_of(link)
    else:  # format 1 does not say
        is_own = not _NUMBERED.fullmatch(link.resolve().name)
    if not is_own:
        raise CheckpointError(
            f"{link} is a link to the checkpoint {link.resolve()}, which was not saved through it. Remove the link, "
            "or save to that path itself if you mean to replace it."
        )


def _name_of(path: Path) -> str:
    """Stands for an absolute path, which a checkpoint that is passed on should not reveal."""
    return checksum(os.fsencode(path.parent.resolve() / path.name))


def place_of(root: Path, target: Path) -> dict[str, Any]:
    """Say where a checkpoint is being written, so that later saves can tell it from one that was brought there."""
    if target != root:
        return {"name": target.name, "series": _name_of(root.resolve()), "inode": root.stat().st_ino}
    if root.is_symlink():
        return {"link": _name_of(root)}
    return {}


def prepare(root: Path, keep: int | None, weights: dict[str, Any]) -> tuple[Path, Checkpoint | None]:
    """Make the folder that a save of these `weights` to `root` writes in. Also gives the checkpoint before it."""
    previous = _previous(root, keep)
    target = root
    if keep:
        if previous is not None:
            _require_same_model(previous, weights)
        last = max((number for number, _ in _numbered(root)), default=0)
        target = root / f"checkpoint-{last + 1:06d}"
        target.mkdir()
    sweep(target)
    if not _is_committed(target):
        (target / UNFINISHED).touch()
        sync(target)
    return target, previous


def _shapes(weights: dict[str, Any]) -> set[str]:
    return {f"{name} {list(weight['shape'])}" for name, weight in weights.items()}


def _require_same_model(previous: Checkpoint, weights: dict[str, Any]) -> None:
    differing = _shapes(previous.body["weights"]) ^ _shapes(weights)
    if differing:
        raise CheckpointError(
            f"{previous.folder.parent} holds the checkpoints of another model, which keep= would delete. Only one of "
            f"the two has {listing(sorted(differing), 3)}. Use another folder."
        )


def prune(root: Path, keep: int) -> None:
    """Delete all but the last `keep` of the checkpoints that were saved to a series, and what is left of others."""
    folders = [folder for _, folder in _numbered(root) if not folder.is_symlink()]
    own = [folder for folder in folders if _was_saved_here(folder)]
    for folder in folders:
        with contextlib.suppress(OSError):  # a folder that holds the user's files too stays
            if folder in own[:-keep]:
                os.replace(folder / MANIFEST, folder / UNFINISHED)
                sync(folder)
            if not _is_committed(folder):
                sweep(folder)
                folder.rmdir()


def _was_saved_here(folder: Path) -> bool:
    """The series' folder may have been renamed, or restored to its path from a copy."""
    try:
        body = manifest(folder)
    except CheckpointError:
        return False
    if any((folder / name).is_symlink() for name in [MANIFEST, *body["files"]]):
        return False
    if "place" not in body:  # format 1 does not say
        return True
    then = body["place"]
    now = place_of(folder.parent, folder)
    return then.get("name") == now["name"] and (then["series"] == now["series"] or then["inode"] == now["inode"])


def latest(path: str | os.PathLike) -> Path | None:
    """Find the newest complete checkpoint at `path`: that folder, or the last of a series in it. Or give None.

    Where all that is left are checkpoints without their manifests it raises, so that no run starts over on them.
    """
    root = require_path("path", path)
    with explained("read", path):
        newest_first = [root, *(folder for _, folder in reversed(_numbered(root)))]
        for folder in newest_first:
            if _is_committed(folder):
                return folder
        _require_nothing_lost(newest_first)
    return None
