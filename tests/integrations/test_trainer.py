"""One script for the Hugging Face Trainer, with and without fmpt."""

import contextlib
import copy
import dataclasses
import json
import math
import os

import accelerate
import datasets
import peft
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from transformers import Seq2SeqTrainer, Trainer

import fmpt
from fmpt.integrations.transformers import with_fmpt
from fmpt.state import layout_of
from tests import models
from tests.experts import mixtures
from tests.ranks import own_ranks, rank, world

pytestmark = pytest.mark.filterwarnings("ignore")
_TIMES = ("runtime", "per_second", "_time", "flos")


@pytest.fixture(scope="module")
def on():
    """Ranks of their own, since accelerate keeps its state in the process and reads the environment."""

    def as_torchrun(function, args):
        os.environ.update(dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank())), MASTER_ADDR="127.0.0.1")
        os.environ.update(dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(world())), OMP_NUM_THREADS="1")
        return function(*args)

    def run(ranks, function, *args):
        if ranks == 1:
            return function(*args)
        return {2: two, 4: four}[ranks].run(as_torchrun, function, args)[0]

    with own_ranks(2) as two, own_ranks(4) as four:
        yield run


def tokenizer():
    words = {"<pad>": 0, "<s>": 1, "</s>": 2} | {str(at): at for at in range(3, models.VOCABULARY)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="</s>", bos_token="<s>"
    )


def rows(count):
    (batch,) = models.text(1, count)
    ids = [row[mask == 1].tolist() for row, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)]
    return [{"input_ids": row, "labels": row} for row in ids]


def arguments(folder, kind=transformers.TrainingArguments, **changes):
    transformers.logging.set_verbosity_error(), transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    usual = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "gradient_accumulation_steps": 3}
    usual |= {
        "learning_rate": 3e-3,
        "adam_epsilon": 1e-4,
        "weight_decay": 0.1,
        "warmup_steps": 1,
        "num_train_epochs": 2,
    }
    usual |= {"logging_steps": 1, "save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": True}
    return kind(str(folder), **usual | {"bf16": False} | changes)


def accuracy(prediction):
    return {"hits": float((prediction.predictions.argmax(-1)[:, :-1] == prediction.label_ids[:, 1:]).sum())}


def made(keywords, folder, kind=Trainer, model=models.llama, **changes):
    """Without fmpt if `keywords` is None."""
    torch.manual_seed(0)
    kind = kind if keywords is None else with_fmpt(kind, **keywords)
    collator = transformers.DataCollatorForSeq2Seq(tokenizer())
    return kind(model(), arguments(folder, **changes), collator, rows(16), rows(5), compute_metrics=accuracy)


def outcome(trainer, **options):
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(**options)
    if trainer.eval_dataset is not None:
        trainer.evaluate()
    log = [{key: row[key] for key in row if not key.endswith(_TIMES)} for row in trainer.state.log_history]
    return {"weights": dict(trainer.model.state_dict()), "steps": trainer.state.global_step, "log": log}


def assert_alike(got, want, tolerance=5e-5, note=""):
    options = {"check_device": False, "msg": lambda text: f"{note} {text}"}  # weights come back in host memory
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, **options)


class OwnLoss(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        loss = outputs.loss + 1e-3 * self.model.lm_head.weight.square().sum()
        return (loss, outputs) if return_outputs else loss


def lora(base=models.llama):
    return peft.get_peft_model(base(), peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], lora_dropout=0.1))


CASES = {
    "dropout": (1, [{}], {"model": lambda: models.gpt2(0.1), "eval_strategy": "epoch"}),
    "own loss": (1, [{"unpad": True}], {"kind": OwnLoss, "optim": "adafactor", "max_grad_norm": 0}),
    "levels": (2, [{}, {"zero": 3, "fuse": True, "unpad": True}], {"eval_strategy": "steps", "eval_steps": 3}),
    "lora": (2, [{"zero": 3}], {"model": lora, "gradient_checkpointing": True}),
}


