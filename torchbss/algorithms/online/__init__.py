"""Separation of a live stream."""

from torchbss.algorithms.online.separator import OnlineSeparator, OnlineState

__all__ = ["OnlineSeparator", "OnlineState"]
