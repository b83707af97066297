"""The passes of `substitution_sweep`: live, replayed and frozen shifts of each pair."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from ..analysis.decomposition import decompose
from ..analysis.margins import Contest, choice_leads, final_margin
from ..edits.places import Place
from ..engine.jobs import Effects, Patch
from ..readout.measures import Decisions, Measure, Tensors
from ..readout.runs import Readout, RunSheet
from ..readout.scorers import TokenScorer
from ..readout.sheets import Change, ScoreSheet, ignore, share_of, variants_of
from ..results.schema import Array, Variables, with_variables
from ..work.tasks import Tick
from .keeping import Keeping, prepare_run
from .session import Session

PAIRS_AT_ONCE = 1024


@dataclass(frozen=True)
class Substituter:
    """Runs the pairs of some targets. The sources are recorded once, when they are first needed.

    Attributes:
        is_paired: Over (target, source); controls are paired by their choices instead.
    """

    targets: Session
    sources: Session
    place: Place
    frame: xr.Dataset
    is_paired: Array
    is_control: Array

    @cached_property
    def _tracer(self) -> "_Tracer":
        return _Tracer.of(self.targets, _Outputs(self.place))

    @cached_property
    def _recorded(self) -> tuple[xr.Dataset, list[Tensor]]:
        return record_sources(self.sources, self.place)

    def compute(self, rows: Array, tick: Tick) -> Variables:
        """The variables of these targets."""
        source_run, outputs = self._recorded
        kind = _kinds(self.frame["answer"].values[rows], source_run, self.is_paired[rows], self.is_control)
        cells = np.nonzero(kind != "")
        target_of, source_of = cells
        letter_free = _letter_free_mean(source_run, outputs, self.is_control)
        changes = [self._change(rows, target, outputs[source]) for target, source in zip(*cells, strict=True)]
        changes += [self._change(rows, target, letter_free) for target in range(len(rows))]
        target_run, scores = self._tracer.run(rows, changes, tick)
        margin = target_run["margin"].values[:, -1]
        followed = target_run["option_rank"].values[np.arange(len(rows)), Contest.of(target_run).target]
        patched = [target for target, _ in changes]
        shifts = final_margin(scores, followed[patched]) - margin[patched]
        by_pair = {
            "live_shift": shifts[: len(target_of)],
            "replay_shift": self._total(source_run)[source_of] - self._total(target_run)[target_of],
        }
        if isinstance(self.targets.scorer, TokenScorer) and self.targets.scene.wiring.supports("direct attribution"):
            frozen = _frozen_scores(self._tracer, self.place, rows, target_run, source_run, cells)
            by_pair["frozen_shift"] = final_margin(frozen, followed[target_of]) - margin[target_of]
        if not self.targets.edits:  # a prompt in its own place changes nothing, whatever the sign of the rounding
            is_itself = self.frame["prompt_hash"].values[rows][target_of] == source_run["prompt_hash"].values[source_of]
            by_pair = {name: np.where(is_itself, 0, values) for name, values in by_pair.items()}
        by_pair["source_lead"] = choice_leads(source_run)[source_of]
        variables: Variables = {
            "pair": (("prompt", "source"), kind),
            "final_margin": (("prompt",), margin),
            "letter_free_shift": (("prompt",), shifts[len(target_of) :]),
        }
        for name, values in by_pair.items():
            table = np.full(kind.shape, np.nan)
            table[cells] = values
            variables[name] = (("prompt", "source"), table)
        return variables

    def _total(self, run: xr.Dataset) -> Array:
        """Each prompt's recorded terms, summed over the place's layers."""
        terms = decompose(run, self.frame.attrs["method"]).sel(component=self.place.sites[0].component)
        return terms.sel(layer=[site.layer for site in self.place.sites]).sum("layer").values

    def _change(self, rows: Array, target: int, outputs: Tensor) -> Change:
        position = self.targets.encoded[rows[target]].position
        return int(target), Effects((Patch(self.place.sites, [position], outputs),))


def _kinds(answers: Array, sources: xr.Dataset, is_paired: Array, is_control: Array) -> Array:
    """Each pair's group; "" for a pair that is not run."""
    known = answers[:, None] != ""
    same = known & (answers[:, None] == sources["answer"].values)
    kind = np.where(is_paired, np.where(same, "same_answer", "other_answer"), "").astype(object)
    kind[is_control & known & ~same & (answers[:, None] == sources["prediction"].values)] = "control"
    return kind


