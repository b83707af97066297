"""`read_prompts`."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from ...errors import (
    TrajectoryError,
    check_choice,
    check_count,
    check_flags,
    check_seed,
    is_integer,
    listing,
    warn,
)
from ..prompt import Prompt
from ..template import Template
from .answers import FORMATS
from .columns import Columns, ScoreBy
from .doubts import warn_of_doubtful_rows
from .faults import Ambiguous, Faults
from .fields import Field, columns_in
from .files import FileReader, read_answer_key
from .items import Item
from .layouts import HEADER_NAMES
from .rows import field_name
from .selection import Where, examples_for, rotated, sample, shuffle_choices
from .sources import DataSource
from .tables import TableReader
from .wording import Wording, is_lettered

LOOKAHEAD = 200  # rows that are read in any case, since they settle how a column is meant
SHARED_WITH_EXAMPLES = "text passage choices answer messages ending answer_format score_by verbatim token_ids".split()
WordOptions = Field | Sequence[Field | int] | Mapping[str, Field | Sequence[str | int]]


def read_prompts(
    source: Any,
    *,
    text: Field | Sequence[str] | None = None,
    passage: Field | None = None,
    choices: Field | Sequence[Field] | None = None,
    options: WordOptions | None = None,
    answer: Field | None = None,
    answer_key: str | Path | Iterable[object] | None = None,
    id: Field | None = None,
    messages: Field | None = None,
    paired_with: Field | None = None,
    ending: Field | None = None,
    ignore: str | Sequence[str] = (),
    join: str | None = None,
    token_ids: bool | None = None,
    answer_format: Literal["letter", "index0", "index1", "text", "truth"] | None = None,
    score_by: ScoreBy | None = None,
    verbatim: bool | None = None,
    where: Where = None,
    first: int | None = None,
    limit: int | None = None,
    stratify: str | Sequence[str] | None = None,
    seed: int = 0,
    shuffle_options: bool | None = None,
    template: Template | None = None,
    examples: Any = None,
    shots: int = 5,
    examples_as_turns: bool = False,
    bad_rows: Literal["error", "drop"] = "error",
    encoding: str | None = None,
    delimiter: str | None = None,
    header: bool | None = None,
    sheet: str | None = None,
    config: str | None = None,
    split: str | None = None,
    stream: bool = False,
) -> list[Prompt]:
    """Read prompts from a file, a folder, a DataFrame, a `datasets` object, records or a hub name.

    Published layouts are recognised. Columns that are not used become metadata, named in lower case. In place of a
    column's name you may give a nested field such as ``"a.b"``, a text with ``{column}``, or a function of the row.

    Args:
        source: Files may be CSV, TSV, JSON, JSONL, Parquet, xlsx or plain lines.
        text: The column of the text or question; or several, which each give a line.
        passage: The column of a text that comes before it, as the span ``passage``.
        choices: The column that lists the options' texts, or one column for each.
        options: Words to read after the text as it is, such as ``["yes", "no"]``; or their column, or one for each.
            A cell that holds a list is a set of words. A dictionary gives each set a name, and words or a column.
        answer: The column of the answer, which may be one of the options' columns or the name of a set. Without
            options, an open answer.
        answer_key: In its place, the answers in the rows' order, or a file with one on each line.
        messages: The column of a conversation. A last turn of the assistant's is held back as the answer, and a
            column ``tools`` goes to the chat template.
        paired_with: The column of a second text, such as the clean one, for ``patch_sweep(sources="paired")``.
        ending: The column of a text that follows every choice, and is scored in their place.
        ignore: Columns to drop, so that they reach no result. Filters and functions can still read them.
        join: What stands between the text and an answer, such as ``""``. See `Prompt`.
        token_ids: Whether options that are numbers are token ids, or numerals to be scored as text.
        verbatim: Whether the text lists its choices already, and is fed as it is. By default, if most rows' texts do.
        id: The column of ids. Without one, an id is a hash of the row's content.
        answer_format: ``"letter"``, ``"index0"``, ``"index1"``, ``"text"`` or ``"truth"`` (1 is true), where the data
            leaves it open.
        score_by: ``"letters"`` lists a question's choices and reads their labels. ``"texts"`` scores each choice whole,
            after lm-eval's ``Question: …\\nAnswer:``. ``"open"`` scores the answer alone, against the vocabulary.
        where: Keeps rows whose fields have these values, or for whose fields a function is true.
        first: Keeps only the first rows. Files are often sorted, so these are no sample.
        limit: Keeps a random sample of this size, in the source's order.
        stratify: Draws the sample evenly from each value of these fields.
        seed: For the sample and for shuffling.
        shuffle_options: Puts each question's choices in a random order. By default that is done where they are
            lettered and the layout always lists the right one in the same place.
        template: The wording of multiple-choice prompts.
        examples: Answered prompts, or a source of them, for few-shot prompts; matched by ``subject`` or ``category``.
        shots: How many examples each prompt gets.
        examples_as_turns: Shows them as earlier turns of a conversation.
        bad_rows: ``"drop"`` leaves out unusable rows, with a warning that counts and names them.
        encoding: Of a text file, if it is not recognised.
        delimiter: Of a text file, if it is not recognised.
        header: Whether a table has a header, if that is not recognised.
        sheet: Of a workbook that has several.
        config: Of a hub dataset.
        split: Of a hub dataset, or of a folder whose files are named for their splits.
        stream: Reads a hub dataset without downloading it, up to `first` rows.

    Example:
        >>> rows = [{"question": "2 + 2?", "choices": ["3", "4"], "answer": "(b)", "Level": "easy"}]
        >>> [(prompt.answer, prompt.meta) for prompt in tlt.read_prompts(rows)]
        [('B', {'level': 'easy'})]
    """
    check_seed(seed)
    check_flags(shuffle_options=shuffle_options, header=header, stream=stream)
    check_flags(verbatim=verbatim, examples_as_turns=examples_as_turns, token_ids=token_ids)
    check_choice("bad_rows", bad_rows, ("error", "drop"))
    check_choice("answer_format", answer_format, (None, *FORMATS))
    check_choice("score_by", score_by, (None, "letters", "texts", "open"))
    check_count("first", first, optional=True)
    check_count("limit", limit, optional=True)
    check_count("shots", shots)
    for name, listed in (("text", text), ("choices", choices), ("options", options), ("answer_key", answer_key)):
        if isinstance(listed, set | frozenset):
            raise TrajectoryError(f"{name}= is a set, whose order changes from one process to the next. Give a list.")
    if choices is not None and options is not None:
        raise TrajectoryError("Pass choices= for multiple-choice questions, or options= for words, but not both.")
    if (answer_key is not None and answer is not None) or (messages is not None and (text or passage or paired_with)):
        raise TrajectoryError("answer_key= stands in place of answer=, and messages= in place of the texts. Pass one.")
    if stratify and limit is None:
        raise TrajectoryError("stratify= shapes a sample. Pass its size as limit=.")
    if ending is not None and (score_by not in (None, "texts") or messages is not None):
        raise TrajectoryError("ending= is scored whole after each choice, so leave out score_by= and messages=.")
    if not isinstance(join, str | None):
        raise TrajectoryError(f'join={join!r} must be a text, such as "" or " ".')
    if not (text is None or isinstance(text, str) or callable(text)):
        text = "\n".join(f"{{{name}}}" for name in text)
    columns = Columns(
        text=text,
        passage=passage,
        choices=choices,
        options=_option_fields(options, token_ids),
        set_names=tuple(options) if isinstance(options, Mapping) else (),
        answer=answer,
        id=id,
        messages=messages,
        paired_with=paired_with,
        ending=ending,
        answer_format=answer_format,
        score_by="texts" if ending is not None else score_by or ("letters" if template else None),
        verbatim=verbatim,
        token_ids=token_ids,
        ignored=tuple(map(field_name, [ignore] if isinstance(ignore, str) else ignore)),
    )
    origin = DataSource(source, config, split, stream)
    files = FileReader(_header_marks(columns), any(map(callable, columns.fields)), encoding, delimiter, header, sheet)
    reader = TableReader(columns, where, bad_rows == "drop", read_answer_key(answer_key))
    reader, items = _items(origin, files, reader, first, limit)
    items = items[:first] if limit is None else sample(items[:first], limit, seed, stratify)
    if unknown := [name for name in columns.ignored if name not in reader.names]:
        warn(f"ignore= names {listing(unknown)}, which is none of the columns {listing(sorted(reader.names), 20)}.")
    for item in items:
        item.meta = {name: value for name, value in item.meta.items() if name not in columns.ignored}
        is_telling = item.columns.has_fixed_gold and is_lettered(item)
        if shuffle_options or (shuffle_options is None and is_telling):
            shuffle_choices(item, seed)
    wording = Wording(template, bool(shuffle_options), examples_as_turns, join)
    pool: list[Prompt] = []
    if isinstance(examples, list | tuple) and all(isinstance(example, Prompt) for example in examples):
        pool = [rotated(example, seed) if shuffle_options else example for example in examples]
    elif examples is not None:
        fields: dict[str, Any] = {name: getattr(columns, name) for name in SHARED_WITH_EXAMPLES}
        fields |= {"options": options, "ignore": ignore, "join": join, "template": template}
        pool = _read_examples(examples, shuffle_options=shuffle_options, seed=seed, **fields)
    prompts = _prompts(items, wording, pool, shots, reader.faults)
    name = origin.name
    return [prompt._set(data=name) for prompt in prompts]


def _option_fields(options: WordOptions | None, token_ids: bool | None) -> Field | Sequence[Field] | None:
    """`options=` as fields, and as words that may prove to be columns."""
    if options is None or isinstance(options, str) or callable(options):
        return options
    if isinstance(options, Mapping):
        return [own if isinstance(own, str) or callable(own) else _constant(own) for own in options.values()]
    if token_ids is None and any(map(is_integer, options)):
        raise TrajectoryError(f"options={options!r:.60} could be token ids or numerals. Say which with token_ids=.")
    return [field if callable(field) else str(field) for field in options]


def _constant(value: object) -> Field:
    return lambda row: value


def _header_marks(columns: Columns) -> list[str]:
    """The names that show a row to be the header."""
    text = columns.text or columns.messages or columns.ending
    return [*columns_in(text, ()), field_name(text)] if isinstance(text, str) else HEADER_NAMES


def _read_examples(examples: object, **arguments: Any) -> list[Prompt]:
    try:
        return read_prompts(examples, **arguments)
    except TrajectoryError as error:
        raise TrajectoryError(
            f"In examples=: {error} If they need arguments of their own, read them with read_prompts first."
        ) from error


def _items(
    source: DataSource, files: FileReader, reader: TableReader, first: int | None, limit: int | None
) -> tuple[TableReader, list[Item]]:
    """The items, and the reader that counted their bad rows. With `first`, the start of a file is tried alone."""
    if first is not None and reader.where is None and source.path:
        trial = TableReader(reader.columns, None, reader.faults.drop, reader.answer_key)
        with suppress(Ambiguous):
            items = trial.read(source.tables(replace(files, n_rows=max(first, LOOKAHEAD))), first, limit)
            if len(items) >= first:
                return trial, items
    return reader, reader.read(source.tables(files), first, limit)


def _prompts(
    items: Sequence[Item], wording: Wording, pool: Sequence[Prompt], shots: int, faults: Faults
) -> list[Prompt]:
    """The prompts of the usable items, once all that is doubtful about them has been said."""
    kept = []
    prompts = []
    for item in items:
        with faults.guard(item.place, item.id):
            prompts.append(wording.prompt(item))
            kept.append(item)
    faults.settle(len(kept))
    if faults.messages:
        warn(f"{len(faults.messages)} bad row(s) are dropped: {listing(faults.messages, 5)}.")
    if not kept:
        raise TrajectoryError("No prompts are left. Check the source and any where= filter.")
    if pool:
        for place, (item, prompt) in enumerate(zip(kept, prompts, strict=True)):
            examples = examples_for(item, prompt, pool, shots)
            prompts[place] = prompt.with_examples(examples, as_turns=wording.examples_as_turns or prompt.is_chat)
    warn_of_doubtful_rows(kept, prompts)
    return prompts
