"""What a stream's level tells: which channels are alive, and how loud the steady noise is."""

from typing import NamedTuple

from torch import Tensor

from torchbss.kernels import ops

STRETCHES, SETTLING = 4, 0.25  # that hold a minimum; the seconds before the first of them


class Levels(NamedTuple):
    smooth: Tensor  # (B, 1, F): the recent power
    minima: Tensor  # (B, stretch, F): its least value in each of the last few stretches
    age: Tensor  # (B, 1, 1): seconds of sound in the newest stretch, negative while the first settles

    @staticmethod
    def start(like: Tensor, batch: int, bins: int) -> "Levels":
        return Levels(
            like.new_zeros(batch, 1, bins),
            like.new_zeros(batch, STRETCHES, bins),
            like.new_full((batch, 1, 1), -SETTLING),
        )


class Frame(NamedTuple):
    """One frame, with its direction apart from its level."""

    unit: Tensor  # (B, M, F): of length one in each bin, and zero in a dead channel
    power: Tensor  # (B, 1, F), summed over channels
    emphasis: Tensor  # (B, 1, F): how much a point counts, which grows slowly with its power
    live: Tensor  # (B, M): one or zero
    reference: Tensor  # (B,): a live channel
    floor: Tensor  # (B, 1, F): the noise's power
    above: Tensor  # (B, 1, F): how likely each point is to hold more than noise


def measure(x: Tensor, levels: Levels, reference: int, seconds: float) -> tuple[Frame, Levels]:
    """Reads spectra ``(B, M, F)`` that come ``seconds`` after the last ones.

    The floor is a minimum over a few stretches, so no knock or dropout outlasts them.
    """
    unit, power, emphasis, live, channel = ops.unit_frame(x, reference)
    floor, above, *later = ops.follow_floor(power, live, *levels, seconds)
    return Frame(unit, power, emphasis, live, channel, floor, above), Levels(*later)
