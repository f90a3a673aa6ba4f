"""Lightning scripts whose hooks, overrides and callbacks touch weights, gradients and optimizers, beside stock."""

import functools
import pickle

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import callbacks
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import fmpt
from fmpt.integrations.lightning import FmptStrategy
from tests import models
from tests.integrations.test_lightning import ROWS, Started, X, assert_alike, trainer_of
from tests.ranks import on, rank, world

pytestmark = pytest.mark.filterwarnings("ignore")


class Plain(pl.LightningModule):
    """`seen` has what the hooks have read, and `options` are the trainer's."""

    def __init__(self):
        super().__init__()
        self.net = models.mlp()
        self.seen = []

    def options(self):
        return {}

    def loss(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.seen.append(float(self.loss(batch)))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9, weight_decay=0.01)

    def note_norms(self):
        self.seen.append([-1.0 if each.grad is None else float(each.grad.norm()) for each in self.parameters()])


class HooksAroundBackward(Plain):
    def on_before_zero_grad(self, optimizer):
        self.note_norms()

    def on_before_backward(self, loss):
        self.seen.append(float(loss))

    def on_after_backward(self):
        self.net[0].weight.grad.mul_(0.5)
        self.note_norms()

    def on_before_optimizer_step(self, optimizer):
        self.seen.append(dict(pl.utilities.grad_norm(self, 2)))
        self.net[0].bias.grad = None


class OwnBackward(Plain):
    def options(self):
        return {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1}

    def backward(self, loss):
        (3 * loss).backward()


class ClipsInOptimizerStep(Plain):
    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        closure()
        self.seen.append(float(nn.utils.clip_grad_norm_(self.parameters(), 0.05)))
        optimizer.step()


class SkipsStepsAndKeepsGradients(Plain):
    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        if batch_idx % 2:
            optimizer.step(closure=closure)
        else:
            closure()

    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        if batch_idx % 3 == 0:
            optimizer.zero_grad(set_to_none=False)


class ConfiguresClipping(Plain):
    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        self.clip_gradients(optimizer, 0.05, "value" if self.global_step % 2 else "norm")


class OwnClipping(Plain):
    def options(self):
        return {"gradient_clip_val": 0.05}

    def clip_gradients(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        nn.utils.clip_grad_norm_(self.net[0].parameters(), gradient_clip_val, norm_type=1)


class ChangesItsBatch(Plain):
    def training_step(self, batch, batch_idx):
        batch[0].mul_(2)
        return self.loss(batch)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.seen.append(batch[0])


class FetchesItsBatches(Plain):
    def training_step(self, dataloader_iter):
        return self.loss(next(dataloader_iter)[0])

    def validation_step(self, dataloader_iter):
        self.seen.append(float(self.loss(next(dataloader_iter)[0])))


class Gan(Plain):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 6))

    def configure_optimizers(self):
        optimizers = [torch.optim.Adam(self.generator.parameters(), 0.01), torch.optim.SGD(self.net.parameters(), 0.1)]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.9)]

    def training_step(self, batch, batch_idx):
        of_generator, of_critic = self.optimizers()
        self.toggle_optimizer(of_generator)
        fake = self.generator(torch.randn(len(batch[0]), 2))
        self.manual_backward(F.softplus(-self.net(fake)).mean())
        of_generator.step()
        of_generator.zero_grad()
        self.untoggle_optimizer(of_generator)
        self.lr_schedulers().step()

        self.toggle_optimizer(of_critic)
        self.manual_backward(F.softplus(self.net(fake.detach())).mean() + F.softplus(-self.net(batch[0])).mean())
        self.clip_gradients(of_critic, 0.1, "norm")
        of_critic.step()
        of_critic.zero_grad()
        self.untoggle_optimizer(of_critic)


class AccumulatesByHand(Plain):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        with optimizer.toggle_model(sync_grad=batch_idx % 2 == 1):
            self.manual_backward(self.loss(batch) / 2)
        if batch_idx % 2:
            optimizer.step()
            optimizer.zero_grad()


