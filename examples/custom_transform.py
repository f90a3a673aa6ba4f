"""Two transforms written with the public API, and tested by `fmpt.check_transform` on two ranks."""

import functools

import optree
import torch

import fmpt

tree_map = functools.partial(optree.tree_map, namespace="fmpt")


def average_weights(decay):
    """Keep a moving average (EMA) of the parameters.

    Read it with `fmpt.state_dict(state.replace(master=state.extras["average"]))`.
    """

    def init(inner, state):
        # Made by tree_map over the master weights, so it is sharded, saved and resharded like them.
        return inner(state.replace(extras={**state.extras, "average": tree_map(torch.clone, state.master)}))

    def update(inner, state, grads):
        new = inner(state, grads)
        average = tree_map(lambda old, weights: old.lerp(weights, 1 - decay), new.extras["average"], new.master)
        return new.replace(extras={**new.extras, "average": average})  # undone if the update is skipped

    return fmpt.Transform("average_weights", settings={"decay": decay}, init=init, update=update)


def gradient_noise(std):
    """Add Gaussian noise to the gradient, after clipping. The noise is the same however the model is sharded."""

    def adjust(inner, state, grads):
        noise = tree_map(lambda values: values * std, grads.sums.randn_like(state.rng))
        return inner(state, grads.plus(noise))

    return fmpt.Transform("gradient_noise", settings={"std": std}, adjust=adjust)


if __name__ == "__main__":
    laws = fmpt.launch(fmpt.check_transform, 2, (average_weights(0.9), gradient_noise(0.01)))
    print(laws)
    raise SystemExit(not laws.ok)
