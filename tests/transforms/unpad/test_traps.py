"""Models and losses for which skipping would be wrong, or only partly right."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fmpt
from tests import alike, models
from tests.oracle import obeys_law
from tests.ranks import on

pytestmark = [pytest.mark.usefixtures("always_pays"), pytest.mark.filterwarnings("error:.*padding")]
WIDTH = 16
PENALTIES = []


class Layer(nn.Module):
    """Causal attention and an MLP, with `extra(self, x)` added."""

    def __init__(self, extra):
        super().__init__()
        self.extra = extra
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
        self.conv, self.blank = nn.Conv1d(WIDTH, WIDTH, 3), nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.gate = nn.Parameter(torch.zeros(()))
        nn.init.zeros_(self.blank.weight)
        self.register_buffer("seen", torch.zeros(WIDTH))

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x + self.extra(self, x))


class Net(nn.Module):
    def __init__(self, extra=lambda layer, x: 0):
        super().__init__()
        self.embed, self.head = nn.Embedding(models.VOCABULARY, WIDTH), nn.Linear(WIDTH, models.VOCABULARY)
        self.layers = nn.ModuleList(Layer(extra) for _ in range(2))

    def forward(self, ids, mask=None):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def next_word(logits, batch):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())


def loss_of(model, batch):
    PENALTIES.clear()
    loss = next_word(model(batch["input_ids"], batch["attention_mask"]), batch)
    return loss + sum(PENALTIES) + sum(getattr(layer, "penalty", 0) for layer in model.layers)


def along_time(conv, x):
    return conv(x.transpose(1, 2)).transpose(1, 2)


def keeps_a_penalty(layer, x):
    layer.penalty = x.square().mean()
    return 0


def counts(layer, x):
    layer.seen += x.detach().mean((0, 1))
    return 0


BOTH = {"padding", "prefixes"}
EXTRAS = {
    "nothing": (lambda layer, x: 0, BOTH | {"whole blocks"}),
    "a causal convolution": (lambda layer, x: along_time(layer.conv, F.pad(x, (0, 0, 2, 0))), BOTH),
    "its place": (lambda layer, x: torch.arange(x.shape[1])[:, None].sin(), BOTH),
    "the width": (lambda layer, x: x / x.shape[1], BOTH),
    "a look ahead": (lambda layer, x: along_time(layer.conv, F.pad(x, (0, 0, 0, 2))), set()),
    "a look ahead by zeros": (lambda layer, x: along_time(layer.blank, x), set()),
    "a closed gate": (lambda layer, x: layer.gate.tanh() * x.flip(1), set()),
    "the other rows": (lambda layer, x: x.roll(1, 0), set()),
    "a global penalty": (lambda layer, x: PENALTIES.append(x.square().mean()) or 0, {"prefixes"}),
    "a kept penalty": (keeps_a_penalty, {"prefixes"}),
    "a buffer": (counts, {"prefixes"}),
}


@pytest.mark.parametrize("name", EXTRAS)
@pytest.mark.parametrize("remat", [False, True])
@pytest.mark.sweep(every=2)
def test_a_layer_that_is_not_position_wise(name, remat):
    extra, savings = EXTRAS[name]
    batches = [alike.groups(), alike.groups((5,), (2,)), alike.groups((3, 5, 2), (2, 6), seed=1)]
    step, _ = obeys_law(lambda: Net(extra), loss_of, batches, decay=0, remat=remat and "penalty" not in name)
    assert alike.savings(step) >= savings
    if name == "a buffer":
        model = Net(extra)
        new, _ = step(step.init(model), batches[0])
        loss_of(model, batches[0])
        torch.testing.assert_close(new.buffers["layers.1.seen"], model.layers[1].seen)


def test_one_row_does_not_vouch_for_a_mixer():
    extra, _ = EXTRAS["a causal convolution"]
    obeys_law(lambda: Net(extra), loss_of, [alike.groups((6,), (3,), width=14), alike.groups()], decay=0)


def test_without_a_mask_the_labels_show_the_padding():
    def loss_fn(model, batch):
        return next_word(model(batch["input_ids"]), batch)

    assert alike.savings(obeys_law(Net, loss_fn, [alike.groups()], decay=0)[0]) >= BOTH


def logits_of(model, batch):
    return model(batch["input_ids"], batch["attention_mask"]).logits


READERS = {
    "a mean": lambda model, batch: logits_of(model, batch).square().mean(),
    "the last position": lambda model, batch: logits_of(model, batch)[:, -1].square().mean(),
    "no gradient": lambda model, batch: next_word((x := logits_of(model, batch)) / x.detach().std(), batch),
    "totals first": lambda model, batch: logits_of(model, batch).exp().mean().log(),
}


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize(("ranks", "keywords"), [(1, {}), (2, {"accum": 2, "zero": 3}), (2, {"pp": 2})], ids=str)
@pytest.mark.sweep(every=2)
def test_padding_that_the_loss_reads_is_computed(name, ranks, keywords):
    def run():
        with alike.always_pays():
            step, _ = obeys_law(models.llama, READERS[name], [alike.groups((6, 4), (5, 1, 3, 2))], decay=0, **keywords)
        assert "prefixes" in alike.savings(step) and "computes the padding" in repr(step)

    on(ranks, run)


def test_aux_may_read_the_padding():
    def loss_fn(model, batch):
        logits = logits_of(model, batch)
        return next_word(logits, batch), logits.detach().abs().mean()

    model, batch, step = models.llama(), alike.groups(), fmpt.build_step(loss_fn)
    torch.testing.assert_close(step(step.init(model), batch)[1].aux, loss_fn(model, batch)[1])


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_loss_that_begins_to_read_the_padding_later(ranks):
    def loss_fn(model, batch):
        return (logits_of(model, batch).square().mean(2) * batch["importance"]).sum() / 50

    def run():
        first = alike.groups()
        first["importance"] = first["attention_mask"].float()
        later = first | {"importance": first["importance"].clone()}
        later["importance"][-1] = 1  # on the last rank alone
        with alike.always_pays():
            obeys_law(models.llama, loss_fn, [first, first, later], decay=0)

    on(ranks, run)


def test_a_loss_that_predicts_the_first_token_keeps_only_that_much_left_padding():
    def loss_fn(model, batch):
        labels = batch["input_ids"].where(batch["attention_mask"] == 1, -100)
        return next_word(logits_of(model, batch), {"labels": labels})

    batch = alike.groups(side="left")
    del batch["labels"]
    assert "padding" in alike.savings(obeys_law(models.llama, loss_fn, [batch], decay=0)[0])


def test_new_tokens_with_equal_embeddings_are_not_one_token():
    def make():
        model = models.llama()
        nn.init.constant_(model.model.embed_tokens.weight[4:], 0.1)
        return model

    obeys_law(make, models.own_loss, [alike.groups()], decay=0)


def with_a_penalty_on_the_inputs(model, batch):
    outputs = model(**batch, output_hidden_states=True)
    (grad,) = torch.autograd.grad(outputs.loss, outputs.hidden_states[0], retain_graph=True)
    return outputs.loss * grad.abs().sum()


def with_clipped_gradients(model, batch):
    def clip(module, args, output):
        output.register_hook(lambda grad: grad.clamp(-1e-3, 1e-3))

    with model.model.embed_tokens.register_forward_hook(clip):
        return models.own_loss(model, batch)


@pytest.mark.parametrize("loss_fn", [with_a_penalty_on_the_inputs, with_clipped_gradients])
def test_a_loss_that_reads_the_gradients_of_positions_shares_nothing(loss_fn):
    step, _ = obeys_law(models.llama, loss_fn, [alike.groups()], decay=0)
    assert "prefixes" not in alike.savings(step) and "padding" in alike.savings(step)


def test_a_hook_sees_the_rows_once():
    def loss_fn(model, batch):
        seen = []
        with model.model.layers[1].mlp.up_proj.register_forward_hook(lambda *args: seen.append(args[2])):
            loss = models.own_loss(model, batch)
        (activations,) = seen
        return loss + (activations.square().mean(2) * batch["attention_mask"]).sum()

    assert alike.savings(obeys_law(models.llama, loss_fn, [alike.groups()], decay=0)[0]) >= BOTH


def test_asked_for_it_warns_where_it_cannot_skip():
    step = fmpt.build_step(READERS["a mean"], unpad=True)
    with pytest.warns(UserWarning) as caught:
        step(step.init(models.llama()), alike.groups())
    assert any("unpad computes the padding" in str(warning.message) for warning in caught)


class Pooled(nn.Module):
    """A head that starts at 0, on the mean over all positions."""

    def __init__(self, is_frozen):
        super().__init__()
        self.body, self.head = models.llama().model.requires_grad_(not is_frozen), nn.Linear(32, 2)
        self.register_buffer("centre", torch.zeros(32))
        nn.init.zeros_(self.head.weight)

    def hidden(self, batch):
        return self.body(batch["input_ids"], batch["attention_mask"]).last_hidden_state


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_head_of_zeros_that_reads_the_padding(is_frozen):
    def loss_fn(model, batch):
        return F.cross_entropy(model.head(model.hidden(batch).mean(1)), batch["input_ids"][:, 0] % 2)

    step, _ = obeys_law(lambda: Pooled(is_frozen), loss_fn, [alike.groups()] * 2, decay=0)
    assert "padding" not in alike.savings(step) and "prefixes" in alike.savings(step)


def test_a_frozen_backbone_whose_padding_is_read_later():
    def loss_fn(model, batch):
        return ((model.head(model.hidden(batch)) - 1).square().sum(2) * batch["importance"]).mean()

    first = alike.groups()
    batches = [first | {"importance": first["attention_mask"] + extra} for extra in (0.0, 0.0, 1.0)]
    obeys_law(lambda: Pooled(True), loss_fn, batches, decay=0)


def test_a_buffer_that_the_loss_takes_from_the_padding():
    def loss_fn(model, batch):
        hidden = model.hidden(batch)
        model.centre += hidden.detach().mean((0, 1))
        return (hidden.sum(2) * batch["attention_mask"]).mean()

    model, step = Pooled(False), fmpt.build_step(loss_fn)
    state, _ = step(step.init(model), alike.groups())
    loss_fn(model, alike.groups())
    torch.testing.assert_close(state.buffers["centre"], model.centre)


@pytest.mark.parametrize("where", ["model.embed_tokens", "model.layers.0"])
def test_a_rows_own_vector_that_starts_at_zero(where):
    def make():
        model = models.llama()
        model.steering = nn.Parameter(torch.zeros(6, 1, 32))
        return model

    def loss_fn(model, batch):
        with model.get_submodule(where).register_forward_hook(lambda *args: args[2] + model.steering):
            return models.own_loss(model, batch)

    obeys_law(make, loss_fn, [alike.groups()], decay=0)


class WithACapacity(nn.Module):
    """Two experts, each of which drops what is over nine tenths of the tokens."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 2), nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))

    def forward(self, x):
        tokens = x.flatten(0, 1)
        shares, chosen = self.router(tokens).softmax(1).max(1)
        output = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            own = (chosen == number).nonzero()[: int(0.9 * len(tokens)), 0]
            output = output.index_add(0, own, expert(tokens[own]) * shares[own, None])
        return output.view_as(x)


def test_experts_that_overflow_only_in_a_later_batch():
    def make():
        model = Net()
        for layer in model.layers:
            layer.mlp = WithACapacity()
        return model

    crowded = alike.groups()
    crowded["input_ids"].clamp_(max=4)
    step, _ = obeys_law(make, loss_of, [alike.groups(), crowded], decay=0)
    assert "computes the padding" in repr(step)


def test_a_layer_that_changes_its_ways_in_long_rows():
    def in_long_rows(layer, x):
        assert x.shape[1] <= 100
        return x * (x.shape[1] > 60)

    obeys_law(lambda: Net(in_long_rows), loss_of, [alike.groups(), alike.groups((9,) * 9, (5, 7, 6))], decay=0)
