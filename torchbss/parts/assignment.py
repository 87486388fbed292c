"""Orders of sources, as ``ops.assign`` finds them: ``order[n]`` is the row that becomes output n."""

import torch
from torch import Tensor


def reordered(W: Tensor, order: Tensor) -> Tensor:
    """``(B, F, M, M)`` with the first rows of each bin in this order."""
    return torch.cat([W.take_along_dim(order[..., None], 2), W[:, :, order.shape[-1] :]], 2)