def _letter_free_mean(sources: xr.Dataset, outputs: list[Tensor], is_control: Array) -> Tensor:
    """The mean over the answers of each one's mean output."""
    answers = sources["answer"].values
    members = [np.flatnonzero(~is_control & (answers == answer)) for answer in dict.fromkeys(answers[~is_control])]
    return torch.stack([torch.stack([outputs[row] for row in rows]).mean(0) for rows in members]).mean(0)


def _frozen_scores(
    tracer: "_Tracer", place: Place, rows: Array, targets: xr.Dataset, sources: xr.Dataset, cells: tuple[Array, ...]
) -> Array:
    """Each pair's scores, if the source's outputs took the place of the target's in the last stream alone."""
    session = tracer.session
    stages = tracer.readout.stages
    assert stages is not None and isinstance(session.scorer, TokenScorer)
    later_scales = stages.later_scales[[site.layer for site in place.sites]]
    of_targets = np.einsum("psd,s->pd", targets["outputs"].values, later_scales)
    of_sources = np.einsum("psd,s->pd", sources["outputs"].values, later_scales)
    without_own = targets["last_stream"].values - of_targets
    scores = [np.empty((0, session.scorer.width))]
    for first in range(0, len(cells[0]), PAIRS_AT_ONCE):
        target_of = cells[0][first : first + PAIRS_AT_ONCE]
        source_of = cells[1][first : first + PAIRS_AT_ONCE]
        streams = torch.from_numpy(without_own[target_of] + of_sources[source_of])[:, None]
        table = session.scorer.table([session.encoded[row].prompt for row in rows[target_of]])
        features = session.scorer.lens.features(streams, session.net.n_layers - 1)
        scores.append(table.scores(features)[:, 0].cpu().numpy())
    return np.concatenate(scores)


class _Outputs(Measure):
    """What the place's branch wrote, and the last block's output, in a precision that loses nothing."""

    def __init__(self, place: Place) -> None:
        self.place = place

    def measure(self, decisions: Decisions) -> Tensors:
        written = decisions.captured.values[self.place.sites[0].component]
        stacked = torch.stack([written[site.layer] for site in self.place.sites], 1)
        dtype = torch.promote_types(stacked.dtype, torch.float32)
        return {
            "outputs": (("prompt", "site", "hidden"), stacked.to(dtype)),
            "last_stream": (("prompt", "hidden"), decisions.outputs[:, -1].to(dtype)),
        }


@dataclass(frozen=True)
class _Tracer:
    """Traces prompts, and runs their patched passes as branches, which cost one token each."""

    session: Session
    readout: Readout
    frame: xr.Dataset

    @classmethod
    def of(cls, session: Session, *measures: Measure) -> "_Tracer":
        readout, frame = prepare_run(session, Keeping(), with_metadata=False)
        return cls(session, replace(readout, measures=[readout.measures[0], *measures]), frame)

    def run(self, rows: Array, changes: Sequence[Change], tick: Tick) -> tuple[xr.Dataset, Array]:
        """The run of these prompts, and the final scores of each change."""
        session = self.session
        parts = session.parts(session.rows(rows))
        variants, varied_parts = variants_of(parts, changes)
        tick = share_of(tick, len(rows), len(parts) + len(variants))
        sheet = RunSheet(self.readout, parts, tick)
        patched = ScoreSheet(session.scorer, varied_parts, session.scene.wiring.sites.last_output, tick)
        session.runner.run([part.job for part in parts], sheet.reading, variants, patched.reading)
        frame = self.frame.isel(prompt=rows)
        return with_variables(frame, sheet.variables(frame)), patched.scores[:, 0]


def record_sources(session: Session, place: Place) -> tuple[xr.Dataset, list[Tensor]]:
    """The run of all sources, and each one's outputs over (site, 1, d)."""
    run, _ = _Tracer.of(session, _Outputs(place)).run(np.arange(len(session.prompts)), [], ignore)
    return run, list(torch.from_numpy(run["outputs"].values)[:, :, None])
