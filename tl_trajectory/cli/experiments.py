"""Commands that run an experiment into a folder."""

import re
from pathlib import Path
from typing import Any

import click

import tl_trajectory as tlt

from . import flags
from .analyses import component, pairing, terms
from .output import guard_folder, publish

baseline = click.option("--run", type=Path, help="A run of the same prompts; by default they are traced first.")


@click.command("skip-sweep")
@flags.running
@click.option("--width", default=4, show_default=True, help="Blocks in a window.")
@click.option("--windows", default="all", show_default=True, help="all, paper, or first blocks such as 0,4,8.")
@baseline
@flags.center
@flags.corrected
def skip_sweep(windows: str, run: Path | None, **flag_values: Any) -> None:
    """Skip windows of blocks, and count flipped choices."""
    model, prompts, options = flags.work_of(flag_values)
    chosen: Any = windows if windows in ("all", "paper") else flags.integers_in(windows)
    traced = tlt.load(run) if run else None
    result = tlt.skip_sweep(model, prompts, windows=chosen, run=traced, seed=flag_values["seed"], **options)
    publish(result, options["out"])


@click.command("substitution-sweep")
@flags.running
@component
@pairing
@terms
@click.option("--targets", "n_targets", type=click.IntRange(1), help="Sample this many of the wrong prompts.")
@click.option(
    "--sources", "n_sources", default=32, type=click.IntRange(1), help="At most this many sources, and controls."
)
@baseline
@flags.settling
def substitution_sweep(component: Any, layers: list[int], run: Path | None, **flag_values: Any) -> None:
    """Patch stable-correct prompts into wrong ones, live and as a replay."""
    model, prompts, options = flags.work_of(flag_values)
    traced = tlt.load(run) if run else None
    result = tlt.substitution_sweep(
        model, component, layers, prompts=prompts, run=traced, seed=flag_values["seed"], **options
    )
    publish(result, options["out"])


@click.command("span-effects")
@flags.running
@click.option("--span", "spans", multiple=True, help="A span's name; repeat. Or: sentences. By default all spans.")
@click.option("--method", default="delete", type=click.Choice(["delete", "mask"]), show_default=True)
@click.option("--threshold", type=float, help="Add the paper's effect-based labels, whose threshold is 0.05.")
def span_effects(spans: tuple[str, ...], **flag_values: Any) -> None:
    """Delete or mask each span, and group the effects by role."""
    model, prompts, options = flags.work_of(flag_values)
    chosen = spans[0] if len(spans) == 1 else spans or None
    publish(tlt.span_effects(model, prompts, chosen, seed=flag_values["seed"], **options), options["out"])


@click.command("order-control")
@flags.running
@flags.settling
def order_control(**flag_values: Any) -> None:
    """Rotate the options, and see whether choices and regimes survive."""
    model, prompts, options = flags.work_of(flag_values)
    publish(tlt.order_control(model, prompts, **options), options["out"])


@click.command("apply-probe")
@flags.running
@click.option("--probe", required=True, type=Path, help="From fit-probe.")
def apply_probe(probe: Path, **flag_values: Any) -> None:
    """Score prompts with a fitted probe."""
    model, prompts, options = flags.work_of(flag_values)
    publish(tlt.apply_probe(model, tlt.load(probe), prompts, **options), options["out"])


def _field(prompts: "list[tlt.Prompt]", name: str) -> list[Any]:
    if missing := [prompt.id for prompt in prompts if prompt.meta.get(name.lower()) is None]:
        raise click.ClickException(f"Prompt {missing[0]!r} has no value in the column {name!r}.")
    return [prompt.meta[name.lower()] for prompt in prompts]


