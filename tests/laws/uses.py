"""Ways in which a model may use its weights, other than as a layer's plain matrix."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations


def _spectral(use, h):
    size = h.shape[1]
    spectrum = torch.view_as_complex(use.pairs[: size // 2 + 1]).conj()
    return torch.fft.irfft(torch.fft.rfft(h) * spectrum, size)


def _sparse(use, h):
    places = torch.arange(h.shape[1], device=h.device)
    with torch.autocast(h.device.type, enabled=False):
        matrix = torch.sparse_coo_tensor(torch.stack([places, places.roll(1)]), use.b[0], use.a.shape)
        return torch.sparse.mm(matrix, h.float().T).T


def _without_autocast(use, h):
    with torch.autocast(h.device.type, enabled=False):
        return use.layer(h.float()) @ use.a


USES = {
    "transpose": lambda use, h: h @ use.a.T,
    "strided view": lambda use, h: h * use.a[:, 1] + use.b.diagonal(),
    "expanded view": lambda use, h: h * use.a[0, 0].expand_as(h),
    "pieces": lambda use, h: h * use.a.unbind()[1] + torch.cat(use.b[0].chunk(2)[::-1]),
    "shared gradient": lambda use, h: h @ (use.a.T + use.b.T),
    "zero gradient": lambda use, h: h @ use.a.sgn() / h.shape[1] + use.b[0],
    "negated gradient": lambda use, h: (torch.complex(h, h) * torch.complex(use.one * 0 + 1, use.one).conj()).real,
    "complex view": _spectral,
    "sparse matrix": _sparse,
    "sparse gradient": lambda use, h: h * F.embedding(torch.tensor([1], device=h.device), use.a, sparse=True),
    "no autocast": _without_autocast,
    "orthogonal": lambda use, h: use.layer(h),
    "weight_norm": lambda use, h: use.layer(h),
}


class Use(nn.Module):
    def __init__(self, name, width):
        super().__init__()
        self.name, self.layer = name, nn.Linear(width, width)
        self.a, self.b = (nn.Parameter(torch.randn(width, width) / width**0.5) for _ in range(2))
        self.pairs, self.one = nn.Parameter(torch.randn(width, 2)), nn.Parameter(torch.randn(1, 1))
        if name == "orthogonal":  # its default map holds signs in its weight, which decay would destroy
            parametrizations.orthogonal(self.layer, orthogonal_map="cayley")
        if name == "weight_norm":
            parametrizations.weight_norm(self.layer)

    def forward(self, h):
        return USES[self.name](self, h)
