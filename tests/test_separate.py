"""``torchbss.separate`` on simulated rooms, on good days and bad."""

import numpy as np
import pyroomacoustics as pra
import pytest
import torch
from mixtures import LINE, room
from scipy.signal import ShortTimeFFT, resample_poly
from scipy.signal.windows import hann

import torchbss
from torchbss import stft

RATE = 16000
every_method = pytest.mark.parametrize("method", ["auto", "fdica", "auxiva", "ilrma", "fastmnmf2"])


@pytest.mark.parametrize("length", [1, 100, 16001, 48000])
@pytest.mark.parametrize(("n_fft", "hop"), [(4, None), (384, None), (4096, None), (512, 160), (400, 200), (64, 7)])
def test_the_round_trip_is_exact(length, n_fft, hop):
    x = torch.randn(2, length, dtype=torch.double, generator=torch.Generator().manual_seed(length))
    assert torch.allclose(stft.istft(stft.stft(x, n_fft, hop), length, hop), x)


@pytest.mark.parametrize("hop", [16, 32])
def test_the_stft_against_scipy(hop):
    x = np.random.default_rng(0).normal(size=1000)
    theirs = ShortTimeFFT(hann(64, sym=False), hop, 1, phase_shift=None).stft(x)
    assert np.allclose(stft.stft(torch.tensor(x), 64, hop), theirs)


def test_the_default_is_far_ahead_of_pyroomacoustics():
    scene = room(rt60=0.3, seconds=8)
    X = stft.stft(torch.tensor(scene.mixture).double(), 4096)
    theirs = stft.istft(torch.tensor(pra.bss.auxiva(X.numpy().T.copy(), n_iter=30, model="gauss").T), 8 * RATE)
    assert scene.sdr(torchbss.separate(scene.mixture, RATE)) > scene.sdr(theirs) + 5


@every_method
def test_bad_days_cost_little(method):
    scene = room(seconds=6)
    x = scene.mixture

    def run(x, rate=RATE, **options):
        return torchbss.separate(x, rate, method=method, **options)

    clean = scene.sdr(run(x))
    assert clean > 5
    for name, y, loss in [
        ("quiet", run(x * 1e-30) * np.float32(1e30), 0.2),
        ("loud", run(x * 1e30) * np.float32(1e-30), 0.2),
        ("integers", run((x * 32767).astype(">i2")), 0.2),
        ("DC", run(x + np.float32([[0.1], [-0.05]])), 0.2),
        ("silence first", run(np.pad(x, ((0, 0), (2 * RATE, 0))))[:, 2 * RATE :], 1.5),
        ("48 kHz", resample_poly(run(resample_poly(x, 3, 1, axis=1), 3 * RATE), 1, 3, axis=1), 1.5),
        ("dead reference", run(np.vstack([0 * x[:1], x]), n_sources=2), 1.5),
        ("doubled", run(np.vstack([x[:1], 0.7 * x[:1], x[1:]]), n_sources=2), 1.5),
    ]:
        assert scene.sdr(y) > clean - loss, name


@every_method
def test_hopeless_input_stays_tame(method):
    x = room().mixture[:, RATE : 2 * RATE]
    for case in (0 * x, x * np.float32([[1], [0]]), x[[0, 0]], x.clip(-0.01, 0.01), x[:, :100], x[:, :1]):
        y = torchbss.separate(case, RATE, method=method)
        assert y.shape == case.shape and np.abs(y).max() <= 4 * np.abs(case).max()


@every_method
def test_a_spare_microphone_helps(method):
    scene = room(mics=LINE, rt60=0.35)
    two, three = (scene.sdr(torchbss.separate(scene.mixture[:count], RATE, 2, method)) for count in (2, 3))
    assert three > two + 0.3


def test_outputs_are_at_the_reference_microphones_level_and_repeatable():
    scene = room()
    x = scene.mixture.copy()
    y = torchbss.separate(x, RATE)
    error = y[scene.scores(y)[2]] - scene.references
    assert np.linalg.norm(error) < 0.2 * np.linalg.norm(scene.references)
    assert y.dtype == np.float32 and np.array_equal(y, torchbss.separate(x, RATE)) and np.array_equal(x, scene.mixture)


@pytest.mark.parametrize("method", ["auto", "auxiva", "map_ica"])
@pytest.mark.parametrize("true", [(60, 120), (120, 60)])
def test_output_i_is_the_talker_at_azimuth_i(method, true):
    scene = room(true)
    for azimuths in ([65, 115], [295]):  # a line hears 295 degrees as 65
        y = torchbss.separate(scene.mixture, RATE, 2, method, scene.mic_positions, azimuths)
        assert scene.scores(y)[2] == [int(angle == 120) for angle in true]
        assert np.abs(torchbss.locate(scene.mixture, y, RATE, scene.mic_positions) - [60, 120]).max() <= 6


