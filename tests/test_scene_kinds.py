"""Noise, turns, movement and early sound, each measured in the mixed signals."""

import numpy as np
import pyroomacoustics as pra
import pytest
import scipy.signal
import soundfile
import torch
from test_scenes import small

from torchbss.experiments.behaviour import Movement, Turns
from torchbss.experiments.corpus import resampled
from torchbss.experiments.layouts import Array, Room
from torchbss.experiments.metrics import score
from torchbss.experiments.noise import Noise
from torchbss.experiments.training_config import Training

ANECHOIC = Room(rt60=0)


@pytest.fixture
def noises(tmp_path):
    for seed in range(3):
        hiss = scipy.signal.lfilter([0.05], [1, -0.5], np.random.default_rng(seed).normal(size=20 * 8000))
        soundfile.write(tmp_path / f"{seed}.wav", np.r_[hiss, np.zeros(8000)], 8000)
    return str(tmp_path)


def noise_of(**settings):
    noisy = small(snr=5, **settings).batch([0])
    clean = small(**settings | {"snr": None, "noise": Noise()}).batch([0])
    assert torch.equal(noisy.references, clean.references)
    noise = noisy.mixture[0] - clean.mixture[0]
    assert 20 * (clean.mixture[0, 0].norm() / noise[0].norm()).log10() == pytest.approx(5, abs=0.01)
    return noise.numpy()


def test_default_scenes_are_those_of_the_first_release():
    assert small(n_sources=3, room=Room()).batch([5]).mixture[0, :, 4000].tolist() == pytest.approx(
        [-0.0574, -0.0660, -0.0566], abs=1e-4
    )


def test_diffuse_noise_has_the_coherence_of_sound_from_all_directions(noises):
    noise = noise_of(seconds=6, room=ANECHOIC, array=Array(n_mics=3, spacing=0.1), noise=Noise(noises, n_points=0))
    for other in (1, 2):
        hertz, coherence = scipy.signal.coherence(noise[0], noise[other], 8000, nperseg=128)
        np.testing.assert_allclose(coherence[2:], np.sinc(2 * hertz[2:] * 0.1 * other / 343) ** 2, atol=0.08)


def test_noise_from_a_point_is_coherent(noises):
    noise = noise_of(room=ANECHOIC, noise=Noise(noises, diffuse=False))
    assert scipy.signal.coherence(*noise, nperseg=128)[1][2:-4].min() > 0.95


def test_training_holds_noises_out(noises):
    train, test = (set(scenes.noise.files) for scenes in Training(noise=Noise(noises)).split())
    assert (len(train), len(test), len(train | test)) == (2, 1, 3)


def test_one_talker_has_no_interference_and_three_fit_on_two_microphones():
    batch = small(n_sources=1, room=ANECHOIC, snr=10).batch([0])
    scores = score(batch.mixture[:, :1], batch.references, batch.mixture)
    assert scores["si_sdr"].item() == pytest.approx(10, abs=0.3) and scores["sir"].isnan().all()
    batch = small(n_sources=3, room=ANECHOIC, array=Array(n_mics=2), snr=None).batch([0])
    torch.testing.assert_close(batch.references.sum(1), batch.mixture[:, 0])


@pytest.mark.parametrize(("n_sources", "seconds"), [(1, 6), (3, 8), (4, 3)])
def test_everybody_takes_a_turn_and_is_silent_otherwise(n_sources, seconds):
    scenes = small(n_sources=n_sources, seconds=seconds, room=ANECHOIC, level=0, turns=Turns((1, 2), (-0.5, 0.5)))
    batch, time = scenes.batch(range(3)), np.arange(seconds * 8000) / 8000
    for references, turns in zip(batch.references, batch.turns, strict=True):
        for talker, reference in enumerate(references):
            own = [(start, end) for who, start, end in turns if who == talker]
            talking = np.any([(start <= time) & (time < end + 0.02) for start, end in own], 0)
            assert reference[talking].std() == pytest.approx(0.05, rel=0.03)
            assert reference[~talking].square().sum() < 1e-3 * reference.square().sum()


def test_a_walker_is_found_where_the_walk_starts_and_ends():
    room, array = Room(rt60=0, azimuths=[90]), Array("circle", 4, 0.1)
    batch = small(n_sources=1, seconds=4, room=room, array=array, movement=Movement(60)).batch([0])
    finder = pra.doa.SRP(batch.mic_positions[0].T[:2], 8000, 256)
    found = []
    for part in batch.mixture[0].numpy().reshape(4, 4, -1).swapaxes(0, 1):
        finder.locate_sources(scipy.signal.stft(part)[2], freq_range=[300, 3000])
        found.append(np.degrees(finder.azimuth_recon[0]))
    assert found[:: 1 if found[0] < 90 else -1] == pytest.approx([67.5, 82.5, 97.5, 112.5], abs=5)


def test_an_early_reference_lacks_the_late_echoes_and_leaves_the_mixture_alone():
    place = {"size": [6, 5, 3], "centre": [3, 2, 1.4], "distance": 1.2, "azimuths": [30, 90]}
    whole, early, direct = (small(room=Room(0.4, **place), early=early).batch([0]) for early in (None, 0.05, 0))
    assert torch.equal(whole.mixture, early.mixture)
    anechoic = small(room=Room(0, **place)).batch([0])
    assert score(direct.references, anechoic.references)["si_sdr"].min() > 18
    assert 4 < score(whole.references, early.references)["si_sdr"].mean() < 15


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"noise": Noise("nowhere")}, "nowhere"),
        ({"noise": Noise(n_points=2)}, "noise.n_points has no effect without noise.path"),
        ({"turns": Turns(gap=0)}, "without turns.seconds"),
        ({"movement": Movement(20, 3)}, "only 2 sources"),
    ],
)
def test_a_setting_that_cannot_act_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        small(**settings).check()


@pytest.mark.parametrize(("rate", "new_rate"), [(16000, 8000), (44100, 16000), (8000, 16000)])
def test_resampling_is_that_of_torchaudio(rate, new_rate):
    peer = pytest.importorskip("torchaudio.functional", exc_type=(ImportError, OSError))
    x = torch.randn(2, 3001, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    expected = peer.resample(x, rate, new_rate, lowpass_filter_width=32)
    np.testing.assert_allclose(resampled(x.numpy(), rate, new_rate), expected, atol=1e-6)


def test_the_cache_keeps_to_its_size_and_spares_other_files(tmp_path):
    scenes = small(room=ANECHOIC, cache=str(tmp_path), cache_gb=256 * 4000 / 1e9)
    scenes[0]
    (first,) = tmp_path.rglob("*.npy")
    old, mine = first.with_stem(first.stem[:2] + "0" * 14), first.with_name("mine.npy")
    first.unlink()
    for path in (old, mine):
        path.write_bytes(bytes(3900))
    scenes[0]
    assert set(tmp_path.rglob("*.npy")) == {first, mine}
