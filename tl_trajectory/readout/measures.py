"""Measures: what a run keeps beside its scores, all read at the decision position."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import torch
import xarray as xr
from torch import Tensor
from torch.nn.functional import cosine_similarity, pad

from ..analysis.decisions.contest import Contest, answer_places
from ..engine.reading import Captured, Read
from ..lenses.basis import Basis
from ..lenses.lens import Lens, Streams
from ..models.text.tokens import Encoded
from ..models.wiring.capabilities import Wiring
from ..results.schema import Array, Variables, objects
from .scorers import OptionTable, Scorer, TokenScorer
from .stages import Stages, branch_outputs

# Variables that are still on the device, each as (dimensions, values).
Tensors = dict[str, tuple[tuple[str, ...], Tensor]]
PROMPTS = ("prompt",)
LAYERS = ("prompt", "layer")


@dataclass(frozen=True)
class Decisions:
    """What one batch captured at its prompts' decision positions, a read for each prompt."""

    lens: Lens
    scorer: Scorer
    encoded: Sequence[Encoded]
    captured: Captured

    @cached_property
    def outputs(self) -> Streams:
        return self.captured.stack("output")

    @cached_property
    def features(self) -> Tensor:
        """Those, as the unembedding's matrix takes them."""
        return self.lens.features(self.outputs)

    @cached_property
    def final_logits(self) -> Tensor:
        """Over (prompt, vocabulary)."""
        return self.lens.unembedding.logits(self.features[:, -1])

    @cached_property
    def table(self) -> OptionTable:
        assert isinstance(self.scorer, TokenScorer)
        return OptionTable(self.scorer, self.encoded)

    @cached_property
    def contest(self) -> Contest:
        """Who competes with whom, in each prompt's own order."""
        answers = answer_places(encoded.prompt for encoded in self.encoded)
        return Contest.in_own_order(self.table.scores(self.features).cpu().numpy(), answers)

    def final_direction(self, stages: Stages) -> Streams:
        """What a vector that is added within each block does to the final margin, at the final norm's scale."""
        last = self.outputs.shape[1] - 1
        in_features = self.table.direction(self.features[:, -1:], self.contest.target, self.contest.competitor[:, -1:])
        in_stream = self.lens.pull_back(in_features, self.outputs[:, -1:], last)
        return in_stream * self.lens.unembedding.widen(torch.as_tensor(stages.later_scales))[:, None]


class Measure:
    """One entry of ``keep=``.

    Attributes:
        names: Its variables and dimensions, where not every run keeps those free of metadata.
        reads: What it needs besides the blocks' outputs and the embeddings.
        coords, attrs: What its variables need in the frame of a run.
        size: About how many numbers it stores for each prompt and layer.
    """

    names: Sequence[str] = ()
    reads: Mapping[str, Read] = {}
    coords: Mapping[str, Array] = {}
    attrs: Mapping[str, str] = {}
    size = 4

    def measure(self, decisions: Decisions) -> Tensors:
        """Its variables for one batch."""
        raise NotImplementedError

    def finish(self, variables: Variables, frame: xr.Dataset) -> Variables:
        """Further variables, once the scores and margins of these rows are known."""
        return {}


class TopToken(Measure):
    """What the model would write next, and how much probability the options hold."""

    def measure(self, decisions: Decisions) -> Tensors:
        logits = decisions.final_logits
        top = logits.topk(2).values
        tensors: Tensors = {
            "top_id": (PROMPTS, logits.argmax(-1)),
            "final_lead": (PROMPTS, (top[:, 0] - top[:, 1]).float()),
        }
        if isinstance(decisions.scorer, TokenScorer):
            tensors["option_mass"] = (PROMPTS, decisions.table.mass(logits).float())
        return tensors


