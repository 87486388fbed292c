"""The registry of primitives: each one's specification and, where it has its own, its backward pass."""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchbss.kernels import (
    beamforming,
    delays,
    floors,
    framing,
    levels,
    matching,
    paths,
    prediction,
    reference,
    shares,
    spatial,
    toeplitz,
    tracking,
)
from torchbss.kernels.backends import Primitive
from torchbss.kernels.factor_gradients import nmf_gradients
from torchbss.kernels.operators import Gradients, operator, replay
from torchbss.kernels.rules import RULES, abs2


def _demix_backward(grad: Tensor, needed: tuple[bool, ...], W: Tensor, X: Tensor) -> Gradients:
    return correlate(grad, X) if needed[0] else None, demix(W.mH, grad) if needed[1] else None


def _correlate_backward(grad: Tensor, needed: tuple[bool, ...], Y: Tensor, X: Tensor) -> Gradients:
    return demix(grad, X) if needed[0] else None, demix(grad.mH, Y) if needed[1] else None


def _power_backward(grad: Tensor, needed: tuple[bool, ...], W: Tensor, X: Tensor, pooled: bool) -> Gradients:
    return (
        2 * (W[..., None] * covariance(X, grad)).sum(-2) if needed[0] else None,
        weighted_demix(2 * W.conj()[..., None] * W[..., None, :], grad, X) if needed[1] else None,
    )


def _covariance_backward(grad: Tensor, needed: tuple[bool, ...], X: Tensor, weights: Tensor) -> Gradients:
    twice_hermitian = grad + grad.mH
    return (
        weighted_demix(twice_hermitian, weights, X) if needed[0] else None,
        quadratic(0.5 * twice_hermitian, X, weights.shape[2] == 1) if needed[1] else None,
    )


def _quadratic_backward(grad: Tensor, needed: tuple[bool, ...], V: Tensor, X: Tensor, pooled: bool) -> Gradients:
    return covariance(X, grad) if needed[0] else None, weighted_demix(V + V.mH, grad, X) if needed[1] else None


def _cut_frames_backward(grad: Tensor, needed: tuple[bool, ...], x: Tensor, window: Tensor, *sizes: int) -> Gradients:
    return (overlap_add(grad, window, sizes[0], x.shape[1]),)


def _overlap_add_backward(
    grad: Tensor, needed: tuple[bool, ...], frames: Tensor, window: Tensor, *sizes: int
) -> Gradients:
    return (cut_frames(grad, window, sizes[0], frames.shape[1]),)


def _covariance_and_total_backward(grad: Tensor, needed: tuple[bool, ...], X: Tensor, weights: Tensor) -> Gradients:
    grad_X, grad_weights = _covariance_backward(grad[:, :, :-1], needed, X, weights)
    return None if grad_X is None else grad_X + demix(grad[:, :, -1] + grad[:, :, -1].mH, X), grad_weights


def _souden_backward(grad: Tensor, needed: tuple[bool, ...], sums: Tensor, pick: Tensor) -> Gradients:
    return (beamforming.souden_backward_on(sys.modules[__name__], grad, sums, pick),)


def _inverse_backward(grad: Tensor, needed: tuple[bool, ...], W: Tensor) -> Gradients:
    adjoint = inverse(W).mH
    return (-adjoint @ grad @ adjoint,)


class _LastSteering(torch.autograd.Function):
    """Stands for a final ISS sweep in a replay, which needs its gradient but not its value."""

    @staticmethod
    def forward(ctx: Any, W: Tensor, V: Tensor, h: Tensor | None) -> Tensor:
        ctx.save_for_backward(W, V, h)
        return torch.empty_like(W)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:  # type: ignore[override]
        found = steer_backward(*ctx.saved_tensors, grad)
        return found[:, :, -2], found[:, :, :-2], found[:, :, -1] if ctx.needs_input_grad[2] else None


def _last_steering(W: Tensor, V: Tensor, prior: Tensor | None, step: Tensor, exponent: float) -> Tensor:
    return _LastSteering.apply(W, *RULES["iss"].prepared(W, V, prior, step))


def _update_backward(grad: Tensor, needed: tuple[bool, ...], *inputs: Any) -> Gradients:
    *tensors, contrast, name, exponent, n_iter = inputs
    rule = _last_steering if (name, n_iter) == ("iss", 1) else RULES[name]
    iterate = partial(reference.iterate, power, covariance)
    return replay(iterate, grad, needed, *tensors, contrast, rule, exponent, n_iter)


def _prior_backward(
    grad: Tensor, needed: tuple[bool, ...], W: Tensor, whitener: Tensor, gaussians: Tensor, shares: Tensor | None = None
) -> Gradients:
    """Of the scores or, with ``shares``, of the terms: the products with the whitener, around the sum over sectors."""
    used, Q, inner = W[:, :, : gaussians.shape[1]], whitener[:, :, None], grad
    if shares is not None:
        half = grad @ Q
        inner = torch.cat([Q.mH @ half[..., :-1, :], half[..., -1:, :]], -2)
    of_rows, of_gaussians, of_shares = sector_backward(rows := used @ whitener, gaussians, shares, inner)
    of_whitener = used.mH @ of_rows if needed[1] else None
    if shares is not None and of_whitener is not None:
        sums = prior_terms(rows, spatial.identity_like(whitener).expand_as(whitener), gaussians, shares)
        precision, pull = sums[..., :-1, :], sums[..., -1:, :]
        through = half[..., :-1, :] @ precision.mH + grad.mH @ torch.cat([Q @ precision, pull], -2)
        of_whitener = of_whitener + through.sum(2)
    of_W = pad(of_rows @ whitener.mH, (0, 0, 0, W.shape[2] - used.shape[2]))
    return (of_W, of_whitener, of_gaussians, of_shares)[: len(needed)]


