"""A pipeline gives the plain result, whatever passes between the blocks, or says why it cannot."""

import copy
import functools
import weakref

import peft
import pytest
import torch
import transformers
from torch import nn

import fmpt
from fmpt.transforms.pipeline.remote import RemoteTensor
from fmpt.transforms.pipeline.remote import plain as values_of
from tests import models
from tests.laws import test_zoo
from tests.optim import test_layouts as optimizers
from tests.oracle import TOLERANCE, distance, law_on, obeys_law, plain, same_bits, trained
from tests.programs import thinned
from tests.ranks import on, rank
from tests.sharding import staged
from tests.sharding.staged import Chain

TOKENS = {"weight": fmpt.count_tokens}


def gpt2_of_four():
    return models.gpt2(n_layer=4)


def llama_of_four():
    return models.llama(num_hidden_layers=4)


def held(state):
    return {name for name, part in state.params.items() if part.numel()}


@pytest.mark.any_device
@pytest.mark.sweep(every=2)
def test_tied_gpt2_with_everything_on_eight_ranks():
    keywords = {"amp": "fp16", "zero": 2, "accum": 5, "clip": 0.5, "pp": 2, "tp": 2}
    law_on(8, models.gpt2, models.own_loss, models.text(2), **keywords, **TOKENS)


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("ranks", "keywords"),
    [
        (2, {"pp": 2, "accum": 4, "fuse": True, "unpad": True, "amp": "bf16"}),
        (4, {"pp": 2, "zero": 3, "accum": 4, "remat": True}),
        (4, {"pp": 4, "accum": 2, "offload": True}),
        (4, {"pp": 2, "zero": 1, "accum": 7, "amp": "bf16", "compact": fmpt.compact(32, 32), "donate": True}),
        (4, {"pp": 2, "tp": 2, "accum": 3, "fuse": True}),
        (3, {"pp": 3, "amp": "fp16"}),
    ],
)
@pytest.mark.parametrize("make", [gpt2_of_four, llama_of_four])
@pytest.mark.sweep(every=4)
def test_compositions(make, ranks, keywords):
    law_on(ranks, make, models.own_loss, models.text(2), **keywords, **TOKENS)


@pytest.mark.parametrize(
    ("ranks", "keywords"), [(2, {"pp": 2}), (4, {"pp": 4, "remat": True}), (4, {"pp": 2, "zero": 3})]
)
@pytest.mark.parametrize("name", staged.FOLLOWED)
@pytest.mark.sweep(every=3)
def test_whatever_passes_between_blocks_travels(name, ranks, keywords):
    make = functools.partial(Chain, *staged.FOLLOWED[name])
    law_on(ranks, make, models.mse, models.points(2), accum=3, **keywords)


@pytest.mark.parametrize("words", staged.REFUSED)
def test_what_cannot_travel_is_refused_by_name_every_time(words):
    def run():
        step = fmpt.build_step(models.mse, pp=2, accum=2)
        state = step.init(Chain(*staged.REFUSED[words]))
        for _ in range(2):
            with pytest.raises(fmpt.ModelError, match=words):
                step(state, models.points()[0])

    on(2, run)


@pytest.mark.parametrize(("name", "ranks"), [("t5", 3), ("t5", 2), ("whisper", 3), ("t5", 4), ("llava", 3), ("vit", 2)])
@pytest.mark.sweep(every=2)
def test_position_biases_and_encoder_outputs_travel(name, ranks):
    on(ranks, test_zoo.law, name, pp=ranks)


def test_a_routers_loss_travels():
    def make():
        return models.llama("Mixtral", num_local_experts=4, output_router_logits=True, router_aux_loss_coef=10.0)

    law_on(2, make, models.own_loss, models.text(2), pp=2)


def test_an_adapter_under_the_models_own_checkpointing():
    def make():
        model = models.llama(num_hidden_layers=4)
        model.gradient_checkpointing_enable()
        return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))

    law_on(4, make, models.own_loss, models.text(2), pp=2, zero=2, accum=3, **TOKENS)


