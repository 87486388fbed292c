"""What can be proved about the GPU path without a GPU."""

import copy
import runpy
import warnings
from pathlib import Path

import pytest
import torch
from cuda_cases import SEPARATORS, SIZED_BY_LENGTHS, case
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torchbss
from torchbss.data import demo_speech
from torchbss.kernels import backends, reference
from torchbss.pipeline import graphs

# On a GPU these wait for it. Operators that read values, such as item() and nonzero(), fail on meta tensors anyway.
WAITING = ("_linalg_check_errors", "_linalg_eigh", "linalg_eig", "_linalg_svd", "linalg_pinv", "linalg_lstsq")


class NoHostTensors(TorchDispatchMode):
    """Fails on an operator that waits, or that joins a CPU tensor with the device, as a copy or an index list does."""

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        assert operator.overloadpacket.__name__ not in WAITING, f"{operator} waits for the device"
        result = operator(*arguments, **options or {})
        given = [value for value in tree_leaves((arguments, options)) if torch.is_tensor(value)]
        on_host = [value for value in given if value.is_cpu and (value.ndim or "copy" in str(operator))]
        on_device = [value for value in (*given, *tree_leaves(result)) if getattr(value, "is_meta", False)]
        assert not (on_host and on_device), f"{operator} takes a tensor from the host"
        return result


