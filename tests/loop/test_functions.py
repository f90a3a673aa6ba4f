"""A loss is another one when something in it is replaced, and not when it is only rewritten or added to."""

import argparse
import functools

import torch
from torch import nn
from torch.nn import functional

from fmpt.loop.identity.functions import difference, outline_of


def with_criterion(criterion):
    return lambda model, batch: criterion(model(batch[0]), batch[1])


def with_options(options):
    return lambda model, batch: model(batch).mean() * options.alpha / options.batch_size


def with_config(config):
    return lambda model, batch: model(batch).mean() * config["alpha"]


def scaled(model, batch, *, alpha):
    return model(batch).mean() * alpha


def with_helper(alpha):
    def helper(output):
        return helper(output[0]) if output.ndim else output * alpha

    return lambda model, batch: helper(model(batch))


def from_script(body, **variables):
    return eval(f"lambda model, batch: {body}", {"F": functional, "torch": torch, **variables})


class Lazy:
    def __getattr__(self, name):
        raise RuntimeError("The user's code was run.")

    def __call__(self, model, batch): ...


class Counting:
    def __init__(self, total):
        self.total = total

    def __call__(self, model, batch):
        self.total += model(batch).item()


def counting(total):
    statistics = {"last": total}

    def loss_fn(model, batch):
        nonlocal total
        statistics["last"] = model(batch).item()
        total += statistics["last"]

    return loss_fn


OTHERS = [
    (from_script("F.mse_loss(*batch)"), from_script("F.l1_loss(*batch)"), "it had mse_loss, and now has l1_loss"),
    (from_script("(batch**2).mean()"), from_script("batch.abs().mean()"), "it had 2, and now has abs"),
    (from_script("batch * 0.1"), from_script("batch * 0.5"), "it had 0.1, and now has 0.5"),
    (from_script("batch * A", A=0), from_script("batch * A", A=0.5), "A was 0, and is now 0.5"),
    (with_criterion(nn.MSELoss()), with_criterion(nn.L1Loss()), "it had MSELoss, and now has L1Loss"),
    (with_criterion(functional.mse_loss), with_criterion(functional.l1_loss), "it had mse_loss, and now has l1_loss"),
    (*(with_criterion(nn.HuberLoss(delta=d)) for d in (1.0, 2.0)), "delta was 1.0, and is now 2.0"),
    (*(with_options(argparse.Namespace(alpha=a, batch_size=4)) for a in (0.1, 0.2)), "alpha was 0.1, and is now 0.2"),
    (*(with_config({"alpha": a}) for a in (0.1, 0.2)), "alpha was 0.1, and is now 0.2"),
    (*(functools.partial(scaled, alpha=a) for a in (0.1, 0.2)), "alpha was 0.1, and is now 0.2"),
    (*(lambda model, batch, alpha=a: batch * alpha for a in (0.1, 0.2)), "alpha was 0.1, and is now 0.2"),
    (with_helper(0.1), with_helper(0.2), "alpha was 0.1, and is now 0.2"),
]
SAME = [
    (from_script("F.mse_loss(*batch)"), from_script("torch.nn.functional.mse_loss(batch[0], batch[1])")),
    (from_script("batch.mean()"), from_script("(print(batch.max()), batch.mean(), (batch > 0.5).sum())[1]")),
    tuple(with_options(argparse.Namespace(alpha=0.1, batch_size=n, started=n / 3)) for n in (4, 8)),
    tuple(with_config({"alpha": 0.1, "started": n / 3}) for n in (4, 8)),
    (from_script("batch * A", A=1), from_script("batch * A", A=1.0)),
    (Counting(0.0), Counting(3.5)),
    (counting(0.0), counting(3.5)),
    (Lazy(), with_options(Lazy())),
]


def test_what_is_replaced_is_named():
    for first, second, message in OTHERS:
        assert difference(outline_of(first), outline_of(second)) == message


def test_a_function_that_is_rewritten_or_added_to_is_the_same():
    for first, second in SAME:
        assert difference(outline_of(first), outline_of(second)) is None
