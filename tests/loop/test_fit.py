import os
import re
import signal
import warnings

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import fmpt
from fmpt.report import Report
from tests import models
from tests.oracle import same_bits
from tests.ranks import on, rank


def start(**settings):
    torch.manual_seed(0)
    step = fmpt.build_step(models.mse, **settings)
    return step, step.init(models.mlp(torch.nn.Dropout(0.1)))


@pytest.mark.any_device
def test_equals_the_bare_loop_and_records_it(capsys):
    (step, first), batches, logged = start(amp=fmpt.amp("fp16", init_scale=64)), models.points(4), []
    batches[1] = models.poisoned(batches[1])
    held_out = [models.points(1, 3)[0], models.points(1, 9)[0]]
    state, history = fmpt.fit(step, first, batches, epochs=2, validation=held_out, validate_every=3, log=logged.append)
    for batch in batches * 2:
        first, metrics = step(first, batch)
    assert same_bits(state, first) and history["loss"][-1] == metrics.loss and history["skipped"] == [0, 1, 0, 0] * 2
    assert [row["call"] for row in logged if "validation/loss" in row] == [3, 6, 8] and logged == history.rows
    assert history["validation/loss"][-1] == pytest.approx(
        float(step.evaluate(state, fmpt.Microbatches(held_out)).loss)
    )
    assert re.search(r"8/8.*loss=.* scale=16 lr=0.001 .*items/s", capsys.readouterr().err) and "2 skipped" in repr(
        history
    )
    assert [axes.get_title("left") for axes in history.plot().axes] == [
        "loss",
        "gradient norm",
        "loss scale",
        "learning rate",
    ]


@pytest.mark.any_device
def test_a_rank_that_runs_out_early_hangs_nobody():
    def run():
        step, state = start(zero=3)
        batches = models.points(4)[: [4, 1, 0][rank()]]
        return fmpt.fit(step, state, batches, validation=batches, progress=False)[1]["weight"]

    assert on(3, run) == [[20, 10, 10, 10]] * 3


def test_a_loader_or_logger_that_raises_on_one_rank_raises_on_all():
    def run():
        for batches, log in [
            ((batch for batch in models.points() if 1 / (1 - rank())), None),
            (models.points(), lambda row: 1 / 0),
        ]:
            with pytest.raises((ZeroDivisionError, fmpt.RankError), match="division by zero"):
                fmpt.fit(*start(), batches, log=log, progress=False)

    on(2, run)


@pytest.mark.parametrize("stop_at", [2, 3, 5, 9])
def test_sigterm_on_one_rank_saves_and_the_run_resumes_at_the_right_batch(stop_at, tmp_path):
    def run():
        (whole,) = models.points(1, 18)
        rows = [{key: values[at] for key, values in models.poisoned(whole).items()} for at in range(18)]
        loader, options = DataLoader(rows, 6, shuffle=True), {"steps": 8, "shard": True, "progress": False}
        want, straight = fmpt.fit(*start(zero=2), loader, **options)

        def log(row):
            if row["call"] == stop_at - 1:
                os.kill(os.getpid(), signal.SIGTERM)

        with pytest.raises(SystemExit, match="143"):
            fmpt.fit(*start(zero=2), loader, checkpoint=tmp_path, checkpoint_every=4, log=log, **options)
        # A row is logged after the next call, or at once where a checkpoint is due.
        assert fmpt.read_meta(tmp_path)["progress"]["calls"] == {2: 2, 3: 3, 5: 4, 9: 8}[stop_at]
        for _ in range(2):  # the second time there is nothing left to do
            state, history = fmpt.fit(*start(zero=2), loader, checkpoint=tmp_path, **options)
            assert same_bits(state, want) and history["skipped"] == straight["skipped"] and 1 in history["skipped"]

    on(2, run)


def test_ranks_that_read_the_same_rows_are_told():
    def drawn():
        while True:
            yield {"x": torch.randn(2, 6), "y": torch.randn(2, 3)}

    def warns(batches, seed=0, **options):
        step, state = start()
        torch.manual_seed(seed)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fmpt.fit(step, state, batches, steps=3, progress=False, **options)
        return sum("shard=True" in str(warning.message) for warning in caught)

    def run():
        rows = [{"x": torch.full((6,), at / 8), "y": torch.zeros(3)} for at in range(8)]
        assert warns(DataLoader(rows, 2, shuffle=True), seed=rank()) == warns(models.points()) == warns(drawn()) == 1
        assert not warns(DataLoader(rows, 2, sampler=DistributedSampler(rows)))
        assert not warns(models.points(), shard=True) and not warns(drawn(), seed=rank())

    on(2, run)


@pytest.mark.any_device
def test_counts_are_summed_over_microbatches_ranks_and_held_out_batches():
    def counting(model, batch):
        positive = (batch["x"][:, 0] > 0).sum()
        return models.mse(model, batch), {"plain": positive, "sum": fmpt.Sum(positive), "large": fmpt.Sum(2**30 + 1)}

    def run():
        step, batches = fmpt.build_step(counting, accum=2), models.points(2, rows=8)
        counts = [int((batch["x"][:, 0] > 0).sum()) for batch in batches]
        options = {"shard": True, "validation": batches, "progress": False}
        history = fmpt.fit(step, step.init(models.mlp()), batches, **options)[1]
        assert history["aux/sum"] == history["aux/plain"] == counts
        assert history["aux/large"] == [4 * (2**30 + 1)] * 2 and history["validation/aux/sum"] == [sum(counts)]

    on(2, run)


def test_users_text_stays_text():
    report = Report("<b>", ["<i>"], [["<script>\x1b[2J\n"]], ["&"])
    assert not any(tag in report._repr_html_() for tag in ("<script>", "<i>", "<b><b>")) and "\x1b" not in repr(report)
    name = "<img src=x onerror=alert(1)>"
    model = torch.nn.ModuleDict({name: torch.nn.Linear(1, 1)})
    assert "&lt;img" in fmpt.splits(fmpt.build_step(len).init(model))._repr_html_()
