"""GPT-2's circuits for the indirect object and for greater-than, on EAP-IG's tables of pairs."""

import time
from pathlib import Path
from typing import Any

import click
import numpy as np

import tl_trajectory as tlt

GPT2 = "openai-community/gpt2"
# The heads of Wang et al. (2023), by their role.
ROLES = {
    "name movers": "9.6 9.9 10.0",
    "negative name movers": "10.7 11.10",
    "backup name movers": "9.0 9.7 10.1 10.2 10.6 10.10 11.2 11.9",
    "S-inhibition": "7.3 7.9 8.6 8.10",
    "induction": "5.5 5.8 5.9 6.9",
    "duplicate token": "0.1 0.10 3.0",
    "previous token": "2.2 4.11",
}


def years(row: dict[str, Any]) -> dict[str, list[str]]:
    first = int(row["label"]) + 1
    return {"later": [f"{year:02}" for year in range(first, 100)], "earlier": [f"{year:02}" for year in range(first)]}


def read(path: Path) -> tuple[list[tlt.Prompt], dict[str, Any]]:
    """The prompts of either table, and the arguments of its task."""
    common: dict[str, Any] = {"sources": "paired", "bos": True}
    if "correct_idx" in path.read_text().partition("\n")[0]:
        ids: dict[str, Any] = {"options": ["correct_idx", "incorrect_idx"], "answer": "correct_idx", "token_ids": True}
        return tlt.read_prompts(path, text="clean", paired_with="corrupted_hard", **ids), common
    prompts = tlt.read_prompts(path, text="clean", paired_with="corrupted", options=years, answer="later", join="")
    return prompts, common | {"metric": "probability_difference"}


@click.group()
def main() -> None:
    """TABLE is ioi-gpt2.csv or greater_than_data.csv."""


@main.command()
@click.argument("table", type=Path)
@click.option("--size", default=100, show_default=True)
@click.option("--control", is_flag=True, help="Also search among random edges.")
@click.option("--out", type=Path)
def learned(table: Path, size: int, control: bool, out: Path | None) -> None:
    """Search on rows 0 to 127, and test on rows 500 to 563."""
    prompts, task = read(table)
    model = tlt.load_model(GPT2)
    began = time.perf_counter()
    test = (prompts[500:564], "paired")
    found = tlt.find_circuit(model, prompts[:128], test=test, size=size, control=control, out=out, **task)
    print(f"{time.perf_counter() - began:.0f} s\n\n{tlt.summary(found)}")
    edges = found["edge"].values[found["kept"].values]
    nodes = {node.partition("<")[0] for edge in edges for node in edge.split("->")}
    for role, heads in ROLES.items():
        held = [head for head in heads.split() if "a" + head.replace(".", ".h") in nodes]
        print(f"{role}: {len(held)} of {len(heads.split())}", *held)


@main.command()
@click.argument("table", type=Path)
def ranked(table: Path) -> None:
    """The mean metric of all pairs under the 200 edges of largest score, as EAP-IG's notebook has it."""
    prompts, task = read(table)
    model = tlt.load_model(GPT2)
    for method in ("integrated", "gradient"):
        scores = tlt.edge_sweep(model, prompts, method=method, audit=0, **task)
        largest = tlt.summary(scores).head(200)
        run = tlt.trace(model, prompts, edits=tlt.Circuit(list(largest.index), "paired"), bos=True, keep=())
        difference = run["option_mass"] * np.tanh(run["margin"][:, -1] / 2)  # the margin is the sets' log-odds
        print(f"{method}: {float(difference.mean()):.5f}\n\n{largest.head(4).markdown(4)}", flush=True)


if __name__ == "__main__":
    main()
