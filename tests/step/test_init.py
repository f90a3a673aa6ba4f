"""Starting from the meta device, from files, and from another state."""

import functools

import peft
import pytest
import safetensors.torch
import torch
from torch import nn

import fmpt
from tests import models
from tests.oracle import distance, plain, same_bits
from tests.ranks import on, rank

LAYOUTS = [
    (1, {}),
    (3, {"zero": 3}),
    (2, {"zero": 1, "amp": "bf16"}),
    (4, {"tp": 2, "zero": 3}),
    (4, {"tp": 4, "tp_mode": "2d"}),
]


def started(make, settings, **init):
    with torch.device("meta"):
        model = make()
    state = fmpt.build_step(models.own_loss, **settings).init(model, **init)
    return fmpt.state_dict(state), dict(state.buffers)


@pytest.mark.parametrize("make", [lambda: models.gpt2(n_embd=64), lambda: models.llama(hidden_size=64), models.mlp])
def test_own_initialisers_give_every_layout_the_same_weights(make):
    weights, buffers = started(make, {}, seed=3)
    for ranks, settings in LAYOUTS[1:]:
        assert same_bits(on(ranks, started, make, settings, seed=3)[-1], (weights, buffers))
    assert not same_bits(started(make, {}, seed=4)[0], weights)
    torch.manual_seed(0)
    real, others = make(), [make().state_dict() for _ in range(20)]
    torch.testing.assert_close(buffers, dict(real.named_buffers()))
    for name, want in real.state_dict().items():
        if want.eq(want.flatten()[0]).all():  # zeros or ones
            assert torch.equal(weights[name], want), name
        else:
            # The spread of n draws, about its own mean, is known to about 1 / sqrt(2 n). Allow four times that.
            draws = torch.stack([each[name] for each in others])
            spread, allowed = float(draws.std()), 4 / (2 * want.numel()) ** 0.5
            assert float(weights[name].std()) == pytest.approx(spread, rel=min(allowed, 0.9)), name
            assert abs(float(weights[name].mean() - draws.mean())) < 4 * spread / want.numel() ** 0.5, name
    matrices = [
        values.flatten()[:4].tolist() for name, values in weights.items() if values.ndim == 2 and "embed" not in name
    ]
    assert len({*map(tuple, matrices)}) >= len(matrices) - 1  # only a tied one repeats


@pytest.mark.parametrize(("ranks", "settings"), LAYOUTS)
def test_weights_from_a_folder_of_many_files_or_from_one_file(ranks, settings, tmp_path):
    llama, gpt2 = models.llama().half(), models.gpt2()
    llama.save_pretrained(tmp_path / "llama", max_shard_size="10KB")
    gpt2.transformer.save_pretrained(tmp_path / "base")
    assert len(list((tmp_path / "llama").glob("*.safetensors"))) > 2
    for make, model, path in [(models.llama, llama, "llama"), (models.gpt2, gpt2, "base/model.safetensors")]:
        weights, buffers = on(ranks, started, make, settings, weights=tmp_path / path)[-1]
        torch.testing.assert_close(weights, dict(model.float().state_dict()), rtol=0, atol=0)
        torch.testing.assert_close(buffers, dict(make().named_buffers()))


@pytest.mark.any_device
def test_only_rank_zero_needs_real_weights():
    def run():
        torch.manual_seed(0)
        with torch.device("meta" if rank() else "cpu"):
            model = models.mlp()
        return fmpt.state_dict(fmpt.build_step(models.mse, zero=3).init(model))

    torch.manual_seed(0)
    want = dict(models.mlp().state_dict())
    torch.testing.assert_close(on(2, run)[1], want)


