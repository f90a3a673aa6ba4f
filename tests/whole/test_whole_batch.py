"""The default settings give plain PyTorch's result on the whole batch, however that is cut. No test gives `weight=`."""

import contextlib
import copy
import math
import random
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fmpt
from fmpt.runtime.rows import cut
from tests import cuda
from tests.oracle import TOLERANCE, distance, same_bits, trained
from tests.programs import thinned
from tests.ranks import on, rank
from tests.whole import losses
from tests.whole.losses import CLASSES, COUPLED, FREE, OTHERS, Tagger, errors, ragged, tokens
from tests.whole.statistics import STATISTICS

CASES = {name: (Tagger, loss) for name, loss in (FREE | OTHERS).items()} | STATISTICS


def plain_step(model, loss_fn, batch):
    loss = loss_fn(model, batch)
    loss.backward()
    torch.optim.SGD(model.parameters(), 0.05).step()
    model.zero_grad()
    return loss.item()


def agrees(make, loss_fn, batches, given=lambda step, batch: step.shard(batch), label="", **keywords):
    """Assert that the losses, the weights and the buffers are those of plain SGD. Gives the step and its state."""
    torch.manual_seed(0)
    model = make()
    start = copy.deepcopy(model.state_dict())
    tolerance = TOLERANCE[keywords.get("amp")]
    step = fmpt.build_step(loss_fn, optimizer=fmpt.optim.sgd(0.05), **keywords)
    state = step.init(model)
    for batch in batches:
        state, metrics = step(state, given(step, batch))
        assert metrics.loss.item() == pytest.approx(plain_step(model, loss_fn, dict(batch)), rel=tolerance), label
    got = fmpt.state_dict(state)
    error = distance(got, trained(model), start)
    assert error < tolerance, f"{label} is off by {error:.1e} with {keywords}"
    for name, buffer in model.named_buffers():
        torch.testing.assert_close(got[name], buffer, rtol=10 * tolerance, atol=tolerance, msg=f"{label}: {name}")
    return step, state


def in_three(step, batch):
    return fmpt.Microbatches(cut(batch, 3, range(3)))


def two_batches():
    return [ragged(0), ragged(1, losses.LENGTHS[::-1])]


@pytest.mark.parametrize("name", CASES)
def test_accumulation_and_the_users_own_pieces(name):
    make, loss_fn = CASES[name]
    with warnings.catch_warnings(action="ignore" if name in ("BatchNorm", "correlation") else "error"):  # of no cut
        agrees(make, loss_fn, two_batches(), accum=4)
    step, state = agrees(make, loss_fn, two_batches(), given=in_three)
    if name not in ("gradient penalty", "adversarial"):
        want = fmpt.apply(state, loss_fn, ragged(2))
        assert step.evaluate(state, in_three(step, ragged(2))).loss.item() == pytest.approx(want.item(), rel=1e-5)


@pytest.mark.parametrize("accum", [pytest.param(1, marks=pytest.mark.long), 2])
def test_on_two_ranks_and_with_a_rank_that_has_no_rows(accum):
    def run():
        for name, (make, loss_fn) in thinned(CASES.items(), 2, accum):  # each runs with one of the two
            if name not in ("variance", "whitened advantages", "correlation", "over len less one", "gathered"):
                agrees(make, loss_fn, [ragged(0), ragged(1, [3])], label=name, accum=accum, zero=accum)
            else:  # they have no value for one row
                agrees(make, loss_fn, [ragged(0)], label=name, accum=accum, zero=accum)

    on(2, run)


SETTINGS = {
    "level 3": (2, {"zero": 3, "remat": True}),
    "level 3, accum": (2, {"zero": 3, "accum": 2, "fuse": True}),
    "tp": (4, {"tp": 2, "zero": 2}),
    "tp, accum": (2, {"tp": 2, "accum": 3, "remat": True, "fuse": True}),
    "pp": (4, {"pp": 2, "zero": 2, "remat": True}),
    "pp, accum": (4, {"pp": 2, "accum": 2, "fuse": True}),
    "fp16": (2, {"amp": "fp16", "accum": 2}),
}