def _subtract_future(Y: Tensor, G: Tensor, X: Tensor, delay: int) -> Tensor:
    """``Y`` less the adjoint of ``G u``, applied to ``X``."""
    return subtract_past(Y.flip(-1), G.mH, X.flip(-1), delay).flip(-1)


def _prediction_error_backward(
    grad: Tensor, needed: tuple[bool, ...], X: Tensor, weights: Tensor, taps: int, delay: int, loading: float
) -> Gradients:
    """The normal equations are differentiated implicitly: their adjoint ``L`` is ``grad``'s own regression."""
    G, L = (regress_on_past(target, X, weights, taps, delay, loading) for target in (None, grad))
    zeros = torch.zeros_like(X)
    Y, S = subtract_past(X, G, X, delay), subtract_past(zeros, -L, X, delay)
    Z = grad - weights * S
    grad_X = _subtract_future(_subtract_future(Z, G, Z, delay), L, weights * Y, delay)
    # The loading is a share of each lag's weighted energy, so it has a gradient too.
    shares = -loading * (L.conj() * G).real.sum(-1, keepdim=True).to(X.dtype)
    later_weights = _subtract_future(zeros, shares, weights.to(X.dtype).expand_as(X[:, :1]), delay)
    earlier_power = subtract_past(zeros[:, :1], shares, abs2(X).to(X.dtype), delay)
    grad_weights = (earlier_power - (S.conj() * Y).sum(1, keepdim=True)).real
    return grad_X + 2 * X * later_weights, grad_weights.sum_to_size(weights.shape)


def _steer_from_past_backward(grad: Tensor, needed: tuple[bool, ...], W: Tensor, Y: Tensor, *rest: Any) -> Gradients:
    X, weights, taps, delay = rest
    grad, grad_X, grad_weights = steer_from_past_backward(demix(W, Y), X, weights, grad, taps, delay)
    return *_demix_backward(grad, needed, W, Y), grad_X, grad_weights


def _replayed_on_kernels(composition: Primitive) -> Primitive:
    return partial(replay, partial(composition, sys.modules[__name__]))


demix = operator(reference.demix, _demix_backward)
correlate = operator(reference.correlate, _correlate_backward)
power = operator(reference.power, _power_backward)
covariance = operator(reference.covariance, _covariance_backward)
quadratic = operator(reference.quadratic, _quadratic_backward)
weighted_demix = operator(reference.weighted_demix)
inverse = operator(reference.inverse, _inverse_backward)
update = operator(reference.update, _update_backward)
prior_scores = operator(reference.prior_scores, _prior_backward)
prior_terms = operator(reference.prior_terms, _prior_backward)
sector_backward = operator(reference.sector_backward)
steer_backward = operator(reference.steer_backward, fake=lambda W, V, h, grad: torch.cat([V, *[W[:, :, None]] * 2], 2))
map_update = operator(reference.map_update)
nmf = operator(reference.nmf, lambda grad, needed, *inputs: tuple(nmf_gradients(grad, *inputs)))
pooled_update = operator(reference.pooled_update)
factored_update = operator(reference.factored_update)
assign = operator(matching.assign, fake=lambda scores: scores.new_empty(scores.shape[:-1], dtype=torch.long))
regress_on_past = operator(prediction.regress_on_past)
subtract_past = operator(prediction.subtract_past)
prediction_error = operator(prediction.prediction_error, _prediction_error_backward)
steer_from_past = operator(prediction.steer_from_past, _steer_from_past_backward)
steer_from_past_backward = operator(
    prediction.steer_from_past_backward, fake=lambda *inputs: tuple(map(torch.empty_like, inputs[:3]))
)
steered_match = operator(tracking.steered_match)
angular_masks = operator(tracking.angular_masks)
track = operator(tracking.track)
wiener_rows = operator(tracking.wiener_rows)
loaded_inverse = operator(spatial.loaded_inverse, _replayed_on_kernels(spatial.loaded_inverse_on))
filter_frame = operator(tracking.filter_frame)
regress_frame = operator(tracking.regress_frame)
unit_frame = operator(floors.unit_frame)
follow_floor = operator(floors.follow_floor)
onsets = operator(floors.onsets)
plane_waves = operator(delays.plane_waves)
track_cross = operator(delays.track_cross)
peak_delays = operator(delays.peak_delays)
class_priors = operator(shares.class_priors)
onset_shares = operator(shares.onset_shares)
seat_merits = operator(shares.seat_merits)
cluster = operator(spatial.cluster, _replayed_on_kernels(spatial.cluster_on))
gaussian_statistics = operator(spatial.gaussian_statistics, _replayed_on_kernels(spatial.gaussian_statistics_on))
gaussian_filter = operator(spatial.gaussian_filter, _replayed_on_kernels(spatial.gaussian_filter_on))
covariance_step = operator(spatial.covariance_step, _replayed_on_kernels(spatial.covariance_step_on))
covariance_and_total = operator(beamforming.covariance_and_total, _covariance_and_total_backward)
souden = operator(beamforming.souden, _souden_backward)
cut_frames = operator(framing.cut_frames, _cut_frames_backward, is_linear=True)
overlap_add = operator(framing.overlap_add, _overlap_add_backward, is_linear=True)
squared = operator(levels.squared, lambda grad, needed, z: (2 * grad * z,))
band_means = operator(levels.band_means)
pooled_variances = operator(levels.pooled_variances)
guide_shares = operator(levels.guide_shares)
quiet_level = operator(levels.quiet_level)
band_levels = operator(levels.band_levels)
band_weights = operator(levels.band_weights)
activity = operator(levels.activity)
best_path = operator(paths.best_path)
explained_power = operator(toeplitz.explained_power)
