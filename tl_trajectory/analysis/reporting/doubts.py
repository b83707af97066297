"""Signs that a run's margins describe something other than a model that answers the questions."""

import json
import re
from collections import Counter

import numpy as np
import scipy
import xarray as xr

from ...errors import warn
from ...results.doubts import with_doubts
from ...results.record import Record
from ...stats.independence import groups_of
from ...stats.intervals import design_effect, mean_interval, nanmean
from ..decisions.chance import Chance, scored_texts
from ..decisions.contest import Contest

LOW_MASS = 0.1  # of the probability, on all options together
ONE_LABEL = 0.8  # the share of predictions from which one label is suspect
ENOUGH = 10  # prompts, below which no pattern is pointed out
TEMPLATED = re.compile(r"<\|\w+\|>|\[INST\]|<start_of_turn>")


def task_warnings(run: xr.Dataset) -> list[str]:
    """Every doubt about a run, in words."""
    if "score" not in run or (run["option_rank"].values < 0).all():
        return []
    if Record(run).answers == "open":  # it has no labels to prefer, and no level of chance
        return readout_warnings(run)
    notes = [_low_mass(run), _within_noise(run)]
    if Record(run).rows != "steps":  # a chain's cuts are no independent tries at the task
        notes.append(_one_label(run))
    if is_at_chance(run):
        notes.append("accuracy is not clearly above chance, so the model may not be doing the task.")
    return [note for note in notes if note]


def readout_warnings(run: xr.Dataset) -> list[str]:
    """The doubts about where and how precisely the options are read, which `trace` raises itself."""
    if "score" not in run:
        return []
    # An edit may well take the probability from the options. The unedited run tells whether the prompts are sound.
    notes = ["" if Record(run).edits else _low_mass(run), _within_noise(run)]
    return [note for note in notes if note]


def with_readout_doubts(run: xr.Dataset) -> xr.Dataset:
    """A run that lists those doubts, under the model's name."""
    notes = _named(run)
    return with_doubts(run.assign_attrs(doubts=json.dumps(notes)) if notes else run)


def warn_of_readout(run: xr.Dataset) -> None:
    """Raise them."""
    for note in _named(run):
        warn(note)


def _named(run: xr.Dataset) -> list[str]:
    return [f"{run.attrs['model']}: {note}" for note in readout_warnings(run)]


def _low_mass(run: xr.Dataset) -> str:
    # Any one whole text is unlikely, also for a model that knows the answer.
    if "answers" in run.attrs or "option_mass" not in run:
        return ""
    mass = run["option_mass"].values
    low = np.flatnonzero(mass < LOW_MASS)
    rank = run["option_rank"].values
    words = scored_texts(run)
    tokens = run["final_token"].values
    causes = [_cause(tokens[row], run["text"].values[row], words[row, rank[row] >= 0]) for row in low]
    explained = [(row, cause) for row, cause in zip(low, causes, strict=True) if cause]
    is_low_overall = nanmean(mass) < LOW_MASS
    # A few prompts of any dataset have little mass. A cause that a twentieth of them share is worth a word.
    if not is_low_overall and len(explained) < 0.05 * len(mass):
        return ""
    if Record(run).edits:
        cause = "The edits may have caused that."
    elif explained and (not is_low_overall or 2 * len(explained) >= len(low)):
        cause = Counter(cause for _, cause in explained).most_common(1)[0][0]
        low = np.array([row for row, other in explained if other == cause])
    else:
        cause = _advice(run)
    token = Counter(tokens[low]).most_common(1)[0][0]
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
    if Record(run).tokenization["chat"]:
        return "The texts are already templated; leave out chat=True." if is_templated else "End them with a cue."
    if is_templated:
        return "The texts are already templated; end them where the assistant writes its answer."
    chat = ", or try chat=True" if run.attrs.get("has_chat_template") else ""
    return f"Check that each prompt ends just where the model would write its answer{chat}."


def _within_noise(run: xr.Dataset) -> str:
    if "within_noise" not in run or not (count := int((run["within_noise"] == 1).sum())):
        return ""
    return (
        f"{count} of {run.sizes['prompt']} final choices lead by less than the noise of {run.attrs['dtype']}, "
        f"{run.attrs['noise']:.2g}, so another batch could change them. `within_noise` marks them."
    )


def _one_label(run: xr.Dataset) -> str:
    answers = run["answer"].values[run["answer"].values != ""]
    predictions = run["prediction"].values[(run["option_rank"].values >= 0).any(1)]
    label, count = Counter(predictions).most_common(1)[0]
    share = count / len(predictions)
    expected = nanmean((answers == label).astype(float))
    if count < ENOUGH or share < ONE_LABEL or share <= expected + 0.1:
        return ""
    return f"{share:.0%} of predictions are {str(label)!r}, so the model may not be doing the task."


def is_at_chance(run: xr.Dataset) -> bool:
    """Whether enough prompts have answers to tell, and guessing or a liking for some options explains the accuracy."""
    if "score" not in run or Record(run).answers == "open":
        return False
    is_try = (run["answer"].values != "") & (run["option_rank"].values >= 0).any(1)
    if Record(run).rows == "steps":
        is_try &= run["step"].values == run["n_steps"].values
    if is_try.sum() < 2 * ENOUGH:
        return False
    tries = run.drop_dims(["axis", "hidden", "head"], errors="ignore").isel(prompt=is_try).assign_attrs(target="")
    guessing = (1 / (tries["option_rank"].values >= 0).sum(1)).mean()
    groups = groups_of(tries)
    correct = tries["correct"].values.astype(float)
    n_right, n_tries = np.round(np.array([correct.sum(), len(correct)]) / design_effect(correct - guessing, groups))
    by_guessing = scipy.stats.binomtest(int(n_right), int(n_tries), guessing, "greater").pvalue
    choice = Contest.of(tries).choice
    _, least_excess, _ = mean_interval(Chance.of(tries).excess(lambda answer: choice == answer), groups)
    return bool(by_guessing > 0.05 or least_excess <= 0)
