"""Commands that analyse saved results. Each has the flags of its function's arguments."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

import tl_trajectory as tlt

from . import flags
from .advice import echo
from .declared import parameters, purpose
from .flags import Decorator, Flags
from .output import save_and_publish

if TYPE_CHECKING:
    import xarray as xr


def analysis(
    function: str,
    *own: Decorator,
    name: str = "",
    call: Callable[[Flags], "xr.Dataset"] | None = None,
    without: str = "",
    **named: str,
) -> click.Command:
    """The command of a function of results, which are its arguments. `call` stands in for the function."""
    known = parameters(function)
    results = [result for result in ("run", "other", "result", "before", "after", "completions") if result in known]

    def run(out: Path | None, overwrite: bool, **typed: object) -> None:
        arguments = flags.take(typed)
        if "model" in known:
            arguments["model"] = tlt.load_model(arguments["model"], **flags.take(arguments, flags.LOADING.split()))
        save_and_publish(call(arguments) if call else getattr(tlt, function)(**arguments), out, overwrite)

    inputs = [click.argument(result, type=flags.result, required=result != "other") for result in results]
    derived = flags.of(function, " ".join(["model", *results, without]), **named)
    command = flags.together(*inputs, derived, *own, *[flags.model] * ("model" in known), flags.saving)(run)
    return click.command(name or function.replace("_", "-"), help=purpose(function))(command)


def _typed_as(text: str, values: Iterable[object]) -> object:
    """A group or a class may be a number."""
    return next((value for value in values if str(value) == text), text)


def _tokens(arguments: Flags) -> "xr.Dataset":
    geometry = arguments["result"]
    if "contrast" in arguments:
        groups = geometry.coords["group"].values if "group" in geometry.coords else ()
        arguments["contrast"] = tuple(_typed_as(name, groups) for name in arguments["contrast"])
    tokens = tlt.centroid_tokens(**arguments)
    if "contrast" not in arguments and "direction" in geometry:
        tokens["permuted_coherence"] = tlt.permutation_control(arguments["model"], geometry).reset_coords(drop=True)
    return tokens


def _probe(arguments: Flags) -> "xr.Dataset":
    from ..stats.groups import Groups

    if "positive" in arguments:
        arguments["positive"] = _typed_as(arguments["positive"], Groups.of(arguments["run"], arguments["label"]).names)
    return tlt.probe(**arguments)


def _compare(arguments: Flags) -> "xr.Dataset":
    result = tlt.compare(**arguments)
    echo(f"What differs: {result.attrs['differences'] or 'nothing that is recorded'}\n")
    return result


def _scores(arguments: Flags) -> "xr.Dataset":
    functions = {}
    for text in arguments["match"]:
        name, _, pattern = text.partition("=")
        if not (name and pattern):
            raise click.UsageError(f"--match {text!r} is not of the form NAME=REGEX.")
        try:
            functions[name] = partial(_matches, re.compile(pattern))
        except re.error as error:
            raise click.UsageError(f"--match {text!r} has no regular expression: {error}.") from None
    return tlt.score_texts(arguments["completions"], **functions)


def _matches(pattern: re.Pattern[str], text: str, prompt: object) -> bool:
    return bool(pattern.search(text))


def _replay(arguments: Flags) -> "xr.Dataset":
    from ..analysis.causal.replay import wrong_and_settled

    settling = flags.take(arguments, ["tail", "floor"])
    if arguments.pop("remove"):
        return tlt.replay(targets=arguments["run"]["prompt"], **arguments)
    targets, sources = wrong_and_settled(arguments["run"], **settling)
    return tlt.replay(targets=targets, sources=sources, **arguments)


@click.command("fit-probe", help=purpose("fit_probe"))
@click.argument("run", type=flags.result)
@flags.of("fit_probe", "run")
@click.option("--out", required=True, type=Path, help="The file for the probe.")
@click.option("--overwrite", is_flag=True, help="Replace the file.")
def fit_probe(out: Path, overwrite: bool, **typed: object) -> None:
    echo(f"Wrote {tlt.save(tlt.fit_probe(**flags.take(typed)), out, overwrite=overwrite)}")


COMMANDS = (
    *map(analysis, ("margins", "early_exit", "aggregate", "similarity")),
    analysis(
        "centroid_tokens",
        click.option("--top", "n", default=5, show_default=True, help="Tokens on each side."),
        click.option("--contrast", nargs=2, help="Two groups, whose centroids are subtracted."),
        name="tokens",
        call=_tokens,
        without="n contrast",
    ),
    analysis("token_span_map", name="token-map"),
    analysis("probe", call=_probe),
    analysis("compare", call=_compare),
    analysis(
        "score_texts",
        click.option("--match", multiple=True, required=True, help="NAME=REGEX: whether a text holds that; repeat."),
        call=_scores,
    ),
    analysis(
        "replay",
        click.option("--remove", is_flag=True, help="Remove the terms from all prompts, instead of substituting."),
        flags.of("stability", only="tail floor"),
        call=_replay,
        without="targets sources",
    ),
    fit_probe,
)
