"""The measure of a mixture's routing, and of each expert's direct part in the margin."""

import numpy as np
import torch

from ..engine.reading import Read
from ..models.network import Network
from ..models.wiring.capabilities import Wiring
from ..models.wiring.experts import expert_outputs, experts_in
from ..models.wiring.outputs import branch_multiplier
from ..models.wiring.sites import EXPERTS
from .measures import LAYERS, Decisions, Measure, Tensors
from .stages import Stages, branch_outputs

BY_EXPERT = (*LAYERS, "expert")


class ExpertTerms(Measure):
    """Weights; and where the margin is linear, what each expert and the rest of the MLP add to it.

    The experts of a dense block are NaN.
    """

    names = ("expert", "expert_weight", "expert_direct_term", "shared_direct_term")

    def __init__(self, net: Network, wiring: Wiring, linear: Stages | None) -> None:
        self.blocks = net.blocks
        self.sites = wiring.sites
        self.linear = linear if wiring.supports("expert terms") else None
        self.n_experts = max(site.shape[0] for site in self.sites.of("experts"))
        routing = {name: Read(self.sites.of(name)) for name in EXPERTS}
        self.reads = routing | {"own mlp": Read(self.sites.of("mlp"), before_edits=True)}
        self.coords = {"expert": np.arange(self.n_experts)}
        self.size = 2 * self.n_experts + 1

    def measure(self, decisions: Decisions) -> Tensors:
        shape = (*decisions.outputs.shape[:2], self.n_experts)
        weights = torch.full(shape, torch.nan, device=decisions.outputs.device)
        for site in self.sites.of("experts"):
            weights[:, site.layer, : site.shape[0]] = decisions.captured.values["experts"].get(site.layer, 0)
        return {"expert_weight": (BY_EXPERT, weights)} | (self._terms(decisions, weights) if self.linear else {})

    def _terms(self, decisions: Decisions, weights: torch.Tensor) -> Tensors:
        assert self.linear
        captured = decisions.captured.values
        direction = decisions.final_direction(self.linear)
        terms = torch.where(weights.isnan(), torch.nan, 0.0)
        shared = branch_outputs(decisions.captured, "own mlp")
        for layer, own_weights in captured["experts"].items():
            block = self.blocks[layer]
            multiplier = branch_multiplier(block)
            rows, experts, outputs = expert_outputs(
                experts_in(block).forward, captured["experts_input"][layer], own_weights
            )
            written = multiplier * outputs.to(direction)
            terms[rows, layer, experts] = (written * direction[rows, layer]).sum(-1).to(terms)
            shared[:, layer] -= multiplier * captured["experts_output"][layer]
        return {
            "expert_direct_term": (BY_EXPERT, terms),
            "shared_direct_term": (LAYERS, (shared.to(direction) * direction).sum(-1).float()),
        }