def test_a_quantized_base():
    def run():
        step = fmpt.build_step(models.own_loss, pp=2, zero=3, quantize="nf4", accum=2, **TOKENS)
        torch.manual_seed(0)
        model = peft.get_peft_model(models.llama(), peft.LoraConfig(init_lora_weights=False))
        report = fmpt.check(step, model, models.text()[0])
        assert report.ok, report

    on(4, run)


@pytest.mark.parametrize("name", thinned(optimizers.OPTIMIZERS, 2))
def test_every_optimizer(name):
    def run():
        def gpt2():
            torch.manual_seed(0)
            return models.gpt2()

        results = []
        for keywords in ({"tp": 1}, {"pp": 2, "zero": 1}):
            step = fmpt.build_step(models.own_loss, optimizer=optimizers.OPTIMIZERS[name][0](), **keywords, **TOKENS)
            state, batch = step.init(gpt2()), step.shard(models.text()[0])
            for key in range(3):  # on gradients that no layout rounds in its own way
                state, _ = step.update(state, step.gradients(state, batch).with_values(state.master.randn_like(key)))
            results.append(fmpt.state_dict(state))
        assert distance(results[1], results[0], gpt2().state_dict()) < TOLERANCE[None]

    on(4, run)


def test_a_stage_holds_its_own_blocks_and_tied_copies_stay_equal():
    def run():
        torch.manual_seed(0)
        step = fmpt.build_step(models.own_loss, pp=3, accum=2)
        with torch.device("meta"):
            tied, untied = models.gpt2(n_layer=3), models.llama(num_hidden_layers=3)
        state = step.init(tied)
        for batch in models.text():
            state, _ = step(state, batch)
        return held(state), state.master["transformer.wte.weight"], held(step.init(untied))

    results = on(3, run)
    for stage, (of_tied, table, of_untied) in enumerate(results):
        assert {name.split(".")[2] for name in of_tied if ".h." in name} == {str(stage)}
        assert table.numel() == (0 if stage == 1 else models.VOCABULARY * 32)
        assert ("model.embed_tokens.weight" in of_untied, "lm_head.weight" in of_untied) == (stage == 0, stage == 2)
    assert torch.equal(results[0][1], results[2][1])


def test_cuts_are_balanced_with_the_head_or_chosen():
    def blocks(pp, **sizes):
        state = fmpt.build_step(len, pp=pp).init(models.llama(num_hidden_layers=8, **sizes))
        return len({name.split(".")[2] for name in held(state) if ".layers." in name})

    assert on(2, blocks, 2) == [4, 4]
    assert on(2, blocks, 2, vocab_size=1200) == [6, 2]  # the head costs five blocks
    assert on(2, blocks, fmpt.pipeline(2, cuts=["layers.7"])) == [7, 1]
    assert on(3, blocks, fmpt.pipeline(3, cuts=[1, 3])) == [1, 2, 5]
    assert on(4, lambda: blocks(fmpt.pipeline(fmpt.mesh(pp=2)))) == [4] * 4


def test_blocks_are_staged_in_the_order_of_their_patterns():
    def backwards(model, x):
        return model.blocks[0](model.blocks[1](x))

    pp = fmpt.pipeline(2, blocks=["blocks.1", "blocks.0"])
    law_on(2, functools.partial(Chain, backwards, count=2), models.mse, models.points(1), pp=pp)


def test_bad_settings_name_their_remedy():
    def run():
        for words, pp, model in [
            ("pp=3 does not divide the 2 running", 3, Chain()),
            ("needs a block for each stage", 2, nn.Linear(2, 2)),
            ("'h.1' matches nothing among the blocks", fmpt.pipeline(2, ["h.1"]), Chain()),
            ("leaves a stage without a block", fmpt.pipeline(2, [4]), Chain()),
        ]:
            with pytest.raises(fmpt.ConfigError, match=words):
                fmpt.build_step(len, pp=pp).init(model)
        step, batch = fmpt.build_step(lambda model, batch, *_: models.mse(model, batch), pp=2), models.points()[0]
        state = step.init(Chain())
        with pytest.raises(fmpt.BatchError, match="under pp=, but passed different rows"):
            step(state, models.points()[rank()])
        with pytest.raises(fmpt.StateError, match="laid out as a pipeline"):
            step(state, batch, state)

    on(2, run)