@pytest.mark.parametrize("name", CASES)
def test_the_same_weights_logs_rates_and_steps(name, on, tmp_path):
    ranks, layouts, options = CASES[name]

    def run():
        want = outcome(made(None, tmp_path, **options))
        assert want["steps"] == {1: 6, 2: 4}[world()]
        for keywords in layouts:
            assert_alike(outcome(made(keywords, tmp_path, **options)), want)

    on(ranks, run)


class OwnWays:
    """Overrides what fmpt has a part in, with and without `super()`."""

    def create_optimizer(self):
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1, momentum=0.9)
        return self.optimizer

    def training_step(self, model, inputs, num_items_in_batch):
        model.train()
        for scale in (0.25, 0.5):
            loss = self.compute_loss(model, dict(inputs), num_items_in_batch=num_items_in_batch)
            self.accelerator.backward(scale * loss)
        return loss.detach()

    def _clip_grad_norm(self, model):
        self.accelerator.clip_grad_value_(model.parameters(), 0.02)

    def _save_optimizer_and_scheduler(self, output_dir):
        if self.args.should_save:
            torch.save([self.optimizer.state_dict(), self.lr_scheduler.state_dict()], f"{output_dir}/own.pt")

    def _load_optimizer_and_scheduler(self, checkpoint):
        for owner, saved in zip((self.optimizer, self.lr_scheduler), torch.load(f"{checkpoint}/own.pt"), strict=True):
            owner.load_state_dict(saved)


class Watches(transformers.TrainerCallback):
    """Reads and changes gradients, and generates between steps."""

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        model.model.norm.weight.grad.mul_(0.5)
        state.log_history.append({"norm": float(model.lm_head.weight.grad.norm())})

    def on_epoch_end(self, args, state, control, model, **kwargs):
        tokens = model.generate(torch.tensor([[5, 6 + rank()]]), max_new_tokens=2 + rank(), do_sample=False)
        state.log_history.append({"tokens": tokens.tolist()})


@pytest.mark.parametrize(("ranks", "keywords"), [(1, {}), (2, {"zero": 3})])
def test_methods_of_subclasses_and_callbacks_run_as_they_are(ranks, keywords, on, tmp_path):
    def trained(*bases):
        folder = tmp_path / str(len(bases[-1].__mro__))
        options = {"kind": type("Own", bases, {}) if len(bases) > 1 else bases[0], "save_strategy": "epoch"}
        found = []
        for resume in (None, str(folder / f"checkpoint-{4 - ranks}")):
            trainer = made(None, folder, **options)
            trainer.add_callback(Watches)
            found.append(outcome(trainer, resume_from_checkpoint=resume))
        return found

    def run():
        want = trained(OwnWays, Trainer)
        assert_alike(trained(with_fmpt(type("Earlier", (OwnWays, Trainer), {}), **keywords)), want)
        assert_alike(trained(OwnWays, with_fmpt(Trainer, **keywords)), want)

    on(ranks, run)


def test_a_second_model_that_cannot_be_frozen_stays_as_it_is(on, tmp_path):
    class Guided(Trainer):
        def create_optimizer(self):
            self.head = self.accelerator.prepare_model(torch.nn.Linear(models.VOCABULARY, 1), evaluation_mode=True)
            teacher = models.llama(num_attention_heads=1, num_key_value_heads=1)  # which tp cannot split
            self.teacher = self.accelerator.prepare_model(teacher, evaluation_mode=True)
            super().create_optimizer().add_param_group({"params": list(self.head.parameters())})

        def compute_loss(self, model, inputs, **options):
            with torch.no_grad():
                wanted = self.teacher(**inputs).logits
            return self.head(model(**inputs).logits - wanted).square().mean()

    def run(keywords):
        trainer = made(keywords, tmp_path, Guided, max_steps=3)
        trainer.eval_dataset = None
        with pytest.warns(match="stays whole") if keywords else contextlib.nullcontext():
            return outcome(trainer), dict(trainer.head.state_dict())

    assert_alike(on(2, run, {"tp": 2}), run(None))


