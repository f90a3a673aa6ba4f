"""A script under `pp` sees on every rank what it would see in one plain process, or is told why it cannot."""

import contextlib
import copy
import functools
import random
import types
import typing
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import fmpt
from fmpt.integrations.front_ends import plain_value
from fmpt.state import layout_of
from fmpt.transforms.pipeline.lockstep import chains, turns
from tests import models
from tests.oracle import TOLERANCE, distance
from tests.ranks import on, rank
from tests.sharding import staged
from tests.sharding.staged import Chain


class Global:
    items: typing.ClassVar = []


def to_host(tree):
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda leaf: leaf.detach().cpu().clone(), tree)


def script(make, loss_fn, batches, keywords=None, look=None, optimizer=None):
    """Train with accumulation and clipping, on this data rank's rows. Gives all that the script has seen."""
    torch.manual_seed(0), random.seed(0)
    model = make()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = (optimizer or functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9))(trained)
    attached, share, shares = None, 0, 1
    if keywords is not None:
        attached = fmpt.attach(model, optimizer, **keywords)
        mesh = layout_of(attached.state).mesh
        share, shares = mesh.data_rank, mesh.data_ranks
    seen = []

    def training_step(batch):
        loss = loss_fn(model, batch)
        loss.backward()
        if shares == 1:
            seen.append(to_host([loss, look(model) if look else 0]))

    for at, batch in enumerate(batches):
        if attached is None:
            training_step(batch)
        else:
            attached.run(
                training_step, {key: rows.chunk(shares)[share] for key, rows in batch.items()}, last=at % 2 == 1
            )
        if at % 2:
            norm = (attached or nn.utils).clip_grad_norm_(trained, 0.5)
            optimizer.step()
            optimizer.zero_grad()
            seen.append(to_host([norm]))
    if attached is not None:
        attached.detach()
    return seen, to_host(dict(model.state_dict()))


@contextlib.contextmanager
def overlapping():
    """Cut rows at any size. Gives a list of the turns in which several stages have worked."""
    together = []

    def take_turn(binding, tasks):
        together.extend([list(tasks)] * (len(tasks) > 1))
        return turns.take_turn(binding, tasks)

    with mock.patch.dict(chains.SMALLEST_TURN, cpu=1, cuda=1), mock.patch.object(chains, "take_turn", take_turn):
        yield together


def assert_as_in_plain_pytorch(make, loss_fn, batches, keywords, **options):
    """Gives the number of turns in which several stages have worked."""
    want_seen, want = script(make, loss_fn, batches, **options)
    with overlapping() as together:
        seen, got = script(make, loss_fn, batches, keywords, **options)
    if len(seen) < len(want_seen):  # each data rank has had other losses
        want_seen = [each for each in want_seen if len(each) == 1]
    tolerance = TOLERANCE[plain_value(keywords.get("amp"))]
    torch.testing.assert_close(seen, want_seen, rtol=tolerance, atol=tolerance / 10)
    torch.manual_seed(0)
    assert distance(got, want, make().state_dict()) < tolerance
    return len(together)


def in_place_blocks():
    return nn.Sequential(nn.Linear(6, 8), *(nn.Sequential(nn.ELU(inplace=True), nn.Linear(8, n)) for n in (8, 8, 3)))


def shares_a_layer():
    model = Chain()
    model.blocks[3].linear = model.blocks[0].linear
    return model


def reads_a_weight_of_the_last(model, x):
    for block in model.blocks:
        x = block(x, [model.blocks[3].gate])
    return x


def saliency(model, x):
    y = staged.in_turn(model, x)
    return y + torch.autograd.grad(y.sum(), x, retain_graph=True)[0]


def draws(block, x, y):
    return nn.functional.dropout(y, 0.3) * random.uniform(0.5, 1)


