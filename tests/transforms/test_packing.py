"""Packed rows give what their documents give apart."""

import copy
import functools
import inspect

import cloudpickle
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import fmpt
from fmpt.transforms.packing.arguments import Arguments
from fmpt.transforms.packing.documents import find_documents
from tests import models, oracle
from tests.models import own_loss
from tests.transforms.packed import logits_apart, loss_apart, pack, spans

pytestmark = pytest.mark.filterwarnings("ignore:The model is in eval mode")
ROWS = [[5, 4, 3], [2, 10], [12], [1, 1, 7, 3]]
RAGGED = [[5, 4], [2, 10], [7], [1, 6, 3]]


def llama():
    return models.llama(initializer_range=0.2)


def hybrid():
    """Its convolution runs across the borders of documents."""
    return models.llama("Lfm2", layer_types=["conv", "full_attention"], initializer_range=0.2)


def bloom():
    """Its head takes `position_ids` and drops them."""
    config = transformers.BloomConfig(vocab_size=67, hidden_size=32, n_layer=2, n_head=4, initializer_range=0.2)
    return transformers.BloomForCausalLM(config)


def bert():
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
    return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=67, initializer_range=0.2, **sizes)).eval()


def with_offsets(batch):
    lengths = torch.tensor([len(places) for _, places in spans(batch)])
    offsets = F.pad(lengths.cumsum(0), (1, 0)).int()
    numbers = torch.arange(len(lengths)).repeat_interleave(lengths).view_as(batch["input_ids"]).int()
    longest = dict.fromkeys(["max_length_q", "max_length_k"], int(lengths.max()))
    return batch | {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "seq_idx": numbers, **longest}


def report(step):
    return " ".join(str(step).split())


def applied(model, function, *args, **kwargs):
    return fmpt.apply(fmpt.build_step(own_loss).init(model), function, *args, **kwargs)


def outputs(model, batch):
    return model(**batch)


BATCHES = {
    "rows": pack(ROWS),
    "a mask of ones": pack(ROWS, width=12),
    "padded": pack(RAGGED, width=12),
    "padded on the left": pack(RAGGED, width=12, left=True),
    "from the middle": pack(ROWS, first=4),
    "with offsets": with_offsets(pack([[5, 4, 3, 2]])),
}


@pytest.mark.any_device
@pytest.mark.parametrize("make", [llama, hybrid, bloom, models.gpt2])
def test_each_kind_of_packed_batch_trains_as_its_documents(make):
    oracle.obeys_law(make, own_loss, list(BATCHES.values()), whole_loss=loss_apart, lr=0.01)


@pytest.mark.parametrize("make", [llama, hybrid, bloom])
def test_plain_pytorch_leaks_on_these_models(make):
    model = make()
    assert not torch.allclose(model(**BATCHES["rows"]).logits, logits_apart(model, BATCHES["rows"]), atol=0.01)


@pytest.mark.parametrize("make", [llama, hybrid])
@pytest.mark.parametrize(
    ("ranks", "keywords"),
    [
        (1, {"accum": 2, "remat": True}),
        (1, {"amp": "bf16", "fuse": True}),
        (2, {"zero": 3}),
        (2, {"tp": 2}),
        (2, {"pp": 2, "accum": 2}),
        pytest.param(1, {"compile": True}, marks=pytest.mark.long),
    ],
    ids=str,
)
@pytest.mark.sweep(every=2)
def test_under_each_layout(make, ranks, keywords):
    flat = with_offsets(pack([[5, 4, 3, 2, 6, 2, 3, 4]]))
    batches = [BATCHES["rows"], flat, BATCHES["padded"], pack([[12], [12], [5, 7], [3, 9]])]
    oracle.law_on(ranks, make, own_loss, batches, whole_loss=loss_apart, lr=0.01, **keywords)


@pytest.mark.parametrize("make", [llama, hybrid])
def test_evaluation_and_a_reference_state(make):
    def loss_fn(model, batch, reference):
        return model(**batch).loss, {"reference": reference(**batch).loss}

    model, reference, batch = llama(), make(), BATCHES["padded"]
    step = fmpt.build_step(loss_fn, unpad=False)
    found = step.evaluate(step.init(model), batch, fmpt.build_step(own_loss).init(reference))
    torch.testing.assert_close(found.loss, loss_apart(model, batch))
    torch.testing.assert_close(found.aux["reference"], loss_apart(reference, batch))