def test_a_second_model_that_the_script_thaws_is_trained_or_refused(tmp_path):
    class Judged(Trainer):
        def compute_loss(self, model, inputs, **options):
            return self.judge.requires_grad_(True)(model(**inputs).logits).square().mean()

        def training_step(self, *args, **kwargs):
            loss = super().training_step(*args, **kwargs)
            self.of_judge.step()
            self.of_judge.zero_grad()
            return loss

    def run(keywords, evaluation_mode=False):
        trainer = made(keywords, tmp_path, Judged, max_steps=2)
        judge = torch.nn.Linear(models.VOCABULARY, 1).requires_grad_(False)
        trainer.judge = trainer.accelerator.prepare_model(judge, evaluation_mode=evaluation_mode)
        trainer.of_judge = torch.optim.SGD(judge.parameters(), 0.01)
        trainer.eval_dataset = None
        return outcome(trainer), dict(judge.state_dict())

    assert_alike(run({}), run(None))
    with pytest.raises(fmpt.ConfigError, match="evaluation_mode=True"):
        run({}, evaluation_mode=True)


def test_ranks_that_split_the_model_may_not_generate_from_different_prompts(on, tmp_path):
    def run():
        trainer = made({"tp": 2}, tmp_path, max_steps=1)
        trainer.add_callback(Watches)
        with pytest.raises(fmpt.BatchError):
            outcome(trainer)

    on(2, run)


def test_adalora_ranks_its_weights_by_their_gradients(tmp_path):
    class Allocates(transformers.TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, **kwargs):
            model.base_model.update_and_allocate(state.global_step)

    def adalora():
        budget = {"init_r": 4, "target_r": 2, "tinit": 1, "tfinal": 2, "total_step": 6}
        return peft.get_peft_model(models.llama(), peft.AdaLoraConfig(target_modules=["q_proj", "v_proj"], **budget))

    def trained(keywords):
        trainer = made(keywords, tmp_path, model=adalora)
        trainer.add_callback(Allocates)
        return outcome(trainer)

    want = trained(None)
    assert sum(int((weight == 0).sum()) for name, weight in want["weights"].items() if "lora_E" in name) == 8
    assert_alike(trained({}), want)


def experts():
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    return models.llama("Qwen3Moe", output_router_logits=True, router_aux_loss_coef=0.1, **sizes)


