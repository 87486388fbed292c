"""The primitives as Triton kernels. One that is missing here runs as its specification."""

import sys
from functools import partial

from torchbss.kernels import beamforming, reference
from torchbss.kernels.cuda.bins import inverse, steer_backward
from torchbss.kernels.cuda.choices import assign, best_path
from torchbss.kernels.cuda.factors import nmf
from torchbss.kernels.cuda.framing import cut_frames, overlap_add
from torchbss.kernels.cuda.fusion import generated
from torchbss.kernels.cuda.passes import correlate, demix, power, quadratic, weighted_demix
from torchbss.kernels.cuda.past import (
    prediction_error,
    regress_on_past,
    steer_from_past,
    steer_from_past_backward,
    subtract_past,
)
from torchbss.kernels.cuda.priors import prior_scores, prior_terms, sector_backward
from torchbss.kernels.cuda.smoothing import band_means, pooled_variances
from torchbss.kernels.cuda.spatial import cluster, covariance_step, gaussian_filter, gaussian_statistics, loaded_inverse
from torchbss.kernels.cuda.updates import covariance, update

# These join all bins at every iteration, so one kernel cannot hold the loop. A CUDA graph can.
map_update = partial(reference.iterate_map, prior_scores, prior_terms, update)
pooled_update = partial(reference.iterate_pooled, power, update)
factored_update = partial(reference.iterate_factored, power, nmf, update)
# These are made of the kernels above.
covariance_and_total = partial(beamforming.covariance_and_total_on, sys.modules[__name__])
souden = partial(beamforming.souden_on, sys.modules[__name__])
