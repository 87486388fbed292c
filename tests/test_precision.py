"""A separation runs in full precision whatever the process has set, and leaves those settings as they were."""

from types import SimpleNamespace

import pytest
import torch

import torchbss
from torchbss.core.precision import full_precision

backends = torch.backends
SETTINGS = {
    "cpu": [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn],
    "cuda": [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn],
}


def in_force(*kinds):
    return [setting.fp32_precision for kind in kinds for setting in SETTINGS[kind]]


def on(kind):
    return full_precision(SimpleNamespace(is_meta=False, device=torch.device(kind)))


@pytest.fixture(params=["default", "older", "newer", "every"])
def coarse(request):
    """Each of the ways to ask torch for coarse products."""
    if request.param == "older":
        torch.set_float32_matmul_precision("medium")
    elif request.param == "newer":
        backends.cuda.matmul.fp32_precision, backends.mkldnn.conv.fp32_precision = "tf32", "bf16"
    elif request.param == "every":
        backends.fp32_precision = "tf32"
    yield
    assert request.param != "older" or torch.get_float32_matmul_precision() == "medium"
    torch.set_float32_matmul_precision("highest")
    for setting in (backends, backends.cuda.matmul, *SETTINGS["cpu"]):
        setting.fp32_precision = "none"


@pytest.mark.parametrize("kind", SETTINGS)
def test_the_guard_holds_until_its_last_user_leaves_even_by_an_error(kind, coarse):
    before, first, second = in_force(*SETTINGS), on(kind), on(kind)
    first.__enter__()
    with pytest.raises(KeyError), second:
        first.__exit__(None, None, None)  # as another thread would
        assert set(in_force(kind)) <= {"ieee", "none"}
        raise KeyError
    assert in_force(*SETTINGS) == before


def test_a_stage_runs_under_the_guard(coarse):
    seen = []

    class Look(torch.nn.Module):
        def forward(self, estimate, context):
            seen.extend(in_force("cpu"))
            return estimate

    torchbss.separate(torch.randn(2, 500), 8000, method=torchbss.Recipe({"look": Look()}))
    assert len(seen) == 3
    assert set(seen) <= {"ieee", "none"}
