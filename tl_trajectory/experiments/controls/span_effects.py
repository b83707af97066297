"""The second paper's span deletion, and its form as a mask."""

from collections.abc import Iterable, Sequence
from typing import Literal, Unpack

import numpy as np
import xarray as xr

from ...analysis.causal.span_effects import SPAN_EFFECTS, span_role, span_statistics
from ...analysis.decisions.contest import Contest, answer_places
from ...edits.base import Edits, as_edits
from ...edits.structure import masking, removable, without_span
from ...errors import TrajectoryError, check_choice, check_seed, listing, refuse_mapping, warn
from ...models.loading.load_model import Model, ModelOrName
from ...models.text.tokens import Encoded
from ...prompts.collection import Prompts, as_prompts
from ...prompts.prompt import Prompt
from ...prompts.spans import split_into
from ...readout.metrics import Metric, MetricFunction, MetricName
from ...results.schema import Array, Variables, labels_of, objects, over, with_variables
from ...work.options import AllOptions
from ...work.settings import Settings, takes_options
from ...work.tasks import Outline, Task, Tick, share_of
from ..measuring import Change, Measured, Round, measured_frame
from ..running import run_task
from ..session import Session, open_session

# A row among some prompts, and one of its spans.
Cell = tuple[int, str]


@takes_options
def span_effects(
    model: ModelOrName,
    prompts: Prompts,
    spans: str | Iterable[str] | None = None,
    *,
    method: Literal["delete", "mask"] = "delete",
    metric: MetricName | MetricFunction = "margin",
    threshold: float | None = None,
    seed: int = 0,
    edits: Edits = (),
    **options: Unpack[AllOptions],
) -> xr.Dataset:
    """Delete or mask each span in turn. Its effect is the answer's lead before − after.

    Over (prompt, span): `centered_effect`, which takes the lead over the mean of the other options, and is NaN where a
    prompt lacks the span; and `span_role`. The headline table, which `summary` gives, groups the effects by `role`,
    known before the deletion, with intervals and a test.

    The paper's `effect` takes the lead over the original competitor. That is picked from the scores before, so jitter
    alone moves it.

    Deleting an option deletes its label too, so only the contrast is evidence: `deleted_option_drop` is how far its own
    score falls, against the others' mean, if it is correct, if it is wrong, and their difference.

    Args:
        model: See `trace`.
        prompts: Prompts with options and spans.
        spans: Names. Or ``"sentences"`` or ``"words"``, for those of the question, or of the whole text if there is no
            such span; a word's role is the word itself, in lower case. By default every span. One that holds the
            decision position always stays.
        method: ``"delete"`` the text and tokenise again, or ``"mask"`` it from attention.
        metric: See `patch_sweep`. `shift` is its change, after − before. Except in the margin, `effect` is minus that.
        threshold: Adds the paper's labels (`effect_based_*`) and controls (`control_*`); its threshold is 0.05. They
            come from the effect itself, and so separate even pure noise.
        seed: For those controls.
        edits: Applied in every pass, before and after.
        **options: See `trace`.

    Example:
        >>> effects = tlt.span_effects(model, prompts[:4])
        >>> by_role = tlt.summary(effects)
    """
    check_seed(seed)
    check_choice("method", method, ("delete", "mask"))
    prompts = as_prompts(prompts)
    edits = as_edits(edits)
    settings = Settings.of(options, prompts)
    measure = Metric.of(metric, prompts)
    refuse_mapping("spans", spans, "a list of names")
    if threshold is not None and not threshold >= 0:
        raise TrajectoryError(f"threshold={threshold} must be at least 0.")
    labelling = {} if threshold is None else {"threshold": threshold}
    unit = spans[:-1] if isinstance(spans, str) and spans in ("sentences", "words") else ""
    listed = [spans] if isinstance(spans, str) else spans
    asked = None if listed is None or unit else list(dict.fromkeys(listed))
    prompts = [split_into(prompt, unit) for prompt in prompts] if unit else prompts
    present = dict.fromkeys(name for prompt in prompts for name in prompt.spans)
    if unknown := [name for name in asked or () if name not in present]:
        raise TrajectoryError(
            f"No prompt has the span {listing(map(repr, unknown))}. The spans are: {listing(present, 12)}."
        )

    def build(model: Model) -> Task:
        session = open_session(model, prompts, settings, edits)
        if method == "mask":
            session.scope.wiring.require("span masks", session.net)
        if threshold is not None and threshold < session.noise:
            warn(f"threshold={threshold} is below this model's margin noise, {session.noise:.3f}.")
        chosen = [_chosen(session, encoded, asked, unit) for encoded in session.encoded]
        used = {name for of_prompt in chosen for name in of_prompt}
        names = [name for name in present if name in used]
        if not names:
            raise TrajectoryError(
                "No span can be removed: the prompts have none but the one with the decision position."
            )
        frame = measured_frame(session, SPAN_EFFECTS, measure, method=method, seed=seed, **labelling)
        frame = with_variables(frame.assign_coords(span=objects(names)), _bounds(session.prompts, chosen, names))

        def compute(rows: Array, tick: Tick) -> Variables:
            cells = [(index, name) for index, row in enumerate(rows) for name in chosen[row]]
            some = Round.of(session, measure, rows)
            if method == "mask":
                changes = [Change(row, masking(session.net, some.encoded[row], name)) for row, name in cells]
            else:
                changes = _deletions(some, cells)
            measured = some.measure(changes, share_of(tick, len(rows), len(cells)))
            own_prompts = [session.prompts[row] for row in rows]
            variables = _effects(measure, own_prompts, names, cells, measured)
            for index, name in cells if unit == "word" else ():
                word = own_prompts[index].text[slice(*own_prompts[index].spans[name])]
                variables["span_role"][1][index, names.index(name)] = word.strip().casefold()
            return variables

        cost = session.lengths() * np.array([1 + len(of_prompt) for of_prompt in chosen])
        outline = Outline(frame, session.order(), cost, 86 * len(names) + 20)
        return Task(outline, session.in_rounds(compute, n_changes=len(names)))

    effects = run_task(model, settings, build)
    if labelling and "threshold" not in effects.attrs:  # the folder was begun without it, and its numbers do not change
        effects = span_statistics(effects.assign_attrs(labelling))
    return effects


