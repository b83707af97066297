"""How often each 95% interval holds the truth, and each 5% test rejects a true hypothesis.

A population is a result, simulated or real. Samples of its prompts go through the toolkit's own analyses.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import click
import directions
import nulls
import numpy as np
import pandas as pd
import populations
import writing
import xarray as xr
from groupings import GROUPINGS, taken

import tl_trajectory as tlt
from tl_trajectory.analysis.catalog import restated
from tl_trajectory.analysis.causal.edge_sweep import edge_means
from tl_trajectory.analysis.decisions.fit_lens import fit_statistics
from tl_trajectory.analysis.reporting.conclusions import account_of
from tl_trajectory.cli import flags
from tl_trajectory.stats.independence import groups_of
from tl_trajectory.stats.intervals import POWERS, by_group, cosine, nanmean

Rng = np.random.Generator
Values = dict[str, np.ndarray]
# These describe samples of one size, so their truth is their mean over the samples.
OF_THE_SIZE = "within between gap layer_gap within_by_layer between_by_layer accuracy auc state_auc gain_over_state"


def prompts(population: xr.Dataset, n: int, rng: Rng) -> xr.Dataset:
    return taken(population, rng.integers(population.sizes["prompt"], size=n))


def of_each_group(population: xr.Dataset, n: int, rng: Rng) -> xr.Dataset:
    groups = (np.flatnonzero(population["group"].values == group) for group in (0, 1))
    return taken(population, np.concatenate([rng.choice(rows, n) for rows in groups]))


def pairs(population: xr.Dataset, n: int, rng: Rng) -> xr.Dataset:
    """n targets, with a quarter as many sources and controls, but at least 8."""
    is_control = (population["pair"].values == "control").any(0)
    is_source = (population["pair"].values == "same_answer").any(0)
    sources = np.concatenate([rng.choice(np.flatnonzero(own), max(8, n // 4)) for own in (is_source, is_control)])
    return prompts(population.isel(source=sources).assign_coords(source=range(len(sources))), n, rng)


def chains(population: xr.Dataset, n: int | None, rng: Rng | None) -> xr.Dataset:
    """Each three prompts of about the same margin are the cuts of one chain."""
    n_chains = population.sizes["prompt"] // 3
    rows = np.argsort(population["margin"].values[:, -1])[: 3 * n_chains].reshape(-1, 3)
    rows = rows if rng is None else rows[rng.integers(n_chains, size=n)]
    number = np.arange(rows.size)
    columns = {"parent": number // 3, "step": number % 3, "n_steps": 0 * number + 2}
    cuts = taken(population, rows.ravel()).assign({name: ("prompt", values) for name, values in columns.items()})
    return cuts.assign_attrs(rows="steps", metadata=list(columns))


def shuffled(sample: xr.Dataset, name: str) -> xr.DataArray:
    return sample[name].copy(data=np.random.default_rng(0).permutation(sample[name].values))


def values_of(result: xr.Dataset | pd.DataFrame) -> Values:
    return {str(name): np.asarray(values) for name, values in result.items()}


def statistics(sample: xr.Dataset) -> Values:
    return values_of(restated(sample))


def summary(run: xr.Dataset) -> Values:
    return values_of(tlt.summary(run.drop_dims("axis")))


def summary_of_chains(cuts: xr.Dataset) -> Values:
    lens_fit = fit_statistics(cuts["boundary"].values, cuts["boundary"].values, cuts["parent"].values)
    return summary(cuts) | {name: values for name, (_, values) in lens_fit.items() if name.startswith("kl")}


def replay(run: xr.Dataset) -> Values:
    """One group's terms take the place of the other's."""
    targets, sources = (run["prompt"].values[run["group"].values == group] for group in (0, 1))
    late = range(run.sizes["layer"] * 2 // 3, run.sizes["layer"])
    replayed = partial(tlt.replay, run, "mlp", late, targets=targets)
    removal = {f"removal_{name}": values for name, values in values_of(replayed()).items()}
    return values_of(replayed(sources=sources)) | removal


def geometry_truth(run: xr.Dataset) -> Values:
    """On a whole population, the paper's values are the true ones."""
    whole = values_of(tlt.aggregate(run))
    names = ("coherence", "rotation", "span_cosine")
    return whole | {f"corrected_{name}": whole[name] for name in names} | {"held_out_coherence": whole["coherence"]}


