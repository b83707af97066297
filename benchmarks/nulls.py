"""Runs in which there is nothing to find, and what the findings say of them."""

import numpy as np
import populations
import xarray as xr

import tl_trajectory as tlt
from tl_trajectory.analysis.decisions.contest import SCORES, decision_variables
from tl_trajectory.analysis.reporting.conclusions import account_of
from tl_trajectory.results.schema import objects, with_variables

Rng = np.random.Generator
EVEN = np.full(4, 0.25)
SKEWED = np.array([0.55, 0.25, 0.15, 0.05])
# The words by which each kind of claim is known.
CLAIMS = {"terms": "Beyond chance", "commitment": "typically commits", "peak": "most at layer"}


def rescored(run: xr.Dataset) -> xr.Dataset:
    """A run whose choices and margins follow from its present scores and answers."""
    return tlt.margins(with_variables(run, decision_variables(run, 0.0)))


def with_answers(run: xr.Dataset, weights: np.ndarray, rng: Rng) -> xr.Dataset:
    """Answers are drawn by these weights over (prompt, option), whatever the scores are."""
    weights = np.where(run["option_rank"].values >= 0, weights, 0)
    chosen = rng.multinomial(1, weights / weights.sum(1, keepdims=True)).argmax(1)
    return rescored(run.assign(answer=("prompt", run["option"].values[chosen])))


def by_letter(run: xr.Dataset, shares: np.ndarray, rng: Rng) -> xr.Dataset:
    """Random answers, with these shares of the first four places."""
    return with_answers(run, shares[run["option_rank"].values.clip(0, 3)], rng)


def by_length(run: xr.Dataset, rng: Rng) -> xr.Dataset:
    """Random answers that tend to be the long ones, as those of real exams do."""
    return with_answers(run, run["choice_tokens"].values.astype(float), rng)


def changed_scores(run: xr.Dataset, change: np.ndarray) -> xr.Dataset:
    """`change` is added to the scores, over (prompt, point, option). Points are the embeddings and each sublayer."""
    by_name = dict(zip(SCORES, (change[:, 2::2], change[:, 0], change[:, 1::2, None]), strict=True))
    return rescored(run.assign({name: run[name] + values for name, values in by_name.items()}))


def lettered(noise: populations.Noise, n: int) -> xr.Dataset:
    """A model that knows nothing. Its attention comes to like the first letters, and its MLPs spread the scores."""
    points = np.arange(2 * populations.N_LAYERS + 1)[:, None]
    liking = (points + 1) // 2 * np.array([0.3, 0.1, 0, -0.2])
    spreading = points // 2 * 0.3 * noise(n, 1, 4)
    return changed_scores(populations.run(noise, n, signal=0).drop_dims("axis"), liking + spreading)


def whole(noise: populations.Noise, n: int) -> xr.Dataset:
    """A model that knows only length. Each token costs less with depth."""
    lengths = 1 + np.random.default_rng(0).geometric(0.3, (n, 4))
    cost = np.linspace(10, 3, 2 * populations.N_LAYERS + 1)[:, None]
    texts = objects(map(str, range(4 * n))).reshape(n, 4)
    choices = {"choice_tokens": (("prompt", "option"), lengths), "choice_text": (("prompt", "option"), texts)}
    run = with_variables(populations.run(noise, n, signal=0).drop_dims("axis"), choices)
    return changed_scores(run.assign_attrs(answers="whole"), -cost * lengths[:, None])


def planted(run: xr.Dataset, size: float = 0.5) -> xr.Dataset:
    """Every block adds so much to the answer's score, across its attention."""
    n_attentions = (np.arange(2 * run.sizes["layer"] + 1)[:, None] + 1) // 2
    is_answer = run["answer"].values[:, None] == run["option"].values
    return changed_scores(run, size * n_attentions * is_answer[:, None])


def claims(run: xr.Dataset) -> dict[str, bool]:
    """Which claims the findings make, of the run and of an edit that only halves its scores; and which of the
    summary's excess terms have an interval that leaves 0 out.
    """
    row = tlt.summary(run).iloc[0]
    told = " ".join(account_of(run, row).sentences)
    made = {name: words in told for name, words in CLAIMS.items()}
    halved = rescored(run.assign({name: run[name] / 2 for name in SCORES}))
    contrast = " ".join(account_of(tlt.compare(run, halved)).sentences)
    made |= {"any of these": any(made.values()), "contrast": "margin moves by" in contrast}
    excesses = [name.removesuffix("_low") for name in row.index if name.startswith("excess") and name.endswith("_low")]
    return made | {name: row[f"{name}_low"] > 0 or row[f"{name}_high"] < 0 for name in excesses}


def flat_map(noise: populations.Noise, n: int) -> xr.Dataset:
    """A map of heads in which every true mean is 0, though cells differ in their spread."""
    shifts = noise(n, populations.N_LAYERS, 12) * np.geomspace(0.1, 1, 12)
    variables = {"shift": (("prompt", "layer", "head"), shifts - shifts.mean(0))}
    variables |= {
        name: (("prompt",), np.full(n, value)) for name, value in (("final_margin", 0.0), ("source_margin", 1.0))
    }
    coords = {"layer": np.arange(populations.N_LAYERS), "head": np.arange(12)}
    return populations.result("patch_sweep", n, variables, coords, method="exact", width=1)
