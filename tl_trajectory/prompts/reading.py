"""`read_prompts`."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any, Literal

import numpy as np

from ..errors import TrajectoryError, check_choice, check_count, check_flags, listing, warn
from .answers import FORMATS, formats_of, readings, resolve
from .layouts import TEXT, Columns, Item
from .prompt import Prompt, digest
from .rows import BadRow, Table, field_name
from .selection import Where, examples_for, passes, sample
from .sources import Opener
from .template import Template


def read_prompts(
    source: Any,
    *,
    text: str | None = None,
    choices: str | Sequence[str] | None = None,
    options: str | Sequence[str] | None = None,
    answer: str | None = None,
    id: str | None = None,
    answer_format: str | None = None,
    score_by: Literal["letters", "texts", "open"] = "letters",
    where: Where = None,
    first: int | None = None,
    limit: int | None = None,
    stratify: str | Sequence[str] | None = None,
    seed: int = 0,
    shuffle_options: bool = False,
    template: Template | None = None,
    examples: Any = None,
    shots: int = 5,
    bad_rows: str = "error",
    encoding: str | None = None,
    delimiter: str | None = None,
    header: bool | None = None,
    sheet: str | None = None,
    config: str | None = None,
    split: str | None = None,
    stream: bool = False,
) -> list[Prompt]:
    """Read prompts from a file, a folder, a DataFrame, a `datasets` object, records or a hub name.

    The usual layouts are recognised. Columns that are not used become metadata, named in lower case.

    Args:
        source: Files may be CSV, TSV, JSON, JSONL, Parquet, xlsx or plain lines.
        text: The column of the text or question.
        choices: The column that lists the options' texts, or one column for each.
        options: Words to read after the text as it is, such as ``["yes", "no"]``, or their column.
        answer: The column of the answer.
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
    check_choice("bad_rows", bad_rows, ("error", "drop"))
    check_choice("answer_format", answer_format, (None, *FORMATS))
    check_choice("score_by", score_by, ("letters", "texts", "open"))
    if score_by != "letters" and template:
        raise TrajectoryError(f"A template words a list of choices, which score_by={score_by!r} does not show.")
    for name, count in (("first", first), ("limit", limit), ("shots", shots)):
        check_count(name, count)
    if choices is not None and options is not None:
        raise TrajectoryError("Pass choices= for multiple-choice questions, or options= for words, but not both.")
    if stratify and limit is None:
        raise TrajectoryError("stratify= shapes a sample. Pass its size as limit=.")
    opener = Opener([field_name(text)] if text else TEXT, encoding, delimiter, header, sheet, config, split, stream)
    reader = _Reader(
        Columns(text, choices, options, answer, id, answer_format, score_by == "open"), where, bad_rows == "drop"
    )
    items: list[Item] = []
    for table in opener.tables(source):
        if table.is_stream and first is None and limit is not None:
            warn(
                f"Only the first {limit} rows of the stream are read, which is no sample. Pass a larger first= as well."
            )
        items += reader.items(table, (first or limit) if table.is_stream else None)
    items = items[:first] if limit is None else sample(items[:first], limit, seed, stratify)
    if examples is not None and not (isinstance(examples, Sequence) and all(isinstance(e, Prompt) for e in examples)):
        columns: dict[str, Any] = {"text": text, "choices": choices, "answer": answer, "answer_format": answer_format}
        examples = read_prompts(examples, template=template, score_by=score_by, **columns)
    prompts = []
    for item in items:
        if score_by != "letters":
            if shuffle_options:
                _shuffle(item, seed)
            with reader.guard(item.place, item.id):
                prompt = _by_text(item, score_by == "open", is_question=options is None and bool(item.choices))
                prompts.append(prompt.with_examples(examples_for(item, examples, shots, prompt) if examples else []))
            continue
        if options is not None or not item.choices:
            if template or examples or shuffle_options:
                raise TrajectoryError(f"{item.place} has no choices, so it takes no template, examples or shuffling.")
            with reader.guard(item.place, item.id):
                label = None if item.index is None else item.choices[item.index]
                prompts.append(Prompt(item.text, item.choices, label, item.id, meta=item.meta))
            continue
        shown = examples_for(item, examples, shots) if examples else []
        if shuffle_options:
            _shuffle(item, seed)
        with reader.guard(item.place, item.id):
            parts: dict[str, Any] = {"id": item.id, "meta": item.meta, "template": template, "examples": shown}
            prompts.append(Prompt.multiple_choice(item.text, item.choices, item.index, **parts))
    _report(prompts, items, reader.dropped)
    return prompts


