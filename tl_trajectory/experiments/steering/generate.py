"""`generate`: what a model writes under some edits."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import xarray as xr

from ...analysis.causal.steering import COMPLETIONS
from ...edits.base import Edit, Edits, as_edits
from ...edits.plan import Plan
from ...engine.generation import Writer, Written
from ...engine.jobs import Job
from ...errors import TrajectoryError, check_count, check_number, check_seed
from ...models.loading.load_model import Model, ModelOrName
from ...models.text.first_token import require_clear_start
from ...models.text.tokens import Encoded, Encoder
from ...prompts.collection import Prompts, as_prompts
from ...prompts.hashing import digest
from ...prompts.prompt import Prompt, without_answer
from ...readout.sheets import ignore
from ...results.schema import Array, Variables, objects
from ...work.settings import FOR_WRITING, Settings, takes_options
from ...work.tasks import Outline, Task, Tick
from ..frames import frame_of
from ..running import run_task
from ..session import Session, open_session

NO_TOKEN = -1
# Takes a prompt's id and its new ids, and says whether enough is written.
Stop = Callable[[str | None, list[int]], bool]


@takes_options(FOR_WRITING)
def generate(
    model: ModelOrName,
    prompts: Prompts,
    *,
    edits: Edits = (),
    max_new_tokens: int = 64,
    temperature: float = 0,
    seed: int = 0,
    **options: object,
) -> xr.Dataset:
    """Let the model continue each prompt, under any edits. A prompt's text does not depend on the others.

    Over prompt: the `completion`, without the end token; `hit_limit`, where it was cut off; `n_new_tokens`; and its
    `log_probability` under the edits. `new_id` has the tokens. ``summary({"plain": a, "steered": b})`` sets the texts
    of several conditions side by side.

    An edit at the decision or at ``"all"`` also acts on each new token, and one at a span or an index only in the
    prompt. An edit that has nothing to write at new tokens, such as `Substitute` at the decision, is refused. A `Hook`
    at ``"all"`` sees the whole row at every step, so that each step costs a whole pass.

    Of the checkpoint's generation configuration only the end tokens are followed. Its `repetition_penalty`,
    `suppress_tokens`, `temperature`, `top_k`, `top_p` and all else are not applied: tokens come from the logits as the
    edits leave them. Hugging Face's `generate` applies those, and so may write another text.

    Args:
        model: A decoder or an encoder-decoder; see `trace`.
        prompts: Their options and answers are ignored.
        edits: See `trace`.
        max_new_tokens: The most tokens that follow a prompt.
        temperature: Above 0, tokens are sampled from the whole vocabulary. At 0 the likeliest is taken.
        seed: For sampling. Each prompt has random numbers of its own, by its id.
        **options: See `trace`.

    Example:
        >>> plain = tlt.generate(model, prompts[:2], max_new_tokens=4)
        >>> ablated = tlt.generate(model, prompts[:2], edits=tlt.Ablate("mlp", [1]), max_new_tokens=4)
        >>> texts = tlt.summary({"plain": plain, "ablated": ablated})
    """
    check_count("max_new_tokens", max_new_tokens)
    check_seed(seed)
    if temperature != 0:
        check_number("temperature", temperature, above=0)
    openings = list(map(without_answer, as_prompts(prompts)))
    edits = as_edits(edits)
    settings = Settings.of(options, openings, FOR_WRITING)

    def build(model: Model) -> Task:
        return writing_task(open_to_write(model, openings, settings, edits, max_new_tokens), temperature, seed)

    return run_task(model, settings, build)


def open_to_write(
    model: Model,
    prompts: Sequence[Prompt],
    settings: Settings,
    edits: Sequence[Edit],
    n_new: int,
    tokenise: Callable[[Encoder, list[Prompt]], list[Encoded]] = Encoder.encode_all,
) -> Session:
    """A session whose prompts are each followed by room for so many tokens."""

    def with_room(encoder: Encoder, rewritten: list[Prompt]) -> list[Encoded]:
        net = encoder.net
        if not (net.causal or net.single_step):
            raise TrajectoryError(f"{net.name} cannot continue a text. Use a decoder, or an encoder-decoder.")
        require_clear_start(encoder)
        encoded = tokenise(encoder, rewritten)
        longest = max(encoded, key=lambda own: len(own.ids))
        if net.context and net.n_positions(len(longest.ids)) + n_new > net.context:
            raise TrajectoryError(
                f"{longest.prompt.name} has {len(longest.ids)} tokens, and {n_new} more would exceed the "
                f"{net.context} that {net.name} can take. Pass a smaller max_new_tokens=."
            )
        return [replace(own, n_new=n_new) for own in encoded]

    return open_session(model, prompts, settings, edits, tokenise=with_room)


def end_ids_of(session: Session) -> set[int]:
    """The tokens with which a model ends its turn."""
    of_the_tokenizer = session.scene.encoder.tokenizer.eos_token_id
    return {*session.net.end_ids, of_the_tokenizer} - {None}


def _without_end(session: Session, written: Written) -> list[int]:
    """The new ids, less any token that ended the turn."""
    has_ended = written.ids[-1] in end_ids_of(session)
    return written.ids[:-1] if has_ended else written.ids


def write(
    session: Session,
    encoded: Sequence[Encoded],
    plans: Sequence[Plan],
    most: int,
    temperature: float = 0,
    seed: int = 0,
    stop: Stop | None = None,
    tick: Tick = ignore,
) -> list[Written]:
    """What follows each prompt, under each plan in turn."""
    jobs = []
    for plan in plans:
        for own, (effects,) in zip(encoded, plan.effects(encoded, session.runner), strict=True):
            jobs.append(Job(own.ids, [own.position], effects, own.prompt.name))
    ids = [own.prompt.id for own in encoded] * len(plans)
    end_ids = end_ids_of(session)

    def is_done(index: int, new: list[int]) -> bool:
        return new[-1] in end_ids or bool(stop and stop(ids[index], new))

    seeds = [int(digest(seed, id), 16) for id in ids]
    return Writer(session.runner, most, is_done, temperature, seeds).write(jobs, tick)


def completion_of(session: Session, encoded: Encoded, written: Written) -> str:
    """The new text. It is decoded behind a letter, since some tokenizers drop the space that opens a text."""
    tokenizer = session.scene.encoder.tokenizer
    before = [] if session.net.single_step else tokenizer.encode("a", add_special_tokens=False)
    whole = tokenizer.decode(before + _without_end(session, written))
    return str(whole[len(tokenizer.decode(before)) :])


def writing_task(
    session: Session,
    temperature: float,
    seed: int,
    stop: Stop | None = None,
    checks_whole: bool = True,
    **settings: object,
) -> Task:
    """The work that fills a result of completions. Stored texts are checked whole, or else by their first token."""
    most = session.encoded[0].n_new
    sampling = {"temperature": float(temperature), "sampling_seed": seed} if temperature else {}
    frame = frame_of(session, COMPLETIONS.name, COMPLETIONS.variables, max_new_tokens=most, **sampling, **settings)

    def variables_of(written: Sequence[Written]) -> Variables:
        new_ids = np.full((len(written), most), NO_TOKEN, np.int32)
        for row, own in zip(new_ids, written, strict=True):
            new = _without_end(session, own)
            row[: len(new)] = new
        by_prompt = {
            "n_new_tokens": (new_ids != NO_TOKEN).sum(1),
            "hit_limit": new_ids[:, -1] != NO_TOKEN,
            "log_probability": np.array([own.log_probability for own in written]),
            "top_log_probability": np.array([own.top_log_probability for own in written]),
        }
        variables: Variables = {name: (("prompt",), values) for name, values in by_prompt.items()}
        return variables | {"new_id": (("prompt", "new_token"), new_ids)}

    def compute(rows: Array, tick: Tick) -> Variables:
        encoded = session.rows(rows)
        written = write(session, encoded, [session.plan], most, temperature, seed, stop, tick)
        completions = objects(completion_of(session, *pair) for pair in zip(encoded, written, strict=True))
        return {"completion": (("prompt",), completions), **variables_of(written)}

    def evidence(rows: Array, tick: Tick) -> Variables:
        n_checked = most if checks_whole else 1
        written = write(session, session.rows(rows), [session.plan], n_checked, temperature, seed, stop)
        variables = variables_of(written)
        if not checks_whole:
            return {"top_log_probability": variables["top_log_probability"]}
        leads = np.full((len(rows), most), np.nan)
        for row, own in zip(leads, written, strict=True):
            row[: len(own.leads)] = own.leads
        return variables | {"lead": (("prompt", "new_token"), leads)}

    lengths = session.lengths()
    return Task(
        Outline(frame, np.argsort(lengths, kind="stable"), (lengths + most) / 8, 8 * most + 100), compute, evidence
    )
