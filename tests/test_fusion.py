"""Generated kernels against the plain torch that they were traced from, on both back ends."""

import pytest
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_leaves

import torchbss
from torchbss.data import demo_speech
from torchbss.kernels.fused import arange, fused, ranked
from torchbss.kernels.fusion import launches

DEVICES = {"numba": "cpu", "triton": "cuda" if torch.cuda.is_available() else "cpu"}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter computes both sides of a choice


@fused
def arithmetic(x: Tensor, z: Tensor, gain: float) -> tuple[Tensor, ...]:
    size = x.abs() + 0.5
    smooth = size.log10() + size.log2().floor().exp2() + 10 ** (-size) + size**-3 + x.sigmoid() * x.cos() - x.sin()
    chosen = torch.where((x > 0) & ~(x >= 1) | (x < -1), gain * x, x.clamp(-0.5, 0.1).relu())
    turned = (1 - z * z.conj().roll(1, -1)) / size.rsqrt() + torch.complex(z.imag, z.abs())
    return smooth, chosen, turned, (3 * x).long() // 2 + (7 * x).long() % 3, x.isfinite() != (x > 0)


@fused
def reductions(x: Tensor, z: Tensor, gain: float) -> tuple[Tensor, ...]:
    centred = x - x.mean(-1, keepdim=True)
    extremes = centred.amax(1), x.amin((2, 3)), x.argmax(2), x.argmax(-1, keepdim=True)
    counts = (x > gain).any(-1), (x < gain).all(1), (x > 0).cumsum(-1)
    return *extremes, *counts, z.sum(2), x.softmax(1), centred.softmax(-1), z.transpose(1, 2) @ z.transpose(1, 2).mH


@fused
def places(x: Tensor, z: Tensor, gain: float) -> tuple[Tensor, ...]:
    steps = arange(x.shape[-1], x)
    picked = z.take_along_dim((steps * 5 % x.shape[-1])[None, None, None], -1)
    blocks = pad(x, (1, -(x.shape[-1] + 1) % 4), value=gain).unflatten(-1, (-1, 4))
    joined = torch.cat([z[:, :, -1:], x[:, :, ::2]], 2), torch.stack([x[:, 0], x[:, -1]], -1).flatten(1, 2)
    square = (x[:, :, None] * x[:, None]).permute(0, 3, 4, 1, 2).diagonal(dim1=-2, dim2=-1)
    middle = ranked(x, (x > 0).sum(-1, keepdim=True) * 2 // 3)
    return picked, blocks, *joined, square, middle, x.mT.repeat_interleave(2, 2), x[:, :1].expand_as(x)


def inputs(shape, dtype, device="cpu"):
    torch.manual_seed(0)
    x, z = torch.randn(shape, dtype=dtype), torch.randn(*shape[:2], 2 * shape[3], shape[2], dtype=dtype.to_complex())
    return x.to(device), z.to(device).mT[..., 1::2], 1.5


@pytest.mark.parametrize("backend", DEVICES)
@pytest.mark.parametrize("function", [arithmetic, reductions, places])
@pytest.mark.parametrize(("shape", "dtype"), [((2, 2, 11, 19), torch.float), ((1, 9, 3, 10), torch.double)])
def test_a_kernel_gives_what_its_function_does(backend, function, shape, dtype):
    pytest.importorskip(backend)
    given = inputs(shape, dtype, DEVICES[backend])
    with torchbss.use_backend(backend):
        torch.testing.assert_close(function(*given), function.__wrapped__(*given))


@pytest.mark.parametrize("function", [arithmetic, reductions, places])
def test_any_size_runs_on_the_same_code_and_on_any_number_of_threads(function, monkeypatch):
    for shape in [(3, 2, 9, 1100), (2, 2, 130, 37), (1, 2, 1, 1)]:
        given, results = inputs(shape, torch.float), []
        for count in (1, 3):
            monkeypatch.setattr(torch, "get_num_threads", lambda count=count: count)
            with torchbss.use_backend("numba"):
                results.append(function(*given))
        assert all(map(torch.equal, *results))
        torch.testing.assert_close(results[0], function.__wrapped__(*given), atol=1e-3, rtol=1e-5)


def test_a_large_item_takes_a_launch_for_each_level(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("torchbss.kernels.cuda.fusion.FEW_TRIPS", 0)
    given = inputs((2, 2, 11, 19), torch.float, DEVICES["triton"])
    with torchbss.use_backend("triton"):
        torch.testing.assert_close(reductions(*given), reductions.__wrapped__(*given))


@pytest.mark.parametrize("backend", DEVICES)
def test_a_nan_spoils_only_its_own_item_and_no_index(backend):
    pytest.importorskip(backend)
    x, z, gain = inputs((2, 2, 11, 19), torch.float, DEVICES[backend])
    x[0, 1, 4, 9] = torch.nan
    with torchbss.use_backend(backend):
        found = reductions(x, z, gain)
    expected = reductions.__wrapped__(x, z, gain)
    torch.testing.assert_close(found[:2], expected[:2], equal_nan=True)
    torch.testing.assert_close([own[1] for own in tree_leaves(found)], [own[1] for own in tree_leaves(expected)])
    assert 0 <= found[3].min() <= found[3].max() < 19


def test_sizes_that_do_not_fit_raise_as_in_torch_and_gradients_pass():
    x, z, gain = inputs((2, 2, 11, 19), torch.float)
    with pytest.raises(RuntimeError, match="must match"), torchbss.use_backend("numba"):
        arithmetic(x, z[..., 1:], gain)
    arithmetic(x.requires_grad_(), z, gain)[1].sum().backward()
    assert (x.grad[x < -1] == gain).all()


def test_a_branch_on_a_size_or_a_value_is_refused():
    @fused
    def branching(x: Tensor, by_size: bool) -> Tensor:
        return x if (x.shape[-1] % 2 if by_size else x.sum(-1) > 0) else -x

    for by_size in (False, True):
        with pytest.raises(TypeError, match="cannot branch"), torchbss.use_backend("numba"):
            branching(torch.ones(1, 9), by_size)


@pytest.mark.parametrize("is_speech", [True, False])
def test_every_fused_function_of_the_default_runs_as_a_kernel(monkeypatch, is_speech):
    speech = torch.as_tensor(demo_speech(2, seconds=3.1)).float()
    x = (
        speech + 0.7 * speech.flip(0).roll(2, -1)
        if is_speech
        else torch.randn(2, 70001, generator=torch.manual_seed(0))
    )
    plans, plan = [], launches.plan
    monkeypatch.setattr(launches, "plan", lambda *given: plans.append(plan(*given)) or plans[-1])
    torchbss.separate(x, 16000, 2, "blind")
    assert len(plans) > 20
    assert None not in plans
