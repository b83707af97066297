"""Commands that analyse saved runs."""

from pathlib import Path
from typing import Any

import click

import tl_trajectory as tlt

from . import flags
from .output import save_and_publish

seed = click.option("--seed", default=0, help="For the statistics.")
pairing = click.option("--pairing", default="all", type=click.Choice(["all", "first", "one_to_one"]), show_default=True)
terms = click.option("--method", type=click.Choice(["net", "step"]), help="Net terms by default; step are the paper's.")
component = flags.together(
    click.option("--component", required=True, type=click.Choice(["attention", "cross_attention", "mlp"])),
    click.option("--layers", required=True, callback=flags.integers, help="Such as 20-27."),
)


@click.command()
@flags.source
@flags.by
@flags.center
@click.option("--width", default=4, show_default=True, help="Of the fragile and critical windows.")
@flags.corrected
@seed
@flags.saving
def aggregate(run: Path, by: tuple[str, ...], out: Path | None, overwrite: bool, **arguments: Any) -> None:
    """Coherence, rotation and span maps of each group."""
    save_and_publish(tlt.aggregate(tlt.load(run), by=by or None, **arguments), out, overwrite)


@click.command()
@flags.source
@click.argument("other", type=Path, required=False)
@flags.by
@flags.center
@click.option("--permutations", default=5000, show_default=True)
@seed
@flags.saving
def similarity(
    run: Path, other: Path | None, by: tuple[str, ...], out: Path | None, overwrite: bool, **arguments: Any
) -> None:
    """Test whether groups, or two runs, have different trajectories."""
    second = tlt.load(other) if other else None
    save_and_publish(tlt.similarity(tlt.load(run), second, by=by or None, **arguments), out, overwrite)


@click.command()
@click.argument("result", type=Path)
@click.option("--model", required=True, help="The model that was traced.")
@click.option("--top", default=5, show_default=True, help="Tokens on each side.")
@click.option("--contrast", nargs=2, help="Two groups, whose centroids are subtracted.")
@flags.loading
@flags.saving
def tokens(result: Path, model: str, top: int, contrast: Any, out: Path | None, overwrite: bool, **load: Any) -> None:
    """The tokens that centroids raise and lower, from the result of aggregate or similarity."""
    geometry = tlt.load(result)
    names = {str(name): name for name in geometry.coords["group"].values} if "group" in geometry.coords else {}
    contrast = contrast and tuple(names.get(name, name) for name in contrast)
    loaded = tlt.load_model(model, **flags.take(load, flags.LOADING))
    top_tokens = tlt.centroid_tokens(loaded, geometry, top, contrast=contrast)
    if contrast is None and "direction" in geometry:
        top_tokens["permuted_coherence"] = tlt.permutation_control(loaded, geometry).reset_coords(drop=True)
    save_and_publish(top_tokens, out, overwrite)


@click.command("token-map")
@flags.source
@click.option("--model", required=True, help="The model that was traced.")
@click.option("--token", required=True, help="The token's text.")
@flags.by
@flags.center
@flags.loading
@flags.saving
def token_map(
    run: Path, model: str, token: str, by: tuple[str, ...], center: bool, out: Path | None, overwrite: bool, **load: Any
) -> None:
    """The mean and variance of one token's logit change over each span of layers."""
    loaded = tlt.load_model(model, **flags.take(load, flags.LOADING))
    save_and_publish(tlt.token_span_map(loaded, tlt.load(run), token, by=by or None, center=center), out, overwrite)


@click.command()
@flags.source
@click.option("--label", required=True, help="The field to predict.")
@click.option("--k", callback=flags.integers, help="Numbers of updates, such as 1,2,4-6.")
@click.option("--test", type=Path, help="A held-out run; by default, cross-validation.")
@click.option("--folds", default=5, show_default=True)
@click.option("--positive", help="The class that the scores are about.")
@click.option("--groups", help="A field whose prompts stay in one fold.")
@flags.center
@flags.saving
def probe(
    run: Path, test: Path | None, positive: str | None, out: Path | None, overwrite: bool, **arguments: Any
) -> None:
    """How early a label can be read from the updates."""
    from ..stats.groups import Groups

    loaded = tlt.load(run)
    classes = {str(name): name for name in Groups.of(loaded, arguments["label"]).names}
    arguments |= {"test": tlt.load(test) if test else None, "positive": positive and classes.get(positive, positive)}
    save_and_publish(tlt.probe(loaded, **arguments), out, overwrite)


@click.command("fit-probe")
@flags.source
@click.option("--label", required=True, help="The field to predict.")
@click.option("--k", required=True, type=int, help="The number of updates.")
@flags.center
@click.option("--out", required=True, type=Path, help="The file for the probe.")
@click.option("--overwrite", is_flag=True, help="Replace the file.")
def fit_probe(run: Path, out: Path, overwrite: bool, **arguments: Any) -> None:
    """Fit a probe on a whole run, for apply-probe."""
    click.echo(f"Wrote {tlt.save(tlt.fit_probe(tlt.load(run), **arguments), out, overwrite=overwrite)}")


@click.command()
@click.argument("before", type=Path)
@click.argument("after", type=Path)
@flags.settling
@flags.saving
def compare(before: Path, after: Path, out: Path | None, overwrite: bool, **arguments: Any) -> None:
    """Pair two runs by prompt id."""
    result = tlt.compare(tlt.load(before), tlt.load(after), **arguments)
    click.echo(f"What differs: {result.attrs['differences'] or 'nothing that is recorded'}\n")
    save_and_publish(result, out, overwrite)


@click.command()
@flags.source
@component
@pairing
@terms
@click.option("--remove", is_flag=True, help="Remove the terms from all prompts, instead of substituting.")
@flags.settling
@seed
@flags.saving
def replay(
    run: Path, remove: bool, tail: int | None, floor: float, out: Path | None, overwrite: bool, **arguments: Any
) -> None:
    """Replay wrong prompts with the recorded terms of stable-correct ones."""
    from ..analysis.causal.replay import wrong_and_settled

    loaded = tlt.load(run)
    if remove:
        arguments["targets"] = loaded["prompt"]
    else:
        arguments["targets"], arguments["sources"] = wrong_and_settled(loaded, tail, floor)
    save_and_publish(tlt.replay(loaded, **arguments), out, overwrite)


@click.command()
@flags.source
@click.option("--competitor", default="strongest", type=click.Choice(["strongest", "final", "soft"]), show_default=True)
@click.option("--target", help="prediction, an option, or a metadata field to follow in place of the answer.")
@click.option("--normalize", type=click.Choice(["characters", "tokens"]), help="Divide whole answers by their length.")
@click.option("--calibrate", is_flag=True, help="Remove each label's prior, and each layer's scale.")
@flags.saving
def margins(run: Path, out: Path | None, overwrite: bool, **arguments: Any) -> None:
    """The same run under another rule; of an order control, the run averaged over rotations."""
    save_and_publish(tlt.margins(tlt.load(run), **arguments), out, overwrite)


@click.command("early-exit")
@flags.source
@click.option("--tail", type=int, help="Layers over which steadiness is judged.")
@flags.saving
def early_exit(run: Path, tail: int | None, out: Path | None, overwrite: bool) -> None:
    """What stopping at each layer would give and cost."""
    save_and_publish(tlt.early_exit(tlt.load(run), tail=tail), out, overwrite)


COMMANDS = (margins, early_exit, aggregate, similarity, tokens, token_map, probe, fit_probe, compare, replay)