def _chosen(session: Session, encoded: Encoded, asked: list[str] | None, unit: str) -> list[str]:
    """The spans of one prompt that are removed."""
    if encoded.n_cut:
        raise TrajectoryError(f'{encoded.prompt.name} is cut, so its spans are not whole. Pass too_long="skip".')
    if asked is None:
        asked = [name for name in encoded.prompt.spans if not unit or name.startswith(f"{unit}_")]
        asked = [name for name in asked if session.net.single_step or encoded.position not in encoded.span(name)]
    names = [name for name in asked if name in encoded.prompt.spans]
    for name in names:
        removable(session.net, encoded, name)
    return names


def _bounds(prompts: Sequence[Prompt], chosen: list[list[str]], names: list[str]) -> Variables:
    bounds = np.full((2, len(chosen), len(names)), -1)
    for row, of_prompt in enumerate(chosen):
        for name in of_prompt:
            bounds[:, row, names.index(name)] = prompts[row].spans[name]
    return over(("prompt", "span"), span_start=bounds[0], span_end=bounds[1])


def _deletions(prompts: Round, cells: list[Cell]) -> list[Change]:
    session = prompts.session
    shortened = [without_span(session.scope, prompts.encoded[row].prompt, name) for row, name in cells]
    texts = list(map(session.scope.encoder.encode, shortened))
    return list(map(Change, (row for row, _ in cells), session.plan.effects(texts, session.runner), texts))


def _effects(
    metric: Metric, prompts: list[Prompt], names: list[str], cells: list[Cell], measured: Measured
) -> Variables:
    """`measured` has a change for each cell."""
    scores = measured.own["score"]
    contest = Contest.in_own_order(scores[:, None], answer_places(prompts))
    margin = contest.margin(scores[:, None])[:, 0]
    columns = [names.index(name) for _, name in cells]
    shift, effect, centered, drop = np.full((4, len(prompts), len(names)), np.nan)
    shift[measured.rows, columns] = measured.shift
    role = np.full(effect.shape, "", object)
    for (row, name), column, changed in zip(cells, columns, measured.changed["score"], strict=True):
        role[row, column] = name
        if not (labels := labels_of(prompts[row])):
            continue
        target = contest.target[row]
        competitor = contest.competitor[row, 0]
        effect[row, column] = margin[row] - (changed[target] - changed[competitor])
        fall = (scores[row] - changed)[: len(labels)]
        against_others = (fall - fall.mean()) * len(labels) / (len(labels) - 1)
        centered[row, column] = against_others[target]
        if name.startswith("option_") and name.removeprefix("option_") in labels:
            drop[row, column] = against_others[labels.index(name.removeprefix("option_"))]
        role[row, column] = span_role(name, labels[target], labels[competitor], prompts[row].answer is not None)
    of_margins = {"effect": effect, "centered_effect": centered, "option_drop": drop}
    effects = of_margins if metric.name == "margin" else {"effect": -shift}
    return over(("prompt", "span"), **effects, shift=shift, span_role=role) | over(("prompt",), final_margin=margin)
