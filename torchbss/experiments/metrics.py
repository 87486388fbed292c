"""Batched separation scores in dB. An item that cannot be scored gets NaN and leaves the others alone."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchbss.kernels import ops

FLOOR = 1e-12  # of a power ratio: scores stay within 120 dB of zero


def ici(gains: Tensor) -> Tensor:
    """Inter-channel interference (...,), as a power ratio, of the gains (..., output, source) through a separator.

    sum_il |c_il|^2 / max_p |c_ip|^2 - m: equation 23 of Douglas and Gupta, "Scaled natural gradient algorithms for
    instantaneous and convolutive blind source separation", ICASSP 2007.

    >>> ici(torch.tensor([[0.0, 3.0], [1.0, 0.5]]))
    tensor(0.2500)
    """
    size = gains.abs()
    return (size / size.amax(-1, keepdim=True)).square().sum((-1, -2)) - gains.shape[-2]


def usable(signals: Tensor) -> Tensor:
    """Whether each signal (..., sample) is finite and not silent."""
    peak = signals.abs().amax(-1)
    return peak.isfinite() & (peak > 0)


def _decibels(share: Tensor) -> Tensor:
    return 10 * (share.clamp_min(FLOOR) / (1 - share).clamp_min(FLOOR)).log10()


def _correlations(signals: Tensor, n_references: int, n_lags: int) -> Tensor:
    """r[..., lag, a, b] = sum_t x_a(t) x_b(t + lag), for the first signals a against all b.

    Short blocks summed in the frequency domain cost a fraction of the whole-signal FFTs that fast_bss_eval takes.
    """
    n_fft, hop = 8 * n_lags, 7 * n_lags
    blocks = pad(signals, (0, -signals.shape[-1] % hop + n_lags)).unfold(-1, n_fft, hop)
    later = torch.fft.rfft(blocks)
    earlier = torch.fft.rfft(blocks[..., :n_references, :, :hop], n_fft).conj_physical_()
    spectra = later.new_zeros(*signals.shape[:-2], n_references, signals.shape[-2], later.shape[-1])
    for first, second in zip(earlier.unbind(-2), later.unbind(-2), strict=True):
        spectra.addcmul_(first.unsqueeze(-2), second.unsqueeze(-3))
    return torch.fft.irfft(spectra)[..., :n_lags].movedim(-1, -3)


@torch.no_grad()
def score(
    estimates: Tensor | np.ndarray,
    references: Tensor | np.ndarray,
    mixture: Tensor | np.ndarray | None = None,
    filter_length: int = 512,
) -> dict[str, Tensor]:
    """BSS Eval (Vincent, Gribonval and Fevotte, 2006) and SI-SDR of signals (..., source, sample) in any order.

    The formulation is that of fast_bss_eval (Scheibler, 2022), and so are the scores; only the solver differs.
    Where there are more estimates than references, those that match best are scored.

    Returns, on the estimates' device:
        sdr, sir, sar, si_sdr (..., source): in the references' order, matched for the best mean SIR.
        sdr_improvement and so on (..., source): over channel 0 of `mixture` (..., channel, sample), if it is given.
        ici (...,): of each output's share of each source. With one source, this and SIR are NaN.
        order (..., source): the estimate that matches each reference.
        valid (...,): False, with NaN scores, where a signal is silent or not finite.

    >>> references = torch.randn(2, 8000, generator=torch.Generator().manual_seed(0))
    >>> scores = score(references.flip(0) + 0.1 * references, references)
    >>> scores["order"].tolist(), scores["si_sdr"].round().tolist()
    ([1, 0], [20.0, 20.0])
    """
    estimates = torch.as_tensor(estimates)
    references = torch.as_tensor(references, device=estimates.device)
    n = references.shape[-2] if references.ndim > 1 else 0
    if not n or estimates.ndim < 2 or estimates[..., :n, :].shape != references.shape:
        shapes = f"{tuple(estimates.shape)} and {tuple(references.shape)}"
        raise ValueError(f"estimates and references need one shape, (..., source, sample); got {shapes}")
    m = estimates.shape[-2]
    heard = [] if mixture is None else [torch.as_tensor(mixture, device=estimates.device)[..., :1, :]]
    signals = torch.cat([references, estimates, *heard], -2)
    valid = usable(signals).all(-1)
    signals = signals.double().masked_fill_(~valid[..., None, None], 0)
    signals /= torch.linalg.vector_norm(signals, dim=-1, keepdim=True).clamp_min(1e-300)
    among, against = _correlations(signals, n, filter_length).tensor_split([n], -1)

    # The shares (..., reference, output) of each output that one filtered reference explains, and that all do.
    one = ops.explained_power(among.diagonal(0, -2, -1).mT[..., None, None], against.transpose(-3, -2).unsqueeze(-2))
    every = ops.explained_power(among, against).unsqueeze(-2).expand_as(one)
    unfiltered = against[..., 0, :, :].square()
    shares = {"sdr": one, "sir": one / every.clamp_min(FLOOR), "sar": every, "si_sdr": unfiltered}
    pairs = {name: _decibels(share) for name, share in shares.items()}

    # One reference has no SIR to choose by.
    order = ops.assign(pad(pairs["sir" if n > 1 else "sdr"][..., :m], (0, 0, 0, m - n)))[..., :n]
    scores = {}
    for name, table in pairs.items():
        scores[name] = table.gather(-1, order[..., None])[..., 0].where(valid[..., None], torch.nan)
        if heard:
            scores[f"{name}_improvement"] = scores[name] - table[..., m]
    interference = 10 * ici(one.take_along_dim(order[..., None, :], -1).mT.clamp_min(0).sqrt()).clamp_min(FLOOR).log10()
    scores["ici"] = interference.where(valid, torch.nan)
    if n == 1:  # nobody interferes
        scores |= {name: torch.full_like(scores[name], torch.nan) for name in scores if name.startswith(("sir", "ici"))}
    return scores | {"order": order, "valid": valid}
