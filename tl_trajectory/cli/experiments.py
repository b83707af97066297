"""Commands that run a model on prompts. Each has the flags of its function's arguments."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import tl_trajectory as tlt

from . import flags
from .declared import parameters, purpose
from .edits import ELSEWHERE, array, by_layer, editing, edits_of, flagged_source
from .flags import Decorator, Flags
from .output import publish, save_and_publish

# Finishes a function's arguments, given all the flags as they were typed.
Adapter = Callable[[Flags, Flags], None]


def experiment(
    function: str,
    *own: Decorator,
    adapt: Adapter | None = None,
    without: str = "",
    is_stored: bool = True,
    **named: str,
) -> click.Command:
    """The command of a function of a model and prompts. `own` flags stand in for the arguments `without`.

    A function that `is_stored` writes its own folder.
    """
    known = parameters(function)

    def run(by: tuple[str, ...], **typed: object) -> None:
        model, prompts, arguments = flags.work_of(typed)
        seed = flags.take(dict(typed), ["seed"])
        arguments |= {"prompts": prompts, **(seed if "seed" in known else {})}
        if "edits" in known:
            labelled = list(edits_of(arguments, prompts, seed.get("seed", 0), function == "patch_sweep"))
            arguments["edits"] = dict(labelled) if function == "sweep" else [edit for _, edit in labelled]
        if arguments.get("keep") == "none":
            arguments["keep"] = ()
        if adapt:
            adapt(arguments, typed)
        if is_stored:
            publish(getattr(tlt, function)(model, **arguments), arguments["out"], by)
        else:
            out = arguments.pop("out")
            overwrite = arguments.pop("overwrite", False)
            save_and_publish(getattr(tlt, function)(model, **arguments), out, overwrite)

    derived = flags.of(function, f"model prompts edits seed {without}", **named)
    command = flags.together(derived, *own, *[editing] * ("edits" in known), flags.by, flags.running)(run)
    return click.command(function.replace("_", "-"), help=purpose(function))(command)


def _receivers(texts: list[str]) -> dict[str, dict[int, list[int]]]:
    heads: dict[str, list[str]] = {}
    for component, _, head in (text.partition(":") for text in texts):
        heads.setdefault(component, []).append(head)
    try:
        return {component: by_layer(",".join(own)) for component, own in heads.items()}
    except ValueError:
        raise click.UsageError("--receiver takes logits alone, or inputs of heads such as query:9.6.") from None


def with_sources(arguments: Flags, typed: Flags) -> None:
    """By default the paired column, or under noise the prompts themselves."""
    from ..edits.sources import NAMED

    sources = typed["sources"]
    if sources is None and not (typed["paired_with"] or typed.get("noise")):
        raise click.UsageError("Pass --paired-column or --sources.")
    if sources is None:
        arguments["sources"] = "paired" if typed["paired_with"] else arguments["prompts"]
    elif sources not in NAMED:
        if str(sources).isalpha() and not Path(str(sources)).exists():  # it would be looked for on the hub
            raise click.UsageError(f"--sources {sources} is not known. Use one of {', '.join(NAMED)}, or a file.")
        arguments["sources"] = flags.prompts_of(typed | {"data": sources, "paired_with": None})


def _patching(arguments: Flags, typed: Flags) -> None:
    is_elsewhere = any(typed[name] is not None for name in (*ELSEWHERE, "source_array"))
    if typed["component"] != "knockout" and (typed["sources"] or typed["paired_with"] or not is_elsewhere):
        with_sources(arguments, typed)
    arguments["sources"] = flagged_source(typed, arguments.get("sources"))
    if typed["along"]:
        arguments["along"] = array(typed["along"])
    if typed["over"] in ("layer", "None"):
        arguments["over"] = None
    if receivers := arguments.pop("receivers"):
        arguments["receivers"] = "logits" if receivers == ("logits",) else _receivers(receivers)


def _steps(arguments: Flags, typed: Flags) -> None:
    if not arguments.get("rollouts"):
        arguments["seed"] = arguments.get("seed", 0) if "temperature" in arguments else None
    if name := arguments.pop("reasoning_column", None):
        arguments["reasoning"] = [prompt.meta.get(name.lower()) for prompt in arguments["prompts"]]
        if None in arguments["reasoning"]:
            missing = arguments["prompts"][arguments["reasoning"].index(None)]
            raise click.ClickException(f"{missing.name} has no value in the column {name!r}.")


def numbers(text: str) -> list[float]:
    """Separated by commas."""
    return list(map(float, text.split(",")))


def texts(path: str) -> "list[tlt.Prompt]":
    """Those of a file."""
    return tlt.read_prompts(path)


def windows(text: str) -> str | list[int]:
    """Those of `skip_sweep`."""
    return text if text in ("all", "paper") else flags.integers(text)


@click.command("fit-lens", help=purpose("fit_lens"))
@flags.of("fit_lens", only="positions steps row_tokens")
@flags.together(flags.model, flags.reading, flags.formats)
@click.option("--out", required=True, type=Path, help="The folder of the lens, for --lens.")
@click.option("--overwrite", is_flag=True, help="Replace a lens that is there.")
@flags.of("Settings", only="stack bos eos chat system chat_template_kwargs chat_date max_tokens too_long")
def fit_lens(**typed: Any) -> None:
    from ..lenses.tuned import refuse_occupied

    refuse_occupied(typed["out"], typed["overwrite"])
    model, texts, arguments = flags.work_of(typed)
    saving = flags.take(arguments, ["out", "overwrite"])
    lens = tlt.fit_lens(model, texts, seed=typed["seed"] or 0, **arguments)
    publish(lens.fit, lens.save(saving["out"], overwrite=saving["overwrite"]))


sources = click.option(
    "--sources", help="zeros, mean, or a file in the prompts' order; by default the --paired-column."
)
COMMANDS = (
    experiment("trace"),
    experiment("trace_tokens"),
    experiment(
        "trace_steps",
        click.option("--reasoning-column", help="The column of each prompt's chain; by default the model writes it."),
        adapt=_steps,
        without="reasoning",
    ),
    experiment(
        "patch_sweep",
        sources,
        click.option("--receiver", "receivers", multiple=True, help="logits, or such as query:9.6; repeat."),
        adapt=_patching,
        without="sources receivers reference along",
        positions="--patch-at",
    ),
    experiment("sweep"),
    experiment("edge_sweep", sources, adapt=with_sources, without="sources reference", edges="--edge"),
    experiment(
        "find_circuit",
        sources,
        click.option("--size", type=flags.integers, help="The number of edges, or several such as 50,100."),
        adapt=with_sources,
        without="sources reference test size",
    ),
    experiment(
        "skip_sweep",
        click.option("--windows", type=windows, help="all (the default), paper, or first blocks such as 0,4,8."),
        without="windows",
    ),
    experiment("substitution_sweep", without="targets sources controls", n_targets="--targets", n_sources="--sources"),
    experiment("span_effects", spans="--span"),
    experiment("order_control"),
    experiment("generate"),
    experiment(
        "steering_sweep",
        click.option("--doses", type=numbers, help="Such as -2,-1,1,2, in units of the direction."),
        click.option("--texts", type=texts, help="A file of ordinary text, on which the cost is measured."),
        click.option("--direction", required=True, type=array, help="From find-direction, or a .npy of vectors."),
        without="doses texts direction",
    ),
    experiment("find_direction", without="others", is_stored=False),
    experiment(
        "describe_units",
        click.option("--neurons", "units", required=True, type=by_layer, help="Such as 3.17,3.40."),
        adapt=lambda arguments, typed: arguments.update(texts=arguments.pop("prompts"), component="mlp"),
        without="texts component units",
        is_stored=False,
    ),
    experiment("apply_probe"),
    fit_lens,
)