@pytest.mark.any_device
@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.sweep(every=2)
def test_under_each_transform(name):
    ranks, keywords = SETTINGS[name]

    def run():
        cases = ["token mean", "two counts, one call", "dice by class", "gathered, one call", *STATISTICS]
        for case in thinned(cases, 3, list(SETTINGS).index(name)) if cuda.SIMULATED else cases:
            if cuda.SIMULATED and ranks == keywords.get("tp") and "BatchNorm" in case:
                continue  # it would be torch's own, which moves no running statistics on the simulated device
            if "amp" not in keywords or case in ("token mean", "dice by class", "BatchNorm"):  # rounding flips argmax
                agrees(*CASES[case], two_batches(), label=case, **keywords)

    on(ranks, run)


@pytest.mark.long
def test_under_compile():
    def run():
        for case in ["token mean", "dice by class", "BatchNorm", "a router's balance"]:
            agrees(*CASES[case], two_batches(), label=case, compile=True, accum=2, remat=case == "BatchNorm")

    on(2, run)


def test_a_reduction_inside_the_users_own_compiled_code_is_seen():
    def compiled(function):
        return torch.compile(function, backend="eager")

    with pytest.warns(UserWarning, match="inside torch.compile"):
        agrees(Tagger, compiled(tokens), two_batches(), accum=3)
    squash = compiled(lambda x: x - x.mean(-1, keepdim=True))
    with warnings.catch_warnings(action="error"):
        agrees(Tagger, lambda model, batch: tokens(model, batch | {"x": squash(batch["x"])}), two_batches(), accum=3)


