"""Losses as people write them, on one small model and a ragged batch whose first rows have no label."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fmpt

CLASSES = 3
LENGTHS = [0, 0, 0, 5, 1, 4, 2, 5, 3]


class Block(nn.Linear):
    def forward(self, h):
        return h + super().forward(h).tanh()


class Tagger(nn.Module):
    def __init__(self, block=Block):
        super().__init__()
        self.first = nn.Linear(4, 8)
        self.blocks = nn.ModuleList(block(8, 8) for _ in range(2))
        self.head = nn.Linear(8, CLASSES)
        self.temperature = nn.Parameter(torch.tensor(0.7))

    def forward(self, x):
        h = self.first(x)
        for block in self.blocks:
            h = block(h)
        return self.head(h)


def ragged(seed=0, lengths=LENGTHS, width=5):
    generator = torch.Generator().manual_seed(seed)
    mask = torch.arange(width) < torch.tensor(lengths)[:, None]
    return {
        "x": torch.randn(*mask.shape, 4, generator=generator),
        "y": torch.randint(CLASSES, mask.shape, generator=generator).masked_fill(~mask, -100),
        "mask": mask.float(),
        "score": torch.randn(len(mask), generator=generator),
    }


def tokens(model, batch, **options):
    return F.cross_entropy(model(batch["x"]).flatten(0, 1), batch["y"].flatten(), **options)


def each(model, batch):
    """A loss for each position, which is 0 where there is no label."""
    return tokens(model, batch, reduction="none").view_as(batch["y"])


def errors(model, batch):
    return (model(batch["x"])[..., 0].float() - batch["score"][:, None]).square()


def classes(batch, *values):
    return batch["x"].new_tensor(values)


def ignoring_class_0(model, batch):
    return F.cross_entropy(model(batch["x"]).transpose(1, 2), batch["y"].clamp(min=0), ignore_index=0)


def weighing_class_0_with_0(model, batch):
    logits = model(batch["x"]).transpose(1, 2)
    return F.nll_loss(logits.log_softmax(1), batch["y"].clamp(min=0), classes(batch, 0, 1, 3))


def weights_from_the_batchs_frequencies(model, batch):
    counts = F.one_hot(batch["y"].clamp(min=0), CLASSES).sum((0, 1))
    return tokens(model, batch, weight=1 / (counts + 1.0))


def in_place(model, batch):
    loss = torch.zeros((), device=batch["x"].device)
    loss += each(model, batch).sum()
    loss /= batch["mask"].sum()
    return loss


def a_term_only_if_there_is_a_label(model, batch):
    loss = errors(model, batch).mean()
    if batch["mask"].any():
        loss = loss + tokens(model, batch)
    return loss


def returning_early(model, batch):
    logits = model(batch["x"])
    if batch["mask"].sum() == 0:
        return logits.sum() * 0
    return F.cross_entropy(logits[batch["mask"] > 0], batch["y"][batch["mask"] > 0])


def divided_only_if_there_is_a_label(model, batch):
    total = errors(model, batch).sum() / 8
    return total if batch["mask"].sum() == 0 else total / batch["mask"].sum()


def mean_of_the_classes_that_occur(model, batch):
    found = each(model, batch)
    means = []
    for label in range(CLASSES):
        if (batch["y"] == label).any():
            means.append(found[batch["y"] == label].mean())
    return sum(means) / len(means) if means else found.sum()


def the_larger_term(model, batch):
    found = errors(model, batch)
    return max(found[:, 0].mean(), found[:, 1].mean())


def long_rows(batch):
    return batch["mask"][:, 3] > 0


def adversarial(model, batch):
    x = batch["x"].requires_grad_()
    (slope,) = torch.autograd.grad(errors(model, batch).mean(), x)
    return errors(model, batch | {"x": x.detach() + slope}).mean()


def python_loop(model, batch):
    total = count = 0
    for row in range(len(batch["x"])):
        total = total + each(model, {name: leaf[row : row + 1] for name, leaf in batch.items()}).sum()
        count += int(batch["mask"][row].sum()) + 1
    return total / count


def writing_into_each_row(model, batch):
    weights = torch.ones_like(batch["mask"])
    for at, (row, length) in enumerate(zip(weights, batch["mask"].sum(1).long().tolist(), strict=True)):
        own = torch.zeros_like(row)
        own[:length] = 2
        row[length:] = 0.5
        weights[at][:1] = own[:1]
    return (errors(model, batch) * weights).mean()


def with_a_penalty(loss):
    return lambda model, batch: loss(model, batch) + 0.1 * sum(w.square().sum() for w in model.head.parameters())


def dice_by_class(model, batch):
    found = model(batch["x"]).softmax(-1)
    true = F.one_hot(batch["y"].clamp(min=0), CLASSES)
    return 1 - ((2 * (found * true).sum((0, 1)) + 1) / (found.sum((0, 1)) + true.sum((0, 1)) + 1)).mean()


def balance(model, batch):
    gates = model(batch["x"]).flatten(0, 1).softmax(-1)
    return CLASSES * (F.one_hot(gates.argmax(1), CLASSES).float().mean(0) * gates.mean(0)).sum()


def whitened_advantages(model, batch):
    advantages = (batch["score"] - batch["score"].mean()) / (batch["score"].std() + 1e-6)
    return (each(model, batch) * advantages[:, None]).sum() / batch["mask"].sum()


def correlation(model, batch):
    found = model(batch["x"])[:, 0, 0].float()
    centred = found - found.mean()
    return (centred * batch["score"]).sum() / (centred.norm() + 1)


def covariance(model, batch):
    found = model(batch["x"])[:, 0].float()
    return (found.T @ found / len(found) - torch.eye(CLASSES, device=found.device)).square().sum()


def checkpointed(model, batch):
    def last(logits):
        return F.cross_entropy(logits.flatten(0, 1), batch["y"].flatten())

    return checkpoint(last, model(batch["x"]), use_reentrant=False)


def gradient_penalty(model, batch):
    x = batch["x"].requires_grad_()
    (slope,) = torch.autograd.grad(model(x)[..., 0].sum(), x, create_graph=True)
    return (slope.norm(dim=-1).square() * batch["mask"]).sum() / batch["mask"].sum()


def contrastive(model, batch):
    first, second = (fmpt.gather(model(batch["x"])[:, at].float()) for at in (0, 1))
    return F.cross_entropy(first @ second.T / model.temperature, torch.arange(len(first), device=first.device))


def contrastive_in_one_call(model, batch):
    found = fmpt.gather(model(batch["x"]).float())
    return F.cross_entropy(
        found[:, 0] @ found[:, 1].T / model.temperature, torch.arange(len(found), device=found.device)
    )


def two_counts_in_one_call(model, batch):
    logits = model(batch["x"])
    return F.cross_entropy(logits.flatten(0, 1), batch["y"].flatten()) + F.mse_loss(logits[:, 0, 0], batch["score"])


def own_rows_against_all(model, batch):
    found = model(batch["x"]).float()
    return (found[:, 0] @ fmpt.gather(found[:, 1]).T).logsumexp(1).mean()


# The gradient of these is taken in one pass over the microbatches.
FREE = {
    "token mean": tokens,
    "smoothed": lambda model, batch: tokens(model, batch, label_smoothing=0.2),
    "class weights": lambda model, batch: tokens(model, batch, weight=classes(batch, 1, 2, 5)),
    "another ignored class": ignoring_class_0,
    "a class of weight 0": weighing_class_0_with_0,
    "sum": lambda model, batch: tokens(model, batch, reduction="sum") / 8,
    "by hand": lambda model, batch: each(model, batch).sum() / batch["mask"].sum(),
    "in two steps": lambda model, batch: each(model, batch).sum(1).sum() / batch["mask"].sum(1).sum(),
    "clamped": lambda model, batch: each(model, batch).sum() / batch["mask"].sum().clamp(min=1),
    "with an epsilon": lambda model, batch: each(model, batch).sum() / (batch["mask"].sum() + 1e-8),
    "selected": lambda model, batch: each(model, batch)[batch["mask"] > 0].mean(),
    "over len": lambda model, batch: errors(model, batch).sum() / len(batch["x"]),
    "over len less one": lambda model, batch: errors(model, batch).sum() / max(len(batch["x"]) - 1, 1e-9),
    "batchmean": lambda model, batch: F.kl_div(
        model(batch["x"]).log_softmax(-1), batch["x"][..., :3].softmax(-1), reduction="batchmean"
    ),
    "in place": in_place,
    "a loop over rows": python_loop,
    "writing into each row": writing_into_each_row,
    "a diagonal matrix": lambda model, batch: (batch["score"].diag() @ errors(model, batch)).mean(),
    "a mean and a penalty": with_a_penalty(lambda model, batch: errors(model, batch).mean()),
    "checkpointed": checkpointed,
    "gradient penalty": gradient_penalty,
}
# These need totals first.
OTHERS = {
    "max of an item": lambda model, batch: each(model, batch).sum() / max(batch["mask"].sum().item(), 1),
    "max of a tensor": lambda model, batch: each(model, batch).sum() / max(batch["mask"].sum(), 1),
    "times a reciprocal": lambda model, batch: errors(model, batch).sum() * (1 / len(batch["x"])),
    "divided before the sum": lambda model, batch: (each(model, batch) / batch["mask"].sum().clamp(min=1)).sum(),
    "over len before the sum": lambda model, batch: (errors(model, batch) / len(batch["x"])).sum(),
    "over the root of len": lambda model, batch: errors(model, batch).sum() / math.sqrt(len(batch["x"])),
    "over at least one long row": lambda model, batch: errors(model, batch).sum() / max(long_rows(batch).sum(), 1),
    "the same, as an int": lambda model, batch: errors(model, batch).sum() / max(int(long_rows(batch).sum()), 1),
    "the same, as a length": lambda model, batch: errors(model, batch).sum() / max(len(long_rows(batch).nonzero()), 1),
    "over at least 3": lambda model, batch: errors(model, batch).sum() / max(long_rows(batch).sum().item(), 3),
    "over a count of NumPy's": lambda model, batch: each(model, batch).sum() / (batch["mask"] + 1).cpu().numpy().sum(),
    "divided if there is a label": divided_only_if_there_is_a_label,
    "the classes that occur": mean_of_the_classes_that_occur,
    "the larger term": the_larger_term,
    "adversarial": adversarial,
    "two counts": lambda model, batch: tokens(model, batch) + errors(model, batch).mean(),
    "a token mean and a penalty": with_a_penalty(tokens),
    "a learnt weight": lambda model, batch: tokens(model, batch) / model.temperature + model.temperature.log(),
    "a term if there is a label": a_term_only_if_there_is_a_label,
    "returning early": returning_early,
    "rmse": lambda model, batch: errors(model, batch).mean().sqrt(),
    "norm": lambda model, batch: model(batch["x"]).float().norm(),
    "the worst": lambda model, batch: errors(model, batch).max(),
    "soft worst": lambda model, batch: errors(model, batch).flatten().logsumexp(0),
    "variance": lambda model, batch: errors(model, batch).var() + errors(model, batch).flatten(0, 0).std(0).mean(),
    "dice by class": dice_by_class,
    "balance": balance,
    "covariance": covariance,
    "frequencies": weights_from_the_batchs_frequencies,
    "whitened advantages": whitened_advantages,
    "correlation": correlation,
    "gathered": contrastive,
    "gathered, one call": contrastive_in_one_call,
    "two counts, one call": two_counts_in_one_call,
    "own rows against all": own_rows_against_all,
}


def halves(model, batch):
    """DPO at its start: every difference is 0, and the loss is ln 2 however the rows are paired."""
    scores = model(batch["x"]).sum((1, 2))
    chosen, rejected = (scores - scores.detach()).chunk(2)
    return -F.logsigmoid(chosen - rejected).mean()


def negatives(model, batch):
    found = model(batch["x"])
    return F.cross_entropy(found[:, 0] @ found[:, 1].T, torch.arange(len(found), device=found.device))


def scaled_on_the_host(model, batch):
    loss = errors(model, batch).mean()
    return loss * math.exp(-loss.item())


def mean_of_the_terms_that_have_rows(model, batch):
    found = errors(model, batch)
    terms = [part.mean() for part in (found, found[batch["mask"].sum(1) == 3]) if len(part)]
    return sum(terms) / len(terms)


def with_a_baseline(group_means):
    """GRPO, where a column says which rows answer the same prompt. No two rows need be of one group."""

    def loss_fn(model, batch):
        groups = batch["mask"].sum(1).long() // 2
        advantages = batch["score"] - group_means(groups, batch["score"])
        return (errors(model, batch)[:, 0] * advantages).mean()

    return loss_fn


def by_comparing(groups, scores):
    same = (groups[:, None] == groups).float()
    return same @ scores / same.sum(1)


def by_index_add(groups, scores):
    sums = scores.new_zeros(3).index_add(0, groups, scores)
    return (sums / groups.bincount(minlength=3).clamp(min=1))[groups]


def by_scatter(groups, scores):
    return scores.new_zeros(3).scatter_reduce(0, groups, scores, "mean", include_self=False)[groups]


def by_one_hot(groups, scores):
    members = F.one_hot(groups, 3).float()
    return members @ (scores @ members / members.sum(0).clamp(min=1))


def by_a_loop(groups, scores):
    return torch.stack([scores[groups == group].mean() for group in groups])


def by_a_loop_over_groups(groups, scores):
    means = torch.zeros_like(scores)
    for group in range(3):
        means[groups == group] = scores[groups == group].mean()
    return means


def by_a_set(groups, scores):
    means = {group: scores[groups == group].mean() for group in set(groups.tolist())}
    return torch.stack([means[group] for group in groups.tolist()])


def by_scatter_add(groups, scores):
    sums, counts = (scores.new_zeros(3).scatter_add_(0, groups, each) for each in (scores, torch.ones_like(scores)))
    return sums.gather(0, groups) / counts.gather(0, groups)


def by_index_put(groups, scores):
    sums, counts = (scores.new_zeros(3).index_put((groups,), each, True) for each in (scores, torch.ones_like(scores)))
    return sums[groups] / counts[groups]


def by_bincount(groups, scores):
    return groups.bincount(scores)[groups] / groups.bincount()[groups]


def by_unique(groups, scores):
    _, inverse, counts = groups.unique(return_inverse=True, return_counts=True)
    return (scores.new_zeros(len(counts)).index_add(0, inverse, scores) / counts)[inverse]


def by_a_table(groups, scores):
    sums, counts = scores.new_zeros(2, 3)
    for group, score in zip(groups, scores, strict=True):
        sums[group] += score
        counts[group] += 1
    return sums[groups] / counts[groups]


def by_a_dict(groups, scores):
    members = {}
    for group, score in zip(groups.tolist(), scores, strict=True):
        members.setdefault(group, []).append(score)
    return torch.stack([torch.stack(members[group]).mean() for group in groups.tolist()])


def by_a_key_on_the_left(groups, scores):
    return torch.stack([scores[group == groups].mean() for group in groups])


def by_a_table_as_long_as_the_rows(groups, scores):
    _, inverse, counts = groups.unique(return_inverse=True, return_counts=True)
    return torch.zeros_like(scores).scatter_add(0, inverse, scores)[inverse] / counts[inverse]


def for_each_group(statistic):
    def by_a_loop_over_unique(groups, scores):
        found = torch.zeros_like(scores)
        for group in groups.unique().tolist():
            found[groups == group] = statistic(scores[groups == group])
        return found

    return by_a_loop_over_unique


GROUP_MEANS = [by_comparing, by_index_add, by_scatter, by_one_hot, by_a_loop, by_a_loop_over_groups, by_a_set]
GROUP_MEANS += [by_scatter_add, by_index_put, by_bincount, by_unique, by_a_table, by_a_dict]
GROUP_MEANS += [by_a_key_on_the_left, by_a_table_as_long_as_the_rows]
GROUP_MEANS += map(for_each_group, [torch.mean, lambda x: x.softmax(0), lambda x: x[0], lambda x: x / len(x)])
GROUP_MEANS += map(for_each_group, [lambda x: x.max().item(), lambda x: x * float((x < 9).sum()), lambda x: 1 / len(x)])


def written_by_a_mask(out, picked, expert):
    out[picked] = expert(picked)
    return out


def added_by_an_index(out, picked, expert):
    (index,) = torch.where(picked)
    return out.index_add(0, index, expert(index))


def added_with_a_factor(out, picked, expert):
    return out + picked[:, None, None] * expert(slice(None))


DISPATCHES = [written_by_a_mask, added_by_an_index, added_with_a_factor]


def with_an_expert_for_each_row(dispatch):
    def loss_fn(model, batch):
        h = model.first(batch["x"])
        choices = batch["mask"].sum(1).long()
        out = torch.zeros_like(h)
        for choice in choices.unique().tolist():
            out = dispatch(out, choices == choice, lambda rows, at=choice % 2: model.blocks[at](h[rows]))
        return model.head(out * model.temperature).square().mean()

    return loss_fn


def with_noise(loss):
    def noisy(model, batch):
        return loss(model, batch | {"x": batch["x"] + 1e-7 * torch.randn_like(batch["x"])})

    return noisy


# In these, rows meet in other ways than through totals.
COUPLED = {
    "halves": halves,
    "halves, with noise": with_noise(halves),
    "negatives": negatives,
    "negatives, with noise": with_noise(negatives),
    "softmax over rows": lambda model, batch: (errors(model, batch).softmax(0) * batch["x"][..., 0]).sum(),
    "the next row": lambda model, batch: F.mse_loss(model(batch["x"])[:, 0, 0], batch["score"].roll(1)),
    "the next row's labels": lambda model, batch: tokens(model, batch | {"y": batch["y"].clamp(min=0).roll(1, 0)}),
    "by place": lambda model, batch: (errors(model, batch)[:, 0] * torch.arange(len(batch["x"])).to(batch["x"])).mean(),
    "median": lambda model, batch: errors(model, batch).median(),
    "hardest": lambda model, batch: errors(model, batch).flatten().topk(3).values.mean(),
    "the twenty hardest": lambda model, batch: errors(model, batch).flatten().sort().values[-20:].mean(),
    "the first five rows": lambda model, batch: errors(model, batch)[:5].mean(),
    "a loop over unique": lambda model, batch: sum(
        errors(model, batch)[batch["y"] == label].mean() for label in batch["y"].unique()
    ),
    "a branch on a length": mean_of_the_terms_that_have_rows,
    "scaled on the host": scaled_on_the_host,
    "over a power of len": lambda model, batch: errors(model, batch).sum() / len(batch["x"]) ** 0.75,
}
