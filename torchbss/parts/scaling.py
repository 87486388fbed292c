"""Scale restoration: each output as the reference microphone hears it."""

from torch import Tensor

from torchbss.kernels import ops
from torchbss.kernels.fused import fused
from torchbss.kernels.rules import TINY, abs2


def projection_back(W: Tensor, reference_row: Tensor) -> Tensor:
    """``W`` with the rows scaled so that the outputs sum to the reference (Murata et al., 2001)."""
    return _projected(W, ops.inverse(W), reference_row)


def reference_gains(mixing: Tensor, reference_row: Tensor) -> Tensor:
    """``(B, F, M, 1)``: each output's gain at the reference."""
    return (reference_row.mT * mixing).sum(-2)[..., None]


@fused
def _projected(W: Tensor, mixing: Tensor, reference_row: Tensor) -> Tensor:
    return reference_gains(mixing, reference_row) * W


@fused
def minimal_distortion(W: Tensor, reference_row: Tensor) -> Tensor:
    """``W`` scaled to bring each output of a white signal closest to the reference (Matsuoka and Nakashima, 2001)."""
    return (reference_row * W.conj()).sum(-1, keepdim=True) / (abs2(W).sum(-1, keepdim=True) + TINY) * W


SCALINGS = {"projection_back": projection_back, "minimal_distortion": minimal_distortion}
