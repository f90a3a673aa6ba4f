"""`Trainer = with_fmpt(Trainer, zero=3)`: the Hugging Face Trainer, and any subclass of it, on fmpt."""

from fmpt.integrations.front_ends import require_version

require_version("transformers", least=(5, 27), tested="5.27.1")
require_version("accelerate", least=(1, 12), tested="1.16.0")

from fmpt.integrations.transformers import deepspeed  # noqa: E402
from fmpt.integrations.transformers.trainer import with_fmpt  # noqa: E402

deepspeed.let_arguments_name_a_config()

__all__ = ["with_fmpt"]
