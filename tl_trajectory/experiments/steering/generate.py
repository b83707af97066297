"""`generate`: what a model writes under some edits."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Unpack

import numpy as np
import xarray as xr

from ...analysis.causal.texts import ASKED, COMPLETIONS, asked_of
from ...edits.base import Edit, Edits, as_edits
from ...edits.plan import Plan
from ...engine.generation import Writer, Written
from ...engine.jobs import Job
from ...engine.sampling import GREEDY, Sampling
from ...errors import TrajectoryError, check_count, check_number, check_seed
from ...models.loading.load_model import Model, ModelOrName
from ...models.text.tokens import Encoded, Encoder
from ...prompts.children import child_of, require_free
from ...prompts.collection import Prompts, as_prompts
from ...prompts.hashing import digest
from ...prompts.prompt import Prompt, without_answer
from ...results.schema import Array, Variables, objects, over, with_variables
from ...work.options import WritingOptions
from ...work.settings import Settings, takes_options
from ...work.tasks import Outline, Task, Tick, ignore
from ..frames import frame_of
from ..running import run_task
from ..session import Session, open_session

NO_TOKEN = -1
BY_TOKEN = ("prompt", "new_token")
# Takes a prompt's id and its new ids, and says whether enough is written.
IsEnough = Callable[[str | None, list[int]], bool]


@takes_options
def generate(
    model: ModelOrName,
    prompts: Prompts,
    *,
    edits: Edits = (),
    max_new_tokens: int = 64,
    stop: str | Sequence[str] = (),
    n: int = 1,
    temperature: float = 0,
    top_p: float = 1,
    seed: int = 0,
    **options: Unpack[WritingOptions],
) -> xr.Dataset:
    """Let the model continue each prompt, under any edits. A prompt's text does not depend on the others.

    Over prompt: the `completion`, without the end token; `hit_limit`, where it was cut off; `n_new_tokens`; and its
    `log_probability` under the edits. `new_id` has the tokens. ``summary({"plain": a, "steered": b})`` sets the texts
    of several conditions side by side. With `n` above 1 there is a row for each sample, whose `parent` is its prompt's
    id and whose `sample` counts from 0.

    An edit at the decision or at ``"all"`` also acts on each new token, and one at a span or an index only in the
    prompt. An edit that has nothing to write at new tokens, such as `Substitute` at the decision, is refused. A `Hook`
    at ``"all"`` sees the whole row at every step, so that each step costs a whole pass.

    Of the checkpoint's generation configuration only the end tokens are followed. Its `repetition_penalty`,
    `suppress_tokens`, `temperature`, `top_k`, `top_p` and all else are not applied: tokens come from the logits as the
    edits leave them. Hugging Face's `generate` applies those, and so may write another text.

    Args:
        model: A decoder or an encoder-decoder; see `trace`.
        prompts: Their options and answers are not fed, but are kept for `score_texts`.
        edits: See `trace`.
        max_new_tokens: The most tokens that follow a prompt.
        stop: A completion ends before the first of these strings. Its `new_id`, `n_new_tokens` and `log_probability`
            run up to the token that completes the string.
        n: How many texts are sampled for each prompt. They share one pass over it.
        temperature: Above 0, tokens are sampled. At 0 the likeliest is taken.
        top_p: Samples only from the fewest of the likeliest tokens that hold this much of the tempered probability.
        seed: For sampling. Each text has random numbers of its own, by its prompt's id and its number.
        **options: See `trace`.

    Example:
        >>> plain = tlt.generate(model, prompts[:2], max_new_tokens=4)
        >>> ablated = tlt.generate(model, prompts[:2], edits=tlt.Ablate("mlp", [1]), max_new_tokens=4)
        >>> texts = tlt.summary({"plain": plain, "ablated": ablated})
        >>> samples = tlt.generate(model, prompts[0], n=3, temperature=0.8, stop=".", max_new_tokens=4)
        >>> samples["sample"].values.tolist()
        [0, 1, 2]
    """
    check_count("max_new_tokens", max_new_tokens)
    check_count("n", n)
    sampling = _sampling(temperature, top_p, seed, n)
    stops = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
    if not all(isinstance(own, str) and own for own in stops):
        raise TrajectoryError(f"stop={stop!r} must be a string or a list of strings, none of them empty.")
    prompts = as_prompts(prompts)
    openings = list(map(without_answer, prompts))
    if n > 1:
        require_free(openings, ["sample"])
    edits = as_edits(edits)
    settings = Settings.of(options, openings)

    def build(model: Model) -> Task:
        session = open_to_write(model, openings, settings, edits, max_new_tokens)
        task = writing_task(session, sampling, n=n, stops=stops)
        by_id = {prompt.id: asked_of(prompt) for prompt in prompts}
        asked = objects(by_id[prompt.id] for prompt in session.prompts).repeat(n)
        frame = with_variables(task.outline.frame, {ASKED: (("prompt",), asked)})
        return replace(task, outline=replace(task.outline, frame=frame))

    return run_task(model, settings, build)


def _sampling(temperature: float, top_p: float, seed: int, n: int) -> Sampling:
    check_seed(seed)
    check_number("top_p", top_p, above=0)
    if top_p > 1:
        raise TrajectoryError(f"top_p={top_p!r} is a share of the probability, and so must be at most 1.")
    if temperature != 0:
        check_number("temperature", temperature, above=0)
    elif n > 1 or top_p < 1:
        raise TrajectoryError("n= and top_p= are for sampling, but the likeliest tokens are taken. Pass temperature=1.")
    return Sampling(float(temperature), float(top_p), seed)


def open_to_write(
    model: Model,
    prompts: Sequence[Prompt],
    settings: Settings,
    edits: Sequence[Edit],
    n_new: int,
    tokenise: Callable[[Encoder, list[Prompt]], list[Encoded]] = Encoder.encode_all,
    components: Sequence[object] = (),
) -> Session:
    """A session whose prompts are each followed by room for so many tokens."""

    def with_room(encoder: Encoder, rewritten: list[Prompt]) -> list[Encoded]:
        net = encoder.net
        if net.stack != "decoder":
            raise TrajectoryError(f"{net.name} cannot continue a text. Use a decoder, or an encoder-decoder.")
        encoder.require_clear_start()
        encoded = tokenise(encoder, rewritten)
        longest = max(encoded, key=lambda own: len(own.ids))
        if net.context and net.n_positions(len(longest.ids)) + n_new > net.context:
            raise TrajectoryError(
                f"{longest.prompt.name} has {len(longest.ids)} tokens, and {n_new} more would exceed the "
                f"{net.context} that {net.name} can take. Pass a smaller max_new_tokens=."
            )
        return [replace(own, n_new=n_new) for own in encoded]

    return open_session(model, prompts, settings, edits, tokenise=with_room, components=components)


def end_ids_of(session: Session) -> set[int]:
    """The tokens with which a model ends its turn."""
    of_the_tokenizer = session.scope.encoder.tokenizer.eos_token_id
    return {*session.net.end_ids, of_the_tokenizer} - {None}


def write(
    session: Session,
    encoded: Sequence[Encoded],
    plans: Sequence[Plan],
    most: int,
    sampling: Sampling = GREEDY,
    samples: Sequence[Iterable[int]] | None = None,
    is_enough: IsEnough | None = None,
    tick: Tick = ignore,
) -> list[Written]:
    """What follows each prompt's tokens, under each plan in turn. The samples of a prompt share one pass over it.

    `samples` has, for each prompt, the numbers of those that are written; by default the first. Only that number, the
    prompt's id and the seed decide a sample's random numbers.
    """
    jobs = []
    for plan in plans:
        for own, (effects,) in zip(encoded, plan.effects(encoded, session.runner), strict=True):
            jobs.append(Job(own.ids, [own.position], effects, own.prompt.name))
    ids = [own.prompt.id for own in encoded]
    numbered = zip(ids, samples or [[0]] * len(ids), strict=True)
    seeds = [[int(digest(id, int(number)), 16) for number in numbers] for id, numbers in numbered]
    end_ids = end_ids_of(session)

    def is_done(index: int, new: list[int]) -> bool:
        return new[-1] in end_ids or bool(is_enough and is_enough(ids[index % len(ids)], new))

    return Writer(session.runner, most, is_done, sampling, seeds * len(plans)).write(jobs, tick)


class Decoder:
    """Turns new ids into text. They are decoded behind a letter, since some tokenizers drop a text's first space."""

    def __init__(self, session: Session, stops: Sequence[str] = ()) -> None:
        self.tokenizer = session.scope.encoder.tokenizer
        self.end_ids = end_ids_of(session)
        self.stops = stops
        self.before = [] if session.net.single_step else self.tokenizer.encode("a", add_special_tokens=False)
        self.n_before = len(self.tokenizer.decode(self.before))

    def without_end(self, ids: list[int]) -> list[int]:
        """The ids, less any token that ended the turn."""
        return ids[:-1] if self.end_ids.intersection(ids[-1:]) else ids

    def has_stopped(self, ids: list[int]) -> bool:
        """Whether their text holds one of the stop strings."""
        text = self._text(ids) if self.stops else ""
        return any(stop in text for stop in self.stops)

    def completion(self, ids: list[int]) -> str:
        """Their text, up to the first stop string."""
        text = self._text(ids)
        return text[: min((text.index(stop) for stop in self.stops if stop in text), default=None)]

    def _text(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(self.before + self.without_end(ids))[self.n_before :])


