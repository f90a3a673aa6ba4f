import json
import math

import pytest
import torch
import transformers

import fmpt
from fmpt import cli
from fmpt.integrations.configs import as_torch
from fmpt.step.step import recipe_of
from tests import models
from tests.integrations.test_trainer import assert_alike, made, outcome
from tests.oracle import distance, plain
from tests.programs import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
BASE = {"train_micro_batch_size_per_gpu": 2}


@pytest.fixture
def read(tmp_path):
    def read(values, **options):
        data = values if isinstance(values, bytes) else json.dumps(BASE | values).encode()
        (tmp_path / "config.json").write_bytes(data)
        return fmpt.read_config(tmp_path / "config.json", **options)

    return read


def test_stages_and_sequence_parallelism_leave_fewer_data_ranks(read):
    values = {"pipeline": {"stages": 2, "partition": "best"}, "sequence_parallel_size": 4, "train_batch_size": 12}
    config = read(values, ranks=16)
    assert (config["pp"], config["cp"], config["accum"]) == (2, 4, 3)


def test_defaults_are_deepspeeds(read):
    with pytest.warns(UserWarning, match="gradient_clipping is absent"):
        assert dict(read({})) == {"amp": None, "zero": 0, "offload": False, "clip": 1.0, "tp": 1, "accum": 1}
    config = read(
        {"fp16": {"enabled": True}, "zero_optimization": True, "gradient_clipping": 0, "optimizer": {"type": "adam"}}
    )
    assert (config["zero"], config["clip"]) == (1, None)
    assert {"init_scale": 2**16, "growth_interval": 1000, "hysteresis": 2}.items() <= config["amp"].settings.items()
    assert repr(config["optimizer"]) == "adamw(lr=0.001, betas=(0.9, 0.999), eps=1e-08, weight_decay=0.0)"
    assert read({"optimizer": {"type": "Adam", "params": {"adam_w_mode": False}}})["optimizer"].name == "adam"
    torchs = read({"optimizer": {"type": "AdamW", "params": {"adam_w_mode": False, "torch_adam": True}}})["optimizer"]
    assert (torchs.name, torchs.settings["weight_decay"]) == ("adamw", 0.01)
    assert read({"fp16": {"enabled": True, "loss_scale": 128}})["amp"].settings["loss_scale"] == 128
    assert (
        read({"bfloat16": {"enabled": True}})["amp"]
        == read({"torch_autocast": {"enabled": True, "dtype": "bfloat16"}})["amp"]
        == "bf16"
    )
    for zero, offload in [
        ({"offload_optimizer": {}}, False),
        ({"cpu_offload": True}, True),
        ({"offload_param": {"device": "cpu"}}, False),
    ]:
        assert read({"zero_optimization": zero})["offload"] is offload
    config = read({"_comment": "hi", "zero_optimization": {"overlap_comm": True}, "elasticity": {"enabled": False}})
    assert set(config.ignored) == {"_comment", "zero_optimization.overlap_comm", "elasticity"}


def test_batch_sizes(read):
    assert read({"train_batch_size": 16}, ranks=2)["accum"] == 4
    assert read({"train_batch_size": 16, "tensor_parallel": {"autotp_size": 2}}, ranks=2)["accum"] == 8
    config = read(b'{"train_batch_size": 1.6e1}', ranks=4)
    assert (config.micro_batch, config["accum"]) == (4, 1)
    with pytest.raises(fmpt.ConfigError, match="16 is not 2 rows x 2 accumulation steps x 3"):
        read({"train_batch_size": 16}, ranks=3)


def test_an_imported_run_sees_the_same_rows_an_update(read):
    optimizer = {"type": "SGD", "params": {"lr": 0.1, "momentum": 0.5}}
    with pytest.warns(UserWarning, match=r"config.group\(loader\)"):
        config = read({"gradient_accumulation_steps": 3, "gradient_clipping": 0.1, "optimizer": optimizer})
    model, step, loader = models.mlp(), fmpt.build_step(models.mse, **config), models.points(8, rows=2)
    start = {name: values.clone() for name, values in model.state_dict().items()}
    with pytest.raises(fmpt.BatchError, match=r"has 2 rows.*config.group\(loader\)"):
        fmpt.fit(step, step.init(model), loader, progress=False)
    step.evaluate(step.init(model), loader[0])
    state, _ = fmpt.fit(step, step.init(model), config.group(loader), progress=False)
    joined = [{key: torch.cat([batch[key] for batch in loader[at : at + 3]]) for key in "xy"} for at in (0, 3)]
    want, _ = plain(model, models.mse, joined, lambda weights: torch.optim.SGD(weights, 0.1, 0.5), clip=0.1)
    assert distance(fmpt.state_dict(state), want.state_dict(), start) < 1e-4
    step = fmpt.build_step(models.mse, **config)
    assert fmpt.fit(step, step.init(model), [joined[0], loader[0]], progress=False)[0].step == 2  # a short last batch


