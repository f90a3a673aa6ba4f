import os
import resource
import shutil
import threading
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers

import fmpt
from fmpt.checkpoint import files
from tests import models
from tests.laws.test_unusual_models import OddWeights, lora
from tests.oracle import distance, same_bits
from tests.programs import python, thinned
from tests.ranks import Ranks, on, rank


def train(settings, batches, load=None, save=None, dropout=0.0):
    torch.manual_seed(0 if load is None else 99)
    optimizer = fmpt.optim.adamw(fmpt.schedules.cosine(1e-2, 9), eps=1e-3)
    step = fmpt.build_step(models.own_loss, optimizer=optimizer, weight=fmpt.count_tokens, **settings)
    state = step.init(models.gpt2(dropout))
    state = fmpt.load(load, like=state) if load else state
    for batch in models.text(8)[batches]:
        state, _ = step(state, step.shard(batch))
    if save:
        fmpt.save(state, save, meta={"position": batches.stop})
    return fmpt.state_dict(state), state.scaler, state.step, state.rng


def test_resuming_in_new_processes_changes_no_bit(tmp_path):
    settings = {"zero": 2, "accum": 2, "amp": fmpt.amp("fp16", init_scale=2**18, growth_interval=2, hysteresis=2)}
    straight = on(2, train, settings, slice(8), dropout=0.2)[0]
    on(2, train, settings, slice(5), save=tmp_path / "a/b", dropout=0.2)
    fresh = Ranks(2)
    try:
        assert same_bits(fresh.run(train, settings, slice(5, 8), load=tmp_path / "a/b", dropout=0.2)[0], straight)
    finally:
        fresh.stop()
    assert 1 < straight[2] < 8 and fmpt.read_meta(tmp_path / "a/b") == {"position": 5}


LAYOUTS = [(2, {"zero": 2}), (1, {}), (3, {"zero": 3, "offload": True}), (4, {"zero": 1}), (4, {"tp": 2, "zero": 3})]
LAYOUTS += [(4, {"tp": 4}), (4, {"tp": 4, "tp_mode": "2d"})]


@pytest.mark.parametrize(("turn", "first"), list(enumerate([LAYOUTS[0], LAYOUTS[4], LAYOUTS[6]])))
def test_loads_under_any_layout(turn, first, tmp_path):
    middle = on(first[0], train, first[1], slice(2), save=tmp_path)[0][0]
    want = train({}, slice(3))[0]
    for ranks, settings in thinned(LAYOUTS, 3, turn):
        assert distance(on(ranks, train, settings, slice(2, 3), load=tmp_path)[-1][0], want, middle) < 1e-4
    assert same_bits(train({"amp": "bf16"}, slice(0), load=tmp_path)[0], middle)


def small(**settings):
    torch.manual_seed(0)
    step = fmpt.build_step(models.mse, **settings)
    return step, step(step.init(OddWeights()), models.points()[0])[0]


@pytest.mark.any_device
def test_odd_weights_and_many_chunks(tmp_path):
    def run():
        with mock.patch.object(files, "CHUNK", 64):
            _, state = small(zero=3, amp="bf16")
            assert same_bits(fmpt.load(fmpt.save(state, tmp_path), like=state), state)
            assert same_bits(fmpt.state_dict(fmpt.load(tmp_path, like=small()[1])), fmpt.state_dict(state))

    on(3, run)


@pytest.mark.any_device
def test_a_lora_run_without_its_base(tmp_path):
    step = fmpt.build_step(models.own_loss, amp="bf16")
    first = step.init(lora())
    state, _ = step(first, models.text()[0])
    (file,) = fmpt.save(state, tmp_path, frozen=False).glob("*.safetensors")
    assert not any("embed_tokens" in key for key in safetensors.torch.load_file(file))
    assert same_bits(fmpt.load(tmp_path, like=first), state)


def test_every_damage_is_named_on_every_rank(tmp_path):
    on(2, lambda: fmpt.save(small(zero=2)[1], tmp_path / "good"))
    manifest, *shards = sorted((tmp_path / "good").iterdir(), key=lambda path: (path.suffix, path.name))
    assert manifest.name == "fmpt-checkpoint.json"
    frozen, *_, first, second = shards

    def flip(at):
        return lambda data: data[:at] + bytes([data[at] ^ 1]) + data[at:][1:]

    damages = [(second, lambda data: data[:-1], "bytes, not"), (first, lambda data: None, "is missing")]
    damages += [(file, flip(at), "checksum") for file in (first, second) for at in (2, 40, -1, -999)]
    damages += [(frozen, flip(-1), "checksum"), (frozen, lambda data: None, "is missing")]
    damages += [(manifest, flip(-30), "damaged"), (manifest, lambda data: data[:99], "not a manifest")]
    damages += [(manifest, lambda data: data.replace(b'"format": 2', b'"format": 3'), "format 3.*Upgrade")]

    def refused(folder, words):
        with pytest.raises(fmpt.CheckpointError, match=words):
            fmpt.load(folder, like=small(zero=3)[1])

    for at, (file, damage, words) in enumerate(damages):
        broken = Path(shutil.copytree(file.parent, tmp_path / str(at))) / file.name
        data = damage(file.read_bytes())
        broken.unlink() if data is None else broken.write_bytes(data)
        on(2, refused, broken.parent, f"{file.name}.*{words}")