@pytest.mark.parametrize(
    "keywords", [{}, {"zero": 1}, {"zero": 3}, pytest.param({"zero": 2, "tp": 2}, marks=pytest.mark.long)]
)
def test_microbatches_differ_in_shape_weight_and_number(keywords):
    def run():
        torch.manual_seed(0)
        step = fmpt.build_step(models.own_loss, optimizer=fmpt.optim.sgd(1), pp=2, **keywords, **TOKENS)
        model = models.gpt2()
        state, pieces = step.init(model), [models.text(1, 1 + at % 3, 4 + 2 * at)[0] for at in range(6)]
        pieces[1]["labels"].fill_(-100)
        for shares in ([[0, 1, 2, 3], [4]], [[], [5, 0]], [[1], [2]]):
            new, _ = step(state, fmpt.Microbatches(pieces[at] for at in shares[step.data_rank]))
            used = [pieces[at] for share in shares for at in share if at != 1]

            def whole(model, used):
                counts = list(map(fmpt.count_tokens, used))
                return sum(model(**piece).loss * n for piece, n in zip(used, counts, strict=True)) / sum(counts)

            want, _ = plain(copy.deepcopy(model), whole, [used], functools.partial(torch.optim.SGD, lr=1))
            assert distance(fmpt.state_dict(new), trained(want), model.state_dict()) < TOLERANCE[None]
        assert step(state, fmpt.Microbatches([]))[1].skipped

    on(4 * keywords.get("tp", 1), run)


def test_a_path_that_needs_more_gets_a_trace_run_when_it_comes():
    def walk(model, x):
        for block in model.blocks[:2] if len(x) > 3 else model.blocks[:1]:
            x = block(x)
        return model.blocks[3](model.blocks[2](x))

    def run():
        torch.manual_seed(0)
        step, model = fmpt.build_step(models.mse, optimizer=fmpt.optim.sgd(1), pp=2), Chain(walk)
        pieces = [models.points(1, rows)[0] for rows in (5, 2)]
        state, _ = step(step.init(model), fmpt.Microbatches(pieces))
        want = copy.deepcopy(model)
        (models.mse(want, pieces[0]) * 5 / 7 + models.mse(want, pieces[1]) * 2 / 7).backward()
        torch.optim.SGD(want.parameters(), lr=1).step()
        assert distance(fmpt.state_dict(state), trained(want), model.state_dict()) < TOLERANCE[None]

    on(2, run)


def test_dropout_and_layerdrop_give_one_gradient_however_the_model_is_cut():
    def run():
        config = transformers.BartConfig(
            **{"vocab_size": 67, "d_model": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "dropout": 0.3},
            **{"encoder_layers": 3, "decoder_layers": 3, "encoder_layerdrop": 0.3, "decoder_layerdrop": 0.3},
            use_cache=False,
        )
        torch.manual_seed(0)
        model, results = transformers.BartForConditionalGeneration(config), []
        for cut in (1, 3, 5):
            step = fmpt.build_step(models.own_loss, optimizer=fmpt.optim.sgd(1), pp=fmpt.pipeline(2, [cut]), accum=6)
            first = step.init(model, seed=1)
            state, _ = step(first, models.text()[0])
            assert same_bits(state, step(first, models.text()[0])[0])
            results.append(fmpt.state_dict(state))
        assert all(distance(other, results[0], model.state_dict()) < TOLERANCE[None] for other in results[1:])

    on(2, run)


