"""Rerun the study of either paper on any model and data. The defaults are the papers' settings.

Every step writes to its own folder under --out, so the same command resumes.
"""

from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd

import tl_trajectory as tlt
from tl_trajectory.cli import Commands, flags
from tl_trajectory.cli.output import publish, show
from tl_trajectory.stats.intervals import mean_interval


@click.group(cls=Commands)
def main() -> None:
    """Rerun a paper's study."""


def step(title: str, result: Any, folder: Path | None = None) -> None:
    click.echo(f"== {title}")
    if isinstance(result, pd.DataFrame):
        show(result)
    else:
        publish(result, folder)


def drawn(items: Sequence[Any], n: int, seed: int) -> list[Any]:
    return [items[i] for i in sorted(np.random.default_rng(seed).permutation(len(items))[:n])]


def means(columns: dict[Any, Any]) -> pd.DataFrame:
    """Each column's mean over prompts, with its interval."""
    rows = {name: mean_interval(np.asarray(values)) for name, values in columns.items()}
    return pd.DataFrame.from_dict(rows, orient="index", columns=["mean", "mean_low", "mean_high"])


def terms_by_regime(run: Any) -> pd.DataFrame:
    """Each term's total from layer 1, in the stable-correct prompts and in all; and what is left beyond chance."""
    is_settled = (tlt.regimes(run) == "stable_correct").values
    columns = {}
    for method in ("step", "net", *(["written"] if "rescale_term" in run and "calibrate" not in run.attrs else [])):
        totals = tlt.decompose(run, method).isel(layer=slice(1, None)).sum("layer")
        for component in totals.component.values:
            columns[f"{method}, {component}, stable-correct"] = totals.sel(component=component)[is_settled]
            columns[f"{method}, {component}, all"] = totals.sel(component=component)
    excess = tlt.decompose(run, "excess").isel(layer=slice(1, None)).sum("layer", skipna=False)
    columns |= {f"excess, {name}, all": excess.sel(component=name) for name in excess.component.values}
    return means(columns)


@main.command()
@flags.running
@click.option("--per-regime", default=150, show_default=True, help="The balanced subset.")
@click.option("--layers", type=flags.integers, help="By default 20-27, scaled down for models of under 28 layers.")
@click.option("--spans", "n_spans", default=600, show_default=True, help="Prompts for span deletion; 0 for none.")
@click.option("--targets", "n_targets", default=300, show_default=True, help="Targets of live substitution, or 0.")
@click.option("--sources", "n_sources", default=150, show_default=True, help="Its sources, and as many controls.")
@click.option("--orders", "n_orders", default=600, show_default=True, help="Prompts for the order control, or 0.")
@click.option("--patches", "n_patches", default=0, show_default=True, help="Prompts for a map of the MLPs by layer.")
def wisdom(
    per_regime: int,
    layers: list[int] | None,
    n_spans: int,
    n_targets: int,
    n_sources: int,
    n_orders: int,
    n_patches: int,
    **given: Any,
) -> None:
    """The Shape of Wisdom, on at most 3,000 questions unless --limit is given."""
    name, prompts, options = flags.work_of(given)
    seed = given["seed"] or 0
    out = options.pop("out")
    model = tlt.load_model(name, **options.pop("load"))
    prompts = drawn(prompts, given["limit"] or 3000, seed)
    run = tlt.trace(model, prompts, out=out / "run", **options)
    step("Regimes", run, out / "run")
    step("Terms", terms_by_regime(run))
    step("Early exit", tlt.summary(tlt.early_exit(run))[["accuracy", "agreement", "steadiness_auc", "lead_auc"]])
    scale = min(1, run.sizes["layer"] / 28)
    layers = layers or list(range(round(20 * scale), round(28 * scale)))
    by_id = {prompt.id: prompt for prompt in prompts}
    regime = tlt.regimes(tlt.balanced_subset(run, per_regime, seed=seed)).to_series()
    wrong = list(regime.index[regime.str.endswith("_wrong")])
    settled = list(regime.index[regime == "stable_correct"])
    components = ("cross_attention" if "cross_attention" in run.stage else "attention", "mlp")
    if wrong and settled:
        replay = partial(tlt.replay, run, layers=layers, targets=wrong, sources=settled)
        replays = {
            f"{component}, {method}": tlt.summary(replay(component, method=method)).iloc[0]
            for component, method in product(components, ("step", "net"))
        }
        step(f"Replay on layers {layers[0]}-{layers[-1]}", pd.DataFrame(replays).T)
    sizes = {"targets": (wrong, n_targets), "sources": (settled, n_sources), "controls": (wrong, n_sources)}
    pairs = {role: [by_id[id] for id in drawn(ids, n, seed + i)] for i, (role, (ids, n)) in enumerate(sizes.items())}
    for component in components if n_targets else ():
        live = tlt.substitution_sweep(
            model, component, layers, **pairs, method="step", seed=seed, out=out / component, **options
        )
        step(f"Live substitution: {component}", live, out / component)
    if n_spans:
        chosen = [by_id[id] for id in drawn(regime.index, n_spans, seed)]
        step(
            "Span deletion",
            tlt.span_effects(model, chosen, threshold=0.05, seed=seed, out=out / "spans", **options),
            out / "spans",
        )
    if n_orders:
        order = tlt.order_control(model, drawn(prompts, n_orders, seed), out=out / "order", **options)
        step("Order control", order, out / "order")
        step("Averaged over rotations", tlt.margins(order))
        step("Its terms", terms_by_regime(tlt.margins(order)))
    if n_patches:
        targets, sources = ([by_id[id] for id in drawn(ids, n_patches, seed)] for ids in (wrong, settled))
        n_pairs = min(len(targets), len(sources))
        arguments = {
            "sources": sources[:n_pairs],
            "over": None,
            "positions": "decision",
            "align": "end",
            "out": out / "map",
        }
        step("MLPs by layer", tlt.patch_sweep(model, targets[:n_pairs], "mlp", **arguments, **options), out / "map")


