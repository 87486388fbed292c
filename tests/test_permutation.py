import itertools

import pytest
import torch
from mixtures import room
from scipy.optimize import linear_sum_assignment

import torchbss
from torchbss.kernels import ops
from torchbss.kernels.matching import all_orders


def test_all_orders_are_listed():
    assert all_orders(4, torch.device("cpu")).tolist() == [list(order) for order in itertools.permutations(range(4))]


@pytest.mark.parametrize("backend", ["reference", "numba"])
@pytest.mark.parametrize("n", [1, 2, 5, 6, 9, 16])
def test_assignment_is_scipys(n, backend):
    torch.manual_seed(n)
    scores = torch.randn(50, n, n, dtype=torch.double)
    expected = [linear_sum_assignment(matrix, maximize=True)[1].tolist() for matrix in scores.numpy()]
    with torchbss.use_backend(backend):
        assert ops.assign(scores).tolist() == expected
        assert ops.assign(torch.full((2, 1, n, n), torch.nan)).tolist() == [[list(range(n))]] * 2


@pytest.mark.parametrize(("n", "bins"), [(2, 5), (3, 64), (4, 257), (9, 131)])
def test_shuffled_bins_are_put_back(n, bins):
    torch.manual_seed(bins)
    power = torch.rand(2, n, 1, 300) ** 4 * torch.randn(2, n, bins, 300, dtype=torch.cfloat).abs().square()
    shuffle = torch.rand(2, bins, n).argsort(-1)
    shuffled = power.take_along_dim(shuffle.mT[..., None], 1)
    order = torchbss.CorrelationRepair()(shuffled, torch.randn(2, bins, n, n) + 1j, torch.ones(2, 1, 1, 300))
    sources = shuffle.gather(-1, order)
    assert (sources == sources[:, :1]).all()


@pytest.mark.parametrize(("permutation", "gain"), [("correlation", 10), ("direction", 6), ("both", 10)])
def test_repair_gains_in_a_room(permutation, gain):
    scene = room()
    options = {"method": "fdica", "mic_positions": scene.mic_positions, "n_fft": 2048}
    plain, repaired = (
        scene.scores(torchbss.separate(scene.mixture, 16000, permutation=how, **options))[1]
        for how in (None, permutation)
    )
    assert repaired > plain + gain
