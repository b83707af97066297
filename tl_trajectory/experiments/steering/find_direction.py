"""`find_direction`: where in the stream two sets of prompts differ."""

from dataclasses import replace
from typing import Unpack

import numpy as np
import pandas as pd
import torch
import xarray as xr

from ...analysis.causal.steering import DIRECTION, N_SHUFFLES, direction_variables
from ...engine.recording import outputs
from ...errors import TrajectoryError, check_count, check_seed, check_text, listing, warn
from ...models.loading.load_model import ModelOrName
from ...prompts.collection import Prompts, as_prompts
from ...prompts.hashing import digest
from ...prompts.prompt import Prompt, without_answer
from ...readout.outcomes import token_texts
from ...results.record import ITEM
from ...results.schema import Array, objects, with_variables
from ...stats.independence import groups_of_prompts, linked, with_group_count
from ...stats.shuffles import with_pairs
from ...work.options import PassOptions
from ...work.settings import Settings, takes_options
from ...work.tasks import progress_bar
from ..frames import frame_of
from ..running import in_turn
from ..session import Session, open_session

N_TOKENS = 10
FINEST = 1e-5  # the share of a stream's length that the blocks' rounding adds up to in 32 bits
FEEDING_REPLIES = (
    "An answer is not fed to the model, and read_prompts takes the assistant's last turn for one. To feed a reply, "
    'end the prompt with it: tlt.Prompt.chat([("user", question), ("assistant", reply)]), or tlt.Prompt(text + reply).'
)


@takes_options
def find_direction(
    model: ModelOrName,
    prompts: Prompts,
    others: Prompts | None = None,
    *,
    label: str | None = None,
    positive: str | float | None = None,
    n_controls: int = 19,
    seed: int = 0,
    **options: Unpack[PassOptions],
) -> xr.Dataset:
    """At each layer, the mean stream of some prompts at their decision minus that of others. Pass it to `Steer`.

    Over (layer, hidden): `direction`. Over layer: its `length`, and the `auc` with which it separates held-out prompts,
    with an interval; 0.5 is chance. Over (layer, rank): the tokens that it `promoted` and `suppressed`.
    `steering_sweep` tests it against `control_direction`, from balanced shuffles of the labels and scaled to its
    length, and against `shuffled_length`, the longest of 19 differences under free shuffles.

    Folds and shuffles keep groups whole, such as the prompts of one `item`. In two sets of equal size, the k-th prompts
    are taken for a contrast pair, and so are one group, unless either is in a group already. Answers are not fed.

    Args:
        model: See `trace`.
        prompts: The first set. With `label`, both.
        others: The second set.
        label: A metadata field with two values, or ``"answer"``.
        positive: The value of the first set; by default the one that sorts last, such as 1, True or "yes".
        n_controls: How many controls there are; at least 19.
        seed: For that, and for the folds.
        **options: Those of `trace` for loading, tokens and batches.

    Example:
        >>> glad = tlt.find_direction(model, tlt.sample_prompts("reviews"), label="sentiment", positive="positive")
        >>> run = tlt.trace(model, prompts, edits=tlt.Steer(glad, [2], scale=-2))
    """
    check_count("n_controls", n_controls, N_SHUFFLES)
    check_seed(seed)
    check_text("label", label)
    if (others is None) == (label is None) or (label is None and positive is not None):
        raise TrajectoryError("Give a second set of prompts, or label= with any positive=, but not both.")
    prompts = as_prompts(prompts)
    if others is not None:
        second = as_prompts(others)
        is_first = np.arange(len(prompts) + len(second)) < len(prompts)
        prompts = [
            replace(own, id=f"{'first' if first else 'second'}/{own.id}")
            for own, first in zip(prompts + second, is_first, strict=True)
        ]
        named = {}
    else:
        is_first, first_value = _by_label(prompts, str(label), positive)
        named = {"label": label, "positive": str(first_value)}
    settings = Settings.of(options, prompts)
    unanswered = list(map(without_answer, prompts))
    is_item_the_label = settings.groups is None and str(label).lower() == ITEM
    groups = groups_of_prompts(unanswered, "prompt" if is_item_the_label else settings.groups)
    with in_turn(model, settings) as model:
        session = open_session(model, unanswered, settings)
        kept = pd.Index([prompt.id for prompt in prompts]).get_indexer([prompt.id for prompt in session.prompts])
        inputs = np.full(len(prompts), None)
        inputs[kept] = _inputs(session)
        # Pairs go by the order in which the prompts were given, whichever are left out as too long.
        groups = with_pairs(linked(groups, inputs), is_first)[kept]
        is_first = is_first[kept]
        _check_contrast([prompts[row] for row in kept], inputs[kept], is_first, label)
        streams = _streams(session, inputs[kept])
        frame = frame_of(session, DIRECTION.name, DIRECTION.variables, seed=seed, **named)
    precision = max(torch.finfo(session.net.dtype).eps, FINEST)
    variables = direction_variables(streams, is_first, groups, n_controls, seed, precision)
    variables["contrast_group"] = (("prompt",), groups)
    direction = variables["direction"][1]
    has_length = direction.any(1)
    if not has_length.all():
        warn(
            f"At layer {listing(np.flatnonzero(~has_length))} the two sets differ by no more than rounding, so the "
            "direction there is 0. Steer at another layer, or load the model with more bits."
        )
    if (variables["auc_high"][1] < 0.5).mean() > 0.5:
        warn(
            "The held-out AUC is below chance at most layers. That happens where contrast pairs are split, so that a "
            "prompt's twin trains under the other label. Give the prompts of each pair the same field `item`."
        )
    rates = session.scorer.lens.unembedding.rates(torch.from_numpy(direction))
    for side, is_largest in (("promoted", True), ("suppressed", False)):
        tokens = token_texts(session.scope.encoder.tokenizer, rates.topk(N_TOKENS, largest=is_largest).indices.numpy())
        tokens[~has_length] = ""
        variables[side] = (("layer", "rank"), tokens)
    frame = frame.assign_coords(layer=np.arange(session.net.n_layers), rank=np.arange(N_TOKENS))
    return with_group_count(with_variables(frame, variables).assign_attrs(groups="contrast_group"))


