"""The backward pass of :func:`~torchbss.kernels.reference.nmf`, whose names these are."""

from torch import Tensor

from torchbss.kernels.fused import fused
from torchbss.kernels.reference import FLOOR


def _mixed(gains: Tensor | None, values: Tensor) -> Tensor:
    """``sum_n gains_mn values_n``, for values ``(B, N, F, T)``."""
    return values if gains is None else (gains[:, None] @ values.transpose(1, 2)).transpose(1, 2)


def _pair_sums(first: Tensor, second: Tensor) -> Tensor:
    return (first.transpose(1, 2) @ second.transpose(1, 2).mT).sum(1)


@fused
def nmf_gradients(
    grad: Tensor, P: Tensor, basis: Tensor, activations: Tensor, gains: Tensor | None, tail: float, wanted: str
) -> list[Tensor]:
    """In ``P``, the basis, the activations and any gains."""
    sources, to_channels = basis @ activations, None if gains is None else gains.mT
    lower = (R := _mixed(to_channels, sources) + FLOOR).reciprocal()
    weights = (R + tail * (P - R)).reciprocal() if tail else lower
    terms = [P * weights * lower, lower]
    direct: dict[str, list[Tensor]] = {"sources": [], "basis": [], "activations": [], "gains": []}
    if wanted == "weights":
        of_weights, of_lower, of_P = grad, 0 * lower, 0 * lower
    else:
        own = [_mixed(gains, term) for term in terms]
        if wanted == "gains":
            above, below = (_pair_sums(sources, term) + FLOOR**2 for term in terms)
        else:
            above, below = (
                (part @ activations.mT if wanted == "basis" else basis.mT @ part) + FLOOR**2 for part in own
            )
        of_sums, of_terms = [(grad / below).contiguous(), (-grad / below * (above / below)).contiguous()], []
        for of_sum, term, part in zip(of_sums, terms, own, strict=True):
            if wanted == "gains":
                of_terms.append(_mixed(of_sum.mT, sources))
                direct["sources"].append(_mixed(of_sum, term))
                continue
            of_part = of_sum @ activations if wanted == "basis" else basis @ of_sum
            of_terms.append(_mixed(to_channels, of_part))
            direct["activations" if wanted == "basis" else "basis"].append(
                of_sum.mT @ part if wanted == "basis" else part @ of_sum.mT
            )
            direct["gains"] += [] if gains is None else [_pair_sums(of_part, term)]
        of_weights, of_lower, of_P = (
            of_terms[0] * P * lower,
            of_terms[1] + of_terms[0] * P * weights,
            of_terms[0] * weights * lower,
        )
    of_blend = -of_weights * weights * weights
    of_R = ((1 - tail) * of_blend - of_lower * lower * lower).contiguous()
    of_sources = sum(direct["sources"], _mixed(gains, of_R))
    found = [
        of_P + tail * of_blend,
        sum(direct["basis"], of_sources @ activations.mT),
        sum(direct["activations"], basis.mT @ of_sources),
    ]
    return found if gains is None else [*found, sum(direct["gains"], _pair_sums(sources, of_R))]
