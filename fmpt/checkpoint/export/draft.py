"""An export is written into a temporary folder inside its target, and moved into place only when it is complete."""

import contextlib
import fcntl
import itertools
import os
import re
import secrets
import shutil
import signal
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from fmpt.checkpoint import folder
from fmpt.errors import CheckpointError
from fmpt.runtime import interrupts
from fmpt.sharding.comm.group import Group
from fmpt.sharding.comm.vote import Vote

_DRAFT = re.compile(r"fmpt-[0-9a-f]{16}\.tmp")
_ASIDE = "replaced"


class Older(NamedTuple):
    """The names of files in the target that cannot stay beside the export."""

    in_the_way: Sequence[str] = ()  # which are moved into a subfolder
    replaced: Sequence[str] = ()  # the same weights in other pieces, which are deleted


class Draft:
    """A scope in which rank 0 writes files under `path`. Without `commit`, the target stays as it was. Collective."""

    def __init__(self, world: Group, target: Path, stops_at_sigterm: bool) -> None:
        self.world = world
        self.target = target
        self.path = target / f"fmpt-{secrets.token_hex(8)}.tmp"
        self._stops_at_sigterm = stops_at_sigterm

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            with self.together() as is_rank_zero:
                if is_rank_zero:
                    self._make(stack)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()

    def _make(self, stack: contextlib.ExitStack) -> None:
        if not self.target.is_dir():
            self.target.mkdir(parents=True, exist_ok=True)
            stack.callback(_remove_if_empty, self.target)
        _remove_abandoned_drafts(self.target)
        stack.callback(shutil.rmtree, self.path, ignore_errors=True)
        self.path.mkdir(0o700)  # the files that it replaces may be private
        stack.enter_context(folder.locked(self.path, writes=True))

    @contextlib.contextmanager
    def together(self) -> Iterator[bool]:
        """Give a scope, and whether this is rank 0. If one rank fails in it, or has had SIGTERM, all ranks raise."""
        with Vote(self.world, "fmpt.export") as vote, folder.explained("export to", self.target):
            yield self.world.rank == 0
            vote.submit(terminated=self._stops_at_sigterm and interrupts.own() == signal.SIGTERM)
        if vote.result.any("terminated"):
            raise interrupts.stop_for(signal.SIGTERM)

    def check_in(self) -> None:
        """Raise on all ranks if one has failed or has had SIGTERM, so that none goes on into an all-gather alone."""
        with self.together():
            pass

    def commit(self, older: Older) -> Path | None:
        """Move the files into the target. Gives rank 0 the subfolder that took those in the way, if there were any."""
        aside = None
        with self.together() as is_rank_zero:
            if is_rank_zero:
                names = self._prepared(older)
                aside = _set_aside(self.target, older.in_the_way)
                for name in names:
                    (self.target / name).parent.mkdir(parents=True, exist_ok=True)
                    os.replace(self.path / name, self.target / name)  # replaces a link, and not what it leads to
                for replaced in older.replaced:
                    (self.target / replaced).unlink(missing_ok=True)
                folder.sync(self.target)
        return aside

    def _prepared(self, older: Older) -> list[Path]:
        """List the new files, once each is on the disk, has its permissions and has a place to go to."""
        names = [path.relative_to(self.path) for path in sorted(self.path.rglob("*")) if path.is_file()]
        usual = self.path / "usual"  # safetensors makes its files private, whatever the umask is
        usual.touch()
        for name in names:
            self._require_a_place(name)
            _sync(self.path / name)
            forerunners = [self.target / name]
            if name.suffix == ".safetensors":
                forerunners += [self.target / shard for shard in older.replaced]
            folder.take_permissions(self.path / name, next(filter(Path.exists, forerunners), usual))
        return names

    def _require_a_place(self, name: Path) -> None:
        place = self.target / name
        if place.is_dir() and not place.is_symlink():
            raise CheckpointError(f"{place} is a folder, and the export has a file of that name. Rename it.")
        if os.path.lexists(place.parent) and not place.parent.is_dir():
            raise CheckpointError(f"{place.parent} is a file, and the export has a folder of that name. Rename it.")


def _sync(file: Path) -> None:
    with open(file, "rb") as opened:
        os.fsync(opened.fileno())


def _set_aside(target: Path, names: Sequence[str]) -> Path | None:
    if not names:
        return None
    options = (target / f"{_ASIDE}-{number}" for number in itertools.count(1))
    aside = next(itertools.filterfalse(os.path.lexists, options))
    aside.mkdir()
    for name in names:
        file = target / name
        if file.is_symlink():  # a relative one, as in the Hub's cache, would lead nowhere from the subfolder
            (aside / name).symlink_to(os.path.join(os.pardir, file.readlink()))
            file.unlink()
        else:
            file.rename(aside / name)
    return aside


def _remove_abandoned_drafts(target: Path) -> None:
    """An export that is running holds a lock on its draft, which the system releases if the process is killed."""
    for path in target.iterdir():
        if not _DRAFT.fullmatch(path.name):
            continue
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(path)


def _remove_if_empty(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.rmdir()
