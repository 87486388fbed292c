"""The primitives as Triton kernels. One that is missing here runs as its specification."""

import sys
from functools import partial

from torchbss.kernels import beamforming, reference, spatial
from torchbss.kernels.cuda.bins import inverse, steer_backward
from torchbss.kernels.cuda.factors import nmf
from torchbss.kernels.cuda.passes import correlate, demix, power, quadratic, weighted_demix
from torchbss.kernels.cuda.priors import prior_scores, prior_terms
from torchbss.kernels.cuda.updates import covariance, update

# The posterior joins all bins at every iteration, so one kernel cannot hold the loop. A CUDA graph can.
map_update = partial(reference.iterate_map, prior_scores, prior_terms, update)
# These are made of the kernels above.
cluster = partial(spatial.cluster_on, sys.modules[__name__])
gaussian_statistics = partial(spatial.gaussian_statistics_on, sys.modules[__name__])
gaussian_filter = partial(spatial.gaussian_filter_on, sys.modules[__name__])
covariance_step = partial(spatial.covariance_step_on, sys.modules[__name__])
covariance_and_total = partial(beamforming.covariance_and_total_on, sys.modules[__name__])
souden = partial(beamforming.souden_on, sys.modules[__name__])
