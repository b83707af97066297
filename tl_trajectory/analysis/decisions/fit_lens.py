"""How well a fitted lens predicts the final distribution on held-out text."""

import numpy as np

from ...results.kind import Kind
from ...results.schema import Array, Variables
from ...stats.intervals import mean_interval, with_bounds

PROBE = (
    "A fitted lens is a probe: it can show what a layer holds before the model uses it, and may not carry over to "
    "other kinds of text."
)


def fit_statistics(kl: Array, plain_kl: Array, groups: Array) -> Variables:
    """From values over (token, layer). The intervals are over the groups of their texts."""
    variables = with_bounds("kl", ("layer",), np.maximum(mean_interval(kl, groups), 0))
    return variables | with_bounds("plain_kl", ("layer",), np.maximum(mean_interval(plain_kl, groups), 0))


LENS_FIT = Kind(
    "lens_fit",
    method="A map from each layer to the last is fitted, and judged on other text.",
    rows=("layer",),
    caveat=lambda result: PROBE,
)
