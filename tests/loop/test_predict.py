import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader, DistributedSampler

import fmpt
from tests import models
from tests.ranks import on, rank

ROWS = torch.randn(11, 6, generator=torch.Generator().manual_seed(0))


def start(**settings):
    torch.manual_seed(0)
    model = models.mlp(torch.nn.Dropout(0.5))
    step = fmpt.build_step(models.mse, **settings)
    return step, step.init(model), model.eval()(ROWS).detach()


def forward(model, x):
    return model(x)


@pytest.mark.any_device
@pytest.mark.parametrize(("ranks", "tp"), [(1, 1), (3, 1), (4, 2)])
@pytest.mark.sweep(every=2)
def test_every_row_once_and_in_order(ranks, tp):
    def run():
        step, state, want = start(zero=3, tp=fmpt.tensor_parallel(tp, plan={"3": "column"}) if tp > 1 else 1)
        parts = step.data_ranks, step.data_rank
        for batches, shard in [
            (DataLoader(ROWS, 3), True),
            ([ROWS], True),
            (fmpt.group(iter(ROWS.split(2)), 4), True),
            (DataLoader(ROWS, 2, sampler=DistributedSampler(ROWS, *parts)), True),
            (ROWS.tensor_split(step.data_ranks)[step.data_rank].split(3), False),
            (ROWS.split(3) if step.data_rank == step.data_ranks - 1 else [], False),
        ]:
            torch.testing.assert_close(fmpt.predict(state, forward, batches, shard=shard), want)

    on(ranks, run)


def test_generated_text_of_any_length():
    def generate(model, batch):
        ids = model.generate(batch, max_new_tokens=len(batch) + 1, do_sample=False, eos_token_id=None)
        return {"ids": ids, "text": [" ".join(map(str, row)) for row in ids.tolist()]}

    def run():
        torch.manual_seed(0)
        model, prompts = models.llama(), torch.arange(3, 13).view(5, 2).split(2)
        got = fmpt.predict(fmpt.build_step(models.own_loss, zero=3).init(model), generate, prompts, pad=0)
        want = [generate(model.eval(), batch) for batch in prompts]
        assert got["text"] == [text for each in want for text in each["text"]]
        assert got["ids"].shape == (5, 5) and got["ids"][4].tolist() == [*want[2]["ids"][0].tolist(), 0]

    on(2, run)


def test_torchmetrics_take_the_outputs_as_they_are():
    def run():
        _, state, logits = start()
        labels = torch.arange(11) % 3
        loader = DataLoader(list(zip(ROWS, labels, strict=True)), 2, sampler=DistributedSampler(ROWS))
        outputs = fmpt.predict(state, lambda model, batch: (model(batch[0]), batch[1]), loader)
        counts = torch.bincount(3 * labels + logits.argmax(1), minlength=9).view(3, 3)
        assert torch.equal(torchmetrics.ConfusionMatrix("multiclass", num_classes=3)(*outputs), counts)
        texts = fmpt.predict(state, lambda model, pair: pair, [(["a b c"], ["a b c"]), (["d"], ["e"])])
        if rank() == 0:
            assert torchmetrics.text.WordErrorRate()(*texts) == 0.25

    on(2, run)


def test_what_would_lose_or_repeat_rows_is_refused_on_every_rank():
    def run():
        _, state, _ = start(zero=3)
        sampled = DataLoader(ROWS, 2, sampler=DistributedSampler(ROWS))
        for fn, batches, message in [
            (forward, DataLoader(ROWS, 2, drop_last=True), "drop_last"),
            (forward, [ROWS + rank()], "shard=False"),
            (forward, DataLoader(ROWS, 2, sampler=DistributedSampler(ROWS, 3, 0)), "step.data_ranks"),
            (lambda model, x: model(x).flatten(), sampled, "one row for each example"),
            (lambda model, x: model(x).sum(), [ROWS], "cannot join along rows"),
            (lambda model, x: {len(x): x}, ROWS.split(6), "different forms"),
            (lambda model, x: model(x).squeeze(0), ROWS.split(10), "squeeze"),
        ]:
            with pytest.raises(fmpt.BatchError, match=message):
                fmpt.predict(state, fn, batches)

    on(2, run)


@pytest.mark.parametrize(
    ("dtype", "pad", "filler"),
    [
        (torch.bool, -100, False),
        (torch.bool, 1, False),
        (torch.int8, -100, -100),
        (torch.uint8, 255, 255),
        (torch.uint16, 0, 0),
        (torch.float8_e4m3fn, -100, -100),
        (torch.uint8, -100, None),
        (torch.uint32, -100, None),
        (torch.int8, 50256, None),
        (torch.int64, 0.5, None),
    ],
)
def test_padding_is_never_another_value_than_was_asked_for_nor_true(dtype, pad, filler):
    _, state, _ = start()

    def predicted(*widths):
        return fmpt.predict(state, lambda model, x: x.to(dtype), [torch.ones(1, width) for width in widths], pad=pad)

    assert predicted(2, 2).tolist() == [[1, 1], [1, 1]]
    if filler is None:
        with pytest.raises(fmpt.BatchError, match=f"cannot hold pad={pad}.*pad=0"):
            predicted(1, 2)
    else:
        assert predicted(1, 2).tolist() == [[1, filler], [1, 1]]


def test_an_attention_mask_of_integers_is_padded_with_zeros():
    batches = [{"attention_mask": ones, "labels": ones} for ones in (torch.ones(1, 1).long(), torch.ones(1, 2).long())]
    got = fmpt.predict(start()[1], lambda model, batch: batch, batches)
    assert got["attention_mask"].tolist() == [[1, 0], [1, 1]] and got["labels"].tolist() == [[1, -100], [1, 1]]


def test_strings_that_a_loader_has_collated_are_rows():
    loader = DataLoader(list(zip(ROWS[:5], "abcde", strict=True)), 2)
    assert fmpt.predict(start()[1], lambda model, batch: (model(batch[0]), batch[1]), loader)[1] == list("abcde")