class ClimbsFirst(Plain):
    """Sharpness-aware minimisation."""

    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        self.manual_backward(self.loss(batch))
        with torch.no_grad():
            steps = [0.3 * each.grad for each in self.parameters()]
            for each, step in zip(self.parameters(), steps, strict=True):
                each.add_(step)
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        with torch.no_grad():
            for each, step in zip(self.parameters(), steps, strict=True):
                each.sub_(step)
        optimizer.step()
        optimizer.zero_grad()


class LearnsInOtherHooks(AccumulatesByHand):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.manual_backward(self.loss(batch).square())

    def validation_step(self, batch, batch_idx):
        with torch.enable_grad():
            self.manual_backward(self.loss(batch))

    def on_validation_end(self):
        self.optimizers().step()
        self.optimizers().zero_grad()


class ReplacesItsOptimizer(Plain):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.trainer.optimizers = [self.configure_optimizers()]


class SchedulesAccumulation(Plain):
    def options(self):
        return {"callbacks": [callbacks.GradientAccumulationScheduler({0: 3, 1: 2})]}


class Thaws(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[0], optimizer)


class IsFineTuned(Plain):
    """Stock's DDP never sums the gradients of a weight that was frozen at first, so all ranks read the same rows."""

    def options(self):
        return {"callbacks": [Thaws()], "use_distributed_sampler": False}

    def configure_optimizers(self):
        return torch.optim.Adam([each for each in self.parameters() if each.requires_grad], 0.01)


class AveragesByEpoch(Plain):
    def __init__(self):
        super().__init__()
        self.net = models.mlp(nn.BatchNorm1d(16))  # whose statistics take one more epoch, without backward

    def options(self):
        return {"callbacks": [callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=1)]}

    def validation_step(self, batch, batch_idx):
        pass


class AveragesByStep(Plain):
    def options(self):
        average = torch.optim.swa_utils.get_ema_avg_fn(0.8)
        return {"callbacks": [callbacks.WeightAveraging(avg_fn=average)]}


class DifferentiatesInValidation(Plain):
    def on_validation_batch_start(self, *args):
        torch.set_grad_enabled(True)

    def validation_step(self, batch, batch_idx):
        x = batch[0].clone().requires_grad_()
        self.seen.append(torch.autograd.grad(self.loss([x, batch[1]]), x)[0])


class HalvingPrecision(Precision):
    def backward(self, tensor, *args, **kwargs):
        super().backward(tensor / 2, *args, **kwargs)

    def clip_grad_by_norm(self, optimizer, clip_val):
        super().clip_grad_by_norm(optimizer, clip_val / 2)


class HasItsOwnPlugin(Plain):
    def options(self):
        return {"plugins": [HalvingPrecision(), *[Started()] * (world() > 1)], "gradient_clip_val": 0.5}


class ReturnsNone(Plain):
    def options(self):
        return {"accumulate_grad_batches": 2}

    def training_step(self, batch, batch_idx):
        return None if batch_idx in (1, 2, 3) else self.loss(batch)


class SearchesALine(Plain):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), 0.1, max_iter=3, history_size=2)


class SearchesALineByHand(SearchesALine):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        def closure():
            self.optimizers().zero_grad()
            loss = self.loss(batch)
            self.manual_backward(loss)
            return loss

        self.optimizers().step(closure=closure)


class HasNoOptimizer(Plain):
    def configure_optimizers(self):
        return None


class IsPruned(Plain):
    def options(self):
        return {"callbacks": [callbacks.ModelPruning("l1_unstructured", amount=0.3)]}


