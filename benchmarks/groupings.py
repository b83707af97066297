"""Samples of n groups of prompts, from any population. Each prompt alone is still a fair draw, so the truth stays."""

import numpy as np
import xarray as xr

from tl_trajectory.results.schema import objects

Rng = np.random.Generator
LARGEST = 6  # prompts of a group
ALIKE = 0.7  # the chance that a version of an item has the item's own values
LEADING = ("margin", "final_shift", "shift", "choice_shift", "final_metric")


def taken(population: xr.Dataset, rows: np.ndarray, texts: np.ndarray | None = None) -> xr.Dataset:
    """These rows as prompts of their own. `texts` numbers their texts, which by default all differ."""
    ids = objects(map(str, range(len(rows))))
    sample = population.drop_vars(["input_hash", "item"], errors="ignore").isel(prompt=rows)
    names = ("prompt", ids if texts is None else ids[texts])
    return sample.assign_coords(prompt=ids).assign(prompt_hash=names, text=names)


def _of_unequal_sizes(n: int, rng: Rng) -> np.ndarray:
    return np.repeat(np.arange(n), rng.integers(1, LARGEST + 1, n))


def repeats(population: xr.Dataset, n: int, rng: Rng) -> xr.Dataset:
    """n texts, each from one to six times."""
    text = _of_unequal_sizes(n, rng)
    return taken(population, rng.integers(population.sizes["prompt"], size=n)[text], text)


def items(population: xr.Dataset, n: int, rng: Rng) -> xr.Dataset:
    """n items of one to six versions. Any two versions of an item correlate by about a half, in every quantity."""
    item = _of_unequal_sizes(n, rng)
    own, unrelated = rng.integers(population.sizes["prompt"], size=(2, len(item)))
    rows = np.where(rng.random(len(item)) < ALIKE, own[item], unrelated)
    return taken(population, rows).assign(item=("prompt", item))


def contrast_pairs(population: xr.Dataset, n: int, rng: Rng) -> xr.Dataset:
    """n items of two opposites. One ranks as high in the population's last margin or shift as the other ranks low."""
    values = next(population[name].values for name in LEADING if name in population)
    ranked = np.argsort(values.reshape(len(values), -1)[:, -1])
    rank = rng.integers(len(ranked), size=n)
    return taken(population, ranked[np.r_[rank, -1 - rank]]).assign(item=("prompt", np.tile(np.arange(n), 2)))


GROUPINGS = {"repeats": repeats, "items": items, "contrast pairs": contrast_pairs}
