"""Commands that make, join and show runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import tl_trajectory as tlt

from . import flags
from .advice import echo
from .output import guard_folder, publish, show, tell

names = click.option("--name", "names", multiple=True, help="What each result is called, in their order; repeat.")
partial = click.option("--partial", is_flag=True, help="Open the finished prompts of an unfinished folder.")


@click.command()
@click.argument("model")
@flags.of("load_model", only=flags.LOADING)
@flags.of("Settings", only="stack")
def check(model: str, stack: Any, **load: object) -> None:
    """Print what a model supports."""
    table = tlt.check(tlt.load_model(model, **flags.take(load)), stack=stack)
    for name, value in table.attrs.items():
        echo(f"{name:28}{value:.1e}" if name == "noise" else f"{name:28}{value}")
    echo()
    for feature, reason in table["reason"].items():
        echo(f"{feature!s:28}{'no: ' + reason if reason else 'yes'}")


@click.command()
@click.option("--model", default="google/flan-t5-base", show_default=True, help="A Hugging Face name or a folder.")
@click.option("--out", type=Path, help="By default demo-output/MODEL.")
@click.option("--limit", type=int, help="Use only this many of the questions.")
@click.option("--overwrite", is_flag=True, help="Start the folder again.")
@flags.of("load_model", only=flags.LOADING)
@flags.formats
def demo(model: str, out: Path | None, limit: int | None, overwrite: bool, **load: object) -> None:
    """Trace the built-in, model-written questions; write the run, figures and a report."""
    from ..results.storage.outputs import write_outputs

    out = out or Path("demo-output") / Path(model).name
    guard_folder(out, overwrite)
    prompts = tlt.sample_prompts(limit=limit, stratify="subject" if limit else None)
    run = tlt.trace(model, prompts, out=out, overwrite=overwrite, load=flags.take(load))
    publish(run, out)
    write_outputs(out, {"report.html": tlt.report(run).html.encode("utf-8", "backslashreplace")})
    echo(f"Open {out / 'report.html'}")


@click.command()
@click.argument("folders", nargs=-1, required=True, type=Path)
@click.option("--out", type=Path, help="Where the shards of several folders are joined.")
@flags.formats
def merge(folders: tuple[Path, ...], out: Path | None) -> None:
    """Join the work of jobs that ran with --shard."""
    guard_folder(out or folders[0], overwrite=False)
    publish(tlt.merge(folders, out), out or folders[0])


@click.command()
@click.argument("results", nargs=-1, required=True, type=Path)
@names
@click.option("--table", type=click.Choice(["latex", "markdown"]), help="Print the whole table in this form.")
@click.option("--full", is_flag=True, help="Print the whole table as text.")
@flags.by
@flags.of("stability", only="tail floor")
@partial
def summary(
    results: tuple[Path, ...],
    names: tuple[str, ...],
    table: str | None,
    full: bool,
    by: tuple[str, ...],
    partial: bool,
    **settling: object,
) -> None:
    """Print the findings and the main numbers of one result, or of several of one kind."""
    loaded = [tlt.load(path, partial=partial) for path in results]
    unnamed = loaded if len(loaded) > 1 else loaded[0]
    settling_rule = flags.take(settling)  # the findings are those of the usual rule
    headline = tlt.summary(_named(loaded, results, names) if names else unnamed, by=by or None, **settling_rule)
    if table:
        echo(getattr(headline, table)(), nl=False)
    elif full or settling_rule:
        show(headline)
    else:
        tell(_named(loaded, results, names) if names or len(loaded) > 1 else {"": loaded[0]}, headline, bool(by))


def _named(results: list[Any], paths: Sequence[Path], names: Sequence[str]) -> dict[str, Any]:
    """By the --name flags, or else by their paths' last names. A page hides folders, so equal ones get numbers."""
    if not names:
        last = [path.resolve().name for path in paths]
        names = [f"{name} [{number}]" if last.count(name) > 1 else name for number, name in enumerate(last)]
    if not len(set(names)) == len(names) == len(results):
        raise click.UsageError(f"There are {len(results)} results, so give as many different --name flags.")
    return dict(zip(names, results, strict=True))


@click.command()
@click.argument("run", type=Path)
@click.argument("others", nargs=-1, type=Path)
@names
@click.option("--out", required=True, type=Path, help="The HTML file.")
@click.option("--effects", type=Path, help="The result of span-effects on the same prompts.")
@click.option("--result", "results", multiple=True, type=Path, help="A further result to show, such as a map; repeat.")
@flags.by
@click.option("--max-prompts", default=3000, show_default=True, help="Beyond this, the explorer shows a sample.")
@click.option("--overwrite", is_flag=True, help="Replace the file.")
@partial
def report(
    run: Path,
    others: tuple[Path, ...],
    names: tuple[str, ...],
    out: Path,
    effects: Path | None,
    results: tuple[Path, ...],
    by: tuple[str, ...],
    partial: bool,
    **arguments: Any,
) -> None:
    """Write one self-contained HTML page for a result, or for several of one kind side by side."""
    paths = [run, *others]
    loaded = [tlt.load(path, partial=partial) for path in paths]
    shown = _named(loaded, paths, names) if names or others else loaded[0]
    arguments |= {"effects": tlt.load(effects) if effects else None, "results": map(tlt.load, results)}
    tlt.report(shown, out, by=by or None, **arguments)
    echo(f"Wrote {out}")


@click.command()
@flags.reading
@click.option("--show", "n", default=1, show_default=True, help="How many prompts to print.")
def read(n: int, **flag_values: object) -> None:
    """Show how data is read, without running a model."""
    prompts = flags.prompts_of(flag_values)
    echo(f"{len(prompts)} prompts")
    for prompt in prompts[:n]:
        echo(f"\nid: {prompt.id}\nanswer: {prompt.answer}\nmetadata: {dict(prompt.meta)}\n{prompt.text}")


COMMANDS = (check, demo, merge, summary, report, read)
