"""The Wiener filter of channels that are independent, each a mixture of the sources."""

import torch
from torch import Tensor

from torchbss.kernels.fused import fused


@fused
def wiener_filter(Y: Tensor, variances: Tensor, gains: Tensor, floor: float) -> Tensor:
    """``s_n = sum_m y_m gains_nm variance_n / R_m``, with ``R_m = sum_n gains_nm variance_n + floor``.

    ``Y`` is ``(B, M, F, T)``, ``variances`` is ``(B, N, F, T)`` and ``gains`` is ``(B or 1, N, M)``.
    """
    Y, variances, gains = Y.transpose(1, 2), variances.transpose(1, 2), gains[:, None]
    scale = (gains.mT @ variances + floor).reciprocal()
    real, imaginary = (gains @ (part * scale) * variances for part in (Y.real, Y.imag))
    return torch.complex(real, imaginary).transpose(1, 2).contiguous()
