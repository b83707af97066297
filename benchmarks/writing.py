"""Simulated scores of written texts, and simulated rollouts, whose truth is known."""

import numpy as np
import populations
import xarray as xr
from scipy.special import expit

import tl_trajectory as tlt
from tl_trajectory.analysis.decisions.rollouts import rollout_statistics
from tl_trajectory.results.schema import objects

Rng = np.random.Generator
Values = dict[str, np.ndarray]
SCORES = ("common", "rare", "number")
N_CHAINS = 20  # of one draw
LEVELS = np.linspace(0.05, 0.95, N_CHAINS)


def leanings(noise: populations.Noise, n: int) -> xr.Dataset:
    """Each prompt's expected scores in two conditions. A rare behaviour is mostly that of a few prompts."""
    logits = noise(n, 1) + np.array([0, 0.7]) + 0.5 * noise(n, 2)
    expected = (expit(1.5 * logits), expit(1.5 * logits - 4), logits)
    variables = {name: (("prompt", "condition"), own) for name, own in zip(SCORES, expected, strict=True)}
    return populations.result("leanings", n, variables, {})


def scored(population: xr.Dataset, n: int, rng: Rng, n_samples: int) -> list[xr.Dataset]:
    """So many texts for each of n prompts, in both conditions."""
    parent, sample = np.divmod(np.arange(n * n_samples), n_samples)
    drawn = population.isel(prompt=rng.integers(population.sizes["prompt"], size=n)[parent])
    columns = {"parent": objects(map(str, parent)), "sample": sample, "hit_limit": rng.random(len(parent)) < 0.3}
    columns |= dict.fromkeys(("text", "completion"), columns["parent"])
    attrs = {"metadata": ["parent", "sample"], "scores": '["common", "rare", "number"]'}
    conditions = []
    for own in (drawn.isel(condition=0), drawn.isel(condition=1)):
        scores = {name: (rng.random(len(parent)) < own[name].values).astype(float) for name in SCORES[:2]}
        scores["number"] = own["number"].values + rng.normal(size=len(parent))
        variables = {name: ("prompt", values) for name, values in (columns | scores).items()}
        ids = objects(map("{}/{}".format, parent, sample))
        conditions.append(populations.result("completions", len(ids), variables, {"prompt": ids}, **attrs))
    return conditions


def score_estimates(conditions: list[xr.Dataset]) -> Values:
    estimates = {**tlt.summary(conditions[0]), **tlt.compare(*conditions)}
    return {name: np.asarray(values) for name, values in estimates.items() if not name.startswith("mean_hit_limit")}


def score_truth(population: xr.Dataset) -> Values:
    means = {name: population[name].values.mean(0) for name in SCORES}
    shifts = {f"mean_{name}_shift": own[1] - own[0] for name, own in means.items()}
    return {name: own[0] for name, own in means.items()} | shifts | {"hit_limit_share": np.array(0.3)}


def paths(kind: str, n_steps: int) -> np.ndarray:
    """The true probability over (chain, cut). A half is the worst for false claims."""
    cuts = np.arange(n_steps + 1)
    if kind == "varied":
        return np.stack([np.roll(LEVELS, 3 * cut) for cut in cuts], 1)
    return np.tile(np.where(cuts > n_steps // 2, 0.9, 0.1) if kind == "planted" else 0.5 + 0 * cuts, (N_CHAINS, 1))


def rolled_out(population: xr.Dataset, n: int, rng: Rng, kind: str, n_steps: int) -> xr.Dataset:
    """Chains with n rollouts a cut, each of which is sure of its answer."""
    true = paths(kind, n_steps).ravel()
    parent, step = np.divmod(np.arange(len(true)), n_steps + 1)
    is_right = rng.random((len(true), n)) < true[:, None]
    columns = {"parent": parent, "step": step, "n_steps": 0 * step + n_steps}
    columns |= dict.fromkeys(("answer", "prediction"), objects("A" * len(true)))
    variables = {name: ("prompt", values) for name, values in columns.items()}
    variables["rollout_share"] = (("prompt", "rollout", "option"), np.stack([is_right, ~is_right], -1).astype(float))
    variables["forced_share"] = (("prompt", "option"), np.full((len(true), 2), 0.5))
    return rollout_statistics(populations.result("run", len(true), variables, {"option": objects("AB")}))


def rollout_truth(population: xr.Dataset) -> Values:
    true = paths("varied", 5)
    return {"rollout_probability": true.ravel(), "sentence_effect": np.diff(true, prepend=np.nan).ravel()}


def sentence_claims(run: xr.Dataset) -> Values:
    """For each chain, 0 where it names any sentence, and where it names the middle one."""
    is_decisive = run["is_decisive"].values.reshape(N_CHAINS, -1)
    return {
        "any sentence": 1.0 - is_decisive.any(1),
        "the middle one": 1.0 - is_decisive[:, (is_decisive.shape[1] + 1) // 2],
    }
