"""Measurements that need a process of their own: the first call, peak memory, and another release beside this one."""

import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

import click
import numpy as np
import shapes
from patching import ours
from timing import Measured, race

import tl_trajectory as tlt
from tl_trajectory.cli import flags

HERE = Path(__file__).parents[1]


def in_a_new_process(checkout: Path, *arguments: object) -> dict[str, float]:
    """Run a command of this file on the package in a checkout, with an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        variables = os.environ | {"PYTHONPATH": str(checkout), "TL_TRAJECTORY_CACHE": cache}
        command = [sys.executable, __file__, *map(str, arguments)]
        output = subprocess.run(command, env=variables, check=True, capture_output=True, text=True).stdout
    return dict(json.loads(output.splitlines()[-1]))


@click.group()
def main() -> None:
    """Each figure comes from a new process."""


@main.command(hidden=True)
@click.argument("name")
def times(name: str) -> None:
    model = tlt.load_model(name)
    one = tlt.Prompt("When Mary and John went to the store, John gave a drink to", ["A", "B"], "A")
    seconds = {"the first trace": race({"": lambda: tlt.trace(model, one)}, 1)[""].seconds[0]}
    works = {
        "one prompt": partial(tlt.trace, model, one),
        "32 questions": partial(tlt.trace, model, tlt.sample_prompts(limit=32)),
        "a map of the stream, 8 pairs": ours(model, "position", 8),
    }
    print(json.dumps(seconds | {work: min(found.seconds) for work, found in race(works, 3).items()}))


@main.command()
@click.argument("checkout", type=Path)
@click.option("--model", "name", default="openai-community/gpt2", show_default=True)
@click.option("--repeats", default=3, show_default=True)
def against(checkout: Path, name: str, repeats: int) -> None:
    """Time this checkout and another in turn."""
    seconds = defaultdict(list)
    for _ in range(repeats):
        here, there = (in_a_new_process(own, "times", name) for own in (HERE, checkout))
        for work in here:
            seconds[work].append((here[work], there[work]))
    print("| Work | Seconds here | There | Ratio |\n|---|---|---|---|")
    for work, by_repeat in seconds.items():
        ratios = np.divide(*np.transpose(by_repeat))
        medians = " | ".join(f"{median:.2f}" for median in np.median(by_repeat, 0))
        print(f"| {work} | {medians} | {np.median(ratios):.2f}× ({ratios.min():.2f}–{ratios.max():.2f}) |")


@main.command(hidden=True)
@click.argument("name")
@click.argument("dtype")
@click.argument("n_tokens", type=int)
def peak(name: str, dtype: str, n_tokens: int) -> None:
    model = tlt.load_model(name, dtype=dtype)
    tlt.trace(model, tlt.Prompt("a", ["A", "B"], "A"))
    measured: Measured = race({"": partial(tlt.trace, model, tlt.Prompt("~" * n_tokens, ["A", "B"], "A"))}, 1)[""]
    print(json.dumps({"n": measured.result.n_tokens.item(), "s": measured.seconds[0], "mb": measured.megabytes[0]}))


@main.command()
@click.option("--lengths", default="3000,30000", type=flags.integers, show_default=True)
@click.option("--dtype", "dtypes", default=["float32", "bfloat16"], multiple=True, show_default=True)
def memory(lengths: list[int], dtypes: list[str]) -> None:
    """The peak memory of tracing one long prompt on a tiny rotary model."""
    print("| Precision | Tokens | Seconds | Peak MB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        shapes.build("tiny", Path(folder), "float32", max_position_embeddings=max(lengths) + 1)
        for dtype in dtypes:
            for length in lengths:
                found = in_a_new_process(HERE, "peak", folder, dtype, length)
                print(f"| {dtype} | {found['n']:,} | {found['s']:.1f} | {found['mb']:.0f} |", flush=True)


if __name__ == "__main__":
    main()
