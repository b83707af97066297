"""The second paper's span deletion, and its form as a mask."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from ..analysis.effects import SPAN_EFFECTS, THRESHOLD, span_role
from ..analysis.margins import Contest
from ..edits.plan import Job
from ..edits.structure import without_span
from ..engine.options import Options
from ..engine.running import run_task
from ..engine.session import Session
from ..errors import TrajectoryError, check_choice, listing, refuse_mapping, warn
from ..models.tokens import Encoded
from ..prompts.prompt import Prompt, Prompts, as_prompts
from ..prompts.spans import split_sentences
from ..results.schema import Array, Variables, objects, with_variables
from ..work.tasks import Outline, Task, Tick
from .common import final_scores, require_options


def span_effects(
    model: Any,
    prompts: Prompts,
    spans: str | Iterable[str] | None = None,
    *,
    method: str = "delete",
    threshold: float = THRESHOLD,
    seed: int = 0,
    **options: Any,
) -> xr.Dataset:
    """Delete or mask each span in turn. Its effect is the margin before − after, against the original competitor.

    Over (prompt, span): `effect`, NaN where a prompt lacks the span, and `span_role`. The headline
    table, which `summary` gives, groups them by `role`, known before the deletion, with intervals and
    a sign-flip test over prompts. The paper's labels (`effect_based_*`) and controls (`control_*`)
    are there too, but they come from the effect itself and so separate even pure noise.

    Args:
        model: See `trace`.
        prompts: Prompts with options and spans.
        spans: Names, or ``"sentences"`` for those of the question, or of the whole text if there is
            no such span. By default every span but the one that holds the decision position.
        method: ``"delete"`` the text and tokenise again, or ``"mask"`` it from attention.
        threshold: For the effect-based labels.
        seed: For the intervals, tests and controls.
        **options: See `trace`.

    Example:
        >>> effects = tlt.span_effects(model, prompts[:4])
        >>> by_role = tlt.summary(effects)
    """
    check_choice("method", method, ("delete", "mask"))
    settings, given = Options.of(options), as_prompts(prompts)
    require_options(given, "span_effects")
    refuse_mapping("spans", spans, "a list of names")
    if not threshold >= 0:
        raise TrajectoryError(f"threshold={threshold} must be at least 0.")
    by_sentence = isinstance(spans, str) and spans == "sentences"
    asked = None if spans is None or by_sentence else [spans] if isinstance(spans, str) else list(dict.fromkeys(spans))
    given = [split_sentences(prompt) for prompt in given] if by_sentence else given
    present = dict.fromkeys(name for prompt in given for name in prompt.spans)
    if unknown := [name for name in asked or () if name not in present]:
        raise TrajectoryError(
            f"No prompt has the span {listing(map(repr, unknown))}. The spans are: {listing(present, 12)}."
        )

    def build(model: Any) -> Task:
        session = Session(model, given, settings)
        if method == "mask":
            session.wiring.require("span masks", session.net)
        if threshold < session.noise:
            warn(f"threshold={threshold} is below this model's margin noise, {session.noise:.3f}.")
        chosen = [_chosen(session, encoded, asked, by_sentence) for encoded in session.encoded]
        used = {name for found in chosen for name in found}
        if not (names := [name for name in present if name in used]):
            raise TrajectoryError(
                "No span can be removed: the prompts have none but the one with the decision position."
            )
        bounds = np.full((2, len(chosen), len(names)), -1)
        for row, found in enumerate(chosen):
            for name in found:
                bounds[:, row, names.index(name)] = session.prompts[row].spans[name]
        frame = session.frame("span_effects", SPAN_EFFECTS.variables, method=method, threshold=threshold, seed=seed)
        dims = ("prompt", "span")
        frame = with_variables(
            frame.assign_coords(span=objects(names)), {"span_start": (dims, bounds[0]), "span_end": (dims, bounds[1])}
        )

        def compute(rows: Array, tick: Tick) -> Variables:
            cells = [(i, name) for i, row in enumerate(rows) for name in chosen[row]]
            jobs = [Job(session.encoded[row]) for row in rows]
            jobs += [_without(session, jobs[i], name, method) for i, name in cells]
            scores = final_scores(session, jobs, len(rows), tick)
            return _effects([session.prompts[row] for row in rows], names, cells, scores)

        cost = session.lengths() * np.array([1 + len(found) for found in chosen])
        return Task(Outline(frame, session.order(), cost, 70 * len(names) + 20), compute)

    return run_task(model, settings, build)


def _chosen(session: Session, encoded: Encoded, asked: list[str] | None, by_sentence: bool) -> list[str]:
    """The spans of one prompt that are removed."""
    if encoded.n_cut:
        raise TrajectoryError(f'{encoded.prompt.name} is cut, so its spans are not whole. Pass too_long="skip".')
    if asked is None:
        asked = [name for name in encoded.prompt.spans if not by_sentence or name.startswith("sentence_")]
        asked = [name for name in asked if session.net.single_step or encoded.position not in encoded.span(name)]
    found = [name for name in asked if name in encoded.prompt.spans]
    for name in found:
        session.plan.removable(encoded, name)
    return found


def _without(session: Session, job: Job, name: str, method: str) -> Job:
    if method == "mask":
        return replace(job, hidden=session.plan.hidden(job.encoded, [name]))
    return Job(session.encoder.encode(without_span(session.plan, job.encoded.prompt, name)))


def _effects(prompts: list[Prompt], names: list[str], cells: list[tuple[int, str]], scores: Array) -> Variables:
    """`scores` holds each prompt's own, and then those of each cell."""
    n, before = len(prompts), scores[: len(prompts), None]
    rank = np.where(np.isnan(before[:, 0]), -1, np.arange(scores.shape[1]))
    contest = Contest(before, rank, np.array([p.options.index(p.answer) if p.answer else -1 for p in prompts]))
    margin, target, rival = contest.margin(before)[:, 0], contest.target, contest.competitor[:, 0]
    effect, role = np.full((n, len(names)), np.nan), np.full((n, len(names)), "", object)
    for (i, name), after in zip(cells, scores[n:], strict=True):
        prompt, column = prompts[i], names.index(name)
        effect[i, column] = margin[i] - (after[target[i]] - after[rival[i]])
        role[i, column] = span_role(
            name, prompt.options[target[i]], prompt.options[rival[i]], prompt.answer is not None
        )
    dims = ("prompt", "span")
    return {"effect": (dims, effect), "span_role": (dims, role), "final_margin": (("prompt",), margin)}