class Mixer(nn.Module):
    """A language model that adds a little of a running mean along the rows, or of the next position."""

    def __init__(self, mix):
        super().__init__()
        self.mix = mix
        self.embed = nn.Embedding(48, 8)
        self.head = nn.Linear(8, 48)

    def forward(self, input_ids, attention_mask, labels, **unused):
        h = self.embed(input_ids)
        logits = self.head(h + self.mix(h))
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def padded_text(**more):
    ids = torch.randint(1, 48, (8, 10), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(10) < torch.tensor([10, 3, 6, 8, 2, 9, 4, 7])[:, None]
    return {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": ids.where(mask, -100), **more}


def own_loss(model, batch):
    return model(**batch)


@pytest.mark.parametrize("keywords", [{"fuse": True}, {"tp": 2}, {"tp": 2, "fuse": True}], ids=str)
def test_rows_that_meet_are_seen_through_logits_that_are_put_off_or_split(keywords):
    def run():
        with pytest.warns(UserWarning, match="as one microbatch") if rank() == 0 else contextlib.nullcontext():
            agrees(lambda: Mixer(lambda h: h.cumsum(0) / 4), own_loss, [padded_text()], accum=2, **keywords)

    on(2, run) if "tp" in keywords else run()


@pytest.mark.parametrize("more", [{}, {"codes": torch.ones(8, 40, dtype=torch.int64)}], ids=["alone", "a larger leaf"])
@pytest.mark.parametrize("fuse", [False, True])
def test_padding_that_the_model_reads_a_little_is_kept(fuse, more):
    def reads_ahead():
        return Mixer(lambda h: F.pad(h[:, 1:], (0, 0, 0, 1)) / 100)

    with pytest.warns(UserWarning, match="keeps its padding"):
        agrees(reads_ahead, own_loss, [padded_text(**more)], accum=2, unpad=True, fuse=fuse)


def test_the_number_of_rows_is_not_taken_for_that_of_a_selection():
    def loss_fn(model, batch):
        found = errors(model, batch).mean(1)
        return found[batch["mask"].any(1)].mean() + found.sum() / len(found)

    agrees(Tagger, loss_fn, [ragged(0, [0, 2, 3, 1, 1])], accum=5)


@pytest.mark.parametrize("name", COUPLED)
def test_rows_that_meet_are_not_cut(name):
    with pytest.warns(UserWarning, match="runs its batch as one microbatch") as caught:
        step, _ = agrees(Tagger, COUPLED[name], [ragged(seed, losses.LENGTHS[1:]) for seed in (0, 1)], accum=2)
    assert len(caught) == 1
    assert "as one microbatch, since" in repr(step)


@pytest.mark.parametrize("group_means", losses.GROUP_MEANS)
@pytest.mark.filterwarnings("ignore:.*as one microbatch")
def test_rows_that_meet_only_within_their_groups(group_means):
    agrees(Tagger, losses.with_a_baseline(group_means), two_batches(), accum=4)


@pytest.mark.parametrize("dispatch", losses.DISPATCHES)
def test_rows_that_only_share_an_expert_are_cut(dispatch):
    step, _ = agrees(Tagger, losses.with_an_expert_for_each_row(dispatch), two_batches(), accum=4)
    assert "as one microbatch" not in repr(step)


def starting_at_0(model, name):
    for weight in model.get_submodule(name).parameters():
        nn.init.normal_(weight, std=1e-7 if name == "head" else 0)
    return model


class Adapted(Mixer):
    def __init__(self, mix):
        super().__init__(mix)
        self.adapter = nn.Linear(8, 8)

    def forward(self, input_ids, attention_mask, labels):
        h = self.embed(input_ids)
        logits = self.head(h + self.adapter(self.mix(h)))
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


@pytest.mark.parametrize("layer", ["adapter", "head"])
@pytest.mark.parametrize("ranks, keywords", [(1, {}), (2, {"zero": 3})], ids=str)
def test_a_layer_that_starts_at_0_hides_neither_other_rows_nor_the_padding(layer, ranks, keywords):
    def run():
        with warnings.catch_warnings(action="ignore"):
            torch.manual_seed(0)
            ahead = starting_at_0(Adapted(lambda h: F.pad(h[:, 1:], (0, 0, 0, 1))), layer)
            agrees(lambda: ahead, own_loss, [padded_text()] * 3, accum=2, unpad=True, **keywords)
        across = starting_at_0(Adapted(lambda h: h.roll(1, 0)), layer)
        with pytest.raises(fmpt.BatchError) if ranks > 1 else pytest.warns(UserWarning, match="as one microbatch"):
            agrees(lambda: across, own_loss, [padded_text()] * 3, accum=2, **keywords)

    on(ranks, run) if ranks > 1 else run()


@pytest.mark.parametrize("name", ["the next row", "token mean"])
@pytest.mark.parametrize("root", [torch.sqrt, lambda x: torch.distributions.Normal(0, x).stddev], ids=["NaN", "raises"])
def test_weights_that_start_at_0_and_may_not_be_negative(root, name):
    class Scaled(Tagger):
        def __init__(self):
            super().__init__()
            self.spread = nn.Parameter(torch.zeros(5, CLASSES))

        def forward(self, x):
            return super().forward(x) * root(self.spread + 0.1)

    with warnings.catch_warnings(action="ignore"):
        step, _ = agrees(Scaled, (COUPLED | FREE)[name], two_batches(), accum=4)
    assert ("as one microbatch" in repr(step)) == (name in COUPLED)


def test_step_shard_refuses_rows_that_meet_but_not_groups_that_it_leaves_whole():
    def pairs(model, batch):
        return -F.logsigmoid(model(batch["x"]).sum((1, 2)).view(-1, 2).diff()).mean()

    def run():
        batch = ragged(0, losses.LENGTHS[1:])
        for name in ("halves", "negatives", "median"):
            with pytest.raises(fmpt.BatchError, match=r"belong together.*fmpt\.gather"):
                agrees(Tagger, COUPLED[name], [batch])
        with warnings.catch_warnings(action="error"):
            agrees(Tagger, pairs, [batch], accum=2)
        with pytest.raises(fmpt.BatchError, match="belong together"):
            agrees(Tagger, pairs, [batch, ragged(1, [1] * 6)])

    on(2, run)


def test_pairs_stay_inside_the_users_pieces_and_their_mean_is_over_all():
    pieces = [ragged(0, [1] * 2), ragged(1, [1] * 6)]

    def of_both(model, _):
        return (losses.halves(model, pieces[0]) + 3 * losses.halves(model, pieces[1])) / 4

    model = Tagger()
    step = fmpt.build_step(losses.halves)
    grads = step.gradients(step.init(model), fmpt.Microbatches(pieces))
    of_both(model, None).backward()
    torch.testing.assert_close(grads.values["first.weight"], model.first.weight.grad)


def logging(statistic, loss_fn=tokens):
    return lambda model, batch: (loss_fn(model, batch), {"statistic": statistic(errors(model, batch).mean(1))})


def own_rows(step, batch):
    return cut(batch, step.data_ranks, [step.data_rank])[0]


@pytest.mark.parametrize(
    "statistic",
    [
        torch.median,
        lambda x: x.quantile(0.9),
        lambda x: x.topk(min(3, len(x))).values.mean(),
        lambda x: x.sort().values[len(x) // 2 :].mean(),
    ],
    ids=["median", "quantile", "topk", "sort"],
)
def test_a_statistic_that_ranks_rows_is_the_whole_batchs_or_is_refused(statistic):
    def of_all(x):
        return statistic(fmpt.gather(x))

    def as_the_loss(statistic):
        return lambda model, batch: statistic(errors(model, batch).mean(1))

    def logged(loss_fn, given, **keywords):
        step = fmpt.build_step(loss_fn, **keywords)
        return step(step.init(model), given(step, ragged(0)))[1].aux["statistic"].item()

    def run(given):
        for loss_fn in (as_the_loss(statistic), logging(statistic)):
            with pytest.raises(fmpt.BatchError, match=r"all rows at once for .* at .*fmpt\.gather"):
                logged(loss_fn, given)
        agrees(Tagger, as_the_loss(of_all), [ragged(0)], given=given)
        assert logged(logging(of_all), given) == want

    model = Tagger()
    want = pytest.approx(logging(statistic)(model, ragged(0))[1]["statistic"].item(), rel=1e-5)
    run(in_three)
    on(2, run, own_rows)
    with pytest.warns(UserWarning, match="as one microbatch, since .* a value in aux"):
        assert logged(logging(statistic), own_rows, accum=3) == want


@pytest.mark.filterwarnings("ignore:No gradient")
def test_a_median_in_aux_is_not_averaged_over_shards_or_held_out_batches():
    step = fmpt.build_step(logging(torch.median))
    state = step.init(Tagger()).replace(lr_factor=0.0)
    history = fmpt.fit(step, state, [ragged(0)], validation=[ragged(0)], progress=False)[1]
    assert history["validation/aux/statistic"] == pytest.approx(history["aux/statistic"])
    with pytest.raises(fmpt.BatchError, match=r"one batch at a time.*fmpt\.predict"):
        fmpt.fit(step, state, [ragged(0)], validation=two_batches(), progress=False)

    def run():
        step = fmpt.build_step(logging(torch.median))
        with pytest.raises(fmpt.BatchError, match=r"a value in aux.*fmpt\.gather"):
            step(step.init(Tagger()), step.shard(ragged(0)))

    on(2, run)


def test_a_guarded_mean_in_aux_is_not_taken_for_rows_that_meet():
    def loss_fn(model, batch):
        found = errors(model, batch).mean(1)
        return found.mean(), found[batch["odd"]].mean() if batch["odd"].any() else 0.0

    model = Tagger()
    batch = ragged(0) | {"odd": torch.arange(9) % 2 == 1}
    step = fmpt.build_step(loss_fn)
    got = step(step.init(model), in_three(step, batch))[1].aux
    assert got.item() == pytest.approx(loss_fn(model, batch)[1].item(), rel=1e-5)


def test_the_accuracy_of_pairs_and_of_in_batch_negatives_is_each_pieces_own():
    def negatives(model, batch):
        features = model(batch["x"]).mean(1)
        logits = features @ features.flip(1).T
        own = torch.arange(len(logits))
        return F.cross_entropy(logits, own), {"accuracy": (logits.argmax(1) == own).float().mean()}

    def pairs(model, batch):
        chosen, rejected = model(batch["x"]).sum((1, 2)).chunk(2)
        return -F.logsigmoid(chosen - rejected).mean(), {"accuracy": (chosen > rejected).float().mean()}

    model = Tagger()
    pieces = [ragged(0, [1] * 4), ragged(1, [1] * 4)]
    for loss_fn in (negatives, pairs):
        step = fmpt.build_step(loss_fn)
        with warnings.catch_warnings(action="error"):
            got = step(step.init(model), fmpt.Microbatches(pieces))[1].aux["accuracy"]
        assert got.item() == pytest.approx(sum(loss_fn(model, piece)[1]["accuracy"].item() for piece in pieces) / 2)


@pytest.mark.parametrize("kind", [int, torch.tensor])
def test_a_count_in_the_batch_is_the_pieces_own_or_the_wholes_as_it_says(kind):
    def loss_fn(model, batch):
        return tokens(model, batch, reduction="sum") / batch["labels"]

    def counted(batch):
        return batch | {"labels": kind(int(batch["mask"].sum()))}

    def in_two(step, batch):
        return fmpt.Microbatches(cut(batch, 2, range(2)))

    agrees(Tagger, loss_fn, [counted(ragged(0))], accum=2)
    agrees(Tagger, loss_fn, [counted(ragged(0))], given=in_two)
    agrees(Tagger, loss_fn, [counted(ragged(0))], given=lambda *args: fmpt.Microbatches(map(counted, in_two(*args))))


def test_batches_that_differ_between_ranks_are_not_sharded():
    def run():
        step = fmpt.build_step(tokens)
        state = step.init(Tagger())
        state, _ = step(state, step.shard(ragged(0)))
        with pytest.raises(fmpt.BatchError, match="a different batch on each rank"):
            step(state, step.shard(ragged(rank())))
        with pytest.raises(fmpt.BatchError, match="a different batch on each rank"):
            step(state, {name: leaf.clone() for name, leaf in step.shard(ragged(rank())).items()})
        assert step(state, ragged(rank()))[1].weight == 18

    on(2, run)


def with_aux(model, batch):
    logits = model(batch["x"])
    loss = F.cross_entropy(logits.flatten(0, 1), batch["y"].flatten())
    right = (logits.argmax(-1) == batch["y"]).sum()
    labels = batch["mask"].sum()
    return loss, {
        "accuracy": right / labels,
        "accuracy, on the host": right.item() / max(labels.item(), 1),
        "loss": loss.item(),
        "perplexity": loss.exp(),
        "perplexity, on the host": math.exp(loss.item()),
        "right in each row": right.item() / len(logits),
        "labels": labels,
        "rows": len(logits),
        "counted": fmpt.Sum(right),
        "peak": logits.max(),
        "constant": 3,
    }


def test_aux_and_validation_are_the_whole_batchs():
    def run():
        torch.manual_seed(0)
        model = Tagger()
        batch = ragged(0)
        loss, aux = with_aux(model, batch)
        want = {"loss": loss.item()} | {f"aux/{key}": float(getattr(x, "value", x)) for key, x in aux.items()}
        step = fmpt.build_step(with_aux, accum=2)
        state = step.init(model).replace(lr_factor=0.0)
        _, history = fmpt.fit(step, state, [batch], shard=True, validation=cut(batch, 4, range(4)), progress=False)
        for prefix in ("", "validation/"):
            for key, value in want.items():
                assert history[prefix + key][-1] == pytest.approx(value, rel=1e-5), prefix + key

    on(1, run)
    on(2, run)


def blocks_run(loss_fn, calls, rows=9, **keywords):
    """The rows that go through a block's arithmetic in the last of some calls."""
    seen = []

    class Counted(losses.Block):
        def forward(self, h):
            seen.append(len(h))
            return super().forward(h)

    step = fmpt.build_step(loss_fn, **keywords)
    state = step.init(Tagger(Counted))
    for seed in range(calls):
        seen.clear()
        state, _ = step(state, ragged(seed, [1 + at % 5 for at in range(rows)]))
    return sum(seen) // 2


def test_what_each_kind_of_loss_costs():
    assert blocks_run(tokens, 1, accum=9) == 9 + 7  # forward only, so less than three microbatches of one row
    assert blocks_run(tokens, 1) == 9
    for name in ("token mean", "sum", "two counts, one call", "whitened advantages", "a token mean and a penalty"):
        assert blocks_run(CASES[name][1], 2, accum=3) == 9, name
    for name in ("dice by class", "gathered, one call"):
        assert blocks_run(CASES[name][1], 2, accum=3) == 18, name


def test_a_term_that_comes_in_later_is_found():
    def loss_fn(model, batch):
        loss = tokens(model, batch)
        if batch["x"].shape[1] > 5:
            loss = loss + losses.errors(model, batch).sum().sqrt()
        return loss

    agrees(Tagger, loss_fn, [ragged(0), ragged(1, width=6), ragged(2)], accum=3)


def test_no_result_depends_on_what_the_step_has_seen_before():
    for name in ("token mean", "max of a tensor", "selected", "a mean and a penalty"):
        used, fresh = (fmpt.build_step(CASES[name][1], accum=3) for _ in range(2))
        state, _ = used(used.init(Tagger()), ragged(0))
        batch = ragged(1, [2, 5, 1, 1, 3, 4], width=7)
        assert same_bits(used(state, batch)[0], fresh(state, batch)[0]), name


def test_pieces_of_other_widths_that_cannot_be_joined_have_one_batch_norm():
    pieces = [ragged(0, [2, 3], width=3), ragged(1, [5, 1, 4])]
    flat = {name: torch.cat([piece[name].flatten(0, 1) for piece in pieces])[:, None] for name in ("x", "y")}
    with pytest.warns(UserWarning, match="cannot be joined"):
        agrees(*STATISTICS["BatchNorm"], [flat], given=lambda step, batch: fmpt.Microbatches(pieces))


def test_a_batch_without_any_label_is_skipped_and_keeps_the_scale():
    step = fmpt.build_step(tokens, amp=fmpt.amp("fp16", init_scale=256), accum=2)
    state, _ = step(step.init(Tagger()), ragged(0))
    after, metrics = step(state, ragged(1, [0] * 4))
    assert metrics.skipped and after.scaler.scale == 256 and same_bits(after.master, state.master)


def test_a_count_that_is_seen_wins_over_weight():
    agrees(Tagger, OTHERS["two counts"], two_batches(), accum=3, weight=lambda batch: batch["mask"].sum())


class Hidden(torch.autograd.Function):
    """A token mean, as a library's kernel takes it."""

    @staticmethod
    def forward(ctx, losses, mask):
        ctx.save_for_backward(mask / mask.sum())
        return (losses * mask).sum() / mask.sum()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None


def test_weight_serves_a_count_inside_a_kernel():
    def loss_fn(model, batch):
        return Hidden.apply(losses.errors(model, batch), batch["mask"])

    with warnings.catch_warnings(action="error"):
        agrees(Tagger, loss_fn, two_batches(), accum=3, weight=lambda batch: batch["mask"].sum())
    with pytest.warns(UserWarning, match="one microbatch"):
        agrees(Tagger, loss_fn, two_batches(), accum=3)
    with pytest.raises(fmpt.LossError, match=r"batch\['y'\] holds -100.*weight=fmpt\.count_tokens"):
        agrees(Tagger, loss_fn, two_batches(), given=in_three)


class Carry(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, penalty):
        return h.view_as(h)

    @staticmethod
    def backward(ctx, grad):
        return grad, grad.new_ones((), dtype=torch.float32)


class Carrying(losses.Block):
    def forward(self, h):
        h = super().forward(h)
        return Carry.apply(h, h.float().square().mean())


def test_a_gradient_that_backward_adds_is_right_or_refused():
    with pytest.warns(UserWarning, match="adds a gradient"):
        agrees(lambda: Tagger(Carrying), tokens, two_batches(), accum=3)
    for keywords in ({"amp": "fp16"}, {"given": in_three}):
        with pytest.raises(fmpt.LossError, match="adds a gradient by itself"):
            agrees(lambda: Tagger(Carrying), lambda *args: losses.halves(*args), [ragged(0, [1] * 6)], **keywords)


def test_time_may_come_first():
    def loss_fn(model, batch):
        return (model(batch["x"])[0] - 1).square().sum(0).mean()

    batches = [{"x": torch.randn(6, 4, 3)}]
    with pytest.warns(UserWarning, match="rows meet in lstm"):
        agrees(lambda: nn.LSTM(3, 3), loss_fn, batches, accum=3)
    by_column = fmpt.Microbatches([{"x": part} for part in batches[0]["x"].split([1, 3], 1)])
    agrees(lambda: nn.LSTM(3, 3), loss_fn, batches, given=lambda step, batch: by_column)


def test_a_loss_that_is_written_for_one_size_of_microbatch_is_cut():
    def loss_fn(model, batch):
        return F.mse_loss(model(batch["x"].view(3, -1)[:, :4]), batch["x"][:, 0, :3])

    step = fmpt.build_step(loss_fn, accum=3)
    model = Tagger()
    want = sum(loss_fn(model, piece) for piece in cut(ragged(0), 3, range(3))) / 3
    assert step(step.init(model), ragged(0))[1].loss.item() == pytest.approx(want.item(), rel=1e-6)


@pytest.mark.parametrize("source", ["torch", "a generator", "NumPy's generator", "a coefficient"])
def test_noise_is_not_taken_for_rows_that_meet(source):
    generator = torch.Generator()
    numpys = np.random.default_rng(0)
    sizes = []

    def loss_fn(model, batch):
        x = batch["x"]
        sizes.append(len(x))
        noises = {"torch": torch.randn_like(x), "a generator": torch.randn(x.shape, generator=generator)}
        noises["NumPy's generator"] = torch.from_numpy(numpys.normal(size=x.shape)).float()
        loss = tokens(model, batch | {"x": F.dropout(x + noises.get(source, 0))})
        return loss * random.random() if source == "a coefficient" else loss

    step = fmpt.build_step(loss_fn, accum=3)
    step(step.init(Tagger()), ragged(0))
    assert sizes[-3:] == [3, 3, 3]


def by_jacobians(model, x):
    return torch.func.vmap(torch.func.jacrev(model))(x).square().mean()


def by_a_direction(model, x):
    return torch.func.jvp(model, (x,), (x,))[1].square().mean()


def by_gradients_of_rows(model, x):
    return torch.func.vmap(torch.func.grad(lambda row: model(row).square().sum()))(x).square().mean()


def by_a_pullback(model, x):
    outputs, pullback = torch.func.vjp(model, x)
    return pullback(outputs)[0].square().mean()


@pytest.mark.parametrize(("ranks", "settings"), [(1, {"accum": 2, "remat": True}), (2, {"zero": 3})], ids=str)
def test_a_loss_that_uses_torch_func(ranks, settings):
    def make():
        return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2)))

    def run():
        batches = [{"x": x} for x in torch.randn(2, 7, 8, generator=torch.Generator().manual_seed(0))]
        for loss_fn in (by_jacobians, by_a_direction, by_gradients_of_rows, by_a_pullback):
            agrees(make, lambda model, batch, f=loss_fn: f(model, **batch), batches, label=loss_fn.__name__, **settings)

    on(ranks, run)


