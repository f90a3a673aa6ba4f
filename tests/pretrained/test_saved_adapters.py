"""`weights=` with an adapter's folder, beside `PeftModel.from_pretrained`, and with a name on the Hub."""

import json
import shutil
from pathlib import Path
from unittest import mock

import huggingface_hub
import peft
import pytest
import torch
import transformers

import fmpt
from tests import models
from tests.checkpoint.test_export import STEP, assert_computes, loaded, lora, seeded, trained_in_turn
from tests.ranks import on, rank

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Has a base, and an adapter with which a norm was trained."""
    folder = tmp_path_factory.mktemp("home")
    seeded().save_pretrained(folder / "base", max_shard_size="30KB")
    fmpt.export(trained_in_turn(lora(loaded(folder / "base")), {}, ["lora_", "0.input_layernorm"]), folder / "adapter")
    return folder


def by_peft(home):
    return peft.PeftModel.from_pretrained(loaded(home / "base"), home / "adapter")


def assert_equal(state, model):
    torch.testing.assert_close(fmpt.state_dict(state), model.state_dict(), rtol=0, atol=0)


def naming(home, folder, **changes):
    shutil.copytree(home / "adapter", folder, dirs_exist_ok=True)
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return folder


def test_the_base_comes_from_where_the_adapter_says(home):
    def run():
        step = fmpt.build_step(models.own_loss, zero=3)
        assert_equal(step.init(lora(seeded(1)).to("meta"), weights=home / "adapter"), by_peft(home))
        assert_equal(step.init(lora(seeded(1)), weights=home / "adapter/adapter_model.safetensors"), by_peft(home))

    on(2, run)


def test_a_loaded_base_is_kept_and_only_rank_0_needs_it(home, tmp_path):
    adapter = naming(home, tmp_path / "adapter", base_model_name_or_path=str(tmp_path / "gone"))

    def run():
        model = lora(seeded()).to("meta" if rank() else "cpu")
        state = STEP.init(model, weights=adapter)
        assert_equal(state, by_peft(home))
        fmpt.export(state, tmp_path / "again")
        with pytest.raises(fmpt.CheckpointError, match=r"base model is not to be found.*gone"):
            STEP.init(model.to("meta"), weights=adapter)

    on(2, run)
    assert_equal(STEP.init(by_peft(home)), peft.PeftModel.from_pretrained(seeded(), tmp_path / "again"))
    seeded(2).save_pretrained(tmp_path / "another")
    state = STEP.init(lora(loaded(tmp_path / "another")), weights=home / "adapter")
    assert_equal(state, peft.PeftModel.from_pretrained(seeded(2), home / "adapter"))


def test_an_adapter_of_another_name_or_that_transformers_added(home):
    assert_computes(by_peft(home), STEP.init(lora(seeded(1), "french").to("meta"), weights=home / "adapter"))
    model = seeded(1).to("meta")
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]))
    assert_computes(by_peft(home), STEP.init(model, weights=home / "adapter"))


def test_a_new_head_is_the_adapters(home, tmp_path, recwarn):
    def classifier():
        return lora(transformers.LlamaForSequenceClassification.from_pretrained(home / "base"), task_type="SEQ_CLS")

    model = classifier()
    model.save_pretrained(tmp_path)
    assert_computes(model, STEP.init(classifier().to("meta"), weights=tmp_path))
    assert not [each for each in recwarn if "afresh" in str(each.message)]


@pytest.mark.parametrize("targets", [["q_proj"], ["lm_head"]])
def test_a_model_without_an_adapter_gets_it_merged_in(targets, tmp_path):
    seeded(tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    model = lora(loaded(tmp_path / "base"), target_modules=targets)
    model.save_pretrained(tmp_path / "adapter")
    assert_computes(model, STEP.init(seeded(1, tie_word_embeddings=True).to("meta"), weights=tmp_path / "adapter"))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"lora_alpha": 3}, "lora_alpha=8 where the model has 3"),
        ({"use_rslora": True}, "use_rslora"),
        ({"init_lora_weights": "olora"}, "init_lora_weights"),
        ({"r": 3}, "size mismatch"),
        ({"target_modules": ["q_proj", "v_proj"]}, r"Missing: .*v_proj"),
        ({"layers_to_transform": [0]}, r"Extra: .*layers\.1"),
        ({"modules_to_save": ["lm_head"]}, r"Missing: .*lm_head"),
    ],
)
def test_another_adapter_is_refused(settings, words, home):
    with pytest.raises(fmpt.CheckpointError, match=words):
        STEP.init(lora(seeded(), **settings), weights=home / "adapter")


def test_a_pickle_or_a_damaged_config_is_refused(home, tmp_path):
    naming(home, tmp_path)
    (tmp_path / "adapter_config.json").write_text("[1")
    with pytest.raises(fmpt.CheckpointError, match="is not an adapter's config"):
        STEP.init(lora(seeded()), weights=tmp_path)
    (tmp_path / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    with pytest.raises(fmpt.CheckpointError, match="never unpickles"):
        STEP.init(lora(seeded()), weights=tmp_path)


@pytest.fixture
def hub(home, tmp_path, monkeypatch):
    """Stands for the Hub's client. Gives the names that it was asked for."""
    shutil.copytree(home / "base", tmp_path / "hub/org/base")
    (tmp_path / "hub/org/base/pytorch_model.bin").write_text("a pickle")
    naming(home, tmp_path / "hub/org/adapter", base_model_name_or_path="org/base")
    asked = []

    def snapshot_download(name, allow_patterns, revision=None):
        asked.append(name)
        snapshot = tmp_path / "cache" / name
        snapshot.mkdir(parents=True, exist_ok=True)
        for file in (tmp_path / "hub" / name).iterdir():
            if any(map(file.match, allow_patterns)):
                shutil.copy(file, snapshot)
        return str(snapshot)

    monkeypatch.chdir(tmp_path)
    with mock.patch.object(huggingface_hub, "snapshot_download", snapshot_download):
        yield asked


def test_a_name_on_the_hub_and_an_adapter_whose_base_is_there(hub, home, tmp_path):
    assert_equal(STEP.init(seeded(1).to("meta"), weights="org/base"), seeded())
    assert_equal(STEP.init(lora(seeded(1)).to("meta"), weights="org/adapter"), by_peft(home))
    assert not list((tmp_path / "cache").rglob("*.bin"))
    with pytest.raises(fmpt.CheckpointError, match=r"'org/bse' does not exist.*Hub did not give"):
        STEP.init(seeded(), weights="org/bse")


@pytest.mark.parametrize("path", ["./base", "hub/base", "a/b/c", "/base", "base/", "model.safetensors", Path("base")])
def test_what_can_only_be_a_path_is_not_looked_up(path, hub):
    with pytest.raises(fmpt.CheckpointError, match="does not exist"):
        STEP.init(seeded(), weights=path)
    assert not hub


@pytest.mark.long
def test_a_model_from_the_real_hub():
    name = "distilbert/distilgpt2"
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(name))
    assert_equal(STEP.init(model, weights=name), loaded(name))
