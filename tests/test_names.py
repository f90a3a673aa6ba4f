"""Wherever fmpt prints a name of the user's, control characters in it are escaped."""

import json
import pickle
import warnings

import pytest
import torch
from torch import nn

import fmpt
from fmpt.cli import main

NAME = "a\x1b[2J\r\n\x9b\u202eb"
ESCAPED = r"a\x1b[2J\r\n\x9b\u202eb"


def assert_escaped(text):
    assert ESCAPED in text and text.replace("\n", "").isprintable(), text


def test_in_a_configs_errors_notes_and_reports(tmp_path, capsys):
    path = tmp_path / f"{NAME}.json"
    path.write_text(json.dumps({"train_batch_size": 1, NAME: 1}))
    with pytest.warns(UserWarning) as caught:
        config = fmpt.read_config(path)
    assert main(["config", str(path)]) == 0
    for text in (str(caught[0].message), repr(config), config._repr_html_(), capsys.readouterr().out):
        assert_escaped(text)
    path = tmp_path / "config.json"
    for values in ({"fp16": {NAME: 1}}, {"zero_optimization": {f"zero_quantized_{NAME}": 1}}):
        path.write_text(json.dumps({"train_batch_size": 1, **values}))
        assert main(["config", str(path)]) == 2
        assert_escaped(capsys.readouterr().err)
    with pytest.raises(SystemExit):
        main(["config", str(path), NAME])
    assert_escaped(capsys.readouterr().err)


def test_in_what_a_run_prints(tmp_path):
    def loss_fn(model, x):
        loss = model["used"](x).mean()
        return loss, {NAME: loss}

    model = nn.ModuleDict({"used": nn.Linear(1, 1), NAME: nn.Linear(1, 1)})
    step = fmpt.build_step(loss_fn)
    with warnings.catch_warnings(record=True, action="always") as caught:
        state, history = fmpt.fit(step, step.init(model), [torch.ones(2, 1)] * 2, progress=False)
    for text in (repr(history), history._repr_html_(), repr(step(state, torch.ones(2, 1))[1]), str(caught[0].message)):
        assert_escaped(text)
    with pytest.raises(fmpt.CheckpointError) as raised:
        fmpt.load(tmp_path / NAME, like=state)
    assert_escaped(str(pickle.loads(pickle.dumps(raised.value))))
