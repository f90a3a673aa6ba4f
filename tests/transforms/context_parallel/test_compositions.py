"""`cp` beside the other transforms, with any loss, and between checkpoints."""

import re

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fmpt
from fmpt.sharding.comm import mesh
from tests import alike, models
from tests.oracle import TOLERANCE, distance, law_on, obeys_law, same_bits
from tests.ranks import on, own_ranks, rank
from tests.sharding.test_failures import FAILURES, OutOfMemory, is_close, is_last
from tests.transforms import packed
from tests.transforms.context_parallel.test_models import EVERY, ByHand, full, llama, padded

FIVE_HEADS = llama(hidden_size=30, num_attention_heads=5, num_key_value_heads=1)


def splits_every_block(make, batches, loss_fn=models.own_loss, **keywords):
    step, _ = obeys_law(make, loss_fn, batches, cp=2, **keywords)
    assert EVERY in repr(step), repr(step)
    return repr(step)


@pytest.mark.parametrize(
    ("ranks", "keywords"),
    [
        (2, {"zero": 1, "amp": "bf16", "clip": 0.1, "offload": True}),
        (2, {"zero": 2, "accum": 2, "fuse": True, "donate": True}),
        (4, {"zero": 3, "accum": 2, "remat": True, "fuse": True}),
        pytest.param(4, {"zero": fmpt.zero_shard(2, within=2), "amp": "fp16"}, marks=pytest.mark.long),
        (4, {"tp": 2, "fuse": True, "remat": fmpt.remat(offload=True), "zero": 3}),
        (4, {"pp": 2, "accum": 3, "zero": 2, "fuse": True}),
    ],
    ids=str,
)
def test_the_law(ranks, keywords):
    on(ranks, splits_every_block, models.llama, models.text(2, 6, 13), **keywords)


def test_the_law_on_eight_ranks():
    keywords = {"amp": "fp16", "zero": 2, "accum": 5, "tp": 2}
    with own_ranks(8) as ranks:
        ranks.run(splits_every_block, llama(num_hidden_layers=1), models.text(2, 11, 13), **keywords)


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("make", [models.llama, FIVE_HEADS], ids=["4 heads", "5 heads"])
@pytest.mark.parametrize("more", [{}, {"remat": True}], ids=str)
def test_it_cuts_the_row_that_unpad_has_packed(make, more):
    batches = [alike.groups(seed=seed) for seed in range(2)]
    for said in on(2, splits_every_block, make, batches, unpad=True, **more):
        assert "shares prefixes" in said and "whole block" in said


@pytest.mark.parametrize("more", [{"tp": 2}, {"unpad": True}], ids=str)
def test_a_block_with_the_whole_row_beside_others(more):
    make = llama("Lfm2", layer_types=["conv", "full_attention"])
    law_on(2 * more.get("tp", 1), make, models.own_loss, padded(), cp=2, remat=True, **more)


def is_compiled(**more):
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    splits_every_block(llama(num_hidden_layers=1), padded(), compile=True, **more)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > before


@pytest.mark.long
@pytest.mark.parametrize("more", [{}, {"remat": True, "unpad": True}], ids=str)
def test_compiled_blocks(more):
    on(2, is_compiled, **more)


@pytest.mark.parametrize("family", ["Llama", "Lfm2"])
def test_packed_documents_stay_apart(family):
    make = llama(family, layer_types=["conv" if family == "Lfm2" else "full_attention", "full_attention"])
    batches = [packed.pack([(5, 2, 7), (9, 4)], width=15, seed=seed) for seed in range(2)]
    law_on(2, make, models.own_loss, batches, whole_loss=packed.loss_apart, cp=2, remat=True)


