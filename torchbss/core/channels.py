"""Checks on a multichannel waveform."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

MAX_CHANNELS = MAX_SOURCES = 16
DEAD = 1e-6  # a channel's power over the loudest one's


def as_waveform(x: Any) -> Tensor:
    """Real ``(..., channel, sample)`` in single or double precision, or a ValueError that names the cause."""
    if not isinstance(x, Tensor):
        array = np.asarray(x)
        if array.dtype.kind not in "fiuc":
            raise ValueError(f"the input must hold numbers, not {array.dtype}")
        x = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
    if x.is_complex():
        raise ValueError("the input is complex: give a waveform, or use a spectral module such as torchbss.AuxIVA")
    check_channel_count(x.shape[-2] if x.ndim > 1 else 1, tuple(x.shape), "(..., channel, sample)")
    if x.numel() == 0:
        raise ValueError(f"the input has no {'items' if x.shape[-1] else 'samples'}: its shape is {tuple(x.shape)}")
    return x if x.dtype == torch.float64 else x.float()


def check_channel_count(channels: int, shape: tuple[int, ...], layout: str) -> None:
    if channels < 2:
        raise ValueError(f"separation needs at least 2 channels, as {layout}, but the shape is {shape}")
    if channels > MAX_CHANNELS:
        raise ValueError(
            f"the shape {shape} has {channels} channels and the limit is {MAX_CHANNELS}; are the axes {layout}?"
        )


def check_finite(x: Tensor) -> None:
    """Reads the device, so it stands only at the doors."""
    if x.numel() and not torch.stack(torch.aminmax(x)).isfinite().all():
        *_, channel, sample = (~x.isfinite()).nonzero()[0].tolist()
        raise ValueError(f"the input has a NaN or infinite value, first in channel {channel} at sample {sample}")


def live_channel(x: Tensor, reference: int) -> Tensor:
    """That channel of ``(..., channel, sample)``, as ``(..., 1, sample)``. A constant channel is dead."""
    return channel_picker(x, reference)(x)


def channel_picker(x: Tensor, reference: int) -> Callable[[Tensor], Tensor]:
    """What takes the channel that :func:`live_channel` takes of ``x``, of any signal."""
    centred = x.detach().double()
    power = torch.linalg.vector_norm(centred - centred.mean(-1, keepdim=True), dim=-1).square()
    channel = live_reference(power > DEAD * power.amax(-1, keepdim=True), reference)
    return lambda signal: signal.take_along_dim(channel[..., None, None], -2)


def live_reference(live: Tensor, reference: int) -> Tensor:
    """The channel ``reference`` or, if that is dead, the next live one: ``(...)`` from booleans ``(..., channel)``."""
    return (live.roll(-reference, -1).long().argmax(-1) + reference) % live.shape[-1]


def unusable_channels(x: Any) -> dict[int, str]:
    """The channels of ``(channel, sample)`` that add nothing, and why. The separators work round them.

    >>> x = torch.randn(1, 100)
    >>> unusable_channels(torch.cat([x, 0 * x, -x]))
    {1: 'dead', 2: 'a copy of channel 0'}
    """
    products = torch.cov(as_waveform(x).double(), correction=0)
    power = products.diagonal()
    dead = power <= DEAD * power.max()
    copies = (products.square() >= (1 - DEAD) * power * power[:, None]).tril(-1) & ~dead
    found = {channel: f"a copy of channel {original}" for channel, original in copies.nonzero().flip(0).tolist()}
    found.update({channel: "dead" for (channel,) in dead.nonzero().tolist()})
    return dict(sorted(found.items()))