@main.command()
@flags.running
@flags.by
@click.option("--per-group", default=10_000, show_default=True, help="Prompts in a condition.")
@click.option("--label", help="A field for the probe.")
@click.option("--skips", "n_skips", default=500, show_default=True, help="Prompts for block skipping; 0 for none.")
@click.option("--run", "saved", type=Path, help="A run of these prompts, which are then not traced again.")
@click.option("--center/--no-center", default=False, help="The paper does not centre.")
def trajectory(
    by: tuple[str, ...], per_group: int, label: str | None, n_skips: int, saved: Path | None, center: bool, **given: Any
) -> None:
    """Logit-Trajectory, on prompts cut to 256 tokens unless --max-tokens is given."""
    name, prompts, options = flags.work_of(given)
    seed = given["seed"] or 0
    out = options.pop("out")
    model = tlt.load_model(name, **options.pop("load"))
    options = {"max_tokens": 256, "too_long": "cut" if prompts[0].options else "cut_end", **options}
    groups: dict[Any, list[tlt.Prompt]] = {}
    for prompt in prompts:
        groups.setdefault(tuple(prompt.meta.get(field) for field in by), []).append(prompt)
    prompts = [prompt for group in groups.values() for prompt in drawn(group, per_group, seed)]
    run = (
        tlt.load(saved)
        if saved
        else tlt.trace(model, prompts, keep=("states", "vocabulary"), out=out / "run", **options)
    )
    overall = tlt.aggregate(run, center=center, seed=seed)
    if by:
        geometry = tlt.aggregate(run, by=by, center=center, seed=seed)
        tlt.save(geometry, out / "geometry.nc", overwrite=True)
        coherence = {
            "own group": geometry.corrected_coherence.mean(),
            "all prompts": overall.corrected_coherence.mean(),
        }
        step("Corrected coherence", pd.DataFrame({name: [float(value)] for name, value in coherence.items()}))
        step("Similarity", tlt.similarity(run, by=by, center=center, seed=seed), out / "similarity")
    third = run.sizes["layer"] // 3
    curves = {
        "rotation": overall.corrected_rotation.values[0, 2:],
        "cosine with the whole path": np.diagonal(overall.corrected_span_cosine[0], 1),
        "coherence": overall.corrected_coherence.values[0, 1:],
    }
    thirds = {name: [values[:third].mean(), values[-third:].mean()] for name, values in curves.items()}
    step("The mean update, corrected", pd.DataFrame(thirds, ["first third", "last third"]).T)
    if label:
        step("Probe", tlt.probe(run, label, center=center, seeds=(500, 1000, 1500)), out / "probe")
    if n_skips:
        arguments = {"windows": "all", "run": run, "center": center, "seed": seed, "out": out / "skips"}
        sweep = tlt.skip_sweep(model, drawn(prompts, n_skips, seed), 4, corrected=False, **arguments, **options)
        step("Block skipping, with the paper's windows", sweep, out / "skips")


if __name__ == "__main__":
    main()
