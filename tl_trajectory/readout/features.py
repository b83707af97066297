"""The measure of a dictionary's features, and of their direct parts in the margin."""

import numpy as np
import torch

from ..edits.dictionaries import real_sites
from ..engine.reading import Read
from ..models.wiring.sites import Site
from .measures import PROMPTS, Decisions, Measure, Tensors
from .stages import Stages

BY_FEATURE = ("prompt", "feature")


class FeatureTerms(Measure):
    """Activations; and where the margin is linear, what each feature, the bias and the error add to it."""

    names = ("feature", "feature_activation", "feature_term", "feature_bias_term", "feature_error_term")

    def __init__(self, site: Site, width: int, linear: Stages | None) -> None:
        self.coder = site.derived.coder
        self.site = site
        self.linear = linear
        sites = real_sites(site, width)
        self.reads = {"encoded": Read(sites[:1]), "decoded": Read(sites[1:])}
        self.coords = {"feature": np.arange(site.shape[0])}
        self.size = site.shape[0] // 4

    def measure(self, decisions: Decisions) -> Tensors:
        read, written = (decisions.captured.stack(name)[:, 0] for name in self.reads)
        active = self.coder.encode(read)
        tensors: Tensors = {"feature_activation": (BY_FEATURE, active.float())}
        if self.linear is None:
            return tensors
        scales = [*self.linear.later_scales, 1.0]
        direction = decisions.final_direction(self.linear)[:, -1]
        direction = direction * (scales[self.site.first_block] / scales[-2])
        with torch.enable_grad():
            leaves = active.detach().requires_grad_()
            decoded = self.coder.reconstruct(read, leaves).to(direction)
            (rates,) = torch.autograd.grad((decoded * direction).sum(), leaves)
        bias = self.coder.reconstruct(read, torch.zeros_like(active)).to(direction)
        return tensors | {
            "feature_term": (BY_FEATURE, (rates * active).float()),
            "feature_bias_term": (PROMPTS, (bias * direction).sum(-1).float()),
            "feature_error_term": (PROMPTS, ((written.to(direction) - decoded.detach()) * direction).sum(-1).float()),
        }
