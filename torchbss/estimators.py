"""ICA as a scikit-learn transformer. It needs the ``sklearn`` extra."""

import warnings
from numbers import Real
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_array, check_is_fitted, check_random_state, check_scalar, validate_data

from torchbss.algorithms.principal import principal_components, strongest_first
from torchbss.algorithms.rotation import TOLERANCE, independent_rotation
from torchbss.core.options import optional_count, whole_number

DTYPES = [np.float64, np.float32]


class ICA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """The default of :class:`torchbss.ICA` on real ``(sample, feature)``, with the attributes of ``FastICA``.

    Sources have unit variance and come strongest first. There are ``n_components`` of them, or as many as the data's
    rank if that is lower. ``random_state`` picks the start.

    >>> rng = np.random.default_rng(0)
    >>> X = rng.laplace(size=(2000, 2)) @ rng.normal(size=(2, 5))
    >>> ICA().fit_transform(X).shape
    (2000, 2)
    """

    def __init__(
        self, n_components: int | None = None, *, max_iter: int = 150, tol: float = TOLERANCE, random_state: Any = 0
    ) -> None:
        self.n_components, self.max_iter, self.tol, self.random_state = n_components, max_iter, tol, random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        X = validate_data(self, X, dtype=DTYPES, ensure_min_samples=2)
        n_iter, count = whole_number("max_iter", self.max_iter, 1), optional_count("n_components", self.n_components)
        check_scalar(self.tol, "tol", Real, min_val=0)
        if count and count > X.shape[1]:
            raise ValueError(f"n_components={count} is more than n_features={X.shape[1]}")
        centred, mean, covariance, whitener = principal_components(torch.from_numpy(X.T.copy()), count)
        if not len(whitener):
            raise ValueError("every feature is constant")
        seed = check_random_state(self.random_state).randint(2**31 - 1)
        history, converged = independent_rotation(whitener @ centred, n_iter, self.tol, seed)
        if not converged:
            advice = "raise max_iter, or lower n_components if several sources are Gaussian"
            warnings.warn(f"ICA did not converge in {n_iter} iterations: {advice}", ConvergenceWarning, stacklevel=2)
        found = *strongest_first(history[-1], whitener, covariance), mean[:, 0], whitener
        self.components_, self.mixing_, self.mean_, self.whitening_ = (part.numpy().astype(X.dtype) for part in found)
        self.n_iter_, self._n_features_out = max(len(history) - 1, 1), len(whitener)
        return self

    def transform(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return (validate_data(self, X, dtype=DTYPES, reset=False) - self.mean_) @ self.components_.T

    def inverse_transform(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return check_array(X, dtype=DTYPES) @ self.mixing_.T + self.mean_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
