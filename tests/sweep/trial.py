"""What the sweep asks of one architecture, on two ranks."""

import contextlib
import copy
import functools
import warnings
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

import fmpt
from fmpt.experts.tasks import Product
from fmpt.sharding.collectives.dispatch import Dispatcher
from fmpt.state import layout_of
from fmpt.step.transform import notes_of
from tests import alike
from tests.models import own_loss
from tests.oracle import TOLERANCE
from tests.ranks import rank
from tests.sweep import tiny
from tests.traffic import calls_of

PIECES = 4  # two ranks, and two microbatches on each


def trainable(name, change=None):
    """A model and a batch on which plain PyTorch gives a finite gradient, and the same one twice. Or None."""
    for config in tiny.configs(name):
        with contextlib.suppress(Exception):
            torch.manual_seed(0)
            model = tiny.build(name, change(config) if change else config).float().train()
            for batch in tiny.batches(name, model):
                with contextlib.suppress(Exception):
                    return _without_randomness(model, batch), batch
    return None


def _without_randomness(model, batch):
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    for training in (True, False):
        model.train(training)
        if distance(plain_gradient(model, [batch]), plain_gradient(model, [batch])) < 1e-6:
            return model
    raise ValueError("it draws random numbers in eval mode too, or its gradient is not finite")


def plain_gradient(model, pieces, loss_fn=own_loss):
    model = copy.deepcopy(model)
    for piece in pieces:
        (loss_fn(model, piece) / len(pieces)).backward()
    return {name: w.grad if w.grad is not None else torch.zeros_like(w) for name, w in model.named_parameters()}


def distance(got, want):
    def norm(tensors):
        return sum(float(tensor.double().square().sum()) for tensor in tensors) ** 0.5

    return norm(got[name] - want[name] for name in want) / norm(want.values())


def pieces_of(batch):
    return [{key: value.chunk(PIECES)[at] for key, value in batch.items()} for at in range(PIECES)]


def applied(model, batch, shard=True, **keywords):
    """The gradient that one step applies, which with SGD is its momentum, and the new state."""
    step = fmpt.build_step(own_loss, optimizer=fmpt.optim.sgd(1e-3, momentum=0.5), **keywords)
    state, metrics = step(step.init(model), step.shard(batch) if shard else batch)
    assert not metrics.skipped, "the step was skipped"
    found = fmpt.state_dict(state.replace(master=state.opt_state["momentum_buffer"]), frozen=False)
    return {name: found.get(name, torch.zeros_like(weight)) for name, weight in model.named_parameters()}, state


def under_autocast(model, batch):
    with torch.autocast("cpu", torch.bfloat16):
        return own_loss(model, batch)


def laws(model, batch, **more):
    """Gives remarks, and a trained state."""
    whole, remarks = plain_gradient(model, [batch]), []
    got, state = applied(model, batch, shard=False, **more)
    remarks += _require_exact("fp32", got, whole, model, batch)

    want = whole
    is_coupled = distance(plain_gradient(model, pieces_of(batch)), whole) > TOLERANCE[None]
    if is_coupled:
        remarks.append("the mean of its microbatches is not the whole batch")
    spread = functools.partial(applied, model, batch, zero=3, accum=2, remat=True, **more)
    error = distance(spread(amp="bf16")[0], want)
    if is_coupled or not error < TOLERANCE["bf16"]:
        remarks += _require_exact("sharded fp32", spread()[0], want, model, batch)
    if not error < TOLERANCE["bf16"]:
        # Rounding flips a router's choices or a ReLU's. That is no fault if it does as much to plain autocast.
        theirs = _plain_rounding(model, batch, want)
        assert error < 2 * theirs, f"bf16 is off by {error:.1e}, and plain autocast by {theirs:.1e}"
        remarks.append(f"bf16 is off by {error:.1e}, as plain autocast is by {theirs:.1e}")
    return remarks, state


