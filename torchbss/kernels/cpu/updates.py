"""Weighted covariances and the rules that follow them.

A task is one vector of bins. Each bin's frames are summed into its own lane, and the rule then updates all lanes at
once. The task's signal stays in the cache from one iteration to the next.
"""

from typing import Any

from torch import Tensor

from torchbss.kernels.cpu.bins import gather, scatter
from torchbss.kernels.cpu.compiler import absent, helper, inlined, launch, per_bin
from torchbss.kernels.cpu.lanes import VECTOR_BITS, abs2, conj, keep_rolled, real, real_zero, rsqrt, width, zero_like
from torchbss.kernels.cpu.matrices import SWEEPS
from torchbss.kernels.cpu.memory import flat, get_lane, load, registers, set_lane, stack, total
from torchbss.kernels.cpu.passes import next_task
from torchbss.kernels.cpu.threads import share
from torchbss.kernels.reference import FLOOR
from torchbss.kernels.rules import LOADING, RULES

TILE = 12288 // VECTOR_BITS  # vectors of frames that are split into their parts at a time, to stay in the first cache
MOST_ROWS = 5 if VECTOR_BITS == 256 else 13  # whose sums fit the registers beside a product's parts; one more without
MOST_KEPT = 2**20 // VECTOR_BITS  # complex vectors, or 256 KiB, on the stack
GIVEN, LAPLACE, CUBIC = range(3)

# Constants that ``launch`` replaces.
M = ROWS = 0
SWEEP: Any = None
ROWS_ONLY = False  # a gradient rule needs only each w_n V_n, which takes M times less work than V_n


@inlined
def accumulate(V: Any, lane: int, x: Any, weights: Any, count: int) -> None:
    """Adds a tile's ``sum_t weights_n x x^H`` to the lower triangles in one lane of ``V``."""
    diagonal, sums = registers(real_zero(x), (ROWS,)), registers(zero_like(x), (ROWS,))
    products, groups = registers(zero_like(x), (TILE,)), (ROWS + MOST_ROWS) // (MOST_ROWS + 1)
    group = (ROWS + groups - 1) // groups
    for i in range(M):
        for n in range(ROWS):
            diagonal[n] = real_zero(x)
        for v in range(count):
            keep_rolled()
            power = abs2(x[v, i])
            for n in range(ROWS):
                diagonal[n] += weights[v, n] * power
        for n in range(ROWS):
            set_lane(V, (n, i, i), lane, get_lane(V, (n, i, i), lane) + total(diagonal[n]))
        for j in range(i):
            if ROWS > MOST_ROWS:
                for v in range(count):
                    keep_rolled()
                    products[v] = x[v, i] * conj(x[v, j])
            for first in range(0, ROWS, group):
                start = min(first, ROWS - group)
                for n in range(group):
                    sums[n] = zero_like(x)
                for v in range(count):
                    keep_rolled()
                    product = products[v] if ROWS > MOST_ROWS else x[v, i] * conj(x[v, j])
                    for n in range(group):
                        sums[n] += weights[v, start + n] * product
                for n in range(group):
                    if start + n >= first:
                        place = start + n, i, j
                        set_lane(V, place, lane, get_lane(V, place, lane) + total(sums[n]))


@inlined
def accumulate_rows(V: Any, h: Any, lane: int, x: Any, weights: Any, scores: Any, count: int) -> None:
    """Subtracts a tile's ``sum_t scores_n x^H`` from ``h``, and adds the trace of ``V_n`` to its first element."""
    traces, sums = registers(real_zero(x), (ROWS,)), registers(zero_like(x), (M,))
    for n in range(ROWS):
        traces[n] = real_zero(x)
    for v in range(count):
        keep_rolled()
        power = real_zero(x)
        for m in range(M):
            power += abs2(x[v, m])
        for n in range(ROWS):
            traces[n] += weights[v, n] * power
    for n in range(ROWS):
        set_lane(V, (n, 0, 0), lane, get_lane(V, (n, 0, 0), lane) + total(traces[n]))
        for m in range(M):
            sums[m] = zero_like(x)
        for v in range(count):
            keep_rolled()
            for m in range(M):
                sums[m] += scores[v, n] * conj(x[v, m])
        for m in range(M):
            set_lane(h, (n, m), lane, get_lane(h, (n, m), lane) - total(sums[m]))


