"""Choosing the fastest layout that is exact."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..models.network import Network
from ..models.wiring.attention import TESTED, packing_limit
from ..models.wiring.capabilities import CheckFailed, Wiring, expect_equal
from ..models.wiring.hooks import paused
from ..models.wiring.sites import lies_in_a_block
from ..work.settings import Settings
from .budget import batch_tokens
from .jobs import Job
from .layouts.rows import require_room_for_rows
from .recording import outputs
from .runner import Runner
from .stepping import own_outputs


@dataclass(frozen=True)
class Needs:
    """What some work asks of a layout. A text is the reason, which a result records.

    Attributes:
        rows: Why the prefix tree cannot serve.
        alone: Why each prompt runs alone and unpadded: a function that sees whole rows may index them in any way.
        points: The hook points that the user reads.
        hooked: Those at which the user has hooks on the model.
        variants: Whether jobs may be run again with a change.
    """

    rows: str = ""
    alone: str = ""
    points: Sequence[str] = ()
    hooked: Sequence[str] = ()
    variants: bool = True


NO_NEEDS: Needs = Needs()


def runner_for(net: Network, wiring: Wiring, longest: Job, settings: Settings, needs: Needs) -> Runner:
    """The fastest runner that the model can have and the work allows, for jobs up to this one's length."""
    runner = _fastest(net, wiring, longest, settings, needs)
    if runner.layout != "packed":
        require_room_for_rows(net, wiring, longest, runner.reason)
    return runner


def _fastest(net: Network, wiring: Wiring, longest: Job, settings: Settings, needs: Needs) -> Runner:
    alone = "the model has hooks of the user's" if needs.hooked else needs.alone
    in_rows = [name for name in needs.points if wiring.sites.named(name, net.points, net.prefix).needs_rows]
    to_the_end = not all(map(lies_in_a_block, [*needs.points, *needs.hooked]))
    tokens = settings.batch_tokens or batch_tokens(net)
    rows = Runner(
        net,
        wiring,
        layout="bucketed",
        most=settings.batch_size or (1 if alone else tokens),
        to_the_end=to_the_end,
        tokens=tokens,
        may_pad=wiring.supports("padding") and not alone,
        mixes_depths=wiring.problems.get("mixed depths") == "",
        fast_kernel=wiring.supports("fast kernel") and settings.layout != "plain",
    )
    if settings.layout == "plain":
        return replace(rows, layout="plain", reason="asked for")
    if reason := alone or wiring.problems["block shortcuts"]:
        return replace(rows, layout="plain", reason=reason)
    kept_point = "a hook point is kept" if in_rows or to_the_end else ""
    if reason := wiring.problems["packed layout"] or needs.rows or kept_point:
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
            expect_equal(net, outputs(packed, at_the_end), own_outputs(packed, at_the_end), otherwise)
    except CheckFailed as error:
        return str(error)
    packed.wiring.packs_up_to = len(longest.ids)
    return ""