def _require_exact(label, got, want, model, batch):
    """Statistics over several ranks round otherwise than torch's, which a deep BatchNorm net can amplify. That is no
    fault if plain PyTorch's gradient moves as far when its weights move by one rounding. Gives remarks."""
    error = distance(got, want)
    if error < TOLERANCE[None]:
        return []
    moves = []
    for seed in range(8):
        torch.manual_seed(seed)
        nudged = copy.deepcopy(model)
        for weight in nudged.parameters():
            weight.data *= 1 + torch.finfo().eps * torch.randn_like(weight)
        moves.append(distance(plain_gradient(nudged, [batch]), want))
    assert error < 2 * max(moves), f"{label} is off by {error:.1e}, and rounding moves it by {max(moves):.1e}"
    return [f"{label} is off by {error:.1e}, as rounding moves plain PyTorch by {max(moves):.1e}"]


def _plain_rounding(model, batch, want):
    """The worst of plain autocast and the model cast to bf16, where they run."""
    errors = [0.0]
    halved = {key: x.bfloat16() if x.is_floating_point() else x for key, x in batch.items()}
    for each, pieces in [(model, [batch]), (copy.deepcopy(model).bfloat16(), [halved])]:
        with contextlib.suppress(RuntimeError):
            errors.append(distance(plain_gradient(each, pieces, under_autocast), want))
    return max(errors)


def fused_and_unpadded(model, batch):
    """The law in fp32 with `fuse`, and for text with `unpad` on ragged rows. Gives remarks."""
    fuse, remarks = fmpt.fuse(), []
    want, keywords = plain_gradient(model, [batch]), {}
    if "input_ids" in batch:
        mask = torch.arange(tiny.LENGTH) < torch.tensor([[16], [5], [9], [12], [4], [14], [7], [10]])
        ragged = {**batch, "attention_mask": mask.long(), "labels": batch["labels"].where(mask, -100)}
        batch, keywords = ragged, {"unpad": True, "accum": 2}
        want = plain_gradient(model, [batch])
    with warnings.catch_warnings(record=True, action="always") as caught:
        got, _ = applied(model, batch, shard=False, fuse=fuse, **keywords)
    remarks += _require_exact("fuse or unpad", got, want, model, batch)
    for words in ("keeps its padding", "as one microbatch"):
        remarks += [words] * any(words in str(warning.message) for warning in caught)
    return [*remarks, *(note.partition(",")[0] for note in notes_of([fuse]) or ["fuse takes effect"])]


def skipped(model, batch):
    """The law in fp32 with no keyword, on rows that begin alike. Gives remarks on what was skipped."""
    remarks = []
    for side in ("right", "middle"):
        rows = alike.groups((9, 6), (5, 1, 3, 6), side, words=tiny.WORDS, width=tiny.LENGTH)
        if "decoder_input_ids" in batch:
            rows["decoder_input_ids"] = rows["input_ids"].roll(1, 1)
        step = fmpt.build_step(own_loss)
        with alike.always_pays():
            found = step.gradients(step.init(model), rows).values
        got = {name: found.get(name, torch.zeros_like(weight)) for name, weight in model.named_parameters()}
        remarks += _require_exact(f"padding on the {side}", got, plain_gradient(model, [rows]), model, rows)
        remarks += [f"skips {what}, padded on the {side}" for what in sorted(alike.savings(step))]
    return remarks


def round_trip(model, batch, trained, folder, **more):
    """A start from the model's own folder, and exports that hold and give what transformers' do."""
    own, first, last = (Path(folder, part) for part in ("own", "first", "last"))
    if rank() == 0:
        copy.deepcopy(model).save_pretrained(own)
    dist.barrier()
    theirs = type(model).from_pretrained(own, dtype=torch.float32)
    state = fmpt.build_step(own_loss, zero=3, **more).init(_blank(model), weights=own)
    got = fmpt.state_dict(state) | dict(state.buffers)
    for name, want in (theirs.state_dict() | dict(theirs.named_buffers())).items():
        assert name in got and torch.equal(got[name], want), f"{name} starts otherwise than from_pretrained has it"

    fmpt.export(state, first)
    stored, wanted = (safetensors.torch.load_file(each / "model.safetensors") for each in (first, own))
    assert stored.keys() == wanted.keys(), (
        f"export and save_pretrained differ in {sorted(stored.keys() ^ wanted.keys())}"
    )
    assert all(torch.equal(stored[key], wanted[key]) for key in wanted), "export stores other values"

    fmpt.export(trained, last)
    logits = fmpt.apply(trained, lambda model: model(**batch).logits)
    torch.testing.assert_close(
        type(model).from_pretrained(last)(**batch).logits, logits, msg="the export reloads otherwise"
    )


