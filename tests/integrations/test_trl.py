"""One script for each of TRL's trainers, with and without fmpt."""

import math
from unittest import mock

import datasets
import peft
import pytest
import torch
import transformers
import trl
from trl.experimental import gkd

import fmpt
from fmpt.integrations.transformers import with_fmpt
from fmpt.sharding.collectives import rereads
from fmpt.state import layout_of
from tests import models
from tests.attached.test_stages import overlapping
from tests.integrations.test_trainer import arguments, assert_alike, on, outcome, rows, tokenizer  # noqa: F401
from tests.ranks import rank, world

pytestmark = pytest.mark.filterwarnings("ignore")
NAMES = "SFT", "DPO", "KTO", "Reward", "GRPO", "RLOO", "Distillation", "GKD"
SAMPLING = {"num_generations": 2, "max_completion_length": 5, "beta": 0.1}
SETTINGS = {
    "GRPO": SAMPLING,
    "RLOO": SAMPLING,
    "Distillation": {"max_completion_length": 5},
    "GKD": {"max_new_tokens": 4, "lmbda": 0.7},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder of a policy, a teacher and a reward model. TRL loads a reference from its policy's folder."""
    folder = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    sizes = {"initializer_range": 0.2, "max_position_embeddings": 128, "hidden_size": 64, "intermediate_size": 64}
    policy = models.llama(**sizes, head_dim=16)
    policy.save_pretrained(folder / "policy")
    models.llama(**sizes | {"hidden_size": 32}).save_pretrained(folder / "teacher")
    policy.config.num_labels = 1
    transformers.LlamaForSequenceClassification(policy.config).save_pretrained(folder / "judge")
    return folder


def data(name, count):
    texts = [" ".join(map(str, row["input_ids"])) for row in rows(count)]
    found = []
    for at, (a, b) in enumerate(zip(texts, texts[1:] + texts[:1], strict=True)):
        pair = {"prompt": "5 6", "chosen": f" {a}", "rejected": f" {b}"}
        chat = [{"role": "user", "content": a}, {"role": "assistant", "content": b}]
        kinds = {"SFT": {"text": a}, "DPO": pair, "Reward": pair, "GKD": {"messages": chat}}
        kinds["KTO"] = {"prompt": a, "completion": f" {b}", "label": at % 3 > 0}
        found.append(kinds.get(name, {"prompt": a}))
    return datasets.Dataset.from_list(found)


def on_disk(dataset, folder):
    """Ranks find TRL's cache of a reference's log-probabilities beside such a dataset."""
    if rank() == 0 and not folder.exists():
        dataset.save_to_disk(folder)
    if world() > 1:
        torch.distributed.barrier()
    return datasets.load_from_disk(folder)


def by_digits(completions, **_):
    return [float(sum(map(ord, completion)) % 7) for completion in completions]


def made(name, keywords, saved, folder, adapted=False, **changes):
    """Without fmpt if `keywords` is None."""
    library = gkd if name == "GKD" else trl
    kind = getattr(library, f"{name}Trainer")
    if keywords is not None:
        kind = with_fmpt(kind, **keywords)
    settings = {"gradient_accumulation_steps": 2, "max_steps": 3, "warmup_steps": 0, "gradient_checkpointing": False}
    settings |= {"pad_to_multiple_of": None, **SETTINGS.get(name, {})}
    args = arguments(folder, getattr(library, f"{name}Config"), **settings | changes)
    words = tokenizer()
    words.chat_template = "{% for message in messages %}{{ message.content }} </s> {% endfor %}"

    def language_model(which):
        return transformers.AutoModelForCausalLM.from_pretrained(saved / which)

    def judge():
        return transformers.AutoModelForSequenceClassification.from_pretrained(saved / "judge")

    options = {"model": judge() if name == "Reward" else language_model("policy")}
    if name in ("GRPO", "RLOO"):
        options |= {"reward_funcs": [by_digits, judge()], "reward_processing_classes": [None, tokenizer()]}
    if name in ("Distillation", "GKD"):
        options["teacher_model"] = language_model("teacher")
    if adapted:
        task = "SEQ_CLS" if name == "Reward" else "CAUSAL_LM"
        options["peft_config"] = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], task_type=task)
    if adapted == "beside a reference":
        options["ref_model"] = language_model("policy")
    sets = {"train_dataset": data(name, 16), "eval_dataset": data(name, 6)}
    if changes.get("precompute_ref_log_probs"):
        sets = {key: on_disk(each, folder / key) for key, each in sets.items()}
    return kind(args=args, processing_class=words, **sets, **options)


