"""With no keyword, models skip what they can, and give plain PyTorch's result."""

import copy
import functools

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import fmpt
from tests import alike, cuda, models
from tests.laws import drawn
from tests.oracle import obeys_law, same_bits
from tests.ranks import on
from tests.runtime.test_rows import llava_model
from tests.sweep.trial import distance, plain_gradient
from tests.transforms.amp.test_regions import t5

pytestmark = pytest.mark.usefixtures("always_pays")
ALL = {"padding", "prefixes", "whole blocks"}
TWELVE_HEADS = {"hidden_size": 48, "num_attention_heads": 12, "num_key_value_heads": 12, "head_dim": 4}
SIDES = "right", "middle", "left", "inside"
llama = functools.partial(models.llama, initializer_range=0.1)


def experts(**changes):
    if cuda.SIMULATED:  # transformers would choose by a real GPU's clocks
        changes["experts_implementation"] = "eager"
    return llama("Qwen3Moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16, **changes)


def adapted(**settings):
    return peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], **settings))


def checkpointed(is_reentrant, **changes):
    model = llama(**changes)
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    return model


def bert(dropout=0.0):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=models.VOCABULARY, **sizes, **rates))


MODELS = {
    "llama": (llama, ALL),
    "gpt2": (models.gpt2, ALL),
    "a window": (lambda: llama("Mistral", sliding_window=3), ALL),
    "eager attention": (lambda: llama("Gemma2", attn_implementation="eager"), {"padding", "prefixes"}),
    "a convolution": (lambda: llama("Lfm2", layer_types=["conv", "full_attention"]), ALL),
    "experts": (experts, ALL),
    "a router's loss": (lambda: experts(output_router_logits=True, router_aux_loss_coef=1.0), {"padding", "prefixes"}),
    "an adapter": (adapted, ALL),
    "checkpointing": (lambda: checkpointed(False), ALL),
    "reentrant checkpointing": (lambda: checkpointed(True), ALL),
    "checkpointed parts": (lambda: checkpointed(False, attn_implementation="eager"), {"padding", "prefixes"}),
    "an encoder": (bert, {"padding", "whole blocks"}),
    "a decoder": (t5, {"padding"}),
}


@pytest.mark.any_device
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("side", SIDES)
@pytest.mark.sweep(every=4)
def test_the_law_on_rows_that_begin_alike(name, side):
    make, savings = MODELS[name]
    batches = [alike.groups(side=side), alike.groups((3, 5, 2), (2, 6), side, seed=1)]
    step, _ = obeys_law(make, models.own_loss, batches, decay=0)
    if side == "right" or (side == "middle" and name != "a convolution"):  # which reads the padding on its left
        assert alike.savings(step) >= savings


@pytest.mark.parametrize("name", ["llama", "eager attention", "experts", "an adapter", "a convolution"])
def test_the_products_are_as_few_as_the_distinct_tokens(name):
    batch = alike.groups((8, 8), (2, 2, 2, 2), width=16)  # 26 of 128 positions, and the head takes them all
    assert alike.share_of_the_work(MODELS[name][0](), models.own_loss, batch) < 0.4


def in_a_layout(composition, batch):
    chosen = dict(composition)
    transforms = drawn.transforms(composition, ("amp", "clip"), fmpt.pipeline)
    keywords = {"amp": chosen.get("amp", [None])[0], "clip": chosen.get("clip", [None])[0]}
    with alike.always_pays():
        obeys_law(lambda: llama(**TWELVE_HEADS), models.own_loss, [batch] * 2, *transforms, decay=0, **keywords)


lengths = st.lists(st.integers(1, 6), min_size=1, max_size=3)


@pytest.mark.any_device
@settings(max_examples=settings.default.max_examples // (15 if torch.cuda.is_available() else 5))
@given(st.data(), st.integers(1, 4), lengths, lengths, st.sampled_from(SIDES))
def test_the_law_under_any_composition(data, ranks, prompts, answers, side):
    composition = data.draw(drawn.compositions(ranks, most_stages=2))
    on(ranks, in_a_layout, composition, alike.groups(prompts, answers, side))


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("ranks", "keywords"),
    [
        (2, {"zero": 3, "remat": True, "accum": 2}),
        (2, {"tp": 2, "amp": "bf16"}),
        (2, {"pp": 2, "accum": 2}),
        pytest.param(4, {"tp": 4, "tp_mode": "2d"}, marks=pytest.mark.long),
        (2, {"zero": 2, "amp": "fp16"}),
    ],
    ids=str,
)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.sweep(every=4)
def test_every_layout_skips(ranks, keywords, attention):
    def run():
        make = functools.partial(llama, attn_implementation=attention, num_key_value_heads=4)
        batches = [alike.groups((6, 4, 5, 3), seed=seed) for seed in range(2)]
        with alike.always_pays():
            return alike.savings(obeys_law(make, models.own_loss, batches, decay=0, **keywords)[0])

    for savings in on(ranks, run):
        assert savings == ALL - {"whole blocks" * (attention == "eager")}


