"""The rotation that makes white signals independent, with a nonlinearity chosen for each source.

Each step is that of symmetric FastICA (Hyvärinen, 1999), with its rows weighted as in EFICA (Koldovský, Tichavský
and Oja, 2006). For y = W z and g(y) = y w(|y|^2):

    B = mean g(y) y^H - diag(mean g'(y)),    W <- polar(D B) W,    d_i = b_ii / var(g(y_i) - y_i mean(g(y_i) y_i*))

``d_i b_ii`` is a nonlinearity's efficacy: the error of the estimate falls as it grows.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchbss.core.devices import records_graph
from torchbss.kernels.rules import TINY, abs2

SEARCH_SAMPLES = 120  # for each source, and
LEAST_SEARCH = 2048  # at least so many, find the rough answer
SEARCH_CHANGE, LARGEST_CHANGE = 0.03, 0.01  # radians: steps that end the search, and the most that ends the fit
LONGEST_STEP = 0.3  # radians to which a step may be stretched
SPIKY = 5  # a kurtosis
BLOCK = 2**18  # elements that a CPU keeps in its cache between passes
GRADIENT_STEPS = 8
TOLERANCE = 0.25


class Nonlinearity(NamedTuple):
    """``w = (knee + |y|^2) ** exponent``."""

    knee: float
    exponent: float


# The first tells any source from a Gaussian and ignores outliers. The others suit sparser ones, and flatter ones.
NONLINEARITIES = (Nonlinearity(3, -0.5), Nonlinearity(0.05, -0.5), Nonlinearity(0, 2))
CUBIC = Nonlinearity(0, 1)


class Rotation(NamedTuple):
    history: list[Tensor]  # unitary (source, component): the start, and then one for each step
    converged: bool


class _Moments(NamedTuple):
    newton: Tensor  # B
    weights: Tensor  # the diagonal of D

    @property
    def efficacy(self) -> Tensor:
        return self.weights * self.newton.diagonal().real


def _sums(own: Tensor, y: Tensor, nonlinearity: Nonlinearity) -> tuple[Tensor, ...]:
    """Over the samples, for some rows of ``y``: g y^H, g' and |g|^2, and for a complex signal also y^2 w'."""
    knee, exponent = nonlinearity
    base = abs2(own) + knee if own.is_complex() else torch.addcmul(own.new_full((), knee), own, own)
    weights = base.pow(exponent)
    g, bend = weights * own, exponent if own.is_complex() else 2 * exponent
    # g' = (1 + bend) w - bend knee w / base. A pass over the samples is saved wherever a factor is zero.
    slope = (1 + bend) * weights.sum(1) if bend != -1 else 0
    if knee:
        slope = slope - bend * knee * (weights / base).sum(1)
    sums: Any = g @ y.mH, slope, torch.linalg.vector_norm(g, dim=1).square()
    return (*sums, exponent * (base.pow(exponent - 1) * own * own).sum(1)) if own.is_complex() else sums


def _moments(W: Tensor, z: Tensor, groups: Sequence[tuple[Nonlinearity, int]]) -> _Moments:
    """``groups`` gives each nonlinearity with the number of consecutive rows that take it."""
    filters, length, (kinds, counts), blocks = W.to(z.dtype), z.shape[1], zip(*groups, strict=True), []
    for block in z.tensor_split(z.numel() // BLOCK + 1 if z.is_cpu else 1, 1):
        y = filters @ block
        rows = [_sums(own, y, kind) for own, kind in zip(y.split(counts), kinds, strict=True)]
        blocks.append(rows[0] if len(rows) == 1 else tuple(map(torch.cat, zip(*rows, strict=True))))
    sums = [reduce(torch.add, column) for column in zip(*blocks, strict=True)]
    product, slope, energy, *noncircular = (part / length for part in sums)
    newton = product - torch.diag(slope)
    if noncircular:  # such as BPSK (Novey and Adali, 2008)
        newton = newton - noncircular[0][:, None] * (filters @ (z @ z.mT) @ filters.mT).conj() / length
    # The floor is for sources of constant modulus, for which any nonlinearity is linear.
    variance = (energy - product.diagonal().real.square()).clamp_min(0) + 1e-3 * energy + TINY
    return _Moments(newton.to(W.dtype), newton.diagonal().real / variance)


def _polar(matrix: Tensor) -> Tensor:
    left, _, right = torch.linalg.svd(matrix)
    return left @ right


def _iterate(
    W: Tensor, turn: Callable[[Tensor], Tensor], n_iter: int, limit: float, history: list[Tensor]
) -> tuple[Tensor, bool]:
    """Until no row has more than ``limit`` radians left to turn."""
    identity = torch.eye(len(W), dtype=W.dtype, device=W.device)
    before, size, longest, last, least = torch.zeros_like(W), 1.0, LONGEST_STEP, 0.0, 2.0
    for _ in range(n_iter):
        rotation = turn(W)
        step = rotation - identity
        change = float(torch.linalg.vector_norm(step, dim=1).max())
        # Where the model fits badly, as on most real data, full steps creep or swing: hence Barzilai-Borwein.
        kept = float(torch.vdot(before.flatten(), step.flatten()).real / (before.norm().square() + TINY))
        longest = min(longest, size * last / 2) if kept < -0.5 else min(1.2 * longest, LONGEST_STEP)
        size = min(max(size / max(1 - kept, 0.1), 0.1), max(longest / (change + TINY), 1), 20)
        size = 1 if change > 1 else size  # far from any answer, steps tell nothing of each other
        W = (rotation if abs(size - 1) < 0.1 else _polar(identity + size * step)) @ W
        history.append(W)
        # The way that is left, if steps go on shrinking so. At a saddle they are small too, but grow.
        left = change * min(max(change / max(least - change, TINY), 0.5), 2) if change < last else 1e3 * change
        if left * max(size, 1) <= limit:
            return W, True
        before, last, least = step, change, min(least, change)
    return W, False


def _search(W: Tensor, z: Tensor, n_iter: int, history: list[Tensor]) -> tuple[Tensor, list[int]]:
    """A rough answer from some of the samples, and the nonlinearity that suits each of its rows."""
    wanted = max(2 * len(z) ** 2, SEARCH_SAMPLES * len(z), LEAST_SEARCH)
    if z.shape[1] > 1.5 * wanted:  # drawn at random, since a stride could fall in step with a signal
        picks = torch.randint(z.shape[1], (wanted,), generator=torch.Generator().manual_seed(0))
        some = z.gather(1, picks.to(z.device).expand(len(z), -1))
        values, vectors = torch.linalg.eigh(some @ some.mH / wanted)
        if values[0] > 0.25:  # or else they miss a source that is seldom heard
            z = (vectors * values.rsqrt()) @ vectors.mH @ some

    def turn(nonlinearity: Nonlinearity, W: Tensor) -> Tensor:
        rotation = _polar(_moments(W, z, [(nonlinearity, len(z))]).newton)
        return rotation * torch.where(rotation.diagonal().real < 0, -1, 1)[:, None]

    # The sources' mean kurtosis shows in any rotation of them. Between spikes, only the cubic has a slope to follow.
    kurtosis = (z.conj() * z).real.sum(0).square().mean() / len(z) - len(z) - 2
    for nonlinearity in (CUBIC, NONLINEARITIES[0]) if kurtosis > SPIKY else NONLINEARITIES[:1]:
        W, _ = _iterate(W, partial(turn, nonlinearity), n_iter, SEARCH_CHANGE, history)
    efficacies = torch.stack([_moments(W, z, [(kind, len(z))]).efficacy for kind in NONLINEARITIES])
    return W, efficacies.argmax(0).tolist()


def independent_rotation(z: Tensor, n_iter: int, tolerance: float, seed: int = 0) -> Rotation:
    """For white ``(component, sample)``. It stops at steps of ``tolerance`` times the error that sampling leaves."""
    n, length = z.shape
    z, precise = z.to(torch.complex64 if z.is_complex() else torch.float32), z.dtype
    # Not the identity: the principal axes of a symmetric mixture are a saddle.
    W = _polar(torch.randn(n, n, dtype=precise, generator=torch.Generator().manual_seed(seed)).to(z.device))
    history = [W]
    if n < 2:
        return Rotation(history, True)
    with torch.inference_mode():  # of many small operations, this saves a tenth
        _, choices = _search(W, z, n_iter // 4, history)
        order = sorted(range(n), key=choices.__getitem__)
        groups = [(NONLINEARITIES[kind], len(list(rows))) for kind, rows in itertools.groupby(sorted(choices))]
        history[:] = torch.stack(history)[:, order]

        def turn(W: Tensor) -> Tensor:
            moments = _moments(W, z, groups)
            return _polar(moments.weights[:, None] * moments.newton + TINY * torch.eye(n, device=W.device))

        limit = min(tolerance * (n / length) ** 0.5, LARGEST_CHANGE)
        _, converged = _iterate(history[-1], turn, n_iter + 1 - len(history), limit, history)
    history = [W.clone() for W in history]  # which may then enter a graph
    if records_graph(z):
        history[-1] = _differentiable(history[-1], z, groups)
    return Rotation(history, converged)


def _differentiable(fixed: Tensor, z: Tensor, groups: Sequence[tuple[Nonlinearity, int]]) -> Tensor:
    """The fixed point, with the derivative of a few more steps. Like the steps, that converges fast to its own."""
    W = fixed
    for _ in range(GRADIENT_STEPS):
        moments = _moments(W, z, groups)
        weighted, efficacy = moments.weights[:, None] * moments.newton, moments.efficacy.detach()
        step = (weighted - weighted.mH) / (efficacy[:, None] + efficacy + 1 / z.shape[1])  # polar, to first order
        W = W + (step - step.detach()) @ fixed
    return W
