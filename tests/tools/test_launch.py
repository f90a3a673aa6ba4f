import os
import signal
import threading
from pathlib import Path

import cloudpickle
import pytest
import torch

import fmpt
from tests.oracle import same_bits


def test_local_code_and_states_go_both_ways(capsys):
    class Net(torch.nn.Linear):
        pass

    def train(state):
        step = fmpt.build_step(lambda model, x: model(x).square().mean(), zero=3, amp="bf16")
        print(f"hello from rank {step.data_rank}")
        state, metrics = step(step.init(state), step.shard(torch.ones(4, 3)))
        return {"state": state, "weights": fmpt.state_dict(state), "metrics": metrics, "net": Net(1, 1)}

    result = fmpt.launch(train, 2, (fmpt.build_step(len).init(Net(3, 70)),))
    assert capsys.readouterr().out == "hello from rank 0\n" and type(result["net"]) is Net
    assert same_bits(fmpt.state_dict(result["state"]), result["weights"]) and result["metrics"].weight == 4
    assert result["state"].opt_state["exp_avg"]["weight"].shape == (70, 3)
    step = fmpt.build_step(lambda model, x: model(x).mean(), zero=3, amp="bf16")
    assert step(result["state"], torch.ones(1, 3))[0].step == 2


@pytest.mark.parametrize(
    ("how", "kind", "words"),
    [
        ("raise", fmpt.RankError, r"(?s)Rank 1 failed.*in loss_fn.*KeyError: 'planted'"),
        ("kill", fmpt.RankError, "Rank 1 was killed by signal 9"),
        ("interrupt", KeyboardInterrupt, None),
    ],
)
def test_all_ranks_stop_and_none_is_left(how, kind, words, tmp_path):
    parent = os.getpid()

    def loss_fn(model, x):
        if os.environ["RANK"] == "1":
            if how == "raise":
                raise KeyError("planted")
            os.kill(*{"kill": (os.getpid(), signal.SIGKILL), "interrupt": (parent, signal.SIGINT)}[how])
            threading.Event().wait()
        return model(x).mean()

    def train():
        (tmp_path / f"pid{os.getpid()}").touch()
        step = fmpt.build_step(loss_fn, zero=3)
        step(step.init(torch.nn.Linear(3, 3)), torch.ones(1, 3))

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    with pytest.raises(kind, match=words):
        fmpt.launch(train, 2)
    signal.signal(signal.SIGINT, before)
    assert [Path("/proc", path.name[3:]).exists() for path in tmp_path.glob("pid*")] == [False, False]


def test_a_function_may_name_torchs_unusual_modules():
    def train():
        torch.backends.cudnn.benchmark = True
        torch.backends.mkldnn.enabled = False
        return torch.backends.cudnn.benchmark, torch.backends.mkldnn.enabled, torch.ops.aten.neg(torch.ones(())).item()

    assert fmpt.launch(train, 1) == (True, False, -1)


def test_what_cannot_be_sent_is_refused():
    with pytest.raises(fmpt.ConfigError, match="cannot be sent"):
        fmpt.launch(print, 2, (threading.Lock(),))
    with pytest.raises(fmpt.ConfigError, match="nprocs=0"):
        fmpt.launch(print, 0)


def test_ranks_draw_alike_from_the_callers_seed():
    def draw():
        drawn = [torch.zeros(3), torch.zeros(3)]
        torch.distributed.all_gather(drawn, torch.randn(3))
        return drawn

    torch.manual_seed(0)
    want = torch.randn(3, generator=torch.Generator().manual_seed(int(torch.randint(1 << 62, ()))))
    torch.manual_seed(0)
    torch.testing.assert_close(fmpt.launch(draw, 2), [want, want])


@pytest.mark.parametrize("make", [fmpt.context_parallel, fmpt.expert_parallel])
def test_a_transform_can_be_sent_to_the_ranks(make):
    assert repr(cloudpickle.loads(cloudpickle.dumps(make(2)))) == repr(make(2))
