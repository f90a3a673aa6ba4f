"""Models and losses that break other trainers. Each must give the plain result in every setting."""

import dataclasses
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fmpt
from tests import models
from tests.oracle import obeys_law
from tests.programs import LONG, thinned
from tests.ranks import on


class Stack(nn.Module):
    def __init__(self, block=lambda: nn.Linear(16, 16), count=4):
        super().__init__()
        self.first, self.blocks = nn.Linear(6, 16), nn.ModuleList(block() for _ in range(count))
        self.last = nn.Linear(16, 3)

    def forward(self, x):
        return self.last(self.middle(self.first(x), x))

    def middle(self, h, x):
        for block in self.blocks:
            h = h + block(h).tanh()
        return h


class Tied(Stack):
    def __init__(self):
        super().__init__()
        self.blocks[3].weight = self.blocks[0].weight
        self.blocks[2] = self.alias = self.blocks[1]


class OddWeights(Stack):
    def __init__(self):
        super().__init__()
        self.scalar, self.pair = nn.Parameter(torch.tensor(0.7)), nn.Parameter(torch.ones(2))
        self.empty, self.unused = nn.Parameter(torch.ones(0, 3)), nn.Linear(16, 16)
        self.order = nn.Parameter(torch.randperm(16), requires_grad=False)
        self.turned = nn.Parameter(torch.randn(16, 16).T / 4)
        self.first.requires_grad_(False)
        self.blocks[1].weight.requires_grad_(False)

    def middle(self, h, x):
        return super().middle(h, x)[:, self.order] @ self.turned * self.scalar + self.pair.sum() + self.empty.sum()


class Parametrized(Stack):
    def __init__(self):
        super().__init__()
        nn.utils.parametrizations.weight_norm(self.blocks[0])
        nn.utils.weight_norm(self.blocks[1])


class ReadFromOutside(Stack):
    def __init__(self):
        super().__init__()
        self.listed = [self.blocks[0].weight]

    def middle(self, h, x):
        early = self.blocks[3].weight.T
        for block in self.blocks:
            h = h + F.linear(h, block.weight, block.bias).tanh()
        return (h @ self.listed[0] @ early) + self.blocks[1].weight[2]


class ReversedAndRepeated(Stack):
    def middle(self, h, x):
        for at in (3, 2, 2, 1, 0, 3):
            h = h + self.blocks[at](h).tanh()
        return h


class Experts(Stack):
    """Most ranks and microbatches never call most experts."""

    def middle(self, h, x):
        choice, out = (x[:, 0] > 0) + 2 * (x[:, 1] > 1), torch.zeros_like(h)
        for at in choice.unique().tolist()[:: 1 if x[0, 2] > 0 else -1]:
            out[choice == at] = self.blocks[at](h[choice == at]).to(out.dtype)
        return h + out


class Checkpointed(Stack):
    reentrant = False

    def middle(self, h, x):
        for block in [*self.blocks, self.blocks[1]]:
            h = h + checkpoint(block, h, use_reentrant=self.reentrant).tanh()
        return h


class Reentrant(Checkpointed):
    reentrant = True


@dataclasses.dataclass
class Boxed:
    value: torch.Tensor


class Boxing(nn.Linear):
    def forward(self, box, ignored):
        return Boxed(super().forward(box.value).tanh() + box.value)


class Boxes(Stack):
    def __init__(self):
        super().__init__(lambda: Boxing(16, 16))
        self.blocks[2].requires_grad_(False)

    def middle(self, h, x):
        return functools.reduce(lambda box, block: block(box, h), self.blocks, Boxed(h)).value


class Sparse(Stack):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 16, sparse=True, padding_idx=1)

    def middle(self, h, x):
        return super().middle(h + self.table((x > 0).sum(1) % 5), x)


class OldStyle(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, weight):
        ctx.save_for_backward(h, weight)
        return h.float() @ weight.float()

    @staticmethod
    def backward(ctx, grad):
        h, weight = ctx.saved_tensors
        return grad.float() @ weight.float().T, h.float().T @ grad.float()


class OwnFunction(Stack):
    def middle(self, h, x):
        return functools.reduce(lambda h, block: h + OldStyle.apply(h, block.weight).tanh(), self.blocks, h)


class OneGradientForTwo(Stack):
    """Autograd gives both weights views of one tensor, and each fills a bucket."""

    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Parameter(torch.randn(96, 16) / 8), nn.Parameter(torch.randn(96, 16) / 8)

    def middle(self, h, x):
        return super().middle(h + (h @ (self.left.view(16, 96) + self.right.view(16, 96))).view(-1, 6, 16).mean(1), x)


