"""What the whole batch's result costs, against averaging microbatches' losses: python -m benchmarks.whole_batch"""

import statistics
import time

import torch
import torch.nn.functional as F

import fmpt
from benchmarks import common
from fmpt.step.batches import Batches
from fmpt.step.step import with_batches

ACCUM = 8
ROUNDS = 3 if common.SMALL else 21


def ragged(rows, length=64):
    ids = common.tokens(rows, length)
    mask = torch.arange(length, device=ids.device) < 8 + torch.arange(rows, device=ids.device)[:, None] * 13 % 56
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def two_counts(model, batch):
    output = model(**batch)
    return output.loss + output.logits[:, 0].float().logsumexp(-1).square().mean()


def root(model, batch):
    return model(**batch).loss.sqrt()


def contrastive(model, batch):
    states = model.base_model(batch["input_ids"]).last_hidden_state
    first, last = (F.normalize(fmpt.gather(states[:, at].float())) for at in (0, -1))
    return F.cross_entropy(first @ last.T * 20, torch.arange(len(first), device=first.device))


def stepper(model, loss_fn, batch, observes=True, accum=ACCUM):
    """Without observing, a step weighs its microbatches by their tokens, which is right for a token mean alone."""
    step = fmpt.build_step(loss_fn, accum=accum, weight=None if observes else fmpt.count_tokens)
    if not observes:
        step = with_batches(step, Batches)
    state = step.init(model)
    return lambda: step(state, batch)


def steps(model, batch):
    runs = {"averaged": stepper(model, common.loss_fn, batch, observes=False)}
    for name, loss_fn in {"token mean": common.loss_fn, "two counts": two_counts, "a root": root}.items():
        runs[name] = stepper(model, loss_fn, batch)
    return common.interleaved(runs, ROUNDS, 1)


def first_calls(model, rows):
    """What observing adds to a new step's first call, in microbatches of a later call."""
    batch = ragged(rows * ACCUM)
    added = []
    for _ in range(ROUNDS // 4 + 1):
        averaged = stepper(model, common.loss_fn, batch, observes=False)
        difference = seconds(stepper(model, common.loss_fn, batch)) - seconds(averaged)
        added.append(difference / seconds(averaged) * ACCUM)
    return statistics.median(added)


def seconds(run):
    common.settle()
    start = time.perf_counter()
    run()
    common.settle()
    return time.perf_counter() - start


def activations(run):
    """The most bytes that autograd holds at once in a first call, apart from the weights."""
    held = {}
    most = 0

    class Saved:
        def __init__(self, tensor):
            nonlocal most
            self.tensor = tensor.detach()
            self.storage = tensor.untyped_storage()
            if not isinstance(tensor._base if tensor._base is not None else tensor, torch.nn.Parameter):
                held.setdefault(id(self.storage), {})[id(self)] = self.storage.nbytes()
                most = max(most, sum(max(users.values(), default=0) for users in held.values()))

        def __del__(self):
            held.get(id(self.storage), {}).pop(id(self), None)

    with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
        run()
    return most


def main():
    model = common.build("llama")
    batch = ragged(2 * ACCUM)
    times = steps(model, batch)
    rows = [[f"step: {name}", f"{common.ratio(times, name, 'averaged'):.3f}"] for name in list(times)[1:]]
    for size in (2, 8):
        rows.append([f"first call: further microbatches of {size} rows", f"{first_calls(model, size):.2f}"])
    held = {accum: activations(stepper(model, contrastive, ragged(32), accum=accum)) for accum in (1, ACCUM)}
    rows.append([f"contrastive: activations at accum={ACCUM}, of accum=1", f"{held[ACCUM] / held[1]:.3f}"])
    common.publish("whole_batch", {"steps": times, "activations": held}, ["", "ratio"], rows)


if __name__ == "__main__":
    main()