@pytest.mark.parametrize("shape", ["log", "linear"])
@pytest.mark.parametrize(("warm", "total"), [(5, 14), (0, 3), (6, 4)])
@pytest.mark.parametrize("kind", ["WarmupLR", "WarmupDecayLR", "WarmupCosineLR"])
def test_schedules_and_the_program_that_is_printed(read, kind, warm, total, shape):
    params = {"warmup_num_steps": warm, "warmup_type": shape} | (
        {} if kind == "WarmupLR" else {"total_num_steps": total}
    )
    params |= {"warmup_min_ratio": 0.1} if "Cosine" in kind else {"warmup_min_lr": 1e-4}
    config = read(
        {"optimizer": {"type": "Adam", "params": {"lr": 0.02}}, "scheduler": {"type": kind, "params": params}}
    )
    alone = read({"scheduler": {"type": kind, "params": params}})
    steps = [fmpt.build_step(len, **config), fmpt.build_step(len, optimizer=fmpt.optim.sgd(0.02), **alone)]
    for source in (config.source(), alone.source().replace("loss_fn,", "loss_fn, optimizer=fmpt.optim.sgd(0.02),")):
        exec(source, names := {"loss_fn": len})
        steps.append(names["step"])
    warm = max(2, warm)
    for update in range(20):
        i, rest = update - 1, max(1, total - warm)
        rise = 0 if i < 0 else 1 if i >= warm else i / warm if shape == "linear" else math.log(i + 1) / math.log(warm)
        if kind == "WarmupCosineLR":
            fall = 1e-4 + (1 - 1e-4) * (1 + math.cos(math.pi * min(1, (i - warm + 1) / rest))) / 2
            want = 0 if i < 0 else 0.02 * (0.1 + 0.9 * rise if i < warm else fall)
        elif kind == "WarmupLR":
            want = 1e-4 + (0.02 - 1e-4) * rise
        else:
            want = 1e-4 + (1e-3 - 1e-4) * (rise if i < warm else max(0, (total - i) / rest))
        assert [recipe_of(step).optimizer.settings["lr"](update) for step in steps] == pytest.approx([want] * 4)