def similarity_truth(run: xr.Dataset) -> Values:
    centroids = tlt.aggregate(run, by="group")["centroid"].values
    by_layer = 1 - cosine(*centroids)
    return {"layer_corrected_gap": by_layer, "corrected_gap": nanmean(by_layer)}


def similarity(run: xr.Dataset) -> Values:
    result = values_of(tlt.similarity(run, by="group", permutations=1))
    return {name: values[0] if name.startswith("corrected") else values for name, values in result.items()}


def no_groups(run: xr.Dataset) -> Values:
    result = tlt.similarity(run, by=shuffled(run, "group"), permutations=199)
    return {"p_value": result["p_value"].values, "layer_p_value": result["layer_p_value"].min().values}


def no_tie(run: xr.Dataset) -> Values:
    labelled = run[["margin", "correct"]].assign(label=shuffled(run, "answer")).assign_attrs(answer_field="label")
    return {"label_tie_p_value": tlt.summary(labelled).get("label_tie_p_value", np.nan)}


def no_length_tie(run: xr.Dataset) -> Values:
    lengths = run["choice_tokens"].copy(data=np.random.default_rng(0).permutation(run["choice_tokens"].values))
    return {"length_tie_p_value": tlt.summary(run.assign(choice_tokens=lengths)).get("length_tie_p_value", np.nan)}


def claims(run: xr.Dataset) -> Values:
    """A claim that the findings make counts as a rejection."""
    return {name: np.array(float(not is_made)) for name, is_made in nulls.claims(run).items()}


def findings_under(kind: str, answers: Callable[..., xr.Dataset]) -> "Study":
    """The findings of samples whose answers are drawn anew."""
    return Study(kind, claims, lambda run, n, rng: answers(prompts(run, n, rng), rng=rng), of_tests=True)


def without_effects(effects: xr.Dataset) -> xr.Dataset:
    """The same population, with the true mean of every tested quantity moved to 0."""
    effects = effects.copy(deep=True)
    role = effects["span_role"].values
    for name in set(role.ravel()) - {""}:
        effects["centered_effect"].values[role == name] -= effects["centered_effect"].values[role == name].mean()
    drop = restated(effects)["deleted_option_drop"].values
    effects["option_drop"].values -= np.where(role == "correct_option", drop[0], drop[1])
    return effects


def p_values(sample: xr.Dataset) -> Values:
    return {name: values for name, values in statistics(sample).items() if name.endswith("p_value")}


def span_statistics(sample: xr.Dataset) -> Values:
    by_role = restated(sample).reindex(role=["correct_option", "competitor", "other_option"])
    return {name: values for name, values in values_of(by_role).items() if not name.endswith("p_value")}


@dataclass(frozen=True)
class Study:
    """`truth` takes the population; by default it is the analysis itself. A study of tests needs none."""

    kind: str
    analyse: Callable[[Any], Values]
    draw: Callable[[xr.Dataset, int, Rng], Any] = prompts
    truth: Callable[[xr.Dataset], Values] | None = None
    prepare: Callable[[xr.Dataset], xr.Dataset] = lambda population: population
    of_tests: bool = False


def one_group(run: xr.Dataset) -> xr.Dataset:
    return run.isel(prompt=run["group"].values == 0)


def probe(run: xr.Dataset) -> Values:
    return values_of(
        tlt.probe(
            run.drop_vars(["kl", "hidden_cosine", "centered_logit_cosine"], errors="ignore"),
            "group",
            k=[1],
            seeds=[0],
            folds=3,
        )
    )


