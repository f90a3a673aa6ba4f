"""The independent result, which is plain fp32 PyTorch on the whole batch, and ways to compare with it."""

import functools

import optree
import torch

import fmpt
from tests.ranks import on

TOLERANCE = {None: 1e-4, "fp16": 5e-3, "bf16": 3e-2}


def plain(model, loss_fn, batches, optimizer, clip=None):
    """Trains `model` in place. Gives it, and each step's loss and gradient norm."""
    model = model.float()
    optimizer = optimizer([weight for weight in model.parameters() if weight.requires_grad])
    history = []
    for batch in batches:
        optimizer.zero_grad()
        loss = loss_fn(model, batch)
        loss.backward()
        densify(model)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip or float("inf"))
        optimizer.step()
        history.append((loss.item(), norm.item()))
    return model, history


def densify(model):
    """torch's optimizers and clipping take neither a sparse gradient nor one of zeros that has no memory."""
    for weight in model.parameters():
        if weight.grad is not None:
            weight.grad = weight.grad.to_dense().clone()


def trained(model):
    return {name: weight.detach() for name, weight in model.named_parameters() if weight.requires_grad}


def distance(got, want, start):
    """How far `got` is from `want`, as a share of how far `want` is from `start`."""
    names = [name for name, value in want.items() if value.is_floating_point()]
    error = sum((got[name].double() - want[name].double()).square().sum() for name in names)
    change = sum((want[name].double() - start[name].double()).square().sum() for name in names)
    assert change > 0
    return float((error / change).sqrt())


def obeys_law(make, loss_fn, batches, *transforms, lr=0.1, decay=0.01, whole_loss=None, **keywords):
    """Assert that SGD steps with these settings give the plain result. Gives the step and its last state."""
    torch.manual_seed(0)
    model = make()
    start = {name: weight.detach().float().clone() for name, weight in model.named_parameters()}
    amp = keywords.get("amp")
    if amp == "fp16":
        keywords["amp"] = fmpt.amp("fp16", init_scale=2**10)
    optimizer = fmpt.optim.sgd(lr, momentum=0.9, weight_decay=decay)
    step = fmpt.build_step(loss_fn, *transforms, optimizer=optimizer, **keywords)
    state, seen = step.init(model), []
    for batch in batches:
        state, metrics = step(state, step.shard(batch))
        assert not metrics.skipped
        seen.append((metrics.loss.item(), metrics.grad_norm.item()))
    got = fmpt.state_dict(state)

    torch.manual_seed(0)
    sgd = functools.partial(torch.optim.SGD, lr=lr, momentum=0.9, weight_decay=decay)
    want, history = plain(make(), whole_loss or loss_fn, batches, sgd, keywords.get("clip"))
    assert got.keys() == want.state_dict().keys()
    error = distance(got, trained(want), start)
    for name in start.keys() - trained(want).keys():
        assert torch.equal(got[name].float(), start[name].float())
    assert error < TOLERANCE[amp], f"off by {error:.2g} with {keywords}"
    torch.testing.assert_close(torch.tensor(seen), torch.tensor(history), rtol=3 * TOLERANCE[amp], atol=1e-6)
    return step, state


def law_on(ranks, *args, **keywords):
    """`obeys_law` on so many ranks."""

    def run():
        obeys_law(*args, **keywords)

    on(ranks, run)


def leaves(tree):
    return optree.tree_leaves(tree, namespace="fmpt")


def tree_map(function, *trees):
    return optree.tree_map(function, *trees, namespace="fmpt")


def same_bits(first, second):
    first, second = leaves(first), leaves(second)
    assert len(first) == len(second) > 0
    return all(_bits(a) == _bits(b) for a, b in zip(first, second, strict=True))


def _bits(values):
    return values.dtype, values.shape, values.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