def is_as_without_cp(make, **keywords):
    found = []
    for cp in (2, 1):
        torch.manual_seed(0)
        step = fmpt.build_step(models.own_loss, fmpt.ema(0.5), optimizer=fmpt.optim.sgd(0.5), cp=cp, **keywords)
        state = first = step.init(make())
        for batch in models.text(2, 4, 13):
            state, _ = step(state, step.shard(batch))
        assert (EVERY in repr(step)) == (cp == 2)
        found.append(fmpt.state_dict(fmpt.averaged(state)))
    assert distance(*found, fmpt.state_dict(first)) < TOLERANCE[keywords.get("amp")]


def with_lora():
    return peft.get_peft_model(models.llama(hidden_size=64), peft.LoraConfig(target_modules="all-linear"))


@pytest.mark.parametrize("keywords", [{"quantize": "nf4", "zero": 3}, {"compact": True, "amp": "bf16"}], ids=str)
def test_the_transforms_that_round(keywords):
    on(2, is_as_without_cp, with_lora, **keywords)


def with_a_teacher_and_the_tools(folder):
    def distil(model, batch, teacher):
        return F.mse_loss(model(**batch).logits, teacher(**batch).logits)

    torch.manual_seed(0)
    student, teacher, batches = models.llama(), models.llama(), full()
    step = fmpt.build_step(distil, cp=2, zero=3)
    state = step.init(student)
    _, metrics = step(state, batches[0], step.init(teacher, trainable=lambda name: False))
    torch.testing.assert_close(metrics.loss.cpu(), distil(student, batches[0], teacher).detach())

    step = fmpt.build_step(models.own_loss, cp=2, zero=3)
    assert fmpt.check(step, student, batches[0])
    assert "Every value is finite" in str(fmpt.diagnose(step, state, batches[0]))
    logits = fmpt.predict(state, lambda model, batch: model(**batch).logits, batches)
    torch.testing.assert_close(logits, torch.cat([student(**batch).logits for batch in batches]))
    fitted, _ = fmpt.fit(step, state, batches, epochs=1, checkpoint=folder, progress=False)
    assert same_bits(fitted.master, step(step(state, batches[0])[0], batches[1])[0].master)


def test_a_teacher_and_the_tools(tmp_path):
    on(2, with_a_teacher_and_the_tools, tmp_path)


def with_an_entropy(model, batch):
    logs = model(batch["input_ids"]).logits.log_softmax(-1)
    return (logs.exp() * logs).sum(-1).mean() - logs.gather(-1, batch["input_ids"][..., None]).mean()


def with_hidden_states(model, batch):
    output = model(**batch, output_hidden_states=True)
    return output.loss + sum(states.diff(dim=1).square().mean() for states in output.hidden_states)


def with_a_penalty_on_the_inputs(model, batch):
    embedded = model.get_input_embeddings()(batch["input_ids"])
    loss = model(inputs_embeds=embedded, labels=batch["labels"]).loss
    return loss + torch.autograd.grad(loss, embedded, create_graph=True)[0].norm()


def with_a_penalty_on_the_weights(model, batch):
    loss = model(**batch).loss
    return loss + torch.autograd.grad(loss, model.model.layers[0].mlp.up_proj.weight, create_graph=True)[0].norm()


def in_two_halves(model, batch):
    cache = model(batch["input_ids"][:, :6], use_cache=True).past_key_values
    return model(batch["input_ids"][:, 6:], past_key_values=cache, labels=batch["labels"][:, 6:]).loss


def with_a_hook(model, batch):
    seen = []
    with model.model.layers[1].mlp.up_proj.register_forward_hook(lambda module, args, output: seen.append(output)):
        return model(**batch).loss + seen[0].diff(dim=1).square().mean() * len(seen)


def with_attention_weights(model, batch):
    output = model(**batch, output_attentions=True)
    return output.loss + output.attentions[0].square().mean()


LOSSES = [with_an_entropy, with_hidden_states, with_a_penalty_on_the_inputs, with_a_penalty_on_the_weights]