def test_a_model_that_keeps_documents_apart_gives_the_same_bits_in_the_same_rows():
    model, batch = llama().eval(), BATCHES["rows"] | {"use_cache": False}
    assert torch.equal(applied(model, outputs, batch).logits, model(**batch).logits)
    step = fmpt.build_step(own_loss)
    state = step.init(model)
    step(state, models.text()[0])
    assert "pack" not in report(step)
    step(state, BATCHES["rows"])
    assert "LlamaModel keeps packed documents apart by itself" in report(step)


def test_a_mixer_that_starts_at_zero_is_found_and_earlier_calls_change_nothing(tmp_path):
    def make():
        model = hybrid()
        nn.init.zeros_(model.model.layers[0].conv.out_proj.weight)
        return model

    step, state = oracle.obeys_law(make, own_loss, [BATCHES["rows"]] * 2, whole_loss=loss_apart)
    assert "Lfm2Model runs each packed document in a padded row of its own" in report(step)
    fmpt.save(state, tmp_path)
    fresh = cloudpickle.loads(cloudpickle.dumps(step))
    restored = fmpt.load(tmp_path, fresh.init(make()))
    assert oracle.same_bits(fresh(restored, BATCHES["rows"])[0].master, step(state, BATCHES["rows"])[0].master)


def test_the_probe_draws_none_of_a_steps_random_numbers():
    step = fmpt.build_step(own_loss)
    state = step.init(models.gpt2(dropout=0.3))
    assert torch.equal(step(state, BATCHES["rows"])[1].loss, step(state, BATCHES["rows"])[1].loss)


@pytest.mark.parametrize("make", [llama, hybrid])
def test_a_label_at_a_documents_first_token_counts(make):
    model, batch = make(), pack(ROWS)
    batch["labels"] = batch["input_ids"]
    torch.testing.assert_close(applied(model, outputs, batch).loss, loss_apart(model, batch))


def test_hidden_states_and_attention_weights_come_back_packed():
    model, batch = bloom().eval(), pack([[5, 4]], width=10)
    flags = {"output_hidden_states": True, "output_attentions": True}
    got = applied(model, outputs, batch | flags)
    alone = model(batch["input_ids"][:, 5:9], **flags)
    torch.testing.assert_close(got.hidden_states[1][:, 5:9], alone.hidden_states[1])
    torch.testing.assert_close(got.attentions[1][:, :, 5:9], F.pad(alone.attentions[1], (5, 1)))


def test_a_routers_logits_come_back_packed():
    model = models.llama("Mixtral", num_local_experts=4).eval()
    batch = pack([[5, 4]])
    batch["position_ids"][0, 7:] += 3  # the model would take this for a third document
    got = applied(model, outputs, batch | {"output_router_logits": True})
    alone = model(batch["input_ids"][:, 5:], torch.ones(1, 4), batch["position_ids"][:, 5:], output_router_logits=True)
    torch.testing.assert_close(got.router_logits[1][5:], alone.router_logits[1])


@pytest.mark.parametrize("axes", [3, 4])
def test_documents_with_images_and_mrope(axes):
    text = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 67}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 1}
    text |= {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}, "initializer_range": 0.2}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2}
    config = transformers.Qwen2VLConfig(text_config=text, vision_config=vision, image_token_id=3)
    model = transformers.Qwen2VLForConditionalGeneration(config).eval()
    positions = torch.tensor([[0, 1, 2, 3, 4, 5], [0, 1, 1, 1, 1, 3], [0, 1, 1, 2, 2, 3], [0, 1, 2, 1, 2, 3]])
    documents = []
    for word in (7, 9):
        image = {"pixel_values": torch.randn(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])}
        ids = torch.tensor([[word, 3, 3, 3, 3, word + 1]])
        documents.append({"input_ids": ids, "position_ids": positions[-axes:, None], **image})
    along = {"input_ids": 1, "position_ids": 2, "pixel_values": 0, "image_grid_thw": 0}
    batch = {key: torch.cat([each[key] for each in documents], dim) for key, dim in along.items()}
    wanted = torch.cat([model(**each).logits for each in documents], 1)
    torch.testing.assert_close(applied(model, outputs, batch).logits, wanted)


