"""The passes of `substitution_sweep`: live, replayed and frozen shifts of each pair."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
import xarray as xr

from ...analysis.decisions.contest import choice_leads, final_margin
from ...analysis.decisions.decompose import decompose
from ...edits.pairing import SourcePairing
from ...edits.positions import Positions
from ...edits.sources import Zeros
from ...edits.units import Unit
from ...engine.recording import Recording, run_recordings
from ...models.text.tokens import Encoded
from ...models.unembedding import wide_dtype
from ...readout.measures import Decisions, Measure, Tensors
from ...readout.metrics import Metric
from ...readout.runs import Readout, RunSheet
from ...readout.scorers import OptionTable, TokenScorer
from ...results.schema import Array, Variables, over, with_variables
from ...work.tasks import Tick, share_of
from ..measuring import Change, Round
from ..session import Session
from ..tracing.keeping import Keeping, prepare_run


@dataclass(frozen=True)
class Substituter:
    """Runs the pairs of some targets. The sources are recorded once, when they are first needed.

    Attributes:
        is_paired: Over (target, source); controls are paired by their choices instead.
    """

    targets: Session
    sources: Session
    unit: Unit
    metric: Metric
    frame: xr.Dataset
    is_paired: Array
    is_control: Array

    @cached_property
    def _target_tracing(self) -> tuple[Readout, xr.Dataset]:
        return _tracing(self.targets, self.unit)

    @cached_property
    def _pairing(self) -> SourcePairing:
        pairing = SourcePairing(self.targets.scope, Zeros(), Positions("decision"), [self.unit])
        self.targets.scope.encoded_sources.update({encoded.prompt: encoded for encoded in self.sources.encoded})
        return pairing

    @cached_property
    def _source_run(self) -> xr.Dataset:
        """The passes that trace the sources also record what they write."""
        readout, frame = _tracing(self.sources, self.unit)
        sheet = RunSheet(readout, self.sources.parts(self.sources.encoded))
        by_source = self._recordings(self.targets.encoded[0])
        recordings = self._pairing.only([recording for own in by_source for recording in own])
        run_recordings(self.sources.runner, recordings, [part.job for part in sheet.parts], sheet.reading)
        return with_variables(frame, sheet.variables(frame))

    def _recordings(self, target: Encoded) -> list[Sequence[Recording | None]]:
        return [self._pairing.recordings(target, [source]) for source in self.sources.prompts]

    def compute(self, rows: Array, tick: Tick) -> Variables:
        source_run = self._source_run
        kind = _kinds(self.frame["answer"].values[rows], source_run, self.is_paired[rows], self.is_control)
        cells = np.nonzero(kind != "")
        target_of, source_of = cells
        targets = Round.of(self.targets, self.metric, rows)
        changes = list(self._changes(targets, kind != ""))
        readout, frame = self._target_tracing
        frame = frame.isel(prompt=rows)
        sheet = RunSheet(readout, targets.parts)
        measured = targets.measure(changes, share_of(tick, len(rows), len(changes)), also=sheet.reading)
        target_run = with_variables(frame, sheet.variables(frame))
        margin = target_run["margin"].values[:, -1]
        followed = targets.targets
        shifts = measured.shift
        is_letter_free = np.diff(measured.rows, append=-1) != 0
        by_pair = {"live_shift": shifts[~is_letter_free]}
        if self.metric.name == "margin":
            by_pair["replay_shift"] = self._total(source_run)[source_of] - self._total(target_run)[target_of]
            is_linear = self.targets.scope.wiring.supports("direct attribution")
            if is_linear and isinstance(self.targets.scorer, TokenScorer):
                frozen = self._frozen_scores(rows, target_run, cells)
                by_pair["frozen_shift"] = final_margin(frozen, followed[target_of]) - margin[target_of]
        if not self.targets.edits:  # a prompt in its own place changes nothing, whatever the sign of the rounding
            is_itself = self.frame["prompt_hash"].values[rows][target_of] == source_run["prompt_hash"].values[source_of]
            by_pair = {name: np.where(is_itself, 0, values) for name, values in by_pair.items()}
        by_pair["source_lead"] = choice_leads(source_run)[source_of]
        variables = over(("prompt", "source"), pair=kind)
        variables |= over(("prompt",), final_margin=margin, letter_free_shift=shifts[is_letter_free])
        for name, values in by_pair.items():
            table = np.full(kind.shape, np.nan)
            table[cells] = values
            variables[name] = (("prompt", "source"), table)
        return variables

    def _changes(self, prompts: Round, is_run: Array) -> Iterator[Change]:
        """For each target, those of its sources and then that of their letter-free mean."""
        pairing = self._pairing
        targets = prompts.encoded
        # Targets that get the same from the first source get the same from all.
        keys = [tuple(pairing.recordings(target, self.sources.prompts[:1])) for target in targets]
        by_key = {key: self._recordings(target) for key, target in dict(zip(keys, targets, strict=True)).items()}
        wanted = pairing.only([recording for own in by_key.values() for recordings in own for recording in recordings])
        run_recordings(self.targets.runner, wanted)
        means = {
            key: [self._letter_free(recordings) for recordings in zip(*own, strict=True)] for key, own in by_key.items()
        }
        for row, (target, key) in enumerate(zip(targets, keys, strict=True)):
            slots = pairing.positions.slots(self.targets.net, target)
            for recordings in [*(by_key[key][source] for source in np.flatnonzero(is_run[row])), means[key]]:
                yield Change(row, [own.effects([self.unit]) for own in pairing.alignments(target, slots, recordings)])

    def _letter_free(self, recordings: Sequence[Recording]) -> Recording:
        """The mean over the answers of each one's mean output."""
        answers = self._source_run["answer"].values
        values = torch.stack([recording.values(self.unit.sites, [0]) for recording in recordings])
        values = values.to(wide_dtype(values.device))
        is_source = ~self.is_control
        by_answer = [values[is_source & (answers == answer)].mean(0) for answer in set(answers[is_source])]
        mean = copy(recordings[0])
        mean.stacks = [torch.stack(by_answer).mean(0).to(self.targets.net.dtype)]
        return mean

    def _total(self, run: xr.Dataset) -> Array:
        """Each prompt's recorded terms, summed over the unit's layers."""
        terms = decompose(run, self.frame.attrs["method"]).sel(component=self.unit.sites[0].component)
        return terms.sel(layer=[site.layer for site in self.unit.sites]).sum("layer").values

    def _frozen_scores(self, rows: Array, targets: xr.Dataset, cells: tuple[Array, ...]) -> Array:
        """Each pair's scores, if the source's outputs took the place of the target's in the last stream alone."""
        session = self.targets
        stages = self._target_tracing[0].stages
        assert stages is not None and isinstance(session.scorer, TokenScorer)
        later_scales = stages.later_scales[[site.layer for site in self.unit.sites]]
        of_targets = np.einsum("psd,s->pd", targets["outputs"].values, later_scales)
        of_sources = np.einsum("psd,s->pd", self._source_run["outputs"].values, later_scales)
        without_own = targets["last_stream"].values - of_targets
        scores = [np.empty((0, session.scorer.width))]
        step = session.runner.budget.at_once(without_own.shape[1])
        for first in range(0, len(cells[0]), step):
            target_of = cells[0][first : first + step]
            source_of = cells[1][first : first + step]
            streams = torch.from_numpy(without_own[target_of] + of_sources[source_of])[:, None]
            table = OptionTable(session.scorer, session.rows(rows[target_of]))
            features = session.scorer.lens.features(streams, session.net.n_layers - 1)
            scores.append(table.scores(features)[:, 0].cpu().numpy())
        return np.concatenate(scores)