def _inputs(session: Session) -> Array:
    """For each prompt, a hash of the tokens on which its stream at the decision depends."""
    ends = [own.position + 1 if session.net.causal else None for own in session.encoded]
    return objects(digest(own.ids[:end].tolist(), own.position) for own, end in zip(session.encoded, ends, strict=True))


def _check_contrast(prompts: list[Prompt], inputs: Array, is_first: Array, label: str | None) -> None:
    """Refuse sets whose difference does not reach the model, and warn where some of it may not."""
    if is_first.all() or not is_first.any():
        raise TrajectoryError("All the prompts of one set are too long, and were left out. Raise max_tokens=.")
    unfed = objects(digest(prompt.answer, prompt.options, prompt.choices, prompt.ending) for prompt in prompts)
    alike = pd.DataFrame({"is_first": is_first, "unfed": unfed}).groupby(inputs)
    has_twin = (alike.transform("nunique") > 1).all(axis=1).to_numpy()
    if has_twin.mean() > 0.5:
        raise TrajectoryError(
            f"The two sets differ only in the answers for {has_twin.sum()} of their {len(prompts)} prompts, such as "
            f"{prompts[has_twin.argmax()].name}, so the model sees no contrast. {FEEDING_REPLIES}"
        )
    has_reply = np.array([prompt.is_chat and prompt.answer_kind == "open" for prompt in prompts])
    n_unfed = (has_twin | has_reply).sum()
    if n_unfed and label != "answer":
        warn(f"The direction holds nothing of the replies or answers of {n_unfed} prompts. {FEEDING_REPLIES}")


def _streams(session: Session, inputs: Array) -> Array:
    """Over (prompt, layer, hidden). Equal inputs run once, so that rounding cannot tell them apart."""
    _, rows, copies = np.unique(pd.factorize(inputs)[0], return_index=True, return_inverse=True)
    streams = []
    with progress_bar(rows, "prompts", session.settings.progress) as bar:
        for places in session.rounds(rows, lambda encoded: session.runner.budget.stream):
            jobs = [part.job for part in session.parts(session.rows(rows[places]))]
            streams.append(outputs(session.runner, jobs).float().cpu())
            bar.update(len(places))
    return np.asarray(torch.cat(streams).numpy()[copies])


def _by_label(prompts: list[Prompt], label: str, positive: object) -> tuple[Array, object]:
    fields = [prompt.meta.get(label, prompt.meta.get(label.lower())) for prompt in prompts]
    values = [prompt.answer for prompt in prompts] if label == "answer" else fields
    is_missing = pd.isna(objects(values))
    if is_missing.any():
        lacking = prompts[is_missing.argmax()]
        raise TrajectoryError(
            f"{lacking.name} has no value for label={label!r}. Its fields are: {listing(lacking.meta)}."
        )
    distinct = sorted(set(map(str, values)))
    positive = distinct[-1] if positive is None else positive
    if len(distinct) != 2 or str(positive) not in distinct:
        raise TrajectoryError(
            f"label={label!r} has the values {listing(distinct)}. It needs two, of which positive= is one."
        )
    return np.array([str(value) == str(positive) for value in values]), positive
