"""A piece of a batch is what the collator would have made of those examples alone."""

import collections
import dataclasses
import itertools

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import default_collate
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

import fmpt
from fmpt.runtime.rows import Uncuttable, cut, join, rows, take
from fmpt.runtime.rows.leaves import leaves, map_leaves
from tests import cuda, models
from tests.oracle import law_on, obeys_law

Pair = collections.namedtuple("Pair", ["x", "n"])
PICTURES = [Image.new("L", (2, 2), color) for color in range(7)]
IMAGE, VIDEO, START, END = 3, 4, 5, 6
# Each row's images and videos, as frames x height x width. As many images as rows, and not one to a row.
GRIDS = [[(1, 4, 4), (1, 2, 6)], [], [(1, 4, 2), (2, 2, 4)], [(1, 6, 4), (1, 4, 4)], [(3, 2, 2)], [(1, 2, 4)]]
IMAGES = [2, 0, 1, 0, 0, 3]


@dataclasses.dataclass
class Sample:
    x: torch.Tensor
    n: list


def values(row, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(row))


def stacked(at, *shape):
    return torch.stack([values(row, *shape) for row in at])


def words(row, length):
    return torch.randint(7, models.VOCABULARY, (length,), generator=torch.Generator().manual_seed(row)).tolist()


def target(row):
    return {"boxes": values(row, row % 4, 4), "labels": torch.arange(row % 4), "image_id": row}


def padded(texts):
    ids = torch.tensor([text + [0] * (28 - len(text)) for text in texts])
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids < 7, -100)}


def flattened(at, kind="pt"):
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    return collator([{"input_ids": words(row, 2 + row * 3 % 5)} for row in at], kind)


def flat(at):
    offsets = [0, *itertools.accumulate(row + 1 for row in at)]
    x = torch.cat([values(row, row + 1, 8) for row in at])
    return {"x": x, "cu_seqlens": torch.tensor(offsets), "max_seqlen": max(at) + 1, "y": stacked(at), "n": list(at)}