def test_a_schedule_without_an_optimizer_moves_each_constant_rate_of_the_scripts(read):
    config = read({"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 2}}, "gradient_clipping": 0})
    by_weight = fmpt.optim.from_torch(torch.optim.RAdam, lr=lambda name, shape: 0.1 * len(shape))
    optimizer = fmpt.optim.partition({"0": fmpt.optim.sgd(lambda step: 0.05)}, by_weight)
    model, batches = models.mlp(), models.points(4)
    start = {name: values.clone() for name, values in model.state_dict().items()}
    step = fmpt.build_step(models.mse, optimizer=optimizer, **config)
    state, _ = fmpt.fit(step, step.init(model), batches, progress=False)
    first = torch.optim.SGD(model[0].parameters(), 0.05)
    rest = torch.optim.RAdam([{"params": weight} for weight in model[1:].parameters()])
    for share, batch in zip([0, 0, 1, 1], batches, strict=True):
        for group in rest.param_groups:
            group["lr"] = share * 0.1 * group["params"][0].ndim
        model.zero_grad()
        models.mse(model, batch).backward()
        first.step(), rest.step()
    assert distance(fmpt.state_dict(state), model.state_dict(), start) < 1e-4
    with pytest.raises(fmpt.ConfigError, match="Use a torch scheduler"):
        fmpt.attach(model, first, **config)


def test_auto_values(read):
    values = {"bf16": {"enabled": "auto"}, "gradient_accumulation_steps": "auto", "train_batch_size": "auto"}
    values |= {
        "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
        "zero_optimization": {"reduce_bucket_size": "auto"},
    }
    with pytest.raises(fmpt.ConfigError, match=r"'optimizer.params.lr'.*'gradient_accumulation_steps'") as caught:
        read(values, auto={"bf16.enabled": True})
    assert "bf16" not in str(caught.value) and "bucket" not in str(caught.value)
    config = read(
        values, auto={"bf16.enabled": True, "optimizer.params.lr": 0.5, "gradient_accumulation_steps": 3, "more": 1}
    )
    assert (config["amp"], config["optimizer"].settings["lr"], config["accum"]) == ("bf16", 0.5, 3)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        (
            {"optimizer": {"type": "Adagrad"}, "sparse_attention": {"mode": "fixed"}},
            "'Adagrad'.*from_torch.*sparse_attention",
        ),
        ({"optimizer": {"type": "Adam", "params": {"amsgrad": True}}}, "amsgrad"),
        ({"scheduler": {"type": "OneCycle"}}, "OneCycle"),
        ({"pipeline": {"stages": "auto"}}, "pipeline.*number of stages"),
        ({"pipeline": {"stages": 0}}, "pipeline.stages=0"),
        ({"sequence_parallel_size": 0}, "sequence_parallel_size=0"),
        ({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}, "nvme"),
        ({"zero_optimization": {"zero_quantized_weights": True}}, "zero_quantized_weights"),
        ({"zero_optimization": {"stag": 2}}, "Did you mean 'stage'"),
        ({"gradient_cliping": 1}, "Did you mean 'gradient_clipping'"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "both enabled"),
        ({"fp16": {"enabled": "maybe"}}, "fp16.enabled is 'maybe'. It must be true or false"),
        ({"optimizer": {"type": "Adam", "params": {"adam_w_mode": "false"}}}, "true or false, without quotes"),
        ({"gradient_accumulation_steps": 1.5}, "whole number"),
        ({"zero_optimization": {"stage": "two"}}, "whole number"),
        ({"gradient_clipping": "nan"}, "gradient_clipping is nan. It must be a number"),
        ({"gradient_clipping": math.nan, "bf16": {}}, "gradient_clipping is nan. It must be a number that is finite"),
        ({"optimizer": {"type": "Adam", "params": {"lr": -math.inf}}}, "optimizer.params.lr is -inf"),
        ({"optimizer": {"type": "Adam", "params": {"betas": [math.nan, 0.9]}}}, r"betas\[0\]=nan"),
        (b'```json\n{"train_batch_size": 1}\n```', "Markdown fence"),
        (b"{}", "no settings"),
        (b'{"fp16": {}}', "neither train_batch_size"),
        (b'{"train_batch_size": 1, "train_batch_size": 2}', "given twice"),
        (b'{"train_batch_size": 1 /* ', "never ends"),
        ("{\u201ctrain_batch_size\u201d: 1}".encode(), "typographic"),
        (b'{"a":' * 51, "nested over 50"),
        (b" " * 1_000_001, "over 1 MB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals_name_the_cause(read, values, words):
    with pytest.raises(fmpt.ConfigError, match=f"config.json: .*{words}"):
        read(values)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_files_as_people_save_them(read, encoding):
    text = '{\r\n # caf\xe9 {{{\r\n "train_batch_size": 8e0, /* rows */\r\n'
    text += ' "zero_optimization": {"stage": 2,}, // it\'s on\r\n}'
    config = read(text.encode(encoding))
    assert (config["zero"], config.micro_batch) == (2, 8)


def test_values_in_quotes(read):
    def config(written):
        zero = {"stage": written(2), "allgather_sequential": written(True), "zero_quantized_weights": written(False)}
        fp16 = {"enabled": written(True), "initial_scale_power": written(12), "loss_scale": written(0.0)}
        adam = {"type": "AdamW", "params": {"lr": written(3e-5), "betas": [written(0.8), written(0.9)]}}
        blocks = {"zero_optimization": zero, "fp16": fp16, "bf16": {"enabled": written(False)}, "optimizer": adam}
        return read({**blocks, "gradient_clipping": written(0.5)})

    quoted, plain = config(json.dumps), config(lambda value: value)
    assert repr(dict(quoted)) == repr(dict(plain)) and (quoted["zero"], quoted["clip"]) == (2, 0.5)
    assert "zero_optimization.allgather_sequential" in quoted.ignored


def test_command(capsys):
    assert cli.main(["config", str(ROOT / "examples/ds_config.json"), "--auto", "optimizer.params.lr=0.5"]) == 0
    names = {"loss_fn": models.mse}
    exec(capsys.readouterr().out, names)
    assert "level=2" in repr(names["step"]) and recipe_of(names["step"]).optimizer.settings["lr"](99) == 0.5
    assert cli.main(["config", str(ROOT / "examples/ds_config.json")]) == 2
    assert "optimizer.params.lr" in capsys.readouterr().err


def deepspeeds_lamb(w, g):
    """Its first update, from its CUDA kernel: the bias correction is in the rate, and the ratio has bounds."""
    step = 0.1 * g / ((0.001 * g**2).sqrt() + 1e-8) + 0.1 * w
    return w - 0.01 * 0.001**0.5 / 0.1 * (w.norm() / step.norm()).clamp(0.01, 0.05) * step


def deepspeeds_muon(w, g):
    w = torch.nn.Parameter(w.clone())
    w.grad = g
    (torch.optim.Muon([w], 0.02, 0.1) if w.ndim == 2 else torch.optim.AdamW([w], 0.01, weight_decay=0.1)).step()
    return w


@pytest.mark.parametrize(
    ("name", "params", "update"),
    [
        ("Lamb", {"max_coeff": 0.05}, deepspeeds_lamb),
        ("Lion", {}, lambda w, g: w * 0.999 - 0.01 * g.sign()),
        ("Muon", {"muon_lr": 0.02}, deepspeeds_muon),
    ],
)
def test_other_optimizers_and_the_program_that_is_printed_for_them(read, name, params, update):
    block = {"type": name, "params": {"lr": 0.01, "weight_decay": 0.1, **params}}
    config, model, batch = read({"optimizer": block, "gradient_clipping": 0}), models.mlp(), models.points(1)[0]
    exec(config.source(), printed := {"loss_fn": models.mse})
    models.mse(model, batch).backward()
    want = {key: update(weight.detach(), weight.grad) for key, weight in model.named_parameters()}
    for step in (fmpt.build_step(models.mse, **config), printed["step"]):
        assert distance(fmpt.state_dict(step(step.init(model), batch)[0]), want, model.state_dict()) < 1e-4


@pytest.mark.parametrize("name", ["SGD", "Adam", "Lamb", "Lion", "Muon"])
def test_a_configs_optimizer_and_schedule_as_torch_objects(read, name):
    block = {"type": name, "params": {"lr": 0.01, "weight_decay": 0.1}}
    warmup = {"type": "WarmupCosineLR", "params": {"warmup_num_steps": 2, "total_num_steps": 6}}
    model, batches = models.mlp(), models.points(6)
    start = {name: values.clone() for name, values in model.state_dict().items()}
    step = fmpt.build_step(models.mse, **read({"optimizer": block, "scheduler": warmup, "gradient_clipping": 0}))
    want, _ = fmpt.fit(step, step.init(model), batches, progress=False)
    optimizer = as_torch.optimizer(read({"optimizer": block})["optimizer"], [dict(model.named_parameters())])
    schedule = as_torch.Scheduled(optimizer, read({"scheduler": warmup})["scheduler"])
    attached = fmpt.attach(model, optimizer)
    for batch in batches:
        attached.backward(lambda batch: models.mse(model, batch), batch)
        attached.step(), schedule.step()
    attached.detach()
    assert distance(model.state_dict(), fmpt.state_dict(want), start) < 1e-4


# Under the Trainer


class FastHead(transformers.Trainer):
    def create_optimizer(self):
        groups = [{"params": self.model.lm_head.parameters(), "lr": 0.5}, {"params": self.model.model.parameters()}]
        self.optimizer = torch.optim.SGD(groups, 0.1)
        return self.optimizer


def test_the_trainer_gets_a_configs_optimizer_for_all_weights_and_its_defaults_for_absent_keys(tmp_path):
    config = {"train_batch_size": "auto", "optimizer": {"type": "Adam", "params": {"lr": "auto", "eps": "auto"}}}
    states = []

    class Reads(transformers.TrainerCallback):
        def on_step_end(self, *args, model, optimizer, **kwargs):
            states.append(optimizer.state[model.lm_head.weight]["exp_avg"].clone())

    stock = made(None, tmp_path, weight_decay=0, max_grad_norm=1.0)
    with pytest.warns(UserWarning) as caught:
        trainer = made({"deepspeed": config}, tmp_path, FastHead, max_grad_norm=0.3)
        trainer.add_callback(Reads), stock.add_callback(Reads)
        assert_alike(outcome(trainer), outcome(stock))
    assert_alike(states[:6], states[6:])
    for words in ("lacks gradient_clipping", "lacks optimizer.params.weight_decay", "FastHead.create_optimizer is not"):
        assert any(words in str(warning.message) for warning in caught), words
    for changes, words in [({"train_batch_size": 2}, "train_batch_size is 2"), ({"bf16": {"enabled": False}}, "bf16")]:
        with pytest.raises(fmpt.ConfigError, match=words):
            made({"deepspeed": config | changes}, tmp_path, bf16=True)


def test_the_trainers_own_groups_each_follow_a_configs_schedule_also_after_a_resume(tmp_path):
    config = {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 4, "warmup_type": "linear"}}}

    class Scheduled(FastHead):
        def create_scheduler(self, num_training_steps):
            self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda at: max(at - 1, 0) / 4)

    want = outcome(made(None, tmp_path, Scheduled))
    assert_alike(outcome(made({"deepspeed": config}, tmp_path, FastHead, save_strategy="epoch")), want)
    resumed = made({"deepspeed": config}, tmp_path, FastHead)
    assert_alike(outcome(resumed, resume_from_checkpoint=tmp_path / "checkpoint-3")["weights"], want["weights"])
