"""Precision follows the model: regions with autocast off, modules that it keeps in fp32, and parametrizations."""

import threading

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import fmpt
from fmpt.transforms.amp import weights
from tests import models
from tests.oracle import law_on, obeys_law
from tests.ranks import on

pytestmark = pytest.mark.any_device


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.router, self.gain = nn.Linear(6, 6), nn.Linear(6, 6), nn.Parameter(torch.randn(6, 6) / 3)

    def forward(self, x):
        hidden, taken_before = self.body(x), self.gain.T
        with torch.autocast(x.device.type, enabled=False):
            scores = self.router(hidden.to(self.router.weight.dtype)) + hidden.float() @ taken_before
            assert scores.dtype == torch.float32
        return hidden * scores.softmax(-1) * 6


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [(1, {"amp": "bf16"}), (2, {"amp": "fp16", "zero": 3, "remat": True}), (2, {"amp": "bf16", "tp": 2})],
)
@pytest.mark.sweep(every=2)
def test_a_region_without_autocast_computes_in_fp32(ranks, settings):
    def make():
        return nn.Sequential(Routed(), Routed(), nn.Linear(6, 3))

    law_on(ranks, make, models.mse, models.points(2), **settings)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_lookup_in_such_a_region_sums_its_gradient_in_fp32(sparse, monkeypatch):
    def loss_fn(model, ids):
        with torch.autocast(ids.device.type, enabled=False):
            return model(ids).sum() / len(ids)

    monkeypatch.setattr(weights, "LARGEST_TABLE", 0)
    step = fmpt.build_step(loss_fn, amp="bf16")
    grads = step.gradients(step.init(nn.Embedding(3, 4, sparse=sparse)), torch.ones(4096, dtype=torch.int64))
    assert grads.values["weight"].tolist() == [[0] * 4, [1] * 4, [0] * 4]


@pytest.mark.parametrize("view", [lambda w: w.data, lambda w: w[:2], lambda w: w.detach().T])
def test_a_write_to_a_weight_in_such_a_region_is_refused(view):
    def loss_fn(model, batch):
        with torch.autocast(batch["x"].device.type, enabled=False), torch.no_grad():
            view(model[0].weight).clamp_(-0.01, 0.01)
        return models.mse(model, batch)

    step = fmpt.build_step(loss_fn, amp="bf16")
    with pytest.raises(fmpt.ModelError, match=r"changed the weight 0\.weight in place"):
        step(step.init(models.mlp()), models.points(1)[0])


def test_autocast_is_torchs_own_in_other_threads_and_afterwards():
    before, seen, layer = dict(vars(torch.autocast)), [], nn.Linear(2, 2).bfloat16()

    def elsewhere():
        with torch.autocast("cpu", enabled=False):
            seen.append(layer(torch.ones(2).bfloat16()).dtype)

    def loss_fn(model, batch):
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
        return models.mse(model, batch)

    step = fmpt.build_step(loss_fn, amp="bf16")
    step(step.init(models.mlp()), models.points(1)[0])
    assert seen == [torch.bfloat16] and dict(vars(torch.autocast)) == before


def t5():
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 2, "num_heads": 4, "dropout_rate": 0}
    config = transformers.T5Config(vocab_size=models.VOCABULARY, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


@pytest.mark.parametrize("amp", ["fp16", "bf16"])
def test_linear_weights_are_held_as_from_pretrained_holds_them(amp, tmp_path):
    model = t5()
    model.save_pretrained(tmp_path)
    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}[amp]
    theirs = transformers.T5ForConditionalGeneration.from_pretrained(tmp_path, dtype=dtype)
    state = fmpt.build_step(models.own_loss, amp=amp).init(model)
    for name, weight in theirs.named_parameters():
        is_no_factor = "layer_norm" in name or "relative_attention_bias" in name
        assert state.params[name].dtype == (torch.float32 if is_no_factor else weight.dtype)
    theirs.save_pretrained(tmp_path / "theirs")
    fmpt.export(state, tmp_path / "ours", dtype)
    files = [tmp_path / part / "model.safetensors" for part in ("ours", "theirs")]
    torch.testing.assert_close(*map(safetensors.torch.load_file, files), rtol=0, atol=0)


@pytest.mark.parametrize(("ranks", "settings"), [(1, {}), (2, {"tp": 2})])
def test_a_module_that_is_kept_in_fp32_does_not_overflow(ranks, settings):
    def run():
        torch.manual_seed(0)
        model, (batch,) = t5(), models.text(1)
        with torch.no_grad():
            model.encoder.block[1].layer[1].DenseReluDense.wo.weight.mul_(1e6)
        step = fmpt.build_step(models.own_loss, amp="fp16", **settings)
        assert float(step.evaluate(step.init(model), batch).loss) == pytest.approx(model(**batch).loss.item(), rel=5e-3)

    on(ranks, run)


@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.parametrizations.orthogonal,
        nn.utils.parametrizations.weight_norm,
        nn.utils.parametrizations.spectral_norm,
        nn.utils.spectral_norm,
    ],
)
def test_parametrizations_make_their_weight_in_fp32(wrap):
    def make():
        return nn.Sequential(wrap(nn.Linear(6, 32)), nn.Tanh(), wrap(nn.Linear(32, 32)), nn.Linear(32, 3))

    obeys_law(make, models.mse, models.points(2), amp="bf16", decay=0, remat=True)


def test_float64_is_trained_in_float32_or_refused_by_name():
    step, (batch,) = fmpt.build_step(models.mse), models.points(1)
    with pytest.warns(UserWarning, match=r"0\.weight.* are float64, and are held and trained in float32"):
        state = step.init(models.mlp().double())
    assert not step(state, batch)[1].skipped
    with pytest.raises(fmpt.ModelError, match=r"0\.weight.* are float64.*\.float\(\)"):
        step(state, {key: value.double() for key, value in batch.items()})
