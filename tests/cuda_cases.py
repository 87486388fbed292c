"""Every public separator at a small size, for the tests of devices. It needs torch and torchbss alone."""

import torch

import torchbss
from torchbss.stft import stft

RATE, N_FFT = 8000, 64
MICS, AZIMUTHS = [[-0.04, 0.0], [0.0, 0.0], [0.04, 0.0]], [50.0, 120.0]
ARRAY = {"mic_positions": MICS, "azimuths": AZIMUTHS}
SHORT = {"taps": 9, "whitening_order": 2}


def layer(method, n_iter=2, n_sources=None, **options):
    return lambda: torchbss.Separator(RATE, n_sources, method, n_fft=N_FFT, n_iter=n_iter, **options)


def learned_prior():
    return torchbss.BeamformerPrior(MICS, RATE, N_FFT, AZIMUTHS, nulls=True, learn=["means", "covariances", "azimuths"])


# These pick frame or filter sizes from each item's length, so they read `lengths` once before they begin.
SIZED_BY_LENGTHS = {
    "auto": layer("auto", n_sources=2),
    "blind_directions": layer("blind", mic_positions=[MICS, MICS[::-1]], azimuths=[AZIMUTHS, AZIMUTHS[::-1]]),
    "wpd": layer("wpd", n_sources=2, window=20),
    "dereverberate": layer("auxiva", dereverberate=True),
    "time_domain_ng": layer("time_domain_ng", **SHORT),
    "st_fastica": layer("st_fastica", **SHORT),
    "parra": layer("parra"),
}
WAVEFORM = {
    **SIZED_BY_LENGTHS,
    "fdica": layer("fdica"),
    "fdica_directions": layer("fdica", start="beamformers", permutation="both", **ARRAY),
    "fdica_direction_alone": layer("fdica", update="ip", permutation="direction", mic_positions=MICS),
    "map_ica": layer("map_ica", reorder_every=1, **ARRAY),
    "map_ica_paper": layer("map_ica_paper", **ARRAY),
    "auxiva": layer("auxiva", n_sources=2),
    "auxiva_ip2": layer("auxiva", update="ip2", model="gauss", scaling="minimal_distortion"),
    "ilrma": layer("ilrma", start="whitening"),
    "fastmnmf2": layer("fastmnmf2", start="whitening"),
    "ica": lambda: torchbss.ICA(2, "sign"),
}
SPECTRAL = {
    "learned_prior": lambda: torchbss.MAPICA(learned_prior(), 2, n_sources=2),
    "network": lambda: torchbss.AuxIVA(2, model=torchbss.BandNetwork(n_bands=4, width=3)),
    "cacgmm": lambda: torchbss.CACGMM(2, 4, noise=True),
    "full_rank": lambda: torchbss.FullRank(1, prior=learned_prior()),
    "wpe": lambda: torchbss.WPE(taps=2),
    "tiss": lambda: torchbss.TISS(n_iter=2, taps=2),
}
SEPARATORS = {**WAVEFORM, **SPECTRAL}


def case(name, seed=0):
    """A separator, a batch of two for it, and their lengths, all on the CPU."""
    torch.manual_seed(seed)
    envelopes = (torch.rand(2, 3, 60) ** 2).repeat_interleave(100, -1)
    sources = torch.randn(2, 3, 6000) * envelopes
    x = sources + 0.6 * sources.roll((1, 1), (1, 2)) + 0.3 * sources.roll((2, -1), (1, 2))
    x = stft(x, N_FFT) if name in SPECTRAL else x
    return SEPARATORS[name](), x, torch.tensor([x.shape[-1], 3 * x.shape[-1] // 4])
