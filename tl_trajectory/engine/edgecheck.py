"""The self-check of edges, which runs when they are first needed."""

import numpy as np
import torch
from torch import Tensor

from ..models.network import Network
from ..models.wiring.capabilities import Wiring, expect_equal, probe_ids
from ..models.wiring.graph import Graph
from ..models.wiring.hooks import paused
from .jobs import Effects, Job, Patch, Rewiring
from .recording import outputs, record
from .runner import Runner

N_TOKENS = 4


def check_edges(net: Network, wiring: Wiring) -> None:
    """Record whether edges can be patched."""
    if "edges" not in wiring.problems:
        with paused(net.modules):
            wiring.attempt("edges", lambda: _check(net, wiring), needs=["branch edits", "stream edits"])


def checked_graph(net: Network, wiring: Wiring) -> Graph:
    """The graph of a model whose edges can be patched."""
    check_edges(net, wiring)
    wiring.require("edges", net)
    return Graph.of(net, wiring)


def _check(net: Network, wiring: Wiring) -> None:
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
