"""The primitives in plain complex torch: the specification that every back end is tested against.

Axes: B batch, M channel, N source, F freq, T frame, K component. ``X`` is ``(B, M, F, T)`` and ``W`` is
``(B, F, N, M)``. Real weights are ``(B, N, F, T)``, or ``(B, N, 1, T)`` when all bins share them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchbss.kernels.rules import RULES, TINY, abs2, iss

FLOOR = 1e-6  # of a power whose mean is near one
SMALLEST = 1e-8  # a factor that reached zero would stay there, and slow the arithmetic on its way
CONTRASTS = {"laplace": lambda P: (P + FLOOR).rsqrt(), "cubic": lambda P: P}


def demix(W: Tensor, X: Tensor) -> Tensor:
    """``y = W x``, as ``(B, N, F, T)``."""
    return torch.einsum("bfnm,bmft->bnft", W, X)


def correlate(Y: Tensor, X: Tensor) -> Tensor:
    """``sum_t y x^H``, as ``(B, F, N, M)``."""
    return torch.einsum("bnft,bmft->bfnm", Y, X.conj())


def power(W: Tensor, X: Tensor, pooled: bool) -> Tensor:
    """``|W x|^2`` as ``(B, N, F, T)`` or, summed over bins, ``(B, N, 1, T)``."""
    P = abs2(demix(W, X))
    return P.sum(2, keepdim=True) if pooled else P


def covariance(X: Tensor, weights: Tensor) -> Tensor:
    """``V_n = sum_t weights_n x x^H``, as ``(B, F, N, M, M)``."""
    return torch.stack([correlate(X * w, X) for w in weights.split(1, 1)], 2)


def quadratic(V: Tensor, X: Tensor, pooled: bool) -> Tensor:
    """``x^H V_n x`` for Hermitian ``V_n``, shaped like :func:`power`."""
    Q = torch.stack([(X.conj_physical() * demix(matrix, X)).real.sum(1) for matrix in V.unbind(2)], 1)
    return Q.sum(2, keepdim=True) if pooled else Q


def weighted_demix(V: Tensor, weights: Tensor, X: Tensor) -> Tensor:
    """``sum_n weights_n V_n x`` for Hermitian ``V_n``, shaped like ``X``."""
    return torch.stack([w * demix(matrix, X) for matrix, w in zip(V.unbind(2), weights.split(1, 1), strict=True)]).sum(
        0
    )


def inverse(W: Tensor) -> Tensor:
    """The inverse of each ``(B, F, M, M)`` matrix, with no check on the host."""
    return torch.linalg.inv_ex(W).inverse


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
    """``n_iter`` times :func:`covariance` and ``RULES[rule]``, on square ``W``.

    Without ``weights``, each round takes them from that bin's own power through ``CONTRASTS[contrast]``.
    ``frames``, real ``(B,)``, counts each item's frames; ``X`` is zero beyond them.
    """
    return iterate(power, covariance, X, W, weights, frames, prior, step, contrast, RULES[rule], exponent, n_iter)


def iterate(power: Callable, covariance: Callable, *inputs: Any) -> Tensor:
    """:func:`update` from the given parts, for its backward pass and for rules that have no kernel."""
    X, W, weights, frames, prior, step, contrast, rule, exponent, n_iter = inputs
    for _ in range(n_iter):
        now = CONTRASTS[contrast](power(W, X, False)) if weights is None else weights
        W = rule(W, covariance(X, now) / frames[:, None, None, None, None], prior, step, exponent)
    return W


def pooled_power(power: Callable, W: Tensor, X: Tensor, bins: int) -> Tensor:
    """The mean of ``power`` over the lowest ``bins``, ``(B, N, 1, T)``."""
    return power(W if bins == W.shape[1] else pad(W[:, :bins], (0, 0, 0, 0, 0, W.shape[1] - bins)), X, True) / bins


def pooled_update(
    X: Tensor,
    W: Tensor,
    frames: Tensor,
    step: Tensor,
    bins: int,
    contrast: str,
    rule: str,
    exponent: float,
    n_iter: int,
) -> Tensor:
    """``n_iter`` times an :func:`update` whose weights are ``CONTRASTS[contrast]`` of the :func:`pooled_power`."""
    return iterate_pooled(power, update, X, W, frames, step, bins, contrast, rule, exponent, n_iter)


def iterate_pooled(power: Callable, update: Callable, *inputs: Any) -> Tensor:
    """:func:`pooled_update` from the given parts."""
    X, W, frames, step, bins, contrast, rule, exponent, n_iter = inputs
    for _ in range(n_iter):
        W = update(
            X, W, CONTRASTS[contrast](pooled_power(power, W, X, bins)), frames, None, step, "", rule, exponent, 1
        )
    return W


def steer_backward(W: Tensor, V: Tensor, h: Tensor | None, grad: Tensor) -> Tensor:
    """The gradients of ``iss(W, V, h)`` as ``(B, F, M + 2, M, M)``: that of ``V``, then of ``W``, then of ``h``."""
    grad_W, grad_V, grad_h = torch.func.vjp(iss, W, V, torch.zeros_like(W) if h is None else h)[1](grad)
    return torch.cat([grad_V, grad_W[:, :, None], grad_h[:, :, None]], 2)


def _projections(W: Tensor, whitener: Tensor, gaussians: Tensor) -> tuple[Tensor, Tensor]:
    """``u L u^H`` and ``b u^H`` for each microphone-domain row ``u = w Q``, both ``(B, N, S, F)``."""
    rows = (W[:, :, : gaussians.shape[1]] @ whitener).permute(0, 2, 3, 1)[:, :, None]
    products = (gaussians * rows.conj_physical()[:, :, :, None]).sum(4)
    return (rows * products[:, :, :, :-1]).real.sum(3) + TINY, products[:, :, :, -1]


def prior_scores(W: Tensor, whitener: Tensor, gaussians: Tensor) -> Tensor:
    """``mu L mu^H - min_c (c u - mu) L (c u - mu)^H = |b u^H|^2 / (u L u^H)``, as ``(B, N, S, F)``.

    ``gaussians`` is ``(B or 1, N, S, M + 1, M, F)``: each row's and sector's precision ``L``, above ``b = mu L``.
    """
    size, overlap = _projections(W, whitener, gaussians)
    return abs2(overlap) / size


def prior_terms(W: Tensor, whitener: Tensor, gaussians: Tensor, shares: Tensor) -> Tensor:
    """The ``prior`` of a sweep: the precision ``|c|^2 L`` and the row ``c* b``, summed with ``shares``, ``(B, N, S)``.

    With ``c`` at its best, this quadratic touches the prior's cost at ``W`` and lies above it elsewhere.
    """
    size, overlap = _projections(W, whitener, gaussians)
    c, shares, Q = overlap / size, shares[..., None], whitener[:, :, None]
    precision = ((shares * abs2(c))[:, :, :, None, None] * gaussians[:, :, :, :-1]).sum(2).permute(0, 4, 1, 2, 3)
    pull = ((shares * c.conj_physical())[:, :, :, None, None] * gaussians[:, :, :, -1:]).sum(2).permute(0, 4, 1, 2, 3)
    return torch.cat([Q @ precision, pull], -2) @ Q.mH


def sector_backward(
    rows: Tensor, gaussians: Tensor, shares: Tensor | None, grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of :func:`prior_terms` for a whitener of one: in ``rows``, ``gaussians`` and ``shares``.

    Without ``shares`` they are those of :func:`prior_scores`, and the last is zero.
    """
    u, L, mean = rows.permute(0, 2, 3, 1)[:, :, None], gaussians[:, :, :, :-1], gaussians[:, :, :, -1]
    conjugate = u.conj_physical()
    twice = (u[:, :, :, :, None] * L).sum(3) + (L * conjugate[:, :, :, None]).sum(4).conj_physical()
    size = (twice * conjugate).real.sum(3) / 2 + TINY
    c = (mean * conjugate).sum(3) / size
    if shares is None:
        of_overlap, of_size, of_shares, direct = 2 * grad * c, -grad * abs2(c), 0 * size, None
    else:
        grad, shares = grad.permute(0, 2, 3, 4, 1)[:, :, None], shares[..., None]
        products = (grad.conj_physical() * gaussians).sum(4)
        of_L, of_mean = products[:, :, :, :-1].real.sum(3), products[:, :, :, -1]
        of_shares = abs2(c) * of_L + (c.conj_physical() * of_mean).real
        of_overlap = (of_mean + 2 * of_L * c) * (shares / size)
        of_size = -(of_overlap.conj_physical() * c).real
        factors = torch.stack([*[abs2(c).to(c.dtype)] * u.shape[3], c], 3) * shares[..., None]
        direct = factors[:, :, :, :, None] * grad
    of_overlap, of_size = of_overlap[:, :, :, None], of_size[:, :, :, None]
    of_rows = (of_overlap.conj_physical() * mean + of_size * twice).sum(2).permute(0, 3, 1, 2)
    of_tables = torch.cat([of_size * conjugate, of_overlap], 3)[:, :, :, :, None] * u[:, :, :, None]
    return (
        of_rows,
        (of_tables if direct is None else of_tables + direct).sum_to_size(gaussians.shape),
        of_shares.sum(-1),
    )


