"""`read_prompts`."""

import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from ...errors import TrajectoryError, check_choice, check_count, check_flags, listing, refuse_mapping, warn
from ..hashing import prompt_rng
from ..prompt import Prompt
from ..spans import rotate_options
from ..template import Template
from .answers import FORMATS, Ambiguous
from .columns import Columns, ScoreBy
from .fields import Field, columns_in
from .items import Item
from .layouts import header_names
from .losses import warn_of_doubtful_rows
from .rows import field_name
from .selection import Where, examples_for, sample
from .sources import Opener, read_answer_key
from .tables import TableReader
from .wording import Wording

LOOKAHEAD = 200  # rows that are read in any case, since they settle how a column is meant
SHARED_WITH_EXAMPLES = "text passage choices options answer messages answer_format score_by verbatim".split()


def read_prompts(
    source: Any,
    *,
    text: Field | Sequence[str] | None = None,
    passage: Field | None = None,
    choices: Field | Sequence[Field] | None = None,
    options: Field | Sequence[Field] | None = None,
    answer: Field | None = None,
    answer_key: str | Path | Iterable[object] | None = None,
    id: Field | None = None,
    messages: Field | None = None,
    paired_with: Field | None = None,
    ignore: str | Sequence[str] = (),
    answer_format: Literal["letter", "index0", "index1", "text"] | None = None,
    score_by: ScoreBy | None = None,
    verbatim: bool | None = None,
    where: Where = None,
    first: int | None = None,
    limit: int | None = None,
    stratify: str | Sequence[str] | None = None,
    seed: int = 0,
    shuffle_options: bool = False,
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
        answer: The column of the answer, which may be one of the options' columns. Without options, an open answer.
        answer_key: In its place, the answers in the rows' order, or a file with one on each line.
        messages: The column of a conversation. A last turn of the assistant's is held back as the answer.
        paired_with: The column of a second text, such as the clean one, for ``patch_sweep(sources="paired")``.
        ignore: Columns that are rightly no part of the prompt, and so get no warning.
        verbatim: Whether the text lists its choices already, and is fed as it is. By default, if most rows' texts do.
        id: The column of ids. Without one, an id is a hash of the row's content.
        answer_format: ``"letter"``, ``"index0"``, ``"index1"`` or ``"text"``, where the data leaves it open.
        score_by: ``"letters"`` lists a question's choices and reads their labels. ``"texts"`` scores each choice whole,
            after lm-eval's ``Question: …\\nAnswer:``. ``"open"`` scores the answer alone, against the vocabulary.
        where: Keeps rows whose fields have these values, or for whose fields a function is true.
        first: Keeps only the first rows. Files are often sorted, so these are no sample.
        limit: Keeps a random sample of this size, in the source's order.
        stratify: Draws the sample evenly from each value of these fields.
        seed: For the sample and for shuffling.
        shuffle_options: Puts each question's choices in a random order.
        template: The wording of multiple-choice prompts.
        examples: Answered prompts, or a source of them, for few-shot prompts; matched by ``subject``.
        shots: How many examples each prompt gets.
        examples_as_turns: Shows them as earlier turns of a conversation.
        bad_rows: ``"drop"`` leaves out unusable rows, with a warning that counts and names them.
        encoding: Of a text file, if it is not recognised.
        delimiter: Of a text file, if it is not recognised.
        header: Whether a table has a header, if that is not recognised.
        sheet: Of a workbook that has several.
        config: Of a hub dataset.
        split: Of a hub dataset.
        stream: Reads a hub dataset without downloading it, up to `first` rows.

    Example:
        >>> rows = [{"question": "2 + 2?", "choices": ["3", "4"], "answer": "(b)", "Level": "easy"}]
        >>> [(prompt.answer, prompt.meta) for prompt in tlt.read_prompts(rows)]
        [('B', {'level': 'easy'})]
    """
    check_flags(shuffle_options=shuffle_options, header=header, stream=stream)
    check_flags(verbatim=verbatim, examples_as_turns=examples_as_turns)
    check_choice("bad_rows", bad_rows, ("error", "drop"))
    check_choice("answer_format", answer_format, (None, *FORMATS))
    check_choice("score_by", score_by, (None, "letters", "texts", "open"))
    for name, count in (("first", first), ("limit", limit), ("shots", shots)):
        check_count(name, count)
    if choices is not None and options is not None:
        raise TrajectoryError("Pass choices= for multiple-choice questions, or options= for words, but not both.")
    if (answer_key is not None and answer is not None) or (messages is not None and (text or passage or paired_with)):
        raise TrajectoryError("answer_key= stands in place of answer=, and messages= in place of the texts. Pass one.")
    if stratify and limit is None:
        raise TrajectoryError("stratify= shapes a sample. Pass its size as limit=.")
    if not (text is None or isinstance(text, str) or callable(text)):
        text = "\n".join(f"{{{name}}}" for name in text)
    ignored = tuple(map(field_name, [ignore] if isinstance(ignore, str) else ignore))
    columns = Columns(
        text, passage, choices, options, answer, id, messages, paired_with, answer_format, score_by, verbatim
    )
    columns = replace(columns, accounted=ignored)
    named = [*columns_in(text, ()), field_name(text)] if isinstance(text, str) else header_names()
    opener = Opener(named, encoding, delimiter, header, sheet, config, split, stream)
    reader = TableReader(columns, where, bad_rows == "drop", _listed_key(answer_key))
    reader, items = _items(source, opener, reader, first, limit)
    items = items[:first] if limit is None else sample(items[:first], limit, seed, stratify)
    pool = [] if examples is None else _example_pool(examples, columns, template, shuffle_options, seed)
    wording = Wording(template, shuffle_options, examples_as_turns)
    kept = []
    for item in items:
        if shuffle_options:
            _shuffle(item, seed)
        prompt = None
        with reader.guard(item.place, item.id):
            prompt = wording.prompt(item)
        if prompt is None:
            continue
        if pool:
            prompt = wording.prompt(item, examples_for(item, prompt, pool, shots))
        kept.append((item, prompt))
    if reader.dropped:
        warn(f"{len(reader.dropped)} bad row(s) are dropped: {listing(reader.dropped, 5)}.")
    if not kept:
        raise TrajectoryError("No prompts are left. Check the source and any where= filter.")
    prompts = [prompt for _, prompt in kept]
    warn_of_doubtful_rows([item for item, _ in kept], prompts)
    if isinstance(source, str | Path):
        hub_name = "/".join(filter(None, (str(source), config, split)))
        name_data(prompts, Path(source).resolve().name if Path(source).exists() else hub_name)
    return prompts


def _listed_key(answer_key: str | Path | Iterable[object] | None) -> Sequence[object] | None:
    refuse_mapping("answer_key", answer_key, "the answers in the rows' order")
    if isinstance(answer_key, str | Path):
        return read_answer_key(answer_key)
    return None if answer_key is None else list(answer_key)


def _example_pool(
    examples: Any, columns: Columns, template: Template | None, shuffles: bool, seed: int
) -> list[Prompt]:
    """The examples as they are, or read as the prompts were."""
    is_listed = isinstance(examples, Sequence) and not isinstance(examples, str)
    if is_listed and all(isinstance(example, Prompt) for example in examples):
        return [_rotated(example, seed) if shuffles else example for example in examples]
    same = {name: getattr(columns, name) for name in SHARED_WITH_EXAMPLES}
    ignore = tuple(columns.accounted)
    return read_prompts(examples, template=template, shuffle_options=shuffles, seed=seed, ignore=ignore, **same)


def name_data(prompts: Sequence[Prompt], name: str) -> None:
    """Mark prompts that were just made with their source's name, without checking each again."""
    for prompt in prompts:
        object.__setattr__(prompt, "data", name)


def _items(
    source: Any, opener: Opener, reader: TableReader, first: int | None, limit: int | None
) -> tuple[TableReader, list[Item]]:
    """The items, and the reader that counted their bad rows. With `first`, the start of a file is tried alone."""
    if first is not None and reader.where is None and isinstance(source, str | Path) and Path(source).exists():
        trial = TableReader(reader.columns, None, reader.drop, reader.answer_key)
        with warnings.catch_warnings(record=True, action="always") as told, suppress(Ambiguous):
            items: list[Item] = []
            items = _read(source, replace(opener, n_rows=max(first, LOOKAHEAD)), trial, first, limit)
        if len(items) >= first:
            for warning in told:
                warn(str(warning.message))
            return trial, items
    return reader, _read(source, opener, reader, first, limit)


def _read(source: Any, opener: Opener, reader: TableReader, first: int | None, limit: int | None) -> list[Item]:
    items: list[Item] = []
    for table in opener.tables(source):
        if table.is_stream and first is None and limit is not None:
            warn(
                f"Only the first {limit} rows of the stream are read, which is no sample. Pass a larger first= as well."
            )
        items += reader.items(table, (first or limit) if table.is_stream else None)
        if not table.is_whole or (first is not None and len(items) >= first):
            break
    return items


def _order(id: object, size: int, seed: int) -> list[int]:
    return prompt_rng(seed, id).permutation(size).tolist()


def _shuffle(item: Item, seed: int) -> None:
    order = _order(item.id, len(item.choices), seed)
    item.choices = [item.choices[place] for place in order]
    item.index = None if item.index is None else order.index(item.index)


def _rotated(example: Prompt, seed: int) -> Prompt:
    """An example that is written out already has its options moved round by a random number of places."""
    if not any(name.startswith("option_") for name in example.spans):
        return example
    return rotate_options(example, _order(example.id or example.text, len(example.options), seed)[0])
