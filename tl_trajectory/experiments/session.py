"""A model made ready for some prompts and edits: what `trace` and every experiment start from."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from ..edits.base import Edit, plan_of
from ..edits.dictionaries import dictionaries_in, encoder_for, examined
from ..edits.plan import Plan, Scope
from ..engine.budget import Budget
from ..engine.choosing import NO_NEEDS, Needs, runner_for
from ..engine.jobs import Job
from ..engine.layouts.tree_paths import sort_key
from ..engine.noise import noise_on
from ..engine.runner import Runner
from ..engine.selfcheck import checked
from ..errors import TrajectoryError, listing, warn
from ..lenses.lens import Lens
from ..models.loading.load_model import Model
from ..models.network import Network
from ..models.text.option_tokens import Group, option_words
from ..models.text.tokens import Encoded, Encoder
from ..prompts.prompt import Prompt
from ..readout.continuations import OpenScorer, WholeScorer
from ..readout.scorers import Part, Scorer, TokenScorer, answers_of
from ..results.schema import Array, Variables, fill
from ..work.settings import Settings
from ..work.tasks import Compute, Tick

SORT_WINDOW = 8192  # prompts are reordered only within windows, so that a folder reads back in order quickly
MANY_LABELS = 100
Held = Callable[[Encoded], int]


@dataclass(frozen=True)
class Session:
    """Everything that is settled, and checked, before the first prompt runs.

    Attributes:
        prompts: Those that are kept, as they were given or in their compact form.
        encoded: Their tokens, after any edit of the text.
        left_out: The ids of those that are too long.
        alternatives: The plans of edits that are tried one at a time.
        user_hooks: Where the user has hooks of their own on the model.
        dictionary_attrs: What a result records of the dictionaries that are used.
    """

    scope: Scope
    settings: Settings
    edits: Sequence[Edit]
    plan: Plan
    alternatives: Sequence[Plan]
    prompts: Sequence[Prompt]
    encoded: Sequence[Encoded]
    left_out: Sequence[str]
    user_hooks: Sequence[str]
    scorer: Scorer
    runner: Runner
    dictionary_attrs: Mapping[str, Any]

    @property
    def net(self) -> Network:
        return self.scope.net

    @property
    def stream_is_edited(self) -> bool:
        """Whether an edit or a hook of the user's may write to the stream."""
        return self.plan.edits_stream or bool(self.user_hooks)

    @cached_property
    def groups(self) -> list[tuple[Group, ...]]:
        """The tokens of each prompt's options; none where answers are texts."""
        is_by_token = self.scorer.answers == "token"
        return [self.scope.encoder.groups(encoded.prompt) if is_by_token else () for encoded in self.encoded]

    @cached_property
    def noise(self) -> float:
        """How far rounding alone can move a margin of these prompts."""
        jobs = [Job(encoded.ids, [encoded.position], name=encoded.prompt.name) for encoded in self.encoded]
        tokens = sorted({token for groups in self.groups for group in groups for token in group})
        noise = noise_on(self.net, self.scope.wiring, self.scorer.lens, jobs, tokens, self.settings.batch_tokens)
        if self.scorer.answers != "whole":
            return noise
        most_tokens = max(len(answer.targets) for encoded in self.encoded for answer in encoded.continuations)
        return float(noise * most_tokens**0.5)

    def parts(self, encoded: Sequence[Encoded], plan: Plan | None = None) -> list[Part]:
        """The passes of these prompts under the edits, or another plan. This runs the model on any sources."""
        return self.scorer.parts(encoded, (plan or self.plan).effects(encoded, self.runner))

    @cached_property
    def given(self) -> dict[str | None, Prompt]:
        """The prompts as the user gave them, by id."""
        return {prompt.id: prompt for prompt in self.scope.prompts}

    def rows(self, rows: Iterable[int]) -> list[Encoded]:
        """The tokens of some of the prompts."""
        return [self.encoded[row] for row in rows]

    def rounds(self, rows: Array, held: Held | None = None, n_changes: int = 0) -> list[Array]:
        """The places among these rows, in runs that each fit the budget, which keeps memory flat.

        `held` gives the numbers that are held for a prompt besides its edits' sources, and it has so many changes.
        """
        budget = self.runner.budget
        shares = []
        for encoded in self.rows(rows):
            n_numbers = held(encoded) if held else 0
            n_numbers += sum(plan.held(encoded) for plan in (self.plan, *self.alternatives))
            n_variants = n_changes * max(1, len(encoded.continuations))
            shares.append(max(n_numbers / budget.numbers, n_variants / budget.variants))
        numbers = np.ceil(np.cumsum(shares)).clip(1)
        return np.split(np.arange(len(rows)), np.flatnonzero(np.diff(numbers)) + 1)

    def in_rounds(self, compute: Compute, held: Held | None = None, n_changes: int = 0) -> Compute:
        """The same work, done a round at a time."""

        def by_round(rows: Array, tick: Tick) -> Variables:
            variables: Variables = {}
            for places in self.rounds(rows, held, n_changes):
                fill(variables, len(rows), places, compute(rows[places], tick))
            return variables

        return by_round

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
    tokenise: Callable[[Encoder, list[Prompt]], list[Encoded]] | None = None,
    alternatives: Sequence[Sequence[Edit]] = (),
    needs: Needs = NO_NEEDS,
    may_compact: bool = True,
    components: Sequence[object] = (),
) -> Session:
    """Check the model, tokenise, resolve the edits and choose a layout. Bad input fails here, before any work.

    Args:
        tokenise: Gives the prompts' tokens, or those of their rows, where they do not simply come from their texts.
        alternatives: Lists of further edits, each of which will be tried on its own.
        needs: What the work asks of the layout, besides what edits and hooks do.
        may_compact: Whether prompts with very many labels among them take their compact form.
        components: What the work reads or changes besides `edits`. Any dictionary in these is run as it was trained.
    """
    net = model if isinstance(model, Network) else Network(model, settings.stack)
    wiring = checked(net, needs.variants)
    wiring.require("readout", net)
    lens = Lens.of(net, settings.lens, settings.transfer)
    dictionaries = dictionaries_in([*components, *edits, *chain(*alternatives)])
    encoder = encoder_for(net, settings, dictionaries)
    scope = Scope(net, wiring, encoder, prompts)
    encoder.expect_sources(prompts)
    plan = plan_of(edits, scope)
    rewritten = [plan.rewrite(prompt) for prompt in prompts]
    if tokenise is None:
        answers_of(prompts)  # refuses a mixture before any prompt is tokenised
        encoder.require_clear_start()
        encoder.expect(rewritten)
        encoded = encoder.encode_all(rewritten)
    else:
        encoded = tokenise(encoder, rewritten)
        encoder.expect([tokens.prompt for tokens in encoded])
        if encoder.scores_whole:
            encoded = [encoder.with_whole_options(tokens) for tokens in encoded]
    origins = {tokens.prompt.origin for tokens in encoded}
    left_out = [str(prompt.id) for prompt in prompts if prompt.id not in origins]
    rows = [tokens.prompt for tokens in encoded if tokens.prompt._parent]
    kept = rows or [prompt for prompt in prompts if prompt.id in origins]
    if may_compact and _has_many_labels(kept):
        kept = [_compact(prompt) for prompt in kept]
        encoded = [replace(tokens, prompt=_compact(tokens.prompt)) for tokens in encoded]
    plan.validate(encoded)
    user_hooks = net.user_hooks()
    plans = [plan_of(own, scope) for own in alternatives]
    for own in plans:
        own.validate([encoder.encode(own.rewrite(tokens.prompt)) for tokens in encoded] if own.rewriters else encoded)
    why_rows = next(filter(None, (own.needs_rows for own in (plan, *plans))), "")
    why_alone = next(filter(None, (own.needs_plain for own in (plan, *plans))), "")
    needs = replace(needs, rows=needs.rows or why_rows, alone=why_alone, hooked=user_hooks)
    longest = max(encoded, key=lambda tokens: len(tokens.longest))
    longest_job = Job(longest.longest, [longest.position], name=longest.prompt.name)
    runner = runner_for(net, wiring, longest_job, settings, needs)
    lens = replace(lens, unembedding=replace(lens.unembedding, room=runner.budget.numbers))
    scorer = _scorer(lens, encoder, [tokens.prompt for tokens in encoded], runner.budget)
    attrs = examined(scope, runner, encoded, dictionaries)
    return Session(
        scope, encoder.settings, edits, plan, plans, kept, encoded, left_out, user_hooks, scorer, runner, attrs
    )


