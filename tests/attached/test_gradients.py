"""Scripts that run their own backward and touch `.grad`, attached and in plain PyTorch on the whole batch."""

import copy

import pytest
import torch
from torch import nn

import fmpt
from tests import models
from tests.ranks import on, rank, world

LAYOUTS = [(1, [{}]), (2, [{}, {"zero": 1}, {"zero": 2}, {"zero": 3}, {"tp": 2}])]


class Plain:
    """What a script uses of `Attached`, in plain PyTorch."""

    def run(self, fn, batch, last=True):
        return fn(batch)

    def apply(self, fn, *args):
        with torch.no_grad():
            return fn(*args)

    clip_grad_norm_ = staticmethod(nn.utils.clip_grad_norm_)


class Script:
    """Three updates of two batches each. A subclass changes a part, and notes what it reads in `seen`."""

    def __init__(self):
        torch.manual_seed(0)
        self.model = models.mlp()
        self.prepare()
        self.optimizers = self.make_optimizers()
        self.seen = []

    def prepare(self):
        pass

    def make_optimizers(self):
        return [torch.optim.SGD(self.model.parameters(), 0.1, momentum=0.9, weight_decay=0.1)]

    def train(self, front, own_rows):
        self.front = front
        for number in range(3):
            for at, batch in enumerate(models.points(2, 8, number)):
                self.number, self.at = number, at
                front.run(self.training_step, own_rows(batch), last=self.at == 1)
                self.after_a_batch(own_rows(batch))
            self.update()

    def loss(self, batch):
        return models.mse(self.model, batch) / 2

    def training_step(self, batch):
        self.loss(batch).backward()

    def after_a_batch(self, batch):
        pass

    def update(self):
        self.optimizers[0].step()
        self.model.zero_grad()

    def note(self, value):
        self.seen.append(None if value is None else value.detach().cpu().clone())


class Clips(Script):
    def update(self):
        self.note(self.front.clip_grad_norm_(self.model.parameters(), 0.1))
        self.note(self.model[2].weight.grad)
        self.note(self.front.clip_grad_norm_(self.model[0].parameters(), 0.01, norm_type=1))
        super().update()


class MasksAfterEachBackward(Script):
    def training_step(self, batch):
        super().training_step(batch)
        self.model[0].weight.grad[:4] = 0
        self.model[4].bias.grad.mul_(0.5)


class ReplacesAndDrops(Script):
    def update(self):
        first = self.model[0].weight.grad
        self.model[0].weight.grad = first.sign() * 0.01
        self.model[2].bias.grad = None
        self.note(self.model[2].bias.grad)
        super().update()
        self.note(first)


class ZeroesBetweenForwardAndBackward(Script):
    def training_step(self, batch):
        loss = self.loss(batch)
        if self.at == 0:
            self.note(self.model[0].bias.grad)
            self.model.zero_grad(set_to_none=self.number == 1)
        loss.backward()

    def update(self):
        self.optimizers[0].step()


class RunsBackwardTwiceOrNever(Script):
    def training_step(self, batch):
        if (self.number, self.at) == (1, 1):
            return
        output = self.model(batch["x"])
        output.square().mean().backward(retain_graph=True)
        output.backward(torch.full_like(output, 1 / len(output)))


class FreezesAndThawsInAStep(Script):
    def prepare(self):
        self.model[0].requires_grad_(False)

    def training_step(self, batch):
        self.model[0].requires_grad_(self.number > 0 or self.at == 1)
        self.model[2].weight.requires_grad = self.number != 1
        super().training_step(batch)

    def update(self):
        self.note(self.model[0].bias.grad)
        self.note(self.model[2].weight.grad)
        super().update()


class ThawsInsideForward(Script):
    def prepare(self):
        self.model[4].requires_grad_(False)
        self.model[4].register_forward_pre_hook(self.thaw)

    def thaw(self, layer, inputs):
        layer.bias.requires_grad_(True)


class LeavesALayerOutOfTheOptimizer(Clips):
    def make_optimizers(self):
        return [torch.optim.SGD(self.model[2:].parameters(), 0.1)]


