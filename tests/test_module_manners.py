"""The separators behave as any other module does in someone else's training loop."""

import copy
import io
import os
import pickle
import signal
import sys

import pytest
import torch
from layer_cases import (
    AZIMUTHS,
    BINS,
    LEARNABLE,
    MICS,
    RATE,
    assert_near,
    case,
    differentiated,
    every_layer,
    loss_of,
    network,
    prior,
    spectra,
    waveforms,
)
from torch import distributed, nn
from torch.utils.data import DataLoader

import torchbss
from torchbss import geometry, stft

forks = pytest.mark.skipif(sys.platform != "linux", reason="fork is safe only on Linux")
warns_of_fork = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@every_layer
def test_calls_leave_no_state_and_no_mark(name):
    layer, x = case(name)
    given, weights, random = x.clone(), copy.deepcopy(layer.state_dict()), torch.get_rng_state()
    first = layer(x)
    layer(3 * x[:1, ..., 5:].flip(1))
    assert torch.equal(layer.eval()(x), first)
    assert torch.equal(x, given) and torch.equal(torch.get_rng_state(), random)
    torch.testing.assert_close(layer.state_dict(), weights, rtol=0, atol=0)


@every_layer
def test_copies_made_during_training_agree(name):
    layer, x = case(name)
    expected = differentiated(layer, x)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_near(differentiated(twin, x), expected, 0)


@every_layer
def test_inference_mode_agrees_and_spoils_no_later_training(name):
    layer, x = case(name)
    with torch.inference_mode():
        y = layer(x)
    assert_near(differentiated(layer, x)[0], y, 1e-4)


def full_layer(seed=0):
    """Holds every kind of tensor that a separator can: a network, a prior, complex filters and a step size."""
    torch.manual_seed(seed)
    start = nn.Parameter(torch.eye(2) + 0.3 * torch.randn(33, 2, 2, dtype=torch.cfloat))
    method = torchbss.MAPICA(
        prior(64, learn=LEARNABLE), 3, model=network(), start=start, step_size=nn.Parameter(torch.tensor(0.3))
    )
    return torchbss.Separator(RATE, method=method, mic_positions=MICS, azimuths=AZIMUTHS, n_fft=64)


def test_a_trained_state_loads_with_weights_only():
    layer, fresh, x, file = full_layer(), full_layer(1), waveforms(dtype=torch.float), io.BytesIO()
    before = copy.deepcopy(layer.state_dict())
    loss_of(layer(x)).backward()
    torch.optim.Adam(layer.parameters(), 1e-3).step()
    assert not any(
        torch.equal(value, before[name])
        for name, value in layer.method.model.named_parameters("recipe.fit.method.model")
    )
    torch.save(layer.state_dict(), file)
    assert not torch.equal(fresh(x), layer(x))
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(fresh(x), layer(x))


@pytest.mark.filterwarnings("error:Casting complex")
@pytest.mark.parametrize(
    "convert", [nn.Module.double, lambda layer: layer.to("cpu", torch.double), lambda layer: layer.double().float()]
)
def test_conversions_keep_imaginary_parts(convert):
    x = waveforms()
    fixed = torchbss.Separator(RATE, 2, "fdica", MICS, AZIMUTHS, 64, start="beamformers", prior="beamformers", n_iter=3)
    for layer in (full_layer(), fixed):
        expected = layer(x)
        assert_near(convert(layer)(x), expected, 1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half])
def test_a_model_cast_to_half_precision_still_separates_in_single(dtype):
    layer, x = full_layer(), waveforms(dtype=torch.float)
    expected = layer(x)
    y, gradient, shared = differentiated(layer.to(dtype), x.to(dtype))
    assert y.dtype == torch.float
    assert_near(y, expected, 0.05)
    assert all(value.isfinite().all() for value in (gradient, *shared))


def test_every_tensor_follows_the_module_to_its_device():
    y = full_layer().to("meta")(torch.empty(3, 2, 2000, device="meta"))
    assert y.is_meta and y.shape == (3, 2, 2000)


def test_a_step_size_tensor_is_part_of_the_state():
    for layer in (torchbss.FDICA(step_size=torch.tensor(0.2)), torchbss.ScaledGradient(step_size=torch.tensor(0.2))):
        assert layer.double().state_dict()["step_size"].dtype == torch.double


def test_the_callers_parameter_is_the_one_that_trains():
    start = nn.Parameter(torch.eye(2, dtype=torch.cfloat).repeat(BINS, 1, 1))
    layer, before = torchbss.AuxIVA(2, start=start), start.detach().clone()
    loss_of(layer(spectra(dtype=torch.cfloat))).backward()
    torch.optim.SGD(layer.parameters(), 0.1).step()
    assert not torch.equal(start, before)


