"""The probe's logistic regression, on features that may be too large to hold at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import blas, lapack, solve_triangular
from scipy.special import softmax

from ...results.schema import Array
from ..geometry.states import squares
from ..limits import require_memory


@dataclass(frozen=True)
class Linear:
    """A probe as one linear map from updates over (prompt, layer, axis) to class logits."""

    weight: Array
    intercept: Array

    def probabilities(self, layers: Sequence[Array] | Iterator[Array]) -> Array:
        """Over (prompt, class), from each layer's values over (prompt, axis)."""
        logits = sum(values @ weight.T for values, weight in zip(layers, self.weight.swapaxes(0, 1), strict=True))
        return np.asarray(softmax(logits + self.intercept, axis=1))


def _is_wide(n_prompts: int, n_layers: int, width: int) -> bool:
    return 2 * n_prompts < (n_layers + 1) * width


def require_room(n_prompts: int, n_layers: int, width: int) -> None:
    """Refuse a regression that is too large in either form."""
    n_columns = n_prompts if _is_wide(n_prompts, n_layers, width) else (n_layers + 1) * width
    require_memory(
        8 * n_prompts * (2 * n_columns + 5 * width),
        f"A probe on {n_prompts:,} prompts and {n_layers} updates of {width - 1:,} numbers",
        "Use a sample of the prompts, as balanced_subset gives, or a smaller k.",
    )


class Design:
    """The features of training prompts: each update and their sum, centred, each scaled by one number.

    One number, not one a coordinate, keeps the probe the same under any rotation, and so the same
    as on vocabulary-sized updates. For that reason too, features that outnumber the prompts can be
    rotated into the prompts' span, which changes nothing, and needs only one layer at a time.
    """

    def __init__(self, layers: Sequence[Array], depth: int, rows: Array) -> None:
        self.layers = layers
        self.depth = depth
        self.rows = rows
        self.pivots: Array | None = None
        width = layers[0].shape[1]
        if _is_wide(len(rows), depth, width):
            self.features, self.pivots = self._in_their_span()
            return
        self.features = np.empty((len(rows), (depth + 1) * width))
        for number, (block, _, _) in enumerate(self._blocks()):
            self.features[:, number * width : (number + 1) * width] = block

    def _blocks(self) -> Iterator[tuple[Array, Array, float]]:
        """Each standardised block, with the mean and the scale that made it so."""
        total = 0.0
        for layer in range(self.depth + 1):
            block = np.asarray(self.layers[layer][self.rows] if layer < self.depth else total, float)
            total = total + block
            mean = block.mean(0)
            block -= mean
            scale = float(np.sqrt(squares(block).mean())) or 1.0
            block /= scale
            yield block, mean, scale

    def _in_their_span(self) -> tuple[Array, Array]:
        """Features with the same products, by a pivoted Cholesky factorisation, and the rows that span them."""
        gram = np.zeros((len(self.rows),) * 2, order="F")
        for block, _, _ in self._blocks():
            gram = blas.dsyrk(1.0, block.T, beta=1.0, c=gram, trans=1, lower=1, overwrite_c=1)
        tolerance = 1e-12 * gram.diagonal().max()
        factor, pivots, rank, _ = lapack.dpstrf(gram, tol=tolerance, lower=1, overwrite_a=1)
        # Only the lower triangle was ever written. Features that do not vary at all keep one column of zeros.
        return factor[np.argsort(pivots), : max(rank, 1)], pivots[:rank] - 1

    def fit(self, labelings: Sequence[Array], strength: float) -> list[Linear]:
        """L2-regularised logistic regression on each labelling, folded into a map on the raw updates."""
        from sklearn.linear_model import LogisticRegression  # slow to import

        models = [LogisticRegression(C=strength, max_iter=5000, tol=1e-6).fit(self.features, y) for y in labelings]
        coefficients = np.concatenate([model.coef_ for model in models])
        intercept = np.concatenate([model.intercept_ for model in models])
        if self.pivots is not None and len(self.pivots):
            coefficients = solve_triangular(self.features[self.pivots], coefficients.T, trans="T", lower=True).T
        weights = []
        for number, (block, mean, scale) in enumerate(self._blocks()):
            if self.pivots is None:
                weight = coefficients[:, number * len(mean) : (number + 1) * len(mean)] / scale
            else:
                weight = coefficients[:, : len(self.pivots)] @ block[self.pivots] / scale
            intercept = intercept - weight @ mean
            weights.append(weight)
        folded = np.stack(weights[:-1], 1) + weights[-1][:, None]
        return list(map(_with_every_class, np.split(folded, len(models)), np.split(intercept, len(models))))


def _with_every_class(weight: Array, intercept: Array) -> Linear:
    """Two classes have one logit, against 0."""
    if len(weight) > 1:
        return Linear(weight, intercept)
    return Linear(np.concatenate([0 * weight, weight]), np.r_[0, intercept])
