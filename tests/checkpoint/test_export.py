"""An export reloads as the model that was exported, whatever its folder held and whatever was trained."""

import json
import os
import signal
import stat
from unittest import mock

import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import fmpt
from fmpt.checkpoint import files
from fmpt.checkpoint.whole import FullTensors
from tests import models
from tests.ranks import on, rank

pytestmark = pytest.mark.filterwarnings("ignore")
BATCH = models.text(1, rows=4)[0]
STEP = fmpt.build_step(models.own_loss, optimizer=fmpt.optim.sgd(0.5))
USERS = {"README.md": "mine", "tokenizer.json": "{}", "model.best.safetensors": "mine", "other/adapter_config.json": ""}


def seeded(seed=0, **changes):
    torch.manual_seed(seed)
    return models.llama(**changes)


def loaded(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def lora(model, name="default", **settings):
    settings = {"r": 2, "target_modules": ["q_proj"], "init_lora_weights": False} | settings
    return peft.get_peft_model(model, peft.LoraConfig(**settings), name)


def logits(model):
    return model(BATCH["input_ids"]).logits


def assert_computes(model, state):
    torch.testing.assert_close(logits(model.eval()), fmpt.apply(state, logits))


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def adapter_keys(folder):
    return {key for key in safetensors.torch.load_file(folder / "adapter_model.safetensors") if "lora_" not in key}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    seeded().save_pretrained(folder)
    return folder


# What the folder held


def pickled(folder, home):
    seeded(1).config.save_pretrained(folder)
    torch.save(seeded(1).state_dict(), folder / "pytorch_model.bin")


OLDER = {
    "adapter": lambda folder, home: lora(loaded(home), r=3).save_pretrained(folder),
    "merged": lambda folder, home: lora(loaded(home)).merge_and_unload().save_pretrained(folder),
    "shards": lambda folder, home: seeded(1, num_hidden_layers=3).save_pretrained(folder, max_shard_size="30KB"),
    "pickle": pickled,
    "base": lambda folder, home: loaded(home).save_pretrained(folder),
}


@pytest.mark.parametrize("kind", ["whole", "merged", "adapter"])
@pytest.mark.parametrize("older", OLDER)
def test_it_reloads_and_only_its_own_kind_of_file_is_replaced(older, kind, home, tmp_path):
    OLDER[older](tmp_path, home)
    (tmp_path / "other").mkdir()
    for name, text in USERS.items():
        (tmp_path / name).write_text(text)
    before = contents(tmp_path)
    state, _ = STEP(STEP.init(loaded(home) if kind == "whole" else lora(loaded(home))), BATCH)
    fmpt.export(state, tmp_path, merge=kind == "merged")

    assert_computes(loaded(tmp_path), state)
    after = contents(tmp_path)
    own = ("adapter_",) if kind == "adapter" else ("model-", "model.safetensors", "config", "generation")
    for name in before:
        stays = name in USERS or (older, kind) == ("base", "adapter")
        if stays or not name.startswith(own):
            assert after[name if stays else f"replaced-1/{name}"] == before[name]
    assert not [name for name in after if name.startswith(("model-", "fmpt-", "pytorch_model"))]


def test_a_model_that_cannot_generate_does_not_get_the_older_ones_settings(tmp_path):
    seeded().save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="moved generation_config.json to .*replaced-1"):
        fmpt.export(STEP.init(seeded().model), tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["config.json", "model.safetensors", "replaced-1"]


def test_an_adapter_with_a_name_does_not_leave_an_older_one_on_top(home, tmp_path):
    OLDER["adapter"](tmp_path, home)
    state = STEP.init(lora(loaded(home), "french"))
    fmpt.export(state, tmp_path)
    assert not (tmp_path / "adapter_config.json").exists()
    assert_computes(peft.PeftModel.from_pretrained(loaded(home), tmp_path / "french"), state)


def test_links_are_replaced_or_moved_and_never_written_through(home, tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    loaded(home).save_pretrained(blobs)
    OLDER["adapter"](blobs, home)
    snapshot.mkdir()
    for name in os.listdir(blobs):
        (snapshot / name).symlink_to(f"../blobs/{name}")
    before = contents(blobs)
    state = STEP.init(seeded(2, num_hidden_layers=1))
    fmpt.export(state, snapshot)
    assert contents(blobs) == before
    assert contents(snapshot)["replaced-1/adapter_model.safetensors"] == before["adapter_model.safetensors"]
    assert_computes(loaded(snapshot), state)


def test_into_the_folder_that_the_weights_came_from(tmp_path):
    seeded().save_pretrained(tmp_path)
    state, _ = STEP(STEP.init(lora(seeded(1)).to("meta"), weights=tmp_path), BATCH)
    for merge in (False, True, False, True):  # the second adapter lies on a base that has the first merged in
        fmpt.export(state, tmp_path, merge=merge)
        assert_computes(loaded(tmp_path), state)


@pytest.mark.parametrize("adapted", [False, True])
def test_permissions_are_those_of_the_replaced_file_or_else_the_umasks(adapted, home, tmp_path):
    state = STEP.init(lora(loaded(home)) if adapted else seeded())
    umask = os.umask(0o027)
    try:
        fmpt.export(state, tmp_path)
    finally:
        os.umask(umask)
    written = sorted(tmp_path.iterdir())
    assert {stat.S_IMODE(file.stat().st_mode) for file in written} == {0o640}
    modes = [0o600, 0o664, 0o400]
    for file, mode in zip(written, modes, strict=True):
        file.chmod(mode)
    fmpt.export(state, tmp_path)
    assert [stat.S_IMODE(file.stat().st_mode) for file in written] == modes


def test_private_shards_become_a_private_file(home, tmp_path):
    OLDER["shards"](tmp_path, home)
    for file in tmp_path.iterdir():
        file.chmod(0o600)
    fmpt.export(STEP.init(seeded()), tmp_path)
    assert stat.S_IMODE((tmp_path / "model.safetensors").stat().st_mode) == 0o600


# Interruptions


def interrupted(folder, what, where):
    """The third read on one rank sends a signal, or the disk is full."""
    state, read, calls = fmpt.build_step(models.own_loss, zero=3).init(seeded(3)), FullTensors.read, []

    def disturbed(self, names):
        values = read(self, names)
        calls.append(None)
        if len(calls) == 3 and rank() == where:
            if what == "full":
                raise OSError("No space left on device")
            signal.raise_signal(what)
        return values

    kind = {"full": fmpt.CheckpointError, signal.SIGTERM: SystemExit, signal.SIGINT: KeyboardInterrupt}[what]
    with mock.patch.object(FullTensors, "read", disturbed), pytest.raises(kind):
        fmpt.export(state, folder)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.parametrize(
    ("ranks", "what", "where"),
    [(1, signal.SIGTERM, 0), (2, signal.SIGTERM, 1), (2, "full", 1), (1, signal.SIGINT, 0)],
)
def test_an_interruption_leaves_the_old_folder_or_the_new_one(ranks, what, where, home, tmp_path):
    OLDER["adapter"](tmp_path, home)
    before = contents(tmp_path)
    on(ranks, interrupted, tmp_path, what, where)
    assert not list(tmp_path.glob("*.tmp"))
    if what == signal.SIGINT:
        torch.testing.assert_close(loaded(tmp_path).state_dict(), seeded(3).state_dict())
    else:
        assert contents(tmp_path) == before


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_disk_that_fills_up_stops_all_ranks(ranks, tmp_path):
    def write(path, forms, tensors):
        next(tensors)
        raise OSError("No space left on device")

    def run():
        state = fmpt.build_step(models.own_loss, zero=3).init(seeded())
        with mock.patch.object(files, "write", write), pytest.raises(fmpt.CheckpointError, match="No space"):
            fmpt.export(state, tmp_path / "new")

    on(ranks, run)
    assert not os.listdir(tmp_path)


def test_a_programs_own_handler_is_left_to_decide(tmp_path):
    state, read, heard = STEP.init(seeded()), FullTensors.read, []
    before = signal.signal(signal.SIGTERM, lambda *args: heard.append(args))
    try:
        with mock.patch.object(FullTensors, "read", lambda *args: signal.raise_signal(signal.SIGTERM) or read(*args)):
            fmpt.export(state, tmp_path)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert heard
    assert_computes(loaded(tmp_path), state)


def test_a_killed_exports_draft_is_removed_and_a_refusal_changes_nothing(home, tmp_path):
    OLDER["adapter"](tmp_path, home)
    (tmp_path / "model.safetensors").mkdir()
    before = contents(tmp_path)
    (tmp_path / f"fmpt-{'0' * 16}.tmp").mkdir()
    (tmp_path / f"fmpt-{'0' * 16}.tmp/model.safetensors").write_text("half")
    with pytest.raises(fmpt.CheckpointError, match="is a folder"):
        fmpt.export(STEP.init(seeded()), tmp_path)
    assert contents(tmp_path) == before


# What was trained


def trained_in_turn(model, settings, *choices):
    step = fmpt.build_step(models.own_loss, optimizer=fmpt.optim.sgd(0.5), **settings)
    state = model
    for chosen in choices:
        state, _ = step(step.init(state, trainable=lambda name, chosen=chosen: any(map(name.count, chosen))), BATCH)
    return state


@pytest.mark.any_device
def test_an_adapter_goes_out_and_in_again(home, tmp_path):
    state = trained_in_turn(lora(loaded(home)), {"amp": "bf16"}, ["norm"], ["lora_"])
    fmpt.export(state, tmp_path)
    again = STEP.init(lora(loaded(home)).to("meta"), weights=tmp_path)
    torch.testing.assert_close(fmpt.state_dict(again), fmpt.state_dict(state), rtol=0, atol=0)
    fmpt.export(state, tmp_path, merge=True)
    want = peft.PeftModel.from_pretrained(loaded(home), tmp_path / "replaced-1", torch_device="cpu").merge_and_unload()
    torch.testing.assert_close(loaded(tmp_path).state_dict(), want.state_dict())


@pytest.mark.parametrize(
    ("ranks", "settings", "has_a_home"), [(1, {}, False), (2, {"zero": 3, "amp": "bf16"}, True), (2, {"tp": 2}, True)]
)
def test_an_adapter_has_what_is_or_was_trained_in_its_base_and_no_more(ranks, settings, has_a_home, tmp_path):
    def base():
        return seeded(tie_word_embeddings=True, attention_bias=True)

    def run():
        model = lora(loaded(tmp_path / "base") if has_a_home else base())
        state = trained_in_turn(model, settings, ["embed", "1.self_attn.q_proj.base"], ["lora_", "0.input_layernorm"])
        fmpt.export(state, tmp_path / "adapter")
        return fmpt.state_dict(state)

    base().save_pretrained(tmp_path / "base")
    want = on(ranks, run)[0]
    reloaded = peft.PeftModel.from_pretrained(base(), tmp_path / "adapter")
    torch.testing.assert_close(reloaded.state_dict(), want, rtol=0, atol=0)
    assert len(adapter_keys(tmp_path / "adapter")) == 5
    if has_a_home:
        torch.testing.assert_close(logits(loaded(tmp_path / "adapter")), logits(reloaded))


def test_what_peft_loaded_into_the_base_is_exported_again(home, tmp_path):
    fmpt.export(trained_in_turn(lora(loaded(home)), {}, ["lora_", "norm", "up_proj"]), tmp_path / "first")
    state = STEP.init(peft.PeftModel.from_pretrained(loaded(home), tmp_path / "first", is_trainable=True))
    fmpt.export(state, tmp_path / "second")
    assert adapter_keys(tmp_path / "second") == adapter_keys(tmp_path / "first")
    assert_computes(peft.PeftModel.from_pretrained(loaded(home), tmp_path / "second"), state)


def test_a_base_in_16_bits_is_not_taken_for_changed(home, tmp_path):
    fmpt.export(STEP.init(lora(loaded(home, dtype=torch.bfloat16).float())), tmp_path)
    assert not adapter_keys(tmp_path)


def adapter_of(model, settings, folder):
    state = fmpt.build_step(models.own_loss, **settings).init(model)
    fmpt.export(state, folder)
    return fmpt.state_dict(state)


@pytest.mark.parametrize(
    ("ranks", "settings"), [(1, {"amp": "bf16"}), (1, {"quantize": "nf4"}), (2, {"zero": 3, "amp": "bf16"})]
)
def test_one_value_that_was_edited_before_init_is_exported(ranks, settings, tmp_path):
    seeded(hidden_size=64, intermediate_size=320).save_pretrained(tmp_path / "base")
    model = lora(loaded(tmp_path / "base"))
    edited = ["base_model.model.model.layers.1.mlp.up_proj.weight", "base_model.model.model.norm.weight"]
    for name in edited:
        model.get_parameter(name).view(-1)[-1] *= 1 + 2**-20  # which 16 bits do not show
    held = on(ranks, adapter_of, model, settings, tmp_path / "adapter")[0]
    want = model.state_dict()
    if "quantize" in settings:  # the values that the adapter is trained on
        want[edited[0]] = held[edited[0]]
    assert adapter_keys(tmp_path / "adapter") == set(edited)
    got = peft.PeftModel.from_pretrained(loaded(tmp_path / "base"), tmp_path / "adapter")
    torch.testing.assert_close(got.state_dict(), want, rtol=0, atol=0)


def test_an_edited_expert_is_exported_although_the_file_has_it_in_pieces(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=32, num_hidden_layers=1, num_local_experts=2, **sizes)
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path / "base")
    model = lora(loaded(tmp_path / "base"))
    model.get_base_model().model.layers[0].mlp.experts.down_proj[-1] += 1
    fmpt.export(STEP.init(model), tmp_path / "adapter")
    assert len(adapter_keys(tmp_path / "adapter")) == 1
    got = peft.PeftModel.from_pretrained(loaded(tmp_path / "base"), tmp_path / "adapter")
    torch.testing.assert_close(got.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_new_head_that_nobody_trained(home, tmp_path):
    def classifier():
        return transformers.LlamaForSequenceClassification.from_pretrained(home)

    state = STEP.init(lora(classifier()))
    fmpt.export(state, tmp_path)
    assert_computes(peft.PeftModel.from_pretrained(classifier(), tmp_path), state)


def test_the_statistics_of_a_frozen_norm(tmp_path):
    def base():
        torch.manual_seed(0)
        return models.mlp(nn.BatchNorm1d(16))

    step = fmpt.build_step(models.mse)
    state, _ = step(step.init(lora(base(), target_modules=["0"])), models.points(1)[0])
    fmpt.export(state, tmp_path)
    got = peft.PeftModel.from_pretrained(base(), tmp_path).state_dict()
    torch.testing.assert_close(got, fmpt.state_dict(state), rtol=0, atol=0)


@pytest.mark.parametrize("by", ["peft", "transformers"])
def test_each_of_several_adapters_loads_alone(by, home, tmp_path):
    other = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    if by == "peft":
        model = lora(loaded(home))
        model.add_adapter("other", other)
    else:
        model = loaded(home)
        model.add_adapter(other, "other")
        model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    state = trained_in_turn(model, {}, ["lora_", "q_proj", "v_proj"])
    fmpt.export(state, tmp_path)
    model.load_state_dict(fmpt.state_dict(state))
    for name, folder in {"default": tmp_path, "other": tmp_path / "other"}.items():
        model.set_adapter(name)
        torch.testing.assert_close(logits(peft.PeftModel.from_pretrained(loaded(home), folder)), logits(model))


def test_a_prompt_with_trained_norms(home, tmp_path):
    model = peft.get_peft_model(loaded(home), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    state = trained_in_turn(model, {}, ["prompt_encoder", "norm"])
    fmpt.export(state, tmp_path)
    assert_computes(peft.PeftModel.from_pretrained(loaded(home), tmp_path), state)


def test_what_an_adapter_cannot_hold_is_refused_by_name(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    seeded(tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    model = loaded(tmp_path / "base")
    model.lm_head.weight = nn.Parameter(model.lm_head.weight + 1)
    with pytest.raises(fmpt.ModelError, match=r"ties .*lm_head\.weight.*merge=True"):
        fmpt.export(STEP.init(lora(model)), tmp_path / "out")

    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    sizes = {"block_out_channels": [8], "layers_per_block": 1, "norm_num_groups": 4, "cross_attention_dim": 8}
    unet = diffusers.UNet2DConditionModel(8, attention_head_dim=2, **blocks, **sizes)
    unet.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q"]))
    with pytest.raises(fmpt.ModelError, match=r"conv_in\.bias.*merge=True"):
        fmpt.export(STEP.init(unet, trainable=["lora_A", "conv_in"]), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_config_does_not_lead_to_another_file(tmp_path):
    model = seeded()
    model.config.transformers_weights = "model.best.safetensors"
    fmpt.export(STEP.init(model), tmp_path)
    assert "transformers_weights" not in json.loads((tmp_path / "config.json").read_text())