def test_refusals(tmp_path):
    stored = dict(models.mlp().state_dict()) | {"stray": torch.ones(1), "2.bias": torch.ones(5)}
    del stored["0.weight"]
    safetensors.torch.save_file(stored, tmp_path / "wrong.safetensors")
    torch.save(stored, tmp_path / "pickled.bin")

    def with_table():
        model = models.mlp()
        model.register_buffer("table", torch.arange(3), persistent=False)
        model.gain = nn.Parameter(torch.ones(2))
        return model

    def run():
        words = r"Missing: 0.weight. Extra: stray. Misshapen: 2.bias \(\[5\] in the file, \[16\] in the model\)"
        for name, expected in [
            ("wrong.safetensors", words),
            ("pickled.bin", "never unpickles"),
            ("gpt2", "does not exist"),
        ]:
            with pytest.raises(fmpt.CheckpointError, match=expected):
                started(models.mlp, {"zero": 3}, weights=tmp_path / name)
        with pytest.raises(fmpt.ModelError, match="No values for gain, table"):
            started(with_table, {"zero": 3})
        with pytest.raises(fmpt.ConfigError, match="'7' matches nothing"):
            started(models.mlp, {}, trainable=["7"])

    on(2, run)


@pytest.mark.any_device
@pytest.mark.sweep(every=2)
def test_a_run_goes_on_through_every_change_of_layout():
    def run():
        changes = [{"zero": 2}, {"tp": 2, "zero": 3}, {"offload": True, "zero": 1}, {"tp": 4, "tp_mode": "2d"}, {}]
        batches, state = models.text(len(changes)), (torch.manual_seed(0), models.gpt2())[1]
        start, model = {name: w.detach().clone() for name, w in state.named_parameters()}, state
        for settings, batch in zip(changes, batches, strict=True):
            step = fmpt.build_step(
                models.own_loss, optimizer=fmpt.optim.adamw(eps=1e-4), weight=fmpt.count_tokens, **settings
            )
            state, _ = step(step.init(state), step.shard(batch))
        want, _ = plain(model, models.own_loss, batches, functools.partial(torch.optim.AdamW, eps=1e-4))
        assert distance(fmpt.state_dict(state), {n: w.detach() for n, w in want.named_parameters()}, start) < 1e-4
        assert state.step == 5 and same_bits(step.init(state), state)

    on(4, run)


def test_scale_and_counts_are_kept_only_where_they_still_mean_something():
    def build(**settings):
        return fmpt.build_step(models.mse, **settings)

    step = build(amp=fmpt.amp("fp16", init_scale=64), optimizer=fmpt.optim.sgd(0.1, momentum=0.9))
    state, _ = step(step.init(models.mlp()), models.points()[0])
    assert build(amp="fp16", zero=3).init(state).scaler.scale == 64
    assert build(amp=fmpt.amp("fp16", loss_scale=8)).init(state).scaler.scale == 8
    carried = build(amp="bf16").init(state)
    assert carried.scaler.scale == 1 and carried.rng == state.rng and carried.step == 1
    assert not carried.opt_state["count"].any() and same_bits(fmpt.state_dict(carried), fmpt.state_dict(state))


def test_a_model_in_eval_mode_inside_a_new_wrapper_draws_the_warning():
    step = fmpt.build_step(models.own_loss)
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    for config in (peft.LoraConfig(target_modules=["q_proj"]), prompt):
        adapted = peft.get_peft_model(models.llama().eval(), config)
        with pytest.warns(UserWarning, match="The model is in eval mode"):
            step.init(adapted)
    with pytest.warns(UserWarning, match="The model's body is in eval mode"):
        step.init(torch.nn.ModuleDict({"body": models.mlp().eval(), "head": models.mlp()}))


@pytest.mark.filterwarnings("error:.*eval mode")
def test_frozen_parts_and_single_layers_in_eval_mode_draw_no_warning():
    step = fmpt.build_step(models.own_loss)
    step.init(peft.get_peft_model(models.llama().eval(), peft.LoraConfig(target_modules=["q_proj"])).train())
    step.init(models.mlp(torch.nn.BatchNorm1d(16).eval(), torch.nn.Dropout().eval()))
    step.init({"teacher": models.mlp().eval().requires_grad_(False), "student": models.mlp()})
    step.init(torch.nn.ModuleDict({"body": models.mlp().eval(), "head": models.mlp()}), trainable="head")
