"""Separate talkers recorded by several microphones. Start with :func:`separate`."""

from importlib import import_module
from typing import Any

# Names load on first use, so that the command's help needs no torch.
_HOMES = {
    "separate": "api",
    "solve": "api",
    "Separation": "pipeline.separation",
    "DemixingLoop": "algorithms.loop",
    "Solution": "algorithms.base",
    "FDICA": "algorithms.presets",
    "AuxIVA": "algorithms.presets",
    "ILRMA": "algorithms.presets",
    "MAPICA": "algorithms.presets",
    "FastMNMF2": "algorithms.fastmnmf",
    "CACGMM": "algorithms.clustering",
    "FullRank": "algorithms.full_rank",
    "Beamformer": "algorithms.beamformer",
    "Separator": "pipeline.separator",
    "Recipe": "pipeline.recipe",
    "Stage": "pipeline.recipe",
    "Estimate": "pipeline.state",
    "Context": "pipeline.state",
    "Refiner": "parts.refiner",
    "CausalRefiner": "parts.causal_refiner",
    "read_rttm": "core.rttm",
    "locate": "api",
    "BeamformerPrior": "parts.priors",
    "SectorGaussians": "parts.priors",
    "CorrelationRepair": "parts.permutation",
    "DirectionRepair": "parts.permutation",
    "Bands": "parts.models",
    "ICA": "algorithms.instantaneous",
    "TimeDomainNG": "algorithms.time_domain",
    "SpatioTemporalFastICA": "algorithms.baselines",
    "Parra": "algorithms.baselines",
    "WPE": "algorithms.dereverberation",
    "TISS": "algorithms.dereverberation",
    "OnlineSeparator": "algorithms.online",
    "OnlineState": "algorithms.online",
    "ScaledGradient": "parts.constraint",
    "UpdateRule": "kernels.rules",
    "SourceModel": "parts.models",
    "Laplace": "parts.models",
    "Gauss": "parts.models",
    "GeneralisedGaussian": "parts.models",
    "Tanh": "parts.models",
    "NMF": "parts.nmf",
    "BandNetwork": "parts.network",
    "Graphed": "pipeline.graphs",
    "use_backend": "kernels.backends",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'torchbss' has no attribute {name!r}")
    return getattr(import_module(f"torchbss.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
