"""`trace_steps`: a row for every cut of a chain of thought."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Unpack

import xarray as xr

from ...analysis.reporting.doubts import warn_of_readout
from ...edits.base import Edits, as_edits
from ...edits.structure import DeleteSpan
from ...engine.sampling import GREEDY, Sampling
from ...errors import TrajectoryError, check_count, check_flags, check_number, check_seed, listing, warn
from ...models.loading.load_model import Model, ModelOrName
from ...models.network import Network
from ...models.text.chat import THINKING, Rendered, thinking_end
from ...models.text.first_token import require_clear_start
from ...models.text.tokens import Encoded, Encoder, FixedIds
from ...prompts.children import child_of, require_free
from ...prompts.collection import Prompts, as_prompts
from ...prompts.prompt import Prompt, without_answer
from ...readout.vocabulary import TOP
from ...results.schema import Array
from ...work.options import AllOptions
from ...work.settings import Settings, takes_options
from ...work.tasks import Task
from ..running import as_it_is, working
from ..session import open_session, require_options
from ..steering.generate import NO_TOKEN, open_to_write, writing_task
from .cuts import Chain, Reply, cue_line
from .keeping import Keep, Keeping, prepare_run, run_task_of

CUE = "Answer:"
OWN_FIELDS = ("step", "n_steps", "sentence", "chain_status")
# A last line such as "A:" or "Réponse :" asks for the answer, unless it asks for the reasoning.
CUE_LINE = re.compile(r"(?<=\n)(?!.*(think|thought|reason|step|solution|expla|work))\w+( \w+){0,2} ?[:：]\s*\Z", re.I)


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
    keep: Keep = (),
    top_tokens: int = TOP,
    **options: Unpack[AllOptions],
) -> xr.Dataset:
    """Cut a chain of thought after 0, 1, 2, … sentences, close any thinking block, add the cue, and read the answer.

    The result is a run with a row for each cut. `parent` is the prompt's id, `step` counts the sentences out of
    `n_steps`, and `sentence` is the last of them. The chain is the span ``reasoning``. `chain_status` is ``"whole"``,
    ``"empty"`` or ``"unfinished"``, and `summary` says when the answers of the whole chains settle.

    Args:
        model: See `trace`.
        prompts: With options or an answer. The chain comes before any cue that closes their text.
        reasoning: One text for each prompt, in order or by id. Without it the model writes each chain
            until it ends its turn or starts a line with the cue. Closing sentences that give the answer are no steps.
            With `out`, each chain is stored at once. Only under `write_edited` are any written again, as a check.
        cue: What asks for the answer after each cut; by default the prompt's own, or else ``"Answer:"``.
        opening: Starts every chain, such as ``"Let's think step by step."``. It is in every cut.
        max_new_tokens: The longest chain that the model writes.
        seed: Samples the chains; by default they are greedy.
        temperature: For sampling.
        write_edited: Write the chains under `edits` too, as `generate` does. By default only their cuts are edited.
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
    _check(settings, texts is None, cue, seed, temperature)
    check_flags(write_edited=write_edited)
    if write_edited and (texts is not None or not edits):
        raise TrajectoryError("write_edited= needs edits=, and chains that the model writes. Leave it out.")

    def build_chains(model: Model) -> Task:
        questions: dict[str | None, _Question] = {}

        def starts(encoder: Encoder, rewritten: list[Prompt]) -> list[Encoded]:
            _require_reasoner(encoder.net, writes=True)
            questions.update({prompt.id: _Question.of(encoder, prompt, cue, opening) for prompt in rewritten})
            return [question.start() for question in questions.values()]

        # Edits of the text always act, since the chain follows that text.
        own_edits = [edit for edit in edits if write_edited or isinstance(edit, DeleteSpan)]
        plain = replace(settings, lens="norm", option_tokens=None, layout="auto")
        session = open_to_write(model, prompts, plain, own_edits, max_new_tokens, starts, [keeping.features, *edits])
        return writing_task(
            session,
            GREEDY if seed is None else Sampling(float(temperature), seed=seed),
            is_enough=lambda id, new: questions[id].is_answered(new),
            checks_whole=write_edited,  # chains are long, and only an edit can act on new tokens alone
            cue=str(cue),
        )

    def tokenise(written: Sequence[list[int]], encoder: Encoder, rewritten: list[Prompt]) -> list[Encoded]:
        _require_reasoner(encoder.net, writes=False)
        require_clear_start(encoder)
        questions = [_Question.of(encoder, prompt, cue, opening) for prompt in rewritten]
        if texts is None:
            replies = [Reply.of(encoder.tokenizer, ids, max_new_tokens) for ids in written]
            chains = [
                reply.chain(own.prompt, own.cue, own.turn, opening)
                for reply, own in zip(replies, questions, strict=True)
            ]
        else:
            chains = [Chain.given(text, prompt) for text, prompt in zip(texts, prompts, strict=True)]
        _warn_of_broken_chains(prompts, chains, max_new_tokens)
        return [row for question, chain in zip(questions, chains, strict=True) for row in question.rows(chain)]

    def build(written: Sequence[list[int]], model: Model) -> Task:
        session = open_session(
            model,
            prompts,
            settings,
            edits,
            tokenise=partial(tokenise, written),
            needs=keeping.needs,
            components=[keeping.features],
        )
        decoding = "greedy" if seed is None else f"seed {seed}, temperature {temperature}"
        decoding += ", edited" * write_edited
        readout, frame = prepare_run(session, keeping, rows="steps", reasoning=decoding if texts is None else "given")
        return run_task_of(session, readout, frame)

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