def test_a_reference_skips_too():
    def loss_fn(model, batch, reference):
        def of_answers(model):
            logits = model(batch["input_ids"], batch["attention_mask"]).logits
            return F.cross_entropy(logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:], reduction="none").sum(1)

        with torch.no_grad():
            theirs = of_answers(reference)
        return F.softplus(of_answers(model) - theirs).mean()

    model, reference, batch = llama(), llama(), alike.groups((8, 8), (2, 2, 2, 2), width=16)
    step = fmpt.build_step(loss_fn)
    got = step.gradients(step.init(model), batch, step.init(reference)).values
    assert distance(got, plain_gradient(model, [batch], functools.partial(loss_fn, reference=reference))) < 1e-5
    assert alike.share_of_the_work(model, loss_fn, batch, reference) < 0.35


@pytest.mark.parametrize("is_one_image", [True, False])
@pytest.mark.parametrize("is_blank", [True, False])
def test_rows_share_what_follows_an_image_only_if_it_is_the_same(is_one_image, is_blank):
    model = llava_model()
    if is_blank:
        torch.nn.init.zeros_(model.model.multi_modal_projector.linear_2.weight)
    vision = model.config.vision_config
    patches = (vision.image_size // vision.patch_size) ** 2
    batch = alike.groups((patches + 3,), (4, 1, 2), words=40)
    batch["input_ids"][batch["input_ids"] == model.config.image_token_id] += 1
    batch["input_ids"][:, 1 : patches + 1] = model.config.image_token_id
    images = torch.randn(3, 3, vision.image_size, vision.image_size)
    batch["pixel_values"] = images[[0, 0, 0]] if is_one_image else images
    step, _ = obeys_law(lambda: copy.deepcopy(model), models.own_loss, [batch], decay=0)
    assert alike.savings(step) == ALL - {"prefixes" * (not is_one_image)}


@pytest.mark.parametrize("make", [lambda: models.gpt2(0.3), lambda: bert(0.3), lambda: adapted(lora_dropout=0.3)])
@pytest.mark.parametrize("remat", [False, True])
def test_dropout_draws_what_the_rows_would_and_is_not_shared(make, remat):
    model, found = make(), []
    for unpad in (False, None):
        step = fmpt.build_step(models.own_loss, unpad=unpad, remat=remat)
        found.append(step.gradients(step.init(model), alike.groups()).values)
    assert distance(*found) < 1e-5 and alike.savings(step) == {"padding", "whole blocks"}


def test_the_first_call_gives_the_bits_of_any_later_one():
    step, batch = fmpt.build_step(models.own_loss, accum=2), alike.groups()
    state = step.init(llama())
    first, _ = step(state, batch)
    step(first, alike.groups(side="middle", seed=1))
    assert same_bits(first, step(state, batch)[0]) and alike.savings(step) == ALL


def test_the_caller_gets_hidden_states_and_a_cache_for_the_rows():
    def loss_fn(model, batch):
        ids, mask = batch["input_ids"], batch["attention_mask"]
        first = model(ids, mask, use_cache=True)
        second = model(ids[:, :2], F.pad(mask, (0, 2), value=1), cache=first.cache, output_hidden_states=True)
        return second.logits.square().mean() + second.hidden_states[1].mean()

    assert alike.savings(obeys_law(llama, loss_fn, [alike.groups()], decay=0)[0]) == ALL


def test_apply_shares_prefixes_and_gives_every_position():
    model, batch = llama(), alike.groups((8, 8), (2, 2, 2, 2))
    del batch["labels"]
    state = fmpt.build_step(models.own_loss).init(model)
    logits = fmpt.apply(state, lambda model: model(**batch).logits)
    torch.testing.assert_close(logits, model(**batch).logits)
    with alike.Products() as ours:
        fmpt.apply(state, lambda model: model(**batch).logits)
    with alike.Products() as plain:
        model(**batch)
    assert ours.count < 0.6 * plain.count
    batch = alike.groups((5, 3), (1, 1), "left")
    options = {"attention_mask": batch["attention_mask"], "max_new_tokens": 4, "do_sample": False}
    got = fmpt.apply(state, lambda model: model.generate(batch["input_ids"], **options))
    assert torch.equal(got, model.eval().generate(batch["input_ids"], **options))


def test_evaluation_skips():
    model, batch = llama(), alike.groups()
    step = fmpt.build_step(models.own_loss)
    torch.testing.assert_close(step.evaluate(step.init(model), batch).loss, models.own_loss(model, batch).detach())
    assert alike.savings(step) == ALL


@pytest.mark.parametrize("name", ["llama", pytest.param("eager attention", marks=pytest.mark.long)])
def test_a_compiled_block_needs_no_new_graph_for_new_batches(name):
    torch._dynamo.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    batches = [alike.groups((3 + seed, 4), (5, 1, 2 + seed), seed=seed) for seed in range(5)]
    make = functools.partial(llama, attn_implementation="eager" if "eager" in name else "sdpa", use_cache=False)
    with torch.compiler.set_stance(force_backend="aot_eager"):
        step, state = obeys_law(make, models.own_loss, batches[:3], compile=True, decay=0)
        graphs = counters["stats"]["unique_graphs"]
        for batch in batches[3:]:
            step(state, batch)
    assert counters["stats"]["unique_graphs"] == graphs <= 4 and not counters["graph_break"]
    assert alike.savings(step) == (ALL if name == "llama" else set()) and "shares no prefixes" not in repr(step)