WALKS = {
    **staged.FOLLOWED,
    "an object": (staged.with_an_object, staged.hides_a_tensor),
    "a count": (staged.with_an_object, staged.counts_in_an_object),
    "twice": (lambda model, x: staged.in_turn(model, staged.in_turn(model, x)),),
    "a later weight": (lambda model, x: staged.in_turn(model, x + model.blocks[3].linear.bias),),
    "a later layer": (reads_a_weight_of_the_last, lambda block, x, y, layers: y * layers[0](x)[:, :1]),
    "reentrant": (functools.partial(staged.checkpointed, reentrant=True),),
    "an object back": (
        lambda model, x: functools.reduce(lambda x, block: block(x).y, model.blocks, x),
        lambda block, x, y: types.SimpleNamespace(y=y),
    ),
    "saliency": (saliency,),
}
MODELS = {name: functools.partial(Chain, *arguments) for name, arguments in WALKS.items()}
MODELS |= {"in place": in_place_blocks, "a shared layer": shares_a_layer}


@pytest.mark.parametrize(
    ("ranks", "keywords"),
    [
        (2, {"pp": 2}),
        pytest.param(3, {"pp": 3, "remat": True}, marks=pytest.mark.long),
        pytest.param(4, {"pp": 2, "zero": 3}, marks=pytest.mark.long),
    ],
)
def test_whatever_passes_between_blocks(ranks, keywords):
    def run():
        for name, make in MODELS.items():
            if keywords.get("zero") and name == "saliency":  # of a sum over other rows
                continue
            if keywords.get("remat") and name in ("in place", "attributes", "lists", "reentrant"):  # which it cannot do
                continue
            try:
                assert_as_in_plain_pytorch(make, models.mse, models.points(4, 6), keywords)
            except BaseException as error:
                error.add_note(name)
                raise

    on(ranks, run)


class AddsAGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        return y.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad + 1e-3 / len(grad)


def numbers_each(model, x):
    for number, block in enumerate(model.blocks):
        Global.items[:] = [number]
        x = block(x)
    return x


def reuses_an_argument(model, x):
    gains = torch.ones_like(x)
    for block in model.blocks:
        x = block(x, gains)
        gains[0] += 1
    return x


def watches_the_middle(model, x):
    middle = model.blocks[0](x)
    y = model.blocks[3](model.blocks[2](model.blocks[1](middle)))
    middle.register_hook(lambda grad: grad / 2)
    return AddsAGradient.apply(y)


def with_a_capacity(block, x, y):
    is_crowded = (x[:, None] == x).all(-1).sum(-1, keepdim=True) > 2
    return y * ~is_crowded


CUT = {  # each with whether its stages may overlap
    "in turn": (True, None),
    "checkpointed": (True, staged.checkpointed),
    "saliency": (True, saliency),
    "a changed argument": (True, reuses_an_argument, lambda block, x, y, gains: y + gains),
    "a hook in the middle": (True, watches_the_middle),
    "a mean of the rows": (False, None, lambda block, x, y: y - y.mean(0)),
    "a count of the rows": (False, None, lambda block, x, y: y / len(y)),
    "dropout": (False, None, draws),
    "a gradient of its own": (False, None, lambda block, x, y: AddsAGradient.apply(y)),
    "a global": (False, numbers_each, lambda block, x, y: y / (1 + Global.items[0])),
    "a capacity": (False, None, with_a_capacity),
}


def test_stages_work_at_the_same_time_only_where_that_is_exact():
    def run():
        found = {}
        for name, (_, *arguments) in CUT.items():
            make = functools.partial(Chain, *arguments)
            found[name] = assert_as_in_plain_pytorch(make, models.mse, models.points(4, 5), {"pp": 2})
        return found

    for found in on(2, run):
        assert {name: bool(count) for name, count in found.items()} == {name: each[0] for name, each in CUT.items()}
        assert found["in turn"] == 3 * 4  # in each call but the first, five rows take six turns


