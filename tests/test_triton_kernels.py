"""Each Triton kernel against the reference: on the GPU if there is one, and else under Triton's interpreter."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import kernel_cases
import pytest
import torch

import torchbss
from torchbss.kernels import ops, reference
from torchbss.kernels.rules import RULES

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter divides by zero in masked lanes
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROOT = Path(__file__).parents[1]


class Problem:
    """Seeded inputs for the primitives."""

    def __init__(self, channels, sources, dtype=torch.cdouble, batch=2, bins=3, frames=None):
        torch.manual_seed(channels)
        self.M, self.N, self.B, self.F, self.T = channels, sources, batch, bins, frames or 2 * channels + 9
        self.dtype = dtype
        self.X = self.noise(batch, channels, bins, self.T)
        self.W = torch.eye(channels, device=DEVICE) + 0.3 * self.noise(batch, bins, channels, channels) / channels**0.5

    def noise(self, *shape):
        return torch.randn(*shape, dtype=self.dtype, device=DEVICE)

    def positive(self, *shape):
        return 0.1 + torch.rand(*shape, dtype=self.dtype.to_real(), device=DEVICE)

    def hermitian(self, *shape):
        root = self.noise(*shape, self.M, 2 * self.M)
        return root @ root.mH / (2 * self.M)

    def gaussians(self, *shape):
        return torch.cat([self.hermitian(*shape), self.noise(*shape, 1, self.M)], -2)

    def update(self, rule, weights=None, prior=False, contrast="laplace", exponent=1.0, n_iter=1):
        """``weights`` is None, or how many bins they have."""
        weights = weights and self.positive(self.B, self.M, weights, self.T)
        prior = 0.1 * self.gaussians(self.B, self.F, self.M) if prior else None
        frames, step = self.T * self.positive(self.B), 0.2 * self.positive(self.B)
        return "update", self.X, self.W, weights, frames, prior, step, contrast, rule, exponent, n_iter

    def passes(self):
        B, N, F, T, X = self.B, self.N, self.F, self.T, self.X
        rows, V = self.W[:, :, :N], self.hermitian(B, F, N)
        yield "demix", rows.conj(), X
        yield "correlate", self.noise(B, N, F, T), X
        for pooled in (False, True):
            yield "power", rows, X, pooled
            yield "quadratic", V, X, pooled
            yield "weighted_demix", V, self.positive(B, N, 1 if pooled else F, T), X

    def bins(self):
        B, M, N, F = self.B, self.M, self.N, self.F
        yield "covariance", self.X, self.positive(B, N, F, self.T)
        yield "inverse", self.noise(B, F, M, M).tril(-1).roll(1, -1) + torch.eye(M, device=DEVICE).roll(1, -1)
        yield "steer_backward", self.W, self.hermitian(B, F, M), self.noise(B, F, M, M), self.noise(B, F, M, M)
        yield "prior_scores", self.W, self.noise(B, F, M, M), self.gaussians(1, N, 2, F).movedim(3, -1)
        shares = self.positive(B, N, 3) * torch.arange(3, device=DEVICE)
        yield "prior_terms", self.W, self.noise(B, F, M, M), self.gaussians(B, N, 3, F).movedim(3, -1), shares

    def factors(self, K):
        B, M, N, F, T = self.B, self.M, self.N, self.F, self.T
        factors = self.positive(B, N, F, K), self.positive(B, N, K, T)
        for wanted in ("weights", "basis", "activations", "gains"):
            yield "nmf", self.positive(B, M, F, T), *factors, self.positive(B, N, M), 0.3, wanted
            if wanted != "gains":
                yield "nmf", self.positive(B, N, F, T), *factors, None, 0.0, wanted


def assert_near(found, expected, label):
    tolerance = 1e-11 if expected.dtype in (torch.double, torch.cdouble) else 2e-5
    torch.testing.assert_close(
        found, expected, rtol=0, atol=tolerance * expected.abs().max().item(), msg=lambda text: f"{label}: {text}"
    )


def check(*calls):
    for name, *inputs in calls:
        inputs = [value.to(DEVICE) if torch.is_tensor(value) else value for value in inputs]
        with torchbss.use_backend("triton"):
            found = getattr(ops, name)(*inputs)
        for pair in kernel_cases.pairs(found, name, inputs):
            assert_near(*pair, name)


def check_gradients(*calls):
    """Against autograd through the reference."""
    for name, *inputs in calls:
        inputs = [value.detach().requires_grad_() if torch.is_tensor(value) else value for value in inputs]
        leaves = [value for value in inputs if torch.is_tensor(value)]
        expected = kernel_cases.SPECIFICATIONS[name](*inputs)
        grad = torch.randn_like(expected)
        with torchbss.use_backend("triton"):
            found = torch.autograd.grad(getattr(ops, name)(*inputs), leaves, grad, materialize_grads=True)
        for pair in zip(found, torch.autograd.grad(expected, leaves, grad, materialize_grads=True), strict=True):
            assert_near(*pair, name)


SIZES = {
    "2-single": (2, 2, torch.cfloat),
    "3-double": (3, 2, torch.cdouble, 2, 1),
    "5-single": (5, 5, torch.cfloat, 1, 1),
}
sizes = pytest.mark.parametrize("size", SIZES.values(), ids=SIZES)


@sizes
def test_passes_and_small_matrices(size):
    problem = Problem(*size)
    check(*problem.passes(), *problem.bins(), *problem.factors(3))


@sizes
@pytest.mark.parametrize("rule", RULES)
def test_rules(size, rule):
    problem = Problem(*size)
    check(problem.update(rule, weights=problem.F if rule == "iss" else 1, prior=rule != "ip2", exponent=0.25))


@pytest.mark.parametrize(("rule", "contrast"), [("scaled_ng", "laplace"), ("iss", "cubic"), ("ip", "laplace")])
@pytest.mark.parametrize("channels", [2, 3])
def test_several_iterations_in_one_launch(channels, rule, contrast):
    check(Problem(channels, 2, batch=1).update(rule, contrast=contrast, n_iter=2))


@pytest.mark.parametrize("frames", [2, 101, 163, 613, 4999])
def test_frames_within_and_beyond_those_held_in_registers(frames):
    check(Problem(2, 2, torch.cfloat, 1, 1, frames).update("scaled_ng", n_iter=2))


def test_sixteen_channels():
    problem = Problem(16, 11, torch.cdouble, 1, 1, 19)
    _, inverse, _, *priors = problem.bins()
    check(problem.update("iss"), ("demix", problem.W, problem.X), ("correlate", problem.X[:, :11], problem.X))
    check(inverse, *priors, list(problem.factors(9))[2])


def test_sums_that_span_programs(monkeypatch):
    for module in ("passes", "factors"):
        monkeypatch.setattr(f"torchbss.kernels.cuda.{module}.BINS_PER_RUN", 4)
    problem = Problem(2, 2, torch.cfloat, 2, 5, 35)
    *_, activations, _, gains = problem.factors(2)
    check(("power", problem.W, problem.X, True), activations, gains)


def test_an_input_at_an_odd_address():
    problem = Problem(2, 2, torch.cfloat)
    check(("demix", problem.W, problem.noise(problem.X.numel() + 1)[1:].view_as(problem.X)))


def test_gradients():
    problem = Problem(3, 2, batch=1, bins=2)
    demix, correlate, power, *_ = problem.passes()
    covariance, inverse, _, *priors = problem.bins()
    check_gradients(demix, correlate, power, covariance, inverse, *priors, problem.update("iss", weights=1, prior=True))
    check_gradients(problem.update("iss", weights=1), problem.update("scaled_ng"))


@pytest.mark.parametrize("update", ["iss", "ip", "ip2"])
def test_a_silent_and_a_doubled_channel_stay_finite(update):
    X = Problem(2, 2, torch.cfloat, 2, 1).X
    X[0], X[1, 1] = 0, X[1, 0]
    with torchbss.use_backend("triton"):
        Y = torchbss.FDICA(2, update, permutation=None)(X)
    torch.testing.assert_close(Y.sum(1), X[:, 0], rtol=0, atol=1e-2)


@pytest.mark.parametrize("separator", ["AuxIVA", "MAPICA"])
def test_a_padded_batch_separates_as_on_the_reference(separator):
    prior = [torchbss.BeamformerPrior([[0, 0], [0.05, 0]], 8000, 2, sector_width=90)] * (separator == "MAPICA")
    module, X = getattr(torchbss, separator)(*prior, n_iter=2).to(DEVICE), Problem(2, 2, bins=2).X
    results = []
    for backend in ("triton", "reference"):
        with torchbss.use_backend(backend):
            results.append(module(X, [13, 9]))
    torch.testing.assert_close(*results)


@pytest.mark.skipif(DEVICE == "cuda", reason="needs the interpreter")
def test_offsets_past_two_to_the_31(monkeypatch, tmp_path):
    """Runs only the last program of each kernel, on sparse files of which it touches a few pages."""
    from triton.runtime.interpreter import GridExecutor, interpreter_builder

    small, batch = Problem(2, 2, torch.cfloat, 1, 1, 8), 2**27 + 1  # the last item starts at complex number 2^31
    run, new_empty = GridExecutor.__call__, torch.Tensor.new_empty

    def sparse(like, *shape, **options):
        wanted = new_empty(like, *shape, **{**options, "device": "meta"})
        if not wanted.numel():
            return new_empty(like, *shape, **options)
        with tempfile.NamedTemporaryFile(dir=tmp_path) as file:
            return torch.from_file(file.name, True, wanted.numel(), dtype=wanted.dtype).view(wanted.shape)

    def at_the_end(item):
        whole = sparse(item, batch, *item.shape[1:])
        whole[-1] = item[0]
        return whole

    def run_last(executor, *arguments, **constants):
        monkeypatch.setattr(interpreter_builder, "grid_idx", (executor.grid[0] - 1, 0, 0))
        executor.grid = (1,)
        run(executor, *arguments, **constants)

    calls = [*list(small.passes())[:5], small.update("iss", weights=1), *list(small.factors(2))[:4]]
    expected = [getattr(reference, name)(*inputs) for name, *inputs in calls]
    monkeypatch.setattr(GridExecutor, "__call__", run_last)
    monkeypatch.setattr(interpreter_builder, "set_grid_idx", lambda *place: None)
    monkeypatch.setattr(torch.Tensor, "new_empty", sparse)
    for (name, *inputs), last in zip(calls, expected, strict=True):
        with torchbss.use_backend("triton"):
            found = getattr(ops, name)(*[at_the_end(value) if torch.is_tensor(value) else value for value in inputs])
        assert_near(found[-1:], last, name)


def test_every_kernel_builds_with_no_spill_and_no_tensor_core():
    script = [ROOT / "scripts/build_cuda_kernels.py", "--quick", "--architectures", "90", "--channels", "2"]
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    done = subprocess.run([sys.executable, *script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    sources = "".join(path.read_text() for path in (ROOT / "torchbss/kernels/cuda").glob("*.py"))
    assert set(re.findall(r"@kernel\ndef (\w+)", sources)) == set(re.findall(r" (_\w+)", done.stdout))
    assert "fused_activity" in done.stdout


def test_beamformers_run_on_the_simpler_kernels():
    problem = Problem(2, 3, batch=1, bins=2)
    check(("covariance_and_total", problem.X, problem.positive(1, 3, 2, problem.T)))
    check(("souden", problem.hermitian(1, 2, 3).cumsum(2), problem.positive(1, 2)))


@pytest.mark.parametrize(
    "size", [(2, 3, 3, 13, torch.cfloat), (3, 2, 2, 9, torch.cdouble, 1), (5, 3, 1, 7, torch.cdouble, 1)]
)
def test_spatial_mixtures(size):
    torch.manual_seed(0)
    check(*kernel_cases.on_mixtures(*size))


@pytest.mark.parametrize("size", [(2, 2, 9, torch.cfloat), (3, 4, 37, torch.cdouble, 1)])
def test_levels_frames_and_paths(size):
    torch.manual_seed(0)
    real = size[3].to_real()
    check(*kernel_cases.on_levels(*size), *kernel_cases.on_frames(real), *kernel_cases.on_paths(size[2], real))


@pytest.mark.parametrize("size", [1, 2, 6])
def test_assignment(size):
    torch.manual_seed(0)
    check(("assign", torch.cat([torch.randn(34, size, size), torch.full((1, size, size), torch.nan)])))


def test_the_past_and_its_gradients():
    problem = Problem(3, 3, batch=1, bins=2, frames=37)
    X, weights = problem.X, problem.positive(1, 3, 2, 37)
    check(("regress_on_past", X.flip(1), X[:, :, :1].expand_as(X), weights[:, :1, :1], 5, 2, 1e-2))
    steering = ("steer_from_past", problem.W, X.flip(1), X, weights[:, :, :1], 2, 1)
    check(steering, ("subtract_past", X[:, :1], problem.noise(1, 2, 2, 3, 1), X, 3))
    check_gradients(steering, ("prediction_error", X[:, :2, :1], weights[:, :1, :1], 1, 1, 1e-2))
