"""Choosing the fastest layout that is exact."""

from dataclasses import replace

from ..models.network import Network
from ..models.wiring.attention import TESTED, packing_limit
from ..models.wiring.capabilities import CheckFailed, Wiring, expect_equal
from ..models.wiring.hooks import paused
from .jobs import Job
from .recording import outputs
from .runner import Runner


def fastest_runner(net: Network, wiring: Wiring, longest: Job, tokens: int | None, needs_rows: str = "") -> Runner:
    """The runner for jobs up to this one's length. `needs_rows` says why the prefix tree cannot serve."""
    rows = Runner(
        net,
        wiring,
        layout="bucketed",
        tokens=tokens or (1536 if net.device.type == "cpu" else 16384),
        may_pad=wiring.supports("padding"),
        mixes_depths=wiring.supports("mixed depths"),
        fast_kernel=wiring.supports("fast kernel"),
    )
    if not wiring.supports("block shortcuts"):
        return replace(rows, layout="plain", reason=wiring.problems["block shortcuts"])
    if reason := wiring.problems["packed layout"] or needs_rows:
        return replace(rows, reason=reason)
    if len(longest.ids) > packing_limit(net):
        return replace(rows, reason=f"a prompt exceeds the model's window of {packing_limit(net):.0f} tokens")
    thin = wiring.supports("thin last block")
    packed = replace(rows, layout="packed", thin=thin, hollow=wiring.supports("attention shortcut"))
    if reason := _differs_at_length(packed, longest):
        return replace(rows, reason=reason)
    return packed


def _differs_at_length(packed: Runner, longest: Job) -> str:
    """An unfamiliar model may treat long prompts in a way that the short self-check cannot see."""
    net = packed.net
    if net.config.model_type in TESTED or len(longest.ids) <= packed.wiring.packs_up_to:
        return ""
    at_the_end = [replace(longest, reads=[len(longest.ids) - 1])]
    try:
        with paused(net.modules):
            otherwise = "a prefix tree differs from plain rows on the longest prompt"
            expect_equal(net, outputs(packed, at_the_end), outputs(packed.plain(), at_the_end), otherwise)
    except CheckFailed as error:
        return str(error)
    packed.wiring.packs_up_to = len(longest.ids)
    return ""