def test_a_mean_over_the_ranks_rows_inside_torch_func_is_refused_and_the_remedy_is_right():
    def inside(model, batch):
        return torch.func.grad(lambda x: model(x).mean())(batch["x"]).square().sum()

    def by_autograd(model, batch):
        x = batch["x"].clone().requires_grad_()
        return torch.autograd.grad(model(x).mean(), x, create_graph=True)[0].square().sum()

    def make():
        return nn.Sequential(nn.Linear(8, 8), nn.Tanh())

    def run():
        batches = [{"x": torch.arange(56.0).view(7, 8).sin()}]
        with pytest.raises(fmpt.LossError, match=r"inside torch\.func.*create_graph"):
            agrees(make, inside, batches)
        agrees(make, by_autograd, batches)

    on(2, run)


def test_a_bad_batch_teaches_the_step_nothing():
    step = fmpt.build_step(tokens, accum=3)
    state = step.init(Tagger())
    with pytest.raises(IndexError):
        step(state, ragged(0) | {"y": torch.full((9, 5), 7)})
    with warnings.catch_warnings(action="error"):
        step(state, ragged(0))


@pytest.mark.gpu(simulated=True)
def test_no_wait_after_the_first_call():
    def run():
        for name in ("token mean", "two counts, one call", "dice by class", "BatchNorm"):
            make, loss_fn = CASES[name]
            step = fmpt.build_step(loss_fn, accum=2, optimizer=fmpt.optim.sgd(0.1))
            state = step.init(make())
            batch = {key: leaf.to(state.step.device) for key, leaf in ragged(0).items()}
            state, _ = step(state, step.shard(batch))
            waits = cuda.simulated.counters.waits
            step(state, step.shard(batch))
            assert cuda.simulated.counters.waits == waits, name

    on(2, run)
