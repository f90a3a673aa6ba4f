"""Frozen weights come back exact, and are in some file. The independent values are those of the user's own model."""

import copy
import itertools
import os
import shutil
import tempfile
from unittest import mock

import huggingface_hub.constants
import peft
import pytest
import safetensors.torch
import torch
import transformers

import fmpt
from fmpt.sharding.layout import fingerprints
from fmpt.state import layout_of, static_of
from fmpt.step import init
from tests import models
from tests.oracle import same_bits, tree_map
from tests.ranks import on, rank

BATCH = models.points(1)[0]
BODY = ["0.weight", "0.bias", "2.weight", "2.bias"]
PLAN = {"2": "whole"}


def mlp(seed=0):
    torch.manual_seed(seed)
    return models.mlp(width=67)  # which divides over no grid


def build(**settings):
    return fmpt.build_step(models.mse, **settings)


def body(weights):
    return {name: weights[name] for name in BODY}


def exact(state, want):
    if any(bucket.codec for bucket in layout_of(state).buckets):
        state = build().init(state)
    assert same_bits(body(fmpt.state_dict(state)), body(want))


def stored(folder):
    keys = [key for file in folder.glob("*.safetensors") for key in safetensors.torch.load_file(file)]
    return {key.removeprefix("params/") for key in keys if key.startswith("params/")}


def test_a_fingerprint_is_as_the_manual_defines_it():
    def factor(dim, index):
        mixed = ((dim << 48) + index + 1) * 0x9E3779B97F4A7C15 % 2**64
        mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB % 2**64
        return mixed ^ mixed >> 31 | 1

    values = torch.randn(2, 3, 5)
    total = 0
    for i, j, k in itertools.product(*map(range, values.shape)):
        total += int(values[i, j, k].view(torch.int32)) * factor(0, i) * factor(1, j) * factor(2, k)
    with mock.patch.object(fingerprints, "_AT_ONCE_ON_CPU", 11):
        assert fingerprints.of_whole(values) == total % 2**64


def through_every_layout(folder):
    layouts = [
        {"amp": "bf16"},
        {"amp": "fp16", "zero": 2, "offload": True},
        {"amp": "bf16", "zero": 3, "quantize": "nf4"},
        {"amp": "bf16", "compact": True, "tp": fmpt.tensor_parallel(2, plan=PLAN)},
        {"quantize": "fp4", "tp": fmpt.tensor_parallel(2, plan=PLAN)},
    ]
    model = mlp()
    want = copy.deepcopy(model.state_dict())
    state = build(amp="fp16").init(model, trainable="4")
    with torch.no_grad():
        model[2].weight.zero_()
    for at, settings in enumerate(layouts):
        step = build(**settings)
        fmpt.save(state, folder / "whole")
        fmpt.save(state, folder / "head", frozen=False)
        loaded = fmpt.load(folder / "whole", like=step.init(mlp(seed=at + 1), trainable="4"))
        state = step.init(state)
        assert same_bits(loaded.params, state.params)
        exact(loaded, want)
        exact(fmpt.load(folder / "head", like=step.init(mlp(), trainable="4")), want)
        state, _ = step(state, step.shard(BATCH))
        exact(state, want)
    exact(build(amp="bf16", zero=3).init(state, trainable="*"), want)


@pytest.mark.any_device
def test_they_are_exact_through_every_layout_a_checkpoint_and_a_thaw(tmp_path):
    on(2, through_every_layout, tmp_path)


@pytest.mark.parametrize(
    "settings", [{"pp": 2, "zero": 1}, {"tp": 4, "tp_mode": "2d"}, {"zero": fmpt.zero_shard(3, within=2)}]
)
@pytest.mark.sweep(every=3)
def test_a_transformer_from_a_file_that_is_then_written_over(settings, tmp_path):
    model = models.llama()
    model.save_pretrained(tmp_path / "base")

    def run():
        blank = models.llama().to("meta")
        step = fmpt.build_step(models.own_loss, amp="bf16", **settings)
        state = step.init(blank, weights=tmp_path / "base", trainable="norm")
        assert not stored(fmpt.save(state, tmp_path / "run", frozen=None))
        if rank() == 0:
            (tmp_path / "base/model.safetensors").write_bytes(b"")
        torch.distributed.barrier()
        fmpt.save(state, tmp_path / "run", frozen=None)
        return fmpt.state_dict(state)

    assert same_bits(on(4, run)[-1], dict(model.state_dict()))
    like = fmpt.build_step(models.own_loss).init(transformers.LlamaForCausalLM(model.config), trainable="norm")
    assert same_bits(fmpt.state_dict(fmpt.load(tmp_path / "run", like)), dict(model.state_dict()))


@pytest.mark.long
def test_launch_carries_them_both_ways():
    state = build(amp="bf16").init(mlp(), trainable="4")
    back = fmpt.launch(lambda state: build(amp="fp16", zero=3).init(state), 2, (state,))
    exact(back, mlp().state_dict())


