"""A small GPT from scratch on real text, plain and under several compositions: python -m benchmarks.convergence"""

import torch

import fmpt
from benchmarks import common
from examples.data import byte_batches, loss_fn, small_gpt2

STEPS, EVERY = 400, 25
RATE = fmpt.schedules.warmup(fmpt.schedules.cosine(2e-3, STEPS - 20), 20)
SETTINGS = {
    "fp16 + zero 2 + accum 5": (2, {"amp": fmpt.amp("fp16", init_scale=2**12), "zero": 2, "accum": 5}),
    "bf16 + zero 3 + tp 2": (4, {"amp": "bf16", "zero": 3, "tp": 2}),
    "fp16 + compact": (1, {"amp": fmpt.amp("fp16", init_scale=2**12), "compact": True}),
    "bf16 + compact": (1, {"amp": "bf16", "compact": True}),
}


def problem():
    torch.manual_seed(0)
    held_out = byte_batches(1, 128, 64, part=slice(-30_000, None))[0]
    return small_gpt2(dropout=0.0), byte_batches(STEPS, 20, 64, part=slice(-30_000)), held_out


def plain():
    model, batches, held_out = problem()
    optimizer, curve = torch.optim.AdamW(model.parameters()), []
    for at, batch in enumerate(batches):
        optimizer.param_groups[0]["lr"] = RATE(at)
        optimizer.zero_grad()
        loss_fn(model, batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if (at + 1) % EVERY == 0:
            curve.append(loss_fn(model, held_out).item())
    return curve


def composed(settings):
    model, batches, held_out = problem()
    step = fmpt.build_step(loss_fn, optimizer=fmpt.optim.adamw(RATE), clip=1.0, **settings)
    options = {"shard": True, "validation": [held_out], "validate_every": EVERY, "progress": False}
    return fmpt.fit(step, step.init(model), batches, **options)[1]["validation/loss"]


def main():
    from matplotlib import pyplot

    curves = {"plain fp32 PyTorch": plain()}
    curves |= {
        f"{name}, {ranks} rank(s)": fmpt.launch(composed, ranks, (settings,))
        for name, (ranks, settings) in SETTINGS.items()
    }
    gaps = {name: curve[-1] / curves["plain fp32 PyTorch"][-1] - 1 for name, curve in curves.items()}
    rows = [[name, f"{curve[-1]:.4f}", f"{gaps[name]:+.2%}"] for name, curve in curves.items()]
    common.publish("convergence", curves, ["run", "final held-out loss", "against plain"], rows)
    figure, axes = pyplot.subplots(figsize=(6, 3.4), layout="constrained")
    for (name, curve), style in zip(curves.items(), ["-", "x", "+", "1", "2"], strict=True):
        axes.plot(range(EVERY, STEPS + 1, EVERY), curve, style, label=name, markersize=8)
    axes.set(xlabel="step", ylabel="held-out loss")
    axes.legend()
    figure.savefig(common.RESULTS / "convergence.png", dpi=110)
    raise SystemExit(max(map(abs, gaps.values())) > 0.01)


if __name__ == "__main__":
    main()
