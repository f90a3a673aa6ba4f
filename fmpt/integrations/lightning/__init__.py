"""`Trainer(strategy=FmptStrategy(zero=3))`: Lightning on fmpt, under either of its package names."""

from fmpt.integrations.lightning import packages
from fmpt.integrations.lightning.strategy import FmptStrategy

packages.require_one()
packages.register(FmptStrategy)

__all__ = ["FmptStrategy"]
