"""Commands that run an experiment into a folder."""

import random
from pathlib import Path
from typing import Any

import click

import tl_trajectory as tlt

from . import flags
from .analyses import component, pairing, wrong_and_settled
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
    chosen = windows if windows in ("all", "paper") else flags.integers(None, None, windows) or ()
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
def substitution_sweep(
    component: str,
    layers: list[int],
    pairing: str,
    n_targets: int | None,
    n_sources: int,
    run: Path | None,
    tail: int | None,
    floor: float,
    **given: Any,
) -> None:
    """Patch stable-correct prompts into wrong ones, live and as a replay."""
    model, prompts, options = flags.work_of(given)
    if run is None and "shard" in options:
        raise click.UsageError("All shards must use the same pairs. Trace the prompts first, and pass --run.")
    traced = (
        tlt.load(run) if run else tlt.trace(model, prompts, keep=(), **options | {"out": options["out"] / "baseline"})
    )
    by_id, rng = {prompt.id: prompt for prompt in prompts}, random.Random(given["seed"])
    wrong, settled = ([by_id[id] for id in ids if id in by_id] for ids in wrong_and_settled(traced, tail, floor))
    sizes = ((wrong, n_targets or len(wrong)), (settled, n_sources), (wrong, n_sources))
    targets, sources, controls = (rng.sample(pool, min(n, len(pool))) for pool, n in sizes)
    arguments = {
        "targets": targets,
        "sources": sources,
        "controls": controls,
        "pairing": pairing,
        "seed": given["seed"],
    }
    publish(tlt.substitution_sweep(model, component, layers, **arguments, **options), options["out"])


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
