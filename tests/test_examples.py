"""The examples run as a user would run them. Those on pretrained models download them."""

import filecmp
import re

import nbclient
import nbformat
import pytest

from tests.programs import LIMIT, ROOT, python

KILLING = """
import os, pathlib, runpy, signal, sys
import data

def loss_fn(model, batch, calls=[]):
    calls.append(1)
    mark = pathlib.Path(sys.argv[1], "once")
    if len(calls) == 7 and os.environ["RANK"] == "1" and not mark.exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return model(**batch).loss

data.loss_fn = loss_fn
runpy.run_path("examples/classify.py")
"""


def losses(output):
    return [float(value) for value in re.findall(r"loss(?: before| after)?: +([\d.]+)", output)]


def test_demo_on_a_users_text(tmp_path):
    text = tmp_path / "my text.txt"
    text.write_text("The purple heron files its taxes on Tuesdays, and the otter objects.\r\n" * 14, encoding="utf-16")
    output = python("examples/finetune_gpt2.py", "--text", text, "--steps=2", ranks=2)
    before, after = losses(output)
    assert after < before and "sample: " in output and "2/2" in output


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("from_config", 1),
        pytest.param("whisper", 1, marks=pytest.mark.long),
        pytest.param("lora", 1, marks=pytest.mark.long),
        pytest.param("zero3", 2, marks=pytest.mark.long),
        pytest.param("everything", 4, marks=pytest.mark.long),
    ],
)
def test_learns(name, ranks):
    output = python(f"examples/{name}.py", ranks=ranks)
    assert losses(output)[-1] < losses(output)[0]
    expected = {
        "lora": "bytes a frozen weight: 2.00",
        "whisper": "lr: 2.70e-05",
        "zero3": "zero=3",
        "everything": "tp=2x2",
        "from_config": "reduce_bucket_size",
    }
    assert expected[name] in output


@pytest.mark.parametrize(
    ("name", "torchrun"), [pytest.param("whisper_lightning", False, marks=pytest.mark.long), ("llama_trainer", True)]
)
def test_front_ends_on_two_ranks(name, torchrun, tmp_path):
    output = python(f"examples/{name}.py", "--tiny", f"--out={tmp_path}", ranks=2 if torchrun else 1)
    first, *_, last = losses(output)
    assert last < first and list(tmp_path.rglob("*.safetensors" if torchrun else "*.ckpt"))


@pytest.mark.long
def test_grpo_raises_the_reward_at_level_3():
    output = python("examples/grpo.py", "--tiny", ranks=2)
    (first, first_kl), *_, (last, _) = re.findall(r"reward: (\S+)  kl: (\S+)", output)
    assert float(last) > float(first) + 0.2 and float(first_kl) == 0


@pytest.mark.long
def test_sam_learns():
    first, *_, last = losses(python("examples/sam.py"))
    assert last < first


@pytest.mark.long
def test_qlora_learns_and_peft_reloads_it(tmp_path):
    first, *_, last, reloaded = losses(python("examples/qlora.py", tmp_path, ranks=2))
    assert last < first - 0.5 and reloaded == pytest.approx(last, rel=0.01)


@pytest.mark.long
def test_a_mixture_learns_and_transformers_and_peft_reload_it(tmp_path):
    first, *_, last, merged, adapted = losses(python("examples/mixture.py", tmp_path, ranks=2))
    assert max(last, adapted) < first - 0.5 and merged == pytest.approx(last, rel=0.03)


@pytest.mark.long
def test_torchrun_restarts_to_the_same_weights(tmp_path):
    straight = python("examples/resume.py", tmp_path / "straight", ranks=2)
    crashed = python("examples/resume.py", tmp_path / "crashed", "--crash-at=8", ranks=2, options=["--max-restarts=2"])
    assert "resumed after call 6" in crashed and "resumed" not in straight
    assert re.search(r"weights: \w+", straight)[0] in crashed


@pytest.mark.long
def test_the_classifier_stops_early_and_a_kill_changes_no_bit(tmp_path):
    straight = python("examples/classify.py", tmp_path / "straight", ranks=2)
    calls, best, f1 = map(float, re.search(r"after (\d+) calls.*call (\d+);.*: ([\d.]+)", straight).groups())
    assert calls == best + 8 < 80 and f1 > 0.8

    killed = tmp_path / "killed"
    (tmp_path / "killing.py").write_text(KILLING)
    arguments = tmp_path / "killing.py", killed
    python(*arguments, ranks=2, env={"PYTHONPATH": str(ROOT / "examples")}, options=["--max-restarts=1"])
    assert (killed / "once").exists()
    assert filecmp.cmp(*(folder / "model/model.safetensors" for folder in (tmp_path / "straight", killed)), False)


@pytest.mark.long
def test_notebook_runs_in_a_real_kernel():
    notebook = nbformat.read(ROOT / "examples/experiments.ipynb", 4)
    nbclient.execute(notebook, cwd=ROOT / "examples", timeout=LIMIT)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
    assert "bf16, zero=2" in outputs[-1]["data"]["text/html"]
    assert any("29/29" in output.get("text", "") for output in outputs)
