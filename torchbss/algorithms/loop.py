"""The module behind ICA, FDICA, MAP ICA, AuxIVA, ILRMA and FastMNMF2: it starts the loop, and finishes its result."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchbss.algorithms.base import Solution, SpectralSeparator
from torchbss.algorithms.executor import Executor
from torchbss.algorithms.iteration import Iteration
from torchbss.core.batches import per_item
from torchbss.core.devices import gradients
from torchbss.core.options import choose, one_of, optional_count, whole_number
from torchbss.kernels import ops
from torchbss.kernels.reference import FLOOR
from torchbss.kernels.rules import RULES, UpdateRule, abs2
from torchbss.parts.assignment import reordered
from torchbss.parts.constraint import held
from torchbss.parts.models import Bands, Laplace, SourceModel, State
from torchbss.parts.permutation import CorrelationRepair, activity_features, align
from torchbss.parts.posterior import Posterior
from torchbss.parts.priors import BeamformerPrior, SectorGaussians
from torchbss.parts.scaling import SCALINGS
from torchbss.parts.starts import STARTS, first_demixing, unit_power
from torchbss.parts.whitening import WhiteMixture, whiten

FDICA_ITERATIONS = 30
SPATIAL_WEIGHT = 0.01  # of the prior's evidence on a bin's order, beside the other bins' activity
History = list[tuple[Tensor, Tensor | None]]


class DemixingLoop(SpectralSeparator):
    """Finds a demixing matrix for each bin, from parts that can be swapped one by one.

        repeat:  weights = model(|W x|^2)
                 V_n = mean_t weights_n x x^H     (a prior adds a precision and a linear term)
                 W = update(W, V)
        then:    permutation alignment, projection back

    Args:
        n_iter: Iterations.
        model: The source model.
        update: ``"scaled_ng"``, ``"ng"`` (which can diverge), ``"ip"``, ``"ip2"``, ``"iss"``, or an
            :class:`~torchbss.UpdateRule`.
        step_size: Of the two gradient rules: a number, a tensor or a parameter.
        start: ``"whitening"``, ``"identity"``, ``"fdica"`` (a short run of it, aligned), or complex filters
            ``(..., freq, source, channel)``, which may be a parameter. The default is a prior's mean, or whitening.
        prior: A :class:`~torchbss.BeamformerPrior`. A call may also be given its :class:`~torchbss.SectorGaussians`.
        reorder_every: With a prior, permutations are aligned every so many iterations, by the correlation of the
            bins' activity and, with a small weight, by the prior.
        permutation: ``"correlation"``, a module that aligns permutations, or None.
        scaling: ``"projection_back"`` or ``"minimal_distortion"``.
        n_sources: Fewer than the channels leaves the rest to a Gaussian background, as in OverIVA.
        spare_iterations: From a blind start (whitening or FDICA), the sources are first separated from as
            many channels, where two outputs cannot share a talker. So many iterations under :class:`~torchbss.Bands`
            then bring in the spare channels.
        reference: The microphone whose level and phase the outputs take.
        backward_iterations: Differentiate only the last so many iterations.
        pooled_bins: A model across bins listens to the lowest so many. Bins that hold only noise blur it.
    """

    def __init__(
        self,
        n_iter: int,
        model: SourceModel,
        update: str | UpdateRule = "iss",
        *,
        step_size: float | Tensor = 0.2,
        start: str | Tensor | None = None,
        prior: BeamformerPrior | None = None,
        reorder_every: int | None = None,
        permutation: str | nn.Module | None = None,
        scaling: str = "projection_back",
        n_sources: int | None = None,
        spare_iterations: int = 5,
        reference: int = 0,
        backward_iterations: int | None = None,
        pooled_bins: int | None = None,
    ) -> None:
        super().__init__()
        self.n_iter, self.model = whole_number("n_iter", n_iter, 0), model
        self.update = update if isinstance(update, UpdateRule) else choose("update", update, RULES)
        self.scaling = one_of("scaling", scaling, SCALINGS)
        if not isinstance(step_size, Tensor) and not step_size > 0:
            raise ValueError(f"step_size must be positive, not {step_size}")
        self.step_size, self.prior, self.reference = held(step_size), prior, whole_number("reference", reference, 0)
        self.n_sources = optional_count("n_sources", n_sources)
        self.spare_iterations = whole_number("spare_iterations", spare_iterations, 0)
        self.reorder_every = optional_count("reorder_every", reorder_every)
        self.backward_iterations = optional_count("backward_iterations", backward_iterations)
        self.pooled_bins = optional_count("pooled_bins", pooled_bins)
        if isinstance(permutation, str):
            permutation = choose("permutation", permutation, {"correlation": CorrelationRepair})()
        self.permutation = permutation
        self.start: Any
        if isinstance(start, Tensor):  # held as real pairs, since .double() and .to() would drop imaginary parts
            pairs = torch.view_as_real(start.resolve_conj() if start.is_complex() else start + 0j)
            self.start = nn.Parameter(pairs) if isinstance(start, nn.Parameter) else nn.Buffer(pairs)
        else:
            self.start = start and one_of("start", start, (*STARTS, "fdica"))

    @property
    def takes_pieces(self) -> bool:
        return self.model.takes_pieces and not torch.is_tensor(self.step_size) and getattr(self.start, "ndim", 0) <= 4

    def _solve(  # type: ignore[override]
        self,
        X: Tensor,
        lengths: Tensor | None,
        batch_shape: torch.Size,
        *,
        start: str | Tensor | None = None,
        step_size: float | Tensor | None = None,
        prior: BeamformerPrior | SectorGaussians | None = None,
        guide: Tensor | None = None,
        history: bool = False,
    ) -> Solution:
        whole_number("reference", self.reference, 0, X.shape[1] - 1)
        mixture, n_rows = whiten(X, lengths), self._row_count(X.shape[1])
        steps = self.step_size if step_size is None else step_size
        if isinstance(steps, Tensor):
            steps = per_item(steps, X, batch_shape, 0, "step_size").to(mixture.frames)
        else:
            steps = torch.full_like(mixture.frames, steps)
        posterior = self._bind(prior or self.prior, mixture, n_rows, batch_shape)
        iteration = Iteration(mixture, self.model, self.update, n_rows, steps, posterior, self.pooled_bins)
        if start is None and isinstance(start := self.start, Tensor):
            start = torch.view_as_complex(start.to(mixture.frames))
        if isinstance(start, Tensor):
            start = per_item(start, X, batch_shape, 3, "start")
        elif start is None:
            start = "whitening" if posterior is None else unit_power(posterior.start(), mixture)
        if guide is not None:
            guide = per_item(guide, X, batch_shape, 3, "guide")
            if guide.shape[1:] != (n_rows, *X.shape[2:]):
                raise ValueError(f"guide must hold {n_rows} spectra like the input's, not {tuple(guide.shape[1:])}")
        records: History | None = [] if history else None
        solution = self._outputs(iteration, *self._fit(iteration, start, guide, records))
        if not records:
            return solution
        filters, costs = (None if part[0] is None else torch.stack(part, 1) for part in zip(*records, strict=True))
        return replace(solution, history=filters, costs=costs)

    def _row_count(self, channels: int) -> int:
        if (self.n_sources or 0) > channels:
            raise ValueError(
                f"{self.n_sources} sources need as many channels, not {channels}; FastMNMF2 can do with fewer"
            )
        return self.n_sources or channels

    def _bind(self, prior: Any, mixture: WhiteMixture, n_rows: int, batch_shape: torch.Size) -> Posterior | None:
        if prior is None:
            return None
        if not self.update.takes_prior:
            raise ValueError(f"the update {type(self.update).__name__} takes no prior: use 'ip' or 'iss'")
        numbers = prior() if isinstance(prior, nn.Module) else prior
        return Posterior(numbers.flattened(mixture.signal, batch_shape, n_rows), mixture, n_rows)

    def _first_state(self, iteration: Iteration) -> State:
        return self.model.start(iteration.mixture, iteration.n_rows)

    def _fit(
        self, iteration: Iteration, start: Any, guide: Tensor | None, history: History | None
    ) -> tuple[Tensor, State]:
        mixture, n_rows, state = iteration.mixture, iteration.n_rows, self._first_state(iteration)
        is_blind = isinstance(start, str) and start != "identity" and guide is None and iteration.posterior is None
        if is_blind and 1 < n_rows < mixture.signal.shape[1]:
            return self._fit_square_first(iteration, start, history)
        if guide is not None:
            W, state = iteration.guided_start(guide, state)
        elif isinstance(start, str) and start == "fdica":
            W = self._fdica_start(iteration)
        else:
            W = first_demixing(start, mixture, n_rows, normalised=self.update.is_scale_free)
        W, state = self._iterate(iteration, W, state, history)
        return self._aligned(iteration, W), state

    def _iterate(self, iteration: Iteration, W: Tensor, state: State, history: History | None) -> tuple[Tensor, State]:
        executor = Executor(iteration, self.n_iter, self.backward_iterations)
        every = (iteration.posterior and self.reorder_every) or self.n_iter
        stride = max(every, 1) if history is None else 1
        for done in range(0, self.n_iter, stride):
            if done and done % every == 0:
                with gradients(False):
                    order = _likeliest_order(iteration, W)
                W = reordered(W, order)
            _record(history, iteration, W, state)
            W, state = executor.run(W, state, done, min(done + stride, self.n_iter))
        _record(history, iteration, W, state)
        return W, state

    def _fit_square_first(self, iteration: Iteration, start: str, history: History | None) -> tuple[Tensor, State]:
        mixture, n_rows = iteration.mixture, iteration.n_rows
        axes = mixture.usable_first()
        square = replace(iteration, mixture=mixture.usable(n_rows))
        W, state = self._fit(square, start, None, history)
        W = torch.cat([W @ axes[:, :, :n_rows], axes[:, :, n_rows:].expand(-1, W.shape[1], -1, -1)], 2)
        whole, n_iter = replace(iteration, model=Bands(), rule=RULES["iss"]), self.spare_iterations
        return Executor(whole, n_iter, self.backward_iterations).run(W, (), 0, n_iter)[0], state

    def _fdica_start(self, iteration: Iteration) -> Tensor:
        n_sources = min(max(self.n_sources or iteration.n_rows, 2), iteration.mixture.signal.shape[1])
        first = DemixingLoop(FDICA_ITERATIONS, Laplace(), permutation="correlation", n_sources=n_sources)
        with gradients(torch.is_grad_enabled() and self.backward_iterations is None):
            parts = Iteration(iteration.mixture, first.model, first.update, n_sources, iteration.steps)
            W, _ = first._fit(parts, "whitening", None, None)
        return W * (abs2(W).sum(-1, keepdim=True) + FLOOR).rsqrt()

    def _aligned(self, iteration: Iteration, W: Tensor) -> Tensor:
        if self.permutation is None or iteration.n_rows == 1:
            return W
        with gradients(False):
            order = self.permutation(*iteration.mixture.power_and_mixing(W, iteration.n_rows))
        return reordered(W, order)

    def _outputs(self, iteration: Iteration, W: Tensor, state: State) -> Solution:
        mixture, posterior = iteration.mixture, iteration.posterior
        rows = SCALINGS[self.scaling](W, mixture.reference_row(self.reference))[:, :, : iteration.n_rows]
        filters = mixture.for_microphones(rows)
        solution = Solution(ops.demix(rows, mixture.signal), filters, apply=partial(ops.demix, filters))
        if posterior is None:
            return solution
        return replace(solution, posterior=posterior.marginals(W), configurations=posterior.configurations(W))


def _likeliest_order(iteration: Iteration, W: Tensor) -> Tensor:
    assert iteration.posterior is not None
    features = activity_features(*iteration.mixture.power_and_mixing(W, iteration.n_rows))
    in_order = torch.arange(iteration.n_rows, device=W.device).expand(features.shape[:3])
    return align(features, SPATIAL_WEIGHT * iteration.posterior.evidence(W), in_order)


def _record(history: History | None, iteration: Iteration, W: Tensor, state: State) -> None:
    if history is not None:
        history.append((W[:, :, : iteration.n_rows] @ iteration.mixture.whitener, iteration.cost(W, state)))
