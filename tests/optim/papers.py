"""Lion and LAMB, written from their papers' algorithms as torch optimizers."""

import torch


class _Paper(torch.optim.Optimizer):
    def __init__(self, params, **settings):
        super().__init__(params, self.DEFAULTS | settings)

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self.update(weight, weight.grad, self.state[weight], **{key: group[key] for key in self.DEFAULTS})


class Lion(_Paper):
    DEFAULTS = {"lr": 1e-4, "betas": (0.9, 0.99), "weight_decay": 0}  # noqa: RUF012

    def update(self, w, g, state, lr, betas, weight_decay):
        m = state.get("m", 0)
        w -= lr * ((betas[0] * m + (1 - betas[0]) * g).sign() + weight_decay * w)
        state["m"] = betas[1] * m + (1 - betas[1]) * g


class Lamb(_Paper):
    DEFAULTS = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-6, "weight_decay": 0.01}  # noqa: RUF012

    def update(self, w, g, state, lr, betas, eps, weight_decay):
        state["t"] = t = state.get("t", 0) + 1
        state["m"] = m = betas[0] * state.get("m", 0) + (1 - betas[0]) * g
        state["v"] = v = betas[1] * state.get("v", 0) + (1 - betas[1]) * g**2
        r = m / (1 - betas[0] ** t) / ((v / (1 - betas[1] ** t)).sqrt() + eps) + weight_decay * w
        w -= lr * (w.norm() / r.norm() if w.norm() and r.norm() else 1) * r


class Several:
    """Steps several optimizers as one."""

    def __init__(self, *optimizers):
        self.optimizers = optimizers

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()

    def zero_grad(self):
        for optimizer in self.optimizers:
            optimizer.zero_grad()
