"""Each causal architecture of transformers on packed rows. `python -m` this file prints each one's verdict."""

import sys
import warnings

import pytest
import torch

import fmpt
from fmpt.step.step import recipe_of
from fmpt.step.transform import remarks_of
from tests.sweep import tiny
from tests.transforms.packed import loss_apart, next_token_loss, pack

NAMES = [name for name in tiny.names() if name.startswith("CausalLM/")]
BATCHES = [pack([[6, 4, 6]]), pack([[3, 9, 1], [7, 5]], width=16)]


def loss_of(model, batch):
    inputs = {key: value for key, value in batch.items() if key != "labels"}
    return next_token_loss(model(**inputs, use_cache=True).logits, batch["labels"])


def built(name):
    """Give a model that runs in plain PyTorch, with no weight at zero, and its gradients on each document alone."""
    for config in tiny.configs(name):
        try:
            torch.manual_seed(0)
            model = tiny.build(name, config).float().eval()
            for weight in model.parameters():
                weight.data += 0.05 * torch.randn_like(weight)
            wanted = []
            for batch in BATCHES:
                loss = loss_apart(model, batch)
                gradients = torch.autograd.grad(loss, list(trained(model).values()), materialize_grads=True)
                wanted.append((loss.detach(), dict(zip(trained(model), gradients, strict=True))))
            if all(loss.isfinite() for loss, _ in wanted):
                return model, wanted
        except Exception:
            continue
    return None, None


def trained(model):
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def verdict(name):
    model, wanted = built(name)
    if model is None:
        return "not built", ""
    step = fmpt.build_step(loss_of)
    state = step.init(model)
    for batch, (loss, gradients) in zip(BATCHES, wanted, strict=True):
        try:
            grads = step.gradients(state, batch)
        except fmpt.BatchError as error:
            return "refused", str(error).partition("apart: ")[2]
        got = grads.values
        error = sum((got[key] - value).square().sum() for key, value in gradients.items()).sqrt()
        error /= sum(value.square().sum() for value in gradients.values()).sqrt()
        if not (error < 1e-3 and abs(grads.loss - loss) < 1e-4 * loss):
            return "wrong", f"the gradient is off by {error:.2g}"
    return "right", " ".join(remarks_of(recipe_of(step).transforms))


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NAMES)
def test_an_architecture_is_right_or_refused(name):
    found, reason = verdict(name)
    if found == "not built":
        pytest.skip("no tiny model of it runs in plain PyTorch")
    assert found in ("right", "refused"), reason


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for each in sys.argv[1:] or NAMES:
        try:
            print(each, *verdict(each), sep="\t", flush=True)
        except Exception as error:
            print(each, "fails", repr(error)[:200], sep="\t", flush=True)
