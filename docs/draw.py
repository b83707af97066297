"""Run the recipes on their real models, and store the last figure of each. Arguments name the figures to draw."""

import contextlib
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import xarray as xr

import tl_trajectory as tlt

DOCS = Path(__file__).resolve().parent
RECIPE = re.compile(r"```python\n((?:(?!```).)*)```\n\n!\[[^]]*\]\((figures/(\w+)\.png)\)", re.DOTALL)


def overview(model: Any, pairs: list[tlt.Prompt], found: xr.Dataset, alone: xr.Dataset) -> None:
    """The README's picture."""
    figure, axes = plt.subplot_mosaic(
        [["margins", "graph"], ["map", "graph"]], figsize=(14, 5.6), width_ratios=[1, 2.6], layout="constrained"
    )
    tlt.plot.margins({"model": tlt.trace(model, pairs), "circuit": alone}, ax=axes["margins"])
    axes["margins"].legend(frameon=False)
    tlt.plot.patch_map(tlt.patch_sweep(model, pairs[:12], "attention", sources="paired", over="head"), ax=axes["map"])
    tlt.plot.circuit(found, ax=axes["graph"])
    figure.savefig(DOCS / "figures" / "overview.png", dpi=110)


for code, path, name in RECIPE.findall((DOCS / "recipes.md").read_text("utf-8")):
    if name in sys.argv or len(sys.argv) == 1:
        print(f"\n{name}", flush=True)
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            exec(code, names := {"tlt": tlt})
        plt.savefig(DOCS / path, dpi=110)
        if name == "circuit":
            overview(names["model"], names["pairs"], names["found"], names["alone"])
        plt.close("all")
