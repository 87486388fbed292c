"""`torchbss doctor`, and the comparison of a GPU kernel's first use with plain torch."""

import warnings
from types import SimpleNamespace

import pytest
import torch

import torchbss
from torchbss.cli import doctor, main
from torchbss.kernels import backends, comparison, cpu, levels, reference

W, X = torch.full((5, 90, 2, 2), 2 + 0j), torch.full((5, 2, 90, 7), 1j)


def kernels_of(backend):
    return {name for name, value in vars(backend).items() if callable(value) and name in torch.ops.torchbss}


@pytest.fixture
def on_a_gpu(monkeypatch):
    """`demix` as a GPU would get it from a back end with this kernel."""
    for name, value in {"_requested": "auto", "_failed": set(), "_errors": {}}.items():
        monkeypatch.setattr(backends, name, value)

    def demix(kernel, *inputs):
        monkeypatch.setattr(backends, "_load", lambda name: SimpleNamespace(demix=kernel))
        return backends.implementation(reference.demix, torch.device("cuda"))(*inputs)

    backends._automatic.cache_clear()
    yield demix
    backends._automatic.cache_clear()


def test_each_variant_is_compared_once_on_a_small_input_and_draws_no_global_random_number(on_a_gpu):
    shapes, state = [], torch.get_rng_state()

    def kernel(W, X):
        shapes.append(X.shape[:3])
        return reference.demix(W, X)

    for inputs in [(W, X), (W[:3], X[:3]), (W[:, :, :1], X)]:
        assert (on_a_gpu(kernel, *inputs) == 4j).all()
    assert shapes == [(2, 2, 35), (5, 2, 90), (3, 2, 90), (2, 2, 35), (5, 2, 90)]
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("fault", [lambda Y: 1.01 * Y, lambda Y: Y.conj(), lambda Y: Y / 0, lambda Y: Y[..., 1:]])
def test_a_wrong_kernel_gives_way_to_plain_torch_or_raises_if_it_was_asked_for(on_a_gpu, fault):
    def kernel(W, X):
        return fault(reference.demix(W, X))

    with warnings.catch_warnings(record=True, action="always") as caught:
        assert (on_a_gpu(kernel, W, X) == 4j).all()
    assert ["demix differs" in str(warning.message) for warning in caught] == [True]
    with pytest.raises(ArithmeticError, match="demix"), torchbss.use_backend("triton"):
        on_a_gpu(kernel, W, X)


def test_every_gpu_kernel_has_a_small_input():
    cuda = pytest.importorskip("torchbss.kernels.cuda")
    assert kernels_of(cuda) <= comparison.ARGUMENTS.keys()


def test_the_doctor_checks_every_kernel_and_times_the_default(capsys, monkeypatch):
    monkeypatch.setattr(doctor, "REPEATS", 0)
    assert main(["doctor", "--device", "cpu"]) == 0
    report = capsys.readouterr().out
    checked = {line.split()[0] for line in report.splitlines() if line.endswith(" ok")}
    assert checked >= kernels_of(cpu) | {"levels_activity", "talkers_salience", "pair_symptoms_two_levels"}
    assert f"torch {torch.__version__.split('+')[0]}" in report
    assert "mixtures a second" in report


def test_the_doctor_names_a_wrong_kernel(capsys, monkeypatch):
    monkeypatch.setattr(backends, "_errors", {})
    monkeypatch.setattr(cpu, "demix", lambda W, X: -reference.demix(W, X))
    assert main(["doctor", "--device", "cpu"]) == 1
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines() if "WRONG" in line] == ["demix"]


@pytest.mark.parametrize(
    ("fault", "is_wrong"), [(lambda y: y, False), (lambda y: y.roll(1, -1), True), (lambda y: 1.01 * y, True)]
)
def test_a_generated_kernel_is_compared_on_noise_that_is_laid_out_like_its_input(fault, is_wrong):
    def kernel(z):
        assert z.stride()[1:] == X.mT.stride()[1:]
        return fault(levels.squared(z))

    assert (comparison.error(kernel, levels.squared, (X.mT,)) > 1) == is_wrong


def test_compile_runs_each_kind_of_input_that_a_method_takes(capsys):
    assert main(["compile", "--methods", "auxiva", "--sources", "2-3", "--device", "cpu"]) == 0
    assert "1 of 2 kinds" in capsys.readouterr().out
    assert main(["compile", "--channels", "1"]) == 1
    assert "channels" in capsys.readouterr().err