def log_joint(scores: Tensor, log_prior: Tensor, members: Tensor) -> Tensor:
    """``log p(W, Theta)``, ``(B, G, C)``, for G independent groups of sources that have C configurations each.

    ``members``, ``(G, C, N * S)``, is one where a configuration puts a source in a sector.
    """
    return log_prior + (scores.sum(-1).flatten(1) @ members.flatten(0, 1).T).unflatten(1, members.shape[:2])


def marginals(scores: Tensor, log_prior: Tensor, members: Tensor) -> Tensor:
    """``p(theta_n | W)``, ``(B, N, S)``."""
    return (log_joint(scores, log_prior, members).softmax(-1).flatten(1) @ members.flatten(0, 1)).view(scores.shape[:3])


def map_update(
    X: Tensor,
    W: Tensor,
    whitener: Tensor,
    gaussians: Tensor,
    log_prior: Tensor,
    members: Tensor,
    frames: Tensor,
    step: Tensor,
    contrast: str,
    rule: str,
    exponent: float,
    n_iter: int,
) -> Tensor:
    """``n_iter`` times the posterior, the prior's terms and a bin-wise :func:`update`."""
    inputs = (X, W, whitener, gaussians, log_prior, members, frames, step, contrast, rule, exponent, n_iter)
    return iterate_map(prior_scores, prior_terms, update, *inputs)