class HooksAndMarksAWeight(Script):
    def prepare(self):
        self.model[2].weight.register_hook(lambda grad: grad * 3)
        self.model[0].weight.gain = 2.0
        self.model[0].register_forward_hook(lambda layer, inputs, output: output * layer.weight.gain)

    def update(self):
        self.model[0].weight.gain += 1
        super().update()


class PenalisesWeightsAndGradients(Script):
    def loss(self, batch):
        weights = list(self.model.parameters())
        output = self.model(batch["x"])
        (slope,) = torch.autograd.grad(output.mean(), weights[-1], create_graph=True)
        return output.square().mean() + slope.sum() + 0.1 * sum(weight.square().sum() for weight in weights)


class AlternatesTwoOptimizersInAStep(Script):
    """As a GAN does: the first layer's graph outlives the update of the others, which are also clamped."""

    def make_optimizers(self):
        return [torch.optim.Adam(self.model[:1].parameters(), 0.01), torch.optim.SGD(self.model[1:].parameters(), 0.1)]

    def training_step(self, batch):
        first, second = self.optimizers
        hidden = self.model[0](batch["x"])
        second.zero_grad()
        self.model[1:](hidden.detach()).square().mean().backward()
        second.step()
        self.model[4].weight.data.clamp_(-0.1, 0.1)
        first.zero_grad()
        self.model[1:](hidden).mean().backward()
        first.step()

    def update(self):
        pass


class WritesBetweenForwardAndBackward(Script):
    def training_step(self, batch):
        loss = self.loss(batch)
        for weight in self.model.parameters():
            weight.data.mul_(0.9)
        loss.backward()


class RunsBackwardOutsideATrainingStep(Script):
    def after_a_batch(self, batch):
        if self.at == 0:
            self.loss(batch).backward()
            return

        def saliency():
            with torch.enable_grad():
                x = batch["x"].to(self.model[0].weight.device).clone().requires_grad_()
                self.model[0].bias.square().sum().backward()
                return torch.autograd.grad(self.model(x).sum(), x)[0].sum()

        self.front.apply(saliency)


class KeepsAListOfBuffers(Script):
    def prepare(self):
        self.model.register_buffer("calls", torch.zeros(()))
        self.model.register_buffer("queue", torch.zeros(1))

    def training_step(self, batch):
        self.model.calls += 1
        self.model.queue = torch.cat([self.model.queue, self.model.calls[None]])
        super().training_step(batch)

    def train(self, front, own_rows):
        calls = self.model.state_dict()["calls"]
        super().train(front, own_rows)
        self.note(calls)


def compare(kind, keywords):
    want, got = kind(), kind()
    want.train(Plain(), lambda batch: batch)
    attached = fmpt.attach(got.model, got.optimizers, **keywords)
    device = got.model[0].weight.device
    parts, part = (1, 0) if keywords.keys() & {"tp", "pp"} else (world(), rank())
    got.train(attached, lambda batch: {key: values.chunk(parts)[part].to(device) for key, values in batch.items()})
    attached.detach()
    message = lambda text: f"{kind.__name__}, {keywords}: {text}"  # noqa: E731
    torch.testing.assert_close(got.seen, want.seen, msg=message)
    torch.testing.assert_close(got.model.state_dict(), want.model.state_dict(), msg=message)


@pytest.mark.any_device
@pytest.mark.sweep(every=6)
@pytest.mark.parametrize("kind", [*Script.__subclasses__(), LeavesALayerOutOfTheOptimizer])
@pytest.mark.parametrize(("ranks", "layouts"), LAYOUTS)
def test_a_script_gives_the_plain_result(kind, ranks, layouts):
    if ranks > 1 and kind is not PenalisesWeightsAndGradients:  # which pp refuses
        layouts = [*layouts, {"pp": 2}]
    on(ranks, lambda: [compare(kind, keywords) for keywords in layouts])


