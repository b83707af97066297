"""Which columns hold the text, the options and the answer: as the user says, or as their names suggest."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from ...errors import TrajectoryError, listing
from ..template import letters
from .fields import Field, columns_in, is_missing, parsed, value_of
from .rows import Row, Table, Values, field_name, most

ScoreBy = Literal["letters", "texts", "open"]
TEXT = ("question", "text", "prompt", "inputs", "input", "sentence", "query")
CHOICES = ("choices", "options", "target_scores", "mc1_targets")
KEYS = ("answer", "answerkey", "answer_key", "correct_answer", "answer_index")
ANSWER = (*KEYS, "correct", "gold", "label", "target", "answer_idx")
ID = ("id", "question_id")
OPTION_COLUMN = re.compile(r"(option|choice|answer|)_?([a-z]|\d+)")
ANSWER_KEY = "(answer key)"  # the column into which a list or a file of answers is read


@dataclass(frozen=True)
class Columns:
    """How to read one table. `read_prompts` documents the first fields; None asks for recognition.

    Attributes:
        set_names: Where the options were given as a dictionary of sets, the name of each field's.
        words: The options, where they are the same words in every row.
        context: By answer text, what precedes the choices, in place of the usual wording.
        continuation: By answer text, makes a choice fit that context.
        has_blank: By answer text, whether the choices fill the text's ``_``.
        joins_as_harness: Whether an answer follows its context exactly as in lm-eval.
        keeps_labels: Whether the labels that the choices carry are a part of what is scored.
        may_be_unfinished: Whether the choices may continue the text, since nothing says that it is a question.
        has_fixed_gold: Whether the layout always lists the right choice in the same place.
        has_listed_answers: Whether the answers are lists, though a text file may hold them as text.
        from_zero: Whether numeric answers are known to count from 0.
        second_answers: Further columns of answers, which must agree.
        accounted: Columns that are known to be rightly left out.
    """

    text: Field | None = None
    passage: Field | None = None
    choices: Field | Sequence[Field] | None = None
    options: Field | Sequence[Field] | None = None
    answer: Field | None = None
    id: Field | None = None
    messages: Field | None = None
    paired_with: Field | None = None
    answer_format: str | None = None
    score_by: ScoreBy | None = None
    verbatim: bool | None = None
    ending: Field | None = None
    token_ids: bool | None = None
    ignored: Collection[str] = ()
    tools: Field | None = None
    set_names: Sequence[str] = ()
    words: Sequence[str] = ()
    context: Field | None = None
    continuation: Callable[[str], str] | None = None
    has_blank: bool = False
    joins_as_harness: bool = False
    keeps_labels: bool = False
    may_be_unfinished: bool = False
    has_fixed_gold: bool = False
    has_listed_answers: bool = False
    from_zero: bool = False
    second_answers: Sequence[str] = ()
    accounted: Collection[str] = ()

    @property
    def option_fields(self) -> list[Field]:
        """The one field that lists the options, or one for each."""
        named = self.choices or self.options
        if named is None:
            return []
        return [named] if isinstance(named, str) or callable(named) else list(named)

    @property
    def fields(self) -> list[Field]:
        texts = [self.text, self.passage, self.messages, self.tools, self.paired_with, self.ending]
        return [field for field in (*texts, self.answer, self.id, *self.option_fields) if field is not None]

    def option_names(self, n: int) -> Sequence[str]:
        """What `n` sets are called: as the user said, by their columns, or by letters."""
        columns = [field_name(field) for field in self.option_fields if isinstance(field, str)]
        return self.set_names[:n] or (columns[:n] if len(columns) == len(self.option_fields) > 1 else letters(n))

    def place_of_answer(self, set_names: Sequence[str] = ()) -> int | None:
        """The option that `answer` names for every row, by its column, its function or the name of its set."""
        fields = self.option_fields if len(self.option_fields) > 1 else []
        for names in (fields, set_names):
            for place, name in enumerate(names):
                if name is self.answer or (isinstance(name, str) and field_name(name) == self.answer_name):
                    return place
        return None

    def used(self, names: Collection[str]) -> set[str]:
        """The columns that go into the prompt, and so are no metadata."""
        return {name for field in self.fields for name in columns_in(field, names)}

    def checked(self, names: Collection[str], first: Row, table: Table) -> "Columns":
        """The user's own columns, once the table is known to have them."""
        columns = self
        if len(self.option_fields) > 1 and self.options and not self.set_names:
            are_columns = all(set(columns_in(field, names)) <= set(names) for field in self.option_fields)
            are_letters = all(isinstance(field, str) and len(field.strip()) == 1 for field in self.option_fields)
            if are_letters or not are_columns:
                columns = replace(self, options=None, words=tuple(map(str, self.option_fields)))
        missing = columns.used(names) - set(names)
        if self.answer_name in missing and columns.place_of_answer(self._names_of_sets(first)) is not None:
            missing -= {self.answer_name} - replace(columns, answer=None).used(names)
        if missing:
            raise TrajectoryError(
                f"{table.name} has no column {min(missing)!r}. Its columns are: {listing(names, 20)}."
            )
        return columns

    def _names_of_sets(self, row: Row) -> Sequence[str]:
        if self.options and len(self.option_fields) == 1:
            with suppress(TrajectoryError):  # which is reported when the row is read
                cell = parsed(value_of(self.option_fields[0], Values(row.values, set())))
                return list(cell) if isinstance(cell, Mapping) else []
        return self.set_names

    def completed(self, names: Collection[str], rows: Sequence[Row], table: Table) -> "Columns":
        """These columns, with the open ones filled in from their usual names."""
        plain = {re.sub(r"[\s-]+", "_", name): name for name in names if name not in self.ignored}
        columns = replace(self, id=self.id or _first(plain, ID))
        columns = columns._with_options(plain)._with_text(plain, table)._with_answer(plain, rows, table)
        is_mmlu = set(names) == {"question", "subject", "choices", "answer"}
        counts_from_zero = is_mmlu or columns.answer_name in ("answer_index", *table.class_names)
        is_arc = columns.text == "question" and columns.answer == "answerkey"
        is_question = "question" in columns.used(names) or not isinstance(columns.text, str)
        return replace(
            columns,
            from_zero=counts_from_zero and not self.answer_format,
            joins_as_harness=self.joins_as_harness or is_arc,
            may_be_unfinished=self.choices is None and not is_question,
            has_listed_answers=most(_is_list_of_texts(row.values.get(columns.answer_name)) for row in rows),
            has_fixed_gold=columns.choices == "mc1_targets" or columns.place_of_answer() is not None,
        )

    def _with_options(self, plain: Mapping[str, str]) -> "Columns":
        is_open_alone = self.score_by == "open" and self.answer and not _first(plain, CHOICES)
        if self.choices or self.options or self.words or is_open_alone:
            return self
        return replace(self, choices=_first(plain, CHOICES) or _option_columns(plain))

    def _with_text(self, plain: Mapping[str, str], table: Table) -> "Columns":
        texts = _present(plain, TEXT)
        if self.text is not None or (self.ending is not None and not texts):
            return self
        if self.messages is not None or ("messages" in plain and not texts):
            return replace(self, messages=self.messages or "messages", tools=plain.get("tools"))
        if len(texts) != 1 and not (self.choices and texts[:1] == ["question"]):
            names = listing(plain.values(), 20)
            raise TrajectoryError(f"{table.name} has the columns {names}. Say which is the text with text=.")
        return replace(self, text=texts[0])

    def _with_answer(self, plain: Mapping[str, str], rows: Sequence[Row], table: Table) -> "Columns":
        if not (self.option_fields or self.words):
            if self.score_by in ("letters", "texts"):
                raise TrajectoryError(f"{table.name} has no recognised options. Pass choices= or options=.")
            if self.answer is not None and self.score_by is None:
                return replace(self, score_by="open")
            if self.score_by != "open":
                return self
        if self.answer is not None:
            return self
        named = _present(plain, ANSWER)
        filled = [name for name in named if any(not is_missing(row.values.get(name)) for row in rows)]
        answer = next((name for name in filled or named if name not in self.used(plain.values())), None)
        if answer is None and not (self.messages or self.option_fields or self.words):
            raise TrajectoryError(f"{table.name} has no recognised column of answers. Pass answer=.")
        seconds = [name for name in _present(plain, (*KEYS, "answer_idx")) if name != answer]
        return replace(self, answer=answer, second_answers=seconds)

    @property
    def answer_name(self) -> str:
        """The column of the answer; "" if it is none."""
        return field_name(self.answer) if isinstance(self.answer, str) else ""


