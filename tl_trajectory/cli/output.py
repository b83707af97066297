"""Printing tables, and writing a result's tables and figures to a folder."""

import textwrap
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import tl_trajectory as tlt

from .advice import advised, echo

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

TOP_CELLS = 15  # of a map, which are printed; its summary.csv has all
PRINTED = "contrast window_kind adjusted_for k deleted_option effect_based control example_layer_dose".split()
FORMATS = "tl_trajectory.formats"  # where --format is kept for `publish`
OUTPUTS = ("summary.csv", "prompt.csv", "layer.csv", "figures", "report.html")


def show(table: "pd.DataFrame") -> None:
    """Print a table with each interval beside its estimate."""
    from ..analysis.reporting.tables import readable

    text = readable(table.head(TOP_CELLS) if "rank" in table else table)
    n_rows, n_columns = text.shape
    is_wide = n_rows <= 6 and n_columns >= 5
    echo((text.T if is_wide else text).to_string() + "\n")
    for note in table.attrs.get("caveats", ()):
        echo(advised(note) + "\n")


def tell(results: "dict[Any, Any]", table: "pd.DataFrame", is_grouped: bool) -> None:
    """Print the findings of named results, and then the main rows of their summary."""
    from ..analysis.reporting.conclusions import conclusions, untold_caveats

    is_of_runs = next(iter(results.values())).attrs["kind"] == "run"
    told = conclusions(results, tlt.summary(results) if is_of_runs and is_grouped else table)
    for name, account in told:
        if account.sentences:
            echo(textwrap.fill((f"{name}: " if name else "") + " ".join(account.sentences), 100) + "\n")
    shown = _main_columns(table) if is_of_runs else table.copy()
    shown.attrs = {"caveats": untold_caveats(table, told)}
    show(shown)


def _main_columns(table: "pd.DataFrame") -> "pd.DataFrame":
    """Of the summary of runs, those that are read first, under plain names."""
    from ..results.kind import with_intervals

    names = {"n": "prompts", "accuracy": "accuracy", "leading_commitment_layer": "median commitment layer, if leading"}
    for column in table.columns:
        if column.endswith("_share") and "stable" in column:
            names[column] = f"share that is {column.removesuffix('_share').replace('_', ' and ')}"
    columns = dict(zip(with_intervals(names), with_intervals(names.values()), strict=True))
    return table.filter(list(columns)).rename(columns=columns)


def files_of(result: "xr.Dataset", tables: "dict[str, pd.DataFrame]") -> dict[str, bytes]:
    """A result's tables and figures, by their paths within its folder."""
    from ..analysis.reporting.tables import IntervalTable
    from ..plot.gallery import picture, plots_of
    from ..results.storage import circuit_json
    from ..results.storage.outputs import as_csv

    files = {f"{name}.csv": as_csv(table) for name, table in tables.items()}
    if result.attrs["kind"] == "circuit":
        files["circuit.json"] = circuit_json.encode(result)
    headline = IntervalTable(tables["summary"])
    files |= {
        "summary.tex": headline.latex().encode(errors="backslashreplace"),
        "summary.md": headline.markdown().encode(errors="backslashreplace"),
    }
    context = click.get_current_context(silent=True)
    suffixes = (context and context.meta.get(FORMATS)) or ["png"]
    for name, view in plots_of(result).items():
        figure = view.figure()
        files |= {f"figures/{name}.{suffix}": picture(figure, suffix) for suffix in suffixes}
    return files


def _without_the_users(folder: Path, files: dict[str, bytes]) -> dict[str, bytes]:
    """Notes and redrawn figures may have the names that we would use. Only those that we wrote are replaced."""
    from ..results.storage.outputs import is_as_written

    editable = [name for name in files if name.endswith((".md", ".tex", ".pdf", ".svg"))]
    theirs = [name for name in editable if (folder / name).exists() and not is_as_written(folder, name)]
    if theirs:
        echo(f"Kept your own {', '.join(theirs)}.", err=True)
    return {name: content for name, content in files.items() if name not in theirs}


def publish(result: "xr.Dataset", folder: Path | None, by: tuple[str, ...] = ()) -> None:
    """Print a result's findings, and write all its tables and figures."""
    from ..analysis.reporting.summary import tables
    from ..results.storage.outputs import write_outputs

    if "shard" in result.attrs:
        echo(f"Shard {result.attrs['shard']} is done. When all are, run: tl-trajectory merge {folder}")
        return
    all_tables = tables(result, by or None)
    tell({"": result}, all_tables["summary"], bool(by))
    for name in PRINTED:
        if name in all_tables:
            show(all_tables[name])
    if folder:
        write_outputs(folder, _without_the_users(folder, files_of(result, all_tables)))
        echo(f"Wrote {folder}. All the numbers are in its summary.csv.")


def guard_folder(out: Path, overwrite: bool) -> None:
    """Keep tables and figures from replacing those of something else, or from staying beside a new result."""
    from ..results.storage.folder import RunFolder
    from ..results.storage.outputs import RECORD, write_outputs
    from ..results.storage.upgrades import unrecorded_outputs

    folder = RunFolder(out)
    present = [name for name in OUTPUTS if (out / name).exists()]
    if not present or (out / RECORD).exists():
        return
    if folder.is_started() or folder.result.exists():
        with suppress(tlt.TrajectoryError):  # a damaged result says nothing of its files
            kind = folder.manifest().kind if folder.is_started() else tlt.load(folder.result).attrs.get("kind", "")
            if unrecorded := unrecorded_outputs(out, kind):
                write_outputs(out, unrecorded)
    elif not overwrite:
        raise click.ClickException(f"{out} already holds {present[0]}. Choose another folder, or pass --overwrite.")


def save_and_publish(result: "xr.Dataset", out: Path | None, overwrite: bool) -> None:
    """Store an analysis as ``result.nc``, and publish it."""
    from ..results.storage.folder import RunFolder, refuse_sharing
    from ..results.storage.outputs import remove_outputs

    if out:
        if RunFolder(out).is_started():
            raise click.ClickException(f"{out} holds a run. Give the analysis a folder of its own.")
        refuse_sharing(out, "an analysis", overwrite)
        guard_folder(out, overwrite)
        tlt.save(result, out / "result.nc", overwrite=overwrite)
        remove_outputs(out)
    publish(result, out)
