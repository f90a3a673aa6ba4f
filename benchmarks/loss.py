"""An output layer and its loss, forward and backward, by `fuse` and by torch: python -m benchmarks.loss"""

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


def main():
    torch.manual_seed(0)
    model, rows = torch.nn.Linear(WIDTH, CLASSES, bias=False), []
    x, labels = torch.randn(ROWS, WIDTH, dtype=torch.bfloat16), torch.randint(CLASSES, (ROWS,))
    steps = {
        "fuse": fmpt.build_step(whole, amp="bf16", fuse=True),
        "whole logits": fmpt.build_step(whole, amp="bf16"),
        "linear_cross_entropy": fmpt.build_step(torchs, amp="bf16"),
    }
    state = steps["fuse"].init(model)
    for unlabelled in (0, 0.5):
        batch = {
            "x": x.to(compute_device()).requires_grad_(),
            "labels": labels.where(torch.rand(ROWS) >= unlabelled, -100),
        }
        runs = {name: functools.partial(step.gradients, state, batch) for name, step in steps.items()}
        seconds = common.interleaved(runs, rounds=3, repeats=1)
        for name in runs:
            rows.append(
                [f"{unlabelled:.0%}", name, common.spread(seconds[name]), f"{common.ratio(seconds, name, 'fuse'):.2f}x"]
            )
    common.publish("loss", rows, ["unlabelled", "loss", "ms", "of fuse's time"], rows)


if __name__ == "__main__":
    main()
