"""The data from which a reader chooses a cell, an edit or an edge, and sees the prompts that drive it."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr

from ...analysis.catalog import kind_of, restated
from ...analysis.reporting.cells import Cells, Sides, cells_of, driver_rows, is_unsure
from ...analysis.reporting.finding import Finding, metric_of
from ...results.schema import Array, Result
from ..circuits import most_edges
from ..graph import drawing_of
from ..style import Palette
from .explorer import EXACT, numbers, shown_texts

MOST_IN_A_GRID = 4096
MOST_COLUMNS = 64
MOST_LISTED = 100
N_DRIVERS = 10
N_OPPOSED = 3
PIXELS = np.array([84, -42])  # of a graph's column and of its row


def chooser_data(result: Result, cited: Iterable[Finding] = ()) -> dict[str, Any] | None:
    """None for a result that has no cells. A finding that its sentences have `cited` is shown as it is there."""
    if not kind_of(result).effects:
        return None
    result = restated(result)
    is_narrow = all(result.sizes.get(dim, 0) <= MOST_COLUMNS for dim in kind_of(result).rows[1:])
    most = most_edges(result) if "edge" in result.dims else MOST_IN_A_GRID if is_narrow else MOST_LISTED
    if (cells := cells_of(result, most)) is None:
        return None
    palette = Palette(result)
    sides = palette.sides
    names = [mean.subject for mean in cells.means]
    means = np.array([mean.value for mean in cells.means])
    drivers = [_drivers(values, mean) for values, mean in zip(cells.values.T, means, strict=True)]
    used = np.unique(np.concatenate(drivers))
    as_cited = {(own.subject, own.quantity): own for own in cited}
    rows = driver_rows(result)
    data = {
        "names": names,
        "keys": names,
        "first": next((cell for cell, own in enumerate(cells.confirmed) if own), 0),
        "extent": f"the largest {len(names)} of {cells.n_all:,}" if len(names) < cells.n_all else "largest first",
        "legend": f"Choose any {cells.noun} to see its shift of {metric_of(result)}, and its prompts. "
        f"In all drawings, {palette.legend(', and ')}.",
        "colors": palette.colors,
        "leans": numbers(sides.sign * means / (abs(means[0]) or 1)),
        "doubtful": [int(is_unsure(mean, result)) for mean in cells.means],
        "findings": [_told(own, as_cited, result, sides) for own in zip(cells.confirmed, cells.means, strict=True)],
        "agreements": [_agreement(values, mean, rows) for values, mean in zip(cells.values.T, means, strict=True)],
        "drivers": [np.searchsorted(used, rows).tolist() for rows in drivers],
        "values": [numbers(values[rows], EXACT + 3) for rows, values in zip(drivers, cells.values.T, strict=True)],
        "ids": list(map(str, result["prompt"].values[used])),
        "texts": np.array(shown_texts(result), object)[used].tolist(),
    }
    if "edge" in cells.places:
        edges = result["edge"].values[cells.places["edge"]].tolist()
        return data | {"keys": edges, "graph": _graph(edges)}
    if len(cells.places) == 2 and len(names) == cells.n_all and is_narrow:
        data["grid"] = [[dim, _labels(result[dim].values), places.tolist()] for dim, places in cells.places.items()]
    return data | (_completions(result, cells) if "completion" in result else {})


def _told(
    findings: Iterable[Finding | None], as_cited: dict[tuple[str, str], Finding], result: xr.Dataset, sides: Sides
) -> list[str]:
    """A cell's best value, what that means, and any other value."""
    best, *others = (as_cited.get((own.subject, own.quantity), own) for own in findings if own)
    does = sides.words[int(sides.sign * best.value < 0)]
    if is_unsure(best, result):
        meaning = "Chance or rounding could explain this shift."
    else:
        meaning = f"Here it {does}. Test: {best.verdict}."
    further = [f"The {own.name} of all {own.count} is {own}." for own in others]
    return [f"{best.subject}: {best.name} {best}, of {best.count}", meaning, *further]


def _agreement(values: Array, mean: float, rows: str) -> str:
    if not (n := int((~np.isnan(values)).sum())):
        return "Single prompts are kept only for the edges that were audited."
    which = " Those that push furthest, and then those at the other end:" if n > N_DRIVERS + N_OPPOSED else ""
    return f"{(values * mean > 0).sum()} of {n} {rows} move the same way as the mean.{which}"


def _graph(edges: list[str]) -> dict[str, Any]:
    """In pixels."""
    drawing = drawing_of(edges)
    corner = np.array([-0.4, drawing.top])

    def pixels(points: Any) -> Any:
        return ((np.array(points) - corner) * PIXELS).round(1).tolist()

    width, height = pixels([drawing.n_columns - 0.6, drawing.bottom])
    nodes = {node: pixels(place) for node, place in drawing.nodes.items()}
    return {"nodes": nodes, "routes": list(map(pixels, drawing.routes)), "width": width, "height": height}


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
