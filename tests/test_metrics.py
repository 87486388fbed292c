import fast_bss_eval
import pytest
import torch

from torchbss.experiments.layouts import Room
from torchbss.experiments.metrics import ici, score
from torchbss.experiments.scenes import Scenes
from torchbss.kernels.toeplitz import LOADING


def separated(n_sources, n_scenes, seconds=1.0):
    """Estimates with leakage, an echo and noise, in another order than their references."""
    batch = Scenes(n_sources, seconds, 8000, snr=15, room=Room(rt60=0)).batch(range(n_scenes))
    estimates = batch.references.roll(1, 1) + 0.3 * batch.references.roll(7, -1) + 0.1 * batch.mixture
    return estimates.double(), batch.references.double(), batch.mixture.double()


@pytest.mark.parametrize(("n_sources", "seconds"), [(2, 0.896), (3, 1.2345)])
def test_scores_equal_those_of_fast_bss_eval(n_sources, seconds):
    estimates, references, mixture = separated(n_sources, 2, seconds)
    scores = score(1e-9 * estimates, references, mixture)
    *expected, order = fast_bss_eval.bss_eval_sources(references, estimates)
    assert torch.equal(scores["order"], order)
    unmixed = mixture[:, :1].expand_as(references)
    before = fast_bss_eval.bss_eval_sources(references, unmixed)
    expected.append(fast_bss_eval.si_sdr(references, estimates))
    before = [*before[:3], fast_bss_eval.si_sdr(references, unmixed)]
    for name, value, start in zip(("sdr", "sir", "sar", "si_sdr"), expected, before, strict=True):
        torch.testing.assert_close(scores[name], value, atol=1e-3, rtol=0)
        torch.testing.assert_close(scores[f"{name}_improvement"], value - start, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("n_sources", "samples"), [(2, 48000), (3, 48000), (2, 192000)])
def test_signals_with_an_empty_band_are_scored_as_by_a_dense_solve(n_sources, samples):
    """Telephone speech in a 48 kHz file makes the Toeplitz systems all but singular."""
    taper = torch.hann_window(samples, dtype=torch.float64)
    estimates, references, _ = (taper * torch.fft.irfft(torch.fft.rfft(x), samples) for x in separated(n_sources, 1))
    scores = score(estimates, references)
    expected = fast_bss_eval.bss_eval_sources(references, estimates, load_diag=LOADING)
    for name, value in zip(("sdr", "sir", "sar"), expected, strict=False):
        torch.testing.assert_close(scores[name], value, atol=0.01, rtol=0)


def test_a_silent_reference_and_a_nan_estimate_are_marked_and_the_rest_scored():
    """mir_eval issue 213 and fast_bss_eval pull request 4."""
    estimates, references, mixture = separated(2, 4)
    clean = score(estimates, references, mixture)
    references[0, 1], estimates[2, 0, 99] = 0, torch.nan
    scores = score(estimates, references, mixture)
    assert scores["valid"].tolist() == [False, True, False, True]
    for name in scores.keys() - {"valid", "order"}:
        assert scores[name][[0, 2]].isnan().all()
        torch.testing.assert_close(scores[name][[1, 3]], clean[name][[1, 3]])


def test_perfect_estimates_and_twin_references_score_finitely():
    _, references, _ = separated(2, 2)
    references[1, 1] = references[1, 0]
    scores = score(references, references)
    assert all(value.isfinite().all() for value in scores.values())
    assert scores["sdr"].min() > 70


def test_ici_of_signals_is_that_of_their_mixing_matrix():
    gains = torch.tensor([[0.2, 1.0], [-2.0, 1.0]])
    references = torch.randn(2, 100_000, generator=torch.Generator().manual_seed(0))
    assert ici(gains).item() == pytest.approx(0.04 + 0.25)
    assert 10 ** (score(gains @ references, references, filter_length=16)["ici"] / 10) == pytest.approx(0.29, abs=0.01)