def test_dropout_statistics_and_hooks_are_those_of_one_process():
    def make():
        model = Chain(body=draws)
        model.seen = seen = []
        for block in model.blocks:
            block.linear = nn.Sequential(block.linear, nn.BatchNorm1d(staged.WIDTH), nn.ReLU(inplace=True))
            block.linear[1].register_forward_hook(lambda module, args, y: seen.append((args[0].std(), y.min())))
            block.gate.register_forward_pre_hook(lambda module, args: seen.append((args[0].std(), module.bias.sum())))
            block.gate.weight.register_hook(lambda grad: seen.append((grad.norm(), grad.sum())) or grad / 2)
        return model

    def loss_fn(model, batch):
        model.seen.clear()
        return models.mse(model, batch) * torch.rand(()) + sum(first for first, _ in model.seen) / 10

    def look(model):
        return [model.seen, dict(model.named_buffers()), random.random()]

    on(2, assert_as_in_plain_pytorch, make, loss_fn, models.points(4, 6), {"pp": 2}, look=look)


def tied():
    return models.gpt2(n_layer=4)


def untied():
    return models.llama(num_hidden_layers=4)


def adapted():
    model = untied()
    model.gradient_checkpointing_enable()
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))


def experts():
    return models.llama("Mixtral", num_local_experts=4, output_router_logits=True, router_aux_loss_coef=10.0)


def full_rows(count=4, rows=4):
    return [dict.fromkeys(["input_ids", "labels"], batch["input_ids"]) for batch in models.text(count, rows, 8)]


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("ranks", "keywords"),
    [
        (2, {"pp": 2, "amp": "bf16", "fuse": True, "remat": True}),
        (4, {"pp": 2, "zero": 3}),
        pytest.param(4, {"pp": 4, "offload": True}, marks=pytest.mark.long),
        pytest.param(4, {"pp": 2, "zero": 1, "amp": fmpt.amp("fp16", init_scale=256)}, marks=pytest.mark.long),
        (4, {"pp": 2, "tp": 2}),
        pytest.param(4, {"pp": 2, "zero": 2}, marks=pytest.mark.long),
        pytest.param(4, {"pp": 2}, marks=pytest.mark.long),
        pytest.param(4, {"pp": 2, "cp": 2}, marks=pytest.mark.long),
        pytest.param(2, {"pp": 2, "tile": 3, "remat": fmpt.remat(offload=True)}, marks=pytest.mark.long),
        pytest.param(8, {"pp": 2, "tp": 2, "zero": 3}, marks=pytest.mark.long),
    ],
    ids=str,
)
@pytest.mark.parametrize("make", [tied, untied, adapted])
@pytest.mark.sweep(every=10)
def test_compositions(make, ranks, keywords):
    def loss_fn(model, batch):
        return model(**batch, use_cache=False).loss

    together = on(ranks, assert_as_in_plain_pytorch, make, loss_fn, full_rows(), keywords)
    assert all(together) == (keywords.get("zero", 0) < 2 and "cp" not in keywords)


@pytest.mark.parametrize("keywords", [{"pp": 2}, {"cp": 2}], ids=str)
@pytest.mark.long
def test_packed_documents_stay_apart(keywords):
    def loss_fn(model, batch):
        ids = batch["input_ids"]
        if not hasattr(model.lm_head.weight, "fmpt_name"):
            return model(ids.view(-1, 4)).logits.square().mean()
        return model(ids, position_ids=torch.arange(8, device=ids.device).expand_as(ids) % 4).logits.square().mean()

    on(2, assert_as_in_plain_pytorch, untied, loss_fn, full_rows(), keywords)


@pytest.mark.long
@pytest.mark.parametrize("part", ["", "norm", "blocks.2"])
def test_a_scripts_own_compiler(part):
    def make():
        model = Chain()
        model.get_submodule(part).compile(backend="aot_eager")
        return model

    on(2, assert_as_in_plain_pytorch, make, models.mse, models.points(4), {"pp": 2})


def test_a_routers_loss_and_the_outputs_of_each_layer():
    def loss_fn(model, batch):
        output = model(**batch, output_hidden_states=True)
        keys = output.past_key_values.layers[0].keys
        return output.loss + output.hidden_states[1].square().mean() + keys.square().mean()

    on(2, assert_as_in_plain_pytorch, experts, loss_fn, full_rows(2), {"pp": 2})


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.Adafactor, torch.optim.Rprop])
def test_each_gradient_and_weight_can_be_read_on_every_stage(optimizer):
    def look(model):
        return [[weight.grad, weight.grad.norm(), weight.data] for weight in model.parameters()]

    on(2, assert_as_in_plain_pytorch, Chain, models.mse, models.points(4), {"pp": 2}, look=look, optimizer=optimizer)