@pytest.mark.any_device
def test_they_cost_a_share_on_disk_and_nothing_where_nothing_is_lost():
    def kept(state):
        return sum(each.part.nbytes for each in static_of(state).originals.values() if each.part is not None)

    def run():
        step = build(amp="bf16", zero=1)
        rounded, whole = step.init(mlp().bfloat16(), trainable="4"), step.init(mlp(), trainable="4")
        assert not static_of(rounded).originals and fmpt.memory(whole).bytes == fmpt.memory(rounded).bytes
        return kept(whole)

    assert sum(on(2, run)) == sum(values.nbytes for values in body(mlp().state_dict()).values())


def test_a_full_temporary_folder_is_an_error_on_every_rank():
    def run():
        folder = "/dev/null/full" if rank() else None
        with mock.patch.object(tempfile, "tempdir", folder), pytest.raises(fmpt.ConfigError, match="Set TMPDIR"):
            build(amp="bf16", zero=3).init(mlp(), trainable="4")

    on(2, run)


def test_a_weight_that_is_replaced_has_its_new_values_and_is_saved(tmp_path):
    def run():
        step = build(amp="bf16", zero=3)
        state = copy.deepcopy(tree_map(torch.clone, step.init(mlp(), trainable="4")))
        new = state.params["2.weight"] * (0 if rank() else 1)  # so one rank's part is as it was
        state = state.replace(params={"2.weight": new})
        got, want = fmpt.state_dict(state), mlp().state_dict()
        changed = got.pop("2.weight")
        assert all(torch.equal(values, want[name]) for name, values in got.items())
        assert changed[-1].eq(0).all() and torch.equal(changed[0], want["2.weight"][0].bfloat16().float())
        assert stored(fmpt.save(state, tmp_path, frozen=False)) == {"2.weight"}
        assert same_bits(fmpt.state_dict(fmpt.load(tmp_path, step.init(mlp(), trainable="4"))), fmpt.state_dict(state))

    on(2, run)


@pytest.mark.any_device
def test_a_body_that_was_trained_and_then_frozen_is_never_left_out(tmp_path):
    step = build(amp="bf16")
    trained, _ = step(step.init(mlp(), trainable=["2", "4"]), BATCH)
    state, want = step.init(trained, trainable="4"), fmpt.state_dict(trained)
    like = step.init(mlp(), trainable="4")
    for _ in range(2):  # also once it has been loaded
        assert stored(fmpt.save(state, tmp_path, frozen=False)) == {"2.weight", "2.bias"}
        state = fmpt.load(tmp_path, like)
        exact(state, want)
    exact(like, mlp().state_dict())
    model = mlp()
    assert model.load_state_dict(fmpt.state_dict(state, frozen=False), strict=False).missing_keys == BODY[:2]
    assert same_bits(dict(model.state_dict()), want)


def test_trained_weights_come_with_the_buffers_and_under_all_their_names():
    model = models.mlp(torch.nn.BatchNorm1d(16))
    model.tied = model[-1]
    model.register_buffer("scratch", torch.ones(1), persistent=False)
    found = fmpt.state_dict(build().init(model, trainable="tied"), frozen=False)
    buffers = {name for name, _ in model.named_buffers()} - {"scratch"}
    assert found.keys() == {"5.weight", "5.bias", "tied.weight", "tied.bias"} | buffers and len(buffers) == 3


def test_an_attached_state_follows_writes_to_a_frozen_weight():
    model = mlp()
    model[:3].requires_grad_(False)
    attached = fmpt.attach(model, amp="bf16")
    exact(attached.state, mlp().state_dict())
    model.load_state_dict(mlp(seed=1).state_dict())
    state = attached.state
    attached.detach()
    with torch.no_grad():
        model[2].weight.zero_()
    exact(state, mlp(seed=1).state_dict())


OTHER_BASES = {
    "one value": lambda weight: weight[5, 7].copy_(weight[5, 7].nextafter(torch.tensor(1.0))),
    "fine-tuned": lambda weight: weight.add_(torch.randn_like(weight), alpha=1e-4),
    "rows swapped": lambda weight: weight.copy_(weight.flip(0)),
    "transposed": lambda weight: weight.copy_(weight.T.clone()),
}


@pytest.mark.parametrize("saved", [{}, {"amp": "bf16"}, {"quantize": "nf4"}], ids=str)
def test_another_base_is_an_error(saved, tmp_path):
    fmpt.save(build(**saved).init(mlp(), trainable="4"), tmp_path, frozen=False)
    for change, settings in itertools.product(OTHER_BASES.values(), [{}, {"quantize": "nf4"}]):
        model = mlp()
        change(model[2].weight.data)
        with pytest.raises(fmpt.CheckpointError, match=r"another base: the frozen weights 2\.weight differ"):
            fmpt.load(tmp_path, build(**settings).init(model, trainable="4"))


