"""Where only `pytorch_lightning` is installed, a run at level 3 on two ranks is the stock one."""

import importlib.util

import pytorch_lightning as pl
import torch

from fmpt.integrations.lightning import FmptStrategy


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Linear(6, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.1)

    def training_step(self, x):
        return (self.layers(x) - x[:, :1]).square().mean()


def trained(strategy):
    module = Module()
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    trainer = pl.Trainer(strategy=strategy, accelerator="cpu", devices=2, max_epochs=2, gradient_clip_val=0.1, **quiet)
    trainer.fit(module, torch.utils.data.DataLoader(torch.randn(16, 6), batch_size=4))
    return module.state_dict()


if __name__ == "__main__":
    assert importlib.util.find_spec("lightning") is None
    torch.testing.assert_close(trained(FmptStrategy(zero=3)), trained("ddp"))
    print("as stock")