def _kinds(answers: Array, sources: xr.Dataset, is_paired: Array, is_control: Array) -> Array:
    """Each pair's group; "" for a pair that is not run."""
    known = answers[:, None] != ""
    same = known & (answers[:, None] == sources["answer"].values)
    kind = np.where(is_paired, np.where(same, "same_answer", "other_answer"), "").astype(object)
    kind[is_control & known & ~same & (answers[:, None] == sources["prediction"].values)] = "control"
    return kind


class _Outputs(Measure):
    """What the unit's branch wrote, and the last block's output, in a precision that loses nothing."""

    def __init__(self, unit: Unit) -> None:
        self.unit = unit

    def measure(self, decisions: Decisions) -> Tensors:
        written = decisions.captured.values[self.unit.sites[0].component]
        stacked = torch.stack([written[site.layer] for site in self.unit.sites], 1)
        dtype = torch.promote_types(stacked.dtype, torch.float32)
        return {
            "outputs": (("prompt", "site", "hidden"), stacked.to(dtype)),
            "last_stream": (("prompt", "hidden"), decisions.outputs[:, -1].to(dtype)),
        }


def _tracing(session: Session, unit: Unit) -> tuple[Readout, xr.Dataset]:
    """The readout and frame of a run of a session's prompts, for the terms that are replayed."""
    bare = [replace(prompt, meta={}) for prompt in session.prompts]
    readout, frame = prepare_run(replace(session, prompts=bare), Keeping())
    return replace(readout, measures=[readout.measures[0], _Outputs(unit)]), frame
