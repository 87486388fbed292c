"""Specifies linear assignment, batched and exact, with no round trip to the host."""

import torch
from torch import Tensor

MOST_LISTED = 5  # sources whose orders are all tried, which takes far fewer operators


def assign(scores: Tensor) -> Tensor:
    """The ``order``, ``(..., N)``, with the largest ``sum_n scores[..., n, order[n]]``. Ties keep their order."""
    scores, n = scores.nan_to_num(0, 0, 0), scores.shape[-1]
    if n > MOST_LISTED:
        return _hungarian(-scores)
    orders = all_orders(n, scores.device)
    return orders[scores[..., orders[0], orders].sum(-1).argmax(-1)]


def all_orders(n: int, device: torch.device) -> Tensor:
    """``(n!, n)``, the identity first. Built on the device, so that a CUDA graph can hold it."""
    orders = torch.zeros(1, 0, dtype=torch.long, device=device)
    for size in range(1, n + 1):
        first = torch.arange(size, device=device)[:, None, None].expand(-1, len(orders), 1)
        orders = torch.cat([first, orders + (orders >= first)], -1).flatten(0, 1)
    return orders


def _hungarian(costs: Tensor) -> Tensor:
    """Shortest augmenting paths (Jonker and Volgenant, 1987). An item whose path is found idles through the rest."""
    columns = torch.arange(costs.shape[-1], device=costs.device)
    prices = torch.zeros_like(costs[..., 0])
    owners = torch.full_like(prices, -1, dtype=torch.long)
    for row in range(len(columns)):
        distances, previous = costs[..., row, :] - prices, torch.full_like(owners, -1)
        visited = torch.zeros_like(owners, dtype=torch.bool)
        for _ in range(row + 1):
            nearest, column = distances.masked_fill(visited, torch.inf).min(-1, keepdim=True)
            owner = owners.gather(-1, column)
            visited = visited | ((columns == column) & (owner >= 0))
            reduced = costs.take_along_dim(owner.clamp(min=0)[..., None], -2)[..., 0, :] - prices
            onward = nearest + reduced - reduced.gather(-1, column)
            shorter = (onward < distances) & ~visited & (owner >= 0)
            distances, previous = torch.where(shorter, onward, distances), torch.where(shorter, column, previous)
        prices = torch.where(visited, prices + distances - nearest, prices)
        for _ in range(row + 1):
            before = previous.gather(-1, column.clamp(min=0))
            owner = torch.where(before < 0, row, owners.gather(-1, before.clamp(min=0)))
            owners, column = torch.where(columns == column, owner, owners), torch.where(column < 0, column, before)
    return owners.argsort(-1)
