import fast_bss_eval
import numpy as np
import pytest
import torch
from live_cases import live_inputs
from scipy.signal import fftconvolve, resample_poly
from torch.utils._pytree import tree_leaves

from torchbss import OnlineSeparator, use_backend
from torchbss.algorithms.online.windows import window_pair
from torchbss.data import demo_speech
from torchbss.experiments.rooms import simulate_responses
from torchbss.kernels import ops
from torchbss.kernels.cpu import threads

RATE = 8000
CENTRE = np.array([3.0, 1.6, 1.3])
LINE = np.array([[-0.04, 0, 0], [0.04, 0, 0], [0, 0, 0]])
KNOWN = {"mic_positions": LINE[:2], "azimuths": [55, 125]}
SPEECH = resample_poly(demo_speech(2, 13), 1, 2, axis=-1)
SPEECH /= SPEECH.std(-1, keepdims=True)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def images(azimuths, speech=SPEECH, channels=2, rt60=0.18):
    """Each talker at each microphone, ``(source, channel, sample)``."""
    places = CENTRE + 1.2 * np.array([[np.cos(a), np.sin(a), 0] for a in np.radians(azimuths)])
    responses = np.asarray(simulate_responses(np.array([6, 5, 2.8]), rt60, CENTRE + LINE[:channels], places, RATE))
    return torch.tensor(fftconvolve(responses, speech[:, None], axes=-1)[..., : speech.shape[-1]]).float()


def mixture(parts):
    return parts.sum(0) + 3e-3 * parts.std() * noise(*parts.shape[1:])


def stream(separator, x, block=None):
    """The output for all of ``x``, without its latency."""
    state, pieces = None, []
    for piece in x.split(block or x.shape[-1], -1):
        y, state = separator(piece, state)
        pieces.append(y)
    return torch.cat([*pieces, separator.flush(state)], -1)[..., separator.latency :]


def sir(y, parts, start, stop=None):
    """The mean SIR in dB between two times in seconds, and the output that holds each talker."""
    span = slice(start * RATE, stop and stop * RATE)
    _, values, _, order = fast_bss_eval.bss_eval_sources(parts[:, 0, span].double(), y[:, span].double())
    return values.mean().item(), order.tolist()


@pytest.fixture(scope="module")
def talkers():
    return images([55, 125])


def test_any_cut_gives_the_same_output_in_a_stable_order(talkers):
    x = mixture(talkers)[:, : 10 * RATE]
    y = stream(OnlineSeparator(RATE), x, 160)
    assert torch.equal(y, stream(OnlineSeparator(RATE), x, 1000))
    assert torch.equal(y, stream(OnlineSeparator(RATE), x))
    scores = [sir(y, talkers, start, start + 2) for start in (4, 6, 8)]
    assert all(value > 12 and order == scores[0][1] for value, order in scores)


def test_single_samples_empty_blocks_and_numpy():
    separator, x = OnlineSeparator(RATE, n_fft=16), noise(2, 60)
    state, pieces = None, []
    for piece in np.split(x.numpy(), [1, 1, 2, 3, 40, 40], -1):
        y, state = separator(piece, state)
        assert isinstance(y, np.ndarray) and y.shape == piece.shape
        pieces.append(y)
    np.testing.assert_array_equal(np.concatenate(pieces, -1), separator(x)[0])


def tensors(state):
    return [value for value in tree_leaves(state) if isinstance(value, torch.Tensor)]


@pytest.mark.parametrize("options", [{}, {"latency": 0.016, "dereverberate": True}])
def test_state_is_bounded_and_never_changed_and_the_cut_changes_nothing(talkers, options):
    separator, x = OnlineSeparator(RATE, **options), mixture(talkers)[:, :8192]
    _, state = separator(x[:, :4096])
    kept = [value.clone() for value in tensors(state)]
    _, later = separator(x, state)
    assert all(torch.equal(*pair) for pair in zip(kept, tensors(state), strict=True))
    before, after = ([value.untyped_storage().nbytes() for value in tensors(one)] for one in (state, later))
    assert before == after
    assert torch.equal(stream(separator, x, 77), stream(separator, x))


@pytest.mark.parametrize("latency", [None, 0.016, 0.025, 0.05, 0.1, 0.5])
def test_frames_reconstruct_within_the_stated_latency(latency):
    separator = OnlineSeparator(RATE, latency=latency, model=lambda Y, X, own: (X, own))
    x = noise(2, 6000).diff()
    assert separator.latency <= (latency or 0.128) * RATE
    assert (stream(separator, x) - x)[:, 1024:-1024].abs().max() < 0.02


