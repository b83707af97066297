"""Signs that a run's margins describe something other than a model that answers the questions."""

import json
import re
from collections import Counter

import numpy as np
import xarray as xr
from scipy import stats

from .statistics import nanmean

LOW_MASS = 0.1  # of the probability, on all options together
ONE_LABEL = 0.8  # the share of predictions from which one label is suspect
ENOUGH = 10  # prompts, below which no pattern is pointed out
TEMPLATED = re.compile(r"<\|\w+\|>|\[INST\]|<start_of_turn>")


def task_warnings(run: xr.Dataset) -> list[str]:
    """Every doubt about a run, in words."""
    if "score" not in run:
        return []
    n_options = (run["option_rank"].values >= 0).sum(1)
    if not n_options.any():
        return []
    if run.attrs.get("answers") == "open":  # it has no labels to prefer, and no level of chance
        return readout_warnings(run)
    if run.attrs.get("rows") == "steps":  # a chain's cuts are no independent tries at the task
        is_last = run["step"].values == run["n_steps"].values
        notes = [_near_chance(run.isel(prompt=is_last), n_options[is_last])]
    else:
        notes = [_one_label(run, n_options), _near_chance(run, n_options)]
    return readout_warnings(run) + [note for note in notes if note]


def readout_warnings(run: xr.Dataset) -> list[str]:
    """The doubts about where and how precisely the options are read, which `trace` raises itself."""
    return [note for note in (_low_mass(run), _within_noise(run)) if note] if "score" in run else []


def _low_mass(run: xr.Dataset) -> str:
    # Any one whole text is unlikely, also for a model that knows the answer.
    if "answers" in run.attrs or "option_mass" not in run:
        return ""
    mass = run["option_mass"].values
    low = np.flatnonzero(mass < LOW_MASS)
    rank = run["option_rank"].values
    words = run["choice_text"].values if "choice_text" in run else np.broadcast_to(run["option"].values, rank.shape)
    tokens = run["final_token"].values
    causes = [_cause(tokens[row], run["text"].values[row], words[row, rank[row] >= 0]) for row in low]
    explained = [(row, cause) for row, cause in zip(low, causes, strict=True) if cause]
    is_low_overall = nanmean(mass) < LOW_MASS
    # A few prompts of any dataset have little mass. A cause that a twentieth of them share is worth a word.
    if not is_low_overall and len(explained) < 0.05 * len(mass):
        return ""
    if explained and (not is_low_overall or 2 * len(explained) >= len(low)):
        cause = Counter(cause for _, cause in explained).most_common(1)[0][0]
        low = np.array([row for row, other in explained if other == cause])
    else:
        cause = _advice(run)
    token = Counter(run["final_token"].values[low]).most_common(1)[0][0]
    share = mass[low].mean()
    return (
        f"the options get only {share:.1%} of the probability in {len(low)} of {len(mass)} prompts, where the model "
        f"most often prefers {token!r}. {cause}"
    )


def _cause(token: str, text: str, options: np.ndarray) -> str:
    """Why the model's top token is no option, where that token tells."""
    word = token.strip()
    if word not in options and word.casefold() in [option.casefold() for option in options]:
        return "Capitals count: spell the options as the model does."
    if token == " " and not text.endswith(" "):
        return "It writes a space as a token of its own before the answer, so add a space to the end of each prompt."
    if word.startswith("<think"):
        return 'It starts to think. With chat=True, pass chat_template_kwargs={"enable_thinking": False}.'
    return ""


def _advice(run: xr.Dataset) -> str:
    texts = run["text"].values
    is_templated = any(TEMPLATED.search(text) for text in texts)
    if json.loads(run.attrs["tokenization"])["chat"]:
        return "The texts are already templated; leave out chat=True." if is_templated else "End them with a cue."
    if is_templated:
        return "The texts are already templated; end them where the assistant writes its answer."
    return "Check the template, or try chat=True."


def _within_noise(run: xr.Dataset) -> str:
    if "within_noise" not in run or not (count := int((run["within_noise"] == 1).sum())):
        return ""
    return (
        f"{count} of {run.sizes['prompt']} final choices lead by less than the noise of {run.attrs['dtype']}, "
        f"{run.attrs['noise']:.2g}, so another batch could change them. `within_noise` marks them."
    )


def _one_label(run: xr.Dataset, n_options: np.ndarray) -> str:
    answers = run["answer"].values[run["answer"].values != ""]
    label, count = Counter(run["prediction"].values[n_options > 0]).most_common(1)[0]
    share = count / (n_options > 0).sum()
    expected = nanmean((answers == label).astype(float))
    if count < ENOUGH or share < ONE_LABEL or share <= expected + 0.1:
        return ""
    return f"{share:.0%} of predictions are {str(label)!r}, so the model may not be doing the task."


def _near_chance(run: xr.Dataset, n_options: np.ndarray) -> str:
    answered = (run["answer"].values != "") & (n_options > 0)
    if answered.sum() < 2 * ENOUGH:
        return ""
    chance = float((1 / n_options[answered]).mean())
    right = int(run["correct"].values[answered].sum())
    if stats.binomtest(right, int(answered.sum()), chance, "greater").pvalue <= 0.05:
        return ""
    return f"accuracy is not clearly above chance ({chance:.0%}), so the model may not be doing the task."
