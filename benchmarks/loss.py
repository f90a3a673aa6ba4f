"""An output layer and its loss, forward and backward, with `fuse` and without: python -m benchmarks.loss"""

import functools

import torch
import torch.nn.functional as F

import fmpt
from benchmarks import common
from fmpt.sharding.comm.devices import compute_device

ROWS, WIDTH, CLASSES = (64, 16, 128) if common.SMALL else (512, 512, 65536)


def whole(model, batch):
    return F.cross_entropy(model(batch["x"]).float(), batch["labels"])


def torchs(model, batch):
    options = torch.nn.LinearCrossEntropyOptions()
    return F.linear_cross_entropy(batch["x"], model.weight, batch["labels"], options=options)


def masked_afterwards(model, batch):
    labels = batch["labels"][:, None]
    log_probs = model(batch["x"]).float().log_softmax(-1).gather(-1, labels.clamp(min=0))
    return -(log_probs * (labels != -100)).mean()


def entropy(model, batch):
    log_probs = model(batch["x"]).float().log_softmax(-1)
    return -((log_probs.exp() * log_probs).sum(-1) * (batch["labels"] != -100)).mean()


def main():
    torch.manual_seed(0)
    model, rows = torch.nn.Linear(WIDTH, CLASSES, bias=False), []
    x, labels = torch.randn(ROWS, WIDTH, dtype=torch.bfloat16), torch.randint(CLASSES, (ROWS,))
    build = functools.partial(fmpt.build_step, amp="bf16")
    groups = [
        {
            "fuse": build(whole),
            "whole logits": build(whole, fuse=False),
            "linear_cross_entropy": build(torchs, fuse=False),
        },
        {
            "log-probabilities, fuse": build(masked_afterwards),
            "log-probabilities, whole": build(masked_afterwards, fuse=False),
        },
        {"entropy, fuse": build(entropy), "entropy, whole": build(entropy, fuse=False)},
    ]
    state = groups[0]["fuse"].init(model)
    for unlabelled in (0, 0.5):
        batch = {
            "x": x.to(compute_device()).requires_grad_(),
            "labels": labels.where(torch.rand(ROWS) >= unlabelled, -100),
        }
        for steps in groups:
            runs = {name: functools.partial(step.gradients, state, batch) for name, step in steps.items()}
            seconds = common.interleaved(runs, rounds=3, repeats=1)
            for name in runs:
                ratio = common.ratio(seconds, name, next(iter(runs)))
                rows.append([f"{unlabelled:.0%}", name, common.spread(seconds[name]), f"{ratio:.2f}x"])
    common.publish("loss", rows, ["unlabelled", "loss", "ms", "of fuse's time"], rows)


if __name__ == "__main__":
    main()
