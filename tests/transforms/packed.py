"""Packed batches, and their independent result: plain PyTorch on each document alone."""

import itertools

import torch
import torch.nn.functional as F


def pack(rows, words=60, first=0, width=None, left=False, seed=0):
    """Pack documents of these lengths. Each row begins at position `first`, and is padded to `width` with a mask."""
    generator = torch.Generator().manual_seed(seed)
    length = width or sum(rows[0])
    positions = torch.zeros(len(rows), length, dtype=torch.int64)
    mask = torch.zeros_like(positions)
    labels = torch.full_like(positions, -100)
    ids = torch.randint(4, words, positions.shape, generator=generator)
    for row, lengths in enumerate(rows):
        at = length - sum(lengths) if left else 0
        for number, size in enumerate(lengths):
            positions[row, at : at + size] = torch.arange(size) + (0 if number else first)
            labels[row, at + 1 : at + size] = ids[row, at + 1 : at + size]
            mask[row, at : at + size] = 1
            at += size
    batch = {"input_ids": ids, "position_ids": positions, "labels": labels}
    return batch | ({"attention_mask": mask} if width else {})


def spans(batch):
    """Each document's row and places, for positions that fall, or stay at 0, where one begins."""
    positions = batch["position_ids"]
    if positions.ndim == 3:
        positions = positions.sum(0)
    for row, own in enumerate(positions.tolist()):
        places = batch.get("attention_mask", torch.ones_like(positions))[row].nonzero()[:, 0].tolist()
        starts = [at for at in range(1, len(places)) if own[places[at]] == 0]
        for start, stop in itertools.pairwise([0, *starts, len(places)]):
            yield row, places[start:stop]


def logits_apart(model, batch):
    """The logits of each document alone, in the packed layout. Padding has zeros."""
    found = None
    for row, places in spans(batch):
        ids = batch["input_ids"][row : row + 1, places]
        positions = batch["position_ids"][..., row : row + 1, places]
        logits = model(input_ids=ids, position_ids=positions).logits[0]
        if found is None:
            found = logits.new_zeros(*batch["input_ids"].shape, logits.shape[-1])
        found[row, places] = logits
    return found


def loss_apart(model, batch):
    return next_token_loss(logits_apart(model, batch), batch["labels"])


def next_token_loss(logits, labels):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())
