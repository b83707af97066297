"""Printing tables, and writing a result's tables and figures to a folder."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

import tl_trajectory as tlt

from .flags import guard_folder

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


def show(table: "pd.DataFrame") -> None:
    """Print a table with each interval beside its estimate."""
    from ..analysis.summary import readable

    text = readable(table)
    click.echo((text.T if len(text) < 7 < text.shape[1] + 2 else text).to_string() + "\n")
    for note in table.attrs.get("caveats", ()):
        click.echo(note + "\n")


def publish(result: "xr.Dataset", folder: Path | None, by: tuple[str, ...] = ()) -> None:
    """Print a result's headline table, and write all its tables and figures."""
    from ..analysis.summary import tables
    from ..plot.gallery import gallery, write_figure
    from ..results.export import write_csv

    if "shard" in result.attrs:
        click.echo(f"Shard {result.attrs['shard']} is done. When all are, run: tl-trajectory merge {folder}")
        return
    found = tables(result, by or None)
    for name, table in found.items():
        if name in ("summary", "effect_based", "control"):
            show(table)
        if folder:
            write_csv(table, folder / f"{name}.csv")
    if folder:
        for name, figure in gallery(result):
            write_figure(figure, folder / "figures" / f"{name}.png")
        click.echo(f"Wrote {folder}")


def save_and_publish(result: "xr.Dataset", out: Path | None, overwrite: bool) -> None:
    """Store an analysis as ``result.nc``, and publish it."""
    if out:
        if (out / "manifest.json").exists():
            raise click.ClickException(f"{out} holds a run. Give the analysis a folder of its own.")
        guard_folder(out, overwrite)
        tlt.save(result, out / "result.nc", overwrite=overwrite)
    publish(result, out)