def run_and_resume(name, keywords, saved, folder, **changes):
    changes |= {"save_strategy": "steps", "save_steps": 2}
    trainer = made(name, keywords, saved, folder, **changes)
    trainer.create_model_card = lambda **options: None  # which takes longer than the run
    whole = outcome(trainer)
    resumed = made(name, keywords, saved, folder / "resumed", **changes | {"save_strategy": "no"})
    resumed.eval_dataset = None
    return whole, outcome(resumed, resume_from_checkpoint=str(folder / "checkpoint-2"))


def compare(on, name, layouts, saved, folder, ranks=2, run=run_and_resume, **changes):  # noqa: F811
    """Stock TRL runs on as many processes as there are data ranks."""
    wanted = {}
    for at, keywords in enumerate(layouts):
        data_ranks = ranks // math.prod(keywords.get(key, 1) for key in ("tp", "pp", "cp"))
        if data_ranks not in wanted:
            wanted[data_ranks] = on(data_ranks, lambda at: run(name, None, saved, folder / f"stock{at}", **changes), at)
        got = on(ranks, lambda given, at: run(name, given, saved, folder / str(at), **changes), keywords, at)
        assert_alike(got, wanted[data_ranks], note=keywords)


def run_once(*args, **changes):
    return outcome(made(*args, **changes))


LEVELS = [{}, {"zero": 1}, {"zero": 2}, {"zero": 3}, {"tp": 2}, {"pp": 2}, {"cp": 2}]
VARIANTS = {
    "plain": (LEVELS, {}),
    "checkpointing": ([{"zero": 3}], {"gradient_checkpointing": True, "run": run_once, "max_steps": 2}),
    "lora": ([{"zero": 3}], {"adapted": True, "run": run_once, "max_steps": 2}),
    "both": (LEVELS, {"adapted": True, "gradient_checkpointing": True}),
}


@pytest.mark.long
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", NAMES)
def test_every_trainer_in_every_layout_and_after_a_resume(name, variant, on, saved, tmp_path):  # noqa: F811
    layouts, changes = VARIANTS[variant]
    compare(on, name, layouts, saved, tmp_path, **changes)


@pytest.mark.long
@pytest.mark.parametrize("group", ["tp", "pp", "cp"])
@pytest.mark.parametrize("name", NAMES)
def test_two_groups_of_split_models_count_as_two_processes(name, group, on, saved, tmp_path):  # noqa: F811
    compare(on, name, [{group: 2, "zero": 3}], saved, tmp_path, ranks=4, run=run_once, max_steps=2)


@pytest.mark.long
@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("name", ["DPO", "KTO"])
def test_references_that_are_computed_beforehand(name, adapted, on, saved, tmp_path):  # noqa: F811
    def run(*args):
        trainer = made(*args, adapted, precompute_ref_log_probs=True, max_steps=2)
        found = outcome(trainer)
        if adapted:  # which leaves a reference for new rows
            found["later"] = trainer.evaluate(on_disk(data(name, 4), args[-1] / "later"))["eval_loss"]
        return found

    compare(on, name, LEVELS[3:], saved, tmp_path, run=run)


@pytest.mark.long
@pytest.mark.parametrize("name", ["GRPO", "GKD"])
def test_generation_without_room_for_the_whole_model(name, on, saved, tmp_path):  # noqa: F811
    def run(*args):
        with mock.patch.object(rereads, "free_memory", return_value=0):
            longer = {"GRPO": {"max_completion_length": 24}, "GKD": {"max_new_tokens": 24}}
            return run_once(*args, **longer[name], max_steps=2)

    compare(on, name, [{"zero": 3}], saved, tmp_path, run=run)


@pytest.mark.parametrize(
    ("name", "layouts", "changes"),
    [
        ("DPO", [{"zero": 3, "unpad": True}], {"adapted": True, "precompute_ref_log_probs": True}),
        ("GRPO", [{"zero": 3}, {"tp": 2}, {"pp": 2}], {"max_steps": 2}),
        ("GKD", [{"zero": 3}], {"max_steps": 2, "gradient_checkpointing": True}),
    ],
)
def test_a_sample_of_the_trainers(name, layouts, changes, on, saved, tmp_path):  # noqa: F811
    compare(on, name, layouts, saved, tmp_path, run=run_once, **changes)


@pytest.mark.long
@pytest.mark.parametrize("name", ["SFT", "DPO", "GRPO"])
def test_pieces_of_rows_that_overlap_on_the_stages(name, on, saved, tmp_path):  # noqa: F811
    def run(name, keywords, *args):
        with overlapping() as together:
            found = run_once(name, keywords, *args, max_steps=2, gradient_checkpointing=True)
        assert bool(together) == bool(keywords)
        return found

    compare(on, name, [{"pp": 2}], saved, tmp_path, run=run)


