import pytest
import torch

import fmpt
from fmpt import cli
from tests import models
from tests.ranks import on


def meta_llama(**changes):
    with torch.device("meta"):
        return models.llama(hidden_size=512, intermediate_size=2048, num_hidden_layers=4, use_cache=False, **changes)


@pytest.mark.any_device
def test_state_follows_the_table_of_bytes_and_what_init_allocates():
    model = meta_llama()
    count = sum(weight.numel() for weight in model.parameters())
    for amp, table in [("bf16", [18, 6 + 12 / 4, 2 + 16 / 4, 18 / 4]), (None, [16, 8 + 8 / 4, 4 + 12 / 4, 16 / 4])]:
        settings = fmpt.plan(model, 4, amp=amp).settings
        assert [setting.state / count for setting in settings[:4]] == pytest.approx(table, rel=0.01)
    held = on(4, lambda: fmpt.memory(fmpt.build_step(len, zero=3).init(meta_llama())).total)[0]
    assert held + count == pytest.approx(settings[3].state, rel=0.01)
    assert settings[7].host == pytest.approx(3 * count, rel=0.01)


def test_activations_match_what_autograd_really_saves_and_decide_the_advice():
    ids = torch.ones(64, 32, dtype=torch.int64)
    batch, saved = {"input_ids": ids, "labels": ids}, {}
    model = models.llama(num_hidden_layers=8, use_cache=False)

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = model(**batch).loss
    settings = fmpt.plan(model, 2, batch=batch, amp=None).settings
    assert loss.requires_grad and settings[0].activations == pytest.approx(sum(saved.values()), rel=0.15)
    assert settings[4].activations < settings[0].activations / 2
    assert fmpt.plan(model, 2, settings[0].total, batch, amp=None).best["zero"] == 0
    assert fmpt.plan(model, 2, settings[4].total, batch, amp=None).best["remat"]
    assert fmpt.plan(model, 2, "10KB").best is None
    with pytest.raises(fmpt.ConfigError, match="80GiB"):
        fmpt.plan(model, memory="lots")


@pytest.mark.any_device
def test_command(tmp_path, capsys):
    meta_llama().config.save_pretrained(tmp_path)
    assert cli.main(["plan", str(tmp_path), "--ranks=4", "--memory=100MB", "--tokens=16"]) == 0
    assert "cheapest that fits: amp='bf16', zero=" in capsys.readouterr().out
    assert cli.main(["plan", str(tmp_path / "config.json"), "--ranks=0"]) == 2
    assert "ranks=0" in capsys.readouterr().err
