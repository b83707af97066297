"""A model made ready for some prompts and edits: what `trace` and every experiment start from."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..edits.base import Edit, plan_of
from ..edits.plan import Plan, Scene
from ..engine.choosing import fastest_runner
from ..engine.jobs import Job
from ..engine.noise import noise_on
from ..engine.paths import sort_key
from ..engine.runner import Runner
from ..engine.selfcheck import checked
from ..errors import TrajectoryError, warn
from ..models.first_token import require_clear_start
from ..models.lens import Lens
from ..models.loading import Model
from ..models.network import Network
from ..models.option_tokens import token_groups, warn_of_misread_options
from ..models.origins import plain_tokenizer
from ..models.sites import lies_in_a_block
from ..models.tokens import Encoded, Encoder
from ..prompts.prompt import Prompt
from ..readout.continuations import OpenScorer, WholeScorer
from ..readout.scorers import Part, Scorer, TokenScorer, answers_of
from ..results.schema import Array
from .settings import Settings

SORT_WINDOW = 8192  # prompts are reordered only within windows, so that a folder reads back in order quickly
MOST_PASSES = 512


@dataclass(frozen=True)
class Session:
    """Everything that is settled, and checked, before the first prompt runs.

    Attributes:
        prompts: Those that are kept, as they were given.
        encoded: Their tokens, after any edit of the text.
        left_out: The ids of those that are too long.
        user_hooks: Where the user has hooks of their own on the model.
    """

    scene: Scene
    settings: Settings
    edits: Sequence[Edit]
    plan: Plan
    prompts: Sequence[Prompt]
    encoded: Sequence[Encoded]
    left_out: Sequence[str]
    user_hooks: Sequence[str]
    scorer: Scorer
    runner: Runner

    @property
    def net(self) -> Network:
        """The model."""
        return self.scene.net

    @property
    def stream_is_edited(self) -> bool:
        """Whether an edit or a hook of the user's may write to the stream."""
        return self.plan.edits_stream or bool(self.user_hooks)

    @cached_property
    def noise(self) -> float:
        """How far rounding alone can move a margin of these prompts."""
        jobs = [Job(encoded.ids, [encoded.position], name=encoded.prompt.name) for encoded in self.encoded]
        tokens = sorted({token for group in self.scorer.groups.values() for token in group})
        noise = noise_on(self.net, self.scene.wiring, self.scorer.lens, jobs, tokens, self.settings.batch_tokens)
        if self.scorer.answers != "whole":
            return noise
        most_tokens = max(len(answer.targets) for encoded in self.encoded for answer in encoded.continuations)
        return float(noise * most_tokens**0.5)

    def parts(self, encoded: Sequence[Encoded]) -> list[Part]:
        """The passes of these prompts under the edits. This runs the model on any sources."""
        return self.scorer.parts(encoded, self.plan.effects(encoded, self.runner))

    def rows(self, rows: Iterable[int]) -> list[Encoded]:
        """The tokens of some of the prompts."""
        return [self.encoded[row] for row in rows]

    def order(self) -> Array:
        """The prompts in an order that keeps those together which batch well."""
        is_packed = self.runner.layout == "packed"
        keys = [sort_key(encoded.ids) if is_packed else len(encoded.ids) for encoded in self.encoded]
        return np.array(sorted(range(len(keys)), key=lambda row: (row // SORT_WINDOW, keys[row])))

    def lengths(self) -> Array:
        """Each prompt's number of tokens."""
        return np.array([len(encoded.ids) for encoded in self.encoded])


def open_session(
    model: Model | Network,
    prompts: Sequence[Prompt],
    settings: Settings,
    edits: Sequence[Edit] = (),
    *,
    tokenise: Callable[[Encoder], list[Encoded]] | None = None,
    needs_rows: str = "",
) -> Session:
    """Check the model, tokenise, resolve the edits and choose a layout. Bad input fails here, before any work.

    Args:
        tokenise: Gives the prompts' tokens, where they do not come from their texts.
        needs_rows: Why the prefix tree cannot serve, if it cannot.
    """
    net = model if isinstance(model, Network) else Network(model, settings.stack)
    wiring = checked(net)
    wiring.require("readout", net)
    lens = Lens.of(net, settings.lens)
    encoder = Encoder(net, settings.tokenizer or plain_tokenizer(net.model), settings)
    scene = Scene(net, wiring, encoder, [str(prompt.id) for prompt in prompts])
    plan = plan_of(edits, scene)
    answers_of(prompts)  # refuses a mixture before any prompt is tokenised
    if tokenise is None:
        require_clear_start(encoder)
        encoded, left_out = encoder.encode_all([plan.rewrite(prompt) for prompt in prompts])
    else:
        encoded = tokenise(encoder)
        left_out = []
    too_long = set(left_out)
    kept = [prompt for prompt in prompts if prompt.id not in too_long]
    for tokens in encoded:
        plan.validate(tokens)
    scorer = _scorer(lens, encoder, encoded, settings, warns=tokenise is None)
    user_hooks = net.user_hooks()
    runner = _runner(scene, settings, plan, encoded, user_hooks, needs_rows)
    return Session(scene, settings, edits, plan, kept, encoded, left_out, user_hooks, scorer, runner)


def _scorer(lens: Lens, encoder: Encoder, encoded: Sequence[Encoded], settings: Settings, warns: bool) -> Scorer:
    prompts = [tokens.prompt for tokens in encoded]
    answers = answers_of(prompts)
    if answers == "token":
        groups = token_groups(encoder.tokenizer, prompts, settings.option_tokens, len(lens.unembedding.weight))
        warn_of_misread_options(encoder, encoded, groups, settings.option_tokens or {})
        return TokenScorer(lens, prompts, groups)
    if settings.option_tokens:
        raise TrajectoryError(
            f"These prompts have {answers} answers, which are scored by their texts. Leave out option_tokens=."
        )
    spaced = [prompt for prompt in prompts if prompt.text.endswith(" ") and not prompt.ending]
    if spaced and warns and encoder.net.causal:
        warn(
            f"{spaced[0].name} has a closing space, and its answers are joined with another. Remove the trailing space."
        )
    return (WholeScorer if answers == "whole" else OpenScorer)(lens, prompts, {})


def _runner(
    scene: Scene, settings: Settings, plan: Plan, encoded: Sequence[Encoded], user_hooks: Sequence[str], needs_rows: str
) -> Runner:
    longest = max(encoded, key=lambda tokens: len(tokens.longest))
    # A function that sees whole rows may index them in any way, so each prompt runs alone and unpadded.
    foreign = "the model has hooks of the user's" if user_hooks else plan.needs_plain
    why_plain = "asked for" if settings.layout == "plain" else foreign
    longest_job = Job(longest.longest, [longest.position], name=longest.prompt.name)
    runner = fastest_runner(scene.net, scene.wiring, longest_job, settings.batch_tokens, why_plain or needs_rows)
    runner = replace(runner, most=settings.batch_size or (1 if foreign else MOST_PASSES))
    if not why_plain:
        return runner
    return replace(
        runner,
        layout="plain",
        reason=why_plain,
        may_pad=runner.may_pad and not foreign,
        fast_kernel=runner.fast_kernel and settings.layout != "plain",
        to_the_end=not all(map(lies_in_a_block, user_hooks)),
    )


def require_options(prompts: Sequence[Prompt], what: str) -> None:
    """Refuse prompts that have no margin."""
    if bare := [prompt for prompt in prompts if prompt.answer_kind == "none"]:
        raise TrajectoryError(f"{bare[0].name} has no options and no answer, so {what} has no margin to follow.")
