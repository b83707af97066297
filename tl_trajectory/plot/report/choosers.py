"""The data from which a reader chooses a cell or an edge, and sees the prompts that drive it."""

from typing import Any

import numpy as np
import xarray as xr

from ...analysis.catalog import restated
from ...analysis.causal.find_circuit import tested_on
from ...analysis.causal.patch_sweep import COLUMNS
from ...analysis.causal.shifts import floor_of, is_doubtful
from ...analysis.reporting.cells import Cells, cells_of
from ...results.schema import Array, Result
from ..circuits import ends_of, places_of
from .explorer import EXACT, numbers, shown_texts

MOST_IN_A_GRID = 4096
MOST_COLUMNS = 64
MOST_LISTED = 100
N_DRIVERS = 10
N_OPPOSED = 3
NOTES = {
    "circuit": "The mean is an estimate on the searched prompts. Those below are the {} prompts of its test.",
    "edge_sweep": "A sweep of edges keeps single prompts only for the audited ones, whose shifts are exact.",
}


def chooser_data(result: Result) -> dict[str, Any] | None:
    """None for a result that has no cells."""
    if not isinstance(result, xr.Dataset) or result.attrs["kind"] == "run":
        return None
    result = restated(result)
    widest = max(result.sizes.get(dim, 0) for dim in COLUMNS)
    most = {"circuit": 200, "edge_sweep": 50}.get(result.attrs["kind"], MOST_IN_A_GRID)
    cells = cells_of(result, MOST_LISTED if widest > MOST_COLUMNS else most)
    if cells is None or not cells.names:
        return None
    drivers = [_drivers(values, mean) for values, mean in zip(cells.values.T, cells.estimate[0], strict=True)]
    used = np.unique(np.concatenate(drivers))
    is_same_sign = cells.values * cells.estimate[0] > 0
    data = {
        "names": cells.names,
        "estimates": _significant(cells.estimate.T),
        "doubtful": is_doubtful(cells.estimate, floor_of(result)).astype(int).tolist(),
        "counts": np.c_[is_same_sign.sum(0), (~np.isnan(cells.values)).sum(0)].tolist(),
        "drivers": [np.searchsorted(used, rows).tolist() for rows in drivers],
        "values": [_significant(values[rows]) for rows, values in zip(drivers, cells.values.T, strict=True)],
        "ids": list(map(str, result["prompt"].values[used])),
        "texts": np.array(shown_texts(result), object)[used].tolist(),
        "n_all": cells.n_all,
        "note": NOTES.get(result.attrs["kind"], "").format(tested_on(result)),
    }
    if "edge" in cells.places:
        ends = list(map(ends_of, cells.names))
        return data | {"ends": ends, "nodes": places_of(ends)}
    if len(cells.places) == 2 and len(cells.names) == cells.n_all and widest <= MOST_COLUMNS:
        data["grid"] = [[dim, _labels(result[dim].values), places.tolist()] for dim, places in cells.places.items()]
    return data | (_completions(result, cells) if "completion" in result else {})


def _significant(values: Array) -> Any:
    """With enough digits for the page to round them to three significant ones."""
    return numbers(values, EXACT + 3)


def _labels(values: Array) -> list[str]:
    return [f"{value:g}" if isinstance(value, float) else str(value) for value in values]


def _drivers(values: Array, mean: float) -> Array:
    """The prompts that push furthest in the mean's direction, and then those at the other end."""
    order = np.argsort(-values if mean >= 0 else values, kind="stable")[: int((~np.isnan(values)).sum())]
    return np.r_[order[:N_DRIVERS], order[N_DRIVERS:][-N_OPPOSED:]].astype(int)


def _completions(sweep: xr.Dataset, cells: Cells) -> dict[str, Any]:
    """What the steered model wrote, over (layer, dose, example), and what each dose costs."""
    return {
        "steering": {
            "places": [cells.places[dim].tolist() for dim in ("layer", "dose")],
            "doses": _labels(sweep["dose"].values),
            "costs": numbers(sweep["loss_rise"].transpose("layer", "dose").values, EXACT),
            "examples": list(map(str, sweep["example"].values)),
            "texts": sweep["completion"].transpose("layer", "dose", "example").values.tolist(),
        }
    }
