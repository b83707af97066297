"""Runs from traces that were made elsewhere."""

import numpy as np
import pandas as pd
import xarray as xr

from ...errors import TrajectoryError, listing
from ...results.doubts import keeps_doubts
from ...results.provenance import provenance
from ...results.schema import Variables, column, metadata_name, objects, with_variables
from .contest import path_variables

NUMBERS = ["margin", "attention", "mlp"]


@keeps_doubts
def from_table(frame: pd.DataFrame, *, answer: str | None = None) -> xr.Dataset:
    """A run of one model from a table with a row for each prompt and layer.

    It needs the columns ``prompt``, ``layer`` (from 0), ``margin``, and the ``attention`` and ``mlp``
    terms of that row's block. Other columns become metadata. Prompts keep the table's order. Drift
    at layer 0 is unknown, and `switch` is whatever the two terms leave of the drift.

    `answer` names the column of each prompt's correct label, against which `summary` checks the regimes. By default it
    is ``answer``, or ``correct_key`` as in the paper's released tables.

    Example:
        >>> import pandas as pd
        >>> table = pd.DataFrame({"prompt": "q", "layer": [0, 1], "margin": [0, 2], "attention": 1.5, "mlp": 0.5})
        >>> tlt.regimes(tlt.from_table(table)).item()
        'unstable_correct'
    """
    if missing := [name for name in ("prompt", "layer", *NUMBERS, answer) if name and name not in frame]:
        raise TrajectoryError(f"The table lacks the column {listing(missing)}. It has: {listing(frame.columns, 20)}.")
    if frame.empty or frame["prompt"].isna().any():
        raise TrajectoryError("The table is empty, or has rows without a prompt.")
    row, ids = pd.factorize(frame["prompt"].astype(str))
    numbers = frame[["layer", *NUMBERS]].apply(pd.to_numeric, errors="coerce").to_numpy(float)
    if (bad := ~np.isfinite(numbers).all(1)).any():
        raise TrajectoryError(
            f"The table has a missing or non-numeric value for prompt {listing(ids[np.unique(row[bad])])}."
        )
    order = np.lexsort((numbers[:, 0], row))
    n_layers = int(numbers[:, 0].max()) + 1
    uneven = np.bincount(row) != n_layers
    if not uneven.any():
        layers = numbers[order, 0].reshape(-1, n_layers)
        uneven = (layers != np.arange(n_layers)).any(1)
    if uneven.any():
        raise TrajectoryError(
            f"Prompt {listing(ids[uneven])} does not have each of the layers 0 to {n_layers - 1} once. "
            "Give one model's rows at a time."
        )
    margin, attention, mlp = numbers[order, 1:].T.reshape(3, -1, n_layers)
    variables: Variables = path_variables(margin, np.full((len(ids), 1), np.nan))
    terms = np.stack([attention, mlp, variables["drift"][1] - attention - mlp], -1)
    variables |= {"table_term": (("prompt", "layer", "component"), terms), "correct": (("prompt",), margin[:, -1] > 0)}
    fields = [name for name in frame if name not in ("prompt", "layer", *NUMBERS)]
    stored = []
    for field in fields:
        values = column(frame[field].iloc[order].tolist()).reshape(-1, n_layers)
        constant = ((values == values[:, :1]) | (pd.isna(values) & pd.isna(values[:, :1]))).all()
        stored.append(metadata_name(str(field), map(str, fields)))
        variables[stored[-1]] = (("prompt",), values[:, 0]) if constant else (("prompt", "layer"), values)
    coords = {
        "prompt": objects(ids),
        "layer": np.arange(n_layers),
        "component": objects(["attention", "mlp", "switch"]),
    }
    attrs = provenance("run", model="from_table", n_layers=n_layers, competitor="strongest", metadata=stored)
    answer = answer or next((name for name in ("answer", "correct_key") if name in fields), None)
    if answer in fields:
        attrs["answer_field"] = stored[fields.index(answer)]
    return with_variables(xr.Dataset(coords=coords, attrs=attrs), variables)