@pytest.mark.parametrize(("n_fft", "latency"), [(6144, 768), (5120, 705), (1792, 256), (16, 256)])
def test_windows_are_bounded_at_any_rate(n_fft, latency):
    analysis, synthesis, step = window_pair(n_fft, n_fft // 4, latency)
    sums = (analysis[-len(synthesis) :] * synthesis).view(-1, step).sum(0)
    torch.testing.assert_close(sums, torch.ones(step))
    assert len(synthesis) <= latency and synthesis.max() * analysis.max() < 1.5


@pytest.mark.parametrize("reference", [0, 1])
def test_outputs_sound_like_the_reference(talkers, reference):
    y = stream(OnlineSeparator(RATE, reference=reference, **KNOWN), mixture(talkers)[:, : 4 * RATE])
    errors = (talkers[..., RATE : 4 * RATE] - y[:, None, RATE:]).square().mean((0, 2))
    assert errors[reference] < min(0.25 * talkers.var(), errors[1 - reference])


def test_separates_at_16_ms(talkers):
    y = stream(OnlineSeparator(RATE, latency=0.016, **KNOWN), mixture(talkers)[:, : 5 * RATE])
    value, order = sir(y, talkers, 2, 5)
    assert value > 8 and order == [0, 1]


def test_directions_help_within_the_first_second(talkers):
    value, order = sir(stream(OnlineSeparator(RATE, **KNOWN), mixture(talkers)[:, :RATE]), talkers, 0, 1)
    assert value > 6 and order == [0, 1]


def test_turns_keep_their_outputs_and_are_reported_and_noise_takes_none():
    turns = torch.tensor([-1, 0, 0, 1, 1, -1, -1, 0, 1])
    speaking = (turns == torch.arange(2)[:, None]).repeat_interleave(RATE, 1)
    parts = images([55, 125], SPEECH[:, : 9 * RATE] * speaking.numpy())
    x = parts.sum(0) + 0.1 * parts.std() * noise(2, 9 * RATE)
    separator, state, pieces, activity = OnlineSeparator(RATE, 3, mic_positions=LINE[:2]), None, [], []
    for block in x.split(RATE // 10, -1):
        y, state = separator(block, state)
        pieces.append(y)
        activity.append(state.activity)
    y = torch.cat([*pieces, separator.flush(state)], -1)[:, separator.latency :]
    levels = y.unflatten(1, (9, RATE))[..., RATE // 3 :].square().mean(-1)
    activity = torch.stack(activity, 1).unflatten(1, (9, 10))[..., 3:].mean(-1)
    for second, talker in ((2, 0), (4, 1), (7, 0), (8, 1)):
        assert levels[talker, second] > 30 * levels[1 - talker, second]
        assert activity[talker, second] > 0.5 > activity[1 - talker, second]
    assert levels[:, 6].max() < 0.1 * x[0, 6 * RATE : 7 * RATE].var() and activity[:, 6].max() < 0.5
    places = separator.locate(state)
    assert (places[:2] - torch.tensor([55, 125])).abs().max() < 10
    assert places[2].isnan() and levels[2].max() < 1e-4 * levels.max()


def test_directions_may_change_between_blocks(talkers):
    separator, x = OnlineSeparator(RATE, **KNOWN), mixture(talkers)
    first, state = separator(x[:, : 3 * RATE])
    second, state = separator(x[:, 3 * RATE : 4 * RATE], state, azimuths=[125, 55])
    third, state = separator(x[:, 4 * RATE : 7 * RATE], state)
    y = torch.cat([first, second, third], -1)[:, separator.latency :]
    value, order = sir(y, talkers, 4, 6)
    assert sir(y, talkers, 1, 3)[1] == [0, 1] and order == [1, 0] and value > 10
    assert separator.locate(state).tolist() == [125, 55]


def test_separates_a_panned_mix():
    parts = torch.tensor(SPEECH[:, None, : 6 * RATE] * np.array([[1, 0.3], [0.4, 1]])[..., None]).float()
    assert sir(stream(OnlineSeparator(RATE), mixture(parts)), parts, 3)[0] > 12


@pytest.mark.parametrize("fault", ["offset", "knock", "dies", "returns", "reference drops out"])
def test_a_mishap_does_no_lasting_harm(fault):
    parts = images([55, 125], SPEECH[:, : 9 * RATE], channels=3)
    x, separator = mixture(parts), OnlineSeparator(RATE, 2)
    clean = stream(separator, x[:2] if fault == "dies" else x)
    if fault == "offset":
        x += 30 * x.std()
    elif fault == "knock":
        x[1, 3 * RATE : 3 * RATE + 400] += 1000 * x.std() * noise(400)
    else:
        channel, start, stop = {"dies": (2, 3, 9), "returns": (2, 0, 3), "reference drops out": (0, 2, 4)}[fault]
        x[channel, start * RATE : stop * RATE] = 0
    (value, order), (expected, expected_order) = sir(stream(separator, x), parts, 6), sir(clean, parts, 6)
    assert value > expected - 3 and order == expected_order


def test_dereverberation_brings_a_talker_nearer_to_the_dry_voice():
    x = mixture(images([55], SPEECH[:1, : 8 * RATE], channels=3, rt60=0.7))
    dry, scores = torch.tensor(SPEECH[:1, 4 * RATE : 8 * RATE]).float(), []
    for dereverberate in (False, True):
        y = stream(OnlineSeparator(RATE, 1, dereverberate=dereverberate), x)
        scores.append(fast_bss_eval.sdr(dry, y[:, 4 * RATE :]))
    assert scores[1] > scores[0] + 1


def test_a_model_keeps_its_state_in_the_streams_and_learns(talkers):
    class Fade(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.ones(()))

        def forward(self, Y, X, frames):
            frames = 1 + (frames or 0)
            return Y * self.gain * (frames <= 8), frames

    separator, x = OnlineSeparator(RATE, model=Fade(), **KNOWN), mixture(talkers)[:, :4096]
    y, state = separator(x)
    assert state.model == 16 and not y[:, 3072:].any()
    torch.testing.assert_close(y[:, :2048], OnlineSeparator(RATE, **KNOWN)(x)[0][:, :2048])
    y.square().sum().backward()
    (gain,) = separator.parameters()
    torch.testing.assert_close(gain.grad, 2 * y.square().sum())
    assert state.overlap.requires_grad and not state.detach().overlap.requires_grad


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", live_inputs())
def test_kernels_follow_their_specifications(name, dtype):
    inputs, found = live_inputs(dtype)[name], {}
    for backend in ("numba", "reference"):
        with use_backend(backend):
            found[backend] = getattr(ops, name)(*inputs)
    tolerance = 1e-4 if dtype == torch.float32 else 1e-10
    torch.testing.assert_close(*found.values(), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("options", [{"dereverberate": True}, {"latency": 0.016, **KNOWN}])
def test_nothing_compiles_once_the_stream_has_begun(talkers, options, monkeypatch):
    kernels, run = set(), threads.run
    monkeypatch.setattr(threads, "run", lambda kernel, *rest: (kernels.add(kernel), run(kernel, *rest)))
    separator = OnlineSeparator(RATE, 2, **options)
    separator.prepare(2)
    prepared = {kernel: len(kernel.signatures) for kernel in kernels}
    state = separator(mixture(talkers)[:, :RATE])[1]
    separator(mixture(talkers)[:, :RATE].numpy(), state, azimuths=[55] if "azimuths" in options else None)
    assert prepared and prepared == {kernel: len(kernel.signatures) for kernel in kernels}


@pytest.mark.parametrize(("seconds", "hiss"), [(2, 0), (20, 3e-3)])
def test_a_pause_costs_nothing(talkers, seconds, hiss):
    x, cut = mixture(talkers)[:, : 4 * RATE], 2 * RATE
    pause = hiss * talkers.std() * noise(2, seconds * RATE)
    y = stream(OnlineSeparator(RATE), torch.cat([x[:, :cut], pause, x[:, cut:]], -1))
    after, order = sir(y[:, seconds * RATE :], talkers, 2, 4)
    unbroken, unbroken_order = sir(stream(OnlineSeparator(RATE), x), talkers, 2, 4)
    assert after > unbroken - 1
    assert order == unbroken_order


def test_follows_a_talker_who_moves(talkers):
    moved = torch.cat([talkers[..., : 5 * RATE], images([55, 95])[..., 5 * RATE :]], -1)
    separator = OnlineSeparator(RATE, memory=1.5, mic_positions=LINE[:2])
    y, state = separator(mixture(moved))
    y, moved = y[:, separator.latency :], moved[..., : -separator.latency]
    assert (separator.locate(state).sort().values - torch.tensor([55, 95])).abs().max() < 8
    (after, order), (_, order_before) = sir(y, moved, 10), sir(y, moved, 3, 5)
    assert after > max(12, sir(y, moved, 5, 6)[0] + 3)
    assert order == order_before


@pytest.mark.parametrize("voices", [[0, 1], [1, 0]])
@pytest.mark.parametrize(("azimuths", "expected"), [([60, 120], [0, 1]), ([120, 60], [1, 0])])
def test_directions_fix_the_order(voices, azimuths, expected):
    parts = images([55, 125], SPEECH[voices, : 5 * RATE])
    value, order = sir(
        stream(OnlineSeparator(RATE, mic_positions=LINE[:2], azimuths=azimuths), mixture(parts)), parts, 2
    )
    assert value > 12
    assert order == expected


@pytest.mark.parametrize("target", [0, 1])
def test_one_direction_extracts_its_talker(target):
    parts = images([55, 125], SPEECH[:, : 6 * RATE], channels=3)
    y = stream(OnlineSeparator(RATE, mic_positions=LINE, azimuths=[[55, 125][target]]), mixture(parts))
    assert fast_bss_eval.sdr(parts[target, :1, 3 * RATE :], y[:, 3 * RATE :]) > 5


@pytest.mark.parametrize("fault", ["dead", "doubled"])
def test_works_round_an_unusable_channel(talkers, fault):
    x = mixture(talkers)[:, : 8 * RATE]
    y = stream(OnlineSeparator(RATE, 2), torch.cat([x[:1] * (fault == "doubled"), x]))
    assert sir(y, talkers, 5, 8)[0] > 12


def test_the_gradient_with_directions_is_exact(talkers):
    x, separator = mixture(talkers)[:, RATE : RATE + 400].double(), OnlineSeparator(RATE, n_fft=64, **KNOWN)
    assert torch.autograd.gradcheck(lambda x: separator(x)[0], x.requires_grad_(), eps=1e-8, fast_mode=True)


def test_batch_and_level_change_nothing(talkers):
    x = mixture(talkers)[:, RATE : 3 * RATE]
    gains = torch.tensor([1e-8, 1, 1e8, 0])[:, None, None]
    y = stream(OnlineSeparator(RATE), gains * x)
    assert (y[:3] / gains[:3] - stream(OnlineSeparator(RATE), x)).std() < 1e-2 * x.std()
    assert not y[3].any()


@pytest.mark.parametrize("fault", ["constant", "tone", "one source", "bang", "dead"])
@pytest.mark.parametrize("dereverberate", [False, True])
def test_bad_days_stay_finite_for_many_memories(fault, dereverberate):
    x = noise(3, 8000)
    x = {
        "constant": 0 * x + 1,
        "tone": torch.sin(0.3 * torch.arange(8000) + torch.arange(3)[:, None]),
        "one source": x[[0, 0, 0]],
        "bang": x * torch.where(torch.arange(8000) // 100 == 40, 1e6, 1e-6),
        "dead": x * torch.tensor([[0], [1], [0]]),
    }[fault]
    y = stream(OnlineSeparator(RATE, n_fft=64, memory=0.02, dereverberate=dereverberate), x)
    assert y.abs().max() < 30 * x.abs().max()


@pytest.mark.parametrize("options", [KNOWN, {"n_sources": 3, "dereverberate": True, **KNOWN}])
def test_back_ends_agree_and_gradients_are_finite(options):
    separator = OnlineSeparator(RATE, n_fft=32, memory=0.05, **options)
    x = torch.cat([torch.zeros(2, 40), noise(2, 200)], -1).requires_grad_()
    y = separator(x)[0]
    with use_backend("reference"):
        torch.testing.assert_close(y, separator(x.detach())[0], atol=1e-3, rtol=1e-3)
    y.square().sum().backward()
    assert x.grad.isfinite().all() and x.grad.any()


def test_errors_name_the_cause():
    separator = OnlineSeparator(RATE)
    _, state = separator(noise(2, 100))
    for block, message in [(noise(2, 9) / 0, "infinite"), (noise(3, 9), "leading axes"), (noise(160, 2), "axes")]:
        with pytest.raises(ValueError, match=message):
            separator(block, state)
    with pytest.raises(ValueError, match="number of azimuths"):
        OnlineSeparator(RATE, **KNOWN)(noise(2, 9), azimuths=[1, 2, 3])
    with pytest.raises(ValueError, match="model must return"):
        OnlineSeparator(RATE, model=lambda Y, X, own: (Y[:, :1], own))(noise(2, 300))
    for options, message in [
        ({"azimuths": [10]}, "mic_positions"),
        ({"mic_positions": LINE}, "3 microphone positions"),
        ({"n_sources": 17}, "n_sources"),
        ({"latency": 16}, "seconds"),
        ({"latency": 0.001}, "0.016"),
        ({"reference": 2}, "reference"),
        ({"memory": 0}, "memory"),
    ]:
        with pytest.raises(ValueError, match=message):
            OnlineSeparator(RATE, **options)(noise(2, 100))