def test_a_rank_holds_and_runs_only_its_stage():
    def run():
        model = untied()
        optimizer = torch.optim.AdamW(model.parameters())
        attached = fmpt.attach(model, optimizer, pp=2)
        with torch.profiler.profile() as profile:
            attached.run(lambda batch: models.own_loss(model, batch).backward(), full_rows(1, 1)[0])
        metrics = attached.step()
        state = attached.state
        held = [
            {name for name, part in flat.items() if part.numel()} for flat in (state.params, state.opt_state["exp_avg"])
        ]
        attached.detach()
        return held, sum(event.name == "aten::silu" for event in profile.events()), float(metrics.loss)

    for stage, ((weights, moments), runs, loss) in enumerate(on(2, run)):
        assert {name.split(".")[2] for name in weights if ".layers." in name} == {str(2 * stage), str(2 * stage + 1)}
        assert ("model.embed_tokens.weight" in weights, "lm_head.weight" in weights) == (stage == 0, stage == 1)
        assert moments == weights and runs == 2 and 3 < loss < 5


@pytest.mark.any_device
@pytest.mark.parametrize(("ranks", "keywords"), [(2, {"pp": 2}), (4, {"pp": 2, "zero": 3})], ids=str)
@pytest.mark.sweep(every=2)
def test_pipelines_generate_for_different_lengths(ranks, keywords):
    def run():
        torch.manual_seed(0)
        sizes = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
        t5 = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=models.VOCABULARY, **sizes))
        for model in (models.llama(initializer_range=0.3).eval(), t5.eval()):
            pipeline = rank() % (ranks // 2)
            ids, length = torch.tensor([[5, 6 + pipeline, 9]]), 3 + 2 * pipeline
            options = {"max_new_tokens": length, "output_logits": True, "return_dict_in_generate": True}
            want = model.generate(ids, **options)
            attached = fmpt.attach(model, **keywords)
            got = attached.apply(model.generate, ids.to(model.device), **options)
            attached.detach()
            torch.testing.assert_close(to_host([got.sequences, got.logits]), [want.sequences, want.logits])

    on(ranks, run)


def through_a_global(model, x):
    Global.items.clear()
    return staged.in_turn(model, x) + sum(Global.items)


def reads_a_global(model, x):
    Global.items[:] = [x.square()]
    return staged.in_turn(model, x)


def with_a_hook(register):
    def walk(model, x):
        with register(model.blocks[3].gate):
            return staged.in_turn(model, x)

    return (walk,)


def on_rank_0(module):
    return module.register_forward_hook(lambda *args: None) if rank() == 0 else torch.enable_grad()


def hooks_a_weight_on_rank_0(model, x):
    if rank() == 0:
        model.blocks[3].gate.bias.register_hook(print)
    return staged.in_turn(model, x)


def retains_a_gradient(model, x):
    y = staged.in_turn(model, x)
    model.blocks[0].penalty.retain_grad()
    return y


REFUSED = {
    "gradient of a tensor from inside blocks.0": (retains_a_gradient, staged.leaves_an_attribute),
    "The loss is .* on stage 0": (through_a_global, lambda block, x, y: Global.items.append(y.square()) or y),
    "among neither its arguments": (reads_a_global, lambda block, x, y: y + Global.items[0]),
    "recomputes blocks.. together": (lambda model, x: checkpoint(staged.in_turn, model, x, use_reentrant=False),),
    "create_graph=True": (staged.penalises_the_gradient,),
    "stage 0 is at blocks.0, and stage 1 is at blocks.1": (lambda model, x: model.blocks[rank()](x),),
    "blocks.3.gate has a backward hook": with_a_hook(lambda module: module.register_full_backward_hook(print)),
    "asks for the gradient": with_a_hook(
        lambda module: module.register_forward_hook(lambda *args: args[2].retain_grad())
    ),
    "register hooks on all ranks": with_a_hook(on_rank_0),
    "blocks.3.gate.bias has a hook on this rank": (hooks_a_weight_on_rank_0,),
    "blocks.0 returns or keeps": (None, lambda block, x, y: (each for each in y)),
    "only some stages hold": (lambda m, x: torch.autograd.grad(staged.in_turn(m, x).sum(), Global.items[0]),),
}


def test_what_cannot_be_exact_is_refused_by_name_on_every_rank():
    def run():
        for words, arguments in REFUSED.items():
            torch.manual_seed(0)
            model = Chain(*arguments)
            Global.items[:] = [model.blocks[0].linear.weight]
            attached = fmpt.attach(model, torch.optim.SGD(model.parameters()), pp=2)
            with pytest.raises(fmpt.ModelError, match=words):
                attached.run(lambda batch, model=model: models.mse(model, batch).backward(), models.points()[0])
            attached.detach()

    on(2, run)


@pytest.mark.any_device
@pytest.mark.parametrize("keywords", [{"pp": 4}, {"pp": 2, "zero": 3}, {"pp": 2, "tp": 2}], ids=str)
@pytest.mark.sweep(every=3)
def test_a_stage_that_raises_stops_all_and_they_go_on(keywords):
    def run():
        burning = {}

        def burn(phase):
            if burning.get("at") == (rank(), phase):
                raise ValueError("burnt")

        def body(block, x, y):
            burn("forward")
            if y.requires_grad:
                y.register_hook(lambda grad: burn("backward"))
            return y

        torch.manual_seed(0)
        model, (batch,) = Chain(body=body), models.points(1)
        want = copy.deepcopy(model)
        models.mse(want, batch).backward()
        attached = fmpt.attach(model, torch.optim.SGD(model.parameters()), **keywords)
        for culprit in range(4):
            for phase in ("forward", "backward"):
                burning["at"] = culprit, phase
                with pytest.raises(ValueError if rank() == culprit else fmpt.RankError, match="burnt"):
                    attached.backward(functools.partial(models.mse, model), batch)
        burning.clear()
        attached.backward(functools.partial(models.mse, model), batch)
        got = [weight.grad.cpu() for weight in model.parameters()]
        attached.detach()
        torch.testing.assert_close(got, [weight.grad for weight in want.parameters()])

    on(4, run)


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("ranks", "keywords"),
    [(2, {"cp": 2}), pytest.param(4, {"cp": 2, "zero": 2, "fuse": True}, marks=pytest.mark.long)],
    ids=str,
)
@pytest.mark.sweep(every=2)
def test_gradients_under_cp_are_those_of_whole_rows_in_the_middle_of_an_update(ranks, keywords):
    def look(model):
        return [weight.grad for weight in model.parameters()]

    on(ranks, assert_as_in_plain_pytorch, untied, models.own_loss, full_rows(), keywords, look=look)


class Stateful(nn.Module):
    """It keeps state in the ways that move no version counter."""

    def __init__(self):
        super().__init__()
        self.recurrent = nn.GRU(6, 6, batch_first=True)
        self.register_buffer("rows", torch.zeros((), dtype=torch.int64))
        self.total, self.array, self.sizes = torch.zeros(()), np.zeros(1), set()

    def forward(self, x):
        self.rows.data += len(x)
        self.total.data.add_(len(x))
        self.array += len(x)
        self.sizes.add(int(self.rows))
        self.register_buffer("scratch", torch.ones(1), persistent=False)
        return self.recurrent(x[:, None])[0][:, 0]


def test_state_that_a_block_changes_in_any_way_reaches_the_other_stages():
    def look(model):
        return [[each.rows, each.total, float(each.array[0]), sorted(each.sizes)] for each in model[:2]]

    def run():
        def make():
            return nn.Sequential(Stateful(), Stateful(), nn.Linear(6, 3))

        want_seen, want = script(make, models.mse, models.points(2), look=look)
        seen, got = script(make, models.mse, models.points(2), {"pp": 2}, look=look)
        torch.testing.assert_close([seen, got], [want_seen, want])

    on(2, run)
