"""How time and memory grow with the number of prompts, what compact states save, and how fast a report opens."""

import itertools
import os
import shutil
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import click
import numpy as np
import torch
from timing import Measured, hardware, measuring, print_race, race, require_agreement

import tl_trajectory as tlt
from tl_trajectory.cli import flags
from tl_trajectory.lenses import basis
from tl_trajectory.models.network import Network
from tl_trajectory.models.unembedding import Unembedding

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@click.group()
def main() -> None:
    """Benchmarks of scale."""
    print(hardware())


def loaded(name: str, folder: str) -> Any:
    if name == "tiny":
        sys.path.append(str(Path(__file__).parents[1] / "tests"))
        name = __import__("tiny").build("wide_llama", Path(folder) / "model")
    return tlt.load_model(name)


def numbered(n: int) -> list[tlt.Prompt]:
    """Short, distinct prompts in two groups."""
    draws = np.random.default_rng(0).integers(0, 1000, (n, 2))
    return [tlt.Prompt(f"{a}+{b}=", id=str(i), meta={"group": str(a % 2)}) for i, (a, b) in enumerate(draws)]


@main.command()
@click.option("--model", "name", default=SMOL, show_default=True, help="Or 'tiny' for a random-weight Llama.")
@click.option("--data", help="Sampled at each size; by default short sums.")
@click.option("--sizes", default="200,2000", type=flags.integers, show_default=True)
@click.option("--max-characters", type=int, help="Use only prompts up to this length.")
def growth(name: str, data: str | None, sizes: list[int], max_characters: int | None) -> None:
    """Trace to a folder and aggregate it, at several sizes."""
    with tempfile.TemporaryDirectory() as folder:
        model = loaded(name, folder)
        pool = tlt.read_prompts(data) if data else numbered(max(sizes))
        pool = [
            pool[i]
            for i in np.random.default_rng(0).permutation(len(pool))
            if len(pool[i].text) <= (max_characters or np.inf)
        ]
        tlt.aggregate(tlt.trace(model, pool[:8]))
        print(
            "\n| Prompts | Trace, s | ms a prompt | Peak MB | Aggregate, s | Peak MB | On disk, MB |\n"
            + "|---" * 7
            + "|"
        )
        for n in sizes:
            out = Path(folder) / str(n)
            traced = Measured()
            reduced = Measured()
            with measuring(traced):
                run = tlt.trace(model, pool[:n], out=out, progress=False)
            with measuring(reduced):
                tlt.aggregate(run)
            size = sum(path.stat().st_size for path in out.rglob("*.nc")) / 1e6
            row = (
                traced.seconds[0],
                1e3 * traced.seconds[0] / n,
                traced.megabytes[0],
                reduced.seconds[0],
                reduced.megabytes[0],
                size,
            )
            print(f"| {n:,} | " + " | ".join(f"{value:,.2f}" for value in row) + " |", flush=True)


@main.command()
@click.option("--model", "name", default=SMOL, show_default=True, help="Or 'tiny' for a random-weight Llama.")
@click.option("--prompts", "n", default=3000, show_default=True)
def report(name: str, n: int) -> None:
    """Seconds until Chromium has drawn the first prompt of a report, on the built-in questions repeated."""
    from playwright.sync_api import sync_playwright

    with tempfile.TemporaryDirectory() as folder, sync_playwright() as driver:
        copies = zip(range(n), itertools.cycle(tlt.sample_prompts()))
        run = tlt.trace(loaded(name, folder), [replace(prompt, id=str(i)) for i, prompt in copies])
        tlt.report(run, path := Path(folder) / "report.html")
        opened = Measured()
        for _ in range(3):
            with driver.chromium.launch(executable_path=shutil.which("chromium")) as browser:
                page = browser.new_page()
                with measuring(opened):
                    page.goto(path.as_uri())
                    page.wait_for_selector("#terms .legendtext")
        seconds = ", ".join(f"{value:.1f}" for value in opened.seconds)
        print(f"A report of {n} prompts, {path.stat().st_size / 1e6:.1f} MB, opens in {seconds} s.")


def in_vocabulary_space(head: Unembedding, streams: np.ndarray) -> np.ndarray:
    """Coherence from whole logits in float32: one pass for the centroids, and one for the agreements."""
    parts = torch.from_numpy(streams).split(16)
    centered = head.weight.float() - head.weight.float().mean(0)

    def updates(part: torch.Tensor) -> Any:
        return head.features(part).diff(dim=1).float() @ centered.T

    centroid = torch.nn.functional.normalize(sum(updates(part).sum(0).double() for part in parts), dim=-1).float()
    total = sum((torch.einsum("plv,lv->pl", u, centroid) / u.norm(dim=-1)).sum(0) for u in map(updates, parts))
    return (total / len(streams)).cpu().numpy()


@main.command()
@click.option("--model", "name", default=SMOL, show_default=True)
@click.option("--prompts", "n", default=4096, show_default=True)
@click.option("--repeats", default=1, show_default=True)
@torch.no_grad()
def geometry(name: str, n: int, repeats: int) -> None:
    """aggregate, with the factorisation from nothing, against a streamed calculation in vocabulary space."""
    model = tlt.load_model(name)
    run = tlt.trace(model, numbered(n), keep=("states", "residual"))
    head = Unembedding.of(Network(model))
    compact = run.drop_dims("hidden")
    streams = run["residual"].values

    def ours() -> np.ndarray:
        basis._recent.clear()
        with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, TL_TRAJECTORY_CACHE=cache):
            basis.basis_of(head)
        return tlt.aggregate(compact).coherence.values[0, 1:]

    found = race({"aggregate": ours, "vocabulary space": partial(in_vocabulary_space, head, streams)}, repeats)
    require_agreement("aggregate", found["aggregate"].result, found["vocabulary space"].result, 1, torch.float32)
    print_race(f"Coherence of {n} prompts", found, int(run["n_tokens"].sum()), "aggregate")
    with tempfile.TemporaryDirectory() as folder:
        questions = tlt.trace(model, tlt.sample_prompts(limit=32))
        size = tlt.save(questions, Path(folder) / "run.nc").stat().st_size / questions["state"].nbytes
    print(f"\nA saved run of 32 four-choice questions takes {size:.2f} × 4·L·d bytes a prompt.")


if __name__ == "__main__":
    main()