@pytest.mark.parametrize(
    ("positions", "mask", "starts"),
    [
        ([0, 0, 0, 1, 2], [0, 0, 1, 1, 1], None),
        ([1, 1, 0, 1, 2], [0, 0, 1, 1, 1], None),
        ([0, 1, 1, 2, 3], [1, 1, 0, 1, 1], None),
        ([0, 1, 2, 0, 0], [1, 1, 1, 0, 0], None),
        ([0, 1, 2, 0, 0], None, None),
        ([0, 1, 2, 1, 1], None, None),
        ([0, 1, 2, 2, 2], None, None),
        ([0, 0, 0, 0, 0], None, None),
        ([0, 1, 1, 1, 2], None, None),
        ([0, 1, 7, 8, 9], None, None),
        ([[0, 0, 0, 0, 2], [0, 0, 1, 1, 2], [0, 1, 0, 1, 2]], None, None),
        ([[0, 1, 2, 3, 2], [0, 1, 1, 1, 2], [0, 1, 1, 1, 2]], None, None),
        ([0, 1, 2, 3, 0], None, [0, 4]),
        ([0, 1, 0, 0, 1], None, [0, 2, 3]),
        ([5, 6, 0, 1, 2], None, [0, 2]),
        ([2, 3, 2, 2, 3], None, [0, 2, 3]),
        ([0, 1, 0, 0, 1], [1, 1, 0, 1, 1], [0, 3]),
    ],
    ids=str,
)
def test_what_counts_as_a_restart(positions, mask, starts):
    values = {"input_ids": torch.ones(1, 5).long(), "position_ids": torch.tensor(positions).unsqueeze(-2)}
    documents = find_documents(Arguments(values | {"attention_mask": mask and torch.tensor([mask])}, ()))
    assert (documents and documents.starts[0].nonzero()[0].tolist()) == starts


def test_offsets_alone_make_documents():
    model, batch = hybrid(), BATCHES["with offsets"]
    for kept in ("cu_seq_lens_q", "seq_idx"):
        got = applied(model, outputs, {"input_ids": batch["input_ids"], kept: batch[kept]})
        torch.testing.assert_close(got.logits, logits_apart(model, batch))


def test_a_mask_of_the_users_and_generation_are_left_alone():
    model = llama().eval()
    batch = BATCHES["rows"] | {"attention_mask": torch.ones(4, 1, 12, 12, dtype=torch.bool).tril()}
    assert torch.equal(applied(model, outputs, batch).logits, model(**batch).logits)
    assert applied(model, lambda own: inspect.signature(own.forward)) == inspect.signature(model.forward)
    prompts = pack([[3], [6]], width=6, left=True)

    def generate(own):
        return own.generate(prompts["input_ids"], attention_mask=prompts["attention_mask"], max_new_tokens=3)

    assert torch.equal(applied(model, generate), generate(model))


def test_an_encoder_keeps_documents_apart_but_not_the_segments_of_a_pair():
    model, batch = bert(), pack([[5, 4]])
    torch.testing.assert_close(applied(model, outputs, batch).logits, logits_apart(model, batch))
    pair = batch | {"token_type_ids": torch.tensor([[0] * 5 + [1] * 4])}
    assert torch.equal(applied(model, outputs, pair).logits, model(**pair).logits)


class Recurrent(nn.Module):
    """A model of the user's own, which knows nothing of documents."""

    def __init__(self, bidirectional=False):
        super().__init__()
        self.words = nn.Embedding(67, 8)
        self.places = nn.Embedding(16, 8)
        self.mixer = nn.GRU(8, 8, batch_first=True, bidirectional=bidirectional)

    def forward(self, ids, position_ids, pooled=False):
        states, _ = self.mixer(self.words(ids) + self.places(position_ids))
        return states.mean() if pooled else states


