"""Commands that run an experiment into a folder."""

from pathlib import Path
from typing import Any

import click

import tl_trajectory as tlt

from . import flags
from .analyses import component, pairing
from .output import publish

baseline = click.option("--run", type=Path, help="A run of the same prompts; by default they are traced first.")


@click.command("skip-sweep")
@flags.running
@click.option("--width", default=4, show_default=True, help="Blocks in a window.")
@click.option("--windows", default="all", show_default=True, help="all, paper, or first blocks such as 0,4,8.")
@baseline
@flags.center
def skip_sweep(windows: str, run: Path | None, **given: Any) -> None:
    """Skip windows of blocks, and count flipped choices."""
    model, prompts, options = flags.work_of(given)
    chosen: Any = windows if windows in ("all", "paper") else flags.integers(None, None, windows) or ()
    result = tlt.skip_sweep(
        model, prompts, windows=chosen, run=tlt.load(run) if run else None, seed=given["seed"], **options
    )
    publish(result, options["out"])


@click.command("substitution-sweep")
@flags.running
@component
@pairing
@click.option("--targets", "n_targets", type=click.IntRange(1), help="Sample this many of the wrong prompts.")
@click.option(
    "--sources", "n_sources", default=32, type=click.IntRange(1), help="At most this many sources, and controls."
)
@baseline
@flags.settling
def substitution_sweep(component: Any, layers: list[int], run: Path | None, **given: Any) -> None:
    """Patch stable-correct prompts into wrong ones, live and as a replay."""
    model, prompts, options = flags.work_of(given)
    traced = tlt.load(run) if run else None
    result = tlt.substitution_sweep(
        model, component, layers, prompts=prompts, run=traced, seed=given["seed"], **options
    )
    publish(result, options["out"])


@click.command("span-effects")
@flags.running
@click.option("--span", "spans", multiple=True, help="A span's name; repeat. Or: sentences. By default all spans.")
@click.option("--method", default="delete", type=click.Choice(["delete", "mask"]), show_default=True)
def span_effects(spans: tuple[str, ...], **given: Any) -> None:
    """Delete or mask each span, and group the effects by role."""
    model, prompts, options = flags.work_of(given)
    chosen = spans[0] if len(spans) == 1 else spans or None
    publish(tlt.span_effects(model, prompts, chosen, seed=given["seed"], **options), options["out"])


@click.command("order-control")
@flags.running
@flags.settling
def order_control(**given: Any) -> None:
    """Rotate the options, and see whether choices and regimes survive."""
    model, prompts, options = flags.work_of(given)
    publish(tlt.order_control(model, prompts, seed=given["seed"], **options), options["out"])


@click.command("apply-probe")
@flags.running
@click.option("--probe", required=True, type=Path, help="From fit-probe.")
def apply_probe(probe: Path, **given: Any) -> None:
    """Score prompts with a fitted probe."""
    model, prompts, options = flags.work_of(given)
    publish(tlt.apply_probe(model, tlt.load(probe), prompts, **options), options["out"])


COMMANDS = (skip_sweep, substitution_sweep, span_effects, order_control, apply_probe)
