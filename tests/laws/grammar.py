"""A grammar of losses: a coupling between rows, and terms that each have a mask, a reduction and an outer function."""

import dataclasses

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

import fmpt


def class_of(batch):
    return (batch["x"][:, 1] > 0).long()


def errors(found):
    return (found - 3).square().mean(1)


# From the model's outputs for all rows, and the batch. The last two make rows meet through totals.
COUPLINGS = {
    "none": lambda found, batch: found,
    "scaled by the batch's spread": lambda found, batch: found / (1 + batch["x"].std(unbiased=False)),
    "half centred": lambda found, batch: found - found.mean(0) / 2,
    "against all rows": lambda found, batch: found + (found @ fmpt.gather(found).T / 16).logsumexp(1, keepdim=True) / 4,
}
ONLY_UNSHARDED = {"with the next row": lambda found, batch: found + found.roll(1, 0) / 2}
MASKS = {
    "all": lambda batch: torch.ones_like(batch["count"]),
    "counts": lambda batch: batch["count"],
    "some": lambda batch: (batch["count"] > 0).float(),
}


def labelled(found, batch, mask, **options):
    return F.cross_entropy(found, class_of(batch).masked_fill(mask == 0, -100), **options)


def dice(found, batch, mask):
    overlap = (found[:, 0].sigmoid() * mask).sum()
    return 1 - (2 * overlap + 1) / (found[:, 0].sigmoid().sum() + mask.sum() + 1)


REDUCTIONS = {
    "masked mean": lambda found, batch, mask: (errors(found) * mask).sum() / mask.sum(),
    "clamped mean": lambda found, batch, mask: (errors(found) * mask).sum() / mask.sum().clamp(min=1),
    "mean of the selected": lambda found, batch, mask: errors(found)[mask > 0].mean(),
    "over len": lambda found, batch, mask: (errors(found) * mask).sum() / len(found),
    "sum": lambda found, batch, mask: (errors(found) * mask).sum() / 8,
    "cross-entropy": labelled,
    "class weights": lambda found, batch, mask: labelled(found, batch, mask, weight=found.new_tensor([1, 4])),
    "dice": dice,
}
OUTER = {"none": lambda term: term, "root": lambda term: (term + 1).sqrt(), "log": lambda term: term.log1p()}


@dataclasses.dataclass(frozen=True)
class Loss:
    coupling: str = "none"
    terms: tuple = (("counts", "masked mean", "none"),)

    def __call__(self, model, batch):
        found = (COUPLINGS | ONLY_UNSHARDED)[self.coupling](model(batch["x"], batch["count"] > 0).float(), batch)
        loss = 0
        for mask, reduction, outer in self.terms:
            loss = loss + OUTER[outer](REDUCTIONS[reduction](found, batch, MASKS[mask](batch))) / 8
        return loss


def losses(ranks):
    """Half of them have independent rows, and half of their terms no outer function, as most losses do."""
    couplings = ["none"] * 2 + [*COUPLINGS, *(ONLY_UNSHARDED if ranks == 1 else ())]
    terms = st.tuples(*map(st.sampled_from, [list(MASKS), list(REDUCTIONS), ["none", *OUTER]]))
    return st.builds(Loss, st.sampled_from(couplings), st.lists(terms, min_size=1, max_size=3).map(tuple))
