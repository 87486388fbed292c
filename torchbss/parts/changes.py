"""Finds the stretch in which a channel's gain or delay differs, and undoes the difference.

Microphones that are near each other hear almost the same, so half a decibel that is left over ruins a separation. The
correction ``D`` is therefore the likeliest under the other frames' covariance ``C``, at any level of a frame:

    min_D  sum_tf  M log(x^H D^H C_f^-1 D x) - 2 log |det D|
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchbss.kernels.rules import abs2
from torchbss.parts.level_symptoms import LONG, TINY, median
from torchbss.parts.pair_symptoms import FEWEST_FRAMES, echoes
from torchbss.parts.symptoms import Symptoms

SAME_GAIN, SAME_DELAY = 0.15, 0.1  # dB; samples
SAME_TALKERS = 0.55
SHOWS_IN_BANDS = 1.5  # dB; a smaller step is lost in the talkers' own differences of level


@dataclass(frozen=True)
class Correction:
    """Of some ``channels`` between two samples: a gain in dB, and an advance in samples."""

    channels: tuple[int, ...]
    start: int
    stop: int
    gain: float = 0.0
    advance: float = 0.0

    def __call__(self, x: Tensor) -> Tensor:
        """On ``(..., channel, sample)``."""
        rows, whole, size = list(x.unbind(-2)), round(self.advance), x.shape[-1]
        for channel in self.channels:
            moved = pad(own := rows[channel], (-whole, whole))
            if part := self.advance - whole:
                turns = 2j * math.pi * part * torch.fft.rfftfreq(2 * size, device=x.device, dtype=x.dtype)
                moved = torch.fft.irfft(torch.fft.rfft(moved, 2 * size) * turns.exp())[..., :size]
            inside = 10 ** (self.gain / 20) * moved[..., self.start : self.stop]
            rows[channel] = torch.cat([own[..., : self.start], inside, own[..., self.stop :]], -1)
        return torch.stack(rows, -2)

    def later(self, samples: int) -> "Correction":
        return replace(self, start=max(self.start + samples, 0), stop=max(self.stop + samples, 0))

    def inverse(self) -> "Correction":
        return replace(self, gain=-self.gain, advance=-self.advance)

    def sparing(self, reference: int, n_channels: int) -> "Correction":
        """The same difference between the channels, with the reference left as it is."""
        if reference not in self.channels:
            return self
        others = tuple(channel for channel in range(n_channels) if channel not in self.channels)
        return replace(self.inverse(), channels=others)


def find_change(symptoms: Symptoms) -> Correction | None:
    """The clearest change in a batch of one."""
    for _ in range(2):
        is_slip = bool(symptoms.slips[0].max() > 1)
        is_slight = not is_slip and bool(symptoms.steps[0].max() <= 1)
        steps = symptoms.slight_steps if is_slight else symptoms.steps
        evidence, sizes = (values[0] for values in (symptoms.slips if is_slip else steps))
        channel, window = divmod(int(evidence.argmax()), evidence.shape[1])
        if evidence[channel, window] <= 1:
            return None
        live, changed = symptoms.long.paired[0].sum(-1) >= 2 * FEWEST_FRAMES, evidence[:, window] > 0.6
        if is_slight:  # it shows in every channel, and the one that changed explains it best
            channel = int((sizes[:, window].nan_to_num().square() * symptoms.gains[1][0].sum(-1)).argmax())
            changed = torch.arange(len(live)) == channel
        if 2 * changed.sum() <= live.sum():
            break
        symptoms = replace(symptoms, anchor=channel)  # most differ from the anchor, so it is the one that changed

    if is_slight and channel == symptoms.anchor:
        symptoms = replace(symptoms, anchor=int((live & ~changed).byte().argmax()))
    paired, inside = symptoms.long.paired[0, channel], symptoms.long.windows[0, channel, window]
    ratios, size = (symptoms.gains[0] if is_slight else symptoms.long.ratios)[0, channel], float(sizes[channel, window])
    if is_slip:
        phases = symptoms.phases[0, channel]
        template = torch.fft.rfft(echoes(phases[paired & ~inside].sum(0)))
        scores = (phases @ (template.conj() * ((2j * math.pi * size * symptoms.hertz).exp() - 1))).real
    else:
        scores = ((ratios - median(ratios, paired & ~inside)) / size - 0.5).clamp(-0.5, 0.5)
    first, last = _best_stretch(scores * paired)
    places = paired.nonzero()[:, 0].tolist()
    from_start, to_end, advance = first <= places[2], last > places[-3], size * symptoms.sample_rate * is_slip
    if from_start:  # it is the rest that has changed
        first, last, advance = last, len(paired), -advance
    inside = torch.zeros_like(paired)
    inside[first : len(paired) if to_end else last] = True
    if min((inside & paired).sum(), (paired & ~inside).sum()) < FEWEST_FRAMES / 2:
        return None
    shows_in_bands = not is_slip and (not is_slight or abs(size) > SHOWS_IN_BANDS)
    if shows_in_bands and not _is_flat(symptoms, channel, inside & paired, paired & ~inside):
        return None

    if not _is_same_talkers(symptoms, channel, inside & paired, paired & ~inside, advance / symptoms.sample_rate):
        return None

    frame = symptoms.frames(LONG).shape[-1]
    gain = float(median(ratios, paired & ~inside) - median(ratios, paired & inside))
    stop = symptoms.x.shape[-1] if from_start or to_end else last * frame
    rough = Correction((channel,), first * frame, stop, gain, round(advance))
    steady = (live & ~changed & (symptoms.long.sounding[0, :, paired].float().mean(-1) > 0.9)).nonzero()[:, 0].tolist()
    return _refined(symptoms, rough, sorted({*steady, symptoms.anchor} - {channel}), inside, is_slip)


def _best_stretch(scores: Tensor) -> tuple[int, int]:
    sums = pad(scores.cumsum(0), (1, 0))
    lowest, places = sums.cummin(0)
    stop = int((sums - lowest).argmax())
    return int(places[stop]), stop


def _is_flat(symptoms: Symptoms, channel: int, inside: Tensor, outside: Tensor) -> bool:
    """A gain is the same in every band, and the difference between two talkers' paths is not."""
    ratios = (symptoms.long.bands[0, channel] - symptoms.long.bands[0, symptoms.anchor]).T
    steps = median(ratios, inside) - median(ratios, outside)
    return bool((steps - steps.median()).abs().median() < 0.3 * steps.median().abs())


