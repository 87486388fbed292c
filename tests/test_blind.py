"""The recipe ``blind`` in noise, with more talkers than microphones, with one who walks, and in a panned mix."""

from dataclasses import replace
from functools import cache

import fast_bss_eval
import numpy as np
import pytest
import torch
from mixtures import LINE, Room, room
from scipy.signal import fftconvolve, lfilter

import torchbss
from torchbss.data import demo_speech
from torchbss.experiments.rooms import simulate_responses
from torchbss.parts.talkers import find_talkers
from torchbss.stft import stft

RATE = 16000
SQUARE = ((0.03, 0, 0), (0, 0.03, 0), (-0.03, 0, 0), (0, -0.03, 0))


def fan(scene, gain):
    """Steady noise from one place in the room."""
    noise = lfilter([1, -1], np.poly([0.9, 0.9]), np.random.default_rng(1).normal(size=scene.mixture.shape[1]))
    centre = np.array([2.6, 1.6, 1.3])
    responses = simulate_responses((5.5, 4.5, 2.7), 0.2, centre + np.array(SQUARE), [[2.2, 0.4, 1.3]], RATE)[0]
    heard = fftconvolve(responses, noise[None], axes=-1)[:, : len(noise)]
    return np.float32(gain * scene.mixture[0].std() * heard / heard[0].std())


def from_plane_waves(signals, delays):
    """``(source, channel, sample)`` for delays ``(source, channel)`` in samples."""
    turns = np.exp(-2j * np.pi * np.fft.rfftfreq(signals.shape[1]) * delays[..., None])
    return np.fft.irfft(np.fft.rfft(signals)[:, None] * turns)


def talkers_in(x, count):
    X = stft(torch.tensor(x / np.abs(x).max()).float()[None], 512, 256)
    return find_talkers(X, torch.ones(1, 1, 1, X.shape[-1]), RATE, 256, count)


@pytest.mark.parametrize("seed", range(3))
def test_the_delays_that_were_mixed_in_are_found(seed):
    rng = np.random.default_rng(seed)
    delays = rng.permuted(np.tile([[-6.0], [0.5], [5.25]], 3), axis=0) + rng.uniform(-1, 1, (3, 3))
    found = talkers_in(from_plane_waves(demo_speech(3, 4), delays).sum(0), 3)
    errors = RATE * found.steering.delays[0].numpy()[:, None] - delays
    assert np.ptp(errors, axis=-1).min(0).max() < 0.3 and not found.moving


@pytest.mark.parametrize("azimuths", [(20,), (20, 140)])
def test_a_louder_fan_takes_no_output_and_is_the_background(azimuths):
    scene = room(azimuths, SQUARE)
    noise = fan(scene, 1.8)
    found = torchbss.solve(scene.mixture + noise, RATE, len(azimuths))
    before = [fast_bss_eval.sdr(own[None], np.float64(scene.mixture + noise)[:1])[0] for own in scene.references]
    assert (fast_bss_eval.sdr(scene.references, np.float64(found.sources)) > np.add(before, 9)).all()
    assert np.corrcoef(found.background, noise[0])[0, 1] > 0.9


@pytest.mark.parametrize(("azimuths", "floor"), [((30, 90, 150), 7), ((20, 65, 110, 160), 1.5)])
def test_more_talkers_than_microphones(azimuths, floor):
    scene = room(azimuths, rt60=0.15)
    assert scene.sdr(torchbss.separate(scene.mixture, RATE, len(azimuths))) > floor


def test_sixteen_talkers_who_take_turns_on_three_microphones():
    speech = np.resize(demo_speech(5, 13), (16, RATE))
    angles = 2 * np.pi * np.arange(16)[:, None] / 16 + 2 * np.pi * np.arange(3) / 3
    images = from_plane_waves(np.kron(np.eye(16), np.ones(RATE)) * speech.ravel(), 4 * np.cos(angles))
    y = torchbss.separate(np.float32(images.sum(0)), RATE, 16)
    assert np.corrcoef(images[:, 0], y)[:16, 16:].max(1).min() > 0.8


@cache
def walker():
    """One talker keeps still while the other walks through a hundred degrees."""
    speech, steps = demo_speech(2, 8), np.radians(np.linspace(0, 100, 21))
    leads = np.array(SQUARE)[:, :2] @ np.stack([np.cos([*steps, 4]), np.sin([*steps, 4])]) / 343 * RATE
    shares = (1 - np.abs(np.linspace(0, 20, speech.shape[1]) - np.arange(21)[:, None])).clip(0)
    images = from_plane_waves(np.vstack([shares * speech[0], 0.5 * speech[1:]]), -leads.T)
    images = np.stack([images[:-1].sum(0), images[-1]])
    noise = 0.02 * images.std() * np.random.default_rng(0).normal(size=images.shape[1:])
    return Room(np.float32(images.sum(0) + noise), images[:, 0], np.array(SQUARE))


def test_a_talker_who_walks_stays_on_one_output():
    scene = walker()
    assert talkers_in(scene.mixture, 2).moving
    assert scene.sdr(torchbss.separate(scene.mixture, RATE, 2)) > 15


def test_a_walker_in_the_batch_changes_no_other_item():
    x = torch.tensor(np.stack([walker().mixture, room((20, 140), SQUARE, seconds=8).mixture]))
    found = torchbss.solve(x, RATE, 2)
    whole = torchbss.Separator(RATE, 2)
    whole.recipe["nothing"] = torchbss.Stage()  # which takes no pieces
    whole.recipe["nothing"].forward = lambda estimate, context: estimate
    assert (whole(x) - found.sources).norm() < 1e-2 * found.sources.norm()
    assert (whole.solve(x).apply(x) - found.sources).norm() < 1e-2 * found.sources.norm()


@pytest.mark.parametrize(("angles", "floor"), [((30, 60), 20), ((5, 80), 20), ((15, 45, 75), 7)])
def test_a_panned_mix_separates(angles, floor):
    images = (
        np.stack([np.cos(np.radians(angles)), np.sin(np.radians(angles))], 1)[..., None]
        * demo_speech(len(angles), 4)[:, None]
    )
    scene = Room(np.float32(images.sum(0)), images[:, 0], None)
    assert scene.sdr(torchbss.separate(scene.mixture, RATE, len(angles))) > floor


def test_directions_improve_a_short_clip_and_give_its_order():
    whole = room((40, 95, 150), LINE, 0.35)
    gains = []
    for span in (slice(start, start + RATE // 2) for start in range(0, 4 * RATE, RATE // 2)):
        scene = replace(whole, mixture=whole.mixture[:, span], references=whole.references[:, span])
        score, _, order = scene.scores(torchbss.separate(scene.mixture, RATE, None, "blind", LINE, [145, 45, 90]))
        gains.append(score - scene.sdr(torchbss.separate(scene.mixture, RATE, 3, "blind")))
        assert order == [1, 2, 0]
    assert np.mean(gains) > 0.5


@pytest.mark.parametrize("method", ["cacgmm", "full_rank", "mvdr", "mvdr_rtf", "gev", "mwf", "wpd"])
def test_each_spatial_method_separates(method):
    scene = room(mics=LINE)
    assert scene.sdr(torchbss.separate(scene.mixture, RATE, 2, method)) > 7
