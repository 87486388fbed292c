"""Update rules: pure functions of each bin's small matrices.

``W``, ``(..., M, M)``, is the demixing matrix. ``V`` is ``(..., M, M, M)``, one Hermitian matrix a row, and ``h`` is
``(..., M, M)``, one vector a row. Every rule lowers

    J(W) = sum_n [w_n V_n w_n^H - 2 Re(w_n h_n^H)] - log |det W|^2.
"""

import torch
from torch import Tensor

LOADING = 2e-6  # just above what single precision resolves in a covariance
TINY = 1e-30
EIGENVALUE_GAP = 1e-5  # keeps IP2's eigenvectors defined when its two sources look alike


def abs2(z: Tensor) -> Tensor:
    real, imaginary = z.real, z.imag
    return torch.addcmul(real * real, imaginary, imaginary)


def _identity(W: Tensor) -> Tensor:
    return torch.eye(W.shape[-1], dtype=W.dtype, device=W.device)


def _trace(V: Tensor) -> Tensor:
    return V.diagonal(dim1=-2, dim2=-1).real.sum(-1)[..., None, None]


def _with_row(W: Tensor, n: int, row: Tensor) -> Tensor:
    return torch.cat([W[..., :n, :], row, W[..., n + 1 :, :]], -2)


def _solve(A: Tensor, B: Tensor) -> Tensor:
    return torch.linalg.solve_ex(A, B.expand(*A.shape[:-1], -1)).result


def _positive(value: Tensor) -> Tensor:
    """A quadratic form that rounding may have pushed to zero or below."""
    return value.real.abs() + TINY


def gradient_size(G: Tensor) -> Tensor:
    """``d = sum_ij |g_ij| / M`` (Douglas and Gupta, equation 11), as ``(..., 1, 1)``."""
    return G.abs().sum((-2, -1), keepdim=True) / G.shape[-1] + TINY


def gradient_step(W: Tensor, G: Tensor, step: Tensor | float, exponent: float | None) -> Tensor:
    """Douglas and Gupta's equation 3 or, with ``c = d^-exponent``, equation 13."""
    if exponent is None:
        return W + step * (W - G @ W)
    d = gradient_size(G)
    return d**-exponent * (W + step * (W - G @ W / d))


def iss(W: Tensor, V: Tensor, h: Tensor | None) -> Tensor:
    """Iterative source steering (Scheibler and Ono, 2020): ``W -= v w_k`` for each row k in turn."""
    for k, own in enumerate(_identity(W).real.bool()):
        w = W[..., k : k + 1, :]
        Vw = (V * w.conj()[..., None, :]).sum(-1)
        d = _positive((w * Vw).sum(-1))
        cross = (W * Vw).sum(-1)
        if h is None:
            gain = d.rsqrt()
        else:
            pull = (h * w.conj()).sum(-1)
            cross, gain = cross - pull, (pull.real + (pull.real.square() + 4 * d).sqrt()) / (2 * d)
        W = torch.where(own[:, None], gain[..., None] * w, W - (cross / d)[..., None] * w)
    return W


def ip(W: Tensor, V: Tensor, h: Tensor | None) -> Tensor:
    """Iterative projection (Ono, 2011) on each row, with the linear term of Mitsui et al. (2018)."""
    for n in range(W.shape[-1]):
        a = _solve(W, _identity(W)[:, n : n + 1])
        u = _solve(V[..., n, :, :], a)
        d = _positive(a.mH @ u)
        if h is None:
            column = u * d.rsqrt()
        else:
            centre = _solve(V[..., n, :, :], h[..., n : n + 1, :].mH)
            r = a.mH @ centre + TINY**0.5
            size = abs2(r).sqrt()
            column = centre + u * (r / size) * (2 / (size + (size.square() + 4 * d).sqrt()))
        W = _with_row(W, n, column.mH)
    return W


def ip2(W: Tensor, V: Tensor) -> Tensor:
    """Pairwise iterative projection (Ono, 2018) on each row and the next."""
    M = W.shape[-1]
    for first in range(1 if M == 2 else M):
        pair = (first, (first + 1) % M)
        a = _solve(W, torch.stack([_identity(W)[n] for n in pair], -1))
        P = [_solve(V[..., n, :, :], a) for n in pair]
        Z = [a.mH @ p for p in P]
        for n, p, z, vector in zip(pair, P, Z, _pencil_eigenvectors(*Z), strict=True):
            W = _with_row(W, n, (p @ vector * _positive(vector.mH @ z @ vector).rsqrt()).mH)
    return W