@pytest.mark.parametrize(
    ("ranks", "keywords", "options"),
    [
        (2, {"tp": 2}, {}),
        (2, {"pp": 2}, {"model": lambda: models.gpt2(0.1), "kind": OwnLoss}),
        (2, {"cp": 2}, {"kind": OwnLoss}),
        pytest.param(4, {"cp": 2, "zero": 1}, {"gradient_checkpointing": True}, marks=pytest.mark.long),
        pytest.param(4, {"pp": 2, "cp": 2}, {}, marks=pytest.mark.long),
        pytest.param(4, {"pp": 2, "tp": 2}, {}, marks=pytest.mark.long),
        pytest.param(4, {"pp": 2, "zero": 2}, {"model": lora, "gradient_checkpointing": True}, marks=pytest.mark.long),
    ],
)
def test_ranks_that_split_the_model_are_one_device(ranks, keywords, options, on, tmp_path):
    def run(keywords):
        trainer = made(keywords, tmp_path, train_sampling_strategy="sequential", **options)
        found = outcome(trainer), torch.tensor(trainer.predict(rows(5)).predictions)
        if keywords is None:
            return found
        everyones = [None] * world()
        torch.distributed.all_gather_object(everyones, found)
        return everyones

    want = on(ranks // math.prod(keywords.get(key, 1) for key in ("tp", "pp", "cp")), run, None)
    assert_alike(on(ranks, run, keywords), [want] * ranks)


@pytest.mark.parametrize(
    ("ranks", "keywords", "options"),
    [
        (2, {"ep": 2}, {"model": experts}),
        (
            2,
            {"ep": 2, "quantize": "nf4", "zero": 2},
            {"model": mixtures.qlora(experts), "gradient_checkpointing": True},
        ),
        pytest.param(4, {"ep": 2, "zero": 3}, {"model": experts}, marks=pytest.mark.long),
        pytest.param(4, {"ep": 2, "pp": 2}, {"model": experts}, marks=pytest.mark.long),
        pytest.param(4, {"ep": 2, "tp": 2}, {"model": experts}, marks=pytest.mark.long),
    ],
)
def test_spread_experts_train_as_the_stock_trainers_do(ranks, keywords, options, on, tmp_path):
    def run(keywords):
        plainly = {"train_sampling_strategy": "sequential", "num_train_epochs": 1, "prediction_loss_only": True}
        return outcome(made(keywords, tmp_path, **plainly, **options))

    assert_alike(on(ranks, run, keywords), on(ranks // keywords.get("pp", keywords.get("tp", 1)), run, None))


class SeesTheMesh(transformers.TrainerCallback):
    def on_train_begin(self, *args, **kwargs):
        self.settings = layout_of(self.trainer.attached.state).settings


@pytest.mark.parametrize(
    ("ranks", "source", "values", "settings"),
    [
        (2, "parallelism_config", {"cp_size": 2}, "cp=2"),
        (2, "deepspeed", {"pipeline": {"stages": 2}, "train_batch_size": 6}, "pp=2"),
        pytest.param(2, "deepspeed", {"sequence_parallel_size": 2}, "cp=2", marks=pytest.mark.long),
        pytest.param(2, "parallelism_config", {"sp_size": 2}, "cp=2", marks=pytest.mark.long),
        pytest.param(4, "parallelism_config", {"tp_size": 2, "dp_shard_size": 2}, "3, tp=2", marks=pytest.mark.long),
    ],
)
def test_sizes_in_the_arguments_become_keywords(ranks, source, values, settings, on, tmp_path):
    def run():
        config = AUTO | values if source == "deepspeed" else accelerate.ParallelismConfig(**values)
        sees = SeesTheMesh()
        sees.trainer = made({}, tmp_path, max_steps=1, warmup_steps=0, **{source: config})
        sees.trainer.add_callback(sees)
        return outcome(sees.trainer), sees.settings

    got, seen = on(ranks, run)
    assert settings in seen
    assert_alike(got, on(ranks // 2, lambda: outcome(made(None, tmp_path, max_steps=1, warmup_steps=0))))


def test_checkpoints_pass_between_a_pipeline_and_none(on, tmp_path):
    def run(keywords, name, resume=None):
        trainer = made(keywords, tmp_path / name, model=models.gpt2, save_strategy="epoch")
        trainer.eval_dataset = None
        return outcome(trainer, resume_from_checkpoint=resume and str(tmp_path / resume / "checkpoint-3"))

    want = run(None, "theirs")
    assert_alike(on(2, run, {"pp": 2}, "ours"), want)
    want = run(None, "again", "theirs")
    assert_alike(on(2, run, {"pp": 2}, "again", "ours"), want)
    assert_alike(on(2, run, {"pp": 2}, "again", "theirs"), want)
    assert_alike(run(None, "again", "ours"), want)


@pytest.mark.parametrize(
    ("ranks", "model"), [(1, models.llama), pytest.param(2, models.gpt2, marks=pytest.mark.long), (2, lora)]
)
@pytest.mark.sweep(every=2)
def test_checkpoints_pass_both_ways_and_the_best_is_loaded(ranks, model, on, tmp_path):
    options = dict.fromkeys(["save_strategy", "eval_strategy"], "steps") | {"save_steps": 1, "eval_steps": 1}
    options |= {
        "load_best_model_at_end": True,
        "greater_is_better": True,
        "metric_for_best_model": "loss",
        "model": model,
    }

    def run():
        want = outcome(made(None, tmp_path / "theirs", **options))
        assert_alike(outcome(made({"zero": 3}, tmp_path / "ours", **options)), want)
        (file,) = (tmp_path / "theirs/checkpoint-3").glob("*.safetensors")
        assert_alike(
            *(safetensors.torch.load_file(each) for each in (tmp_path / "ours/checkpoint-3" / file.name, file))
        )
        options.update(load_best_model_at_end=False, save_strategy="no", eval_strategy="no")
        resumed = [
            outcome(made(keywords, tmp_path, **options), resume_from_checkpoint=str(tmp_path / name / "checkpoint-1"))
            for keywords, name in [(None, "theirs"), ({"zero": 3}, "ours"), ({"zero": 2}, "theirs"), (None, "ours")]
        ]
        for each in resumed[1:]:
            assert_alike(each, resumed[0])

    on(ranks, run)


def test_a_step_after_the_run_may_not_let_the_ranks_drift_apart(on, tmp_path):
    def run():
        trainer = made({}, tmp_path, max_steps=1)
        outcome(trainer)
        with pytest.raises(fmpt.StateError, match="after train"):
            trainer.training_step(trainer.model_wrapped, next(iter(trainer.get_train_dataloader())))

    on(2, run)


def test_a_second_train_keeps_the_moments(tmp_path):
    def twice(keywords):
        trainer = made(keywords, tmp_path, num_train_epochs=1)
        outcome(trainer)
        return outcome(trainer)

    assert_alike(twice({}), twice(None))


def test_fp16_skips_leave_the_schedule_and_a_resume_keeps_masters_and_scale(tmp_path):
    options = {"model": lambda: models.llama().half(), "fp16": True, "save_strategy": "steps", "save_steps": 4}
    keywords = {"amp": fmpt.amp("fp16", init_scale=2**19), "compact": fmpt.compact(32, 32)}
    want = outcome(made(keywords, tmp_path, **options))
    rates = [row["learning_rate"] for row in want["log"][:6]]
    assert rates[:2] == [0, 0] and max(rates) == 3e-3 and want["weights"]["lm_head.weight"].dtype == torch.float16
    got = outcome(made(keywords, tmp_path, **options), resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    assert_alike(got["weights"], want["weights"], 0)


def test_generation_at_level_3(on, tmp_path):
    def run():
        def predicted(keywords):
            torch.manual_seed(0)
            sizes = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
            model = transformers.T5ForConditionalGeneration(
                transformers.T5Config(vocab_size=models.VOCABULARY, **sizes)
            )
            args = arguments(tmp_path, transformers.Seq2SeqTrainingArguments, predict_with_generate=True)
            kind = Seq2SeqTrainer if keywords is None else with_fmpt(Seq2SeqTrainer, **keywords)
            trainer = kind(model, args, transformers.DataCollatorForSeq2Seq(tokenizer()), rows(8), None, tokenizer())
            return outcome(trainer), torch.tensor(trainer.predict(rows(5), max_length=6).predictions)

        assert_alike(predicted({"zero": 3}), predicted(None))

    on(2, run)


def test_a_model_that_was_loaded_in_4_bits(tmp_path):
    def loaded():
        in_4_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", quantization_config=in_4_bits)

    def trained(keywords):
        trainer = made(keywords, tmp_path, model=lambda: lora(loaded), save_strategy="epoch")
        trainer.eval_dataset = None
        return outcome(trainer)

    models.llama(hidden_size=64, intermediate_size=64, head_dim=16).save_pretrained(tmp_path / "base")
    assert_alike(trained({}), trained(None))


def test_a_saved_adapter_has_what_was_trained_in_its_base(on, tmp_path):
    """One norm is trained throughout. The other is trained for one step, and is frozen when the run resumes."""
    early = "base_model.model.model.layers.0.input_layernorm"

    def with_a_norm():
        model = lora()
        model.get_submodule("base_model.model.model.layers.1.input_layernorm").requires_grad_(True)
        return model

    class Freezes(transformers.TrainerCallback):
        def on_step_end(self, *args, model, **kwargs):
            model.get_submodule(early).requires_grad_(False)

    def run():
        trainer = made({"zero": 3}, tmp_path, model=with_a_norm, save_strategy="epoch")
        trainer.model.get_submodule(early).requires_grad_(True)
        trainer.args.warmup_steps = 0
        trainer.add_callback(Freezes)
        want = outcome(trainer)["weights"]
        trainer.save_model(tmp_path / "final")
        for name in ("optimizer.pt", "scheduler.pt"):
            (tmp_path / "checkpoint-4" / name).unlink(missing_ok=True)
        torch.distributed.barrier()
        resumed = made({"zero": 3}, tmp_path / "resumed", model=with_a_norm)
        outcome(resumed, resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
        resumed.save_model(tmp_path / "again")
        return want

    want = on(2, run)
    assert (want[f"{early}.weight"] != 1).any()
    for folder in ("checkpoint-4", "final", "again"):
        torch.manual_seed(0)
        assert_alike(dict(peft.PeftModel.from_pretrained(models.llama(), tmp_path / folder).state_dict()), want, 0)


AUTO = {
    **dict.fromkeys(["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto"),
    **{"gradient_clipping": "auto", "fp16": {"enabled": "auto"}, "bf16": {"enabled": "auto"}},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "stage3_prefetch_bucket_size": "auto"},
}
ADAMW = {"optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")}}
WARMUP = {
    "type": "WarmupDecayLR",
    "params": dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto"),
}


def test_a_deepspeed_config_without_deepspeed(on, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(AUTO | ADAMW))

    class Sharded(transformers.TrainerCallback):
        def on_step_end(self, *args, model, **kwargs):
            with pytest.raises(fmpt.ModelError, match="only a part"):
                model.save_pretrained(tmp_path / "midway")

    def run():
        want = outcome(made(None, tmp_path, weight_decay=0))
        trainer = made({}, tmp_path, weight_decay=0, deepspeed=str(tmp_path / "config.json"))
        trainer.add_callback(Sharded)
        assert_alike(outcome(trainer), want)
        scheduled = [
            outcome(
                made({"deepspeed": AUTO | {"scheduler": WARMUP} | more}, tmp_path, weight_decay=0, num_train_epochs=3)
            )
            for more in ({}, ADAMW)
        ]
        assert_alike(*scheduled)
        assert [row["learning_rate"] for row in scheduled[0]["log"][:6]] == pytest.approx(
            [0, 0, 3e-3, 3e-3, 2.25e-3, 1.5e-3]
        )
        if not transformers.integrations.is_deepspeed_available():
            with pytest.raises(ImportError, match="DeepSpeed"):
                made(None, tmp_path, deepspeed=AUTO)

    on(2, run)


def test_what_cannot_be_honoured_is_refused_by_name_before_the_first_step(tmp_path):
    for keywords, options, message in [
        ({"amp": "fp16"}, {"bf16": True}, "amp='fp16' disagrees with bf16=True"),
        ({"accum": 2}, {}, "gradient_accumulation_steps=3"),
        ({"clip": 0.5}, {}, "max_grad_norm=1"),
        ({"weight": len}, {}, "num_items_in_batch"),
        ({"zero": 2}, {"deepspeed": AUTO}, "zero=2 disagrees with the DeepSpeed config"),
        ({}, {"deepspeed": AUTO | {"gradient_clipping": 2}}, "gradient_clipping is 2"),
        ({"pp": 2}, {}, "pp=2 does not divide the 1 running"),
        ({}, {"parallelism_config": accelerate.ParallelismConfig(cp_size=2)}, "make 2 ranks, and 1 are running"),
        ({}, {"bf16_full_eval": True}, "bf16_full_eval"),
    ]:
        with pytest.raises(fmpt.ConfigError, match=message):
            made(keywords, tmp_path, **options).train()


def test_a_plugin_of_accelerate_launch_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    with pytest.raises(fmpt.ConfigError, match=r"ACCELERATE_USE_FSDP.*zero=3"):
        made({}, tmp_path)


def test_arguments_keep_their_deepspeed_config_for_the_next_trainer(tmp_path):
    args = made({}, tmp_path, deepspeed=AUTO | {"scheduler": WARMUP}).args
    assert dataclasses.replace(args, seed=1).deepspeed == AUTO | {"scheduler": WARMUP}


def test_a_copy_of_a_trainer_trains_its_own_model(tmp_path):
    trainer = made({}, tmp_path, max_steps=2)
    before = copy.deepcopy(trainer.model.state_dict())
    assert_alike(outcome(copy.deepcopy(trainer)), outcome(made(None, tmp_path, max_steps=2)))
    assert_alike(trainer.model.state_dict(), before, tolerance=0)


def test_a_second_trainer_cannot_take_a_model_that_is_being_trained(tmp_path):
    class Evaluates(transformers.TrainerCallback):
        def on_step_end(self, *args, model, **kwargs):
            with pytest.raises(fmpt.ModelError, match="Another trainer"):
                made({}, tmp_path, model=lambda: model).evaluate()

    trainer = made({}, tmp_path, max_steps=2)
    trainer.add_callback(Evaluates)
    assert_alike(outcome(trainer), outcome(made(None, tmp_path, max_steps=2)))