def qwen(at, without=()):
    texts = []
    grids = {IMAGE: [], VIDEO: []}
    patches = {IMAGE: [], VIDEO: []}
    for row in at:
        text = words(row, 2)
        for grid in GRIDS[row]:
            token = VIDEO if grid[0] > 1 else IMAGE
            text += [START, *[token] * (np.prod(grid) // 4), END]
            grids[token].append(grid)
            patches[token].append(values(row, np.prod(grid), 24))
        texts.append(text + words(row + 9, 3))
    batch = padded(texts)
    batch["mm_token_type_ids"] = (batch["input_ids"] == IMAGE) + 2 * (batch["input_ids"] == VIDEO)
    for token, pixels, grid in (IMAGE, "pixel_values", "image"), (VIDEO, "pixel_values_videos", "video"):
        batch[pixels] = torch.cat(patches[token]) if grids[token] else None
        batch[f"{grid}_grid_thw"] = torch.tensor(grids[token]) if grids[token] else None
    return {name: value for name, value in batch.items() if name not in without}


def qwen_packed(at):
    batch = qwen(at)
    mask = batch.pop("attention_mask").bool()
    batch |= {name: batch[name][mask][None] for name in ("input_ids", "labels", "mm_token_type_ids")}
    batch["position_ids"] = torch.stack([batch["input_ids"] + axis for axis in range(4)])
    return batch | {"cu_seq_lens_q": torch.tensor([0, *mask.sum(1).cumsum(0)])}


def llava(at):
    texts = [words(row, 2) + [IMAGE] * 4 * IMAGES[row] + words(row + 9, 3) for row in at]
    pixels = torch.cat([values(row, IMAGES[row], 3, 8, 8) for row in at])
    return padded(texts) | {"pixel_values": pixels if len(pixels) else None}


def counted(at):
    batch = llava(at)
    sizes = [[row, 8] for row in at for _ in range(IMAGES[row])]
    return {"pixel_values": batch["pixel_values"], "image_sizes": sizes or None, "num_images": [IMAGES[i] for i in at]}


def with_mrope(at):
    batch = padded([words(row, 5) for row in at])
    return batch | {"position_ids": torch.stack([batch["input_ids"] + axis for axis in range(3)])}


COLLATORS = {
    "numbers": lambda at: {"x": stacked(at, 8), "n": list(at), "also": tuple(at), "constant": [1] * 9},
    "objects": lambda at: {"x": stacked(at), "images": [PICTURES[i] for i in at], "ids": [i % 2 or None for i in at]},
    "class names": lambda at: {"x": stacked(at), "text": [str(i) for i in at], "classes": list("abcdefgh")},
    "ragged": lambda at: {"y": stacked(at), "x": [values(i, i + 1, 8) if i != 1 else None for i in at]},
    "nested": lambda at: {"y": stacked(at), "spans": [[[i, 1]] * i for i in at], "sizes": [(i, 4) for i in at]},
    "chats": lambda at: {"y": stacked(at), "chats": [[{"role": "user", "content": str(i)}] * 2 for i in at]},
    "detection": lambda at: (tuple(values(i, 3, 4 + i, 5) for i in at), tuple(map(target, at))),
    "stacked detection": lambda at: [stacked(at, 3, 4, 4), [target(i) for i in at]],
    "only lists": lambda at: {"text": [str(i) for i in at], "n": list(at)},
    "two lists": lambda at: [[str(i) for i in at], list(at)],
    "tuple": lambda at: (stacked(at, 8), stacked(at, 8) + 1),
    "list": lambda at: [stacked(at, 8), stacked(at, 8) + 1],
    "inner fields": lambda at: default_collate([((values(i, 8), i), values(i)) for i in at]),
    "two encodings": lambda at: [padded([words(i, 3) for i in at]), padded([words(i, 4) for i in at])],
    "records": lambda at: Pair(Sample(stacked(at, 8), list(at)), list(at)),
    "examples": lambda at: [{"x": values(i, 8), "y": i} for i in at],
    "pairs": lambda at: [(values(i, 2, 8), i) for i in at],
    "sequences": lambda at: [values(i, i + 1, 8) for i in at],
    "flattened": flattened,
    "flattened arrays": lambda at: flattened(at, "np"),
    "flat": flat,
    "mrope": with_mrope,
    "qwen": qwen,
    "qwen by ids": lambda at: qwen(at, without=["mm_token_type_ids"]),
    "qwen packed": qwen_packed,
    "two sides": lambda at: {"chosen": qwen(at), "rejected": llava(at)},
    "llava": llava,
    "counted images": counted,
    "captions": lambda at: padded([words(i, 2 + 4 * i) for i in at]) | {"pixel_values": stacked(at, 3, 4, 4)},
    "padded images": lambda at: llava(at) | {"pixel_values": stacked(at, 3, 3, 4, 4)},
}


def described(batch):
    return [(path, leaf.tolist() if hasattr(leaf, "tolist") else leaf) for path, leaf in leaves(batch)]


@pytest.mark.parametrize("name", COLLATORS)
def test_a_piece_is_the_batch_of_its_examples(name):
    collate = COLLATORS[name]
    for count, parts in (2, 2), (3, 2), (4, 3), (6, 2), (6, 7):
        batch = collate(range(count))
        assert rows(batch) == count
        assert rows(take(batch, 1, 1)) == 0
        assert described(take(batch, 1, 99)) == described(collate(range(1, count)))
        for piece, own in zip(cut(batch, parts, range(parts)), np.array_split(range(count), parts), strict=True):
            assert rows(piece) == len(own)
            if len(own):
                assert described(piece) == described(collate(own.tolist()))
                assert described(cut(piece, len(own) + 1, [0])) == described([collate(own[:1].tolist())])


@pytest.mark.parametrize("padding_free", [True, False])
def test_trls_packed_rows_are_shared_out_though_their_offsets_are_padded(padding_free):
    collator = DataCollatorForLanguageModeling(0, padding_free=padding_free)
    examples = [{"input_ids": words(row, 6), "seq_lengths": [row + 1, 5 - row]} for row in range(4)]
    batch = collator(examples)
    pieces = cut(batch, 2, range(2))
    assert sum(map(rows, pieces)) == rows(batch)
    for piece, own in zip(pieces, [examples[:2], examples[2:]], strict=True):
        want = collator(own)
        for name in "cu_seq_lens_q", "cu_seq_lens_k":
            assert piece.pop(name).unique().tolist() == want.pop(name).unique().tolist()
        assert described(piece) == described(want)


@pytest.mark.parametrize(
    ("batch", "cause"),
    [
        ({"y": torch.ones(2), "boxes": [torch.ones(2, 4), torch.ones(2, 4)]}, "either could be"),
        ((torch.ones(4, 8), torch.ones(6, 8)), "disagree on rows"),
        ({"text": list("abcd"), "classes": list("xyz")}, "disagree on rows"),
        ((pack_sequence([torch.ones(2), torch.ones(1)]), torch.ones(2)), "PackedSequence"),
        (flattened(range(3)) | {"cu_seq_lens_k": torch.tensor([0, 1, 2, 3])}, "differ"),
        (flattened(range(3)) | {"attention_mask": torch.ones(1, 1, 10, 10)}, "disagree on rows"),
        (llava(range(3)) | {"pixel_values": torch.ones(5, 3, 8, 8)}, "to which row"),
        (qwen(range(3)) | {"pixel_values": torch.ones(5, 24)}, "does not count the patches"),
    ],
)
def test_what_the_batch_does_not_show_is_not_guessed(batch, cause):
    with pytest.raises(Uncuttable, match=f"cannot be cut into 2: .*{cause}") as caught:
        cut(batch, 2, [0])
    assert cause in caught.value.cause and rows(batch) > 0


@pytest.mark.parametrize("name", COLLATORS)
def test_joined_pieces_are_the_batch_of_their_examples(name):
    collate = COLLATORS[name]
    batch = collate(range(6))
    for parts in 2, 4, 7:
        assert described(join(cut(batch, parts, range(parts)))) == described(batch)
    for at in [0, 5], [0, 0], [1, 1], [1, 2], [5, 1, 3]:
        joined = join([take(batch, row, row + 1) for row in at])
        assert described(joined) == described(collate(at))
        assert rows(joined) == len(at)
    assert described(join([collate([1, 2]), collate([3, 4, 5])])) == described(collate(range(1, 6)))


@pytest.mark.parametrize("padding_free", [True, False])
def test_trls_packed_rows_are_joined_as_they_were(padding_free):
    collator = DataCollatorForLanguageModeling(0, padding_free=padding_free)
    batch = collator([{"input_ids": words(row, 6), "seq_lengths": [row + 1, 5 - row]} for row in range(4)])
    for parts in 2, 3:
        joined = join(cut(batch, parts, range(parts)))
        want = dict(batch)
        for name in "cu_seq_lens_q", "cu_seq_lens_k":  # a cut may drop the empty documents with which they are padded
            assert joined.pop(name).unique_consecutive().tolist() == want.pop(name).unique().tolist()
        assert described(joined) == described(want)


def test_pieces_decide_together_what_one_alone_does_not_show():
    def collate(at):
        lengths = [row + 1 for row in at]
        ids = torch.cat([torch.full((1, length), length) for length in lengths], 1)
        batch = {"input_ids": ids, "cu_seqlens": [0, *itertools.accumulate(lengths)], "y": stacked(at, 3)}
        constants = {"size": [4, 4], "scale": torch.tensor(2.0), "picture": Image.new("L", (2, 2))}
        return batch | constants | {"boxes": [values(row, row + 1, 4) for row in at]}

    # Row 0 has one box, row 2 as many tokens as `y` has features, and the last piece as many rows as `size` members.
    assert described(join([collate([0]), collate([2]), collate([1, 3])])) == described(collate([0, 2, 1, 3]))


X = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("pieces", "cause"),
    [
        ([], "no pieces"),
        ([{"x": X}, {"x": X, "y": X}], r"only some .* batch\['y'\]"),
        ([{"x": X, "n": 1}, {"x": X, "m": 1}], r"only some .* batch\['m'\]"),
        ([(X, X), (X,)], "2 and 1 members"),
        ([(X,), {"x": X}], "types tuple and dict"),
        ([{"x": X}, {"x": X.numpy()}], "types Tensor and ndarray"),
        ([{"x": X, "y": X}, {"x": X, "y": None}], "types Tensor and NoneType"),
        ([(X,), (X[:, :2],)], r"shapes \(2, 3\) and \(2, 2\)"),
        ([(X, X[0, 0]), (X, X[:, 0])], "shapes"),
        ([X, X.double()], "dtypes"),
        ([X.numpy(), X.long().numpy()], "dtypes"),
        ([(X,), (X.to("meta"),)], "on cpu and meta"),
        ([(X, 1), (X, 2)], r"differ in batch\[1\]"),
        ([(X, torch.tensor(1)), (X, torch.tensor(2))], "differ in"),
        ([(X, object()), (X, object())], "differ in"),
        ([{"x": X, "classes": list("abc")}, {"x": X, "classes": list("abd")}], "differ in"),
        ([(X, X[:1]), (X[:1], X)], "disagree on rows"),
        ([flat([1, 2]), flat([1, 2]) | {"cu_seqlens": None, "x": X}], "only some .* packed"),
        ([COLLATORS["captions"]([0]), COLLATORS["captions"]([1]) | {"pixel_values": None}], "to which row"),
    ],
)
def test_pieces_that_do_not_fit_are_not_joined(pieces, cause):
    with pytest.raises(Uncuttable, match=cause):
        join(pieces)


def test_check_joins_packed_microbatches_and_refuses_those_that_do_not_fit():
    step = fmpt.build_step(own_loss, weight=fmpt.count_tokens)
    assert fmpt.check(step, models.llama(), fmpt.Microbatches([flattened([0, 1]), flattened([2])])).ok
    with pytest.raises(fmpt.ConfigError, match=r"must join .*shapes \(2, 3\) and \(2, 2\)"):
        fmpt.check(step, models.llama(), fmpt.Microbatches([{"input_ids": X}, {"input_ids": X[:, :2]}]))


def text_config():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return sizes | {"num_key_value_heads": 2, "vocab_size": models.VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}


def qwen_model():
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2, "patch_size": 2}
    tokens = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": START}
    text = text_config() | {"rope_parameters": rope}
    config = transformers.Qwen2VLConfig(text_config=text, vision_config=vision, vision_end_token_id=END, **tokens)
    return transformers.Qwen2VLForConditionalGeneration(config)