def test_another_model_or_optimizer_is_refused(tmp_path):
    step = fmpt.build_step(models.mse)
    fmpt.save(step.init(models.mlp()), tmp_path)
    others = {
        r"another model.*0.weight \[16, 6\].*0.weight \[8, 6\]": step.init(models.mlp(width=8)),
        "another optimizer.*exp_avg": fmpt.build_step(models.mse, optimizer=fmpt.optim.sgd(1)).init(models.mlp()),
        "other trainable weights.*0.weight": step.init(models.mlp(), trainable="4"),
    }
    for words, like in others.items():
        with pytest.raises(fmpt.CheckpointError, match=words):
            fmpt.load(tmp_path, like=like)
    with pytest.raises(fmpt.CheckpointError, match="no checkpoint"):
        fmpt.load(tmp_path / "nothing", like=like)
    with pytest.raises(fmpt.CheckpointError, match="must be JSON"):
        fmpt.save(like, tmp_path, meta=torch.ones(1))


def test_a_failed_save_is_the_same_error_everywhere_and_harms_nothing(tmp_path):
    def run():
        step, old = small(zero=2)
        new, _ = step(old, models.points()[1])
        before = set(fmpt.save(old, tmp_path / "run").iterdir())
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]) if rank() else limits)  # as if its disk were full
        with pytest.raises(fmpt.CheckpointError, match=r"Could not save.*too large"):
            fmpt.save(new, tmp_path / "run")
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        full = OSError(28, "No space left on device")
        with (
            mock.patch.object(os, "replace", side_effect=full),
            pytest.raises(fmpt.CheckpointError, match="No space left"),
        ):
            fmpt.save(new, tmp_path / "run")
        with pytest.raises(fmpt.CheckpointError, match="Could not save"):
            fmpt.save(new, tmp_path / "run/fmpt-checkpoint.json/under a file")
        assert same_bits(fmpt.load(tmp_path / "run", like=new), old) and set((tmp_path / "run").iterdir()) == before

    on(2, run)


def test_only_our_own_files_are_deleted_and_the_last_few_are_kept(tmp_path):
    step, state = small()
    (tmp_path / "one").mkdir()
    (tmp_path / "one/model.safetensors").write_text("mine")
    for at in range(4):
        state, _ = step(state, models.points()[0])
        fmpt.save(state, tmp_path / "one")
        folder = fmpt.save(state, tmp_path / "series", keep=2)
        if at == 0:
            (folder / "notes.txt").write_text("mine")
    assert len(list((tmp_path / "one").iterdir())) == 4 and (tmp_path / "one/model.safetensors").read_text() == "mine"
    assert [(path.name[-1], len(list(path.iterdir()))) for path in sorted(folder.parent.iterdir())] == [
        ("1", 1),
        ("3", 3),
        ("4", 3),
    ]
    (folder.parent / "checkpoint-000009").mkdir()  # as an interrupted save leaves it
    assert fmpt.latest(folder.parent) == folder and fmpt.latest(tmp_path / "none") is None
    assert same_bits(fmpt.load(folder.parent, like=state), state)
    with pytest.raises(fmpt.CheckpointError, match="a series"):
        fmpt.save(state, folder.parent)


@pytest.mark.any_device
def test_saving_in_the_background_while_donating(tmp_path):
    def run():
        (step, state), want, go, write = small(zero=3, donate=True), small(zero=3)[1], threading.Event(), files.write
        with mock.patch.object(files, "write", lambda *args: (go.wait(60), write(*args))[1]):
            saving = fmpt.save(state, tmp_path / "run", background=True)
            for batch in models.points():
                state, _ = step(state, batch)
            assert not saving.done()
            go.set()
            assert same_bits(fmpt.load(saving.wait(), like=state), want)
        fmpt.save(state, tmp_path / "run/fmpt-checkpoint.json/x", background=True)
        with pytest.raises(fmpt.CheckpointError, match="Could not save"):
            fmpt.save(state, tmp_path / "run")

    on(2, run)
    program = (
        "import fmpt, torch; fmpt.save(fmpt.build_step(len).init([torch.ones(1)]), '/dev/null/x', background=True)"
    )
    assert "Could not save" in python("-c", program, check=False)


@pytest.mark.parametrize("make", [models.gpt2, models.llama, lora])
@pytest.mark.any_device
@pytest.mark.sweep(every=2)
def test_export_is_read_by_from_pretrained(make, tmp_path):
    def run():
        torch.manual_seed(0)
        step, batch = fmpt.build_step(models.own_loss, zero=3, tp=2), models.text()[0]
        state, _ = step(step.init(make()), step.shard(batch))
        fmpt.export(state, tmp_path)
        return fmpt.apply(state, lambda model, ids: model(ids).logits.cpu(), batch["input_ids"])

    logits = on(4, run)[0]
    if make is lora:
        import peft

        torch.manual_seed(0)
        model = peft.PeftModel.from_pretrained(models.llama().half().float(), tmp_path)
    else:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
        assert not any(report.values())
    torch.testing.assert_close(model(models.text()[0]["input_ids"]).logits, logits)
