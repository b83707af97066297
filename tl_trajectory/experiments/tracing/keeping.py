"""From ``keep=`` and ``vocabulary=`` to the readout of a run."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import xarray as xr

from ...edits.features import Features
from ...edits.units import sites_of
from ...engine.choosing import Needs
from ...errors import TrajectoryError, check_count, listing, refuse_mapping, warn
from ...lenses.basis import Basis, basis_of
from ...models.text.option_tokens import single_token
from ...models.wiring.sites import block_of, looks_like_a_hook_point
from ...prompts.spans import question_start
from ...readout.activations import HookPoint, Patterns, with_keys
from ...readout.experts import ExpertTerms
from ...readout.features import FeatureTerms
from ...readout.heads import OUTSIDE, HeadSplit
from ...readout.measures import DirectTerms, Measure, Residual, States, TopToken
from ...readout.runs import Readout, RunSheet
from ...readout.scorers import TokenScorer
from ...readout.stages import Stages
from ...readout.vocabulary import TOP, Distributions
from ...results.schema import Array, Variables, objects, with_variables
from ...work.tasks import Outline, Task, Tick, share_of
from ..frames import frame_of
from ..session import Session, require_options

Entry = Literal["states", "residual", "vocabulary", "heads", "patterns", "experts"]
ENTRIES = get_args(Entry)
Keep = Entry | str | Features | Iterable[Entry | str | Features]
Vocabulary = int | Iterable[int | str] | None


@dataclass(frozen=True)
class Keeping:
    """The checked arguments that say what a run stores."""

    entries: Sequence[str] = ()
    hook_points: Sequence[str] = ()
    vocabulary: Vocabulary = None
    top_tokens: int = TOP
    features: Features | None = None

    @classmethod
    def of(cls, keep: Keep, vocabulary: Vocabulary = None, top_tokens: int = TOP) -> "Keeping":
        """Entries come in a fixed order, and everything in a form that can be read more than once."""
        refuse_mapping("keep", keep, "a list of names")
        check_count("top_tokens", top_tokens)
        given = list(keep) if isinstance(keep, Iterable) and not isinstance(keep, str) else [keep]
        dictionaries = [name for name in given if isinstance(name, Features)]
        if len(dictionaries) > 1:
            raise TrajectoryError("A run has one dimension of features, so keep= takes one dictionary. Trace each.")
        names = [name for name in given if not isinstance(name, Features)]
        hook_points = sorted({name for name in names if looks_like_a_hook_point(name)})
        if unknown := [name for name in names if name not in (*ENTRIES, *hook_points)]:
            raise TrajectoryError(
                f"keep={unknown[0]!r} is not known. Use {listing(map(repr, ENTRIES))}, a hook point's name, or ()."
            )
        if isinstance(vocabulary, str):
            raise TrajectoryError("vocabulary= takes a number or a list of tokens, not one text.")
        if vocabulary is not None and not {"states", "vocabulary"}.intersection(names):
            raise TrajectoryError('vocabulary= affects only keep="states" and keep="vocabulary". Keep one of them.')
        if top_tokens != TOP:
            names.append("vocabulary")
        tokens = tuple(vocabulary) if isinstance(vocabulary, Iterable) else vocabulary
        return cls([name for name in ENTRIES if name in names], hook_points, tokens, top_tokens, *dictionaries)

    @property
    def needs(self) -> Needs:
        return Needs(
            rows="attention patterns are read" if {"heads", "patterns"} & {*self.entries} else "",
            points=self.hook_points,
            variants=False,
        )


def prepare_run(
    session: Session,
    keeping: Keeping,
    *,
    edited: bool | None = None,
    with_branches: bool = True,
    reserved: Iterable[str] = (),
    **frame_settings: Any,
) -> tuple[Readout, xr.Dataset]:
    """The readout of a run, and its frame. `edited` says whether something besides the branches wrote to the stream."""
    wiring = session.scope.wiring
    scorer = session.scorer
    if edited is None:
        edited = session.stream_is_edited
    branches = wiring.branches if with_branches else []
    stages = None
    if branches and scorer.has_options:
        stages = Stages.of(session.net, wiring, scorer.lens, edited, session.plan.skipped)
    tokens = _restricted(session, keeping.vocabulary)
    basis = basis_of(scorer.lens.unembedding, tokens) if "states" in keeping.entries or tokens else None
    measures = _measures(session, keeping, stages, branches, basis)
    all_answered = all(prompt.answer for prompt in session.prompts)
    readout = Readout(wiring.sites, scorer, stages, measures, session.scope.encoder.tokenizer, all_answered)
    recorded: dict[str, Any] = {
        "keep": json.dumps([*keeping.entries, *keeping.hook_points]),
        "vocabulary": json.dumps(tokens),
    }
    if keeping.top_tokens != TOP:
        frame_settings["top_tokens"] = keeping.top_tokens
    if keeping.features:
        frame_settings["features"] = str(keeping.features)
    reserved = [*reserved, *(name for measure in measures for name in measure.names)]
    frame = readout.describe(frame_of(session, "run", [*reserved, *keeping.hook_points], **recorded, **frame_settings))
    if "patterns" in keeping.entries:
        frame = with_keys(frame, session.scope.encoder, session.encoded)
    frame["question_start"] = ("prompt", np.array([question_start(prompt) for prompt in session.prompts], np.int32))
    return readout, frame if basis is None else _with_basis(frame, basis)


def _measures(
    session: Session, keeping: Keeping, stages: Stages | None, branches: Sequence[str], basis: Basis | None
) -> list[Measure]:
    wiring = session.scope.wiring
    measures: list[Measure] = [TopToken()]
    linear = stages if isinstance(session.scorer, TokenScorer) and wiring.supports("direct attribution") else None
    if linear:
        measures.append(DirectTerms(linear))
    if "heads" in keeping.entries:
        measures.append(_head_split(session, stages))
    if "patterns" in keeping.entries:
        sites = wiring.sites.of(f"{session.net.side}pattern")
        if not sites:
            raise TrajectoryError(f'{session.net.name} shows no attention patterns, so leave out keep="patterns".')
        measures.append(Patterns(sites, int(session.lengths().max())))
    if "experts" in keeping.entries:
        wiring.require("expert edits", session.net)
        measures.append(ExpertTerms(session.net, wiring, linear))
    if keeping.features:
        (site,) = sites_of(session.scope, keeping.features, None)
        measures.append(FeatureTerms(site, session.net.model.cfg.d_model, linear))
    if "states" in keeping.entries and basis:
        measures.append(States(basis))
    if "residual" in keeping.entries:
        measures.append(Residual(wiring, branches))
    if "vocabulary" in keeping.entries:
        measures.append(Distributions(basis.tokens if basis else None, keeping.top_tokens, session.runner.budget))
    return measures + [_hook_point(session, name) for name in keeping.hook_points]


def _head_split(session: Session, stages: Stages | None) -> HeadSplit:
    session.scope.wiring.require("heads", session.net)
    require_options(session.prompts, 'keep="heads"')
    if not (stages and isinstance(session.scorer, TokenScorer)):
        raise TrajectoryError(
            f'keep="heads" needs a margin that is linear in the stream, but that of {session.scorer.answers} answers '
            'is not. Use options of one token, as option_tokens="first" makes of words, or patch_sweep(over="head").'
        )
    if len(session.plan.skipped) == session.net.n_layers:
        raise TrajectoryError('Every block is skipped, so keep="heads" has no heads to read.')
    has_offsets = getattr(session.scope.encoder.tokenizer, "is_fast", False)
    if not has_offsets and any(prompt.spans for prompt in session.prompts):
        warn(f"This tokenizer gives no offsets, so there is no split by span: every token is under {OUTSIDE}.")
    edited = bool(session.user_hooks or session.plan.inside)
    return HeadSplit(session.net, session.scorer.lens, stages, session.prompts if has_offsets else [], edited)


def _hook_point(session: Session, name: str) -> HookPoint:
    net = session.net
    site = session.scope.wiring.sites.named(name, net.points, net.prefix)
    layer = block_of(name, net.prefix)
    if net.prefix and layer is None:
        raise TrajectoryError(
            f"{name} lies outside the blocks of the traced stack, the {net.stack}. Read it with a Hook."
        )
    if layer in session.plan.skipped and site.component not in ("input", "output"):
        raise TrajectoryError(f"{name} would never fire in block {layer}, which is skipped.")
    return HookPoint(name, site, net, int(session.lengths().max()))


def _with_basis(frame: xr.Dataset, basis: Basis) -> xr.Dataset:
    frame = frame.assign_attrs(vocabulary_size=basis.size, centered_weights=int(basis.is_centered))
    # On every prompt, since attributes would not show that runs of different models were joined.
    name = "/".join([basis.key, frame.attrs["stack"], frame.attrs["lens"]])
    return with_variables(frame, {"basis": (("prompt",), objects([name] * frame.sizes["prompt"]))})


def _restricted(session: Session, vocabulary: Vocabulary) -> list[int] | None:
    if vocabulary is None:
        return None
    if isinstance(vocabulary, Iterable):
        size = len(session.scorer.lens.unembedding.weight)
        tokens = {single_token(session.scope.encoder.tokenizer, token, size) for token in vocabulary}
    else:
        check_count("vocabulary", vocabulary, 2)
        counts = Counter(token for encoded in session.encoded for token in encoded.ids.tolist())
        if len(counts) < vocabulary:
            raise TrajectoryError(f"vocabulary={vocabulary}, but the prompts hold only {len(counts)} distinct tokens.")
        tokens = set(sorted(counts, key=lambda token: (-counts[token], token))[:vocabulary])
    if len(tokens) < 2:
        raise TrajectoryError("A restricted vocabulary needs at least two tokens.")
    return sorted(tokens)


def run_task_of(session: Session, keeping: Keeping, sheet_type: type[RunSheet] = RunSheet, **settings: Any) -> Task:
    readout, frame = prepare_run(session, keeping, **settings)

    def compute(rows: Array, tick: Tick) -> Variables:
        parts = session.parts(session.rows(rows))
        sheet = sheet_type(readout, parts, share_of(tick, len(rows), len(parts)))
        session.runner.run([part.job for part in parts], sheet.reading)
        return sheet.variables(frame.isel(prompt=rows))

    outline = Outline(frame, session.order(), session.lengths(), readout.bytes_per_prompt(frame))
    return Task(outline, session.in_rounds(compute))
