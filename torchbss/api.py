"""One call from a recording to its talkers."""

from typing import Any, Literal

import torch
from torch import Tensor

from torchbss import geometry, stft
from torchbss.core.batches import check_lengths
from torchbss.core.channels import as_waveform, check_finite
from torchbss.parts.directions import DirectionFinder
from torchbss.parts.localisation import talker_places
from torchbss.pipeline.separation import Separation
from torchbss.pipeline.separator import Separator


def separate(
    x: Any,
    sample_rate: float,
    n_sources: int | Literal["auto"] | None = None,
    method: Any = "auto",
    mic_positions: Any = None,
    azimuths: Any = None,
    n_fft: int | None = None,
    *,
    hop: int | None = None,
    reference: int = 0,
    lengths: Any = None,
    device: str | torch.device | None = None,
    dereverberate: bool = False,
    activity: Any = None,
    **options: Any,
) -> Any:
    """Separates ``(..., channel, sample)`` into ``(..., source, sample)``.

    Each output is one source as the reference microphone hears it, at the input's level and exact length, without DC.
    NumPy in gives NumPy out; a tensor keeps its device and its graph. Long recordings are separated in chunks.

    Args:
        x: 2 to 16 channels. Double precision stays double; anything else becomes single.
        sample_rate: In hertz.
        n_sources: 1 to 16, or ``"auto"``: as many as talk, and in a batch silent rows up to the most. By default there
            is a row for each azimuth, or else for each channel: the talkers, what they leave, and silence.
        method: ``"auto"`` or ``"blind"``; ``"cacgmm"``, ``"full_rank"``, or a kind of :class:`~torchbss.Beamformer`;
            ``"fdica"``, ``"map_ica"``, ``"map_ica_paper"``, ``"auxiva"``, ``"ilrma"``,
            ``"fastmnmf2"``, ``"time_domain_ng"``, ``"st_fastica"``, ``"parra"``; or a separator's module, such as
            ``AuxIVA(model=network)``, or a :class:`~torchbss.Recipe`, which then holds its own options.
        mic_positions: ``(channel, 2 or 3)``, in metres. This and ``azimuths`` may have a first axis of items.
        azimuths: Degrees, counter-clockwise from +x. Output i is then the talker at ``azimuths[i]``, and any further
            sources follow.
        n_fft: The frame, a multiple of 4. The default is 256 ms; ``"auto"`` chooses from the duration.
        hop: Samples between those frames, up to half of one. The default is a quarter.
        reference: That microphone's channel. If it is dead, the next live one stands in.
        lengths: Each item's samples, for a padded batch.
        device: Where to compute. The result comes back to the input's device.
        dereverberate: Also remove late reverberation.
        activity: Who talks when, as ``(talker, start, end)`` in seconds or as an RTTM file. It guides the separation,
            and the rows are the talkers in sorted order.
        options: For ``"auto"``, ``model`` is a file that ``torchbss train`` wrote, and ``fine_tune=True`` makes the
            network's weights parameters. Others are for the method's module, such as ``n_iter`` or ``update``.
            With the array known, there are also
            ``prior="beamformers"``, ``start="beamformers"``, and ``permutation="direction"`` or ``"both"``.

    >>> import numpy as np
    >>> from torchbss.data import demo_speech
    >>> mixture = np.array([[1.0, 0.6], [0.5, 1.0]]) @ demo_speech(2, seconds=3)
    >>> separate(mixture, 16000).shape
    (2, 48000)
    """
    settings = {"hop": hop, "reference": reference, "dereverberate": dereverberate, "activity": activity, **options}
    layer = Separator(sample_rate, n_sources, method, mic_positions, azimuths, n_fft, **settings)
    signal = _checked(x, lengths)
    y = layer.to(device or signal.device)(signal, lengths, device=device)
    return y if isinstance(x, Tensor) else y.numpy(force=True)


def solve(x: Any, *arguments: Any, lengths: Any = None, device: Any = None, **options: Any) -> Separation:
    """:func:`separate`, with the same arguments, that returns a :class:`~torchbss.Separation`: more than the sources.

    >>> import numpy as np
    >>> from torchbss.data import demo_speech
    >>> mixture = np.array([[1.0, 0.6], [0.5, 1.0]]) @ demo_speech(2, seconds=3)
    >>> found = solve(mixture, 16000)
    >>> found.images.shape, np.allclose(found.sources.sum(0) + found.background, mixture[0])
    ((2, 2, 48000), True)
    """
    layer, signal = Separator(*arguments, **options), _checked(x, lengths)
    return layer.to(device or signal.device).solve(x, lengths, device=device)


def _checked(x: Any, lengths: Any) -> Tensor:
    signal = as_waveform(x)
    check_finite(
        stft.trimmed(signal.reshape(-1, *signal.shape[-2:]), check_lengths(lengths, signal, signal.shape[:-2]))
    )
    return signal


def locate(mixture: Any, sources: Any, sample_rate: float, mic_positions: Any) -> Any:
    """The azimuth in degrees of each separated source, ``(..., source)``.

    ``mixture`` is ``(..., channel, sample)`` and ``sources`` is what :func:`separate` made of it. A line array cannot
    tell its two sides apart, and reports the side counter-clockwise from its axis: 0 to 180 for a line along x.
    Where an output is too noisy to show a direction, it takes that of a talker whom no other output has claimed.

    >>> import numpy as np
    >>> source = np.random.default_rng(0).normal(size=(1, 8001))
    >>> mixture = np.vstack([source[:, :-1], source[:, 1:]])  # the second microphone hears it a sample earlier
    >>> locate(mixture, mixture[:1], 16000, [[0, 0], [2 * 343 / 16000, 0]]).tolist()
    [60.0]
    """
    x = as_waveform(mixture).detach()
    y = torch.as_tensor(sources).detach().to(x)
    if y.ndim != x.ndim or y.shape[:-2] != x.shape[:-2] or y.shape[-1] != x.shape[-1]:
        raise ValueError(f"sources of shape {tuple(y.shape)} do not fit a mixture of shape {tuple(x.shape)}")
    finder = DirectionFinder(geometry.check_positions(mic_positions, x.shape[-2]), sample_rate).to(x.device)
    places = talker_places(finder, x.reshape(-1, *x.shape[-2:]), y.reshape(-1, *y.shape[-2:]))
    azimuths = finder.azimuths[places].view(y.shape[:-1])
    return azimuths if isinstance(mixture, Tensor) else azimuths.numpy(force=True)
