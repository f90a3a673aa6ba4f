"""Whatever a config or a checkpoint holds, reading it gives a result or an `fmpt.Error`."""

import copy
import json
import shutil
import tempfile
import warnings
from pathlib import Path

import hjson
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fmpt
from fmpt.checkpoint import folder
from fmpt.integrations.configs.python_syntax import assignments
from tests import models
from tests.integrations.test_colossalai import NEW, OLD
from tests.oracle import same_bits
from tests.programs import ROOT

JSON = (ROOT / "examples/ds_config.json").read_text()
WORDS = [
    "auto",
    "cpu",
    "Adam",
    "SGD",
    "WarmupCosineLR",
    "WarmupDecayLR",
    "linear",
    "enabled",
    "betas",
    "total_num_steps",
]
WORDS += [
    "pipeline",
    "torch_autocast",
    "offload_optimizer",
    "tensor_parallel",
    "autotp_size",
    "train_batch_size",
    "device",
]
scalars = (
    st.none()
    | st.booleans()
    | st.integers(-2, 9)
    | st.integers()
    | st.floats()
    | st.sampled_from(WORDS)
    | st.text(max_size=3)
)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=3),
    max_leaves=5,
)
scraps = st.binary(max_size=4) | st.sampled_from(
    [b"'''", b'"', b"/*", b"[", b"{", b"**", b"-", b"1e999", b"None", b"\\u", b"\0", b"=x", b"\n"]
)


def spliced(data, original):
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, len(original)))
        original = original[:at] + data.draw(scraps) + original[at + data.draw(st.sampled_from([0, 1, 1, 5, 9999])) :]
    return original


def reshaped(data, tree):
    """`tree` with one node, at any depth, replaced, added or removed."""
    tree = node = copy.deepcopy(tree)
    while True:
        key = data.draw(st.sampled_from([*node, *WORDS[-6:-4]] if isinstance(node, dict) else range(len(node))))
        child = node.get(key) if isinstance(node, dict) else node[key]
        if not (child and isinstance(child, dict | list) and data.draw(st.integers(0, 4))):
            break
        node = child
    if child is not None and not data.draw(st.integers(0, 4)):
        del node[key]
    else:
        node[key] = data.draw(values)
    return tree


@given(st.data())
def test_configs(data):
    kind = data.draw(st.sampled_from(["bytes.json", "tree.json", "bytes.py", "tree.py"]))
    if kind == "tree.json":
        content = json.dumps(reshaped(data, reshaped(data, hjson.loads(JSON, object_pairs_hook=dict)))).encode()
    elif kind == "tree.py":
        tree = reshaped(data, assignments(data.draw(st.sampled_from([OLD, NEW]))))
        content = "\n".join(
            f"{key} = {json.loads(json.dumps(value, default=str))!r}" for key, value in tree.items()
        ).encode()
    else:
        content = spliced(data, (JSON if kind == "bytes.json" else data.draw(st.sampled_from([OLD, NEW]))).encode())
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        Path(scratch, kind).write_bytes(content)
        try:
            config = fmpt.read_config(Path(scratch, kind), {"optimizer.params.lr": 0.1})
        except fmpt.ConfigError as error:
            assert kind in str(error)
        else:
            assert isinstance(fmpt.build_step(len, **config), fmpt.Step) and compile(config.source(), kind, "exec")


@given(st.data())
def test_checkpoints(data):
    model = models.mlp(nn.BatchNorm1d(4), width=4)
    model[0].bias.requires_grad_(False)
    like, good = fmpt.build_step(len).init(model), ROOT / "tests/checkpoint/format1"
    with tempfile.TemporaryDirectory() as scratch:
        broken, resealed = shutil.copytree(good, Path(scratch, "copy")), data.draw(st.booleans())
        if resealed:  # past the checksum, to the code that interprets the manifest
            folder.commit(broken, "0" * 16, reshaped(data, folder.manifest(good)))
        else:
            file = data.draw(st.sampled_from(sorted(broken.glob("fmpt-*"))))
            file.write_bytes(spliced(data, file.read_bytes()))
        try:
            state = fmpt.load(broken, like)
        except fmpt.CheckpointError as error:
            assert scratch in str(error)
        else:
            assert resealed or same_bits(state, fmpt.load(good, like))