def test_at_level_0_one_rank_alone_reads_its_own_gradient_and_then_the_mean():
    def run():
        script, want = Script(), Script().model
        attached = fmpt.attach(script.model, script.optimizers)
        first, second = models.points(2, 8, seed=rank())
        attached.run(script.training_step, first, last=False)
        if rank() == 0:
            (models.mse(want, first) / 2).backward()
            torch.testing.assert_close(script.model[0].weight.grad, want[0].weight.grad)
            assert type(script.model[0].weight.grad) is torch.Tensor
        attached.run(script.training_step, second)
        want.zero_grad()
        sum(models.mse(want, batch) / 4 for seed in (0, 1) for batch in models.points(2, 8, seed)).backward()
        if rank() == 0:
            torch.testing.assert_close(script.model[0].weight.grad, want[0].weight.grad)
        attached.clip_grad_norm_(script.model.parameters(), 0.01)
        attached.step()
        return script.model.state_dict()

    torch.testing.assert_close(*on(2, run), rtol=0, atol=0)


def test_no_gradient_shows_the_loss_scale_and_clamping_hides_no_overflow():
    script, want = Script(), Script().model
    outside, (batch,) = nn.Parameter(torch.ones(3)), models.points(1)
    models.mse(lambda x: want(x) * outside, batch).backward()
    plain, outside.grad = outside.grad, None
    attached = fmpt.attach(script.model, script.optimizers, amp=fmpt.amp("fp16", init_scale=1024.0))
    attached.run(lambda batch: models.mse(lambda x: script.model(x) * outside, batch).backward(), batch)
    torch.testing.assert_close(outside.grad, plain, rtol=0, atol=2e-3)
    torch.testing.assert_close(script.model[0].weight.grad, want[0].weight.grad, rtol=0, atol=2e-3)

    before = copy.deepcopy(script.model.state_dict())
    attached.run(lambda batch: (script.loss(batch) * 1e9).backward(), batch)
    for weight in script.model.parameters():
        weight.grad.nan_to_num_().clamp_(-1, 1)
    assert attached.step().skipped
    torch.testing.assert_close(script.model.state_dict(), before, rtol=0, atol=0)


def test_arithmetic_on_weights_inside_a_step_keeps_their_precision():
    script, want = Script(), Script().model[0].weight * 0.999
    attached = fmpt.attach(script.model, script.optimizers, amp="bf16")

    def decay(batch):
        script.loss(batch)
        with torch.no_grad():
            script.model[0].weight.copy_(0.999 * script.model[0].weight)

    attached.run(decay, models.points()[0])
    assert torch.equal(script.model[0].weight, want)


class WritesInForwardAndThroughViews(Script):
    def prepare(self):
        self.model[2].register_forward_pre_hook(self.constrain)

    def constrain(self, layer, inputs):
        layer.weight.data = torch.renorm(layer.weight.data, 2, 0, 0.3) * 0.9
        with torch.no_grad():
            layer.bias.clamp_(max=0.1)

    def training_step(self, batch):
        with torch.no_grad():
            self.model[0].weight[1].zero_()
            nn.init.eye_(self.model[4].weight)
        super().training_step(batch)
        self.note(self.model[2].weight)


class WritesInForwardToAParameterThatItKept(Script):
    def prepare(self):
        self.bias = self.model[4].bias
        self.model[2].register_forward_pre_hook(self.halve)

    def halve(self, layer, inputs):
        self.bias.data.mul_(0.5)


@pytest.mark.any_device
def test_a_forward_may_write_to_weights_that_are_not_rounded_or_recomputed():
    compare(WritesInForwardAndThroughViews, {})
    compare(WritesInForwardToAParameterThatItKept, {})
    for keywords in ({"amp": "bf16"}, {"remat": True}):
        script = WritesInForwardAndThroughViews()
        attached = fmpt.attach(script.model, script.optimizers, **keywords)
        with pytest.raises(fmpt.ModelError, match="outside forward"):
            attached.run(script.loss, models.points()[0])


class ReplacesAndMovesLayersAfterAttach(Script):
    def train(self, front, own_rows):
        self.model[2].bias, self.model[0].bias = self.model[0].bias, nn.Parameter(self.model[2].bias.detach().clone())
        super().train(front, own_rows)


def test_parameters_are_found_wherever_the_script_has_put_them():
    compare(ReplacesAndMovesLayersAfterAttach, {})


