import functools
import sys

import pytest
import torch

import fmpt
from benchmarks import common, plans, slow_link
from benchmarks.plans import setting_of
from fmpt import cli
from fmpt.model.template import Template
from fmpt.runtime import repeats
from fmpt.tools import activations, choices
from fmpt.transforms.tile import tiles
from tests import models
from tests.ranks import on

ONE_HEAD = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32}  # so neither tp nor cp is traced


def meta_llama(**changes):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 4}
    with torch.device("meta"):
        return models.llama(**sizes | changes, use_cache=False)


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
    ids = torch.ones(32, 32, dtype=torch.int64)
    batch, saved = {"input_ids": ids, "labels": ids}, {}
    model = models.llama(num_hidden_layers=8, use_cache=False, **ONE_HEAD)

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
    with pytest.raises(fmpt.ConfigError, match="20GiB"):
        fmpt.plan(model, memory="lots")


@pytest.mark.any_device
def test_command(tmp_path, capsys):
    meta_llama(**ONE_HEAD).config.save_pretrained(tmp_path)
    assert cli.main(["plan", str(tmp_path), "--ranks=4", "--memory=100MB", "--tokens=16"]) == 0
    assert "cheapest that fits: amp='bf16', zero=" in capsys.readouterr().out
    assert cli.main(["plan", str(tmp_path / "config.json"), "--ranks=0"]) == 2
    assert "ranks=0" in capsys.readouterr().err
    cluster = ["--ranks=4", "--per-machine=2", "--bandwidths", "100GB/s", "10Gbit/s", "--tokens=16"]
    assert cli.main(["plan", str(tmp_path), *cluster]) == 0
    assert "leaves a machine" in capsys.readouterr().out


def on_a_cluster(bandwidths, memory=None, heads=ONE_HEAD, **more):
    ids = torch.ones(4, 32, dtype=torch.int64)
    batch = {"input_ids": ids, "labels": ids}
    return fmpt.plan(meta_llama(**heads), 16, memory, batch, per_machine=8, bandwidths=bandwidths, flops=1e12, **more)


def test_the_ranking_follows_the_links_and_the_memory():
    even, slow = on_a_cluster(("1TB", "1TB")), on_a_cluster(("1TB", "1MB"), accum=4)
    assert "pp" not in even.best and (slow.best["pp"], slow.best["accum"]) == (2, 8)
    seconds = [setting.seconds for setting in slow.settings if not setting.host]
    assert seconds == sorted(seconds)
    flat = [s for s in slow.settings if s.keywords["accum"] == 4 and not s.keywords["remat"] and not s.host]
    order = [repr(setting.keywords["zero"]) for setting in flat]
    assert order.index(repr(fmpt.zero_shard(3, within=8))) < order.index("3")
    least = min(slow.settings, key=lambda setting: setting.total)
    assert repr(on_a_cluster(("1TB", "1MB"), least.total, accum=4).best) == repr(least.keywords)
    assert on_a_cluster(("1TB", "1MB"), "10KB").best is None
    in_bits = on_a_cluster(("8Tbps", "8Mbit/s"), accum=4)
    assert [setting.seconds for setting in in_bits.settings] == [setting.seconds for setting in slow.settings]


def test_arithmetic_is_six_times_weights_times_tokens_and_a_pipeline_adds_its_bubble():
    count = sum(weight.numel() for name, weight in meta_llama().named_parameters() if "embed" not in name)
    report = on_a_cluster((1e30, 1e30), heads={}, accum=3)
    plain, staged = (setting_of(report, pp=pp).seconds for pp in (1, 2))
    assert [setting_of(report, **{name: 2}).seconds for name in ("tp", "cp")] == pytest.approx([plain, plain], rel=1e-3)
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


def row(length):
    ids = torch.zeros(1, length, dtype=torch.int64, device="meta")
    return {"input_ids": ids, "labels": ids}


