"""Streaming a run's compact logits, and the mergeable sums over them."""

from collections.abc import Iterator, Sequence

import numpy as np
import xarray as xr
from scipy import sparse

from ...errors import TrajectoryError, check_flags, listing
from ...results.schema import Array, along_first_axis, prompt_chunks
from ...results.selection import require

# States are stored in float32, so a smaller change than this, relative to the state, is no update.
RESOLUTION = 2.0**-22
MEAN_IS_LOST = (
    "center=False asks for the raw logits, but this model's unembedding is centred, so their mean is lost. "
    "Leave out center=, or use the published weights, as tlt.load_model gives them."
)


def with_states(runs: Sequence[xr.Dataset], center: bool) -> list[xr.Dataset]:
    """Runs whose states lie in one space."""
    check_flags(center=center)
    checked = [require(run, "state") for run in runs]
    bases = {basis for run in checked for basis in run["basis"].values}
    if len(bases) > 1 or len({run.sizes["layer"] for run in checked}) > 1:
        models = listing(dict.fromkeys(run.attrs["model"] for run in checked))
        raise TrajectoryError(
            f"These prompts were traced with different models, stacks, lenses or vocabularies ({models}), so their "
            "updates lie in different spaces. Analyse each on its own."
        )
    if checked[0].sizes["layer"] < 2:
        raise TrajectoryError("A model of one layer has no updates.")
    if not center and any(run.attrs["centered_weights"] for run in checked):
        raise TrajectoryError(MEAN_IS_LOST)
    return checked


def updates(run: xr.Dataset, center: bool, blocks: range | None = None) -> Iterator[tuple[slice, Array]]:
    """Chunks of the updates of these blocks, by default all from 1, over (prompt, layer, axis), in float64.

    They have the lengths and angles of the logit updates. The last axis is √V times the update's
    mean over the vocabulary, which centring sets to 0.
    """
    layers = slice(None) if blocks is None else slice(blocks.start - 1, blocks.stop)
    mean = run["mean_logit"].values[:, layers]
    root_size = run.attrs["vocabulary_size"] ** 0.5
    for rows, state in prompt_chunks(run["state"].isel(layer=layers), 1 << 19):
        update = np.empty((len(state), state.shape[1] - 1, state.shape[2] + 1))
        np.subtract(state[:, 1:], state[:, :-1], out=update[..., :-1], dtype=float)
        update[..., -1] = 0 if center else np.diff(mean[rows]) * root_size
        update[squares(update) <= RESOLUTION**2 * squares(state[:, 1:])] = 0
        yield rows, update


def squares(vectors: Array) -> Array:
    """Squared lengths along the last axis."""
    return np.asarray(np.vecdot(vectors, vectors))


class Sums:
    """Float64 sums and counts of some cells. Sums over parts of the data add up to those over the whole."""

    def __init__(self, n_cells: int, *shape: int) -> None:
        self.total = np.zeros((n_cells, *shape))
        self.count = np.zeros(n_cells)

    def add(self, cell: Array, values: Array) -> None:
        """Add each prompt's values to its cell; -1 is no cell."""
        rows = np.flatnonzero(cell >= 0)
        used, place = np.unique(cell[rows], return_inverse=True)
        membership = sparse.csr_array((np.ones(len(rows)), (place, rows)), (len(used), len(cell)))
        self.total[used] += (membership @ values.reshape(len(cell), -1)).reshape(len(used), *values.shape[1:])
        self.count[used] += np.bincount(place)

    @property
    def mean(self) -> Array:
        return self.total / along_first_axis(self.count, self.total.ndim)


def from_layer_zero(values: Array, missing: int = 1) -> Array:
    """Values over (anything, layer, ...) with NaN for the first layers, where they are undefined."""
    width = [(missing if axis == 1 else 0, 0) for axis in range(values.ndim)]
    return np.pad(values, width, constant_values=np.nan)