def _is_same_talkers(symptoms: Symptoms, channel: int, inside: Tensor, outside: Tensor, delay: float) -> bool:
    """Two talkers at one distance share their first echoes, but far fewer than two halves of one side do."""
    phases = symptoms.phases[0, channel]
    sides = phases[inside] * (2j * math.pi * delay * symptoms.hertz).exp(), phases[outside]

    def likeness(first: Tensor, second: Tensor) -> float:
        return float(torch.cosine_similarity(echoes(first.sum(0)), echoes(second.sum(0)), 0))

    halves = [max(likeness(side[::2], side[1::2]), 0) for side in sides]
    return likeness(*sides) > SAME_TALKERS * math.sqrt(math.prod(2 * half / (1 + half) for half in halves))


def _refined(symptoms: Symptoms, rough: Correction, steady: list[int], inside: Tensor, is_slip: bool) -> Correction:
    rows = [*rough.channels, *steady]
    near = replace(symptoms, x=rough(symptoms.x[0])[None])
    X, valid = near.spectra[0, rows].permute(1, 2, 0), near.long.sounding[0, rows].all(0)
    X = X * (abs2(X).sum(-1, keepdim=True) + TINY).rsqrt()
    inner = inside & inside.roll(1) & inside.roll(-1)
    outer = ~(inside | inside.roll(1) | inside.roll(-1))
    C = torch.einsum("tfm,tfn->fmn", X[valid & outer], X[valid & outer].conj())
    P = torch.linalg.inv(C + (1e-4 * (valid & outer).sum() + TINY) * torch.eye(len(rows)))

    own, rest = X[valid & inner][..., 0], X[valid & inner][..., 1:]
    fixed = torch.einsum("tfm,fmn,tfn->tf", rest.conj(), P[:, 1:, 1:], rest).real
    square, cross = abs2(own) * P[:, 0, 0].real, own * (rest.conj() * P[:, 1:, 0]).sum(-1)
    turns = 2j * math.pi * symptoms.hertz / symptoms.sample_rate

    def costs(gain: float, advance: float) -> Tensor:
        g = 10 ** (gain / 20)
        distance = fixed + g * g * square + 2 * g * (cross * (turns * advance).exp()).real
        return len(rows) * distance.clamp_min(TINY).log().mean(0) - 2 * math.log(g)

    # Where the others predict the channel badly, a change of the noise would pass for one of gain.
    telling = (P[:, 0, 0] * C[:, 0, 0]).real.topk(len(P) // 8).indices
    gain = advance = 0.0
    for step in (0.5**k for k in range(8)):
        advance = min((advance + k * step * is_slip for k in (0, -1, 1)), key=lambda own: float(costs(gain, own).sum()))
        gain = min((gain + k * step / 3 for k in (0, -1, 1)), key=lambda own: float(costs(own, advance)[telling].sum()))
    gain, advance = gain + rough.gain, advance + rough.advance
    advance = round(advance) if abs(advance - round(advance)) < SAME_DELAY else advance
    found = replace(rough, gain=0.0 if abs(gain) < SAME_GAIN else gain, advance=advance)

    before, length = symptoms.x[0], symptoms.x.shape[-1]
    after = replace(found, start=0, stop=length)(before)
    start = _best_cut(before[rows], after[rows], found.start, P, symptoms)
    stop = length if found.stop == length else _best_cut(after[rows], before[rows], found.stop, P, symptoms)
    return replace(found, start=start, stop=max(start, stop))


def _best_cut(before: Tensor, after: Tensor, near: int, P: Tensor, symptoms: Symptoms) -> int:
    """Where to go from one signal to the other, by the distance of the frames around the cut."""
    frame = symptoms.frames(LONG).shape[-1]
    before, after = (pad(x, (3 * frame, 3 * frame))[:, near : near + 6 * frame] for x in (before, after))
    cuts = torch.arange(frame, 5 * frame + 1, frame // 16)
    spliced = torch.where(torch.arange(6 * frame) < cuts[:, None, None], before, after)
    X = torch.fft.rfft(spliced.unfold(-1, frame, frame // 4) * torch.hann_window(frame))[..., : len(P)]
    X = X.permute(3, 1, 0, 2).flatten(2)
    distance = ((P @ X) * X.conj()).real.sum(1).clamp_min(TINY).log().mean(0).view(len(cuts), -1).sum(-1)
    volume = (abs2(X).sum(0) + TINY).log().mean(0).view(len(cuts), -1).sum(-1)
    return max(0, near - 3 * frame + int(cuts[(distance - volume).argmin()]))
