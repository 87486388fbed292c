"""Every public separator on a GPU against the CPU. These need only torch, NumPy and pytest."""

import numpy as np
import pytest
import torch
from cuda_cases import AZIMUTHS, MICS, RATE, SEPARATORS, SIZED_BY_LENGTHS, case

import torchbss

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
every_separator = pytest.mark.parametrize("name", SEPARATORS)
DEVICE = "cuda"
# On the CPU too, a change in the input's last bit moves these by up to a tenth in single precision.
TOUCHY = {"blind_directions": 0.3, "fdica_direction_alone": 0.3}


def assert_near(found, expected, tolerance):
    assert (found.cpu() - expected.cpu()).norm() <= tolerance * expected.cpu().norm()


def differentiated(separator, x, lengths, device, backend):
    x = x.detach().to(device).requires_grad_()
    with torchbss.use_backend(backend):
        y = separator.to(device)(x) if lengths is None else separator.to(device)(x, lengths)
        return y.detach(), *torch.autograd.grad(y[:, 0].abs().square().sum(), x)


@every_separator
@pytest.mark.parametrize("backend", ["triton", "reference"])
@pytest.mark.parametrize(("double", "tolerance"), [(False, 2e-2), (True, 1e-6)])
def test_outputs_and_gradients_are_the_cpus(name, backend, double, tolerance):
    """Single precision may break a tie in one bin's order the other way."""
    separator, x, lengths = case(name)
    if double:
        separator, x = separator.double(), x.to(torch.promote_types(x.dtype, torch.double))
    expected = differentiated(separator, x, lengths, "cpu", "reference")
    for pair in zip(differentiated(separator, x, lengths, DEVICE, backend), expected, strict=True):
        assert_near(*pair, tolerance if double else TOUCHY.get(name, tolerance))


@every_separator
@torch.no_grad()
def test_a_graph_replays_new_inputs(name):
    separator = case(name)[0].to(DEVICE)
    graphed = torchbss.Graphed(separator)
    for seed in range(3):
        _, x, lengths = case(name, seed)
        inputs = [x.to(DEVICE)] if name in SIZED_BY_LENGTHS else [x.to(DEVICE), lengths - seed]
        assert_near(graphed(*inputs), separator(*inputs), 1e-3)


def test_a_graph_names_what_it_cannot_hold():
    separator, x, lengths = (part.to(DEVICE) for part in case("auto"))
    with pytest.raises(ValueError, match="waits for the GPU"):
        torchbss.Graphed(separator)(x, lengths)


def test_separate_and_locate_take_a_device():
    x = case("auto")[1].double()
    found, expected = (torchbss.separate(x.numpy(), RATE, n_iter=3, device=device) for device in (DEVICE, "cpu"))
    np.testing.assert_allclose(found, expected, atol=1e-6)
    y = torch.from_numpy(found)
    assert torch.equal(torchbss.locate(x.to(DEVICE), y, RATE, MICS).cpu(), torchbss.locate(x, y, RATE, MICS))


def test_a_stream_is_the_cpus():
    x, separator = case("auto")[1].double(), torchbss.OnlineSeparator(RATE, mic_positions=MICS, azimuths=AZIMUTHS)
    expected = separator(x)[0]
    assert_near(separator.to(DEVICE)(x.to(DEVICE))[0], expected, 1e-6)