def test_the_same_base_in_the_dtype_that_it_was_trained_in_is_no_other(tmp_path):
    step = build(amp="bf16")
    states = [step.init(model, trainable="4") for model in (mlp(), mlp().bfloat16())]
    for saved, like in (states, states[::-1]):
        assert same_bits(fmpt.load(fmpt.save(saved, tmp_path, frozen=False), like).params, saved.params)


def test_a_load_shares_the_frozen_weights_that_like_has_already(tmp_path):
    step = build(amp="bf16")
    like = step.init(mlp(), trainable="4")
    loaded = fmpt.load(fmpt.save(step.init(mlp(), trainable="4"), tmp_path), like)
    assert loaded.params["2.weight"].data_ptr() == like.params["2.weight"].data_ptr()
    exact(loaded, mlp().state_dict())


def adapted(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))


def test_only_what_the_models_own_files_hold_is_left_out(tmp_path, monkeypatch):
    snapshot = tmp_path / "hub/models--someone--tiny/snapshots" / ("a" * 40)
    models.llama().save_pretrained(snapshot)
    (snapshot.parent.parent / "refs").mkdir()
    (snapshot.parent.parent / "refs/main").write_text(snapshot.name)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    step, folders = fmpt.build_step(models.own_loss, amp="bf16"), itertools.count()

    def pretrained(name=snapshot, **options):
        return transformers.LlamaForCausalLM.from_pretrained(name, local_files_only=True, **options).train()

    def written(model, **options):
        names = stored(fmpt.save(step.init(model, **options), tmp_path / str(next(folders)), frozen=None))
        return {name.removeprefix("base_model.model.") for name in names}

    assert not written(adapted(pretrained()))
    assert not written(adapted(pretrained("someone/tiny", cache_dir=tmp_path / "hub", dtype=torch.bfloat16)))
    assert not written(adapted(models.llama()).to("meta"), weights=snapshot)
    assert not written(torch.nn.ModuleDict({"inner": pretrained()}), trainable="norm")
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
    assert not written(adapted(pretrained(quantization_config=config)))

    changed = pretrained()
    changed.resize_token_embeddings(changed.config.vocab_size + 8, mean_resizing=False)
    first, second = changed.model.layers[0].mlp, changed.model.layers[1].mlp
    first.up_proj, second.up_proj = second.up_proj, first.up_proj
    want = {"model.embed_tokens.weight", *(f"model.layers.{at}.mlp.up_proj.weight" for at in (0, 1))}
    assert written(adapted(changed)) - {"lm_head.weight"} == want

    unloaded = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(snapshot))
    assert len(written(adapted(unloaded))) > 14  # all but the norms, which start as the file's do
    assert written(mlp(), trainable="4") == set(BODY)


def test_a_large_base_in_4_bits_is_not_copied_from_its_file(tmp_path, monkeypatch):
    monkeypatch.setattr(init, "_TOO_MANY_TO_COPY", 0)
    file, want = tmp_path / "model.safetensors", mlp().state_dict()
    safetensors.torch.save_file(want, file)
    os.link(file, tmp_path / "same")
    state = build(quantize="nf4").init(mlp().to("meta"), weights=file, trainable="4")
    file.unlink()
    state = build(quantize="fp4").init(state)
    assert [each.part for each in static_of(state).originals.values()] == [None, None]
    exact(state, want)
    exact(fmpt.load(fmpt.save(state, tmp_path / "run"), build().init(mlp(seed=1), trainable="4")), want)
    (tmp_path / "same").write_bytes(b"")
    with pytest.raises(fmpt.CheckpointError, match="written over"):
        build().init(state)


@pytest.mark.parametrize("keep", [None, 2])
def test_they_are_written_once_for_each_folder(keep, tmp_path):
    def save(state, **options):
        folder = fmpt.save(state, tmp_path / "run", keep=keep, **options)
        folder = folder.wait() if options else folder
        return folder, {file.name for file in folder.glob("*-frozen*")}

    def run():
        step = build(amp="bf16", tp=fmpt.tensor_parallel(2, plan=PLAN))
        state = step.init(mlp(), trainable="4")
        names = save(state)[1]
        for _ in range(3):
            state, _ = step(state, BATCH)
            assert save(state, background=True)[1] == names
        return names

    names, step = on(2, run)[0], build()
    like = step.init(mlp(seed=1), trainable="4")
    state = fmpt.load(tmp_path / "run", like)
    folder, again = save(state)
    assert again == names and len({file.stat().st_ino for file in tmp_path.rglob("*-frozen*")}) == 2
    exact(fmpt.load(shutil.copytree(folder, tmp_path / "copy"), like), mlp().state_dict())

    damaged = folder / min(names)
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"x")
    os.utime(damaged, (0, 0))  # as any later write would change it, whatever the clock's resolution
    exact(fmpt.load(save(state)[0], like), mlp().state_dict())
    exact(fmpt.load(save(like)[0], state), mlp(seed=1).state_dict())
    with mock.patch.object(os, "link", side_effect=PermissionError):
        exact(fmpt.load(save(like)[0], state), mlp(seed=1).state_dict())
