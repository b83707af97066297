"""How often the 95% intervals of coherence cover the true value, in samples drawn from a saved run."""

import click
import numpy as np
import xarray as xr

import tl_trajectory as tlt
from tl_trajectory.cli import flags


def coverage(run: xr.Dataset, truth: np.ndarray, n: int, draws: int) -> list[float]:
    """The share of intervals, over disjoint samples and layers, that cover; for both kinds of coherence."""
    rng, covered = np.random.default_rng(0), []
    while len(covered) < draws:
        rows = rng.permutation(run.sizes["prompt"])[: run.sizes["prompt"] // n * n]
        part = run.isel(prompt=rows).assign(sample=("prompt", np.arange(len(rows)) // n))
        found = tlt.aggregate(part, by="sample", seed=len(covered)).isel(layer=slice(1, None))
        kinds = [
            (found[f"{k}_low"] <= truth) & (truth <= found[f"{k}_high"]) for k in ("coherence", "held_out_coherence")
        ]
        covered.extend(np.stack(kinds, 1).mean(2))
    return list(np.mean(covered, 0))


@click.command()
@click.argument("path")
@click.option("--draws", default=200, show_default=True, help="Samples of each size.")
@click.option("--sizes", default="8,32,128", callback=flags.integers, show_default=True)
def main(path: str, draws: int, sizes: list[int]) -> None:
    """The run's prompts are the population; the same with its states replaced by noise has coherence 0."""
    run = tlt.load(path).load()
    noise = run.assign(state=run["state"].copy(data=np.random.default_rng(0).normal(size=run["state"].shape)))
    truth = tlt.aggregate(run)["coherence"].values[0, 1:]
    print("| Prompts | Paper's | Held-out | Paper's, on noise | Held-out, on noise |\n" + "|---" * 5 + "|")
    for n in sizes:
        shares = [*coverage(run, truth, n, draws), *coverage(noise, 0 * truth, n, draws)]
        print(f"| {n} | " + " | ".join(f"{share:.0%}" for share in shares) + " |")


if __name__ == "__main__":
    main()
