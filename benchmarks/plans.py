"""fmpt.plan's peaks beside measured ones, with tp, cp and tiles: python -m benchmarks.plans"""

import argparse
import functools

import torch
import torch.distributed as dist
import transformers

import fmpt
from benchmarks import common
from benchmarks.skipping import activations
from fmpt.sharding.comm.devices import compute_device
from fmpt.step.step import recipe_of

SAVINGS = [{}, {"remat": True}, {"remat": True, "tile": 1024}]
SAVINGS += [{"remat": fmpt.remat(keep_attention=False), "tile": 1024}]
CASES = {  # by the number of ranks
    1: SAVINGS,
    2: [{"tp": 2}, {"tp": 2, **SAVINGS[2]}, {"cp": 2}, {"cp": 2, "remat": True}, {"cp": 2, "zero": 3, **SAVINGS[2]}],
    4: [{"cp": 4, "remat": True}, {"tp": 2, "cp": 2, **SAVINGS[3]}],
}
_UNSAID = {"zero": 0, "pp": 1, "tp": 1, "cp": 1, "remat": False, "tile": None, "offload": False}


def llama(width=128, layers=4):
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": width * 7 // 2, "num_hidden_layers": layers}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads, vocab_size=1024, use_cache=False))


def setting_of(report, **keywords):
    """The one setting of a plan that has these keywords, and no other of those that it chooses."""
    wanted = _UNSAID | keywords
    (found,) = (
        setting
        for setting in report.settings
        if all(repr(setting.keywords.get(name, _UNSAID[name])) == repr(wanted[name]) for name in _UNSAID)
    )
    return found


def measured(model, ids, keywords):
    """The most bytes that any rank has in torch's allocator in its second step, with the state."""
    step = fmpt.build_step(common.loss_fn, **keywords | {"accum": 1})
    states = [step.init(model)]

    def train(ids):
        states.append(step(states.pop(), ids)[0])

    train(ids)
    for _ in range(3):  # so that the step allocates its buffers again, where they are counted
        recipe_of(step).pool.end_step()
    most = torch.tensor(activations(train, ids) + fmpt.memory(states[0]).total, device=ids.device)
    if dist.is_initialized():
        dist.all_reduce(most, dist.ReduceOp.MAX)
    return int(most)


def compared(launch, ranks, make, length, cases, amp=None, rows=1):
    """Give the planned and the measured bytes for each of `cases`."""

    def row():
        return torch.randint(1024, (rows, length), generator=torch.Generator().manual_seed(0)).to(compute_device())

    report = fmpt.plan(make(), ranks, batch=row(), loss_fn=common.loss_fn, amp=amp, fuse=True)
    settings = [setting_of(report, **keywords) for keywords in cases]
    peaks = launch(lambda: [measured(make(), row(), setting.keywords) for setting in settings])
    return zip([setting.total for setting in settings], peaks, strict=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", nargs="+", type=int, default=list(CASES), choices=CASES)
    parser.add_argument("--tokens", type=int, default=5120)
    options = parser.parse_args()
    rows = []
    for ranks in options.ranks:
        launch = functools.partial(fmpt.launch, nprocs=ranks)
        found = compared(launch, ranks, llama, options.tokens, CASES[ranks])
        for keywords, (planned, peak) in zip(CASES[ranks], found, strict=True):
            words = ", ".join(f"{key}={value!r}" for key, value in keywords.items())
            sizes = [f"{planned / 2**20:.1f}", f"{peak / 2**20:.1f}", f"{planned / peak - 1:+.1%}"]
            rows.append([str(ranks), words, *sizes])
    common.publish("plans", rows, ["ranks", "keywords", "planned, MiB", "measured, MiB", "error"], rows)


if __name__ == "__main__":
    main()