ON_ANY_RANKS = [HooksAroundBackward, OwnBackward, ClipsInOptimizerStep, SkipsStepsAndKeepsGradients, ConfiguresClipping]
ON_ANY_RANKS += [OwnClipping, FetchesItsBatches, Gan, AccumulatesByHand, ReplacesItsOptimizer, SchedulesAccumulation]
ON_ANY_RANKS += [IsFineTuned, AveragesByEpoch, DifferentiatesInValidation, HasItsOwnPlugin, ClimbsFirst, IsPruned]
ON_ANY_RANKS += [AveragesByStep] * hasattr(callbacks, "WeightAveraging")  # which came with Lightning 2.6
ON_ONE_RANK = [ChangesItsBatch, ReturnsNone, SearchesALine, SearchesALineByHand, HasNoOptimizer, LearnsInOtherHooks]


def fitted(kind, keywords, folder, **options):
    torch.manual_seed(0)
    module = kind()
    usual = {"max_epochs": 2, "accumulate_grad_batches": 1, "gradient_clip_val": None, "callbacks": [], "logger": False}
    usual |= {"enable_checkpointing": False, "num_sanity_val_steps": 0}
    trainer = trainer_of(keywords, folder, **usual | module.options() | options)
    trainer.fit(module, DataLoader(ROWS, 8 // world()), DataLoader(ROWS, 28))
    moments = [optimizer.state_dict().get("state") for optimizer in trainer.optimizers]
    return dict(module.state_dict()), module.seen, trainer.global_step, moments


@pytest.mark.parametrize("kind", ON_ANY_RANKS + ON_ONE_RANK)
def test_on_one_rank(kind, tmp_path):
    assert_alike(fitted(kind, {}, tmp_path), fitted(kind, None, tmp_path))


@pytest.mark.parametrize("zero", [0, 2, 3])
@pytest.mark.parametrize("kind", ON_ANY_RANKS)
@pytest.mark.sweep(every=3)
def test_on_two_ranks(kind, zero, tmp_path):
    def run():
        assert_alike(fitted(kind, {"zero": zero}, tmp_path), fitted(kind, None, tmp_path))

    on(2, run)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_hooks_run_without_autocast_and_a_fused_optimizer_is_clipped(precision, tmp_path):
    class Looks(Plain):
        def training_step(self, batch, batch_idx):
            assert self.net(batch[0]).dtype == torch.bfloat16
            return self.loss(batch)

        def on_after_backward(self):
            grad = self.net[0].weight.grad
            assert (grad @ grad.T).dtype == grad.dtype

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1.0, fused=isinstance(self.trainer.strategy, FmptStrategy))

    options = {"precision": precision, "gradient_clip_val": 0.1}
    assert_alike(fitted(Looks, {}, tmp_path, **options)[:2], fitted(Looks, None, tmp_path, **options)[:2], 1e-2)


def test_the_loss_scale_moves_as_stocks_and_passes_through_checkpoints(tmp_path):
    class Overflows(Plain):
        def options(self):
            scaler = torch.amp.GradScaler("cpu", init_scale=64.0, growth_interval=3)
            return {"plugins": [MixedPrecision("16-mixed", "cpu", scaler)], "gradient_clip_val": 0.2}

        def training_step(self, batch, batch_idx):
            self.seen.append(self.trainer.scaler.get_scale())
            return self.loss(batch) * (1e9 if batch_idx == 1 else 1)

        def on_after_backward(self):
            if self.global_step == 0:
                self.seen.append(float(self.net[0].weight.grad.norm()) / self.trainer.scaler.get_scale())

        def on_train_end(self):
            self.trainer.save_checkpoint(tmp_path / "end.ckpt")
            self.seen.append(torch.load(tmp_path / "end.ckpt")["MixedPrecision"])

    assert_alike(fitted(Overflows, {}, tmp_path), fitted(Overflows, None, tmp_path), 2e-3)


@pytest.mark.parametrize(
    ("ranks", "keywords"),
    [(2, {}), (2, {"zero": 3, "remat": True}), pytest.param(4, {"tp": 2}, marks=pytest.mark.long)],
    ids=str,
)
def test_sync_batchnorm_equals_one_process_on_the_joined_batch(ranks, keywords, tmp_path):
    def make():
        torch.manual_seed(0)
        by_channel = [nn.Unflatten(1, (4, 4)), nn.BatchNorm1d(4, momentum=None), nn.Flatten()]
        return models.mlp(nn.BatchNorm1d(16), nn.Tanh(), *by_channel)

    class Normalises(Plain):
        def __init__(self):
            super().__init__()
            self.net = make()

    def run():
        options = {"sync_batchnorm": True, "max_epochs": 1, "accumulate_grad_batches": 2, "gradient_clip_val": None}
        trainer, module = trainer_of(keywords, tmp_path, **options), Normalises()
        sampler = DistributedSampler(ROWS, 2, rank() * 2 // world(), shuffle=False)
        trainer.fit(module, DataLoader(ROWS, 4, sampler=sampler))
        return dict(module.net.state_dict())

    joined = make()
    optimizer = torch.optim.SGD(joined.parameters(), 0.1, momentum=0.9, weight_decay=0.01)
    for at, (x, y) in enumerate(DataLoader(ROWS, 8)):
        (F.cross_entropy(joined(x), y) / 2).backward()
        if at % 2:
            optimizer.step()
            optimizer.zero_grad()
    for got in on(ranks, run):
        assert_alike(got, dict(joined.state_dict()))


def test_weight_counts_each_batch_by_its_rows(tmp_path):
    batches = [(X[at], X[at, :3].argmax(1)) for at in torch.arange(28).split([2, 9, 5, 12])]

    def run():
        torch.manual_seed(0)
        options = {"max_epochs": 2, "accumulate_grad_batches": 2, "use_distributed_sampler": False}
        trainer, module = trainer_of({"weight": lambda batch: len(batch[0])}, tmp_path, **options), Plain()
        trainer.fit(module, DataLoader(batches[rank() :: 2], None))
        return dict(module.state_dict())

    torch.manual_seed(0)
    joined = Plain()
    trainer_of(None, tmp_path, max_epochs=2, accumulate_grad_batches=1).fit(joined, DataLoader(ROWS, 28))
    assert_alike(on(2, run)[0], dict(joined.state_dict()))


class Doubling:
    """Overrides that a subclass of either strategy may have."""

    def training_step(self, *args):
        return 2 * super().training_step(*args)

    def post_backward(self, loss):
        self.lightning_module.note_norms()

    def optimizer_step(self, optimizer, *args, **kwargs):
        optimizer.param_groups[0]["lr"] *= 0.9
        return super().optimizer_step(optimizer, *args, **kwargs)


class DoublingFmpt(Doubling, FmptStrategy):
    pass


def test_a_subclass_of_the_strategy_is_called_or_refused(tmp_path):
    class DoublingDdp(Doubling, DDPStrategy):
        pass

    class Wraps(FmptStrategy):
        def configure_ddp(self):
            self.model = nn.parallel.DistributedDataParallel(self.model)

    def run():
        with_strategy = functools.partial(fitted, Plain, None, tmp_path)
        ours = pickle.loads(pickle.dumps(DoublingFmpt(zero=2)))
        assert_alike(with_strategy(strategy=ours), with_strategy(strategy=DoublingDdp()))
        with pytest.raises(fmpt.ConfigError, match=r"Wraps.*wrapped the module in a DistributedDataParallel"):
            with_strategy(strategy=Wraps())

    on(2, run)


def test_a_module_that_went_through_torch_compile(tmp_path):
    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh()

    class Decays(Plain):
        def __init__(self):
            super().__init__()
            self.net = Net(6, 3)

        def training_step(self, batch, batch_idx):
            return self.loss(batch) + self.net.weight.square().sum()

    def trained(keywords, prepare):
        torch.manual_seed(0)
        module = Decays()
        trainer_of(keywords, tmp_path, max_epochs=1).fit(prepare(module), DataLoader(ROWS, 7))
        return dict(module.state_dict())

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    graphs = []
    assert_alike(trained({}, functools.partial(torch.compile, backend=backend)), trained(None, lambda module: module))
    assert any("linear" in code for code in graphs)
