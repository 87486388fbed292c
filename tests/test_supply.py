"""Rooms and speech that a device makes or holds, against pyroomacoustics and the files."""

import pickle

import numpy as np
import pytest
import torch

import torchbss
from torchbss.experiments import image_method, supply
from torchbss.experiments.behaviour import Movement, Turns
from torchbss.experiments.layouts import Array, Room
from torchbss.experiments.metrics import score
from torchbss.experiments.rooms import Shoebox, simulate_responses
from torchbss.experiments.scenes import Scenes

CPU, RATE = torch.device("cpu"), 8000
MICS, SOURCES = np.array([[3, 2, 1.2], [3.1, 2.05, 1.3]]), np.array([[1.7, 3.1, 1.5], [4.4, 1.2, 0.9]])


def error_in_decibels(found, expected):
    return 20 * np.log10(np.linalg.norm(found - expected) / np.linalg.norm(expected))


@pytest.mark.parametrize("at_a_time", [image_method.AT_A_TIME, 5000])
def test_direct_path_early_echoes_and_decay_are_those_of_pyroomacoustics(at_a_time, monkeypatch):
    monkeypatch.setattr(image_method, "AT_A_TIME", at_a_time)
    sizes = {0.3: [6, 5, 3], 0: [5, 4, 2.5], 0.15: [5, 4, 2.5]}
    rooms = [Shoebox(np.array(size), rt60, MICS, SOURCES, RATE) for rt60, size in sizes.items()]
    for room, found in zip(rooms, image_method.simulate_rooms(rooms, 4000), strict=True):
        expected = simulate_responses(room.size, room.rt60, MICS, SOURCES, RATE)[..., :4000]
        found = found.numpy()[..., : expected.shape[-1]]
        assert (found.argmax(-1) == expected.argmax(-1)).all()
        # An anechoic response is so short that the ends of pyroomacoustics' high-pass filter show.
        assert error_in_decibels(found[..., :400], expected[..., :400]) < (-55 if room.rt60 else -35)
        if room.rt60:
            left = [10 * np.log10(np.cumsum(x[..., ::-1] ** 2, -1)[..., ::-1] + 1e-30) for x in (found, expected)]
            assert np.abs(left[0] - left[1])[left[1] > left[1][..., :1] - 50].max() < 0.02


def on_device(scenes, indices, source=None):
    source = source or supply.DeviceSupply(scenes, CPU)
    return scenes.mix(source.filled([scenes.draw(index, source) for index in indices]))


@pytest.mark.parametrize(
    "settings",
    [{}, {"movement": Movement(5), "turns": Turns(0.5), "early": 0.02}, {"sample_rate": 8000, "room": Room(rt60=0)}],
)
def test_scenes_and_their_scores_are_the_hosts(settings):
    scenes = Scenes(**{"seconds": 2, "room": Room(rt60=(0.17, 0.2)), "array": Array(spacing=(0.05, 0.1))} | settings)
    batches = on_device(scenes, [0, 3]), scenes.batch([0, 3])
    found, expected = (batch.mixture for batch in batches)
    assert (found - expected).norm() < 1e-3 * expected.norm()
    separator = torchbss.Separator(scenes.sample_rate, method="auxiva", n_fft=512, n_iter=5)
    sdr = [score(separator(batch.mixture), batch.references)["sdr"] for batch in batches]
    torch.testing.assert_close(*sdr, rtol=0, atol=0.01)


def test_a_bank_is_simulated_once_and_workers_send_no_signal(monkeypatch):
    scenes = Scenes(seconds=30, room=Room(rt60=0.17), n_rooms=2)  # longer than a file
    source = supply.DeviceSupply(scenes, CPU)
    first = on_device(scenes, [0, 1], source)
    monkeypatch.setattr(supply, "simulate_rooms", None)
    assert torch.equal(on_device(scenes, [1, 2], source).mixture[0], first.mixture[1])
    drawn = scenes.draw(2, source)
    assert len(pickle.dumps((drawn, source))) < 10_000
    (found,), expected = source.filled([drawn]), scenes[2]
    assert torch.equal(found.speech, expected.speech) and torch.equal(found.noise, expected.noise)
