"""The script on the README's first screen fine-tunes a pretrained model, which it downloads.

Its block is marked `py`, because test_docs.py runs the first `python` block before the code of every page.
"""

import re

import pytest

from tests.programs import ROOT


@pytest.mark.real_buckets
def test_the_first_script_learns(tmp_path, monkeypatch, capsys):
    script = re.findall(r"```py\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[0]
    monkeypatch.chdir(tmp_path)
    exec(script, {"__name__": "__main__"})
    losses = [float(value) for value in re.findall(r"loss: (\d+\.\d+)", capsys.readouterr().out)]
    assert len(losses) == 5
    assert losses[-1] < losses[0]
    assert (tmp_path / "finetuned" / "model.safetensors").exists()
