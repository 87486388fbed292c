"""Gradients are true, cheap to keep, blind to padding, and finite on bad items."""

import kernel_cases
import pytest
import torch
from layer_cases import (
    AZIMUTHS,
    BINS,
    MICS,
    RATE,
    SPECTRAL,
    assert_near,
    case,
    differentiated,
    every_layer,
    every_spectral,
    loss_of,
    prior,
    spectra,
    waveforms,
)
from live_cases import live_inputs
from torch import nn
from torch.func import functional_call

import torchbss
from torchbss.kernels import ops


def assert_true_gradient(function, value, step=1e-6):
    """A relative test along one direction, then gradcheck, whose absolute tolerance passes a small wrong gradient."""
    value = value.detach().clone().requires_grad_()
    direction = torch.randn(value.shape, dtype=value.dtype, generator=torch.Generator().manual_seed(2))
    slope = (torch.autograd.grad(loss_of(function(value)), value)[0].conj() * direction).real.sum()
    with torch.no_grad():
        rise = loss_of(function(value + step * direction)) - loss_of(function(value - step * direction))
    assert slope.abs() > 1e-6
    assert slope.item() == pytest.approx(rise.item() / (2 * step), rel=2e-3)
    assert torch.autograd.gradcheck(function, value, fast_mode=True, eps=step, atol=1e-4)


def assert_true_parameter_gradients(layer, x, names, step=1e-6):
    parameters = dict(layer.named_parameters())
    assert sorted(parameters) == sorted(names)
    for name, value in parameters.items():
        assert_true_gradient(lambda value, name=name: functional_call(layer, {name: value}, x), value, step)


def filters(*batch):
    torch.manual_seed(3)
    return torch.eye(2) + 0.3 * torch.randn(*batch, BINS, 2, 2, dtype=torch.cdouble)


@every_layer
def test_gradient_to_the_input(name):
    assert_true_gradient(*case(name, double=True), step=1e-9)  # the real bins at both ends bend sharply


def test_a_beamformer_start_amplifies_no_bin_after_few_iterations():
    layer, X = case("map_ica", double=True)
    assert (layer(X).abs().amax((1, 3)) < 5 * X.abs().amax((1, 3))).all()


def test_gradient_with_a_spare_microphone():
    X = torch.cat([spectra(), spectra().roll(1, -1)[:, :1]], 1)
    assert_true_gradient(torchbss.AuxIVA(3, n_sources=2), X)


def test_gradient_through_instantaneous_ica():
    assert_true_gradient(torchbss.ICA(3, "sign"), waveforms(samples=200))


@pytest.mark.parametrize("name", ["network", "own_network"])
def test_gradient_to_a_network(name):
    layer, X = case(name, double=True)
    assert_true_parameter_gradients(layer, X, [f"model.{name}" for name, _ in layer.model.named_parameters()])


@pytest.mark.parametrize("name", ["fdica", "auxiva", "ilrma", "map_ica"])
def test_gradient_to_each_items_first_filters(name):
    layer, X = case(name, double=True)
    assert_true_gradient(lambda start: layer(X, start=start), filters(2))


@pytest.mark.parametrize("name", ["fdica", "map_ica"])
def test_gradient_to_each_items_step_size(name):
    layer, X = case(name, double=True)
    assert_true_gradient(lambda step: layer(X, step_size=step), torch.tensor([0.2, 0.4]).double())


def test_first_filters_and_step_size_as_parameters():
    layer = torchbss.FDICA(3, start=nn.Parameter(filters()), step_size=nn.Parameter(torch.tensor(0.3))).double()
    assert_true_parameter_gradients(layer, spectra(), ["start", "step_size"])


def test_gradient_through_the_scaled_gradient_constraint():
    constraint, x = torchbss.ScaledGradient("tanh", nn.Parameter(torch.tensor(0.3))).double(), waveforms(samples=200)
    W = filters()[:2].real
    assert_true_gradient(lambda x: constraint(W, constraint.gradient(x)), x)
    assert_true_parameter_gradients(constraint, (W, constraint.gradient(x)), ["step_size"])


def faint_prior(**options):
    """Wide enough that several configurations stay likely. A certain posterior has no gradient to its weights."""
    return prior(floor=3.0, spread=30.0, **options).double()