def _check(settings: Settings, generates: bool, cue: str | None, seed: int | None, temperature: float) -> None:
    if cue is not None and not (isinstance(cue, str) and cue.strip()):
        raise TrajectoryError(f'cue={cue!r} must be a text that asks for the answer, such as "Answer:".')
    if (temperature != 1 and seed is None) or (seed is not None and not generates):
        raise TrajectoryError(
            "seed= and a temperature= above 0 sample the chains that the model writes; both need seed=."
        )
    if settings.position is not None or settings.too_long == "skip":
        raise TrajectoryError('trace_steps reads each cut at its cue, so it takes no position= and no too_long="skip".')


def _require_reasoner(net: Network, writes: bool) -> None:
    if net.kind == "encoder" or (writes and not net.causal):
        raise TrajectoryError(f"{net.name} cannot continue a text. Use a decoder, or give T5 its reasoning=.")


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


def _cue_start(prompt: Prompt, cue: str | None) -> int:
    """Where the prompt's own cue starts, with or without a span; the text's end if it has none."""
    text = prompt.text
    if prompt._cue_start() < len(text):
        return prompt._cue_start()
    closing = re.compile(rf"(?<!\w)(final )?({re.escape((cue or CUE).strip())}|{CUE})\s*\Z", re.IGNORECASE)
    match = (None if cue else CUE_LINE.search(text)) or closing.search(text)
    return match.start() if match else len(text)


@dataclass(frozen=True)
class _Question:
    """A prompt without its cue, ready for a chain.

    Attributes:
        asked: The prompt with only that text, and no options.
        rendered: That, up to where the model writes.
    """

    encoder: Encoder
    prompt: Prompt
    asked: Prompt
    rendered: Rendered
    cue: str
    opening: str

    @classmethod
    def of(cls, encoder: Encoder, prompt: Prompt, cue: str | None, opening: str) -> "_Question":
        cue_start = _cue_start(prompt, cue)
        text = prompt.text[:cue_start]
        if not text.strip():
            raise TrajectoryError(f"{prompt.name} has no text before its cue, so there is nothing to reason about.")
        before_the_cue = {name: span for name, span in prompt.spans.items() if span[0] < cue_start and name != "cue"}
        spans = {name: (start, min(end, cue_start)) for name, (start, end) in before_the_cue.items()}
        text = text if text[-1].isspace() else text + "\n"
        asked = replace(without_answer(prompt), text=text, spans=spans)
        rendered = encoder.chat.render(asked) if encoder.chat else Rendered.as_it_is(text)
        return cls(encoder, prompt, asked, rendered, cue or prompt.text[cue_start:] or CUE, opening)

    def start(self) -> Encoded:
        """What the model continues."""
        return self.encoder.encode_rendered(self.asked, replace(self.rendered, text=self.rendered.text + self.opening))

    @property
    def turn(self) -> str:
        """What opens the model's turn, and may open a thinking block."""
        if self.encoder.chat:
            return self.encoder.chat.generation
        return next((start for start, _ in THINKING if self.asked.text.rstrip().endswith(start)), "")

    def is_answered(self, ids: list[int]) -> bool:
        """Whether the model has finished a line that starts with the cue."""
        decode = self.encoder.tokenizer.decode
        if "\n" not in decode(ids[-1:]):
            return False
        line = cue_line(text := decode(ids), self.cue, self.turn, self.opening)
        return line is not None and bool(line["stated"].strip(" *")) and line.end() < len(text)

    def rows(self, chain: Chain) -> list[Encoded]:
        """One for each cut."""
        rows = []
        for step, (cut, sentence) in enumerate([(0, ""), *chain.steps]):
            own_fields = dict(zip(OWN_FIELDS, (step, len(chain.steps), sentence, chain.status), strict=True))
            row = self._row(chain, step, cut, own_fields)
            rows.append(replace(row, whole_spans={"reasoning": row.spans.get("reasoning", range(0))}))
        return rows

    def _row(self, chain: Chain, step: int, cut: int, own_fields: Mapping[str, object]) -> Encoded:
        chat = self.encoder.chat
        space = " " if chain.ids is None and cut and self.opening and not self.opening[-1].isspace() else ""
        reasoning = self.opening + space + chain.text[:cut]
        before = self.rendered.text
        end = thinking_end(self.turn + reasoning)
        if chat and not end and (not reasoning or chain.ids is None) and not thinking_end(chat.generation):
            before = before.removesuffix(chat.generation) + chat.answer  # as `trace` opens a written answer
        joint = end or ("\n" if reasoning and not reasoning.endswith("\n") else "")
        written = reasoning + joint + self.cue
        start = len(self.asked.text)
        spans = dict(self.asked.spans) | ({"reasoning": (start, start + len(reasoning))} if reasoning else {})
        spans["cue"] = (start + len(reasoning + joint), start + len(written))
        whole = replace(self.prompt, text=self.asked.text + written, spans=spans)
        prompt = child_of(whole, step, own_fields)
        own_part = (len(before), len(before) + len(written), start - len(before))
        rendered = Rendered(before + written, (self.rendered.parts[0], own_part))
        if chain.ids is None or not cut:
            return self.encoder.encode_rendered(prompt, rendered)
        n_edges = bisect_left(chain.edges, cut) + 1
        edges = [len(before + self.opening) + edge for edge in chain.edges[:n_edges]]
        return self.encoder.encode_rendered(prompt, rendered, FixedIds(chain.ids[: n_edges - 1], edges))