def test_a_model_of_the_users_own():
    model, batch = Recurrent(), pack([[5, 4]])
    ids, positions = batch["input_ids"], batch["position_ids"]
    wanted = torch.cat([model(ids[:, :5], positions[:, :5]), model(ids[:, 5:], positions[:, 5:])], 1)
    torch.testing.assert_close(applied(model, lambda own: own(ids, positions)), wanted)
    with pytest.raises(fmpt.BatchError, match="has no value for each token"):
        applied(model, lambda own: own(ids, positions, pooled=True))
    off = fmpt.build_step(own_loss, fmpt.Transform("packing")).init(model)
    assert torch.equal(fmpt.apply(off, lambda own: own(ids, positions)).cpu(), model(ids, positions))


def test_all_ranks_refuse_a_model_that_reads_padding():
    def run():
        step = fmpt.build_step(lambda model, batch: model(batch["input_ids"], batch["position_ids"]).mean(), zero=3)
        state = step.init(Recurrent(bidirectional=True))
        with pytest.raises(fmpt.Error, match=r"padding changes its results.*a row of its own"):
            step(state, step.shard(pack([[9], [5, 4]])))

    oracle.on(2, run)


def test_training_on_from_a_cache_is_refused():
    def loss_fn(model, batch):
        cache = model(batch["input_ids"][:, :2], use_cache=True).cache
        return model(**batch, cache=cache).loss

    step = fmpt.build_step(loss_fn)
    with pytest.raises(fmpt.BatchError, match="would go on from the tokens in `cache`"):
        step(step.init(llama()), BATCHES["rows"])


@pytest.mark.parametrize("make", [llama, hybrid])
def test_an_attached_model(make):
    model = make()
    plain = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    attached = fmpt.attach(model, optimizer)
    attached.backward(functools.partial(own_loss, model), BATCHES["padded"])
    optimizer.step()
    attached.detach()
    oracle.plain(plain, loss_apart, [BATCHES["padded"]], functools.partial(torch.optim.SGD, lr=0.1))
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), check_device=False)
    assert "forward" not in vars(model.model)


def test_predict():
    model, batch = hybrid(), BATCHES["rows"]
    state = fmpt.build_step(own_loss).init(model)
    got = fmpt.predict(state, lambda own, rows: own(**rows).logits, [batch])
    torch.testing.assert_close(got, logits_apart(model, batch))


def test_a_quantised_model_with_adapters_and_its_own_checkpointing():
    model = llama()
    model.activation_checkpointing_enable()
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM"))
    step = fmpt.build_step(own_loss, quantize="nf4")
    state = step.init(model)
    _, metrics = step(state, BATCHES["padded"])
    torch.testing.assert_close(metrics.loss, fmpt.apply(state, loss_apart, BATCHES["padded"]))
    assert "by itself" in report(step)


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_virtual_tokens_are_refused(kind):
    step = fmpt.build_step(own_loss)
    state = step.init(peft.get_peft_model(llama(), kind(task_type="CAUSAL_LM", num_virtual_tokens=2)))
    for call in (step, step.evaluate):
        with pytest.raises(fmpt.BatchError, match="cannot keep those apart"):
            call(state, BATCHES["a mask of ones"])


def test_large_weights_are_made_up_from_one_pool():
    model = models.llama("Mixtral", hidden_size=128, intermediate_size=256, num_local_experts=4, vocab_size=600)
    step = fmpt.build_step(own_loss)
    torch.testing.assert_close(
        step.evaluate(step.init(model), BATCHES["rows"]).loss, loss_apart(model, BATCHES["rows"])
    )
    assert "by itself" in report(step)


@pytest.mark.long
def test_a_compile_of_the_users_own_is_not_repeated_in_each_step():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    step = fmpt.build_step(lambda model, batch: torch.compile(model, backend=backend, fullgraph=True)(**batch).loss)
    state = step.init(models.llama(num_hidden_layers=1))
    for batch in models.text(2):
        state, _ = step(state, batch)
    assert len(graphs) == 1


@pytest.mark.parametrize(("make", "route"), [(llama, "by itself"), (hybrid, "they would affect each other")])
def test_a_model_whose_kernels_take_only_16_bits_is_tried_in_those(make, route):
    def require_16_bits(module, args, output):
        assert output.dtype == torch.bfloat16

    model = make()
    model.model.layers[1].self_attn.q_proj.register_forward_hook(require_16_bits)
    step = fmpt.build_step(own_loss, amp="bf16")
    step.evaluate(step.init(model), BATCHES["rows"])
    assert route in report(step)
