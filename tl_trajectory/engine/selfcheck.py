"""The second half of the self-check, which compares each shortcut, and patched edges, with the plain layout."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..models.kernels import faster_forwards
from ..models.network import Network
from ..models.unembedding import Unembedding
from ..models.wiring.attention import packing_limit
from ..models.wiring.capabilities import CheckFailed, Wiring, expect_equal, probe_ids
from ..models.wiring.examining import wiring_of
from ..models.wiring.graph import Graph
from ..models.wiring.hooks import paused
from .jobs import Effects, Job, Patch, Rewiring, Variant
from .recording import outputs, record, record_variants
from .runner import Runner

N_TOKENS = 4  # in the check of edges


def checked(net: Network, with_variants: bool = True) -> Wiring:
    """The self-check of a model, which runs once. The shortcut that only variants take is checked when they come."""
    wiring = wiring_of(net)
    if "attention shortcut" not in wiring.problems:
        with paused(net.modules):
            _LayoutCheck(net, wiring).run()
    if with_variants and "mixed depths" not in wiring.problems:
        with paused(net.modules):
            wiring.attempt("mixed depths", _LayoutCheck(net, wiring).mixed_depths, needs=["block shortcuts"])
    return wiring


def rounding_step(net: Network, wiring: Wiring, n_tokens: int) -> Effects:
    """Moves about a third of the inputs to their neighbours. Every later number then rounds anew."""
    inputs = wiring.sites.of("embedding") or (wiring.sites.at("input", 0),)
    share = torch.finfo(net.dtype).eps / 3
    return Effects((Patch(inputs, range(net.n_positions(n_tokens)), share=share, key="a step"),))


class _LayoutCheck:
    """Two short prompts that share their first half, in each layout."""

    def __init__(self, net: Network, wiring: Wiring) -> None:
        self.net = net
        self.wiring = wiring
        length = int(min(8, packing_limit(net), net.context or 8))
        first = probe_ids(net, length).numpy()
        second = np.r_[first[: length // 2], probe_ids(net, length - length // 2 - 1, seed=1).numpy()]
        self.jobs = [self._job(first), self._job(second)]
        self.rows = Runner(net, wiring)

    @cached_property
    def alone(self) -> Tensor:
        return outputs(self.rows.plain(), self.jobs)

    def _job(self, ids: np.ndarray) -> Job:
        return Job(ids, [self.net.n_positions(len(ids)) - 1], name="The self-check's prompt")

    def run(self) -> None:
        wiring = self.wiring
        wiring.attempt("padding", lambda: self.same(self.rows, "a padded row differs from the prompt alone"))
        wiring.attempt("fast kernel", self.fast_kernel)
        wiring.attempt("block shortcuts", self.shortcuts, needs=["stream edits"])
        wiring.attempt("thin last block", lambda: self.packed(thin=True), needs=["block shortcuts"])
        if wiring.supports("thin last block"):
            wiring.problems["packed layout"] = ""
        else:
            wiring.attempt("packed layout", lambda: self.packed(thin=False), needs=["block shortcuts"])
        wiring.attempt("attention shortcut", self.hollow, needs=["packed layout"])
        # Short prompts may give equal bits in every layout, though longer ones do not.
        moved = [replace(job, effects=rounding_step(self.net, wiring, len(job.ids))) for job in self.jobs]
        self._count_as_noise(outputs(self.rows.plain(), moved))

    def same(self, runner: Runner, otherwise: str) -> None:
        together = outputs(runner, self.jobs)
        expect_equal(self.net, together, self.alone, otherwise)
        self._count_as_noise(together)

    def _count_as_noise(self, streams: Tensor) -> None:
        if self.wiring.supports("readout"):
            self.wiring.noise = max(self.wiring.noise, _margin_noise(Unembedding.of(self.net), streams, self.alone))

    def same_variants(self, runners: list[Runner], all_effects: list[Effects], otherwise: str) -> None:
        variants = [Variant.of(self.jobs, 0, effects) for effects in all_effects]
        last_output = self.wiring.sites.last_output

        def final(runner: Runner) -> Tensor:
            return torch.cat([values for (values,) in record_variants(runner, self.jobs[:1], variants, [last_output])])

        wanted = final(self.rows)
        for runner in runners:
            expect_equal(self.net, final(runner), wanted, otherwise)

    def fast_kernel(self) -> None:
        if not faster_forwards(self.net.modules):
            return
        enough_rows = self.jobs[:1] + [self._job(self.jobs[0].ids.copy()) for _ in range(7)]
        fast = outputs(replace(self.rows, fast_kernel=True), enough_rows)
        expect_equal(self.net, fast[:1], self.alone[:1], "another kernel for matrix products changes its results")

    def shortcuts(self) -> None:
        skips = [Effects(skipped=frozenset([layer])) for layer in (0, self.net.n_layers // 2)]
        bucketed = replace(self.rows, layout="bucketed")
        self.same_variants([bucketed], skips, "leaving out a block differs from undoing it")

    def mixed_depths(self) -> None:
        if self.wiring.returns_tuple:
            raise CheckFailed("its blocks hand on more than the stream, so a batch of variants starts in one block")
        sites = self.wiring.sites
        position = self.net.n_positions(len(self.jobs[0].ids)) // 2
        push = torch.linspace(-1, 1, sites.at("input", 0).shape[0], device="cpu")[None, None]
        layers = (0, self.net.n_layers // 2, self.net.n_layers - 1)
        pushes = [Effects((Patch((sites.at("input", layer),), [position], push, action="add"),)) for layer in layers]
        runners = [replace(self.rows, layout="bucketed", mixes_depths=True)]
        if self.wiring.supports("packed layout"):
            runners.append(replace(runners[0], layout="packed", thin=self.wiring.supports("thin last block")))
        try:
            self.same_variants(runners, pushes, "variants that start in different blocks differ in one batch")
        except RuntimeError as error:
            raise CheckFailed("a batch of variants must start in one block, which costs a little time") from error

    def packed(self, thin: bool) -> None:
        net = self.net
        if not net.causal:
            raise CheckFailed("its tokens also see those after them")
        if not net.is_bridge:
            raise CheckFailed("HookedTransformer takes no position ids")
        has_attention = all(map(self.wiring.sites.has, ("query", "key", "value", "heads")))
        is_recurrent = "state_space" in self.wiring.branches or not has_attention
        if net.model.cfg.positional_embedding_type not in ("rotary", "standard") or is_recurrent:
            raise CheckFailed("it has ALiBi, relative positions or recurrent layers")
        self.same(replace(self.rows, layout="packed", thin=thin), "a prefix tree differs from plain rows")

    def hollow(self) -> None:
        runner = replace(self.rows, layout="packed", thin=self.wiring.supports("thin last block"), hollow=True)
        try:
            self.same(runner, "it differs from plain rows when its own attention is left out")
        except (RuntimeError, ZeroDivisionError) as error:
            raise CheckFailed("its own attention must also run, which costs a little time") from error


def _margin_noise(unembedding: Unembedding, first: Tensor, second: Tensor) -> float:
    """Ten times the 95th percentile of how far a margin moves; real prompts are longer, and move more."""
    rows = unembedding.rows(torch.arange(min(256, len(unembedding.weight)), device=unembedding.weight.device))
    moved = (unembedding.features(first) - unembedding.features(second)) @ rows.T
    return 10 * float(moved.diff(dim=-1).abs().float().cpu().quantile(0.95))


def check_edges(net: Network, wiring: Wiring) -> None:
    """Record whether edges can be patched, when they are first needed."""
    if "edges" not in wiring.problems:
        with paused(net.modules):
            wiring.attempt("edges", lambda: _compare_edges(net, wiring), needs=["branch edits", "stream edits"])


def checked_graph(net: Network, wiring: Wiring) -> Graph:
    """The graph of a model whose edges can be patched."""
    check_edges(net, wiring)
    wiring.require("edges", net)
    return Graph.of(net, wiring)


def _compare_edges(net: Network, wiring: Wiring) -> None:
    graph = Graph.of(net, wiring)
    runner = Runner(net, wiring)
    own, *others = (Job(probe_ids(net, N_TOKENS, seed).numpy(), range(N_TOKENS)) for seed in range(3))
    recorded = record(runner, others, [(site,) for site in graph.sites])
    first, second = (torch.cat([values.flatten(2) for values in stacks], -1) for stacks in recorded)
    sources = {"a prompt": first, "a mean": (first + second) / 2, "zeros": graph.zero_record.expand_as(first)}
    receivers, _ = graph.edges

    def with_only(edges: np.ndarray, source: Tensor) -> Job:
        patch = Patch((graph.blocks[0].input,), range(N_TOKENS), source, action=Rewiring(graph, edges, keeps=True))
        return Job(own.ids, [N_TOKENS - 1], Effects((patch,)))

    # Edges that carry nothing new would hide a block that reads the prompt by another way, so those to the logits stay.
    from_blocks = np.flatnonzero(receivers == receivers[-1])[1:]
    plain = [Job(job.ids, [N_TOKENS - 1]) for job in (own, others[0])]
    whole = [with_only(np.arange(len(receivers)), source) for source in sources.values()]
    of_prompt, of_source, cut_off, *of_whole = outputs(runner, [*plain, with_only(from_blocks, first), *whole])
    for kind, found in zip(sources, of_whole, strict=True):
        expect_equal(net, found, of_prompt, f"with {kind} as the source, all its edges do not give the prompt's pass")
    expect_equal(net, cut_off, of_source, "its blocks get the prompt by another way than their edges")