def test_a_talker_is_located_even_if_an_output_holds_only_noise():
    scene = room((30, 80, 130), ((0.03, 0.03, 0), (-0.03, 0.03, 0), (-0.03, -0.03, 0), (0.03, -0.03, 0)))
    first, second, third = scene.references
    y = np.stack([first + second, third, 0.01 * np.random.default_rng(0).normal(size=len(first))])
    found = torchbss.locate(scene.mixture, y, RATE, scene.mic_positions)
    assert np.abs(np.sort(found) - [30, 80, 130]).max() <= 8 and abs(found[1] - 130) <= 8


@pytest.mark.parametrize("method", ["auto", "fdica", "map_ica"])
@pytest.mark.parametrize("talker", [0, 1])
def test_one_talker_is_extracted_by_direction(method, talker):
    scene = room()
    (y,) = torchbss.separate(scene.mixture, RATE, None, method, scene.mic_positions, [(50, 120)[talker]])
    assert np.corrcoef(y, scene.references[talker])[0, 1] > 0.9


def test_one_talker_of_a_long_recording_stays_the_same_talker():
    first, second = np.tile(resample_poly(room().references, 1, 4, axis=1), 25)
    second[len(second) * 2 // 3 :] *= 1.5
    second[: len(second) * 2 // 3] *= 0.3
    (y,) = torchbss.separate(np.float32([first + second, first - 0.5 * second]), RATE // 4, n_sources=1)
    assert min(np.corrcoef(*part)[0, 1] for part in np.split(np.stack([y, first]), 5, axis=1)) > 0.9


def test_more_sources_than_microphones():
    scene = room((30, 90, 150), rt60=0.15)
    unprocessed = scene.sdr(scene.mixture[[0, 1, 0]] + 1e-4 * np.random.default_rng(0).normal(size=(3, 4 * RATE)))
    assert scene.sdr(torchbss.separate(scene.mixture, RATE, n_sources=3)) > unprocessed + 2


@pytest.mark.parametrize("method", ["auto", "fdica"])
def test_the_gradient_on_speech_does_not_explode(method):
    x = torch.tensor(room().mixture[:, : 2 * RATE], requires_grad=True)
    torchbss.separate(x, RATE, method=method)[0].square().sum().backward()
    assert x.grad.norm() < 1e3 * x.norm()


def test_the_papers_plain_gradient_stays_finite_for_three_talkers():
    scene = room((120, 50, 95), LINE, 0.15)
    y = torchbss.separate(scene.mixture, RATE, None, "map_ica_paper", LINE, [130, 50, 90], 2048, n_iter=500)
    assert scene.scores(y)[1] > 0


def with_nan(x):
    return np.where(np.arange(x.shape[1]) == 77, np.nan, x)


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        (with_nan, {}, "NaN .* channel 0 at sample 77"),
        (lambda x: x[0], {}, "at least 2 channels"),
        (lambda x: x.T, {}, r"are the axes \(..., channel, sample\)"),
        (lambda x: x[:, :0], {}, "no samples"),
        (lambda x: x + 0j, {}, "complex"),
        (np.array, {"mic_positions": LINE}, "3 microphone positions were given for 2 channels"),
        (np.array, {"mic_positions": np.zeros((2, 3))}, "microphones 0 and 1 have the same position"),
        (np.array, {"azimuths": [10, 80]}, "needs the microphone positions"),
        (np.array, {"mic_positions": LINE[:2], "azimuths": [10, 370]}, "the same direction"),
        (np.array, {"method": "magic"}, "unknown method 'magic'"),
        (np.array, {"method": "auxiva", "iterations": 3}, "no option 'iterations'"),
        (np.array, {"n_fft": 1001}, "multiple of 4"),
        (np.array, {"n_fft": 2**26}, "up to"),
        (np.array, {"n_fft": 512, "hop": 300}, "hop must be"),
        (lambda x: x[None][:0], {}, "no items"),
        (np.array, {"iterations": 3}, "no option 'iterations'"),
        (np.array, {"n_sources": 17}, "from 1 to 16"),
        (np.array, {"reference": 2}, "reference"),
    ],
)
def test_bad_input_names_the_cause(change, options, cause):
    with pytest.raises(ValueError, match=cause):
        torchbss.separate(change(room().mixture), RATE, **options)