def test_buffers_are_those_of_the_stage_that_ran_them():
    def run():
        def make():
            torch.manual_seed(0)
            layers = [nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6)) for _ in range(4)]
            halves = nn.ModuleList(layers[:2]), nn.ModuleList(layers[2:])
            return nn.ModuleDict({"a": halves[0], "between": nn.BatchNorm1d(6), "b": halves[1]})

        def loss_fn(model, batch):
            x = batch["x"]
            for layer in [*model.a, model.between, *model.b]:
                x = layer(x)
            return (x[:, :3] - batch["y"]).square().mean()

        pp = fmpt.pipeline(3, [1, 3], blocks=["a.*", "b.*"])
        _, state = obeys_law(make, loss_fn, models.points(2), pp=pp)
        sgd = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.01)
        want = dict(plain(make(), loss_fn, models.points(2), sgd)[0].named_buffers())
        torch.testing.assert_close(dict(state.buffers), want)

    on(3, run)


def test_activations_in_flight_are_bounded_by_the_stages():
    def run():
        alive, most = weakref.WeakSet(), [0]

        class Saved:
            pass

        def watch(inner, *call):
            y = inner(*call)
            y.grad_fn.metadata["saved"] = saved = Saved()
            alive.add(saved)
            most[0] = max(most[0], len(alive))
            return y

        step = fmpt.build_step(models.mse, fmpt.Transform("watch", block=watch), pp=4, accum=10)
        state, _ = step(step.init(Chain()), models.points()[0])
        most[0] = 0
        step(state, models.points()[0])
        return most[0]

    assert on(4, run) == [4, 3, 2, 1]


@pytest.mark.any_device
def test_an_overflow_in_one_stage_skips_all():
    def run():
        step = fmpt.build_step(models.mse, pp=2, amp="fp16", accum=2)
        state = step.init(Chain())
        new, metrics = step(state, step.shard(models.poisoned(models.points()[0])))
        assert metrics.skipped and same_bits(new.master, state.master) and new.scaler.scale <= state.scaler.scale

    on(4, run)


@pytest.mark.any_device
@pytest.mark.parametrize("keywords", [{"pp": 4}, {"pp": 2}, {"pp": 2, "zero": 3}, {"pp": 2, "tp": 2}], ids=str)
@pytest.mark.sweep(every=2)
def test_a_stage_that_raises_stops_all_and_they_go_on(keywords):
    def run():
        fuse = {}

        def burn(phase):
            if fuse.get("at") == (rank(), phase):
                fuse["left"] -= 1
                if not fuse["left"]:
                    raise ValueError("burnt")

        def block(inner, *call):
            burn("forward")
            output = inner(*call)
            output.register_hook(lambda grad: burn("backward"))
            return output

        step = fmpt.build_step(models.mse, fmpt.Transform("burn", block=block), accum=3, **keywords)
        state, batch = step.init(Chain()), step.shard(models.points()[0])
        want, _ = step(state, batch)
        for culprit in range(4):
            for phase, left in thinned([("forward", 1), ("forward", 3), ("backward", 3), ("backward", 1)], 2, culprit):
                fuse.update(at=(culprit, phase), left=left)
                with pytest.raises(ValueError if rank() == culprit else fmpt.RankError, match="burnt"):
                    step(state, batch)
        fuse.clear()
        assert same_bits(step(state, batch)[0], want)

    on(4, run)


