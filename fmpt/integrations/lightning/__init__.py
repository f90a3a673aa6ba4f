"""`Trainer(strategy=FmptStrategy(zero=3))`: Lightning on fmpt."""

from fmpt.integrations.front_ends import require_version

require_version("lightning", least=(2, 5), tested="2.6.6")

from fmpt.integrations.lightning.strategy import FmptStrategy  # noqa: E402

__all__ = ["FmptStrategy"]