@inlined
def mirror(V: Any) -> None:
    for n in range(ROWS):
        for i in range(M):
            for j in range(i):
                V[n, j, i] = conj(V[n, i, j])


@inlined
def weight_of(power: Any, contrast: int) -> Any:
    return rsqrt(power + FLOOR) if contrast == LAPLACE else power


@inlined
def own_weights(weights: Any, scores: Any, W: Any, lane: int, x: Any, count: int, contrast: int) -> None:
    """From the power of one lane's outputs. For ``ROWS_ONLY``, the scores are the weighted outputs."""
    row = registers(zero_like(x), (M,))
    for n in range(ROWS):
        for m in range(M):
            row[m] = zero_like(x) + get_lane(W, (n, m), lane)
        for v in range(count):
            keep_rolled()
            y = row[0] * x[v, 0]
            for m in range(1, M):
                y += row[m] * x[v, m]
            weights[v, n] = weight = weight_of(abs2(y), contrast)
            if ROWS_ONLY:
                scores[v, n] = weight * y


@inlined
def weighted_sums(V: Any, h: Any, W: Any, X: Any, given: Any, task: tuple, scratch: tuple, contrast: int) -> None:
    """Fills the first matrices of ``V`` with a task's covariances or, for ``ROWS_ONLY``, as :func:`accumulate_rows`.

    The scratch holds one tile of the signal or, if it is longer, all the task's, which later iterations find there.
    """
    (b, first, stop, iteration), (signal, weights, scores) = task, scratch
    vectors, keeps = (X.shape[3] + width(X) - 1) // width(X), len(signal) > TILE
    for n in range(ROWS):
        for i in range(M):
            h[n, i] = zero_like(X)
            for j in range(M):
                V[n, i, j] = zero_like(X)
    for f in range(first, stop):
        for start in range(0, X.shape[3], TILE * width(X)):
            count = min(TILE, (X.shape[3] - start + width(X) - 1) // width(X))
            x = signal[keeps * ((f - first) * vectors + start // width(X)) :]
            for v in range(0 if keeps and iteration else count):
                keep_rolled()
                for m in range(M):
                    x[v, m] = load(X, (b, m, f, start + v * width(X)))
            if contrast == GIVEN:
                for n in range(ROWS):
                    for v in range(count):
                        keep_rolled()
                        own = (b, n, min(f, given.shape[2] - 1), start + v * width(X))
                        weights[v, n] = load(given, own) if n < given.shape[1] else real_zero(X) + 1.0
            else:
                own_weights(weights, scores, W, f - first, x, count, contrast)
            if ROWS_ONLY:
                accumulate_rows(V, h, f - first, x, weights, scores, count)
            else:
                accumulate(V, f - first, x, weights, count)
    mirror(V)


@helper
def prepare(
    V: Any, h: Any, W: Any, prior: Any, frames: float, has_prior: bool, bound_step: float, rows_only: bool
) -> None:
    """Turns sums into loaded means, and adds the prior."""
    channels, norm = len(W), real_zero(W)
    for n in range(channels):
        for m in range(channels):
            norm += abs2(W[n, m])
    for n in range(channels):
        trace = real_zero(W)
        for i in range(channels):
            trace += real(V[n, i, i])
            h[n, i] *= 1 / frames
            for j in range(channels):
                V[n, i, j] *= 0.0 if rows_only else 1 / frames
        for i in range(channels):
            V[n, i, i] += LOADING * (trace / frames + 1.0)
        if has_prior:
            stiffness = real_zero(W)
            for i in range(channels):
                stiffness += real(prior[n, i, i])
            bound = 1.0 / (1.0 + bound_step * stiffness * norm)
            for i in range(channels):
                h[n, i] += bound * prior[n, channels, i]
                for j in range(channels):
                    V[n, i, j] += bound * prior[n, i, j]


def update_kernel(
    team: Any, X: Any, old: Any, new: Any, given: Any, frames: Any, priors: Any, steps: Any, settings: tuple
) -> None:
    share(team)
    contrast, exponent, n_iter, scaled, is_gradient = settings
    zero, has_prior = zero_like(X), len(priors) > 0
    W, h, V, prior = stack(zero, (M, M)), stack(zero, (M, M)), stack(zero, (M, M, M)), stack(zero, (ROWS, M + 1, M))
    vectors = min(width(X), X.shape[2]) * ((X.shape[3] + width(X) - 1) // width(X))
    signal = stack(zero, (max(vectors, TILE) if n_iter > 1 and vectors * M <= MOST_KEPT else TILE, M))
    scratch = signal, stack(real_zero(X), (TILE, ROWS)), stack(zero, (TILE, ROWS))
    while True:
        b, first, stop = next_task(team, X, width(X))
        if b >= len(X):
            return
        gather(flat(W), old[b], first, stop)
        for iteration in range(n_iter):
            if iteration == 0 or contrast != GIVEN or has_prior:  # given weights give the same covariances again
                weighted_sums(V, h, W, X, given, (b, first, stop, iteration), scratch, contrast)
                if has_prior:
                    gather(flat(prior), priors[b], first, stop)
                prepare(V, h, W, prior, frames[b], has_prior, steps[b] * is_gradient, ROWS_ONLY)
            SWEEP(W, V, h, steps[b], exponent, scaled)
        scatter(flat(W), new[b], first, stop)


def update_settings(contrast: str, rule: str, exponent: float, n_iter: int) -> tuple:
    kind = {"": GIVEN, "laplace": LAPLACE, "cubic": CUBIC}[contrast]
    return kind, float(exponent), n_iter, RULES[rule].is_scale_free, RULES[rule].is_gradient


def update_constants(channels: int, rule: str, own_weights: bool) -> dict[str, Any]:
    rows_only = own_weights and RULES[rule].is_gradient and channels > 2
    return {"M": channels, "ROWS": channels, "SWEEP": SWEEPS[rule], "ROWS_ONLY": rows_only}


def update(
    X: Tensor,
    W: Tensor,
    weights: Tensor | None,
    frames: Tensor,
    prior: Tensor | None,
    step: Tensor,
    contrast: str,
    rule: str,
    exponent: float,
    n_iter: int,
) -> Tensor:
    if n_iter > 1 and prior is None and X.is_complex() and X.shape[2] == 1 and not (W.imag.any() or X.imag.any()):
        # Real instantaneous mixtures stay real, at a quarter of the arithmetic.
        return update(X.real, W.real, weights, frames, None, step, contrast, rule, exponent, n_iter).to(W.dtype)
    new, channels = W.new_empty(W.shape), X.shape[1]
    given = absent(frames.dtype, 4) if weights is None else weights
    priors = absent(X.dtype, 3) if prior is None else per_bin(prior)
    settings = update_settings(contrast if weights is None else "", rule, exponent, n_iter)
    work = n_iter * X.numel() * (channels**2 + 8)
    arguments = (X, per_bin(W), per_bin(new), given, frames, priors, step, settings)
    launch(update_kernel, work, *arguments, **update_constants(channels, rule, weights is None))
    return new


def _covariance(team: Any, X: Any, given: Any, out: Any) -> None:
    share(team)
    zero = zero_like(X)
    V, x, unused = stack(zero, (ROWS, M, M)), stack(zero, (TILE, M)), stack(zero, (ROWS, M))
    scratch = x, stack(real_zero(X), (TILE, ROWS)), unused
    while True:
        b, first, stop = next_task(team, X, width(X))
        if b >= len(X):
            return
        weighted_sums(V, unused, unused, X, given, (b, first, stop, 0), scratch, GIVEN)
        scatter(flat(V), out[b], first, stop)


def covariance(X: Tensor, weights: Tensor) -> Tensor:
    return _covariances(X, weights, weights.shape[1])


def covariance_and_total(X: Tensor, weights: Tensor) -> Tensor:
    return _covariances(X, weights, weights.shape[1] + 1)


def _covariances(X: Tensor, weights: Tensor, sources: int) -> Tensor:
    """Matrices past the rows of ``weights`` have weights of one."""
    batch, channels, bins, _ = X.shape
    V = X.new_empty(batch, bins, sources, channels, channels)
    launch(_covariance, X.numel() * (sources * channels + 8), X, weights, per_bin(V), M=channels, ROWS=sources)
    return V
