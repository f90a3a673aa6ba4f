"""`SyncBatchNorm` through `fmpt.gather`.

torch's own refuses the CPU, counts twice the rows of ranks that split one model, and starts collectives that fmpt's
order of them does not know.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

import fmpt


@contextlib.contextmanager
def synchronized(model: nn.Module) -> Iterator[None]:
    """Have the model's `SyncBatchNorm` layers use fmpt's collectives, unless they have a process group of their own."""
    layers = [layer for layer in model.modules() if type(layer) is nn.SyncBatchNorm and layer.process_group is None]
    for layer in layers:
        layer.__class__ = SyncBatchNorm
    try:
        yield
    finally:
        for layer in layers:
            layer.__class__ = nn.SyncBatchNorm


class SyncBatchNorm(nn.SyncBatchNorm):
    """Normalises with the statistics of all data ranks' rows."""

    def forward(self, input: Tensor) -> Tensor:
        """Give this rank's rows of what BatchNorm gives for the joined batch."""
        if not self.training or input.ndim < 2:
            return super().forward(input)  # which needs no other rank, or raises
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        mean, variance, count = _joined_moments(values)
        if self.track_running_stats:
            self._track(mean, variance * count / (count - 1).clamp(min=1))
        by_channel = [-1] + [1] * (input.ndim - 2)
        scale = (variance + self.eps).rsqrt()
        if self.weight is not None:
            scale = scale * self.weight
        output = (values - mean.view(by_channel)) * scale.view(by_channel)
        if self.bias is not None:
            output = output + self.bias.view(by_channel)
        return output.to(input.dtype)

    @torch.no_grad()
    def _track(self, mean: Tensor, variance: Tensor) -> None:
        assert self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        momentum = self.momentum
        if momentum is None:
            momentum = 1 / int(self.num_batches_tracked)
        self.running_mean.lerp_(mean.to(self.running_mean.dtype), momentum)
        self.running_var.lerp_(variance.to(self.running_var.dtype), momentum)


def _joined_moments(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each channel's mean, biased variance and count, over all data ranks."""
    dims = [0, *range(2, values.ndim)]
    own_count = values.numel() // values.shape[1]
    if own_count:
        own_variance, own_mean = torch.var_mean(values, dims, correction=0)
    else:
        own_variance = own_mean = values.sum(dims)
    own = torch.stack([own_mean, own_variance, torch.full_like(own_mean, own_count)])
    means, variances, counts = fmpt.gather(own[None]).unbind(1)
    counts = counts.detach()
    count = counts.sum(0)
    shares = counts / count
    mean = (means * shares).sum(0)
    variance = ((variances + (means - mean).square()) * shares).sum(0)
    return mean, variance, count