@pytest.mark.parametrize("loss_fn", [*LOSSES, in_two_halves, with_a_hook, with_attention_weights])
def test_any_loss(loss_fn):
    make = llama(attn_implementation="eager")
    if loss_fn in LOSSES:
        on(2, splits_every_block, make, full(), loss_fn, fuse=True)
    else:
        law_on(2, make, loss_fn, full(), cp=2)


class Experts(nn.Module):
    """The ranks' positions go to different experts, and some experts get none."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(12, 6)
        self.experts = nn.ModuleList(nn.Linear(12, 12) for _ in range(6))

    def forward(self, x):
        share, chosen = self.router(x).softmax(-1).max(-1)
        y = torch.zeros_like(x)
        for number in chosen.unique().tolist():
            y[chosen == number] = self.experts[number](x[chosen == number])
        return y * share[..., None]


def with_experts():
    model = ByHand("plain")
    for block in model.blocks:
        block.mlp = Experts()
    return model


@pytest.mark.parametrize(("ranks", "more"), [(2, {"zero": 0}), (4, {"zero": 3, "accum": 2}), (4, {"zero": 2, "tp": 2})])
def test_ranks_whose_positions_take_other_paths(ranks, more):
    law_on(ranks, with_experts, models.own_loss, full(5, 4 if "accum" in more else 1) * 2, cp=2, **more)


def dropout_differs_between_positions_and_not_between_passes():
    torch.manual_seed(0)
    model = models.gpt2(dropout=0.3)
    batch = full()[0]
    found = []
    for remat in (False, True):
        step = fmpt.build_step(models.own_loss, cp=2, remat=remat)
        found.append(step.gradients(step.init(model, seed=1), batch).values)
        assert EVERY in repr(step)
    torch.testing.assert_close(*map(dict, found))

    def masks(model, batch):
        kept = model(batch) != 0
        assert 0.4 < kept.float().mean() < 0.6 and len(kept[0].unique(dim=0)) == 16
        return model(batch).sum()

    blocks = nn.Sequential(nn.Sequential(nn.Linear(4, 4)), nn.Sequential(nn.Linear(4, 64), nn.Dropout(0.5)))
    step = fmpt.build_step(masks, cp=2)
    step(step.init(blocks), torch.ones(1, 16, 4))
    assert EVERY in repr(step)


@pytest.mark.any_device
def test_dropout():
    on(2, dropout_differs_between_positions_and_not_between_passes)


def resumes_and_generates(folder):
    torch.manual_seed(0)
    model, (first, second) = models.llama(), full()
    spread, plain = (fmpt.build_step(models.own_loss, zero=3, cp=cp) for cp in (2, 1))
    state, _ = spread(spread.init(model), first)
    fmpt.save(state, folder / "spread")
    moved = fmpt.load(folder / "spread", plain.init(model))
    fmpt.save(moved, folder / "plain")
    back = fmpt.load(folder / "plain", spread.init(model))
    assert same_bits(spread(back, second)[0], spread(state, second)[0])
    torch.testing.assert_close(plain(moved, plain.shard(second))[1].loss, spread.evaluate(state, second).loss)

    model.load_state_dict(fmpt.state_dict(state))
    options = {"input_ids": first["input_ids"], "max_new_tokens": 3, "do_sample": False}
    assert torch.equal(fmpt.apply(state, lambda model: model.generate(**options)), model.generate(**options))


def test_checkpoints_move_and_generation_works(tmp_path):
    on(2, resumes_and_generates, tmp_path)


def refusals():
    with pytest.raises(fmpt.ConfigError, match=re.escape("cp=3 does not divide the 2 running rank(s). Use cp=1, 2")):
        fmpt.build_step(models.own_loss, cp=3).init(models.llama())
    step = fmpt.build_step(models.own_loss, fmpt.context_parallel(fmpt.mesh(cp=2)))
    assert (step.data_rank, step.data_ranks) == (0, 1)
    torch.manual_seed(0)
    state = step.init(models.llama())
    with pytest.raises(fmpt.BatchError, match="same rows under cp="):
        step(state, full()[rank()])

    def failing(model, batch):
        def fail(grad):
            if rank():
                raise KeyError("in backward")

        output = model(**batch, output_hidden_states=True)
        output.hidden_states[1].register_hook(fail)
        return output.loss

    with pytest.raises((KeyError, fmpt.RankError), match="in backward"):
        fmpt.build_step(failing, cp=2)(state, full()[0])
    assert step(state, full()[0])[1].loss.isfinite()


def test_mistakes_raise_on_all_ranks_and_the_run_goes_on():
    on(2, refusals)


def work(make, **keywords):
    """Multiply-adds in matrix products and in attention, where a causal kernel does half."""
    torch.manual_seed(0)
    step = fmpt.build_step(models.own_loss, fuse=True, **keywords)
    state, batch = step.init(make()), full(32, 1)[0]
    step.gradients(state, batch)
    with Attended() as counted:
        step.gradients(state, batch)
    return counted.count, counted.pairs


class Attended(alike.Products):
    pairs = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ == "_scaled_dot_product_flash_attention_for_cpu":
            self.pairs += args[0].shape[:3].numel() * args[1].shape[2] / (2 if args[4:] == (True,) else 1)
        return super().__torch_dispatch__(op, types, args, kwargs)


@pytest.mark.parametrize(("make", "most"), [(models.llama, 0.5), (FIVE_HEADS, 0.53)], ids=["4 heads", "5 heads"])
def test_each_rank_does_half_the_work(make, most):
    products, pairs = work(make)
    first, second = on(2, work, make, cp=2)
    assert first[1] == second[1] <= most * pairs and max(first[0], second[0]) < 0.51 * products


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("ranks", "make", "batches", "keywords"),
    [
        (2, models.llama, padded, {"amp": "bf16", "zero": 3, "fuse": True, "remat": fmpt.remat(offload=True)}),
        (2, FIVE_HEADS, full, {"amp": "fp16", "accum": 2, "zero": 2}),
        (2, llama("Gemma2", attn_implementation="eager"), padded, {}),
        pytest.param(4, models.llama, padded, {"tp": 2, "zero": 1, "unpad": True}, marks=pytest.mark.long),
        pytest.param(4, models.llama, full, {"pp": 2, "accum": 2}, marks=pytest.mark.long),
    ],
    ids=["sharded", "heads left over", "eager", "tp", "pp"],
)
def test_the_law_on_cuda(ranks, make, batches, keywords):
    on(ranks, splits_every_block, make, batches(), **keywords)


@pytest.mark.gpu
def test_other_paths_keep_one_order_for_nccl():
    law_on(2, with_experts, models.own_loss, full(5, 1) * 2, cp=2, zero=3)


def survives_a_lack_of_memory(settings):
    def trained(at):
        torch.manual_seed(0)
        step = fmpt.build_step(models.own_loss, optimizer=fmpt.optim.sgd(0.1), cp=2, **settings)
        state, batch = step.init(with_experts()), step.shard(full(9, 4)[0])
        with OutOfMemory(at if is_last() else 1 << 30) as mode:
            state, _ = step(state, batch)
        assert EVERY in repr(step)
        return state, (1 << 30) - mode.left

    want, allocations = trained(1 << 30)
    allocations = int(mesh.join().world.all_reduce_host(count=allocations).max("count"))
    retried = 0
    for at in range(0, allocations, allocations // 24):
        try:
            got, _ = trained(at)
        except FAILURES as error:  # outside the passes
            assert "planted" in str(error)
            continue
        assert is_close(got, want, settings)
        retried += 1
    assert retried > 8


@pytest.mark.long
@pytest.mark.parametrize(("ranks", "settings"), [(2, {"zero": 3}), (4, {"tp": 2})])
def test_a_rank_that_runs_out_of_memory_in_a_trial_or_an_exchange(ranks, settings):
    on(ranks, survives_a_lack_of_memory, settings)