def _has_many_labels(prompts: Sequence[Prompt]) -> bool:
    """Whether a column for each label would be nearly all NaN, and the result's size quadratic."""
    n_labels = len({label for prompt in prompts for label in prompt.options})
    return n_labels > max(MANY_LABELS, *(4 * len(prompt.options) for prompt in prompts))


def _compact(prompt: Prompt) -> Prompt:
    return prompt.compact() if prompt.options else prompt


def _scorer(lens: Lens, encoder: Encoder, prompts: Sequence[Prompt], budget: Budget) -> Scorer:
    answers = "whole" if encoder.scores_whole else answers_of(prompts)
    if answers == "token":
        _check_given_tokens(encoder, prompts)
        for prompt in prompts:
            encoder.groups(prompt)
        return TokenScorer(lens, prompts, budget, encoder.groups)
    if encoder.options.one_each:
        raise TrajectoryError(
            f"These prompts have {answers} answers, which are scored by their texts. Leave out option_tokens=."
        )
    return (WholeScorer if answers == "whole" else OpenScorer)(lens, prompts, budget)


def _check_given_tokens(encoder: Encoder, prompts: Sequence[Prompt]) -> None:
    given = encoder.options.given
    if not given:
        return
    words = dict.fromkeys(word for prompt in prompts if not prompt.word_sets for word in option_words(prompt))
    if unused := given.keys() - words:
        raise TrajectoryError(
            f"option_tokens names {listing(sorted(unused))}, but the options that are no sets are {listing(words)}."
        )
    long = [word for prompt in prompts for word in encoder.options.of_several_tokens(prompt, encoder.seam(prompt))]
    if long:
        warn(
            f"option_tokens= asks for one token an option, so {listing(dict.fromkeys(long))} are read at their first "
            "token, and any other continuation of it counts for them. Name them too, or leave it out."
        )


def require_options(prompts: Sequence[Prompt], what: str) -> None:
    """Refuse prompts that have no margin."""
    if bare := [prompt for prompt in prompts if prompt.answer_kind == "none"]:
        raise TrajectoryError(f"{bare[0].name} has no options and no answer, so {what} has no margin to follow.")
