"""A checkpoint's folder. Renaming its manifest into place is what commits a save; only our own names are deleted."""

import contextlib
import fcntl
import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fmpt.checkpoint.files import checksum, damaged
from fmpt.errors import CheckpointError, require_path

FORMAT = 1
MANIFEST = "fmpt-checkpoint.json"
OURS = re.compile(r"fmpt-[0-9a-f]{16}-(rank\d{5,}\.safetensors|manifest\.tmp)")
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


def _seal(body: Any) -> str:
    return checksum(json.dumps(body).encode())


def commit(folder: Path, token: str, body: dict[str, Any]) -> None:
    """Put a manifest with `body` in place, atomically. From then on the folder holds that checkpoint."""
    draft = folder / f"fmpt-{token}-manifest.tmp"
    with open(draft, "x") as file:
        file.write(json.dumps({"format": FORMAT, "checksum": _seal(body), "body": body}))
        file.flush()
        os.fsync(file.fileno())
    sync(folder)  # the files' names must reach the disk before the manifest that lists them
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
        if found["format"] != FORMAT or found["checksum"] != _seal(found["body"]):
            raise damaged(path, "it does not match its checksum")
        if not all(map(OURS.fullmatch, found["body"]["files"])):
            raise damaged(path, "it lists files that are not a checkpoint's")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise damaged(path, f"it is not a manifest ({type(error).__name__})") from None
    return found["body"]


def sweep(folder: Path) -> None:
    """Delete our files that the manifest does not list: those of a replaced or an interrupted save."""
    with contextlib.suppress(CheckpointError, OSError):  # with a manifest that we cannot read, everything stays
        listed = manifest(folder)["files"] if _is_committed(folder) else ()
        for path in folder.iterdir():
            if OURS.fullmatch(path.name) and path.name not in listed:
                path.unlink()


def _is_committed(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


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
        _require_one_kind(root, keep)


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


def prepare(path: Path, keep: int | None) -> Path:
    """Make the folder that a save to `path` writes in."""
    _require_one_kind(path, keep)
    if keep:
        last = max((number for number, _ in _numbered(path)), default=0)
        path /= f"checkpoint-{last + 1:06d}"
    path.mkdir(parents=True, exist_ok=True)
    sweep(path)
    return path


def prune(root: Path, keep: int) -> None:
    """Delete all of a series but its last `keep` complete checkpoints."""
    kept = _series(root)[-keep:]
    for _, folder in _numbered(root):
        if folder in kept:
            continue
        with contextlib.suppress(OSError):  # a folder that holds the user's files too stays
            (folder / MANIFEST).unlink(missing_ok=True)
            sweep(folder)
            folder.rmdir()


def latest(path: str | os.PathLike) -> Path | None:
    """Find the newest complete checkpoint at `path`: that folder, or the last of a series in it. Or give None."""
    root = require_path("path", path)
    with explained("read", path):
        newest_first = [folder for _, folder in reversed(_numbered(root))]
        for folder in [root, *newest_first]:
            if (folder / MANIFEST).is_file():
                return folder
    return None