def _pencil_eigenvectors(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Columns v with ``first v = lambda second v`` for 2 x 2 matrices, the larger lambda first."""
    adjugate = _identity(second) - second / _positive(_trace(second))
    p, q, r, s = (adjugate @ (first / _positive(_trace(first)))).flatten(-2).unbind(-1)
    total = _positive(p + s)
    g, q, r = (p - s) / (2 * total), q / total, r / total
    root = ((g * g + q * r).real.abs() + EIGENVALUE_GAP**2).sqrt()
    in_order = (g.real >= 0)[..., None]
    larger = torch.where(in_order, torch.stack([root + g, r], -1), torch.stack([q, root - g], -1))
    smaller = torch.where(in_order, torch.stack([-q, root + g], -1), torch.stack([root - g, -r], -1))
    return larger[..., None], smaller[..., None]


class UpdateRule:
    """One update of each bin's demixing matrix. Subclass it, define :meth:`update`, and pass it as ``update=``.

    Rules lower ``J(W) = sum_n [w_n V_n w_n^H - 2 Re(w_n h_n^H)] - log |det W|^2``. One that is written in torch alone
    runs on any device, on the fused passes over the signal, and autograd differentiates it.

    >>> import torchbss
    >>> class HalfSteering(UpdateRule):
    ...     def update(self, W, V, h, step, exponent):
    ...         return (W + iss(W, V, h)) / 2
    >>> torchbss.AuxIVA(5, HalfSteering())(torch.randn(2, 9, 40, dtype=torch.cfloat)).shape
    torch.Size([2, 9, 40])
    """

    takes_prior = True
    is_gradient = False  # a fixed step, which must be bounded beside a stiff prior
    is_scale_free = True  # so that its start may be brought to unit power

    def update(self, W: Tensor, V: Tensor, h: Tensor | None, step: Tensor, exponent: float) -> Tensor:
        """The next ``W``, ``(batch, freq, M, M)``, from weighted spatial covariances ``V``, ``(batch, freq, M, M, M)``.

        ``h``, shaped like ``W``, is a prior's linear term or None. ``step`` is ``(batch, 1, 1, 1)``, and
        ``exponent`` is the source model's ``scale_exponent``.
        """
        raise NotImplementedError

    @property
    def kernel(self) -> str | None:
        """Its name in the kernels. A subclass has none, so it can never run as its parent."""
        return next((name for name, rule in RULES.items() if type(rule) is type(self)), None)

    def prepared(self, W: Tensor, V: Tensor, prior: Tensor | None, step: Tensor) -> tuple[Tensor, Tensor | None]:
        V, h = V + LOADING * (_trace(V) + 1) * _identity(W), None
        if prior is not None:
            if self.is_gradient:
                reach = step[:, None] * abs2(W).sum((-2, -1))
                prior = prior / (1 + reach[..., None, None, None] * _trace(prior))
            V, h = V + prior[..., :-1, :], prior[..., -1, :]
        return V, h

    def __call__(self, W: Tensor, V: Tensor, prior: Tensor | None, step: Tensor, exponent: float) -> Tensor:
        """``prior`` is ``(batch, freq, M, M + 1, M)``: for each row, a precision to add to ``V``, above its ``h``."""
        return self.update(W, *self.prepared(W, V, prior, step), step[:, None, None, None], exponent)


class ScaledNaturalGradient(UpdateRule):
    is_gradient = True

    def update(self, W: Tensor, V: Tensor, h: Tensor | None, step: Tensor, exponent: float) -> Tensor:
        rows = (W[..., None] * V).sum(-2)
        G = (rows if h is None else rows - h) @ W.mH
        return gradient_step(W, G, step, exponent if self.is_scale_free else None)


class NaturalGradient(ScaledNaturalGradient):
    is_scale_free = False


class IP(UpdateRule):
    def update(self, W: Tensor, V: Tensor, h: Tensor | None, step: Tensor, exponent: float) -> Tensor:
        return ip(W, V, h)


class IP2(UpdateRule):
    takes_prior = False

    def update(self, W: Tensor, V: Tensor, h: Tensor | None, step: Tensor, exponent: float) -> Tensor:
        return ip2(W, V)


class ISS(UpdateRule):
    def update(self, W: Tensor, V: Tensor, h: Tensor | None, step: Tensor, exponent: float) -> Tensor:
        return iss(W, V, h)


RULES = {"scaled_ng": ScaledNaturalGradient(), "ng": NaturalGradient(), "ip": IP(), "ip2": IP2(), "iss": ISS()}
