"""Recorded noise as an array hears it: from all directions at once, and from single places."""

__lazy_modules__ = ["scipy.signal"]  # slow to load

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from scipy.signal import butter, fftconvolve, sosfilt

from torchbss import stft
from torchbss.core.options import whole_number
from torchbss.experiments.corpus import read
from torchbss.experiments.layouts import Layout
from torchbss.experiments.ranges import Range, bounds, draw
from torchbss.experiments.rooms import SPEED_OF_SOUND
from torchbss.io.audio import audio_files

FRAME_SECONDS = 0.064


def diffuse_field(excerpts: np.ndarray, mic_positions: np.ndarray, sample_rate: int) -> np.ndarray:
    """Unrelated excerpts (mic, sample), mixed to the coherence sin(kd) / kd of microphones d apart at wavenumber k.

    Habets, Cohen and Gannot, "Generating nonstationary multisensor signals under a spatial coherence constraint", 2008.
    """
    n_fft = stft.frame_size(FRAME_SECONDS, sample_rate)
    spectra = stft.stft(torch.from_numpy(excerpts), n_fft).numpy().swapaxes(0, 1)  # (freq, mic, frame)
    power = (spectra.real**2 + spectra.imag**2).mean(-1) + 1e-30
    half_wavelengths = 2 * np.fft.rfftfreq(n_fft, 1 / sample_rate) / SPEED_OF_SOUND  # to a metre
    distances = np.linalg.norm(mic_positions[:, None] - mic_positions, axis=-1)
    values, vectors = np.linalg.eigh(np.sinc(np.multiply.outer(half_wavelengths, distances)))
    # The symmetric root is smooth across bins, which eigenvectors are not. The method needs inputs of equal spectra.
    root = (vectors * np.sqrt(values.clip(0))[:, None]) @ vectors.swapaxes(1, 2)
    mixing = root * np.sqrt(power.mean(1, keepdims=True) / power)[:, None]
    mixed = (mixing.astype(spectra.dtype) @ spectra).swapaxes(0, 1)
    return stft.istft(torch.from_numpy(mixed), excerpts.shape[-1]).numpy()


@dataclass
class Noise:
    """Recordings of noise: any folder of audio. If `path` is None, there is only white sensor noise."""

    path: str | None = None
    diffuse: bool = True  # a field from all directions
    n_points: int = 1  # sources at random places in the room, each with a recording of its own
    point_level: Range = (-12, 0)  # dB of each over the diffuse field, at microphone 0
    sensor_level: float = -30  # dB of white sensor noise over the recorded noise
    high_pass: float = 80  # Hz. Rumble masks no speech, and would take up most of the SNR. 0: none

    def __post_init__(self) -> None:
        whole_number("noise.n_points", self.n_points, 0)
        bounds("noise.point_level", self.point_level, -200)
        bounds("noise.sensor_level", self.sensor_level, -200)
        bounds("noise.high_pass", self.high_pass, 0)
        if not (self.diffuse or self.n_points):
            raise ValueError("noise needs noise.diffuse=true, or noise.n_points of 1 or more")

    @cached_property
    def files(self) -> list[Path]:
        if self.path is None:
            return []
        if not (files := audio_files(folder := Path(self.path).expanduser())) or files == [folder]:
            raise ValueError(f"noise.path must be a folder with audio files, and {folder} is not")
        return files

    @property
    def n_places(self) -> int:
        return 0 if self.path is None else self.n_points

    def draw(self, rng: np.random.Generator, layout: Layout, white: np.ndarray, sample_rate: int) -> np.ndarray:
        """The noise (mic, sample) of one scene, of unit power at microphone 0. `white` is the sensors' own."""
        (n_mics, n_samples), parts = white.shape, []
        if self.diffuse:
            excerpts = self._excerpts(rng, n_mics, n_samples, sample_rate)
            parts.append(_unit_power(diffuse_field(excerpts, layout.mic_positions, sample_rate)))
        for response in layout.noise_responses:  # which was sounding before the scene began
            excerpt = self._excerpts(rng, 1, n_samples + response.shape[-1] - 1, sample_rate)
            image = fftconvolve(excerpt, response, "valid", axes=-1)
            parts.append(10 ** (draw(rng, self.point_level) / 20) * _unit_power(image))
        return _unit_power(_unit_power(np.sum(parts, 0)) + 10 ** (self.sensor_level / 20) * white).astype(np.float32)

    def _excerpts(self, rng: np.random.Generator, count: int, n_samples: int, sample_rate: int) -> np.ndarray:
        """(count, sample) from one file, as far apart in it as they can be. A short file is repeated."""
        path = self.files[rng.integers(len(self.files))]
        # Some collections pad their clips with zeros.
        signal = np.trim_zeros(read(path, sample_rate, count * n_samples, rng.random())[0])
        if len(signal) < count * FRAME_SECONDS * sample_rate:
            raise ValueError(f"the excerpt of {path} is silent, or too short for a noise")
        if self.high_pass:
            signal = sosfilt(butter(4, self.high_pass, "highpass", fs=sample_rate, output="sos"), signal)
        starts = rng.integers(len(signal)) + len(signal) // count * np.arange(count)
        return signal.astype(np.float32).take(starts[:, None] + np.arange(n_samples), mode="wrap")


def _unit_power(x: np.ndarray) -> np.ndarray:
    return x / np.sqrt(np.mean(x[0] ** 2))
