"""Separation by long FIR filters, which has no permutation problem across frequencies."""

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool1d

from torchbss.algorithms import fir
from torchbss.core.channels import as_waveform, check_finite, live_channel
from torchbss.core.options import one_of, whole_number
from torchbss.core.precision import full_precision
from torchbss.parts.constraint import ScaledGradient
from torchbss.parts.models import NONLINEARITIES
from torchbss.stft import istft, stft

PROJECTION_FRAME = 4096
PROJECTION_LOADING = 1e-2  # outputs that are nearly alike would otherwise get huge gains that cancel
ENVELOPE_SAMPLES = 128
ENVELOPE_FLOOR = 1e-3
# Acts like faint white noise. Without it, filters grow in empty bands until their truncation spoils the other bands.
FILTER_PENALTY = 2e-2


class TimeDomainSeparator(nn.Module):
    """What the FIR separators share: real ``(..., channel, sample)`` to ``(..., source, sample)``.

    Each output is one source as microphone ``reference`` hears it. ``start`` is None for the identity, or complex
    demixing filters ``(freq, source, channel)`` on any rfft grid, whose order the outputs follow. Without it there
    is one output a channel, of which the ``n_sources`` loudest are kept.
    """

    def __init__(self, n_iter: int, taps: int, reference: int, n_sources: int | None, start: Tensor | None) -> None:
        super().__init__()
        self.n_iter, self.taps = whole_number("n_iter", n_iter, 0), whole_number("taps", taps, 1)
        if start is not None:
            if not isinstance(start, Tensor) or start.ndim != 3 or len(start) < 2 or not start.isfinite().all():
                raise ValueError("start must be None or a finite tensor of filters, (freq, source, channel)")
            if n_sources not in (None, start.shape[1]):
                raise ValueError(f"n_sources is {n_sources}, but start has filters for {start.shape[1]}")
            n_sources = start.shape[1]
        self.reference, self.n_sources, self.start = reference, n_sources, start

    def demix(self, x: Tensor, guess: Tensor | None) -> Tensor:
        """Sources in any colour, from a mixture of unit power and the outputs of ``start``, if there is one."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        x = as_waveform(x)
        if x.is_cpu:  # elsewhere the check would wait for the device
            check_finite(x)
        channels = x.shape[-2]
        reference = whole_number("reference", self.reference, 0, channels - 1)
        n_sources = whole_number("n_sources", channels if self.n_sources is None else self.n_sources, 1, channels)
        if self.start is not None and self.start.shape[2] != channels:
            raise ValueError(f"start has filters for {self.start.shape[2]} channels, but the input has {channels}")
        with full_precision(x):
            # Dividing by the peak first keeps the squares in range.
            peak = x.detach().abs().amax((-2, -1), keepdim=True)
            x = x / torch.where(peak > 0, peak, 1)
            centred = _unit_power(x - x.mean(-1, keepdim=True))
            guess = None
            if self.start is not None:
                guess = _unit_power(fir.apply_response(self.start.to(x.device, x.dtype.to_complex()), centred))
            y = _as_heard_by(live_channel(x, reference).squeeze(-2), _unit_power(self.demix(centred, guess)))
            if n_sources < y.shape[-2]:
                y = y.take_along_dim(y.square().sum(-1, keepdim=True).topk(n_sources, -2).indices, -2)
            return y * peak


def _unit_power(x: Tensor) -> Tensor:
    return x * (x.square().mean((-2, -1), keepdim=True) + 1e-12).rsqrt()


def _as_heard_by(microphone: Tensor, y: Tensor) -> Tensor:
    """Filter the outputs so that their sum comes as near to the microphone's signal as it can."""
    Y, X = stft(y, PROJECTION_FRAME).transpose(-3, -2), stft(microphone, PROJECTION_FRAME)[..., None, :]
    covariance = Y @ Y.mH
    loading = PROJECTION_LOADING * covariance.diagonal(0, -2, -1).real + 1e-3
    gains = torch.linalg.solve_ex(covariance + torch.diag_embed(loading), Y @ X.mH).result.conj()
    return istft(((1 + PROJECTION_LOADING) * gains * Y).transpose(-3, -2), y.shape[-1])


def first_filters(convolver: fir.Convolver, guess: Tensor | None) -> Tensor:
    """The identity, or the paraunitary filters that bring a white signal nearest to ``guess``."""
    if guess is None:
        return convolver.identity()
    regression = fir.response(convolver.correlate(guess), convolver.n_fft)
    return fir.truncate(fir.orthonormal_rows(fir.unit_rows(regression)), convolver.taps)


