"""Batches: values for each item, lengths, and cutting a batch into pieces."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

CACHE_BYTES = 6 * 2**20


def per_item(value: Any, like: Tensor, batch_shape: torch.Size, trailing: int, name: str) -> Tensor:
    """``value`` on the device of ``like``, with its leading axes broadcast to the batch and flattened."""
    value = value.to(like.device) if isinstance(value, Tensor) else torch.tensor(value, device=like.device)
    shape = value.shape[max(value.ndim - trailing, 0) :]
    try:
        return value.expand(*batch_shape, *shape).reshape(batch_shape.numel(), *shape)
    except RuntimeError:
        raise ValueError(f"{name} of shape {tuple(value.shape)} does not fit the batch {tuple(batch_shape)}") from None


def check_lengths(lengths: Any, like: Tensor, batch_shape: torch.Size) -> Tensor | None:
    """Flat lengths along the last axis of ``like``. Those on an accelerator are clamped later, to spare a wait."""
    if lengths is None:
        return None
    lengths = torch.as_tensor(lengths)
    if (
        type(lengths) is Tensor
        and lengths.is_cpu
        and ((lengths < 1) | (lengths > like.shape[-1]) | (lengths % 1 != 0)).any()
    ):
        raise ValueError(f"lengths must be whole numbers from 1 to {like.shape[-1]}, not {lengths.tolist()}")
    return per_item(lengths, like, batch_shape, 0, "lengths")


def cached_items(batch: Tensor, growth: int = 1) -> int:
    """How many items to take at a time, so that on a CPU ``growth`` times their bytes stay in the last cache."""
    return max(CACHE_BYTES // max(growth * batch[:1].nbytes, 1), 1) if batch.is_cpu else len(batch)


def in_pieces[Result](function: Callable[[slice], Result], n_items: int, size: int) -> list[Result]:
    """``function`` of each ``size`` items in turn. A piece that runs out of a device's memory is halved, down to one.

    >>> in_pieces(lambda items: "abcde"[items], 5, 2)
    ['ab', 'cd', 'e']
    """
    results: list[Result] = []
    done = 0
    while done < n_items:
        try:
            results.append(function(slice(done, done + size)))
            done += size
            continue
        except RuntimeError as error:
            # cuFFT reports a full device in its own words, and not by torch's class.
            if size <= 1 or not (isinstance(error, torch.OutOfMemoryError) or "CUFFT_ALLOC_FAILED" in str(error)):
                raise
        # Only past the handler are the failed attempt's tensors free, and cuFFT needs room outside torch's cache.
        size = (min(size, n_items - done) + 1) // 2
        torch.cuda.empty_cache()
    return results


def joined(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