class _Reader:
    """Turns tables into items with unique ids, and keeps count of bad rows."""

    def __init__(self, columns: Columns, where: Where, drop: bool) -> None:
        self.columns, self.where, self.drop = columns, where, drop
        self.dropped: list[str] = []
        self.ids: Counter[str] = Counter()

    @contextmanager
    def guard(self, place: str, id: object = None) -> Iterator[None]:
        """Name the row behind an error, or drop it."""
        try:
            yield
        except TrajectoryError as error:
            message = f"{place}{'' if id is None else f' (id {id})'}: {str(error).rstrip('.')}"
            if not self.drop:
                raise BadRow(f'{message}. Mend the row, or pass bad_rows="drop" (--bad-rows drop).') from None
            self.dropped.append(message)

    def items(self, table: Table, most: int | None) -> list[Item]:
        """A table's rows that pass the filter, with their answers understood."""
        items = list(islice(self._parsed(table), most))
        open_ = {
            i: readings(item.answer, item.choices) for i, item in enumerate(items) if item.answer and item.index is None
        }
        given = self.columns.answer_format
        formats = (given,) if given else formats_of(list(open_.values()), table.name)
        for i, found in open_.items():
            with self.guard(items[i].place, items[i].id):
                items[i].index = resolve(str(items[i].answer), found, formats, len(items[i].choices))
        usable = (item for item in items if item.answer is None or item.index is not None)
        return [item for item in usable if table.is_stream or passes(item, self.where)]

    def _parsed(self, table: Table) -> Iterator[Item]:
        rows = iter(table.rows)
        start = list(islice(rows, 1 if table.is_stream else None))
        columns = self.columns.recognised(start, table) if any(row.values for row in start) else self.columns
        for row in chain(start, rows):
            item = None
            with self.guard(row.place, row.values.get(str(columns.id))):
                item = columns.item(row, table)
            if item is None:
                continue
            # Ids are given before any filter or sample, so that they do not depend on those.
            base = item.id or digest(item.text, item.choices)[:12]
            if self.ids[base] and item.id:
                item.notes.append("repeat an earlier row's id, and so get a suffix")
            self.ids[base] += 1
            item.id = base if self.ids[base] == 1 else f"{base}-{self.ids[base]}"
            while item.id != base and self.ids[item.id]:
                item.id += "+"
            self.ids[item.id] += item.id != base
            if not table.is_stream or passes(item, self.where):
                yield item


def _by_text(item: Item, is_open: bool, is_question: bool) -> Prompt:
    """A prompt whose answers are scored as texts."""
    question = f"Question: {item.text}\n"
    text = f"{question}Answer:" if is_question else item.text
    spans = {"question": (0, len(question)), "cue": (len(question), len(text))} if is_question else {}
    if not is_open:
        return Prompt.cloze(text, item.choices, item.index, id=item.id, spans=spans, meta=item.meta)
    answer = item.open_answer if item.index is None else item.choices[item.index]
    if answer is None:
        raise TrajectoryError("it has no answer, so it has no open answer to follow")
    return Prompt(text, answer=answer, id=item.id, spans=spans, meta=item.meta)


def _shuffle(item: Item, seed: int) -> None:
    order = np.random.default_rng([seed, int(digest(item.id), 16)]).permutation(len(item.choices)).tolist()
    item.choices = [item.choices[i] for i in order]
    item.index = None if item.index is None else order.index(item.index)


def _report(prompts: list[Prompt], items: list[Item], dropped: list[str]) -> None:
    """Say all that a user could otherwise miss."""
    if dropped:
        warn(f"{len(dropped)} bad row(s) are dropped: {listing(dropped, 5)}.")
    if not prompts:
        raise TrajectoryError("No prompts are left. Check the source and any where= filter.")
    answers = Counter(prompt.answer for prompt in prompts if prompt.answer)
    notes = defaultdict(list)
    for item in items:
        for note in {
            *item.notes,
            *(["have no answer"] if answers and item.index is None and not item.open_answer else []),
        }:
            notes[note].append(item.place)
    for note, places in notes.items():
        warn(f"{len(places)} row(s) {note}: {listing(places, 3)}.")
    for label, n in answers.most_common(1):
        if n >= 10 and n >= 0.9 * answers.total() and prompts[0].template:
            warn(
                f"The answer is {label} in {n} of {answers.total()} questions, so a liking for that label would pass "
                "for skill. Pass shuffle_options=True."
            )