def llava_model():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(image_size=8, patch_size=4, **sizes)
    text = transformers.LlamaConfig(**text_config())
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=text, image_token_index=IMAGE, vision_feature_layer=-1
    )
    return transformers.LlavaForConditionalGeneration(config)


def own_loss(model, batch):
    return model(**batch, use_cache=False).loss


@pytest.mark.parametrize(
    ("make", "collate", "ranks", "settings"),
    [
        (qwen_model, qwen, 1, {"accum": 4}),
        (qwen_model, qwen, 2, {"accum": 3, "zero": 3}),
        (llava_model, llava, 1, {"accum": 3, "unpad": True}),
        (models.llama, flattened, 2, {"accum": 2, "zero": 2}),
    ],
)
def test_real_models_get_the_whole_batchs_result(make, collate, ranks, settings):
    law_on(ranks, make, own_loss, [collate(range(6))], weight=fmpt.count_tokens, decay=0, **settings)


def test_unpad_leaves_each_member_of_a_list_with_its_row():
    def loss_fn(model, batch):
        logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits[:, 0, :4]
        return torch.stack(
            [(row - boxes).square().mean() for row, boxes in zip(logits, batch["boxes"], strict=True)]
        ).mean()

    batch = padded([words(row, length) for row, length in enumerate([9, 2, 3, 8, 2, 7])])
    del batch["labels"]
    obeys_law(models.llama, loss_fn, [batch | {"boxes": list(stacked(range(6), 2, 4))}], accum=3, unpad=True)


@pytest.mark.gpu(simulated=True)
@pytest.mark.parametrize(("name", "waits"), [("two sides", 1), ("qwen packed", 1), ("flattened", 1), ("mrope", 0)])
def test_a_cut_waits_for_the_device_at_most_once(name, waits):
    on_host = COLLATORS[name](range(6))
    batch = map_leaves(lambda _, leaf: leaf.cuda() if torch.is_tensor(leaf) else leaf, on_host)
    before = cuda.simulated.counters.waits
    pieces = cut(batch, 3, range(3))
    assert list(map(rows, pieces)) == [2, 2, 2]
    assert cuda.simulated.counters.waits - before == waits
    assert described(pieces) == described(cut(on_host, 3, range(3)))
