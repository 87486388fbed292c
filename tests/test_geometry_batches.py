"""A batch whose items each have an array and directions of their own."""

import numpy as np
import pytest
import torch

import torchbss
from torchbss.experiments.config import Prior, Sweep
from torchbss.experiments.layouts import Array, Room
from torchbss.experiments.methods import Method

RATE = 8000
SETTINGS = {"sample_rate": RATE, "room": Room(rt60=0), "array": Array(spacing=(0.04, 0.2)), "cache": None}


@pytest.mark.parametrize(
    ("method", "seconds", "lengths"), [("blind", 1, None), ("blind", 2, [16000, 3000, 15900]), ("auxiva", 1, None)]
)
def test_each_item_gets_what_it_would_get_alone(method, seconds, lengths):
    batch = Sweep(seconds=seconds, **SETTINGS).batch(range(3))
    x, geometry = batch.mixture.double(), (batch.mic_positions, batch.azimuths)
    x[1, 1, 1000:2000] = 0  # a fault, which is looked at item by item
    together = torchbss.solve(x, RATE, 2, method, *geometry, n_iter=3, lengths=lengths)
    for item, own in enumerate(zip(*geometry, strict=True)):
        end = lengths[item] if lengths else None
        alone = torchbss.solve(x[item, :, :end], RATE, 2, method, *own, n_iter=3)
        torch.testing.assert_close(together.sources[item, :, :end], alone.sources, rtol=0, atol=1e-6)
        torch.testing.assert_close(together.background[item, :end], alone.background, rtol=0, atol=1e-6)
        assert torch.equal(together.azimuths[item], alone.azimuths)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mic_positions": [[[0, 0], [0.1, 0]]] * 2}, "for 2 items, and the batch has 3"),
        ({"mic_positions": [[[0, 0], [0.1, 0]], [[0, 0], [0, 0.1]]]}, "along one axis"),
        ({"mic_positions": [[0, 0], [0.1, 0]], "azimuths": [[10, 50], [20, 20]]}, "same direction"),
        ({"mic_positions": [[0, 0], [0.1, 0]], "azimuths": [[10, 50]] * 3, "method": "map_ica"}, "whole batch"),
    ],
)
def test_a_geometry_that_does_not_fit_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        torchbss.separate(np.ones((3, 2, 500)), RATE, **options)


@pytest.mark.parametrize(("name", "sizes"), [("auxiva", [3]), ("map_ica", [3, 1, 1, 1])])
def test_a_sweep_makes_one_call_unless_the_method_is_built_from_the_array(name, sizes):
    sweep = Sweep(seconds=0.5, method=Method(name, n_fft=64, n_iter=2), prior=Prior(directions=True), **SETTINGS)
    method, calls = sweep.load_method(torch.device("cpu")), []
    sweep.separate(lambda x, *rest, **told: calls.append(len(x)) or method(x, *rest, **told), sweep.batch(range(3)))
    assert calls == sizes