def test_it_offers_the_sizes_that_the_heads_allow_and_spreads_a_row_only_where_it_must():
    model = meta_llama(num_attention_heads=6, head_dim=64, hidden_size=384)
    report = fmpt.plan(model, 4, batch=row(512))
    sizes = {(setting.keywords.get("tp", 1), setting.keywords.get("cp", 1)) for setting in report.settings}
    assert sizes == {(1, 1), (1, 2), (2, 1)}
    assert report.best.keys().isdisjoint({"tp", "cp", "tile"}) and not report.best["remat"]
    assert setting_of(report, cp=2).keywords["accum"] == 2
    assert setting_of(report, cp=2, zero=3).state == setting_of(report, zero=3).state
    assert setting_of(report, tp=2).state == pytest.approx(setting_of(report).state / 2, rel=0.01)
    for setting in report.settings:
        fmpt.build_step(len, **setting.keywords)


def test_a_row_of_a_million_tokens_takes_no_more_operators_to_trace_and_no_square_mask():
    model = Template.of(meta_llama(vocab_size=65536))

    def traced(length):
        tracer = choices.Tracer(model, row(length), activations.any_loss, {"amp": "bf16"})
        return tracer.trace(tp=1, remat=True, tile=1024)

    short, long = traced(100_000), traced(1_000_000)
    assert len(long.allocations) == len(short.allocations)
    assert 9 < long.as_pass().peak / short.as_pass().peak <= 10


@pytest.mark.long
@pytest.mark.parametrize("use_cache", [False, True])
def test_blocks_tiles_and_chunks_that_are_not_traced_count_as_if_they_were(use_cache, monkeypatch):
    monkeypatch.setattr(choices, "TILE", 128)
    with torch.device("meta"):
        model = models.llama(num_hidden_layers=5, use_cache=use_cache)

    def costs():
        report = fmpt.plan(model, 1, batch=row(768), fuse=True, per_machine=1, bandwidths=(1e9, 1e9))
        return torch.tensor([(each.activations, each.host, each.seconds * 1e12) for each in report.settings])

    quick = costs()
    monkeypatch.setattr(activations, "twins_among", lambda blocks: {})
    monkeypatch.setattr(repeats, "alike", iter)
    monkeypatch.setattr(tiles, "_MOST_TRACED", 6)
    assert len(quick) == 10
    whole = costs()
    torch.testing.assert_close(quick[:, 1:], whole[:, 1:], rtol=1e-3, atol=0)
    one_row = 768 * 32 * 4  # the gradient of the tiles that are left out is made a moment later
    torch.testing.assert_close(quick[:, 0], whole[:, 0], rtol=0, atol=one_row / 2)


TILED = {"remat": True, "tile": 128}


@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        (2, [TILED, {"tp": 2}, {"cp": 2, "remat": True}]),
        pytest.param(4, [{"cp": 4}, {"tp": 4, "remat": True}, {"tp": 2, "cp": 2, **TILED}], marks=pytest.mark.long),
    ],
)
def test_peaks_are_as_measured(ranks, cases, monkeypatch):
    monkeypatch.setattr(choices, "TILE", 128)
    found = plans.compared(lambda run: on(ranks, run)[0], ranks, functools.partial(plans.llama, 64), 1024, cases)
    planned, measured = zip(*found, strict=True)
    assert planned == pytest.approx(measured, rel=0.15)


@pytest.mark.gpu
@pytest.mark.long
def test_peaks_are_as_measured_where_saved_inputs_wait_on_the_host():
    def make():
        return plans.llama(16, layers=8)

    cases = [{"remat": True}, {"remat": fmpt.remat(offload=True)}]
    planned, measured = zip(*plans.compared(lambda run: run(), 1, make, 16, cases, "bf16", rows=64), strict=True)
    assert planned == pytest.approx(measured, rel=0.1)
    assert planned[0] - planned[1] == pytest.approx(measured[0] - measured[1], rel=0.15)


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's counts for sockets")
@pytest.mark.parametrize("keywords", [{"tp": 2}, {"cp": 2, "remat": True}], ids=str)
@pytest.mark.long
def test_bytes_among_ranks_that_share_a_row_are_as_modelled(keywords):
    model, ids = plans.llama(64), torch.arange(512).view(2, 256)
    cluster = {"per_machine": 2, "bandwidths": (1e6, 1e6), "flops": 1e30}
    setting = setting_of(fmpt.plan(model, 2, batch=ids, loss_fn=common.loss_fn, amp=None, **cluster), **keywords)
    sent = on(2, slow_link.sent_in_a_step, model, ids, setting.keywords)[0]
    assert setting.seconds * 1e6 == pytest.approx(int(sent[0, 1]), rel=0.1)
