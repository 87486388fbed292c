"""Inputs for the live separator's primitives: two items, the second with a dead channel, and an odd number of bins."""

import torch


def live_inputs(dtype=torch.float64, bins=37):
    generator = torch.Generator().manual_seed(0)

    def noise(*shape):
        return torch.randn(2, *shape, generator=generator, dtype=dtype)

    def waves(*shape):
        return torch.view_as_complex(noise(*shape, bins, 2))

    def shares(*shape):
        return (2 * noise(*shape)).sigmoid()

    live, taken = torch.tensor([[[1, 1, 1], [1, 0, 1]], [[1, 1, 1], [1, 1, 0]]], dtype=dtype)
    U, A, roots, reference = waves(3, 2) * live[..., None, None], waves(4, 3), waves(4, 3, 5), torch.tensor([1, 2])
    V = torch.einsum("bnikf,bnjkf->bnijf", roots, roots.conj())
    u, V, weights, level = U[:, :, 0], V.real + V.imag, shares(4, bins), shares(1, bins)
    ages = torch.tensor([0.74, -0.2], dtype=dtype).view(2, 1, 1)  # one stretch ends, and the other has not begun
    curves = noise(4, 3, 64) * live[:, None, :, None]
    curves[0, 3] = curves[0, 3, :1] * torch.tensor([[1], [0.5], [2]])  # a panned mix
    merits = shares(4) * torch.tensor([[1, 1, 1, 9], [1, 1, 1, 0]])
    return {
        "unit_frame": (u, 1),
        "follow_floor": (9 * shares(1, bins), live, level, shares(4, bins), ages, 0.032),
        "onsets": (U, live, level[..., :-5] / 2, shares(1, bins - 5), 3),
        "plane_waves": (noise(4, 3), shares(4, 3), 0.3, bins),
        "track_cross": (U, A, shares(4, 2, bins), waves(4, 3), live, reference, shares(4)),
        "peak_delays": (curves, noise(4, 3), shares(4, 3), 9, 4, 1),
        "class_priors": (shares(3, 1, bins), taken, level, shares(1, bins), shares(3, 1) / 3, 3, 5, 2, 30, 0.2),
        "onset_shares": (shares(4, 2, bins), shares(1, 2, bins), taken, 3),
        "seat_merits": (shares(4, 2), merits, shares(1), 1, 0.064),
        "steered_match": (U, A, V[:, 0], live, 0.01),
        "angular_masks": (u, V, weights, live, 0.01),
        "track": (u, V, weights, 0.5, 0.5 * A[:, :3], A[:, :3] + 0.5 * waves(3, 3), 0.3, 0.5),
        "wiener_rows": (V, weights, level, live, reference, 0.01),
        "filter_frame": (A, u),
        "regress_frame": (u, waves(3), waves(4), waves(3, 4), waves(4, 4) / 6, 1.1, 0.7),
    }
