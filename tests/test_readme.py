"""The script on the README's first screen fine-tunes a pretrained model, which it downloads.

Its block is marked `py`, because test_docs.py runs the first `python` block before the code of every page.
"""

import re

from tests.programs import ROOT, python


def test_the_first_script_learns(tmp_path):
    script = re.findall(r"```py\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[0]
    (tmp_path / "train.py").write_text(script)
    output = python("train.py", cwd=tmp_path)
    losses = [float(value) for value in re.findall(r"loss: (\S+)", output)]
    assert sum(losses[-2:]) < sum(losses[:2]), output
    assert (tmp_path / "finetuned" / "model.safetensors").exists()
