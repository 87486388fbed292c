"""Pictures of signals, directions and filters.

Each function takes NumPy arrays or tensors and returns a matplotlib ``Figure`` that pyplot knows nothing of: save it
with ``figure.savefig(path)``, or show it in a notebook after ``%matplotlib inline``. Azimuths are in degrees,
counter-clockwise from +x.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from torch import Tensor

from torchbss.geometry import check_azimuths, check_positions, steering_vectors, visible_span
from torchbss.stft import HOPS_PER_FRAME, frequencies, stft

FRAME_SECONDS = 0.032
MAX_ROWS, MAX_COLUMNS = 64, 1500
SPECTROGRAM_RANGE_DB = 70
BEAM_RANGE_DB = 30
AZIMUTH_LABEL = "azimuth (degrees)"


def spectrograms(signals: Any, sample_rate: float, titles: Sequence[str] | None = None) -> Figure:
    """One spectrogram a row of ``signals`` ``(signal, sample)``, on one colour scale.

    >>> spectrograms(torch.randn(2, 8000), 8000, ["left", "right"]).axes[1].get_title("left")
    'right'
    """
    signals = _on_cpu(signals, "signals", "signal", "sample")
    figure = Figure(figsize=(8, 0.6 + 1.6 * len(signals)), layout="constrained")
    _draw_spectrograms(figure, signals, sample_rate, _names(titles, len(signals)))
    return figure


def directions(azimuths: Any, mic_positions: Any = None, *, true_azimuths: Any = None) -> Figure:
    """A compass with a ray for each of ``azimuths`` ``(source,)``, the array in its middle and the truth on its rim.

    >>> len(directions([40, 120], [[0, 0], [0.05, 0]]).axes)
    1
    """
    figure = Figure(figsize=(4, 5), layout="constrained")
    _draw_directions(figure, azimuths, mic_positions, true_azimuths)
    return figure


def timeline(
    segments: Sequence[tuple[int, float, float]], seconds: float | None = None, names: Sequence[str] | None = None
) -> Figure:
    """Who talks when: a row of bars for each source, from turns ``(source, start, end)``.

    >>> [label.get_text() for label in timeline([(0, 1, 4), (1, 3, 6)], names=["Ann", "Bo"]).axes[0].get_yticklabels()]
    ['Ann', 'Bo']
    """
    names = names or _names(None, 1 + max((source for source, _, _ in segments), default=0))
    figure = Figure(figsize=(8, 0.8 + 0.3 * len(names)), layout="constrained")
    _draw_timeline(figure, segments, seconds, names)
    return figure


def overview(
    mixture: Any,
    sources: Any,
    sample_rate: float,
    azimuths: Any = None,
    mic_positions: Any = None,
    *,
    true_azimuths: Any = None,
    title: str = "",
    names: Sequence[str] | None = None,
    segments: Sequence[tuple[int, float, float]] = (),
    seconds: float | None = None,
) -> Figure:
    """Spectrograms of one microphone ``(sample,)`` and of ``sources`` ``(source, sample)``, beside their directions.

    Any ``segments`` are drawn above as a :func:`timeline` of ``seconds``, which may be longer than the signals.

    >>> overview(torch.randn(800), torch.randn(2, 800), 8000, title="take 1").get_suptitle()
    'take 1'
    """
    rows = [_on_cpu(sources, "sources", "source", "sample")] if len(sources) else []
    signals = torch.cat([_on_cpu(mixture, "mixture", "sample"), *rows])
    names = _names(names, len(signals) - 1)
    heights = [0.7 + 0.25 * len(names)] * bool(segments) + [0.9 + 1.5 * len(signals)]
    widths = [8] + [3.4] * (azimuths is not None)
    figure = Figure(figsize=(sum(widths), sum(heights)), layout="constrained")
    figure.suptitle(title, parse_math=False)
    grid = figure.add_gridspec(len(heights), len(widths), width_ratios=widths, height_ratios=heights)
    if segments:
        _draw_timeline(figure.add_subfigure(grid[0, :]), segments, seconds or signals.shape[1] / sample_rate, names)
    _draw_spectrograms(figure.add_subfigure(grid[-1, 0]), signals, sample_rate, ["mixture", *names])
    if azimuths is not None:
        _draw_directions(figure.add_subfigure(grid[-1, 1]), azimuths, mic_positions, true_azimuths, names)
    return figure


def beam_patterns(filters: Any, mic_positions: Any, sample_rate: float, azimuths: Any = None) -> Figure:
    """The gain ``|w a|`` of each row of ``filters`` ``(freq, source, channel)`` for a plane wave from each direction.

    A filter's scale is arbitrary, so each frequency's peak is drawn at 0 dB. Dashed lines mark ``azimuths``.
    A permutation error shows as a null that jumps sideways.

    >>> delay_and_sum = torch.ones(65, 1, 2)
    >>> beam_patterns(delay_and_sum, [[0, 0], [0.05, 0]], 8000).axes[0].get_xlim()
    (np.float64(0.0), np.float64(180.0))
    """
    filters = _on_cpu(filters, "filters", "freq", "source", "channel").to(torch.complex128)
    positions = check_positions(mic_positions, filters.shape[-1]).detach()
    first, width = visible_span(positions)
    angles = torch.linspace(first, first + width, round(width) + 1)
    hertz = frequencies(2 * (len(filters) - 1), sample_rate, filters)
    power = (filters @ steering_vectors(positions, angles, hertz)).abs().square()
    gains = _decibels(power / power.amax(-1, keepdim=True).clamp_min(1e-300), BEAM_RANGE_DB)

    figure = Figure(figsize=(1.2 + 3 * filters.shape[1], 3.2), layout="constrained")
    panels = figure.subplots(1, filters.shape[1], sharey=True, squeeze=False)[0]
    for panel, gain, title in zip(panels, gains.unbind(1), _names(None, len(panels)), strict=True):
        image = _show(panel, gain, (first, first + width), sample_rate, BEAM_RANGE_DB, title)
        panel.set_xlabel(AZIMUTH_LABEL)
        for azimuth in [] if azimuths is None else check_azimuths(azimuths).tolist():
            turn = (azimuth - first) % 360  # a line hears a talker behind it as the mirror image in front
            panel.axvline(first + (turn if turn <= width else 360 - turn), color="c", linestyle="--", linewidth=1)
    panels[0].set_ylabel("kHz")
    figure.colorbar(image, ax=panels, label="gain (dB)")
    return figure


def direction_posterior(posterior: Any, sectors: Any, azimuths: Any = None) -> Figure:
    """Bars of ``posterior`` ``(source, sector)`` over ``sectors`` ``(sector,)``, each sector's middle azimuth.

    Dashed lines mark ``azimuths``.

    >>> figure = direction_posterior([[0.9, 0.1], [0.25, 0.75]], sectors=[45, 135])
    >>> float(figure.axes[1].patches[1].get_height())
    0.75
    """
    posterior = _on_cpu(posterior, "posterior", "source", "sector")
    middles = check_azimuths(sectors).tolist()
    if len(middles) != posterior.shape[1]:
        raise ValueError(f"the posterior has {posterior.shape[1]} sectors, but {len(middles)} azimuths name them")
    width = 0.9 * np.diff(np.unique(middles)).min(initial=180)
    figure = Figure(figsize=(6, 0.6 + 1.3 * len(posterior)), layout="constrained")
    panels = figure.subplots(len(posterior), sharex=True, squeeze=False)[:, 0]
    for source, (panel, title) in enumerate(zip(panels, _names(None, len(panels)), strict=True)):
        panel.bar(middles, posterior[source].tolist(), width, color=f"C{source}")
        panel.set(ylim=(0, 1), ylabel="probability")
        panel.set_title(title, loc="left", fontsize="medium")
        for azimuth in [] if azimuths is None else check_azimuths(azimuths).tolist():
            panel.axvline(azimuth, color="k", linestyle="--", linewidth=1)
    panels[-1].set_xlabel(AZIMUTH_LABEL)
    return figure


def _draw_timeline(
    figure: FigureBase, segments: Sequence[tuple[int, float, float]], seconds: float | None, names: Sequence[str]
) -> None:
    panel = figure.subplots()
    for row in range(len(names)):
        bars = [(start, end - start) for source, start, end in segments if source == row]
        panel.broken_barh(bars, (row - 0.35, 0.7), color=f"C{row}")
    panel.set_yticks(range(len(names)), names, parse_math=False)
    panel.set(xlim=(0, seconds), ylim=(len(names) - 0.5, -0.5), xlabel="time (s)")


def _draw_spectrograms(figure: FigureBase, signals: Tensor, sample_rate: float, titles: Sequence[str]) -> None:
    n_fft = HOPS_PER_FRAME * max(1, round(FRAME_SECONDS * sample_rate / HOPS_PER_FRAME))
    power = torch.stack([_pooled_power(signal, n_fft) for signal in signals])
    levels = _decibels(power / power.max().clamp_min(1e-300), SPECTROGRAM_RANGE_DB)
    panels = figure.subplots(len(signals), sharex=True, squeeze=False)[:, 0]
    for panel, level, title in zip(panels, levels, titles, strict=True):
        image = _show(panel, level, (0, signals.shape[-1] / sample_rate), sample_rate, SPECTROGRAM_RANGE_DB, title)
        panel.set_ylabel("kHz")
    panels[-1].set_xlabel("time (s)")
    figure.colorbar(image, ax=panels, label="level (dB)", aspect=40, pad=0.02)


def _draw_directions(
    figure: FigureBase, azimuths: Any, mic_positions: Any, true_azimuths: Any, names: Sequence[str] | None = None
) -> None:
    compass = figure.add_subplot(projection="polar")
    for source, azimuth in enumerate(_on_cpu(azimuths, "azimuths", "source")[0].tolist()):
        if np.isfinite(azimuth):  # a silent source has no direction
            label = f"{names[source] if names else f'source {source}'}: {azimuth:.0f}°"
            compass.plot(np.radians([azimuth] * 2), [0.3, 0.95], color=f"C{source}", linewidth=3, label=label)
    if true_azimuths is not None:
        truth = np.radians(check_azimuths(true_azimuths).tolist())
        compass.plot(truth, np.ones_like(truth), "k*", markersize=11, label="true direction")
    if mic_positions is not None:
        plane = check_positions(mic_positions).detach().cpu().numpy()[:, :2] @ [1, 1j]
        plane = plane - plane.mean()
        radii = 0.2 * np.abs(plane) / max(np.abs(plane).max(), 1e-9)
        compass.plot(np.angle(plane), radii, "o", color="0.35", markersize=5, label="microphones (not to scale)")
    compass.set(ylim=(0, 1.08), yticks=[])
    if compass.lines:
        legend = figure.legend(handles=compass.lines, loc="outside lower center", frameon=False, fontsize="small")
        for text in legend.get_texts():
            text.set_parse_math(False)


def _show(panel: Axes, levels: Tensor, span: tuple[float, float], sample_rate: float, depth: float, title: str) -> Any:
    """Draw ``levels`` ``(freq, column)`` from ``-depth`` to 0 dB."""
    panel.set_title(title, loc="left", fontsize="medium", parse_math=False)
    extent = (*span, 0, sample_rate / 2000)
    return panel.imshow(levels.numpy(), "magma", origin="lower", aspect="auto", extent=extent, vmin=-depth, vmax=0)


def _pooled_power(signal: Tensor, n_fft: int) -> Tensor:
    """A power spectrogram with no more columns than a screen can show."""
    power = stft(signal.double(), n_fft).abs().square()
    return torch.nn.functional.adaptive_avg_pool1d(power, min(power.shape[-1], MAX_COLUMNS))


def _decibels(power: Tensor, depth: float) -> Tensor:
    return (10 * power.log10()).clamp_min(-depth)


def _names(titles: Sequence[str] | None, count: int) -> Sequence[str]:
    if titles is not None and len(titles) != count:
        raise ValueError(f"{len(titles)} titles were given for {count} signals")
    return [f"source {source}" for source in range(count)] if titles is None else titles


def _on_cpu(values: Any, name: str, *axes: str) -> Tensor:
    """``values`` as a plain tensor with these axes. A vector becomes one row."""
    tensor = values.detach().cpu() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    rows = torch.atleast_2d(tensor)
    if rows.ndim != max(len(axes), 2) or (len(axes) == 1 and len(rows) > 1) or not rows.numel():
        raise ValueError(f"{name} must have shape ({', '.join(axes)}), not {tuple(tensor.shape)}")
    if axes[-1] == "sample" and len(rows) > MAX_ROWS:
        raise ValueError(f"{name} of shape {tuple(tensor.shape)} has over {MAX_ROWS} rows: transpose it?")
    return rows