def envelope_score(y: Tensor) -> Tensor:
    """``y`` over its local magnitude: the sign function, for a source whose level changes slowly."""
    power = avg_pool1d(y.square().flatten(0, -2), min(ENVELOPE_SAMPLES, y.shape[-1]), ceil_mode=True)
    weights = (power + ENVELOPE_FLOOR * power.mean(-1, keepdim=True) + 1e-12).rsqrt()
    return y * weights.repeat_interleave(ENVELOPE_SAMPLES, -1)[:, : y.shape[-1]].view_as(y)


class TimeDomainNG(TimeDomainSeparator):
    """The time-domain scaled natural gradient, from real ``(..., channel, sample)`` to ``(..., source, sample)``.

    It follows equations 17 to 22 of Douglas and Gupta, "Scaled natural gradient algorithms for instantaneous and
    convolutive blind source separation" (2007), after ``whitening_stages`` of prediction over ``whitening_order``
    lags. With ``F`` the correlation of ``f(y)`` with the input over ``taps`` lags, and ``G = F W^H``:

    - ``update="paper"`` is ``W <- (1 + mu) c W - mu (c / d) G W``. Its ``d`` sums ``|g|`` over every lag, estimation
      noise included, so long filters barely move.
    - ``update="per_frequency"`` is ``W_i <- W_i + mu ((I - G) W)_i / max(d_i, 1)`` plus ``momentum`` times the last
      step, where ``d_i`` sums row ``i`` of ``|G|`` at one frequency.

    ``nonlinearity`` is ``"envelope"`` (see :func:`envelope_score`) or one of :class:`ScaledGradient`'s. The default
    lengths suit rooms at 8 kHz. :class:`TimeDomainSeparator` explains ``reference``, ``n_sources`` and ``start``.

    >>> TimeDomainNG(n_iter=5, taps=64, whitening_order=32)(torch.randn(4, 2, 3000)).shape
    torch.Size([4, 2, 3000])
    """

    def __init__(
        self,
        *,
        n_iter: int = 100,
        taps: int = 1025,
        step_size: float | Tensor = 0.3,
        update: str = "per_frequency",
        momentum: float = 0.8,
        nonlinearity: str = "envelope",
        whitening_order: int = 1024,
        whitening_stages: int = 1,
        reference: int = 0,
        n_sources: int | None = None,
        start: Tensor | None = None,
    ) -> None:
        super().__init__(n_iter, taps, reference, n_sources, start)
        one_of("nonlinearity", nonlinearity, ("envelope", *NONLINEARITIES))
        if not (0 < step_size <= 1 and 0 <= momentum < 1):
            raise ValueError(f"step_size must be in (0, 1] and momentum in [0, 1), not {step_size} and {momentum}")
        self.constraint = ScaledGradient("sign" if nonlinearity == "envelope" else nonlinearity)
        self.score = envelope_score if nonlinearity == "envelope" else self.constraint.score
        self.update = one_of("update", update, ("per_frequency", "paper"))
        self.step_size, self.momentum = step_size, momentum
        self.prewhiten = fir.Prewhitener(whitening_order, whitening_stages)

    def demix(self, x: Tensor, guess: Tensor | None) -> Tensor:
        convolver = fir.Convolver(self.prewhiten(x), self.taps, self.taps // 2)
        w = first_filters(convolver, guess)
        step = torch.zeros_like(w)
        for _ in range(self.n_iter):
            correlation = convolver.correlate(self.score(convolver.filter(w))) + FILTER_PENALTY * w  # 17, 18
            W = fir.response(w, convolver.n_fft)
            G = fir.response(correlation, convolver.n_fft) @ W.mH  # 19
            if self.update == "paper":
                w = self._paper_step(w, W, G)
            else:
                direction = (W - G @ W) / G.abs().sum(-1, keepdim=True).clamp(min=1)
                step = self.momentum * step + self.step_size * fir.truncate(direction, self.taps)
                w = w + step
        return convolver.filter(w)

    def _paper_step(self, w: Tensor, W: Tensor, G: Tensor) -> Tensor:
        H = fir.truncate(G @ W, self.taps)  # 20
        d = torch.fft.irfft(G, dim=-3).abs().sum((-3, -2, -1), keepdim=True) / G.shape[-1] + 1e-12  # 21
        return self.constraint.factors(d) * ((1 + self.step_size) * w - self.step_size * H / d)  # 22