def _with_samples(session: Session, n: int) -> Session:
    """With a row for each sample of each prompt."""
    prompts = [child_of(prompt, number, {"sample": number}) for prompt in session.prompts for number in range(n)]
    return replace(session, prompts=prompts, encoded=[own for own in session.encoded for _ in range(n)])


def writing_task(
    session: Session,
    sampling: Sampling,
    *,
    n: int = 1,
    stops: Sequence[str] = (),
    is_enough: IsEnough | None = None,
    checks_whole: bool = True,
    **settings: object,
) -> Task:
    """The work that fills a result of completions. Stored texts are checked whole, or else by their first token."""
    most = session.encoded[0].n_new
    decoder = Decoder(session, stops)
    is_enough = is_enough or (lambda id, new: decoder.has_stopped(new))
    if sampling.temperature:
        settings |= {"temperature": sampling.temperature, "sampling_seed": sampling.seed, "sampler": "by blocks"}
    if sampling.top_p < 1:
        settings["top_p"] = sampling.top_p
    if stops:
        settings["stop"] = json.dumps(sorted(set(stops)))
    by_row = _with_samples(session, n) if n > 1 else session
    frame = frame_of(by_row, COMPLETIONS.name, COMPLETIONS.variables, max_new_tokens=most, **settings)

    def texts_of(rows: Array, n_tokens: int, how: Sampling, tick: Tick) -> list[Written]:
        parents = {parent: [row % n for row in own] for parent, own in groupby(np.sort(rows), lambda row: row // n)}
        encoded = session.rows(parents)
        written = write(session, encoded, [session.plan], n_tokens, how, list(parents.values()), is_enough, tick)
        return [written[rank] for rank in rows.argsort().argsort()]

    def variables_of(written: Sequence[Written]) -> Variables:
        new_ids = _padded([decoder.without_end(own.ids) for own in written], most, NO_TOKEN).astype(np.int32)
        has_stopped = np.array([decoder.has_stopped(own.ids) for own in written])
        by_prompt = {
            "completion": objects(decoder.completion(own.ids) for own in written),
            "n_new_tokens": (new_ids != NO_TOKEN).sum(1),
            "hit_limit": (new_ids[:, -1] != NO_TOKEN) & ~has_stopped,
            "log_probability": np.array([own.log_probability for own in written], float),
            "top_log_probability": np.array([own.top_log_probability for own in written], float),
        }
        return over(("prompt",), **by_prompt) | over(BY_TOKEN, new_id=new_ids)

    def compute(rows: Array, tick: Tick) -> Variables:
        return variables_of(texts_of(rows, most, sampling, tick))

    def evidence(rows: Array, tick: Tick) -> Variables:
        if not checks_whole:
            return {"top_log_probability": variables_of(texts_of(rows, 1, GREEDY, ignore))["top_log_probability"]}
        written = texts_of(rows, most, replace(sampling, rounding=session.noise), ignore)
        return text_evidence(written, most) | variables_of(written)

    lengths = by_row.lengths()
    outline = Outline(frame, np.argsort(lengths, kind="stable"), (lengths / n + most) / 8, 8 * most + 100)
    return Task(outline, compute, evidence)


def text_evidence(written: Sequence[Written], most: int) -> Variables:
    """What shows whether these texts are the same work as stored ones; see `other_text`."""
    return {
        "new_id": (BY_TOKEN, _padded([own.ids for own in written], most, NO_TOKEN)),
        "log_probability": (("prompt",), np.array([own.log_probability for own in written])),
        "lead": (BY_TOKEN, _padded([own.leads for own in written], most, np.nan)),
    }


def _padded(rows: Sequence[Sequence[float]], width: int, filler: float) -> Array:
    return np.array([[*row, *[filler] * (width - len(row))] for row in rows])
