"""`find_direction`: where in the stream two sets of prompts differ."""

from dataclasses import replace

import numpy as np
import torch
import xarray as xr

from ...analysis.causal.steering import DIRECTION, direction_variables
from ...engine.recording import outputs
from ...errors import TrajectoryError, check_count, listing
from ...models.loading.load_model import ModelOrName
from ...models.network import turn_on
from ...prompts.collection import Prompts, as_prompts
from ...prompts.prompt import Prompt, without_answer
from ...readout.outcomes import token_texts
from ...results.schema import Array, with_variables
from ...work.settings import FOR_PASSES, Settings, takes_options
from ...work.tasks import progress_bar
from ..frames import frame_of
from ..running import loaded
from ..session import open_session

N_TOKENS = 10
TOKENS_AT_ONCE = 8192


@takes_options(FOR_PASSES)
def find_direction(
    model: ModelOrName,
    prompts: Prompts,
    others: Prompts | None = None,
    *,
    label: str | None = None,
    positive: str | float | None = None,
    n_controls: int = 19,
    seed: int = 0,
    **options: object,
) -> xr.Dataset:
    """At each layer, the mean stream of some prompts at their decision minus that of others. Pass it to `Steer`.

    Over (layer, hidden): `direction`. Over layer: its `length`, and the `auc` with which it separates held-out prompts,
    with an interval; 0.5 is chance. Over (layer, rank): the tokens that it `promoted` and `suppressed`.
    `control_direction` holds directions from shuffled labels, against which `steering_sweep` tests it.

    Args:
        model: See `trace`.
        prompts: The first set. With `label`, both.
        others: The second set.
        label: A metadata field with two values, or ``"answer"``.
        positive: The value of the first set; by default the one that sorts last, such as 1, True or "yes".
        n_controls: How many times the labels are shuffled.
        seed: For that, and for the folds.
        **options: Those of `trace` for loading, tokens and batches.

    Example:
        >>> glad = tlt.find_direction(model, tlt.sample_prompts("reviews"), label="sentiment", positive="positive")
        >>> run = tlt.trace(model, prompts, edits=tlt.Steer(glad, [2], scale=-2))
    """
    check_count("n_controls", n_controls, 19)
    if (others is None) == (label is None) or (label is None and positive is not None):
        raise TrajectoryError("Give a second set of prompts, or label= with any positive=, but not both.")
    prompts = as_prompts(prompts)
    if label is None:
        second = as_prompts(others or ())
        is_first = np.arange(len(prompts) + len(second)) < len(prompts)
        prompts = [
            replace(own, id=f"{'first' if first else 'second'}/{own.id}")
            for own, first in zip(prompts + second, is_first, strict=True)
        ]
        named = {}
    else:
        is_first, first_value = _by_label(prompts, label, positive)
        named = {"label": label, "positive": str(first_value)}
    first_by_id = {prompt.id: own for prompt, own in zip(prompts, is_first, strict=True)}
    settings = Settings.of(options, prompts, FOR_PASSES)
    model = loaded(model, settings)
    with turn_on(model):
        session = open_session(model, list(map(without_answer, prompts)), settings)
        rows = np.arange(len(session.prompts))
        streams = []
        with progress_bar(len(rows), "prompts", settings.progress) as bar:
            for some in session.rounds(rows, TOKENS_AT_ONCE):
                streams.append(
                    outputs(session.runner, [part.job for part in session.parts(session.rows(some))]).float()
                )
                bar.update(len(some))
        frame = frame_of(session, DIRECTION.name, DIRECTION.variables, seed=seed, **named)
    is_first = np.array([first_by_id[prompt.id] for prompt in session.prompts])
    variables = direction_variables(torch.cat(streams).numpy(), is_first, frame["text"].values, n_controls, seed)
    rates = session.scorer.lens.unembedding.rates(torch.from_numpy(variables["direction"][1]))
    for side, is_largest in (("promoted", True), ("suppressed", False)):
        ids = rates.topk(N_TOKENS, largest=is_largest).indices.numpy()
        variables[side] = (("layer", "rank"), token_texts(session.scene.encoder.tokenizer, ids))
    return with_variables(
        frame.assign_coords(layer=np.arange(session.net.n_layers), rank=np.arange(N_TOKENS)), variables
    )


def _by_label(prompts: list[Prompt], label: str, positive: object) -> tuple[Array, object]:
    values = [
        prompt.answer if label == "answer" else prompt.meta.get(label, prompt.meta.get(label.lower()))
        for prompt in prompts
    ]
    if None in values:
        lacking = prompts[values.index(None)]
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
