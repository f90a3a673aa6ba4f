"""Sharpness-aware minimisation: take the gradient at the worst nearby point, and apply it at the current one."""

import functools

import optree
from data import byte_batches, loss_fn, small_gpt2

import fmpt

tree_map = functools.partial(optree.tree_map, namespace="fmpt")


def sam_step(step, state, batch, radius=0.05):
    grads = step.gradients(state, batch)
    uphill = tree_map(lambda weight, grad: weight + grad * (radius / grads.norm), state.master, grads.values)
    there = step.gradients(state.replace(master=uphill), batch)
    return step.update(state, grads.with_values(there.values))


if __name__ == "__main__":
    step = fmpt.build_step(loss_fn, amp="bf16", zero=2, accum=2, clip=1.0)
    state = step.init(small_gpt2())
    for batch in byte_batches(10, rows=8, length=32):
        state, metrics = sam_step(step, state, step.shard(batch))
        print(f"loss: {metrics.loss:.3f}")