@pytest.mark.parametrize("update", ["scaled_ng", "iss"])
@pytest.mark.parametrize(
    ("learn", "names"),
    [
        ("means", ["mean_offsets"]),
        ("covariances", ["root_offsets"]),
        ("weights", ["weight_offsets", "log_table"]),
        ("azimuths", ["azimuths"]),
        ("mic_positions", ["mic_positions"]),
    ],
)
def test_gradient_to_the_priors_parameters(learn, names, update):
    table = 0.1 + torch.rand(9, 9, generator=torch.Generator().manual_seed(0))
    layer = torchbss.MAPICA(faint_prior(learn=learn, nulls=True, table=table), 3, update)
    assert_true_parameter_gradients(layer, spectra(), [f"prior.{name}" for name in names], step=1e-7)


def for_each_item(field):
    """Two different values of one of the prior's inputs, and the function from them to its numbers."""
    module = faint_prior(nulls=True)
    if field in ("azimuths", "mic_positions"):
        value = torch.tensor(AZIMUTHS if field == "azimuths" else MICS).double()
        return torch.stack([value, 1.2 * value]), lambda value: module(**{field: value})
    value = torch.arange(81.0).view(9, 9).cos().double() if field == "table" else getattr(module(), field)
    other = value.flip(2) if field in ("means", "covariances") else value.flip(-1)
    return torch.stack([value, other]), lambda value: module().replace(**{field: value})


@pytest.mark.parametrize("field", ["means", "covariances", "log_weights", "table", "azimuths", "mic_positions"])
def test_each_item_may_have_its_own_prior(field):
    layer, X, (values, numbers) = torchbss.MAPICA(prior(), 3), spectra(), for_each_item(field)
    assert_true_gradient(lambda value: layer(X, prior=numbers(value)), values, step=1e-7)
    alone = [layer(item, prior=numbers(value)) for item, value in zip(X, values, strict=True)]
    assert_near(layer(X, prior=numbers(values)), torch.stack(alone), 1e-8)


@pytest.mark.parametrize("size", [1.0, 30.0, 1e3])
def test_covariances_stay_positive_definite_after_wild_steps(size):
    layer, X = case("map_ica")
    optimiser = torch.optim.Adam(layer.parameters(), size)
    for _ in range(3):
        optimiser.zero_grad()
        loss_of(layer(X)).backward()
        optimiser.step()
        numbers = layer.prior()
        floor = numbers.floor * numbers.means.abs().square().mean(-1)
        assert (torch.linalg.eigvalsh(numbers.covariances.cdouble())[..., 0] + floor > 0).all()
    assert layer(X).isfinite().all()


def test_a_covariance_root_of_rank_zero_or_one_is_harmless():
    layer, X = case("map_ica")
    for root in (torch.zeros(2, 2), 1e3 * torch.ones(2, 2)):
        layer.prior.root_offsets.data[..., 0] = root - torch.eye(2)
        Y, gradient, shared = differentiated(layer, X)
        assert all(value.isfinite().all() for value in (Y, gradient, *shared))


@every_spectral
def test_backward_iterations_leave_the_values_alone(name):
    X = spectra()
    full, last, as_many = (differentiated(SPECTRAL[name](5, backward_iterations=k).double(), X) for k in (None, 2, 5))
    assert_near(last[0], full[0], 1e-9)
    assert_near(as_many, full, 1e-9)
    assert last[1].isfinite().all()
    assert (last[1] - full[1]).norm() > 1e-4 * full[1].norm()


def test_backward_iterations_give_the_gradient_of_the_last_ones():
    X, step = spectra(), nn.Parameter(torch.tensor(0.3).double())
    whole = torchbss.FDICA(6, "scaled_ng", step_size=step, permutation=None, backward_iterations=2)
    midway = whole.solve(X, history=True).history[:, 4].detach()
    # The scaled gradient forgets the level that `start` changes, but not the nudge that makes its rows independent.
    tail = torchbss.FDICA(2, "scaled_ng", step_size=step, permutation=None, start=midway)
    assert_near(differentiated(whole, X)[2], differentiated(tail, X)[2], 1e-3)


@pytest.mark.parametrize("name", ["fdica", "auxiva"])
def test_a_converged_layer_needs_only_its_last_iterations(name):
    X, options = spectra(frames=200), {"update": "iss"}
    full, last = (differentiated(SPECTRAL[name](150, backward_iterations=k, **options), X)[1] for k in (None, 60))
    assert_near(last, full, 0.02)


