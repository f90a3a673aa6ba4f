import os
import signal

import pytest
import torch

import fmpt
from fmpt.callbacks import early_stopping, keep_best, reduce_on_plateau
from tests import models
from tests.oracle import same_bits
from tests.ranks import on, rank

SCORES = [0.1, 0.5, 0.4, 0.6, 0.6, float("nan"), 0.2, 0.3, 0.9, 0.9]  # after every second call


def fitted(callbacks, score=lambda state: {"f1": SCORES[int(state.calls) // 2 - 1]}, **options):
    torch.manual_seed(0)
    step = fmpt.build_step(models.mse, zero=2, donate=True, optimizer=fmpt.optim.sgd(1e-2))
    options = {"steps": 20, "shard": True, "validation": score, "validate_every": 2, "progress": False} | options
    return fmpt.fit(step, step.init(models.mlp()), models.points(), callbacks=callbacks, **options)


def all_three(folder):
    plateau = reduce_on_plateau("f1", "max", factor=0.5, patience=2)
    return [plateau, keep_best(folder, "f1", "max"), early_stopping("f1", "max", patience=4)]


@pytest.mark.any_device
@pytest.mark.sweep(every=2)
def test_the_built_in_ones_steer_and_survive_any_stop(tmp_path):
    def run():
        want, history = fitted(all_three(tmp_path / "best"))
        assert history["lr"] == pytest.approx([1e-2] * 12 + [5e-3] * 4) and want.lr_factor == 0.25
        best = fmpt.load(tmp_path / "best", want)
        assert best.calls == fmpt.read_meta(tmp_path / "best")["call"] == 8

        def terminated_at_the_last_moment(state):
            if int(state.calls) in waiting and rank() == 1:
                os.kill(os.getpid(), signal.SIGTERM)
            waiting.discard(int(state.calls))
            fmpt.predict(state, lambda model, batch: model(batch["x"]), models.points())
            return {"f1": SCORES[int(state.calls) // 2 - 1]}

        waiting, options = {8, 12, 16}, {"checkpoint": tmp_path / "run", "checkpoint_every": 5}
        while waiting:
            with pytest.raises(SystemExit):
                fitted(all_three(tmp_path / "again"), terminated_at_the_last_moment, **options)
        for _ in range(2):  # a run that was stopped stays so
            state, resumed = fitted(all_three(tmp_path / "again"), **options)
            assert same_bits(state, want) and resumed["loss"] == history["loss"]
        assert same_bits(fmpt.load(tmp_path / "again", want), best)
        assert len(fitted([], **options)[1]) == 20

    on(2, run)


def test_a_users_callback_sees_each_call_keeps_a_memory_and_stops_all_ranks(tmp_path):
    def run():
        def count(run):
            assert run.metrics["call"] == run.calls == run.state.calls and run.validated == (run.calls % 2 == 0)
            run.memory["losses"] = [*run.memory.get("losses", []), run.metrics["loss"]]
            seen[:] = run.memory["losses"]
            if rank() == 1 and run.calls == 6:
                run.stop()

        seen = []
        fitted([count], steps=4, checkpoint=tmp_path)
        assert fitted([count], checkpoint=tmp_path)[1]["loss"] == seen and len(seen) == 6

    on(2, run)


def test_mistakes_are_named_on_every_rank():
    def run():
        for callback, options, message in [
            (early_stopping("accuracy"), {}, "watches metric='accuracy', and the validation gives f1"),
            (early_stopping(), {"validation": None}, "Pass validation="),
            (lambda run: run.state, {}, "Assign to run.state"),
            (lambda run: rank() or run.memory.update(x=torch.ones(1)), {}, "must be JSON"),
            (lambda run: setattr(run, "state", None), {}, "takes a State"),
            (len, {"validation": lambda state: 0.5, "validate_every": 1}, "Return a dict of numbers"),
        ]:
            with pytest.raises(fmpt.Error, match=message):
                fitted([callback], **options)

    on(2, run)


def scored(folder, score, state=None, rate=1e-2, data=models.points, metric="loss", mode="min", **options):
    step = fmpt.build_step(models.mse, optimizer=fmpt.optim.sgd(rate))
    options = {"validation": lambda state: {"loss": score, "f1": score}, "progress": False} | options
    callbacks = [keep_best(folder, metric, mode)]
    return fmpt.fit(step, state or step.init(models.mlp()), data(), callbacks=callbacks, **options)[0]


def test_keep_best_starts_from_the_score_in_its_folder(tmp_path):
    def run():
        first = scored(tmp_path, 2, shard=True)
        scored(tmp_path, 3, first, rate=0.5, shard=True)
        scored(tmp_path, 2.5, shard=True)  # the same script again
        scored(tmp_path, float("nan"), first, shard=True)
        assert same_bits(fmpt.load(tmp_path, first), first)
        better = scored(tmp_path, 1, first, data=lambda: models.points(seed=8), shard=True)
        assert same_bits(fmpt.load(tmp_path, first), better) and fmpt.read_meta(tmp_path)["validation/loss"] == 1

    on(2, run)


def test_keep_best_starts_from_the_score_that_an_earlier_release_kept(tmp_path):
    state = fmpt.build_step(models.mse, optimizer=fmpt.optim.sgd()).init(models.mlp())
    fmpt.save(state, tmp_path, meta={"call": 3, "validation/loss": 2.0})
    for score, best in [(3, 2), (1, 1)]:
        scored(tmp_path, score)
        assert fmpt.read_meta(tmp_path)["validation/loss"] == best


def test_keep_best_refuses_before_the_first_step(tmp_path):
    best = scored(tmp_path / "best", None, validation=models.points())
    fmpt.save(best, tmp_path / "plain")
    (tmp_path / "file").touch()
    for folder, options, message in [
        ("best", {"rate": 0.5}, "another optimizer"),
        ("best", {"data": lambda: models.points(seed=8)}, "other data"),
        ("best", {"state": best, "validation": models.points(seed=8)}, "other validation data"),
        ("best", {"state": best, "metric": "f1"}, "best state by validation/loss"),
        ("best", {"state": best, "mode": "max"}, "mode='min'"),
        ("plain", {}, "without a score"),
        ("file/best", {}, "Could not save"),
        ("new", {"checkpoint": tmp_path / "new"}, "both have the folder"),
        ("new", {"metric": "accuracy", "steps": 50}, "the validation gives loss, f1"),
        ("new", {"metric": "accuracy", "validation": models.points()}, "the validation gives loss"),
    ]:
        rows = []
        with pytest.raises(fmpt.Error, match=message):
            scored(tmp_path / folder, 0, log=rows.append, **options)
        assert not rows
    assert same_bits(fmpt.load(tmp_path / "best", best), best)


def test_keep_best_does_not_compare_the_values_of_two_losses(tmp_path):
    def fit(factor, state=None):
        step = fmpt.build_step(lambda model, batch: factor * models.mse(model, batch))
        options = {"validation": models.points(), "callbacks": [keep_best(tmp_path)], "progress": False}
        return fmpt.fit(step, state or step.init(models.mlp()), models.points(), **options)[0]

    best = fit(1.0)
    for state in (None, best):
        with pytest.raises(fmpt.CheckpointError, match="another loss: factor was 1"):
            fit(0.01, state)
    assert same_bits(fmpt.load(tmp_path, best), best)


def test_two_phases_that_share_a_best_can_be_started_again(tmp_path):
    def script(name, steps):
        head = scored(tmp_path / name / "best", 2, checkpoint=tmp_path / name / "head", state=start)
        return scored(tmp_path / name / "best", 1, head, rate=0.1, steps=steps, checkpoint=tmp_path / name / "all")

    start = fmpt.build_step(models.mse, optimizer=fmpt.optim.sgd(1e-2)).init(models.mlp())
    best = script("stopped", 1)
    assert same_bits(script("stopped", 3), script("straight", 3))
    assert same_bits(fmpt.load(tmp_path / "stopped" / "best", start), best)


def test_a_run_goes_on_from_its_best_state_at_that_states_batch(tmp_path):
    options = {"steps": 10, "checkpoint": tmp_path / "run"}
    want, _ = fitted([keep_best(tmp_path / "best", "f1", "max")], **options)
    step = fmpt.build_step(models.mse, zero=2, optimizer=fmpt.optim.sgd(1e-2))
    best = fmpt.load(tmp_path / "best", want)
    state, history = fmpt.fit(step, best, models.points(), progress=False, **options)
    assert best.calls == 8 and same_bits(state, want) and history["call"] == list(range(1, 11))


@pytest.mark.parametrize("failing", ["score", "callbacks", "log"])
def test_a_validation_callback_or_log_that_fails_on_one_rank_does_not_cost_the_save(failing, tmp_path):
    def run():
        options = {"callbacks": [], "steps": 4, "validate_every": None}
        broken = {
            "score": lambda state: {"f1": 1 / rank()},
            "callbacks": [lambda run: 1 / (run.calls + rank() - 5)],
            "log": lambda row: 1 / (row["call"] - 3),
        }
        with pytest.raises((ZeroDivisionError, fmpt.RankError), match="division by zero"):
            fitted(checkpoint=tmp_path, **options | {failing: broken[failing]})
        want, straight = fitted(**options)
        assert same_bits(fmpt.load(tmp_path, want), want)
        history = fitted(checkpoint=tmp_path, **options)[1]
        assert history["loss"] == straight["loss"] and history["validation/f1"] == straight["validation/f1"]

    on(2, run)
