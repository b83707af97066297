"""Simulated directions and steering sweeps for intervals.py, in which n counts groups and not prompts."""

from collections.abc import Callable

import numpy as np
import populations
import xarray as xr

from tl_trajectory.analysis.causal.steering import CELLS, direction_variables, verdict_variables
from tl_trajectory.stats.independence import linked
from tl_trajectory.stats.shuffles import with_pairs

Rng = np.random.Generator
N_LAYERS = 3
DOSES = np.array([-2.0, -1, 0, 1, 2])
# For each design: the sizes that its groups have in turn, and how much a prompt has of its own beside what they share.
DESIGNS = {"repeated prompts": ([1, 3, 6], 0), "items": ([3], 0.5), "pairs": ([2], 0.3)}


def standardised(run: xr.Dataset) -> xr.Dataset:
    """The states of the run's first layers, with a mean of 0 and entries of about size 1."""
    states = run["state"][:, :N_LAYERS]
    return ((states - states.mean("prompt")) / states.std("prompt").mean("axis")).to_dataset(name="state")


def grouped(run: xr.Dataset, n: int, rng: Rng, design: str) -> tuple[np.ndarray, np.ndarray]:
    """Vectors over (prompt, layer, axis), from the run's states, and which of n groups each is in."""
    states = run["state"].values
    sizes, own_share = DESIGNS[design]
    groups = np.repeat(np.arange(n), np.resize(sizes, n))
    vectors = rng.choice(states, n)[groups] + own_share * rng.choice(states, len(groups))
    return vectors, groups


def direction(run: xr.Dataset, n: int, rng: Rng, design: str, contrast: float = 0) -> xr.Dataset:
    """The means of the two sets truly lie `contrast` apart. Pairs are known only by their order."""
    streams, groups = grouped(run, n, rng, design)
    rows = np.arange(len(groups))
    is_first = rows % 2 == 0 if design == "pairs" else (rng.permutation(n) < n // 2)[groups]
    streams[is_first] += contrast * streams.shape[-1] ** -0.5
    known_groups = with_pairs(linked(rows if design == "pairs" else groups), is_first)
    return xr.Dataset(direction_variables(streams, is_first, known_groups, 19, int(rng.integers(1 << 30))))


def sweep(run: xr.Dataset, n: int, rng: Rng, design: str, found: xr.Dataset, slope: np.ndarray) -> xr.Dataset:
    """The metric rises along `slope`, over (layer, axis), much alike for all prompts, as it does in a real model."""
    own_slopes, groups = grouped(run, n, rng, design)
    vectors = np.concatenate([found["direction"].values[None], found["control_direction"].values])
    shifts = np.tanh(np.einsum("pld,cld,s->pcls", slope + 0.3 * own_slopes, vectors, DOSES, optimize=True) / 40)
    variables = verdict_variables(found) | {
        "shift": (("prompt", *CELLS), shifts[:, 0]),
        "control_shift": (("prompt", "control", *CELLS), shifts[:, 1:]),
        "flipped": (("prompt", *CELLS), shifts[:, 0] < own_slopes[:, :, :1] / 10),
        "loss_rise": (CELLS, np.tile(0.1 * DOSES**2, (N_LAYERS, 1))),
        "chooses": (("prompt",), groups % 2 == 0),
        "item": (("prompt",), groups),
    }
    coords = {"layer": np.arange(N_LAYERS), "dose": DOSES}
    return populations.result("steering_sweep", len(groups), variables, coords, max_cost=0.5)


def steering(design: str, contrast: float, relevance: float) -> Callable[[xr.Dataset, int, Rng], xr.Dataset]:
    """Draws a direction from n groups, and its sweep. With no `relevance` the metric ignores the true contrast."""

    def draw(run: xr.Dataset, n: int, rng: Rng) -> xr.Dataset:
        found = direction(run, n, rng, design, contrast)
        return sweep(run, n, rng, design, found, relevance + rng.normal(size=found["direction"].shape))

    return draw


def one_direction(run: xr.Dataset, n: int, rng: Rng, design: str) -> xr.Dataset:
    """The sweep of n groups along a direction that is the same in every draw, and has one best cell."""
    found = direction(run, 32, np.random.default_rng(0), "pairs", contrast=4)
    slope = np.linspace(0, 0.5, N_LAYERS)[:, None] * np.ones(run.sizes["axis"])
    return sweep(run, n, rng, design, found, slope).sel(dose=[0, 1, 2])