def test_sft_with_both_keywords(on, saved, tmp_path):  # noqa: F811
    def run(*args):
        found = run_once(*args)
        for row in found["log"]:  # means over batches, whose rows have moved
            row.pop("entropy", None), row.pop("mean_token_accuracy", None)
        return found

    compare(on, "SFT", [{"zero": 3, "unpad": True, "fuse": True}], saved, tmp_path, run=run)


@pytest.mark.parametrize(
    ("name", "keywords", "changes"),
    [
        ("DPO", {"zero": 3}, {}),
        ("DPO", {"zero": 3, "quantize": "nf4"}, {"adapted": "beside a reference"}),
        ("DPO", {"quantize": "nf4"}, {"adapted": True, "precompute_ref_log_probs": True}),
        pytest.param("DPO", {"zero": 3}, {"precompute_ref_log_probs": True}, marks=pytest.mark.long),
        pytest.param("DPO", {"tp": 2, "fuse": True}, {"gradient_checkpointing": True}, marks=pytest.mark.long),
        pytest.param("DPO", {"fuse": True}, {"adapted": "beside a reference"}, marks=pytest.mark.long),
        pytest.param("GRPO", {"zero": 2, "compact": True}, {}, marks=pytest.mark.long),
        pytest.param("GRPO", {"zero": 3, "quantize": "nf4"}, {"adapted": True}, marks=pytest.mark.long),
        pytest.param("DPO", {"pp": 2}, {}, marks=pytest.mark.long),
        pytest.param("DPO", {"cp": 2}, {}, marks=pytest.mark.long),
        pytest.param("GRPO", {"zero": 3}, {}, marks=pytest.mark.long),
    ],
)
def test_a_policy_and_its_reference_agree_to_the_bit_in_bf16(name, keywords, changes, on, saved, tmp_path):  # noqa: F811
    def run():
        changes.update(bf16=True, max_steps=2)
        if changes.get("precompute_ref_log_probs"):
            changes.update(pad_to_multiple_of=32)  # or TRL adds up a row in another order in the earlier batches
            made(name, None, saved, tmp_path, **changes)  # leaves a cache of other values
        trainer = made(name, keywords, saved, tmp_path, **changes)
        trainer.eval_dataset = None
        return [row[{"DPO": "rewards/margins", "GRPO": "kl"}[name]] for row in outcome(trainer)["log"][:2]]

    before, after = on(2, run)
    assert before == 0 and after != 0


def test_a_teacher_is_sharded_and_quantised_and_given_back(on, saved, tmp_path):  # noqa: F811
    class Looks(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            (teacher,) = self.trainer.attached.frozen
            layout = layout_of(teacher.state)
            assert "params" in layout.sharded and not layout.trained and any(each.codec for each in layout.buckets)
            control.should_training_stop = True

    def run():
        looks = Looks()
        looks.trainer = made("GKD", {"zero": 3, "quantize": "nf4"}, saved, tmp_path, adapted=True, max_steps=1)
        looks.trainer.add_callback(looks)
        looks.trainer.train()
        teacher = looks.trainer.teacher_model
        assert all(type(weight) is torch.nn.Parameter and weight.requires_grad for weight in teacher.parameters())
        assert "generate" not in vars(teacher) and math.isfinite(teacher(torch.ones(1, 3, dtype=torch.long))[0].sum())

    on(2, run)


@pytest.mark.parametrize(
    "keywords", [{"zero": 3}, *(pytest.param(each, marks=pytest.mark.long) for each in ({}, {"zero": 2}, {"tp": 2}))]
)
def test_a_synced_reference_keeps_what_16_bits_would_lose(keywords, on, saved, tmp_path):  # noqa: F811
    alpha = 0.01  # of a change of 3e-3 or less, in weights whose bf16 neighbours are 1e-3 apart

    class Follows(transformers.TrainerCallback):
        def on_step_end(self, *args, model, **kwargs):
            with self.trainer.attached.whole_weights():
                for name, weight in model.state_dict().items():
                    self.average[name].lerp_(weight, alpha)

    def run():
        syncing = {"sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": alpha}
        follows = Follows()
        trainer = follows.trainer = made("DPO", keywords, saved, tmp_path, bf16=True, **syncing)
        follows.average = {name: weight.clone() for name, weight in trainer.ref_model.state_dict().items()}
        trainer.add_callback(follows)
        trainer.eval_dataset = None
        outcome(trainer)
        torch.testing.assert_close(dict(trainer.ref_model.state_dict()), follows.average, rtol=1e-6, atol=1e-7)

    on(2, run)


def test_generations_that_do_not_suit_the_data_ranks_are_refused(on, saved, tmp_path):  # noqa: F811
    def run():
        assert world() == 2
        with pytest.raises(fmpt.ConfigError, match="4 rows, which do not make groups of 8"):
            made("GRPO", {"tp": 2}, saved, tmp_path, num_generations=8)

    on(2, run)