def distinct_halves(population: xr.Dataset, n: int, rng: Rng) -> xr.Dataset:
    groups = (np.flatnonzero(population["group"].values == group) for group in (0, 1))
    return taken(population, np.concatenate([rng.permutation(rows)[: n // 2] for rows in groups]))


def drift_truth(run: xr.Dataset) -> Values:
    return dict.fromkeys(("r2", "cross_fitted_r2"), tlt.drift_regression(run)["cross_fitted_r2"].values)


def power_sums(values: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
    """What `edge_sweep` keeps of some shifts over (prompt, edge)."""
    totals = by_group(values, groups)
    sizes = by_group(np.ones(len(values)), groups)
    powers = POWERS[:4] if groups is None else POWERS
    return np.stack([sizes**of_size @ totals**of_total for of_total, of_size in powers])


def edge_scores(grid: xr.Dataset) -> Values:
    """Each cell of a map stands for an edge, of which only power sums are kept."""
    shifts = grid["shift"].values.reshape(grid.sizes["prompt"], -1)
    return {name: values for name, (_, values) in edge_means(power_sums(shifts, groups_of(grid))).items()}


def edge_claims(grid: xr.Dataset) -> Values:
    scores = edge_scores(grid)
    holds_zero = (scores["mean_shift_low"] <= 0) & (scores["mean_shift_high"] >= 0)
    sweep = grid.drop_dims(["layer", "head"]).assign({name: ("edge", own) for name, own in scores.items()})
    sweep = sweep.assign_coords(edge=[f"m{number}->logits" for number in range(len(holds_zero))])
    sweep = sweep.assign_attrs(kind="edge_sweep", n_prompts=grid.sizes["prompt"])
    return {"a clear edge": holds_zero.astype(float), "an edge in the findings": none_passes(sweep)}


def circuit_claim(circuit: xr.Dataset) -> Values:
    """The smaller of the random circuits keeps nothing of the gap."""
    return {"faithfulness above 0": np.array(float(not restated(circuit)["random_faithfulness_low"][0] > 0))}


def with_random_answers(run: xr.Dataset) -> xr.Dataset:
    return nulls.by_letter(run, nulls.SKEWED, np.random.default_rng(0))


def map_claim(grid: xr.Dataset) -> Values:
    return {"a clear cell": none_passes(grid)}


def none_passes(sweep: xr.Dataset) -> np.ndarray:
    return np.array(float(not any(finding.is_clear for finding in account_of(sweep).findings)))


def steering_claim(sweep: xr.Dataset) -> Values:
    return {"is_finding": 1.0 - restated(sweep)["is_finding"].values}


def direction_claim(found: xr.Dataset) -> Values:
    return {"auc": ((found["auc_low"] <= 0.5) & (found["auc_high"] >= 0.5)).values.astype(float)}


def of_directions(design: str) -> dict[str, Study]:
    """The studies of directions and steering, for one way in which prompts fall into groups."""
    found = partial(directions.direction, design=design)
    swept = partial(directions.one_direction, design=design)
    study = partial(Study, "run", prepare=directions.standardised)
    studies = {
        "find_direction": study(values_of, partial(found, contrast=1.5), lambda run: {}),
        "steering_sweep": study(statistics, swept, lambda run: statistics(swept(run, 3000, np.random.default_rng(0)))),
        "findings, meaningless direction": study(direction_claim, found, of_tests=True),
    }
    for name, contrast, relevance in (("meaningless", 0, 0), ("irrelevant", 8, 0), ("planted", 8, 1)):
        draw = directions.steering(design, contrast, relevance)
        studies[f"findings, {name} steering"] = study(steering_claim, draw, of_tests=True)
    return {f"{name}, {design}": own for name, own in studies.items()}


STUDIES = {
    "summary": Study("run", summary, truth=lambda run: summary(run) | {"drift_r2": drift_truth(run)["r2"]}),
    "rows with parents": Study(
        "run",
        summary_of_chains,
        chains,
        lambda run: summary_of_chains(cuts := chains(run, None, None)) | {"drift_r2": drift_truth(cuts)["r2"]},
    ),
    "decompose": Study("run", lambda run: statistics(tlt.decompose(run))),
    "drift_regression": Study("run", lambda run: values_of(tlt.drift_regression(run)), truth=drift_truth),
    "replay": Study("run", replay, of_each_group),
    "early_exit": Study("run", lambda run: values_of(tlt.early_exit(run))),
    "aggregate": Study("run", lambda run: values_of(tlt.aggregate(run)), truth=geometry_truth, prepare=one_group),
    "similarity": Study("run", similarity, of_each_group, similarity_truth),
    "probe": Study("run", probe, distinct_halves, lambda run: {}),
    "compare": Study("comparison", statistics),
    "skip_sweep": Study("skip_sweep", statistics),
    "span_effects": Study("span_effects", span_statistics),
    "order_control": Study("order_control", statistics),
    "patch_sweep": Study("patch_sweep", statistics),
    "edge_sweep": Study("patch_sweep", edge_scores),
    "find_circuit": Study("circuit", statistics),
    "substitution_sweep": Study("substitution_sweep", statistics, pairs),
    "test of similarity": Study("run", no_groups, of_each_group, of_tests=True),
    "test of labels": Study("run", no_tie, of_tests=True),
    "tests of spans": Study("span_effects", p_values, prepare=without_effects, of_tests=True),
    "test of lengths": Study("whole", no_length_tie, of_tests=True),
    "findings, map of noise": Study("null map", map_claim, of_tests=True),
    "findings, edges of noise": Study("null map", edge_claims, of_tests=True),
    "findings, random circuit": Study("circuit", circuit_claim, of_tests=True),
    "findings, random answers": Study("letters", claims, prepare=with_random_answers, of_tests=True),
    "findings, even letters": findings_under("letters", partial(nulls.by_letter, shares=nulls.EVEN)),
    "findings, skewed letters": findings_under("letters", partial(nulls.by_letter, shares=nulls.SKEWED)),
    "findings, even whole answers": findings_under("whole", partial(nulls.by_letter, shares=nulls.EVEN)),
    "findings, skewed whole answers": findings_under("whole", partial(nulls.by_letter, shares=nulls.SKEWED)),
    "findings, long whole answers": findings_under("whole", nulls.by_length),
    "findings, untrained model": Study("untrained", claims, of_tests=True),
    "findings, planted in letters": Study("planted letters", claims, of_tests=True),
    "findings, planted in whole answers": Study("planted whole", claims, of_tests=True),
}
for design in directions.DESIGNS:
    STUDIES |= of_directions(design)
for n_samples in (1, 20):
    STUDIES[f"score_texts, {n_samples} each"] = Study(
        "leanings", writing.score_estimates, partial(writing.scored, n_samples=n_samples), writing.score_truth
    )
# Here the size is the number of rollouts of a cut.
STUDIES["rollouts"] = Study(
    "leanings", values_of, partial(writing.rolled_out, kind="varied", n_steps=5), writing.rollout_truth
)
for path_kind, n_steps in (("flat", 1), ("flat", 5), ("flat", 30), ("planted", 10)):
    STUDIES[f"findings, {path_kind} chain of {n_steps}"] = Study(
        "leanings", writing.sentence_claims, partial(writing.rolled_out, kind=path_kind, n_steps=n_steps), of_tests=True
    )
# These are also run on groups of prompts, and their size is then the number of groups.
IN_GROUPS = (
    *"summary compare skip_sweep patch_sweep edge_sweep find_circuit".split(),
    *(f"findings, {null}" for null in ("random answers", "map of noise", "edges of noise", "random circuit")),
)
STUDIES |= {
    f"{name}, {how}": replace(STUDIES[name], draw=draw) for name in IN_GROUPS for how, draw in GROUPINGS.items()
}


def rates(name: str, population: xr.Dataset, n: int, draws: int) -> dict[str, float]:
    """For each interval its coverage, or for each test its share of rejections, over all samples and cells."""
    study = STUDIES[name]
    rng = np.random.default_rng(n)
    population = study.prepare(population)
    samples = defaultdict(list)
    with warnings.catch_warnings(action="ignore", category=tlt.TrajectoryWarning):
        for _ in range(draws):
            for variable, values in study.analyse(study.draw(population, n, rng)).items():
                samples[variable].append(values)
        if study.of_tests:
            pooled = {variable: np.concatenate(own, None) for variable, own in samples.items()}
            return {variable: np.mean(own[~np.isnan(own)] <= 0.05) for variable, own in pooled.items() if own.size}
        truth = (study.truth or study.analyse)(population)
    return dict(_coverages(samples, truth))


def _coverages(samples: dict[str, list[np.ndarray]], truth: Values) -> Iterator[tuple[str, float]]:
    for variable in (variable for variable in samples if f"{variable}_low" in samples):
        if variable in truth:
            true = truth[variable]
        elif variable in OF_THE_SIZE.split():
            true = nanmean(np.array(samples[variable]))
        else:
            raise KeyError(f"The truth of {variable} is not known.")
        ends = zip(samples[f"{variable}_low"], samples[f"{variable}_high"], strict=True)
        low, high = np.array([own for own in ends if own[0].size == np.size(true)], float).swapaxes(0, 1)
        is_defined = ~np.isnan(low + high + true)
        is_covered = (low - 1e-9 <= true) & (true <= high + 1e-9)
        if is_defined.any():
            yield variable, is_covered[is_defined].mean()


def simulated(shape: str, n: int = 4000) -> dict[str, xr.Dataset]:
    """A population for every study."""
    noise = populations.noise_of(shape)
    runs = {"letters": nulls.lettered(noise, n), "whole": nulls.whole(noise, n)}
    planted = {f"planted {name}": nulls.planted(run) for name, run in runs.items()}
    others = {"null map": nulls.flat_map(noise, n), "leanings": writing.leanings(noise, n)}
    return populations.simulated(shape, n) | runs | planted | others


def real(folder: Path) -> dict[str, xr.Dataset]:
    """The results of a study by replicate.py. The groups are the first two answers against the others.

    The folders `whole` and `untrained` may hold runs by whole answers, and of a model with random weights.
    """
    results = {}
    for path in sorted(path for path in folder.iterdir() if (path / "manifest.json").exists()):
        result = tlt.load(path).load()
        results.setdefault(path.name if path.name in ("whole", "untrained") else result.attrs["kind"], result)
    run = results["run"].isel(prompt=(results["run"]["option_rank"].values >= 0).sum(1) == 4)
    run = run.assign(group=run["answer"].isin(["A", "B"]).astype(int))
    averaged = tlt.margins(results["order_control"])
    comparison = tlt.compare(results["run"].sel(prompt=averaged["prompt"]), averaged)
    return results | {"run": run, "letters": run.drop_dims("axis"), "comparison": comparison}


@click.command()
@click.argument("path", required=False, type=Path)
@click.option("--draws", default=200, show_default=True, help="Samples of each size.")
@click.option("--sizes", default="8,32,128", type=flags.integers, show_default=True)
@click.option("--only", multiple=True, type=click.Choice(list(STUDIES)), help="Run only this; repeat.")
@click.option("--shape", "shapes", multiple=True, type=click.Choice(["Gaussian", "skewed", "real"]), help="Likewise.")
@click.option("--processes", default=2, show_default=True)
def main(
    path: Path | None, draws: int, sizes: list[int], only: tuple[str, ...], shapes: tuple[str, ...], processes: int
) -> None:
    """PATH is a folder of `replicate.py wisdom`, for the real populations. Each cell has a percentage for each size."""
    shapes = shapes or ("Gaussian", "skewed", *(["real"] if path else []))
    sources = {shape: real(path) if shape == "real" else simulated(shape) for shape in shapes}
    print(f"| Analysis | Quantity | {' | '.join(shapes)} |\n|---|---|{'---|' * len(shapes)}")
    with ProcessPoolExecutor(processes) as pool:
        pending = {
            (name, shape, n): pool.submit(rates, name, sources[shape][STUDIES[name].kind], n, draws)
            for name in only or STUDIES
            for shape in shapes
            for n in sizes
            if STUDIES[name].kind in sources[shape]
        }
        for name in only or STUDIES:
            measured = {key[1:]: future.result() for key, future in pending.items() if key[0] == name}
            for variable in dict.fromkeys(variable for own in measured.values() for variable in own):
                shares = [[measured.get((shape, n), {}).get(variable, np.nan) for n in sizes] for shape in shapes]
                cells = ["/".join(f"{100 * share:.0f}" for share in own).replace("nan", "–") for own in shares]
                print(f"| {name} | `{variable}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