def _is_list_of_texts(cell: object) -> bool:
    listed = parsed(cell)
    return isinstance(listed, list) and all(isinstance(item, str) for item in listed)


def _present(plain: Mapping[str, str], candidates: Sequence[str]) -> list[str]:
    """Those of the candidates that are columns. `plain` maps names with underscores to the table's own."""
    return [plain[name] for name in candidates if name in plain]


def _first(plain: Mapping[str, str], candidates: Sequence[str]) -> str | None:
    return next(iter(_present(plain, candidates)), None)


def _option_columns(plain: Mapping[str, str]) -> list[str] | None:
    """Columns such as A, B, C or option_1, option_2, in order."""
    families: dict[str, dict[int, str]] = {}
    for name, original in plain.items():
        if not (match := OPTION_COLUMN.fullmatch(name)):
            continue
        stem, ending = match.groups()
        if stem or ending.isalpha():
            number = int(ending) if ending.isdecimal() else ord(ending) - ord("a") + 1
            families.setdefault(stem, {})[number] = original
    for columns in families.values():
        start = 0 if 0 in columns else 1
        n = next(i for i in range(len(columns) + 1) if start + i not in columns)
        if n >= 2:
            if len(columns) > n and start + n + 1 in columns:
                raise TrajectoryError(
                    f"The option columns {listing(columns.values())} have a gap. Name them with choices=."
                )
            return [columns[start + i] for i in range(n)]
    return None
