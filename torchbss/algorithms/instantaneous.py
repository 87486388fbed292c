"""ICA of instantaneous mixtures."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from torchbss.algorithms.base import Solution
from torchbss.algorithms.loop import DemixingLoop
from torchbss.algorithms.principal import principal_components, strongest_first
from torchbss.algorithms.rotation import TOLERANCE, independent_rotation
from torchbss.core.batches import check_lengths
from torchbss.core.channels import MAX_CHANNELS
from torchbss.core.options import whole_number
from torchbss.core.precision import full_precision
from torchbss.kernels.first_call import first_call
from torchbss.parts.constraint import ScaledGradient
from torchbss.parts.models import nonlinearity_model

SHARED_OPTIONS = {"n_sources", "reference", "scaling"}


class ICA(nn.Module):
    """Separates real or complex ``(..., channel, sample)``, mixed without delays, into ``(..., source, sample)``.

    By default it centres and whitens any number of channels, picks a nonlinearity for each source, and takes Newton
    steps until they have converged. Outputs come strongest first, each as the reference channel holds it. Those
    beyond the input's rank are zero. Filters have no ``freq`` axis, and apply to the centred input.

    Naming a ``nonlinearity``, an ``update``, a ``start`` or another option of :class:`~torchbss.DemixingLoop` runs that
    loop on one bin instead, for exactly ``n_iter`` steps. Its default is the scaled natural gradient of Douglas and
    Gupta (2007), equations 12 and 13. Past 16 channels it has only that update, from whitening.

    Args:
        n_iter: The most iterations.
        nonlinearity: ``"sign"`` or ``"tanh"`` for peaky sources such as speech, ``"cubic"`` for flat ones such as QAM
            symbols.
        tolerance: The default stops at steps of this share of the error that a finite sample leaves.
        centre: Remove each channel's mean. The default does; the loop, as in the paper, does not.
        options: ``n_sources`` keeps so many principal components, and ``reference`` is a channel.

    >>> _ = torch.manual_seed(0)
    >>> sources = torch.stack([torch.rand(5000), torch.randn(5000) ** 3])
    >>> mixing = torch.tensor([[1.0, 0.6], [0.7, 1.0]])
    >>> (ICA().solve(mixing @ sources).filters @ mixing).abs().round(decimals=1)
    tensor([[0.0000, 0.6000],
            [1.0000, 0.0000]])
    """

    def __init__(
        self,
        n_iter: int = 150,
        nonlinearity: str | None = None,
        update: str | None = None,
        start: Any = None,
        *,
        tolerance: float = TOLERANCE,
        centre: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if not tolerance >= 0:
            raise ValueError(f"tolerance must be zero or more, not {tolerance}")
        named = {"nonlinearity": nonlinearity, "update": None if update == "scaled_ng" else update, "start": start}
        self.loop_options = {name for name, value in (named | options).items() if value is not None} - SHARED_OPTIONS
        self.is_adaptive = not self.loop_options and update is None
        self.nonlinearity, self.tolerance = nonlinearity or "sign", tolerance
        self.centre = self.is_adaptive if centre is None else centre
        if isinstance(start, nn.Parameter):
            start = nn.Parameter(_one_bin(start))
        elif isinstance(start, Tensor):
            start = _one_bin(start)
        model = nonlinearity_model(self.nonlinearity)
        self.loop = DemixingLoop(n_iter, model, update or "scaled_ng", start=start, **options)

    def forward(self, x: Tensor, lengths: Any = None, **inputs: Any) -> Tensor:
        return self.solve(x, lengths, **inputs).sources

    def solve(self, x: Tensor, lengths: Any = None, history: bool = False, **inputs: Any) -> Solution:
        x = torch.as_tensor(x)
        if x.ndim < 2 or 0 in x.shape:
            raise ValueError(f"the input must be (..., channel, sample), not {tuple(x.shape)}")
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        inputs = {name: value for name, value in inputs.items() if value is not None}
        is_wide = x.shape[-2] > MAX_CHANNELS and not inputs and self.loop_options <= {"nonlinearity", "step_size"}
        if is_wide or (self.is_adaptive and not inputs):
            with full_precision(x), first_call():
                return self._item_by_item(x, lengths, history)
        return self._by_loop(_centred(x, lengths) if self.centre else x, lengths, history=history, **inputs)

    def _by_loop(self, x: Tensor, lengths: Any, start: Any = None, **inputs: Any) -> Solution:
        X = x[..., None, :].to(torch.promote_types(x.dtype, torch.complex64))
        found = self.loop.solve(X, lengths, start=_one_bin(start) if isinstance(start, Tensor) else start, **inputs)
        assert found.filters is not None
        history = None if found.history is None else found.history.squeeze(-3)
        solution = Solution(found.sources.squeeze(-2), found.filters.squeeze(-3), history, found.costs)
        return solution if x.is_complex() else solution.map(torch.real)

    def _item_by_item(self, x: Tensor, lengths: Any, history: bool) -> Solution:
        """Each item has a rank and a number of iterations of its own."""
        batch_shape, (channels, samples) = x.shape[:-2], x.shape[-2:]
        if samples < channels:
            raise ValueError(f"{channels} channels need more than {samples} samples; are the axes (channel, sample)?")
        count = whole_number("n_sources", self.loop.n_sources or channels, 1, channels)
        whole_number("reference", self.loop.reference, 0, channels - 1)
        lengths = check_lengths(lengths, x, batch_shape)
        ends = [samples] * batch_shape.numel() if lengths is None else lengths.long().tolist()
        items = zip(x.reshape(-1, channels, samples), ends, strict=True)
        columns = zip(*(self._one(item, end, count, history) for item, end in items), strict=True)
        stacks = [column[0][None] if len(column) == 1 else torch.stack(column) for column in columns]
        sources, filters, *steps = (value.reshape(batch_shape + value.shape[1:]) for value in stacks)
        return Solution(sources, filters, steps[0] if history else None)

    def _one(self, x: Tensor, length: int, count: int, history: bool) -> list[Tensor]:
        centred, _, covariance, whitener = principal_components(x[:, :length], count, self.centre)
        rotations = (self._adaptive if self.is_adaptive else self._scaled_gradient)(whitener @ centred)
        filters, mixing = strongest_first(rotations[-1], whitener, covariance)
        live = (covariance.diagonal().real > 0).roll(-self.loop.reference)  # the next live channel stands in for a dead
        filters = mixing[(live.byte().argmax() + self.loop.reference) % len(x), :, None] * filters
        filters = pad(filters, (0, 0, 0, count - len(filters)))
        sources = (filters @ centred).to(x.dtype)
        found = [pad(sources, (0, x.shape[1] - length)) if length < x.shape[1] else sources, filters.to(x.dtype)]
        if history:
            rotations += rotations[-1:] * (self.loop.n_iter + 1 - len(rotations))
            found.append(pad(torch.stack(rotations) @ whitener, (0, 0, 0, count - len(whitener))).to(x.dtype))
        return found

    def _adaptive(self, z: Tensor) -> list[Tensor]:
        history, converged = independent_rotation(z, self.loop.n_iter, self.tolerance)
        if not converged:
            advice = "raise n_iter, or lower n_sources if several sources are Gaussian"
            warnings.warn(f"ICA did not converge in {self.loop.n_iter} iterations: {advice}", stacklevel=2)
        return history

    def _scaled_gradient(self, z: Tensor) -> list[Tensor]:
        """In matrix products, for more channels than the loop's kernels take."""
        rule = ScaledGradient(self.nonlinearity, self.loop.step_size)
        steps = [torch.eye(len(z), dtype=z.dtype, device=z.device)]
        for _ in range(self.loop.n_iter if len(z) else 0):
            steps.append(rule(steps[-1], rule.gradient(steps[-1] @ z)))
        return steps


def _centred(x: Tensor, lengths: Any) -> Tensor:
    if (lengths := check_lengths(lengths, x, x.shape[:-2])) is None:
        return x - x.mean(-1, keepdim=True)
    lengths = lengths.view(*x.shape[:-2], 1, 1)
    return x - torch.where(torch.arange(x.shape[-1], device=x.device) < lengths, x, 0).sum(-1, keepdim=True) / lengths


def _one_bin(filters: Tensor) -> Tensor:
    return filters[..., None, :, :]
