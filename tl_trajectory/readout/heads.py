"""Splitting a block's attention term by head, and by the span that each head attends to."""

from collections.abc import Sequence

import numpy as np
import torch
import xarray as xr
from einops import einsum
from torch import Tensor

from ..analysis.decisions.contest import Contest, answer_index
from ..analysis.decisions.decompose import step_terms
from ..engine.reading import Read
from ..lenses.lens import Lens
from ..models.network import Network
from ..models.wiring.outputs import OutputMap
from ..models.wiring.sites import Site
from ..prompts.prompt import Prompt
from ..results.schema import Variables, objects
from .measures import LAYERS, Decisions, Measure, Tensors
from .stages import Stages

OUTSIDE = "(other)"
EDITED = "(edit)"
BY_HEAD = (*LAYERS, "head")
BY_SPAN = (*BY_HEAD, "span")


class HeadSplit(Measure):
    """Turns each head's output, and pattern × value, into terms of the margin.

    A head that a block lacks is NaN, and so are the spans of a linear attention, which has no pattern.

    Attributes:
        component: The attention that reads the prompt; in an encoder-decoder, the cross-attention.
        spans: Every span, tokens outside all spans, and what edits changed in a head's output.
    """

    def __init__(self, net: Network, lens: Lens, stages: Stages, prompts: Sequence[Prompt], edited: bool) -> None:
        sites = stages.wiring.sites
        self.stages = stages
        self.edited = edited
        self.component = f"{net.side}attention"
        self.sites = {part: sites.of(net.side + part) for part in ("heads", "pattern", "value", "gate")}
        self.maps = {site.layer: OutputMap.of(net, lens.unembedding, site) for site in self.sites["heads"]}
        self.n_heads = max(site.shape[0] for site in self.sites["heads"])
        self.spans = [*dict.fromkeys(name for prompt in prompts for name in prompt.spans), OUTSIDE]
        if edited:
            self.spans.append(EDITED)
        self.reads = {part: Read(own, whole_row=part == "value") for part, own in self.sites.items()}
        self.coords = {"span": objects(self.spans), "head": np.arange(self.n_heads)}
        self.attrs = {"head_component": self.component}
        self.size = self.n_heads * (2 + 2 * len(self.spans))

    def measure(self, decisions: Decisions) -> Tensors:
        lens = decisions.lens
        table = decisions.table
        contest = decisions.contest
        after = self.stages.streams(decisions.captured)[self.component]
        local = lens.pull_back(table.direction(lens.features(after), contest.target, contest.competitor), after)
        final = decisions.final_direction(self.stages)
        shape = (*local.shape[:2], self.n_heads, len(self.spans))
        by_head, direct = local.new_full((2, *shape[:3]), torch.nan)
        by_span, mass = local.new_full((2, *shape), torch.nan)
        for site in self.sites["heads"]:
            in_block = (slice(None), site.layer, slice(site.shape[0]))
            if site.layer in decisions.captured.skipped:
                by_head[in_block] = direct[in_block] = by_span[in_block] = mass[in_block] = 0
                continue
            z = lens.unembedding.widen(decisions.captured.values["heads"][site.layer])
            pulled = self.maps[site.layer].pull_back(local[:, site.layer], z)
            by_head[in_block] = (pulled * z).sum(-1)
            direct[in_block] = (self.maps[site.layer].pull_back(final[:, site.layer], z) * z).sum(-1)
            if site.layer in decisions.captured.values["pattern"]:
                mass[in_block], z_by_span = map(lens.unembedding.widen, self._by_span(decisions, site))
                by_span[in_block] = einsum(pulled, z_by_span, "b h d, b h s d -> b h s")
        if self.edited:
            by_span[..., -1] = by_head - by_span.sum(-1)
        return {
            "head_term": (BY_HEAD, by_head.float()),
            "head_direct_term": (BY_HEAD, direct.float()),
            "head_span_term": (BY_SPAN, by_span.float()),
            "attention_mass": (BY_SPAN, mass.float()),
        }

    def _by_span(self, decisions: Decisions, heads: Site) -> tuple[Tensor, Tensor]:
        """Each span's attention mass, and its share of each head's output."""
        captured = decisions.captured.values
        pattern = captured["pattern"][heads.layer].float()
        value = captured["value"][heads.layer].float()
        owner = np.full((len(pattern), pattern.shape[-1]), self.spans.index(OUTSIDE))
        for row, encoded in zip(owner, decisions.encoded, strict=True):
            for name, tokens in encoded.spans.items():
                if tokens:
                    row[tokens] = self.spans.index(name)
        membership = torch.as_tensor(np.eye(len(self.spans), dtype=np.float32)[owner], device=pattern.device)
        weights = einsum(pattern, membership, "b h k, b k s -> b h s k")
        value = value.repeat_interleave(pattern.shape[1] // value.shape[2], 2)
        z_by_span = einsum(weights, value, "b h s k, b k h d -> b h s d")
        if heads.layer in captured["gate"]:
            gate = captured["gate"][heads.layer].float().reshape(-1, *heads.shape)
            z_by_span = z_by_span * gate.sigmoid()[:, :, None]
        return weights.sum(-1), z_by_span

    def finish(self, variables: Variables, frame: xr.Dataset) -> Variables:
        _, score = variables["score"]
        _, embedding_score = variables["embedding_score"]
        _, stage_score = variables["stage_score"]
        contest = Contest(score, frame["option_rank"].values, answer_index(frame))
        terms = step_terms(contest, score, embedding_score, stage_score, list(self.stages.names))
        return {"head_rest": (LAYERS, terms[self.component] - np.nansum(variables["head_term"][1], -1))}