@pytest.mark.any_device
@pytest.mark.parametrize("keywords", [{"zero": 3}, pytest.param({"tp": 2}, marks=pytest.mark.long)], ids=str)
@pytest.mark.sweep(every=2)
def test_evaluate_generate_export_and_the_reports(keywords, tmp_path):
    def loss_fn(model, batch):
        output = model(**batch)
        return output.loss, {"rows": fmpt.Sum(len(output.logits))}

    def run():
        torch.manual_seed(0)
        step, model = fmpt.build_step(loss_fn, pp=2, accum=3, **keywords, **TOKENS), models.gpt2()
        batch, prompt = models.text()[0], {"input_ids": torch.tensor([[5, 6, 7]]), "max_new_tokens": 3}
        state, metrics = step(step.init(model), step.shard(batch))
        assert metrics.aux["rows"] == 11 and fmpt.check(step, model, batch).ok
        assert fmpt.diagnose(step, state, step.shard(batch)).ok
        fmpt.export(state, tmp_path)
        loaded = transformers.GPT2LMHeadModel.from_pretrained(tmp_path)
        model.load_state_dict(fmpt.state_dict(state))
        assert same_bits(dict(loaded.state_dict()), dict(model.state_dict()))
        torch.testing.assert_close(step.evaluate(state, step.shard(batch)).loss.cpu(), loaded(**batch).loss)
        generated = fmpt.apply(state, lambda model, prompt: model.generate(**prompt), prompt)
        assert torch.equal(generated.cpu(), loaded.generate(**prompt))
        logits = fmpt.predict(state, lambda model, batch: model(**batch).logits, [batch] * 3)
        torch.testing.assert_close(logits[-11:], loaded(**batch).logits)
        with torch.device("meta"):
            blank = models.gpt2()
        assert same_bits(step.init(blank, weights=tmp_path).master, state.master)

    on(4, run)


def test_checkpoints_and_states_move_between_any_pipeline_and_none(tmp_path):
    def start(**keywords):
        torch.manual_seed(0)
        step = fmpt.build_step(models.own_loss, amp="bf16", accum=2, **keywords)
        return step, step.init(models.gpt2(n_layer=4))

    def contents(state):
        return fmpt.state_dict(state), fmpt.state_dict(state.replace(master=state.opt_state["exp_avg_sq"]))

    def save():
        step, state = start(pp=2, zero=2)
        state, _ = fmpt.fit(step, state, models.text(2), shard=True, checkpoint=tmp_path / "0", progress=False)
        return contents(state)

    def load(number, keywords):
        step, like = start(**keywords)
        state = fmpt.load(tmp_path / str(number), like)
        fmpt.save(state, tmp_path / str(number + 1))
        assert same_bits(contents(start()[0].init(state)), contents(state))
        return contents(step.init(start()[0].init(state)))

    want = on(4, save)[0]
    for number, (ranks, keywords) in enumerate([(1, {}), (3, {"pp": 3}), (4, {"pp": 2, "tp": 2}), (2, {"zero": 3})]):
        assert all(same_bits(got, want) for got in on(ranks, load, number, keywords))


def test_a_checkpoint_has_each_stages_plain_attributes(tmp_path):
    def counts(block, x, y):
        block.rows = getattr(block, "rows", 0) + len(x)
        block.newest = y.detach()
        return y

    def loss_fn(model, batch):
        loss = models.mse(model, batch)
        model.calls = getattr(model, "calls", 0) + 1
        return loss

    def run():
        step = fmpt.build_step(loss_fn, pp=2, accum=2)
        fmpt.save(step(step.init(Chain(body=counts)), models.points(1, 6)[0])[0], tmp_path)

    on(2, run)
    state = fmpt.load(tmp_path, fmpt.build_step(loss_fn).init(Chain(body=counts)))
    found = fmpt.apply(state, lambda model: [model.calls, *((b.rows, len(b.newest)) for b in model.blocks)])
    assert found == [2, *[(6, 3)] * 4]


def test_a_remote_tensor_may_be_left_in_an_attribute():
    def walk(model, x):
        for at, block in enumerate(model.blocks):
            x = block(x)
            setattr(model, f"after_{at}", x)
        return x

    law_on(2, functools.partial(Chain, walk), models.mse, models.points(3), pp=2, accum=2)


def test_other_stages_weights_have_no_memory_during_a_step():
    def run():
        sizes = []

        def loss_fn(model, batch):
            remote = [weight for weight in model.parameters() if isinstance(weight, RemoteTensor)]
            sizes[:] = [values_of(weight).untyped_storage().nbytes() for weight in remote]
            return models.mse(model, batch)

        step = fmpt.build_step(loss_fn, pp=2)
        step(step.init(Chain()), models.points()[0])
        return sizes

    assert on(2, run) == [[4] * 8] * 2