def _patched_positions(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> list[int | str] | None:
    return [flags.index_or_name(text) for text in texts] or None


def _receivers(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> object:
    if texts in ((), ("logits",)):
        return texts[0] if texts else None
    circuits: dict[str, dict[int, list[int]]] = {}
    for text in texts:
        if not (match := re.fullmatch(r"(query|key|value):(\d+)\.(\d+)", text)):
            raise click.BadParameter(f"{text!r} is neither logits alone nor a head's input such as query:9.6.")
        circuits.setdefault(match[1], {}).setdefault(int(match[2]), []).append(int(match[3]))
    return circuits


@click.command("patch-sweep")
@flags.running
@click.option(
    "--component", required=True, help="residual, residual_pre, attention, mlp, query, key, value, pattern, …"
)
@click.option("--sources", help="zeros, mean, or a file in the prompts' order; by default the --paired-column.")
@click.option("--over", default="position", type=click.Choice(["position", "span", "head", "layer"]), show_default=True)
@click.option("--method", default="exact", type=click.Choice(["exact", "gradient"]), show_default=True)
@click.option("--layers", callback=flags.integers, help="Such as 16-19; by default all.")
@click.option("--width", default=1, show_default=True, help="Blocks that a cell patches.")
@click.option("--patch-at", "positions", multiple=True, callback=_patched_positions, help="Only this position; repeat.")
@click.option("--align", type=click.Choice(["end", "spans"]), help="For pairs of unequal length.")
@click.option(
    "--receiver", "receivers", multiple=True, callback=_receivers, help="logits, or such as query:9.6; repeat."
)
@click.option("--audit", default=20, show_default=True, help="Exact cells for each prompt, with --method gradient.")
@click.option("--noise", help="Add noise to this span. Without sources, this is causal tracing.")
@flags.by
def patch_sweep(sources: Any, over: str, noise: str | None, by: tuple[str, ...], **flag_values: Any) -> None:
    """Patch each cell of a map from a source, and see what restores the answer."""
    if not (sources or flag_values["paired_with"] or noise):
        raise click.UsageError("Pass --paired-column or --sources.")
    model, prompts, options = flags.work_of(flag_values)
    if sources is None:
        sources = "paired" if flag_values["paired_with"] else prompts
    elif sources not in ("zeros", "mean", "paired"):
        _, sources, _ = flags.work_of(flag_values | {"data": sources, "paired_with": None})
    options |= {
        "over": None if over == "layer" else over,
        "edits": [tlt.Noise(noise, seed=flag_values["seed"])] if noise else [],
    }
    publish(tlt.patch_sweep(model, prompts, sources=sources, seed=flag_values["seed"], **options), options["out"], by)


@click.command("trace-tokens")
@flags.running
@flags.keeping
@click.option("--span", help="Only the positions of this span.")
@flags.by
def trace_tokens(by: tuple[str, ...], **flag_values: Any) -> None:
    """Trace every position, with the next token as its answer."""
    model, prompts, options = flags.work_of(flag_values)
    publish(tlt.trace_tokens(model, prompts, **options), options["out"], by)


@click.command("trace-steps")
@flags.running
@flags.keeping
@click.option("--reasoning-column", help="The column of each prompt's chain; by default the model writes it.")
@click.option("--cue", help="What asks for the answer after each cut.")
@click.option("--opening", help="What starts every chain.")
@click.option("--max-new-tokens", type=int, help="The longest chain that the model writes; by default 256.")
@click.option("--temperature", type=float, help="Sample the chains, with --seed; by default they are greedy.")
@flags.by
def trace_steps(reasoning_column: str | None, by: tuple[str, ...], **flag_values: Any) -> None:
    """Trace each cut of a chain of thought."""
    model, prompts, options = flags.work_of(flag_values)
    reasoning = _field(prompts, reasoning_column) if reasoning_column else None
    seed = flag_values["seed"] if "temperature" in options else None
    publish(tlt.trace_steps(model, prompts, reasoning, seed=seed, **options), options["out"], by)


@click.command("fit-lens")
@click.option("--model", required=True, help="A Hugging Face name or a folder.")
@click.option("--out", required=True, type=Path, help="The folder of the lens, for --lens.")
@click.option("--overwrite", is_flag=True, help="Replace a lens that is there.")
@click.option("--positions", default="all", type=click.Choice(["all", "decision"]), show_default=True)
@click.option("--steps", default=0, show_default=True, help="Of descent on the KL divergence, after the regression.")
@click.option("--row-tokens", default=128, show_default=True, help="Long texts are split into rows of this length.")
@flags.reading
@flags.loading
@flags.stack
@flags.tokenizing
@flags.formats
def fit_lens(model: str, out: Path, overwrite: bool, **flag_values: Any) -> None:
    """Fit a tuned lens, and compare it with the plain one on held-out text."""
    from ..lenses.tuned import refuse_occupied

    refuse_occupied(out, overwrite)
    guard_folder(out, overwrite)
    seed = flag_values["seed"]
    texts = flags.prompts_of(flag_values)
    load = flags.take(flag_values, flags.LOADING)
    lens = tlt.fit_lens(model, texts, seed=seed, load=load, **flags.take(flag_values, list(flag_values)))
    publish(lens.fit, lens.save(out, overwrite=overwrite))


COMMANDS = (
    fit_lens,
    patch_sweep,
    trace_tokens,
    trace_steps,
    skip_sweep,
    substitution_sweep,
    span_effects,
    order_control,
    apply_probe,
)
