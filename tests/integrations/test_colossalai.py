import pytest
import torch

import fmpt
from tests import models
from tests.oracle import law_on
from tests.ranks import on

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

OLD = '''"""A config in the old dialect."""
from colossalai.amp import AMP_TYPE
from torch.optim import SGD
import os

BATCH_SIZE = 2
TENSOR = 2 * 2
DATA = os.environ["DATA"]
fp16 = dict(mode=AMP_TYPE.NAIVE)
zero = dict(level=2, dynamic_loss_scale=True, overlap_comm=True, clip_grad=1.0, cpu_offload=False)
gradient_accumulation = 5
parallel = dict(pipeline=1, tensor=dict(size=TENSOR, mode='2d'))
optimizer = dict(type=SGD, lr=0.00015, weight_decay=1e-2)
model = dict(type=gpt2_small, checkpoint=True)
'''
NEW = """
fp16 = dict(mode=AMP_TYPE.TORCH, init_scale=2.**16, growth_interval=2000)
zero = dict(model_config=dict(shard_strategy=TensorShardStrategy(), tensor_placement_policy='cpu',
                              reuse_fp16_shard=False))
gradient_accumulation = 4
clip_grad_norm: float = 1.0
"""


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "config.py").write_text(text, encoding, newline="\r\n")
        return fmpt.read_config(tmp_path / "config.py")

    return read


@pytest.mark.parametrize(
    ("text", "expected", "interval"),
    [
        (OLD, {"zero": 2, "offload": False, "clip": 1.0, "tp": 4, "tp_mode": "2d", "accum": 5}, 1000),
        (NEW, {"zero": 3, "offload": True, "clip": 1.0, "tp": 1, "accum": 4}, 2000),
    ],
    ids=["old", "new"],
)
def test_both_dialects_import_and_train(read, text, expected, interval):
    config = read(text, "utf-16")
    assert expected.items() <= dict(config).items() and config.ignored
    assert {"dtype": "fp16", "init_scale": 2**16, "growth_interval": interval}.items() <= config["amp"].settings.items()

    def run():
        torch.manual_seed(0)
        step, batch = fmpt.build_step(models.mse, **config), models.points(1, 4)[0]
        data = config.group([batch] * (3 * config["accum"] + 1))
        _, history = fmpt.fit(step, step.init(models.mlp()), data, shard=True, progress=False)
        assert len(history) == 3 and history["loss"][-1] < history["loss"][0]  # the odd batch is dropped, as there

    on(max(config["tp"], 2), run)


@pytest.mark.parametrize("stages", ["2", "dict(size=2)"])
def test_a_pipeline_cuts_each_of_the_loaders_batches(read, stages):
    config = read(f"NUM_MICRO_BATCHES = 3\ngradient_accumulation = 2\nparallel = dict(pipeline={stages})")
    batch = models.text(1, 6)[0]
    (grouped,) = config.group([batch] * 3)
    assert (config["pp"], config["accum"]) == (2, 6) and [len(piece["labels"]) for piece in grouped] == [2] * 6
    keywords = {"weight": fmpt.count_tokens, **config}
    law_on(2, models.gpt2, models.own_loss, [batch], **keywords)
    assert "takes 2 of the loader's batches" in config.notes[-1]
    assert "loader's batches" not in str(read(f"NUM_MICRO_BATCHES = 3\nparallel = dict(pipeline={stages})").notes)
    assert "too few to keep 2 stages busy" in read(f"parallel = dict(pipeline={stages})").notes[0]


def test_details(read):
    sequence = read("parallel = dict(tensor=dict(size=4, mode='sequence'))")
    assert (sequence["tp"], sequence["cp"]) == (1, 4)
    assert repr(read(OLD)["optimizer"]) == "sgd(lr=0.00015, momentum=0.0, nesterov=False, weight_decay=0.01)"
    assert read("zero = dict(level=3)")["amp"].settings["loss_scale"] == 1
    assert read("zero = {'model_config': {'tensor_placement_policy': 'auto'}}")["offload"]
    assert read("zero = dict(model_config=dict())")["amp"].settings["init_scale"] == 2**32
    assert read("CONFIG = dict(fp16=dict(mode=None), clip_grad_norm=0)")["amp"] is None
    assert read("A = dict(level=2)\nzero = dict(**A, cpu_offload=True)")["offload"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("parallel = dict(pipeline=dict(size=0))", "parallel.pipeline=0"),
        ("parallel = dict(pipeline=dict(sise=2))", "Did you mean 'size'"),
        ("NUM_MICRO_BATCHES = 0\nparallel = dict(pipeline=2)", "NUM_MICRO_BATCHES=0"),
        ("parallel = dict(tensor=dict(size=8, mode='2.5d', depth=2))", "'2.5d'"),
        ("optimizer = dict(type=Lars)", "optimizer 'Lars'"),
        ("gradient_accumulaton = 2", "Did you mean 'gradient_accumulation'"),
        ("zero = dict(levle=2)", "Did you mean 'level'"),
        ("gradient_accumulation = int(input())", r"`int\(input\(\)\)` \(line 1\), which is not a constant"),
        ("clip_grad_norm = 1\nif big:\n    clip_grad_norm = 2", "line 2"),
        ("zero = dict(level=2)\nalias = zero\nalias['level'] = 3", "line 3"),
        ("gradient_accumulation = 9 ** 9 ** 9 ** 9", "not a constant"),
        ("zero = dict(", "not valid Python"),
        ("clip_grad_norm = " + "-" * 5000 + "1", "nested too deeply|not valid Python"),
        ("print(1)", "Is it a ColossalAI config"),
    ],
    ids=lambda value: value[:30],
)
def test_refusals_name_the_cause(read, text, words):
    with pytest.raises(fmpt.ConfigError, match=words):
        read(text)


def test_nothing_is_executed(read, tmp_path):
    assert read(f"open({str(tmp_path / 'ran')!r}, 'w')\nclip_grad_norm = 2")["clip"] == 2
    assert not (tmp_path / "ran").exists()