class NoHostData(TorchFunctionMode):
    """Fails where Python data becomes a device tensor, which no operator shows."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if function in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor) and result.is_meta:
            assert torch.is_tensor(arguments[-1]), f"{function.__name__} copies from the host"
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and arguments[0].is_meta:
            index = arguments[1] if isinstance(arguments[1], tuple) else arguments[1:2]
            assert not any(isinstance(part, list) for part in index), "an index list is copied from the host"
        return result


@pytest.mark.parametrize("name", SEPARATORS)
def test_no_separator_meets_the_host_forward_or_backward(name):
    separator, x, lengths = (part.to("meta") for part in case(name))
    with NoHostData(), NoHostTensors():
        x.requires_grad_()
        y = separator(x) if name in SIZED_BY_LENGTHS else separator(x, lengths)
        y.abs().sum().backward()
    assert y.is_meta
    assert x.grad.shape == x.shape


def test_the_repair_of_many_sources_and_the_history_stay_on_the_device():
    X = torch.empty(7, 1100, 9, dtype=torch.cfloat, device="meta")
    with NoHostData(), NoHostTensors():
        assert torchbss.FDICA(1).solve(X, history=True).costs.shape == (2,)


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x[[0, 1]],
        lambda x: x[torch.arange(2)],
        lambda x: torch.tensor([1.0], device=x.device),
        lambda x: torch.ones(()).to(x.device),
        lambda x: x * torch.ones(2),
        lambda x: x.sum().item(),
        torch.linalg.inv,
        torch.linalg.eigh,
    ],
)
def test_that_check_can_fail(fault):
    with pytest.raises((AssertionError, RuntimeError)), NoHostData(), NoHostTensors():
        fault(torch.eye(2, device="meta"))


@pytest.fixture(params=["cpu", "cuda"])
def automatic(monkeypatch, request):
    """The automatic choice for a device, from a clean slate."""
    monkeypatch.setattr(backends, "_requested", "auto")
    monkeypatch.setattr(backends, "_failed", set())
    backends._automatic.cache_clear()
    yield lambda primitive: backends.implementation(getattr(reference, primitive), torch.device(request.param))
    backends._automatic.cache_clear()


class Broken:
    def __init__(self, error):
        self.error = error

    def demix(self, *inputs):
        raise self.error

    power = demix


def absent(name):
    raise ImportError("No module named 'triton'")


W, X = torch.full((1, 3, 2, 2), 2 + 0j), torch.full((1, 2, 3, 5), 1j)


@pytest.mark.parametrize("load", [absent, lambda name: Broken(RuntimeError("Failed to find C compiler"))])
def test_the_automatic_choice_falls_back_with_one_warning_and_a_request_raises(load, automatic, monkeypatch):
    monkeypatch.setattr(backends, "_load", load)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert (automatic("demix")(W, X) == 4j).all()
        assert (automatic("power")(W, X, False) == 16).all()
    assert automatic("demix") is reference.demix
    assert [str(warning.message).split(",")[0] for warning in caught] == ["torchbss runs on plain torch"]
    with pytest.raises((ImportError, RuntimeError)), torchbss.use_backend("triton"):
        automatic("demix")(W, X)


@pytest.mark.parametrize(("error", "signal"), [(torch.OutOfMemoryError(), X), (RuntimeError(), X[0])])
def test_a_full_device_or_a_bad_input_does_not_turn_the_kernels_off(error, signal, automatic, monkeypatch):
    monkeypatch.setattr(backends, "_load", lambda name: Broken(error))
    with pytest.raises(RuntimeError):
        automatic("demix")(W, signal)
    assert automatic("demix") is not reference.demix


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("cuFFT error: CUFFT_ALLOC_FAILED")])
@pytest.mark.parametrize("room", [0, 1, 2, 5])
def test_a_batch_too_large_for_the_device_is_separated_in_pieces(room, error, monkeypatch):
    x, forward = torch.randn(5, 2, 900, generator=torch.manual_seed(0)), torchbss.Recipe.forward
    options = {"method": "auxiva", "n_fft": 64, "n_iter": 2, "lengths": [900, 500, 700, 600, 800]}
    whole = torchbss.separate(x, 8000, **options)

    def within_memory(recipe, estimate, context):
        if len(estimate.mixture) > room:
            raise error
        return forward(recipe, estimate, context)

    monkeypatch.setattr(torchbss.Recipe, "forward", within_memory)
    if room:
        torch.testing.assert_close(torchbss.separate(x, 8000, **options), whole, rtol=0, atol=1e-4)
    else:
        with pytest.raises(type(error)):
            torchbss.separate(x, 8000, **options)


def test_graphs_are_kept_by_shape_and_give_results_of_their_own(monkeypatch):
    """The stand-in for a capture, like a graph, reads the same inputs and fills the same output at each replay."""
    captures = []

    def capture(separator, inputs):
        captures.append(inputs[0].shape[-1])
        output = separator(*inputs)
        return lambda: output.copy_(separator(*inputs))

    monkeypatch.setattr(graphs, "_capture", capture)
    graphed = torchbss.Graphed(torchbss.Separator(8000, method="auxiva", n_fft=64, n_iter=1), max_graphs=2)
    calls = [(torch.randn(2, 2, size), [size, 200 + i]) for i, size in enumerate([500, 500, 600, 500, 700, 500, 600])]
    with torch.inference_mode():
        results = [graphed._replay(*calls[0])]
    results += [graphed._replay(*call) for call in calls[1:]]
    assert captures == [500, 600, 700, 600]
    torch.testing.assert_close(results, [graphed(*call) for call in calls])
    assert not copy.deepcopy(graphed)._graphs
    with pytest.raises(ValueError, match="lengths"):
        graphed._replay(calls[0][0], [501, 1])


@pytest.mark.parametrize("method", ["blind", "auto"])
@torch.no_grad()
def test_the_default_replays_and_separates_a_faulty_batch_again(method, monkeypatch):
    monkeypatch.setattr(graphs, "_capture", lambda separator, inputs: lambda: separator(*inputs))
    separator = torchbss.Separator(16000, 2, method, n_iter=2)
    x = torch.tensor([[1, 0.6], [0.5, 1]]) @ torch.as_tensor(demo_speech(2, seconds=1)).float()
    for signal in (x, x * (torch.arange(16000) // 4000 != torch.tensor([[9], [1]]))):
        torch.testing.assert_close(torchbss.Graphed(separator)._replay(signal, None), separator(signal))


@pytest.mark.parametrize("gain", [1, 1.01])
def test_the_benchmark_times_only_what_passes_parity(gain, monkeypatch, capsys):
    main = runpy.run_path(str(Path(__file__).parents[1] / "scripts/benchmark_cuda.py"))["main"]
    monkeypatch.setattr(torchbss.Graphed, "forward", lambda graphed, X: gain * graphed.separator(X))
    sizes = "--batches 1 3 --only FDICA AuxIVA blind --seconds 0.05 --n-fft 32 --n-iter 2 --budget 0"
    assert main(f"--device cpu --backend reference {sizes}".split()) == (gain != 1)
    rows = [line.split()[:2] for line in capsys.readouterr().out.splitlines() if line.endswith(("%", "-"))]
    assert rows == [[name, batch] for name in ("FDICA", "AuxIVA", "blind") for batch in "13" if gain == 1]
