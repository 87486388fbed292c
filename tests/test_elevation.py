import numpy as np
import pytest
import torch

import torchbss
from torchbss import geometry
from torchbss.data import SPEECH_RATE, demo_speech


@pytest.mark.parametrize("elevation", [-40, 55])
def test_an_array_that_is_not_flat_finds_talkers_above_and_below_it(elevation):
    mics = 0.024 * torch.tensor([[1.0, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])
    leads = geometry.lead_times(mics, torch.tensor([20.0, 160]), elevation)
    speech = torch.as_tensor(demo_speech(2, 2)).float()
    paths = geometry.phasors(leads, torch.fft.rfftfreq(speech.shape[1], 1 / SPEECH_RATE))
    x = torch.fft.irfft(torch.einsum("fmn,nf->mf", paths, torch.fft.rfft(speech)))
    np.testing.assert_allclose(torchbss.locate(x, speech, SPEECH_RATE, mics), [20, 160], atol=4)
