import pickle

import pytest
import safetensors.torch
import torch

import fmpt
from tests import models
from tests.oracle import leaves, same_bits, tree_map
from tests.ranks import on


def trained(**settings):
    step = fmpt.build_step(models.mse, **settings)
    return step, step(step.init(models.mlp()), models.points()[0])[0]


def test_is_an_immutable_pytree_of_tensors():
    _, state = trained(amp="bf16")
    assert all(isinstance(leaf, torch.Tensor) for leaf in leaves(state))
    assert "bf16" in repr(state) and "<table>" in state._repr_html_()
    for change in (lambda: setattr(state, "step", 3), lambda: state.opt_state.clear(), lambda: pickle.dumps(state)):
        with pytest.raises(fmpt.StateError):
            change()
    with pytest.raises(fmpt.StateError, match="Did you mean 'lr_factor'"):
        state.replace(lr_facter=1)
    with pytest.raises(fmpt.StateError, match="leaves are tensors"):
        state.replace(extras={"count": 0})
    with pytest.raises(fmpt.StateError, match="no longer"):
        state.replace(master=tree_map(torch.Tensor.double, state.master))


def test_every_use_of_a_donated_state_is_an_error():
    step, state = trained(donate=True, amp="bf16")
    fork, view, master = state.replace(lr_factor=0.5), tree_map(torch.detach, state), state.master
    address, batch = master["0.weight"].data_ptr(), models.points()[0]
    new, _ = step(state, batch)
    uses = [lambda: step(state, batch), lambda: step(fork, batch), lambda: step(view, batch), lambda: state.step]
    uses += [lambda: master["0.weight"], lambda: fmpt.state_dict(state), lambda: leaves(state), state.replace]
    for use in uses:
        with pytest.raises(fmpt.StateError, match="donated"):
            use()
    assert "donated" in repr(state) and new.master["0.weight"].data_ptr() == address


@pytest.mark.parametrize(
    "settings", [{}, {"amp": "bf16", "zero": 2}, {"zero": 1}, {"zero": 3, "offload": True}, {"tp": 2}]
)
def test_params_follow_master_and_master_follows_params(settings):
    def run():
        (step, first), (_, second), batch = trained(**settings), trained(**settings), models.points()[1]
        a, b = fmpt.state_dict(first), fmpt.state_dict(second)
        model = models.mlp()
        model.load_state_dict({name: (a[name] + b[name]) / 2 for name in a})
        want = step.evaluate(step.init(model), batch).loss
        mean = tree_map(lambda a, b: (a + b) / 2, first, second)
        assert step.evaluate(mean, batch).loss == want == step(mean, batch)[1].loss
        assert step.evaluate(first.replace(master=mean.master), batch).loss == want
        assert step(mean, batch)[0].step.dtype == torch.int64
        assert same_bits(first.replace(params=tree_map(torch.clone, first.params)), first)
        zeroed = first.replace(params={"0.weight": torch.zeros_like(first.params["0.weight"])})
        torch.testing.assert_close(fmpt.state_dict(zeroed), {**a, "0.weight": torch.zeros(16, 6)}, rtol=0, atol=0)

    on(2, run)


def test_state_dict_owns_its_memory_and_weights_are_aligned(tmp_path):
    model = models.gpt2(n_embd=12)
    model.transformer.wpe.requires_grad_(False)
    state = fmpt.build_step(models.own_loss, amp="fp16").init(model)
    exported = fmpt.state_dict(state, dtype=torch.bfloat16)
    assert list(exported) == list(model.state_dict())
    assert all(value.untyped_storage().nbytes() == 2 * value.numel() for value in exported.values())
    safetensors.torch.save_file(exported, tmp_path / "tied.safetensors")
    assert set(exported) - set(fmpt.state_dict(state, frozen=False)) == {"transformer.wpe.weight"}
    assert all(part.data_ptr() % 16 == 0 for part in state.params.values())
    with pytest.raises(KeyError, match="frozen"):
        state.master["transformer.wpe.weight"]


def test_a_model_may_be_a_pytree_of_tensors():
    def loss_fn(tree, batch):
        hidden = (batch["x"] @ tree["layers"][0]).tanh()
        return (hidden @ tree["layers"][1] + tree["bias"] - batch["y"]).square().mean()

    def run():
        torch.manual_seed(0)
        tree, (batch,) = {"layers": (torch.randn(6, 5), torch.randn(5, 3)), "bias": torch.zeros(3)}, models.points(1)
        step = fmpt.build_step(loss_fn, zero=3, accum=2, optimizer=fmpt.optim.sgd(0.1))
        state, _ = step(step.init(tree), step.shard(batch))
        want = tree_map(lambda w, g: w - 0.1 * g, tree, torch.func.grad(loss_fn)(tree, batch))
        torch.testing.assert_close(fmpt.apply(state, lambda tree: tree), want)
        assert set(state.master) == {"layers.0", "layers.1", "bias"}

    on(2, run)
