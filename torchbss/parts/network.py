"""A small neural source model, to be trained through the separator."""

import torch
from torch import Tensor, nn

from torchbss.core.options import whole_number
from torchbss.kernels.reference import FLOOR
from torchbss.parts.models import SourceModel, State, mean_over_frames

QUIETEST = 1e-3  # of a band's mean power
LOG_RANGE = 8.0  # log weights stay within this of zero, whatever the parameters


def triangles(n_bands: int, n_bins: int, like: Tensor) -> Tensor:
    """``(band, freq)`` overlapping bands that sum to one in each bin, evenly spaced in the root of frequency."""
    place = torch.linspace(0, 1, n_bins, dtype=like.dtype, device=like.device).sqrt() * (n_bands - 1)
    return (1 - (place - torch.arange(n_bands, device=like.device)[:, None]).abs()).relu()


class BandNetwork(SourceModel):
    """Weights from a convolution over frames, which sees each source's log power in bands beside the others' mean.

    Weights that a network gives need come from no cost (Scheibler and Togami, "Surrogate source model learning for
    determined source separation", 2021). The bands are fractions of the spectrum, so the same parameters serve any
    ``n_fft`` and any number of sources. Padded frames reach no other frame.

    >>> import torchbss
    >>> layer = torchbss.Separator(16000, method=torchbss.AuxIVA(n_iter=3, model=BandNetwork()), n_fft=512)
    >>> layer(torch.randn(2, 2, 8000), lengths=[8000, 5000]).square().sum().backward()
    >>> all(parameter.grad.any() for parameter in layer.parameters())
    True
    """

    def __init__(self, n_bands: int = 32, width: int = 64) -> None:
        super().__init__()
        self.n_bands, width = whole_number("n_bands", n_bands, 2), whole_number("width", width, 1)
        self.hidden = nn.ModuleList(nn.Conv1d(size, width, 3, padding=1) for size in (2 * n_bands, width))
        self.output = nn.Conv1d(width, n_bands, 1)

    def forward(self, power: Tensor, state: State, mask: Tensor) -> tuple[Tensor, State]:
        bands = triangles(self.n_bands, power.shape[2], power)
        pooled = bands @ (power * (mean_over_frames(power, mask) + FLOOR).reciprocal())
        own = (pooled / (bands.sum(-1, keepdim=True) + FLOOR) + QUIETEST).log()
        features = torch.cat([own / 2, own - own.mean(1, keepdim=True)], 2).to(self.output.weight.dtype)
        for layer in self.hidden:  # padding then looks like the zeros that a convolution puts past the end
            features = (features * mask.to(features.dtype)).flatten(0, 1)
            features = nn.functional.gelu(layer(features)).unflatten(0, power.shape[:2])
        correction = self.output(features.flatten(0, 1)).view(own.shape).to(own.dtype)
        # The network corrects the weights of a Laplace model, which is where training starts.
        log_weights = correction - own.exp().mean(2, keepdim=True).log() / 2
        return bands.mT @ (LOG_RANGE * torch.tanh(log_weights / LOG_RANGE)).exp(), state
