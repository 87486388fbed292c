"""Runs iterations as cheaply as their parts allow: fused, checkpointed, or a few items at a time."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from torchbss.algorithms.iteration import Iteration
from torchbss.core.batches import cached_items, in_pieces, joined
from torchbss.core.devices import gradients, records_graph
from torchbss.parts.damping import Damping
from torchbss.parts.models import SourceModel, State

NORMALISE_EVERY = 20  # iterations; a free scale drifts slowly, and pinning it costs as much as a pass


class Executor:
    """Runs the ``n_iter`` iterations of one fit, in as many stretches as the loop asks for.

    Only the last ``backward_iterations`` are differentiated.
    """

    def __init__(self, iteration: Iteration, n_iter: int, backward_iterations: int | None = None) -> None:
        self.iteration, self.n_iter, self.damping = iteration, n_iter, Damping()
        self.first_tracked = n_iter - (backward_iterations or n_iter)

    def run(self, W: Tensor, state: State, done: int, stop: int) -> tuple[Tensor, State]:
        """From after iteration ``done`` to after iteration ``stop``."""
        iteration, posterior = self.iteration, self.iteration.posterior
        prior = [] if posterior is None else [posterior.gaussians, posterior.log_prior]
        if records_graph(iteration.mixture.signal, W, iteration.steps, *prior, *iteration.model.parameters()):
            with gradients(False):
                W, state = _untracked(iteration, W, state, done, min(stop, self.first_tracked))
            return self._tracked(W, state, max(done, self.first_tracked), stop)
        size = cached_items(iteration.mixture.signal)
        if size >= len(W) or iteration.is_fused or posterior or not iteration.model.takes_pieces:
            return _untracked(iteration, W, state, done, stop)

        def piece(items: slice) -> tuple[Tensor, ...]:
            own = replace(iteration, mixture=iteration.mixture[items], steps=iteration.steps[items])
            demixing, own_state = _untracked(own, W[items], tuple(part[items] for part in state), done, stop)
            return demixing, *own_state

        W, *parts = (joined(list(pieces)) for pieces in zip(*in_pieces(piece, len(W), size), strict=True))
        return W, tuple(parts)

    def _tracked(self, W: Tensor, state: State, done: int, stop: int) -> tuple[Tensor, State]:
        iteration, model = self.iteration, self.iteration.model
        for index in range(done, stop):
            if iteration.is_fused or model.across_bins:
                W, state = iteration(W, state)
            else:  # power and weights are as large as the signal, so backward computes them again
                W, state = checkpoint(iteration, W, state, use_reentrant=False, context_fn=self._contexts)
            W, state = _normalised(iteration, W, state, index)
            if iteration.rule.is_gradient and not model.across_bins:
                self.damping.watch(W, self.n_iter - index - 1)
        return W, state

    def _contexts(self) -> tuple[Any, Any]:
        """For an iteration, and for its replay in the backward pass."""
        return nullcontext(), _ReplayedBuffers(self.iteration.model)


def _untracked(iteration: Iteration, W: Tensor, state: State, done: int, stop: int) -> tuple[Tensor, State]:
    is_pinned = type(iteration.model).normalise is not SourceModel.normalise
    while done < stop:
        count = min(stop - done, NORMALISE_EVERY - done % NORMALISE_EVERY) if is_pinned else stop - done
        done += count
        W, state = _normalised(iteration, *iteration.repeated(W, state, count), done - 1)
    return W, state


def _normalised(iteration: Iteration, W: Tensor, state: State, index: int) -> tuple[Tensor, State]:
    return (W, state) if (index + 1) % NORMALISE_EVERY else iteration.model.normalise(W, state, iteration.mixture.mask)


class _ReplayedBuffers:
    """Lends a model copies of its buffers as they are now, so that a replay does not update BatchNorm's again."""

    def __init__(self, model: nn.Module) -> None:
        self.places = [(owner, name) for owner in model.modules() for name, _ in owner.named_buffers(recurse=False)]
        self.earlier = [owner.get_buffer(name).clone() for owner, name in self.places]

    def __enter__(self) -> None:
        self.current = self._swap([buffer.clone() for buffer in self.earlier])

    def __exit__(self, *_: object) -> None:
        self._swap(self.current)

    def _swap(self, buffers: list[Tensor]) -> list[Tensor]:
        held = [owner.get_buffer(name) for owner, name in self.places]
        for (owner, name), buffer in zip(self.places, buffers, strict=True):
            setattr(owner, name, buffer)
        return held
