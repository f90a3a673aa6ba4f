"""What a save may delete, and what it must refuse to start on."""

import contextlib
import itertools
import os
import shutil
import stat
from pathlib import Path
from unittest import mock

import pytest

import fmpt
from fmpt.checkpoint.folder import MANIFEST, locked
from tests import models
from tests.oracle import same_bits

STEP = fmpt.build_step(models.mse)


@pytest.fixture
def state():
    return STEP.init(models.mlp(), trainable="4")


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def link_files(source, target, which):
    target.mkdir()
    for file in source.iterdir():
        if which(file.name):
            (target / file.name).symlink_to(file)
        else:
            shutil.copy2(file, target)


BRANCHES = {
    "linked folder": lambda source, target: target.symlink_to(source),
    "linked manifest": lambda source, target: link_files(source, target, lambda name: name == MANIFEST),
    "linked files": lambda source, target: link_files(source, target, lambda name: name != MANIFEST),
    "copy": shutil.copytree,
    "hard links": lambda source, target: shutil.copytree(source, target, copy_function=os.link),
}


@pytest.mark.parametrize("branch", BRANCHES)
def test_pruning_leaves_what_was_brought_into_a_series(branch, state, tmp_path):
    source = fmpt.save(state, tmp_path / "first", keep=1)
    brought = tmp_path / "second" / source.name
    brought.parent.mkdir()
    BRANCHES[branch](source, brought)
    before = files_in(source), files_in(brought)
    for calls in range(3):
        last = fmpt.save(fmpt.load(brought.parent, state).replace(calls=calls), brought.parent, keep=1)
    assert (files_in(source), files_in(brought)) == before and sorted(brought.parent.iterdir()) == [brought, last]
    shutil.rmtree(source)
    assert same_bits(fmpt.load(last, state), state.replace(calls=2))


def test_a_series_goes_on_when_it_is_renamed_or_restored_and_spares_a_keepsake(state, tmp_path):
    first = fmpt.save(state, tmp_path / "a", keep=1)
    shutil.copytree(first, first.with_name("checkpoint-000000"))
    run = first.parent.rename(tmp_path / "b")
    fmpt.save(state, run, keep=1)
    shutil.copytree(run.rename(tmp_path / "backup"), run)
    fmpt.save(state, run, keep=1)
    assert sorted(os.listdir(run)) == ["checkpoint-000000", "checkpoint-000003"]


@pytest.mark.parametrize("keep", [None, 1])
@pytest.mark.parametrize("harm", [Path.unlink, lambda manifest: manifest.write_text("{")], ids=["missing", "damaged"])
def test_nothing_starts_over_on_a_checkpoint_without_its_manifest(harm, keep, state, tmp_path):
    harm(fmpt.save(state, tmp_path, keep=keep) / MANIFEST)
    before = files_in(tmp_path)
    for use in (lambda: fmpt.save(state, tmp_path, keep=keep), lambda: fmpt.read_meta(fmpt.latest(tmp_path))):
        with pytest.raises(fmpt.CheckpointError, match=r"lost its manifest|damaged"):
            use()
    assert files_in(tmp_path) == before


def test_a_series_goes_on_past_such_checkpoints_and_leaves_them(state, tmp_path):
    good, missing, damaged = (fmpt.save(state, tmp_path, keep=3) for _ in range(3))
    (missing / MANIFEST).unlink()
    (damaged / MANIFEST).write_text("{")
    before = files_in(missing), files_in(damaged)
    fmpt.save(state, tmp_path, keep=1)
    assert (files_in(missing), files_in(damaged)) == before and not good.exists()


def test_a_link_that_leads_nowhere_is_not_an_empty_series(tmp_path):
    (tmp_path / "checkpoint-000001").symlink_to(tmp_path / "unmounted")
    with pytest.raises(fmpt.CheckpointError, match="lost its manifest"):
        fmpt.latest(tmp_path)


@pytest.mark.parametrize("keep", [None, 1])
def test_a_kill_at_any_moment_of_two_saves_needs_no_repair(keep, state, tmp_path):
    """A kill leaves what a copy of the folder holds at that moment."""
    run, moments, numbers = tmp_path / "run", [], itertools.count()

    def copying(function):
        def call(*args, **kwargs):
            moments.append((shutil.copytree(run, tmp_path / str(next(numbers))), saved))
            return function(*args, **kwargs)

        return call

    with contextlib.ExitStack() as stack:
        for name in ("fsync", "replace", "unlink", "rmdir", "link"):
            stack.enter_context(mock.patch.object(os, name, copying(getattr(os, name))))
        for saved in range(2):
            fmpt.save(state.replace(calls=saved + 1), run, keep=keep)
    assert len(moments) > 15
    for folder, saved in moments:
        calls = 0 if fmpt.latest(folder) is None else fmpt.load(folder, state).calls
        assert calls in (saved, saved + 1)
        shutil.rmtree(run)
        folder.rename(run)
        with mock.patch.object(os, "fsync"):
            last = fmpt.save(state, run, keep=keep)
        assert len(files_in(run)) == 3 and same_bits(fmpt.load(last, state), state)


def test_a_first_save_of_format_1_that_was_cut_short_is_cleared_away(state, tmp_path):
    (tmp_path / f"fmpt-{'0' * 16}-rank00000.safetensors").write_bytes(b"\x40\0\0")
    assert fmpt.latest(tmp_path) is None and len(files_in(fmpt.save(state, tmp_path))) == 3


def test_a_link_is_saved_through_only_if_its_checkpoint_was(state, tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "own").symlink_to(tmp_path / "disk")
    for calls in range(2):
        fmpt.save(state.replace(calls=calls), tmp_path / "own")
    assert fmpt.load(tmp_path / "disk", state).calls == 1
    for at, other in enumerate([tmp_path / "disk", fmpt.save(state, tmp_path / "series", keep=1)]):
        before, link = files_in(other), tmp_path / f"best{at}"
        link.symlink_to(other)
        with pytest.raises(fmpt.CheckpointError, match="is a link to the checkpoint"):
            fmpt.save(state, link)
        assert files_in(other) == before


def test_another_model_does_not_join_a_series(state, tmp_path):
    fmpt.save(state, tmp_path, keep=1)
    before = files_in(tmp_path)
    with pytest.raises(fmpt.CheckpointError, match=r"another model.*0\.bias \[16\]"):
        fmpt.save(STEP.init(models.mlp(width=8)), tmp_path, keep=1)
    assert files_in(tmp_path) == before
    assert fmpt.save(STEP.init(state, trainable="*"), tmp_path, keep=1) == next(tmp_path.iterdir())


def test_a_private_checkpoint_stays_private(state, tmp_path):
    fmpt.save(state, tmp_path)
    for file in tmp_path.iterdir():
        file.chmod(0o600)
    fmpt.save(STEP.init(models.mlp(), trainable="2"), tmp_path)
    assert [stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()] == [0o600] * 3


def test_a_background_save_stays_where_it_began_when_the_directory_changes(state, tmp_path, monkeypatch):
    (tmp_path / "run").mkdir()
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    with locked(tmp_path / "run", writes=True):  # which holds the save back
        saving = fmpt.save(state, "run", keep=1, background=True)
        monkeypatch.chdir("elsewhere")
    assert saving.wait() == Path("run/checkpoint-000001")
    assert not os.listdir()
    assert same_bits(fmpt.state_dict(fmpt.load(tmp_path / "run", state)), fmpt.state_dict(state))