class TorchLayers(Stack):
    def __init__(self):
        super().__init__(
            lambda: nn.TransformerEncoderLayer(16, 2, 24, dropout=0, activation="gelu", batch_first=True), 1
        )
        self.lstm, self.gru = nn.LSTM(16, 16, batch_first=True), nn.GRU(16, 16, batch_first=True)
        self.conv, self.norm = nn.Conv1d(2, 2, 3, padding=1), nn.GroupNorm(1, 2)

    def middle(self, h, x):
        h = self.norm(self.conv(torch.stack([h, h.sin()], 1)))
        return self.blocks[0](self.gru(self.lstm(h)[0])[0]).mean(1)


def after_no_grad(model, batch):
    with torch.no_grad():
        target = model(batch["x"] * 2)
    return models.mse(model, batch) + F.mse_loss(model(batch["x"]), target)


def gradient_penalty(model, batch):
    x = batch["x"].clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return models.mse(model, batch) + slope.square().sum(1).mean() / 4


def weight_penalty(model, batch):
    return models.mse(model, batch) + sum(weight.square().sum() for weight in model.parameters()) / 100


MODELS = [Tied, OddWeights, Parametrized, ReadFromOutside, ReversedAndRepeated, Experts, Checkpointed, Reentrant]
MODELS += [Boxes, Sparse, OwnFunction, TorchLayers]
CASES = [(make, models.mse) for make in MODELS] + [
    (Stack, f) for f in (after_no_grad, gradient_penalty, weight_penalty)
]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "ranks", [1, 2, pytest.param(3, marks=pytest.mark.long), pytest.param(4, marks=pytest.mark.long)]
)
@pytest.mark.parametrize(("make", "loss_fn"), CASES)
@pytest.mark.sweep(every=2)
def test_every_zero_level(make, loss_fn, ranks):
    def run():
        law = functools.partial(obeys_law, make, loss_fn, models.points(2), lr=0.02)
        for zero in range(4) if LONG or ranks > 1 else [0]:  # one rank has nothing to shard
            law(zero=zero, accum=1 + (zero + ranks) % 2, clip=1.0)
        law(zero=3, accum=3, remat=True, offload=True, donate=True)
        law(zero=ranks % 4, amp="fp16", accum=2)
        law(zero=3, amp="bf16", remat=True)

    on(ranks, run)


@pytest.mark.any_device
def test_gradients_that_share_memory():
    """Without clipping, where plain PyTorch would scale that memory twice."""

    def run():
        for zero, accum in [(0, 1), (1, 2), (2, 1), (3, 2)]:
            obeys_law(OneGradientForTwo, models.mse, models.points(2), lr=0.02, zero=zero, accum=accum)

    on(2, run)


@pytest.mark.parametrize(("tp", "mode", "zero"), [(2, "1d", 3), (4, "2d", 0)])
@pytest.mark.parametrize(("make", "loss_fn"), CASES)
@pytest.mark.sweep(every=3)
def test_tensor_parallel(make, loss_fn, tp, mode, zero):
    on(
        4,
        lambda: obeys_law(make, loss_fn, models.points(2), lr=0.02, tp=tp, tp_mode=mode, zero=zero, clip=1.0) and None,
    )


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("zero", [0, 2, 3])
@pytest.mark.sweep(every=5)
def test_transformers_own_checkpointing(zero, reentrant):
    def make():
        model = models.gpt2()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    def run():
        for amp in (None, "fp16"):
            obeys_law(make, models.own_loss, models.text(2), zero=zero, amp=amp, accum=2, weight=fmpt.count_tokens)

    on(2, run)


def lora(dtype=torch.float32):
    import peft

    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(models.llama().half().to(dtype), config)


@pytest.mark.parametrize(
    "settings", thinned([{"zero": 2}, {"zero": 0}, {"zero": 3, "remat": True}, {"zero": 3}, {"tp": 2}], 2)
)
def test_lora_with_its_adapter_switched_off_for_a_reference_pass(settings):
    def loss_fn(model, batch):
        with torch.no_grad(), model.disable_adapter():
            reference = model(batch["input_ids"]).logits
        logits = model(batch["input_ids"]).logits
        return F.mse_loss(logits, reference) + logits[..., 0].mean()

    def run():
        for amp in (None, "fp16"):
            batches = [{"input_ids": batch["input_ids"]} for batch in models.text(2)]
            obeys_law(lambda: lora(torch.float16), loss_fn, batches, amp=amp, accum=2, **settings)

    on(2, run)
