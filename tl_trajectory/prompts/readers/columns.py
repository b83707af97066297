"""Which columns hold the text, the options and the answer: as the user says, or as their names suggest."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from ...errors import TrajectoryError, listing
from .fields import Field, columns_in, is_missing
from .rows import Row, Table, field_name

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
        words: The options, where they are the same words in every row.
        context: By answer text, what precedes the choices, in place of the usual wording.
        continuation: By answer text, makes a choice fit that context.
        has_blank: By answer text, whether the choices fill the text's ``_``.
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
    words: Sequence[str] = ()
    context: Field | None = None
    continuation: Callable[[str], str] | None = None
    has_blank: bool = False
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

    def used(self, names: Collection[str]) -> set[str]:
        """The columns that go into the prompt, and so are no metadata."""
        fields = [self.text, self.passage, self.answer, self.id, self.messages, self.paired_with, *self.option_fields]
        return {name for field in fields if field is not None for name in columns_in(field, names)}

    def checked(self, names: Collection[str], table: Table) -> "Columns":
        """The user's own columns, once the table is known to have them."""
        columns = self
        if isinstance(self.options, Sequence) and not isinstance(self.options, str):
            are_columns = all(set(columns_in(field, names)) <= set(names) for field in self.options)
            are_letters = all(isinstance(field, str) and len(field.strip()) == 1 for field in self.options)
            if are_letters or not are_columns:
                columns = replace(self, options=None, words=tuple(map(str, self.options)))
        if missing := sorted(columns.used(names) - set(names)):
            raise TrajectoryError(f"{table.name} has no column {missing[0]!r}. Its columns are: {listing(names, 20)}.")
        return columns

    def completed(self, names: Collection[str], rows: Sequence[Row], table: Table) -> "Columns":
        """These columns, with the open ones filled in from their usual names."""
        plain = {re.sub(r"[\s-]+", "_", name): name for name in names}

        def present(candidates: Sequence[str]) -> list[str]:
            return [plain[name] for name in candidates if name in plain]

        columns = replace(self, id=self.id or next(iter(present(ID)), None))
        if self.text is None and self.messages is None and "messages" in names and not present(TEXT):
            columns = replace(columns, messages="messages")
        is_open_alone = self.score_by == "open" and self.answer and not present(CHOICES)
        if not (self.choices or self.options or self.words or is_open_alone):
            columns = replace(columns, choices=next(iter(present(CHOICES)), None) or _option_columns(plain))
        if columns.text is None and columns.messages is None:
            texts = present(TEXT)
            if len(texts) != 1 and not (columns.choices and texts[:1] == ["question"]):
                raise TrajectoryError(
                    f"{table.name} has the columns {listing(names, 20)}. Say which is the text with text=."
                )
            columns = replace(columns, text=texts[0])
        has_options = bool(columns.option_fields or columns.words)
        if self.answer is not None and not has_options and self.score_by is None:
            columns = replace(columns, score_by="open")
        if self.answer is None and (has_options or self.score_by == "open"):
            filled = [name for name in present(ANSWER) if any(not is_missing(row.values.get(name)) for row in rows)]
            candidates = [name for name in filled or present(ANSWER) if name not in columns.used(names)]
            columns = replace(columns, answer=next(iter(candidates), None))
            seconds = [name for name in present((*KEYS, "answer_idx")) if name != columns.answer]
            columns = replace(columns, second_answers=seconds)
        if columns.score_by == "open" and columns.answer is None and not (columns.messages or has_options):
            raise TrajectoryError(f"{table.name} has no recognised column of answers. Pass answer=.")
        if columns.score_by == "texts" and not has_options:
            raise TrajectoryError(f"{table.name} has no recognised options to score. Pass choices= or options=.")
        is_mmlu = set(names) == {"question", "subject", "choices", "answer"}
        counts_from_zero = self.from_zero or is_mmlu or columns.answer_name in ("answer_index", *table.class_names)
        return replace(columns, from_zero=counts_from_zero and not self.answer_format)

    @property
    def answer_name(self) -> str:
        """The column of the answer; "" if it is none."""
        return field_name(self.answer) if isinstance(self.answer, str) else ""


def names_of(rows: Sequence[Row]) -> list[str]:
    """Every column of some rows."""
    names = dict.fromkeys(name for row in rows for name in row.values)
    if any("choices" in unnested(row.values) for row in rows):
        names["choices"] = None
    return list(names)


def unnested(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """ARC as first published keeps the question's text and choices in one field."""
    question = values.get("question")
    if not (isinstance(question, Mapping) and "stem" in question):
        return values
    inner = {field_name(name): value for name, value in question.items()}
    return {**values, "question": inner.pop("stem"), **inner}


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
