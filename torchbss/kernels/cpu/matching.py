""":func:`torchbss.kernels.matching.assign` as a Numba kernel. Its problems are tiny, so one thread takes them all."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchbss.kernels.cpu.compiler import launch


def _assign(team: Any, scores: Any, orders: Any, reals: Any, integers: Any) -> None:
    n = scores.shape[1]
    prices, distances, owners, previous, visited = reals[0], reals[1], integers[0], integers[1], integers[2]
    for b in range(len(scores)):
        for j in range(n):
            prices[j], owners[j] = 0, -1
        for row in range(n):
            for j in range(n):
                distances[j], previous[j], visited[j] = -scores[b, row, j] - prices[j], -1, 0
            while True:
                column = -1
                for j in range(n):
                    if not visited[j] and (column < 0 or distances[j] < distances[column]):
                        column = j
                nearest, owner = distances[column], owners[column]
                if owner < 0:
                    break
                visited[column], base = 1, nearest + scores[b, owner, column] + prices[column]
                for j in range(n):
                    onward = base - scores[b, owner, j] - prices[j]
                    if not visited[j] and onward < distances[j]:
                        distances[j], previous[j] = onward, column
            for j in range(n):
                if visited[j]:
                    prices[j] += distances[j] - nearest
            while column >= 0:
                owners[column] = row if previous[column] < 0 else owners[previous[column]]
                column = previous[column]
        for j in range(n):
            orders[b, owners[j]] = j


def assign(scores: Tensor) -> Tensor:
    n, orders = scores.shape[-1], torch.empty(scores.shape[:-1], dtype=torch.long)
    scratch = np.empty((2, n)), np.empty((3, n), np.int64)
    launch(_assign, 0, scores.nan_to_num(0, 0, 0).reshape(-1, n, n), orders.view(-1, n), *scratch)
    return orders
