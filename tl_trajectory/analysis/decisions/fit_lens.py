"""How well a fitted lens predicts the final distribution on held-out text."""

from collections.abc import Iterator

import numpy as np
import xarray as xr

from ...results.kind import Kind
from ...results.schema import Array, Variables
from ...stats.intervals import mean_interval, with_bounds
from ..reporting.finding import Account, Count

PROBE = (
    "A fitted lens is a probe: it can show what a layer holds before the model uses it, and may not carry over to "
    "other kinds of text."
)


def fit_statistics(kl: Array, plain_kl: Array, groups: Array) -> Variables:
    """From values over (token, layer). The intervals are over the groups of their texts."""
    variables = with_bounds("kl", ("layer",), np.maximum(mean_interval(kl, groups), 0))
    return variables | with_bounds("plain_kl", ("layer",), np.maximum(mean_interval(plain_kl, groups), 0))


def _tell(fit: xr.Dataset, account: Account) -> Iterator[str]:
    middle = fit.isel(layer=fit.sizes["layer"] // 2) if "layer" in fit.dims else fit
    layer = f"layer {int(middle['layer'])}"
    text = f"the KL at {layer} is {{kl:.2f}} nats with the fitted lens, and {{plain_kl:.2f}} with the plain one."
    yield from account.told(text, middle, Count(fit.attrs["n_tested"], fit.attrs["n_tested"], "held-out tokens"), layer)


LENS_FIT = Kind(
    "lens_fit",
    method="A map from each layer to the last is fitted, and judged on other text.",
    tell=_tell,
    rows=("layer",),
    caveat=lambda result: PROBE,
)