@every_layer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half])
def test_autocast_changes_nothing(name, dtype):
    layer, x = case(name)
    expected = differentiated(layer, x)
    x.requires_grad_()
    with torch.autocast("cpu", dtype):
        y = layer(x)
    gradients = torch.autograd.grad(loss_of(y), [x, *layer.parameters()])
    assert_near([y, gradients[0], gradients[1:]], expected, 1e-6)


class FrontEnd(nn.Module):
    """Networks before and after the layer, with one that predicts each item's directions and step size."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.before, self.guess, self.after = nn.Conv1d(2, 2, 1), nn.Linear(2, 3), nn.Conv1d(2, 2, 1)
        method = torchbss.MAPICA(prior(64, learn="means"), 2, model=network())
        self.separator = torchbss.Separator(RATE, method=method, n_fft=64)

    def forward(self, x):
        guess = torch.sigmoid(self.guess(x.std(-1)))
        numbers = self.separator.method.prior(azimuths=90 * guess[:, :2] + torch.tensor([0, 90]))
        return self.after(self.separator(self.before(x), prior=numbers, step_size=guess[:, 2] / 2))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half])
def test_half_precision_networks_feed_the_layer(dtype):
    model, x, seen = FrontEnd(), waveforms(dtype=torch.float), []
    model.separator.register_forward_hook(lambda _, inputs, output: seen.append((inputs[0].dtype, output.dtype)))
    with torch.autocast("cpu", dtype):
        y = model(x)
    loss_of(y.float()).backward()
    assert seen == [(dtype, torch.float)]
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in model.parameters())
    assert_near(y.float(), model(x), 0.05)


class Steered(nn.Module):
    """Complex arithmetic that the compiler does see: steering vectors from learned directions."""

    def __init__(self):
        super().__init__()
        self.azimuths, self.method = nn.Parameter(torch.tensor(AZIMUTHS)), torchbss.AuxIVA(2)

    def forward(self, x):
        steering = geometry.steering_vectors(torch.tensor(MICS), self.azimuths, stft.frequencies(64, RATE, x))
        return stft.istft(self.method(stft.stft(x, 64), start=steering.mH + torch.eye(2)), x.shape[-1])


@pytest.mark.filterwarnings("ignore:Torchinductor does not support code generation for complex")
@pytest.mark.parametrize(("model", "backend"), [(FrontEnd, "aot_eager"), (Steered, "inductor")])
def test_inside_a_compiled_model(model, backend):
    model, x = model(), waveforms(dtype=torch.float)
    assert_near(differentiated(torch.compile(model, backend=backend), x), differentiated(model, x), 1e-2)


@pytest.fixture
def threaded():
    """A layer, an input large enough for two threads to share, and its output from two threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    layer, X = torchbss.AuxIVA(3), spectra(2, 400, torch.cfloat, 257)
    yield layer, X, layer(X)
    torch.set_num_threads(threads)


@forks
@warns_of_fork
def test_in_forked_data_loader_workers(threaded):
    layer, X, expected = threaded
    loader = DataLoader(X, None, collate_fn=layer, num_workers=2, multiprocessing_context="fork", timeout=60)
    assert_near(torch.stack(list(loader)), expected, 1e-4)
    assert torch.equal(layer(X), expected)


def forked(function):
    """Starts `function` in a child, which exits with 0 if it returns, and is ended by an alarm if it hangs."""
    if child := os.fork():
        return child
    status = 1
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        function()
        status = 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(status)


@forks
@warns_of_fork
def test_after_a_plain_fork(threaded):
    layer, X, expected = threaded
    assert os.waitpid(forked(lambda: assert_near(layer(X), expected, 1e-6)), 0)[1] == 0
    assert torch.equal(layer(X), expected)


def train_as_one_of_two(rank, meeting_place):
    layer, x = full_layer(), waveforms(dtype=torch.float)
    expected = differentiated(layer, x)[2]
    distributed.init_process_group("gloo", f"file://{meeting_place}", world_size=2, rank=rank)
    shared = nn.parallel.DistributedDataParallel(layer)
    for _ in range(2):  # DistributedDataParallel reports an unused parameter on the second pass
        layer.zero_grad()
        (2 * loss_of(shared(x[rank, None]))).backward()
        assert_near([parameter.grad for parameter in layer.parameters()], expected, 1e-2)
    distributed.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_distributed_data_parallel_averages_the_gradients(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    differentiated(full_layer(), waveforms(dtype=torch.float))  # builds the kernels once, for both processes
    torch.multiprocessing.spawn(train_as_one_of_two, (tmp_path / "meeting_place",), nprocs=2)