class States(Measure):
    """Compact logits, and the cosines of adjacent layers, which need the bias that updates lose."""

    def __init__(self, basis: Basis) -> None:
        self.basis = basis
        self.size = len(basis.root)

    def measure(self, decisions: Decisions) -> Tensors:
        basis = self.basis
        stream = decisions.lens.unembedding.widen(decisions.outputs)
        state = decisions.features @ basis.root
        mean = decisions.features @ basis.mean_row + basis.mean_bias
        with_bias = decisions.features @ basis.cross
        energy = state.square().sum(-1) + 2 * with_bias + basis.bias_energy
        dot = (state[:, 1:] * state[:, :-1]).sum(-1) + with_bias[:, 1:] + with_bias[:, :-1] + basis.bias_energy
        raw_energy = energy + basis.size * mean.square()
        raw_dot = dot + basis.size * mean[:, 1:] * mean[:, :-1]
        cosines = {
            "hidden_cosine": cosine_similarity(stream[:, 1:], stream[:, :-1], dim=-1),
            "logit_cosine": raw_dot / (raw_energy[:, 1:] * raw_energy[:, :-1]).sqrt(),
            "centered_logit_cosine": dot / (energy[:, 1:] * energy[:, :-1]).sqrt(),
        }
        tensors: Tensors = {name: (LAYERS, pad(values, (1, 0), value=torch.nan)) for name, values in cosines.items()}
        return tensors | {"state": ((*LAYERS, "axis"), state.float()), "mean_logit": (LAYERS, mean)}


class Residual(Measure):
    """The raw stream, and what each branch wrote."""

    def __init__(self, wiring: Wiring, branches: Sequence[str]) -> None:
        self.reads = {name: Read(wiring.sites.of(name)) for name in branches}
        self.size = wiring.sites.at("output", 0).shape[0] * (1 + len(branches))

    def measure(self, decisions: Decisions) -> Tensors:
        streams = {f"{name}_output": branch_outputs(decisions.captured, name) for name in self.reads}
        streams = {"residual": decisions.outputs} | streams
        return {name: ((*LAYERS, "hidden"), values.float()) for name, values in streams.items()}


class DirectTerms(Measure):
    """Direct logit attribution of each branch and of what edits wrote to the stream, and how branches rescale it."""

    def __init__(self, stages: Stages) -> None:
        self.stages = stages
        edit = ["edit"] if stages.edited else []
        self.coords = {"component": objects([*stages.wiring.branches, *edit])}

    def measure(self, decisions: Decisions) -> Tensors:
        widen = decisions.lens.unembedding.widen
        direction = decisions.final_direction(self.stages)
        rescalings = self._rescalings(decisions)
        written = [widen(branch_outputs(decisions.captured, name)) for name in self.stages.wiring.branches]
        terms = [(values * direction).sum(-1) for values in written]
        if self.stages.edited:
            outputs = widen(decisions.outputs)
            previous = torch.cat([widen(decisions.captured.stack("embedding")), outputs[:, :-1]], 1)
            change = outputs / self.stages.scale_column(outputs) - previous
            terms.append((change * direction).sum(-1) - sum(terms))
            rescalings.append(torch.zeros_like(rescalings[0]))
        is_absent = ~decisions.table.is_present[:, :1, None]
        tensors: Tensors = {}
        for name, by_component in {"direct_term": terms, "rescale_term": rescalings}.items():
            stacked = torch.stack(by_component, -1).masked_fill(is_absent, torch.nan)
            tensors[name] = ((*LAYERS, "component"), stacked.float())
        return tensors

    def _rescalings(self, decisions: Decisions) -> list[Tensor]:
        """How far each branch would move the margin if it changed nothing but the norm's scale."""
        lens = decisions.lens
        table = decisions.table
        streams = self.stages.streams(decisions.captured)

        def rescaling(before: str, after: str) -> Tensor:
            as_it_is = table.scores(lens.features(streams[before]))
            rescaled = table.scores(lens.features(streams[before], scale_of=streams[after]))
            return table.lead(rescaled, decisions.contest.target) - table.lead(as_it_is, decisions.contest.target)

        steps = pairwise(["input", *self.stages.wiring.branches])
        rescalings = {after: rescaling(before, after) for before, after in steps}
        if "mlp_alone" in streams:  # parallel branches have no order, so take the mean of both
            rescalings["attention"] = (rescalings["attention"] + rescaling("mlp_alone", "mlp")) / 2
            rescalings["mlp"] = (rescalings["mlp"] + rescaling("input", "mlp_alone")) / 2
        return list(rescalings.values())