def test_copies_and_penalties_in_a_step_have_the_exact_weights():
    script, want = Script(), Script().model[0].weight.detach()
    weight = script.model[0].weight
    attached = fmpt.attach(script.model, script.optimizers, amp="bf16")

    def penalise(batch):
        assert torch.equal(weight.clone().detach(), want)
        assert torch.equal(nn.utils.parameters_to_vector([weight]), want.flatten())
        assert torch.autograd.grad(script.loss(batch), weight)[0].dtype == torch.float32
        (1e4 * (weight - want).square().sum() + weight.sum()).backward()

    attached.run(penalise, models.points()[0])
    assert torch.equal(weight.grad, torch.ones_like(want))


def test_a_tensor_that_joins_the_loss_late_has_no_loss_scale_in_its_gradient():
    script, late, (batch,) = Script(), nn.Parameter(torch.ones(())), models.points(1)
    attached = fmpt.attach(script.model, script.optimizers, amp=fmpt.amp("fp16", init_scale=64.0))
    attached.run(script.training_step, batch)
    attached.run(script.training_step, batch)
    attached.run(lambda batch: (script.loss(batch) + 3 * late).backward(), batch)
    assert late.grad == 3


def test_one_backward_serves_two_models_whose_calls_are_nested():
    def gradients(attach):
        first, second, (batch,) = Script(), Script(), models.points(1)
        outer, inner = [attach(script.model, script.optimizers) for script in (first, second)]
        step = lambda batch: (first.loss(batch) * second.loss(batch)).backward()  # noqa: E731
        outer.run(lambda batch: inner.run(step, batch), batch)
        return [script.model[0].weight.grad for script in (first, second)]

    torch.testing.assert_close(gradients(fmpt.attach), gradients(lambda *given: Plain()))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_model_that_cannot_be_attached_keeps_its_weights_and_buffers():
    model = nn.Sequential(nn.BatchNorm1d(2), torch.jit.script(nn.Linear(2, 2)))
    want = copy.deepcopy(model.state_dict())
    with pytest.raises(fmpt.ModelError, match="TorchScript"):
        fmpt.attach(model)
    torch.testing.assert_close(model.state_dict(), want)
    mean = model[0].running_mean
    fmpt.attach(model[0])
    assert model[0].running_mean is mean
    with pytest.raises(fmpt.ModelError, match="attached already"):
        fmpt.attach(model[0])
    with pytest.raises(fmpt.ModelError, match="cannot be traced"):
        torch.jit.trace(model[0], torch.ones(2, 2))


def test_backward_for_chosen_weights_is_refused_if_tp_splits_them():
    def run():
        script, (batch,) = Script(), models.points(1)
        attached = fmpt.attach(script.model, script.optimizers, tp=2)
        with pytest.raises(fmpt.Error, match="which tp splits"):
            attached.run(lambda batch: script.loss(batch).backward(inputs=list(script.model.parameters())), batch)
        attached.detach()

    on(2, run)


def test_what_cannot_be_real_raises_at_that_access():
    script, (batch,) = Script(), models.points(1)
    weight = script.model[0].weight
    attached = fmpt.attach(script.model, script.optimizers, weight=lambda batch: len(batch["x"]))
    with pytest.raises(fmpt.ModelError, match="post-accumulate hook"):
        weight.register_post_accumulate_grad_hook(print)
    with pytest.raises(fmpt.LossError, match="create_graph"):
        attached.run(lambda batch: script.loss(batch).backward(create_graph=True), batch)
    with pytest.raises(fmpt.ModelError, match="Call backward inside"):
        attached.run(script.loss, batch).backward()
    with pytest.raises(fmpt.LossError, match="backward"):
        attached.run(lambda batch, backward=torch.autograd.backward: backward(script.loss(batch)), batch)
    attached.run(script.training_step, batch, last=False)
    with pytest.raises(fmpt.ConfigError, match="before the last batch"):
        weight.grad  # noqa: B018
    weight.register_hook(lambda grad: weight.grad)
    with pytest.raises(fmpt.ModelError, match="middle of backward"):
        attached.run(script.training_step, batch)
