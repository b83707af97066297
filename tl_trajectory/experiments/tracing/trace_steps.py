"""`trace_steps`: a row for every cut of a chain of thought."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import xarray as xr

from ...analysis.decisions.rollouts import ROLLOUT_VARIABLES
from ...analysis.reporting.doubts import warn_of_readout
from ...edits.base import Edits, as_edits
from ...edits.structure import DeleteSpan
from ...engine.sampling import GREEDY, Sampling
from ...errors import TrajectoryError, check_count, check_flags, check_number, check_seed, listing, warn
from ...models.loading.load_model import Model, ModelOrName
from ...models.network import Network
from ...models.text.tokens import Encoded, Encoder
from ...prompts.children import require_free
from ...prompts.collection import Prompts, as_prompts
from ...prompts.prompt import Prompt
from ...readout.vocabulary import TOP
from ...results.schema import Array
from ...work.options import AllOptions
from ...work.settings import Settings, takes_options
from ...work.tasks import Task
from ..running import as_it_is, working
from ..session import Session, open_session, require_options
from ..steering.generate import NO_TOKEN, open_to_write, writing_task
from .cuts import Chain, Reply
from .keeping import Keep, Keeping, run_task_of
from .questions import OWN_FIELDS, Question
from .rollouts import Cut, Rollouts, longest_rollouts


@takes_options
def trace_steps(
    model: ModelOrName,
    prompts: Prompts,
    reasoning: str | Iterable[str] | Mapping[str, str] | None = None,
    *,
    cue: str | None = None,
    opening: str = "",
    max_new_tokens: int = 256,
    seed: int | None = None,
    temperature: float = 1.0,
    edits: Edits = (),
    write_edited: bool = False,
    rollouts: int = 0,
    keep: Keep = (),
    top_tokens: int = TOP,
    **options: Unpack[AllOptions],
) -> xr.Dataset:
    """Cut a chain of thought after 0, 1, 2, … sentences, close any thinking block, add the cue, and read the answer.

    The result is a run with a row for each cut. `parent` is the prompt's id, `step` counts the sentences out of
    `n_steps`, and `sentence` is the last of them. The chain is the span ``reasoning``. `chain_status` is ``"whole"``,
    ``"empty"`` or ``"unfinished"``, and `summary` says when the answers of the whole chains settle.

    That forced answer shows what the model would say now, and `rollouts` show where its reasoning would lead. From each
    cut it writes on so many times, and then the cue is added. `rollout_probability` is the mean of the answer's share
    of the options' probability, and `sentence_effect` its change by the last sentence. Both have intervals. A sentence
    `is_decisive` if its effect is clear after a correction for the chain's length, which takes at least 8 rollouts.

    Args:
        model: See `trace`.
        prompts: With options or an answer. The chain comes before any cue that closes their text.
        reasoning: One text for each prompt, in order or by id. Without it the model writes each chain
            until it ends its turn or starts a line with the cue. Closing sentences that give the answer are no steps.
            With `out`, each chain is stored at once. Only under `write_edited` are any written again, as a check.
        cue: What asks for the answer after each cut; by default the prompt's own, or else ``"Answer:"``.
        opening: Starts every chain, such as ``"Let's think step by step."``. It is in every cut.
        max_new_tokens: The longest chain that the model writes, and the longest rollout.
        seed: Samples the chains; by default they are greedy. Rollouts are always sampled, by default from 0.
        temperature: For sampling.
        write_edited: Write the chains and rollouts under `edits` too, as `generate` does. By default only the passes
            that read the answer are edited.
        rollouts: How many continuations are sampled from each cut.
        **options: These and the other arguments are those of `trace`.

    Example:
        >>> steps = tlt.trace_steps(model, prompts[0], "It is not A. It is not C.")
        >>> steps.step.values.tolist()
        [0, 1, 2]
    """
    prompts = as_prompts(prompts)
    require_options(prompts, "trace_steps")
    require_free(prompts, OWN_FIELDS)
    check_count("max_new_tokens", max_new_tokens)
    check_seed(0 if seed is None else seed)
    check_number("temperature", temperature, above=0)
    texts = None if reasoning is None else _as_texts(reasoning, prompts)
    edits = as_edits(edits)
    keeping = Keeping.of(keep, None, top_tokens)
    settings = Settings.of(options, prompts)
    check_count("rollouts", rollouts, 0)
    _check(settings, cue)
    if not rollouts and ((temperature != 1 and seed is None) or (seed is not None and texts is not None)):
        raise TrajectoryError("seed= and temperature= sample rollouts=, or chains that the model writes from seed=.")
    check_flags(write_edited=write_edited)
    if write_edited and not (edits and (texts is None or rollouts)):
        raise TrajectoryError("write_edited= needs edits=, and chains or rollouts that the model writes. Leave it out.")
    sampling = Sampling(float(temperature), seed=seed or 0)
    components = [keeping.features, *edits]

    def open_writing(model: Model, starts: Callable[[Encoder, list[Prompt]], list[Encoded]]) -> Session:
        # Edits of the text always act, since the chain follows that text.
        own_edits = [edit for edit in edits if write_edited or isinstance(edit, DeleteSpan)]
        plain = replace(settings, lens="norm", option_tokens=None, layout="auto")
        return open_to_write(model, prompts, plain, own_edits, max_new_tokens, starts, components)

    def build_chains(model: Model) -> Task:
        questions: dict[str | None, Question] = {}

        def starts(encoder: Encoder, rewritten: list[Prompt]) -> list[Encoded]:
            _require_reasoner(encoder.net, writes=True)
            questions.update({prompt.id: Question.of(encoder, prompt, cue, opening) for prompt in rewritten})
            return [question.start() for question in questions.values()]

        return writing_task(
            open_writing(model, starts),
            GREEDY if seed is None else sampling,
            is_enough=lambda id, new: questions[id].is_answered(new),
            checks_whole=write_edited,  # chains are long, and only an edit can act on new tokens alone
            cue=str(cue),
        )

    def chains_of(
        written: Sequence[list[int]], encoder: Encoder, rewritten: list[Prompt]
    ) -> list[tuple[Question, Chain]]:
        _require_reasoner(encoder.net, writes=bool(rollouts))
        encoder.require_clear_start()
        questions = [Question.of(encoder, prompt, cue, opening) for prompt in rewritten]
        if texts is None:
            replies = [Reply.of(encoder.tokenizer, ids, max_new_tokens) for ids in written]
            chains = [
                reply.chain(own.prompt, own.cue, own.turn, opening)
                for reply, own in zip(replies, questions, strict=True)
            ]
        else:
            chains = [Chain.given(text, prompt) for text, prompt in zip(texts, prompts, strict=True)]
        _warn_of_broken_chains(prompts, chains, max_new_tokens)
        return list(zip(questions, chains, strict=True))

    def build(written: Sequence[list[int]], model: Model) -> Task:
        chains: list[tuple[Question, Chain]] = []

        def tokenise(encoder: Encoder, rewritten: list[Prompt]) -> list[Encoded]:
            chains.extend(chains_of(written, encoder, rewritten))
            return [row for question, chain in chains for row in question.rows(chain)]

        session = open_session(
            model, prompts, settings, edits, tokenise=tokenise, needs=keeping.needs, components=components
        )
        decoding = "greedy" if seed is None else f"seed {seed}, temperature {temperature}"
        decoding += ", edited" * write_edited
        recorded: dict[str, Any] = {"rows": "steps", "reasoning": decoding if texts is None else "given"}
        if not rollouts:
            return run_task_of(session, keeping, **recorded)
        recorded["rollouts"] = (
            f"{rollouts} of at most {max_new_tokens} tokens, seed {sampling.seed}, temperature {sampling.temperature}"
            + ", edited" * write_edited
        )
        run = run_task_of(session, keeping, reserved=ROLLOUT_VARIABLES, **recorded)
        cuts = [cut for question, chain in chains for cut in Cut.all_of(question, chain)]
        writing = open_writing(model, lambda *_: [cut.followed_by([], is_closed=False) for cut in cuts])
        longest = longest_rollouts(cuts, max_new_tokens)
        plain = replace(settings, lens="norm")
        reading = open_session(model, prompts, plain, edits, tokenise=lambda *_: longest, components=components)
        return Rollouts(cuts, writing, reading, sampling, rollouts).added_to(run)

    with working(model, settings, as_it_is, "run" if texts is None else "") as work:
        new_ids: Iterable[Array] = (
            work.phase("chains", build_chains, survives=True)["new_id"].values if texts is None else []
        )
        run = work.result(partial(build, [row[row != NO_TOKEN].tolist() for row in new_ids]))
    if settings.lens != "raw":
        warn_of_readout(run)
    return run


def _as_texts(reasoning: str | Iterable[str] | Mapping[str, str], prompts: Sequence[Prompt]) -> list[str]:
    if isinstance(reasoning, Mapping):
        if missing := [prompt.id for prompt in prompts if prompt.id not in reasoning]:
            raise TrajectoryError(f"reasoning= has no chain for {listing(missing)}. Map every prompt's id to one.")
        reasoning = [reasoning[str(prompt.id)] for prompt in prompts]
    texts = [reasoning] if isinstance(reasoning, str) else list(reasoning)
    if len(texts) != len(prompts) or not all(isinstance(text, str) for text in texts):
        raise TrajectoryError(f"reasoning= has {len(texts)} item(s) for {len(prompts)} prompt(s). Give one text each.")
    if broken := [prompt.id for prompt, text in zip(prompts, texts, strict=True) if re.search("[\ud800-\udfff]", text)]:
        raise TrajectoryError(f"reasoning= has invalid Unicode for {listing(broken)}. Mend or remove those characters.")
    return texts


def _check(settings: Settings, cue: str | None) -> None:
    if cue is not None and not (isinstance(cue, str) and cue.strip()):
        raise TrajectoryError(f'cue={cue!r} must be a text that asks for the answer, such as "Answer:".')
    if settings.position is not None or settings.too_long == "skip":
        raise TrajectoryError('trace_steps reads each cut at its cue, so it takes no position= and no too_long="skip".')


def _require_reasoner(net: Network, writes: bool) -> None:
    if net.kind == "encoder" or (writes and not net.causal):
        raise TrajectoryError(
            f"{net.name} cannot continue a text. Use a decoder, or give T5 its reasoning= and no rollouts=."
        )


def _warn_of_broken_chains(prompts: Sequence[Prompt], chains: Sequence[Chain], max_new_tokens: int) -> None:
    causes = {
        "unfinished": (f"stop at max_new_tokens={max_new_tokens}", "Raise it."),
        "empty": ("have no reasoning ahead of the answer", 'Ask for it in the prompt, or pass opening="Let me think."'),
    }
    for status, (cause, remedy) in causes.items():
        if ids := [prompt.id for prompt, chain in zip(prompts, chains, strict=True) if chain.status == status]:
            warn(
                f"{len(ids)} chain(s) {cause}: {listing(ids)}. Their chain_status is {status!r}, and they are left out "
                f"of when answers settle. {remedy if chains[0].ids is not None else ''}".rstrip()
            )
