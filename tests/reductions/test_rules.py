"""Each reduction that has a rule gives, over uneven pieces, what torch gives on all rows."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fmpt
from fmpt.reductions import rules
from fmpt.runtime.rows import take


def sign(labels):
    return labels.clamp(max=1) * 2.0 - 1


def sequences(x, labels):
    lengths = torch.full_like(labels, 4)
    return F.ctc_loss(x.expand(4, -1, -1).cumsum(0).log_softmax(2), labels[:, None] % 2 + 1, lengths, lengths // 4)


# By the name of a rule: a call on outputs `x` and targets `y` of 7 rows of 3, and labels below 3.
CALLS = {
    "sum": lambda x, y, labels: x.sum(0),
    "nansum": lambda x, y, labels: x.where(y > 0, torch.nan).nansum(),
    "mean": lambda x, y, labels: x.T.mean(dim=-1, keepdim=True),
    "nanmean": lambda x, y, labels: x.where(y > 0, torch.nan).nanmean(),
    "count_nonzero": lambda x, y, labels: x.sum() / labels.count_nonzero(),
    "bincount": lambda x, y, labels: x.sum(0) * labels.bincount(minlength=3),
    "histc": lambda x, y, labels: x.sum(0) * y.histc(3, -3, 3),
    "matmul": lambda x, y, labels: x.T @ y,
    "mm": lambda x, y, labels: x.T.mm(y),
    "bmm": lambda x, y, labels: x.T[None].bmm(y[None]),
    "mv": lambda x, y, labels: x.T.mv(y[:, 0]),
    **{name: lambda x, y, _, name=name: getattr(torch, name)(x[:, 0], y[:, 0]) for name in ("dot", "vdot", "inner")},
    "einsum": lambda x, y, labels: torch.einsum("ri,rj->ij", x, y),
    "tensordot": lambda x, y, labels: torch.tensordot(x, y),
    "linalg_vecdot": lambda x, y, labels: torch.linalg.vecdot(x, y, dim=0),
    "index_add": lambda x, y, labels: torch.ones(3, 3).index_add(0, labels, x),
    "index_add_": lambda x, y, labels: torch.ones(3, 3).index_add_(0, labels, x, alpha=2),
    "scatter_add": lambda x, y, labels: torch.ones(3).scatter_add(0, labels, x[:, 0]),
    "scatter_add_": lambda x, y, labels: torch.ones(3).scatter_add_(0, labels, x[:, 0]),
    "var": lambda x, y, labels: x.var(0, unbiased=False),
    "std": lambda x, y, labels: (x + 100).std(),
    "var_mean": lambda x, y, labels: sum(torch.var_mean(x, False)),
    "std_mean": lambda x, y, labels: sum(torch.std_mean(x, dim=(0, 1), correction=0.5)),
    "norm": lambda x, y, labels: x.norm(3, 0) + x.norm(p=1) + torch.norm(x),
    "linalg_norm": lambda x, y, labels: torch.linalg.norm(x),
    "linalg_vector_norm": lambda x, y, labels: torch.linalg.vector_norm(x, ord=torch.inf),
    "dist": lambda x, y, labels: x.dist(y),
    "max": lambda x, y, labels: x.max(0).values,
    "min": lambda x, y, labels: x.min(),
    "amax": lambda x, y, labels: x.amax(0),
    "amin": lambda x, y, labels: x.amin((0, 1)),
    "aminmax": lambda x, y, labels: x.sum() * y.aminmax().min * y.aminmax().max,
    "any": lambda x, y, labels: x.sum(0) * (y > 1).any(0),
    "all": lambda x, y, labels: x.sum(0) * (y > -1).all(0),
    "logsumexp": lambda x, y, labels: (x + 200).logsumexp(0) - 200,
    "cross_entropy": lambda x, y, labels: F.cross_entropy(x, y.softmax(1)),
    "nll_loss": lambda x, y, labels: F.nll_loss(x, labels, ignore_index=1),
    "mse_loss": lambda x, y, labels: F.mse_loss(x, y, weight=y.square()),
    "binary_cross_entropy": lambda x, y, labels: F.binary_cross_entropy(x.sigmoid(), y.sigmoid(), reduction="sum"),
    "binary_cross_entropy_with_logits": lambda x, y, labels: nn.BCEWithLogitsLoss()(x, y.sigmoid()),
    "kl_div": lambda x, y, labels: F.kl_div(x, y.softmax(1), reduction="batchmean"),
    **{
        name: lambda x, y, _, name=name: getattr(F, name)(x, y)
        for name in ("l1_loss", "huber_loss", "smooth_l1_loss", "soft_margin_loss", "poisson_nll_loss")
    },
    "gaussian_nll_loss": lambda x, y, labels: F.gaussian_nll_loss(x, y, y.exp()),
    "margin_ranking_loss": lambda x, y, labels: F.margin_ranking_loss(x[:, 0], y[:, 0], sign(labels), margin=3),
    "hinge_embedding_loss": lambda x, y, labels: F.hinge_embedding_loss(x[:, 0], sign(labels)),
    "cosine_embedding_loss": lambda x, y, labels: F.cosine_embedding_loss(x, y, sign(labels)),
    "triplet_margin_loss": lambda x, y, labels: F.triplet_margin_loss(x, y, -y),
    "triplet_margin_with_distance_loss": lambda x, y, labels: F.triplet_margin_with_distance_loss(x, y, -y),
    "multi_margin_loss": lambda x, y, labels: F.multi_margin_loss(x, labels),
    "multilabel_margin_loss": lambda x, y, labels: F.multilabel_margin_loss(
        x, F.pad(labels[:, None], (0, 2), value=-1)
    ),
    "multilabel_soft_margin_loss": lambda x, y, labels: F.multilabel_soft_margin_loss(x, y.sigmoid()),
    "ctc_loss": lambda x, y, labels: sequences(x, labels),
}


def test_every_rule_has_a_case():
    assert CALLS.keys() == rules.RULES.keys() - {"__matmul__", "__rmatmul__"}


@pytest.mark.parametrize("name", CALLS)
def test_a_function_of_the_total_has_the_whole_batchs_value_and_gradient(name):
    def loss_fn(model, batch):
        return (CALLS[name](model(batch[0]), *batch[1:]) / 3 + 1).square().sum()

    torch.manual_seed(0)
    model = nn.Linear(4, 3)
    batch = torch.randn(7, 4), torch.randn(7, 3), torch.arange(7) % 3
    step = fmpt.build_step(loss_fn)
    with warnings.catch_warnings(action="error"):
        grads = step.gradients(step.init(model), fmpt.Microbatches([take(batch, 0, 2), take(batch, 2, 7)]))
    loss = loss_fn(model, batch)
    loss.backward()
    torch.testing.assert_close(grads.loss, loss.detach(), rtol=1e-4, atol=0)
    assert (grads.values["weight"] - model.weight.grad).norm() < 1e-4 * model.weight.grad.norm()
