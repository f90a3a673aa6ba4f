"""The examples run as a user would run them. Those on pretrained models download them."""

import re

import nbclient
import nbformat
import pytest

from tests.programs import LIMIT, ROOT, python


def losses(output):
    return [float(value) for value in re.findall(r"loss(?: before| after)?: +([\d.]+)", output)]


def test_demo_on_a_users_text(tmp_path):
    text = tmp_path / "my text.txt"
    text.write_text("The purple heron files its taxes on Tuesdays, and the otter objects.\r\n" * 14, encoding="utf-16")
    output = python("examples/finetune_gpt2.py", "--text", text, "--steps=5", ranks=2)
    before, after = losses(output)
    assert after < before and "sample: " in output and "5/5" in output


@pytest.mark.parametrize(
    ("name", "ranks"), [("zero3", 2), ("everything", 4), ("whisper", 1), ("lora", 1), ("from_config", 1)]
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


def test_sam_learns():
    first, *_, last = losses(python("examples/sam.py"))
    assert last < first


def test_torchrun_restarts_to_the_same_weights(tmp_path):
    straight = python("examples/resume.py", tmp_path / "straight", ranks=2)
    crashed = python("examples/resume.py", tmp_path / "crashed", "--crash-at=8", ranks=2, options=["--max-restarts=2"])
    assert "resumed after call 6" in crashed and "resumed" not in straight
    assert re.search(r"weights: \w+", straight)[0] in crashed


def test_notebook_runs_in_a_real_kernel():
    notebook = nbformat.read(ROOT / "examples/experiments.ipynb", 4)
    nbclient.execute(notebook, cwd=ROOT / "examples", timeout=LIMIT)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
    assert "bf16, zero=2" in outputs[-1]["data"]["text/html"]
    assert any("29/29" in output.get("text", "") for output in outputs)
