"""The primitives as vectorised, threaded Numba kernels."""

from torchbss.kernels.cpu.beamforming import souden
from torchbss.kernels.cpu.bins import inverse, steer_backward
from torchbss.kernels.cpu.delays import peak_delays, plane_waves, track_cross
from torchbss.kernels.cpu.factors import nmf
from torchbss.kernels.cpu.floors import follow_floor, onsets, unit_frame
from torchbss.kernels.cpu.framing import cut_frames, overlap_add
from torchbss.kernels.cpu.fusion import generated
from torchbss.kernels.cpu.matching import assign
from torchbss.kernels.cpu.passes import correlate, demix, power, quadratic, weighted_demix
from torchbss.kernels.cpu.past import steer_from_past, subtract_past
from torchbss.kernels.cpu.past_backward import steer_from_past_backward
from torchbss.kernels.cpu.paths import best_path
from torchbss.kernels.cpu.priors import map_update, prior_scores, prior_terms
from torchbss.kernels.cpu.regression import prediction_error, regress_on_past
from torchbss.kernels.cpu.shares import class_priors, onset_shares, seat_merits
from torchbss.kernels.cpu.smoothing import band_means, pooled_variances
from torchbss.kernels.cpu.spatial import cluster, covariance_step, gaussian_filter, gaussian_statistics, loaded_inverse
from torchbss.kernels.cpu.tied import factored_update, pooled_update
from torchbss.kernels.cpu.toeplitz import explained_power
from torchbss.kernels.cpu.tracking import angular_masks, filter_frame, regress_frame, steered_match, track, wiener_rows
from torchbss.kernels.cpu.updates import covariance, covariance_and_total, update
