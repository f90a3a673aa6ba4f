import sys

import pytest
import torch

import fmpt
from benchmarks import slow_link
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
    for amp, table in [("bf16", [18, 6 + 12 / 4, 2 + 16 / 4, 16 / 4]), (None, [16, 8 + 8 / 4, 4 + 12 / 4, 16 / 4])]:
        settings = fmpt.plan(model, 4, amp=amp).settings
        assert [setting.state / count for setting in settings[:4]] == pytest.approx(table, rel=0.01)
    held = on(4, lambda: fmpt.memory(fmpt.build_step(len, zero=3).init(meta_llama())).total)[0]
    assert held + count == pytest.approx(settings[3].state, rel=0.01)
    assert settings[7].host == pytest.approx(3 * count, rel=0.01)


@pytest.mark.parametrize("rows", [[1 << 15], [1 << 15, 1 << 14]], ids=["one", "two"])
def test_the_largest_of_the_huge_lone_buffers_is_counted_once(rows):
    with torch.device("meta"):
        frozen = [torch.nn.Embedding(count, 1024).requires_grad_(False) for count in rows]
        model = torch.nn.Sequential(*frozen, torch.nn.Linear(8, 8))
    level_3 = fmpt.plan(model, 2, amp=None).settings[3]
    assert level_3.in_flight == pytest.approx(frozen[0].weight.nbytes, rel=0.001)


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
    cluster = ["--ranks=4", "--per-machine=2", "--bandwidths", "100GB/s", "10Gbit/s", "--tokens=16"]
    assert cli.main(["plan", str(tmp_path), *cluster]) == 0
    assert "leaves a machine" in capsys.readouterr().out


def on_a_cluster(bandwidths, memory=None, **more):
    ids = torch.ones(4, 32, dtype=torch.int64)
    batch = {"input_ids": ids, "labels": ids}
    return fmpt.plan(meta_llama(), 16, memory, batch, per_machine=8, bandwidths=bandwidths, flops=1e12, **more)


def test_the_ranking_follows_the_links_and_the_memory():
    even, slow = on_a_cluster(("1TB", "1TB")), on_a_cluster(("1TB", "1MB"), accum=4)
    assert "pp" not in even.best and (slow.best["pp"], slow.best["accum"]) == (2, 8)
    seconds = [setting.seconds for setting in slow.settings if not setting.keywords["offload"]]
    assert seconds == sorted(seconds)
    flat = [s for s in slow.settings if "pp" not in s.keywords and not s.keywords["remat"] | s.keywords["offload"]]
    order = [repr(setting.keywords["zero"]) for setting in flat]
    assert order.index(repr(fmpt.zero_shard(3, within=8))) < order.index("3")
    least = min(slow.settings, key=lambda setting: setting.total)
    assert repr(on_a_cluster(("1TB", "1MB"), least.total, accum=4).best) == repr(least.keywords)
    assert on_a_cluster(("1TB", "1MB"), "10KB").best is None
    in_bits = on_a_cluster(("8Tbps", "8Mbit/s"), accum=4)
    assert [setting.seconds for setting in in_bits.settings] == [setting.seconds for setting in slow.settings]


def test_arithmetic_is_six_times_weights_times_tokens_and_a_pipeline_adds_its_bubble():
    count = sum(weight.numel() for name, weight in meta_llama().named_parameters() if "embed" not in name)
    settings = on_a_cluster((1e30, 1e30), accum=3).settings
    plain, staged = (next(s.seconds for s in settings if s.keywords.get("pp") == pp) for pp in (None, 2))
    assert plain == pytest.approx(6 * count * 128 * 3 / 1e12, rel=0.03)
    assert staged / plain == pytest.approx(7 / 6, rel=0.02)


@pytest.mark.parametrize("keywords", [{"pp": 2, "zero": 3}, {"zero": fmpt.zero_shard(3, within=2)}], ids=str)
def test_stages_and_groups_hold_what_init_allocates(keywords):
    settings = fmpt.plan(meta_llama(), 4, per_machine=2, bandwidths=(1e9, 1e8)).settings
    planned = next(s for s in settings if all(repr(s.keywords.get(k)) == repr(v) for k, v in keywords.items()))
    held = on(4, lambda: fmpt.memory(fmpt.build_step(len, amp="bf16", **keywords).init(meta_llama())).total)
    assert max(held) * 16 / 12 == pytest.approx(planned.state, rel=0.01)


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's counts for sockets")
@pytest.mark.long
@pytest.mark.parametrize("tied", [False, True])
def test_bytes_across_the_slow_link_are_as_modelled(tied):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 16, "vocab_size": 256}
    model = models.llama(**sizes, tie_word_embeddings=tied, use_cache=False)
    layouts = [{"zero": 0}, {"zero": 1}, {"zero": 2, "pp": 2}] if tied else slow_link.layouts(2)
    found = slow_link.compared(lambda run: on(4, run)[0], model, torch.arange(256).view(8, 32), 2, layouts)
    modelled, counted = zip(*found, strict=True)
    assert modelled == pytest.approx(counted, rel=0.08)
