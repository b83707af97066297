"""Filling a run: its scores at every layer and stage, and its measures."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import xarray as xr
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..engine.reading import Captured, Read, Reading
from ..models.wiring.sites import Sites
from ..results.schema import Array, Variables, fill, objects
from ..work.tasks import Tick, ignore
from .measures import LAYERS, Decisions, Measure, States
from .outcomes import with_outcomes
from .scorers import Part, Scorer
from .sheets import merge_scores
from .stages import Stages


@dataclass(frozen=True)
class Readout:
    """What a run holds.

    Attributes:
        stages: None where blocks cannot be split, or prompts have no options.
        all_answered: Whether every prompt of the run has an answer.
    """

    sites: Sites
    scorer: Scorer
    stages: Stages | None
    measures: Sequence[Measure]
    tokenizer: PreTrainedTokenizerBase
    all_answered: bool

    def reads(self) -> dict[str, Read]:
        reads = {"output": Read(self.sites.of("output")), "embedding": Read([self.sites.at("input", 0)], True)}
        reads |= self.stages.reads() if self.stages else {}
        for measure in self.measures:
            reads |= measure.reads
        return reads

    def describe(self, frame: xr.Dataset) -> xr.Dataset:
        """The frame of a run with the coordinates that its variables will need."""
        frame = frame.assign_coords(layer=np.arange(self.sites.n_layers))
        if self.stages:
            frame = frame.assign_coords(stage=objects(self.stages.names))
        for measure in self.measures:
            frame = frame.assign_coords(measure.coords).assign_attrs(measure.attrs)
        sizes = {dim: frame.sizes.get(dim, 0) for dim in ("stage", "head")}
        n_axes = sum(measure.size for measure in self.measures if isinstance(measure, States))
        return frame.assign_attrs(sizes=json.dumps(sizes | {"axis": n_axes}))

    def bytes_per_prompt(self, frame: xr.Dataset) -> int:
        scores = frame.sizes.get("option", 0) * (1 + frame.sizes.get("stage", 0))
        numbers = 24 + scores + sum(measure.size for measure in self.measures)
        return int(4 * numbers * self.sites.n_layers + 200)


class RunSheet:
    """Collects the variables of some rows of a run, batch by batch."""

    def __init__(self, readout: Readout, parts: Sequence[Part], tick: Tick = ignore) -> None:
        """`tick` is told how many parts are done."""
        self.readout = readout
        self.parts = list(parts)
        self.tick = tick
        self.n_rows = parts[-1].row + 1
        self.measured: Variables = {}

    @property
    def reading(self) -> Reading:
        return Reading(self.readout.reads(), self.consume)

    def consume(self, captured: Captured) -> None:
        parts = [self.parts[member] for member in captured.members]
        if self.readout.scorer.has_options:
            self._enter_scores(parts, captured)
        firsts = [index for index, part in enumerate(parts) if part.number == 0]
        if firsts:
            at_decisions = _at_reads(captured, captured.first_places()[firsts])
            self._enter_measures([parts[index] for index in firsts], at_decisions)
        self.tick(len(parts))

    def _enter_scores(self, parts: Sequence[Part], captured: Captured) -> None:
        rows = [part.row for part in parts]

        def score(streams: Tensor, first: int = 0) -> Tensor:
            return self.readout.scorer.score(parts, captured.places, streams, first)["score"]

        details = self.readout.scorer.score(parts, captured.places, captured.stack("output"), details=True)
        scores = {
            "score": ((*LAYERS, "option"), details.pop("score")),
            "embedding_score": (("prompt", "option"), score(captured.stack("embedding"), -1)[:, 0]),
        }
        if stages := self.readout.stages:
            streams = stages.streams(captured)
            staged = torch.stack([score(streams[name]) for name in stages.names], 2)
            scores["stage_score"] = ((*LAYERS, "stage", "option"), staged)
        for name, (dims, values) in scores.items():
            if name not in self.measured:
                self.measured[name] = (dims, np.full((self.n_rows, *values.shape[1:]), np.nan, np.float32))
            merge_scores(self.measured[name][1], rows, values.cpu().numpy())
        arrays: Variables = {name: (LAYERS, values.cpu().numpy()) for name, values in details.items()}
        fill(self.measured, self.n_rows, rows, arrays)

    def _enter_measures(self, parts: Sequence[Part], captured: Captured) -> None:
        scorer = self.readout.scorer
        decisions = Decisions(scorer.lens, scorer, [part.encoded for part in parts], captured)
        tensors = {name: item for measure in self.readout.measures for name, item in measure.measure(decisions).items()}
        arrays = {name: (dims, values.cpu().numpy()) for name, (dims, values) in tensors.items()}
        fill(self.measured, self.n_rows, [part.row for part in parts], arrays)

    def variables(self, frame: xr.Dataset) -> Variables:
        """The finished variables; `frame` holds these rows."""
        variables = with_outcomes(self.measured, frame, self.readout.tokenizer, self.readout.all_answered)
        for measure in self.readout.measures:
            variables |= measure.finish(variables, frame)
        return variables


def _at_reads(captured: Captured, places: Array) -> Captured:
    """Only these reads, in this order."""
    some = next(iter(captured.values["output"].values()))
    if np.array_equal(places, np.arange(len(some))):
        return captured
    index = torch.as_tensor(places, device=some.device)
    values = {}
    for name, by_layer in captured.values.items():
        values[name] = {layer: activations[index] for layer, activations in by_layer.items()}
    return replace(captured, values=values)