def held_bytes(layer, X):
    """All that torch still holds after the forward pass, however it was saved."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        Y = layer(X)
    assert Y.requires_grad
    return sum(event.self_cpu_memory_usage for event in profile.key_averages())


@every_spectral
def test_memory_for_backward_hardly_grows_with_iterations(name):
    bins = BINS if name in ("map_ica", "own_network") else 129
    X = spectra(1, 400, torch.cfloat, bins).requires_grad_()
    few, many = (held_bytes(SPECTRAL[name](n_iter), X) / X.nbytes for n_iter in (2, 12))
    assert 1 < few < 16
    assert (many - few) / 10 < 0.1  # a copy of the power in each iteration would add 0.5


@every_layer
def test_padding_changes_no_value_and_no_gradient(name):
    layer, x = case(name, batch=3, double=True)
    lengths = [x.shape[-1] * 5 // 8 + 1, x.shape[-1], x.shape[-1] // 3]
    x[0, ..., lengths[0] :], x[2, ..., lengths[2] :] = 1e3, torch.nan
    y, gradient, shared = differentiated(layer, x, lengths)
    alone = [differentiated(layer, x[None, item, ..., :length]) for item, length in enumerate(lengths)]
    for item, length in enumerate(lengths):
        assert_near([y[None, item, ..., :length], gradient[None, item, ..., :length]], alone[item][:2], 1e-6)
        assert not y[item, ..., length:].any() and not gradient[item, ..., length:].any()
    assert_near(shared, [sum(parts) for parts in zip(*(found[2] for found in alone), strict=True)], 1e-6)


def test_padding_where_auto_chooses_other_frames_for_each_item():
    layer, x = torchbss.Separator(RATE, n_iter=3), waveforms(samples=6000)
    assert len({layer.recipe.plan(torchbss.Context(RATE, 2, 2, samples)) for samples in (1500, 6000)}) == 2
    y, gradient, _ = differentiated(layer, x, [1500, 6000])
    assert_near([y[:1, :, :1500], gradient[:1, :, :1500]], differentiated(layer, x[:1, :, :1500])[:2], 1e-6)


@every_layer
def test_bad_items_stay_finite_and_leave_the_others_alone(name):
    layer, x = case(name, batch=11, n_iter=10)
    size = x.shape[-1]
    x[1], x[2, 0], x[3, 1], x[4, 1], x[5, ..., : size // 2] = 0, 0, 0, x[4, 0], 0  # silent, dead, doubled, late
    x[6], x[7], x[8] = 1e-12 * x[6], 1e5 * x[7], 1
    y, gradient, shared = differentiated(layer, x, [size] * 9 + [1, 2])
    assert [item for item in range(len(x)) if not y[item].isfinite().all()] == []
    assert [item for item in range(len(x)) if not gradient[item].isfinite().all()] == []
    assert all(value.isfinite().all() for value in shared)
    assert not y[1].any()
    assert_near([y[:1], gradient[:1]], differentiated(layer, x[:1])[:2], 1e-2)


@every_layer
@pytest.mark.parametrize("size", [1, 3])
def test_a_very_short_input_stays_finite(name, size):
    layer, x = case(name, n_iter=10)
    y, gradient, shared = differentiated(layer, x[..., :size])
    assert y.shape[-1] == size
    assert all(value.isfinite().all() for value in (y, gradient, *shared))


@every_layer
def test_a_nan_spoils_only_its_own_item(name):
    layer, x = case(name, batch=3)
    clean = differentiated(layer, x)
    x[1, 0, ..., 5], x[2, 1, ..., 7] = torch.nan, torch.inf
    spoiled = differentiated(layer, x)
    assert not spoiled[0][1].isfinite().all() and not spoiled[0][2].isfinite().all()
    assert_near([value[0] for value in spoiled[:2]], [value[0] for value in clean[:2]], 1e-6)


@pytest.mark.parametrize("name", ["network", "map_ica"])
def test_a_silent_item_adds_nothing_to_a_shared_gradient(name):
    layer, X = case(name, double=True)
    X[1] = 0
    assert_near(differentiated(layer, X)[2], differentiated(layer, X[:1])[2], 1e-8)


@every_spectral
def test_equal_eigenvalues_give_a_finite_gradient(name):
    X = torch.eye(2, dtype=torch.cfloat).repeat(1, 10)[None, :, None].repeat(1, 1, BINS, 1)
    assert differentiated(SPECTRAL[name](5), X)[1].isfinite().all()


def operator_inputs():
    torch.manual_seed(0)
    X, W, frames, steps = (
        spectra(frames=12),
        filters(2),
        torch.full((2,), 12.0).double(),
        torch.full((2,), 0.3).double(),
    )
    weights, basis, activations, shares = (
        0.1 + torch.rand(2, 2, *shape).double() for shape in ((BINS, 12), (BINS, 2), (2, 12), (3,))
    )
    V = torch.stack([W @ W.mH, W.mH @ W], 2)
    gaussians = torch.cat([V, W[:, :, :, None]], -2).permute(0, 2, 3, 4, 1)[:, :, None].repeat(1, 1, 3, 1, 1, 1)
    members = torch.eye(3).repeat(1, 2)[None].double()
    calls = *kernel_cases.on_levels(2, 3, 9, X.dtype), *kernel_cases.on_paths(3, torch.double)
    return {
        **{name: inputs for name, *inputs in (*calls, *kernel_cases.on_frames(torch.double))},
        "demix": (W, X),
        "correlate": (X.flip(-1), X),
        "power": (W, X, False),
        "covariance": (X, weights),
        "quadratic": (V, X, False),
        "weighted_demix": (V, weights, X),
        "inverse": (W,),
        "update": (X, W, weights, frames, None, steps, "", "iss", 0.0, 1),
        "prior_scores": (W, W.flip(0), gaussians),
        "prior_terms": (W, W.flip(0), gaussians, shares),
        "steer_backward": (W, V, W.flip(1), W.flip(0)),
        "sector_backward": (W, gaussians, None, gaussians[:, :, :, 0, 0].real),
        "map_update": (X, W, W.flip(0), gaussians, shares[:, :1], members, frames, steps, "laplace", "iss", 0.0, 1),
        "cluster": (X.mT, V, weights[..., 0].mT, weights.mT, 2),
        "gaussian_statistics": (X.mT, V, weights.mT, X.shape[3]),
        "gaussian_filter": (X.mT, V, weights.mT, W, X.shape[3]),
        "covariance_step": (V, V.flip(0), V.flip(1), 1e-5),
        "loaded_inverse": (V, 0.1, 1e-9),
        "covariance_and_total": (X, weights),
        "souden": (V.cumsum(2), torch.eye(2).long()),
        "assign": (weights[:, :, :3, :3],),
        "regress_on_past": (None, X, weights[:, :1], 2, 1, 0.01),
        "subtract_past": (X.flip(0), V, X, 1),
        "prediction_error": (X, weights[:, :1], 2, 1, 0.01),
        "steer_from_past": (W, X.flip(0), X, weights, 2, 1),
        "steer_from_past_backward": (X.flip(0), X, weights, X.flip(1), 2, 1),
        "pooled_update": (X, W, frames, steps, 2, "laplace", "iss", 1.0, 1),
        "factored_update": (
            X,
            W,
            basis,
            activations,
            shares[..., :2],
            weights[:, :1, :1],
            frames,
            steps,
            0.0,
            "iss",
            0.0,
            1,
        ),
        "explained_power": (V.real[:, :1] * torch.tensor([1.0, 0]).view(2, 1, 1), V.real[:, 1:2]),
        "nmf": (weights, basis, activations, None, 0.0, "basis"),
    } | live_inputs()


@pytest.mark.parametrize("name", [name for name in vars(ops) if hasattr(torch.ops.torchbss, name) and name[0] != "_"])
def test_opcheck(name):
    inputs = [
        value.detach().contiguous().requires_grad_(value.ndim > 1 and value.dtype != torch.long)
        if isinstance(value, torch.Tensor)
        else value
        for value in operator_inputs()[name]
    ]
    checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
    # Symbolic sizes take the compiler many seconds for all but the simple passes, and no separator is compiled.
    is_simple = name in ("demix", "correlate", "power", "covariance", "quadratic", "cut_frames", "overlap_add")
    if name not in live_inputs():  # a stream reads its values, so no compiler sees these
        checks.append(f"test_aot_dispatch_{'dynamic' if is_simple else 'static'}")
    found = torch.library.opcheck(getattr(torch.ops.torchbss, name).default, inputs, test_utils=checks)
    assert set(found.values()) == {"SUCCESS"}