def iterate_map(prior_scores: Callable, prior_terms: Callable, update: Callable, *inputs: Any) -> Tensor:
    """:func:`map_update` from the given parts."""
    X, W, whitener, gaussians, log_prior, members, frames, step, *settings, n_iter = inputs
    for _ in range(n_iter):
        shares = marginals(prior_scores(W, whitener, gaussians), log_prior, members) / frames[:, None, None]
        W = update(X, W, None, frames, prior_terms(W, whitener, gaussians, shares), step, *settings, 1)
    return W


def nmf(P: Tensor, basis: Tensor, activations: Tensor, gains: Tensor | None, tail: float, wanted: str) -> Tensor:
    """One pass of an NMF of ``P``, ``(B, M, F, T)``, whose model is ``R_m = sum_n gains_nm basis_n activations_n``.

    ``basis`` is ``(B, N, F, K)`` and ``activations`` is ``(B, N, K, T)``. ``gains`` is ``(B, N, M)``, or None for the
    identity. ``tail`` is ``2 / (nu + 2)`` for Student's t and 0 for a Gaussian. ``wanted`` is ``"weights"``, for
    ``1 / ((1 - tail) R + tail P)``, or a factor's name, for the ratio whose root is its multiplicative update.
    """
    sources = basis @ activations
    R = (sources if gains is None else (gains.mT @ sources.flatten(2)).view(P.shape)) + FLOOR
    inverse_R = R.reciprocal()
    weights = torch.lerp(R, P, tail).reciprocal() if tail else inverse_R
    if wanted == "weights":
        return weights

    def summed(terms: Tensor) -> Tensor:
        if wanted == "gains":
            return sources.flatten(2) @ terms.flatten(2).mT
        terms = terms if gains is None else (gains @ terms.flatten(2)).view(sources.shape)
        return terms @ activations.mT if wanted == "basis" else basis.mT @ terms

    return ratio(torch.stack([summed(P * weights * inverse_R), summed(inverse_R)]))


def ratio(sums: Tensor) -> Tensor:
    """``sums[0] / sums[1]``, and one where nothing was summed."""
    return torch.div(*(sums + FLOOR**2).unbind())


def fit_factors(nmf: Callable, P: Tensor, factors: tuple[Tensor, ...], mask: Tensor, tail: float) -> tuple[Tensor, ...]:
    """One multiplicative update of the basis, the activations and any gains in turn."""
    found: list = [*factors, None][:3]
    for i, name in enumerate(("basis", "activations", "gains")[: len(factors)]):
        factor = found[i] * nmf(P, *found, tail, name).sqrt()
        found[i] = factor.add_(mask, alpha=SMALLEST) if name == "activations" else factor.add_(SMALLEST)
    return tuple(found[: len(factors)])


def factored_update(
    X: Tensor,
    W: Tensor,
    basis: Tensor,
    activations: Tensor,
    gains: Tensor | None,
    mask: Tensor,
    frames: Tensor,
    step: Tensor,
    tail: float,
    rule: str,
    exponent: float,
    n_iter: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """``n_iter`` times :func:`fit_factors` and an :func:`update` with their weights: the new ``W`` and factors.

    Gains that were None come back empty.
    """
    inputs = X, W, basis, activations, gains, mask, frames, step, tail, rule, exponent, n_iter
    return iterate_factored(power, nmf, update, *inputs)


def iterate_factored(
    power: Callable, nmf: Callable, update: Callable, *inputs: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """:func:`factored_update` from the given parts."""
    X, W, *given, mask, frames, step, tail, rule, exponent, n_iter = inputs
    factors = tuple(factor for factor in given if factor is not None)
    for _ in range(n_iter):
        factors = fit_factors(nmf, P := power(W, X, False), factors, mask, tail)
        W = update(X, W, nmf(P, *(*factors, None)[:3], tail, "weights"), frames, None, step, "", rule, exponent, 1)
    return W, factors[0], factors[1], factors[2] if len(factors) > 2 else mask.new_empty(len(X), 0, 0)
