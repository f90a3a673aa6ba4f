"""`fuse` in the place of TRL's own chunked heads, beside those."""

import copy

import pytest
import torch
from trl.trainer.distillation_trainer import _chunked_divergence_loss
from trl.trainer.utils import add_fused_lm_head

import fmpt
from fmpt.step.transform import notes_of
from tests import models
from tests.oracle import obeys_law
from tests.ranks import on
from tests.transforms.test_fuse import BATCH
from tests.transforms.test_fuse_post_training import Products, long_batch

FIELDS = "log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"


def patched(model):
    add_fused_lm_head(model, temperature=0.8, outputs=FIELDS)
    return model


def scored(model, batch):
    return model(**batch, fused_lm_head=True)


@pytest.mark.parametrize(("ranks", "settings"), [(1, {}), (1, {"amp": "bf16"}), (2, {"tp": 2})])
def test_every_output_and_the_gradient_are_trls(ranks, settings):
    def script(model, batch):
        found = scored(model, batch)
        (found.loss - found.entropy.mean()).backward()
        return [found[name].detach() for name in FIELDS]

    def run():
        torch.manual_seed(0)
        model = models.llama("Gemma2", final_logit_softcapping=0.5)
        stock, fuse = patched(copy.deepcopy(model)), fmpt.fuse()
        batch = {**BATCH, "labels": BATCH["labels"].clone()}
        batch["labels"][0, 1:] = stock(BATCH["input_ids"]).logits[0, :-1].argmax(-1)
        attached = fmpt.attach(patched(model), torch.optim.SGD(model.parameters()), fuse=fuse, **settings)
        got = attached.run(lambda batch: script(model, batch), batch)
        want = script(stock, batch)
        tolerance = 3e-2 if "amp" in settings else 1e-5
        torch.testing.assert_close(got[:4], want[:4], atol=tolerance, rtol=tolerance)
        assert "amp" in settings or (torch.equal(got[4], want[4]) and want[4].any())
        of_stock = stock.lm_head.weight.grad
        assert (model.lm_head.weight.grad - of_stock).norm() < tolerance * of_stock.norm()
        assert not notes_of([fuse])
        attached.detach()

    on(ranks, run)


@pytest.mark.real_buckets
def test_only_labelled_positions_are_scored():
    model = patched(models.llama(vocab_size=8192, hidden_size=16, max_position_embeddings=128))
    attached = fmpt.attach(model, torch.optim.SGD(model.parameters()))
    with Products(8192) as seen:
        attached.run(lambda batch: scored(model, batch).loss.backward(), long_batch())
    attached.detach()
    assert seen.rows == 3 * 16 * 16


@pytest.mark.parametrize("beta", [0.0, 0.4, 1.0])
def test_the_divergence_is_trls(beta):
    torch.manual_seed(1)
    hidden, weight = torch.randn(*BATCH["labels"].shape, 5), torch.randn(models.VOCABULARY, 5)

    def loss_fn(model, batch):
        loss, entropy, _ = _chunked_divergence_loss(
            student_hidden_states=model[0](batch["input_ids"]),
            teacher_hidden_states=hidden,
            student_lm_head_weight=model[1].weight,
            teacher_lm_head_weight=weight,
            student_lm_head_bias=model[1].bias,
            completion_mask=batch["labels"] != -100,
            beta=beta,
            temperature=1.5,
            teacher_final_logit_softcapping=4.0,
        )
        return loss * entropy / 100

    def make():
        return torch.nn.Sequential(torch.nn.Embedding(models.VOCABULARY, 8), torch.nn.Linear(8, models.VOCABULARY))

    step, _ = obeys_law(make, loss_fn, [BATCH], fuse=True)
    assert "made in chunks" in repr(step)