def _blank(model):
    try:
        with torch.device("meta"):
            return type(model)(copy.deepcopy(model.config)).train()
    except (RuntimeError, NotImplementedError):  # its constructor reads a tensor
        return copy.deepcopy(model).to("meta")


def pipelined(name, folder):
    """As `trial`, for the law in fp32 with two stages."""
    found = trainable(name)
    if found is None:
        return "not built", []
    try:
        got, _ = applied(*found, pp=2, accum=PIECES)
    except fmpt.Error as error:
        return "refused", [str(error)]
    error = distance(got, plain_gradient(found[0], [found[1]]))
    assert error < TOLERANCE[None], f"the pipeline is off by {error:.1e}"
    return "passes", []


def skipping(name, folder):
    """As `trial`, for a text model on rows that begin alike."""
    found = trainable(name) if name.partition("/")[0].endswith("LM") else None
    if found is None:
        return "not built", []
    return "passes", skipped(*found)


def spread_over_positions(name, folder):
    """As `trial`, for a text model with `cp=2`: on one full row, and on padded rows of an odd length."""
    found = trainable(name) if name.partition("/")[0].endswith("LM") else None
    if found is None:
        return "not built", []
    model, batch = found
    length = tiny.LENGTH if "reformer" in name else tiny.LENGTH - 1  # which takes only whole chunks
    mask = torch.arange(length) < torch.tensor([[15], [5], [9]])
    ragged = {key: value[:3, :length].contiguous() for key, value in batch.items()}
    ragged |= {"attention_mask": mask.long(), "labels": ragged["labels"].where(mask, -100)}
    step, remarks = fmpt.build_step(own_loss, cp=2), []
    state = step.init(model)
    for label, rows in {"one row": {key: value[:1] for key, value in batch.items()}, "padded rows": ragged}.items():
        try:
            found = fmpt.state_dict(state.replace(master=step.gradients(state, rows).values), frozen=False)
        except fmpt.Error as error:
            return "refused", [str(error)]
        got = {name: found.get(name, torch.zeros_like(weight)) for name, weight in model.named_parameters()}
        remarks += _require_exact(label, got, plain_gradient(model, [rows]), model, rows)
        said = "every block is split" if "every block" in repr(step) else "some blocks get the whole row"
        remarks.append(f"{said if 'cp: ' in repr(step) else 'nothing is split'}, on {label}")
    return "passes", remarks


def spread_over_experts(name, folder):
    """As `trial`, for a mixture with its router's loss: `ep=2`, `tp=2`, experts in 4 bits, and a round trip."""
    if not tiny.has_experts(name):
        return "has no experts", []
    found = trainable(name, tiny.with_a_routers_loss)
    if found is None:
        return "not built", []
    model, batch = found
    want = plain_gradient(model, [batch])
    try:
        with calls_of(Dispatcher, "fetch") as fetch, calls_of(Product, "forward") as product:
            got, state = applied(model, batch, ep=2)
        remarks = ["weights travel" if fetch.called else "tokens travel"]
        remarks += ["for each product"] * product.called
        remarks += _require_exact("ep", got, want, model, batch)
        remarks += _require_exact("ep with accum", applied(model, batch, ep=2, accum=2, zero=3)[0], want, model, batch)
        remarks += _require_exact("tp", applied(model, batch, tp=2)[0], want, model, batch)
        round_trip(model, batch, state, folder, ep=2)
    except fmpt.Error as error:
        return "refused", [str(error)]
    for key, weight in model.named_parameters():
        weight.requires_grad_(key not in layout_of(state).policy.spread)
    model.load_state_dict(fmpt.state_dict(fmpt.build_step(own_loss, quantize="nf4").init(model)))
    got, _ = applied(model, batch, ep=2, quantize="nf4")
    return "passes", remarks + _require_exact("nf4", got, plain_gradient(model, [batch]), model, batch)


def trial(name, folder):
    """Gives a verdict and its reasons."""
    found = trainable(name)
    if found is None:
        return "not built", []
    try:
        remarks, state = laws(*found)
        remarks += fused_and_unpadded(*found)
        round_trip(*found, state, folder)
    except fmpt.Error as error:
        return "refused", [str(error)]
    return "passes", remarks
