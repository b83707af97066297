"""The second paper's regression of the drift on the attention and MLP terms."""

import numpy as np
import xarray as xr

from ...errors import TrajectoryError, check_number, check_seed
from ...results.kind import Kind
from ...results.provenance import provenance
from ...results.schema import Array, objects
from ...results.selection import require
from ...stats.independence import group_numbers, require_one_sample, with_group_count
from ...stats.intervals import Spread, by_group, holding, jackknife_parts, ratio, with_bounds
from .decompose import decompose


def drift_regression(run: xr.Dataset, *, test_share: float = 0.3, seed: int = 0) -> xr.Dataset:
    """The paper's check: drift regressed on the attention and MLP step terms, from layer 1.

    Gives the paper's `r2` on a share of held-out prompts, each `coefficient`, and the `intercept`. `cross_fitted_r2`
    holds out every group in turn, and is the more precise; both have its interval. What the regression
    misses is the `switch` term, which `decompose` gives exactly.

    Example:
        >>> r2 = float(tlt.drift_regression(run).r2)
    """
    check_seed(seed)
    check_number("test_share", test_share)
    run = require(run)
    require_one_sample(run)
    terms = decompose(run, "step")
    names = [name for name in terms["component"].values if name.endswith(("attention", "mlp"))]
    drift = run["drift"].values[:, 1:, None]
    columns = np.concatenate([np.ones_like(drift), terms.sel(component=names).values[:, 1:], drift], -1)
    groups = group_numbers(run)
    products = by_group(columns.mT @ columns, groups)
    n_test = round(test_share * len(products))
    if not 0 < n_test < len(products) or drift.shape[1] == 0:
        raise TrajectoryError(
            f"{len(products)} prompt(s) of {drift.shape[1] + 1} layer(s) cannot be split with test_share={test_share}."
        )
    test, train = np.split(np.random.default_rng(seed).permutation(len(products)), [n_test])
    weights = _fit(products[train].sum(0))
    tested = products[test].sum(0)
    r2 = 1 - ratio(_squared_error(tested, weights), _variation(tested))
    cross_fitted = _cross_fitted(products)
    variables = with_bounds("r2", (), holding(r2, cross_fitted)) | with_bounds("cross_fitted_r2", (), cross_fitted)
    variables |= {"coefficient": (("component",), weights[1:]), "intercept": ((), weights[0])}
    attrs = provenance("drift_regression", run, test_share=test_share, seed=seed)
    return with_group_count(xr.Dataset(variables, {"component": objects(names)}, attrs), groups)


# Below, `products` are sums of products of the columns (1, terms, drift), over (..., column, column).


def _fit(products: Array) -> Array:
    return np.asarray(np.linalg.pinv(products[..., :-1, :-1], hermitian=True) @ products[..., :-1, -1:])[..., 0]


def _squared_error(products: Array, weights: Array) -> Array:
    signed = np.concatenate([weights, -np.ones_like(weights[..., :1])], -1)
    return np.asarray(np.einsum("...i,...ij,...j", signed, products, signed)).clip(0)


def _variation(products: Array) -> Array:
    return np.asarray(products[..., -1, -1] - products[..., 0, -1] ** 2 / products[..., 0, 0])


def _cross_fitted(products: Array) -> Array:
    """R² with each group predicted from all others. Its interval is a jackknife of the log of what is unexplained."""
    others = products.sum(0) - products
    errors = _squared_error(products, _fit(others))
    tiny = np.finfo(float).eps
    unexplained = np.log(ratio(errors.sum(), _variation(products.sum(0))).clip(tiny))
    left_out = np.log(ratio(errors.sum() - errors, _variation(others)).clip(tiny))
    estimate, least, most = Spread.of(jackknife_parts(left_out)).around(unexplained)
    return 1 - np.exp(np.minimum([estimate, most, least], 100))


DRIFT_REGRESSION = Kind("drift_regression")
