"""The comparison with peers runs, and refuses a trainer that computes something else. No time is asserted."""

import functools
from argparse import Namespace
from unittest import mock

import pytest
import torch

from benchmarks import common, experts, finetune, long_rows, pipeline, speed, trainers, turns
from tests.programs import LONG, python
from tests.ranks import on, own_ranks


def compared(zero):
    with (
        mock.patch.dict(common.MODELS, tiny=lambda: common.gpt2(64, 1)),
        mock.patch.object(trainers, "has_deepspeed", lambda: False),  # whose first use compiles for minutes
    ):
        return speed.measure("tiny", "2x8", 2, zero, "bf16", 2)


@pytest.mark.parametrize("zero, peer", [(0, "DDP"), (1, "ZeroRedundancyOptimizer"), (3, "FSDP2")])
def test_peers_reach_the_same_losses(zero, peer):
    result = on(2, compared, zero)[0]
    assert result["peer"] == peer and set(result["seconds"]) == {"fmpt", peer, "floor"}


@pytest.mark.parametrize(
    ("ranks", "zero", "peers"),
    [(1, 0, {"stock loop", "tuned loop"}), pytest.param(2, 3, {"FSDP2"}, marks=pytest.mark.long)],
)
def test_peers_reach_the_same_losses_on_ragged_rows(ranks, zero, peers):
    def run():
        without = ["compiled loop", "Trainer", "TRL", "TRL, not recomputing"]
        with (
            mock.patch.dict(common.MODELS, tiny=lambda: common.gpt2(64, 1)),
            mock.patch.object(trainers, "has_deepspeed", lambda: False),
            mock.patch.object(finetune, "ROWS", 8),
        ):
            return finetune.measure("tiny", "ragged", zero, Namespace(rounds=2, dtype="fp32", without=without))

    with own_ranks(ranks) as group:
        assert {row[4] for row in group.run(run)[0]} == {"fmpt", *peers}


def test_a_long_row_gives_the_stock_loss_in_tiles():
    with mock.patch.object(common, "SMALL", True), mock.patch.dict(long_rows.CASES):
        long_rows.CASES["tile"] = long_rows.Case("", functools.partial(long_rows.ours, tile=16))
        stock, tiled = (long_rows.measure(name, 64, 2)["loss"] for name in ("stock", "tile"))
    assert tiled == pytest.approx(stock, abs=1e-4)


@pytest.mark.long
def test_peers_reach_the_same_losses_on_a_mixture(tmp_path):
    def run():
        with mock.patch.object(common, "SMALL", True):
            return experts.measure(tmp_path, "bf16", 2)

    with own_ranks(2) as group:
        assert experts.THEIRS in group.run(run)[0][-1][2]


def test_torchs_pipeline_reaches_the_same_losses():
    def model():
        torch.manual_seed(0)
        return common.llama(64, 2)

    assert on(2, pipeline.speed, model, 1, 8, 2)[0][-1].endswith("x")


def test_a_peer_with_another_rate_is_refused():
    def run():
        model = common.gpt2(64, 1)
        runs = {"fmpt": trainers.ours(model, 1)}
        with mock.patch.dict(trainers.ADAMW, lr=1e-3):
            runs["DDP"] = trainers.ddp(model, 1)
        with pytest.raises(AssertionError, match="DDP"):
            common.check_losses(runs, common.tokens(2, 8))

    on(2, run)


@pytest.mark.gpu(simulated=True)
def test_make_gpu_goes_on_past_a_failure_and_writes_one_report(tmp_path):
    (tmp_path / "broken-1-py3-none-any.whl").write_text("no wheel")
    signs = {"machine": "torch"}
    if LONG:  # the part that is left, the law, is this very pass
        signs |= {"demo": "through fmpt.ops.gpu", "kernels": "update kernel", "levels": "gathered"}
        signs |= {"host": "queued", "gpt2": "compiled loop"}
    parts = list(signs)
    python("-m", "benchmarks.gpu", "--small", "--wheels", tmp_path, "--out", tmp_path, "--parts", *parts, check=False)
    report = (tmp_path / "report.md").read_text()
    assert "| wheels | FAILED" in report and all(f"| {part} | passed" in report for part in parts), report
    assert all(words in report for words in signs.values())


def test_two_programs_take_turns(tmp_path):
    def program(letter, clock):
        for _ in range(6):
            with open(tmp_path / "order", "a") as file:
                file.write(letter)
            clock.step_has_ended()

    seconds = turns.in_turns([functools.partial(program, letter) for letter in "ab"], 1, 2)
    assert (tmp_path / "order").read_text() == "aabb" * 3 and list(map(len, seconds)) == [2, 2]
