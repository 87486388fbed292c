"""The primitives as Triton kernels. One that is missing here runs as its specification."""

from functools import partial

from torchbss.kernels import reference
from torchbss.kernels.cuda.bins import inverse, steer_backward
from torchbss.kernels.cuda.factors import nmf
from torchbss.kernels.cuda.passes import correlate, demix, power, quadratic, weighted_demix
from torchbss.kernels.cuda.priors import prior_scores, prior_terms
from torchbss.kernels.cuda.updates import covariance, update

# The posterior joins all bins at every iteration, so one kernel cannot hold the loop. A CUDA graph can.
map_update = partial(reference.iterate_map, prior_scores, prior_terms, update)
