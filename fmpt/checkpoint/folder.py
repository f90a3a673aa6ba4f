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
    """Turns what the system says into an error of ours."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"Could not {action} {path}: {error}. Free some space, or use a folder that every rank may read and "
            "write. What was saved before is unharmed."
        ) from error


def sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _seal(body: Any) -> str:
    return checksum(json.dumps(body).encode())


def commit(folder: Path, token: str, body: dict[str, Any]) -> None:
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
    """The verified body of the folder's manifest."""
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
        listed = manifest(folder)["files"] if (folder / MANIFEST).exists() else ()
        for path in folder.iterdir():
            if OURS.fullmatch(path.name) and path.name not in listed:
                path.unlink()


def numbered(root: Path) -> list[tuple[int, Path]]:
    """The folders that saves with `keep` have made, oldest first."""
    names = os.listdir(root) if root.is_dir() else []
    return sorted((int(found[1]), root / name) for name in names if (found := _NUMBERED.fullmatch(name)))


@contextlib.contextmanager
def locked(root: Path, writes: bool) -> Iterator[None]:
    """Keeps other jobs from saving in `root` meanwhile. The system releases the lock if this process dies."""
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
    with explained("save to", root):
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=root, buffering=0) as file:
            file.write(b"\0")
        _require_one_kind(root, keep)


def _require_one_kind(path: Path, keep: int | None) -> None:
    series = [folder for _, folder in numbered(path) if (folder / MANIFEST).exists()]
    if (path / MANIFEST).exists() if keep else series:
        raise CheckpointError(
            f"{path} holds {'one checkpoint' if keep else 'a series of checkpoints'} already, and a save "
            f"{'with' if keep else 'without'} keep= would make it unclear which is the latest. Use another folder."
        )


def prepare(path: Path, keep: int | None) -> Path:
    """Make the folder that a save to `path` writes in."""
    _require_one_kind(path, keep)
    if keep:
        path /= f"checkpoint-{max((number for number, _ in numbered(path)), default=0) + 1:06d}"
    path.mkdir(parents=True, exist_ok=True)
    sweep(path)
    return path


def prune(root: Path, keep: int) -> None:
    folders = [folder for _, folder in numbered(root)]
    kept = [folder for folder in folders if (folder / MANIFEST).exists()][-keep:]
    for folder in (folder for folder in folders if folder not in kept):
        with contextlib.suppress(OSError):  # a folder that holds the user's files too stays
            (folder / MANIFEST).unlink(missing_ok=True)
            sweep(folder)
            folder.rmdir()


def latest(path: str | os.PathLike) -> Path | None:
    """The newest complete checkpoint at `path`: that folder, or the last of a series in it. None if there is none."""
    root = require_path("path", path)
    with explained("read", path):
        folders = [root, *(folder for _, folder in reversed(numbered(root)))]
        return next((folder for folder in folders if (folder / MANIFEST).is_file()), None)
