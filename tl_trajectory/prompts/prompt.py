"""The `Prompt`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from ..errors import TrajectoryError, check_flags, check_text, listing
from .checks import (
    MAX_OPTIONS,
    answer_label,
    check_answer,
    check_unicode,
    checked_choices,
    checked_options,
    checked_spans,
    choice_texts,
)
from .examples import after_examples, example_text
from .frozen import FrozenDict, Options, SetNames, WordSet
from .hashing import digest
from .pairing import Paired
from .template import Template, letters
from .turns import Message, Tool, Turn, as_tools, as_turns

AnswerKind = Literal["none", "token", "whole", "open"]
# These enter a prompt's repr, id and hash only where they are set, so that those of stored runs stay valid.
OPTIONAL_FIELDS = ("choices", "ending", "first_token", "history", "is_chat", "tools", "join")


@dataclass(frozen=True, repr=False)
class Prompt:
    """A text, and the options whose scores are read at its decision position.

    Attributes:
        text: Fed to the model verbatim.
        options: The labels to read, letters or words; none, or at least two. A dictionary from names to lists of
            words or token ids makes each option a set, which scores the log-sum-exp of its tokens.
        answer: The correct one of `options`, if it is known. Without options, an open answer: the text
            that should follow, against the whole vocabulary.
        id: Unique within a run. Without one, a run uses a hash of the content.
        spans: Named, disjoint parts of the text. Give each as ``(start, end)`` in characters, or
            as a piece of the text that occurs once.
        meta: Fields such as subject or language. Each becomes a variable of the run.
        choices: One text for each of `options`, which is scored in place of that label. See `cloze`.
        ending: Scored in place of the choices, after the text and each choice in turn.
        first_token: Whether a choice is scored by its first token alone. See also `compact`.
        history: The (role, content) turns before `text`. See `chat`.
        is_chat: Whether `text` is a turn of a conversation, and so needs the model's chat template.
        tools: The functions that a conversation offers, each as a JSON schema. The chat template writes them.
        join: What stands between the text and an answer, and is scored with it. By default that is a space, except
            after white space, in scripts such as Chinese, and where the assistant's turn starts.
        paired_with: A second text, such as the corrupt one, for ``sources="paired"``. It follows changes of wording.
        word_sets: The members of each option, where the options are sets.

    Example:
        >>> prompt = tlt.Prompt("John gave the bag to", ["Mary", "John"], "Mary", spans={"giver": "John"})
        >>> prompt.spans["giver"]
        (0, 4)
        >>> years = {"later": ["98", "99"], "earlier": ["95", "96"]}
        >>> tlt.Prompt("It ran from 1797 to 17", years, "later", join="").options
        ('later', 'earlier')
    """

    text: str
    options: Sequence[str] = ()
    answer: str | None = None
    id: str | None = None
    spans: Mapping[str, Any] = field(default_factory=dict, hash=False)
    meta: Mapping[str, Any] = field(default_factory=dict, hash=False)
    choices: Sequence[str] = field(default=(), repr=False, kw_only=True)
    ending: str = field(default="", repr=False, kw_only=True)
    first_token: bool = field(default=False, repr=False, kw_only=True)
    history: Sequence[Turn] = field(default=(), repr=False, kw_only=True)
    is_chat: bool = field(default=False, repr=False, kw_only=True)
    tools: Sequence[Tool] = field(default=(), repr=False, hash=False, kw_only=True)
    join: str | None = field(default=None, repr=False, kw_only=True)
    paired_with: str | None = field(default=None, repr=False, compare=False, kw_only=True)
    word_sets: tuple[WordSet, ...] = field(default=(), repr=False, init=False)
    # Set by `multiple_choice`: the wording, and a hash of the question that does not depend on it.
    template: Template | None = field(default=None, repr=False, compare=False, kw_only=True)
    # Set by `read_prompts`: the name of the file or dataset.
    data: str = field(default="", repr=False, compare=False, kw_only=True)
    # Set by `compact`: the choices are word options, which are scored whole if one has several tokens.
    is_compact: bool = field(default=False, repr=False, compare=False, kw_only=True)
    _content: str | None = field(default=None, repr=False, compare=False, init=False)
    _parent: str | None = field(default=None, repr=False, compare=False, init=False)
    _parents_input: str | None = field(default=None, repr=False, compare=False, init=False)

    def __post_init__(self) -> None:
        if self.id is not None:
            self._set(id=str(self.id))
        if not isinstance(self.text, str):
            raise TrajectoryError(f"A prompt's text must be a string, not {type(self.text).__name__}.")
        if self.options is None or not all(hasattr(own, "items") for own in (self.spans, self.meta)):
            raise TrajectoryError("options= takes a list, and spans= and meta= a dictionary. For none, leave it out.")
        check_flags(first_token=self.first_token, is_chat=self.is_chat)
        self._set(choices=checked_choices(_name(self.id, self.text), self))
        has_empty_context = self.answer_kind == "whole" and not self.text
        if not self.text.strip() and not has_empty_context:
            raise TrajectoryError(f"{self.name} is empty. Give it text or leave it out.")
        self._set(options=checked_options(self.name, self.options))
        self._set(word_sets=self.options.sets if isinstance(self.options, SetNames) else ())
        self._set(history=as_turns(self.history))
        self._set(tools=as_tools(self.name, self.tools))
        self._set(is_chat=bool(self.is_chat or self.history or self.tools))
        check_text("paired_with", self.paired_with)
        if not isinstance(self.paired_with, Paired | None):
            self._set(paired_with=Paired.of(self.paired_with, self.text))
        check_answer(self)
        check_unicode(self)
        self._set(spans=checked_spans(self.name, self.text, self.spans))
        self._set(meta=FrozenDict({str(key): value for key, value in self.meta.items()}))
        if self.is_chat and not self.text[: self._cue_start()].strip():
            raise TrajectoryError(f"{self.name} has an empty last turn of the user. Give it text or leave it out.")

    def __repr__(self) -> str:
        shown = {item.name: getattr(self, item.name) for item in fields(self) if item.repr}
        if self.word_sets:
            shown["options"] = dict(zip(self.options, self.word_sets, strict=True))
        arguments = ", ".join(f"{name}={value!r}" for name, value in (shown | self._optional_fields()).items())
        return f"{type(self).__qualname__}({arguments})"

    def _optional_fields(self) -> dict[str, object]:
        values = {name: getattr(self, name) for name in OPTIONAL_FIELDS}
        return {name: value for name, value in values.items() if value or (name == "join" and value is not None)}

    def _hashed_fields(self) -> list[object]:
        return [*self._optional_fields().items(), *self.word_sets]

    def _content_hash(self) -> str:
        return self._content or digest(self.text, self.options, *self._hashed_fields())

    def _set(self, **values: object) -> "Prompt":
        """Set fields in place and unchecked, which is only for a prompt that was just made or copied."""
        for name, value in values.items():
            object.__setattr__(self, name, value)
        return self

    @property
    def answer_kind(self) -> AnswerKind:
        """What is scored: one token of each option, each whole choice, an open answer, or nothing."""
        if self.choices and not self.first_token:
            return "whole"
        if len(self.options):
            return "token"
        return "none" if self.answer is None else "open"

    @property
    def name(self) -> str:
        """How messages refer to this prompt."""
        return _name(self.id, self.text or next(iter(self.choices), ""))

    @property
    def origin(self) -> str | None:
        """The id of the prompt that the user gave, of which this may be one row."""
        return self._parent or self.id

    def _cue_start(self) -> int:
        """Where the assistant's turn opens: at a ``cue`` span that closes the text, or else at the end."""
        start, end = self.spans.get("cue", (0, 0))
        return int(start) if end == len(self.text) else len(self.text)

    def replace_text(self, old: str, new: str) -> "Prompt":
        """A copy with every `old` in the text replaced by `new`. The spans move, grow and shrink with it.

        Example:
            >>> prompt = tlt.Prompt("John gave the bag to", spans={"giver": "John", "gift": "bag"})
            >>> prompt.replace_text("John", "Elizabeth").spans
            {'giver': (0, 9), 'gift': (19, 22)}
        """
        starts = [match.start() for match in re.finditer(re.escape(old), self.text)]
        if not old or not starts:
            raise TrajectoryError(f"{self.name} does not hold {old!r}, so there is nothing to replace.")

        def moved(name: str, edge: int) -> int:
            if any(start < edge < start + len(old) for start in starts):
                raise TrajectoryError(f"{self.name}: {old!r} crosses an edge of the span {name!r}. Replace less.")
            return edge + (len(new) - len(old)) * sum(start < edge for start in starts)

        spans = {name: (moved(name, start), moved(name, end)) for name, (start, end) in self.spans.items()}
        kept = {name: (start, end) for name, (start, end) in spans.items() if start < end}
        paired = self.paired_with
        if isinstance(paired, Paired):
            paired = Paired.of(paired.replace(old, new), paired.own.replace(old, new))
        return replace(self, text=self.text.replace(old, new), spans=kept, paired_with=paired)

    def insert_text(self, text: str, *, before: str | None = None, span: str | None = None) -> "Prompt":
        """A copy with more text in front of the span `before`, or of everything. `span` names the new text.

        Example:
            >>> hinted = prompts[0].insert_text("Hint: it is B.\\n", before="cue", span="hint")
            >>> list(hinted.spans)[-2:]
            ['hint', 'cue']
        """
        if span in self.spans or not (before is None or before in self.spans):
            raise TrajectoryError(
                f"{self.name} has the spans {listing(self.spans, 12)}. "
                "before= must be one of them, and span= a new name."
            )
        at = 0 if before is None else self.spans[before][0]
        return self._with_inserted(at, text, span, self.spans)

    def _with_inserted(self, at: int, text: str, span: str | None, old_spans: Mapping[str, Any]) -> "Prompt":
        """A copy with `text` in front of the character `at`, as the span `span`."""
        spans = {} if span is None else {span: (at, at + len(text))}
        for name, (start, end) in old_spans.items():
            spans[name] = (start + len(text), end + len(text)) if start >= at else (start, end)
        in_order = dict(sorted(spans.items(), key=lambda item: item[1]))
        longer = self.text[:at] + text + self.text[at:]
        paired = self.paired_with
        if isinstance(paired, Paired) and paired.own == self.text and (place := paired.moved(at)) is not None:
            paired = Paired.of(paired[:place] + text + paired[place:], longer)
        return replace(self, text=longer, spans=in_order, paired_with=paired)

    @classmethod
    def multiple_choice(
        cls,
        question: str,
        choices: Sequence[str],
        answer: str | int | None = None,
        *,
        id: str | None = None,
        meta: Mapping[str, Any] | None = None,
        template: Template | None = None,
        examples: Sequence["Prompt"] = (),
        labels: Sequence[str] | None = None,
        passage: str = "",
        join: str | None = None,
    ) -> "Prompt":
        """Write out a question, with the spans ``instruction``, ``question``, ``option_A`` … and ``cue``.

        Args:
            question: The question alone.
            choices: The options' texts.
            answer: A label, or an index from 0.
            id: See `Prompt`.
            meta: See `Prompt`.
            template: The wording; by default ``Template()``.
            examples: Answered prompts to show first (few-shot). They form the span ``examples``.
            labels: The options' labels; by default A, B, C, …
            passage: Shown before the question, as the span ``passage``.
            join: See `Prompt`.

        Example:
            >>> prompt = tlt.Prompt.multiple_choice("2 + 2?", ["3", "4"], 1)
            >>> prompt.answer, list(prompt.spans)
            ('B', ['instruction', 'question', 'option_A', 'option_B', 'cue'])
        """
        name = _name(id, question)
        if not isinstance(question, str) or not question.strip():
            raise TrajectoryError(f"{name} has an empty question. Give it text or leave it out.")
        if isinstance(choices, str | Mapping | set | frozenset) or any(choice is None for choice in choices):
            raise TrajectoryError(f"{name} has choices {choices!r}. Give a list of the options' texts.")
        if not 2 <= len(choices) <= MAX_OPTIONS:
            raise TrajectoryError(f"{name} has {len(choices)} option(s), but needs from 2 to {MAX_OPTIONS}.")
        labels = letters(len(choices)) if labels is None else tuple(labels)
        if len(labels) != len(choices):
            raise TrajectoryError(f"{name} has {len(choices)} choices but {len(labels)} labels.")
        template = template or Template()
        meta = meta or {}
        texts = [str(choice) for choice in choices]
        shots = [example_text(example) for example in examples]
        listed = dict(zip(labels, texts, strict=True))
        text, spans = template.render(question, listed, shots, meta.get("subject"), passage)
        prompt = cls(text, labels, answer_label(name, answer, labels), id, spans, meta, template=template, join=join)
        return prompt._set(_content=digest(question, texts, *([passage] if passage else [])))

    @classmethod
    def cloze(
        cls,
        context: str,
        choices: Sequence[str],
        answer: str | int | None = None,
        *,
        ending: str = "",
        join: str | None = None,
        id: str | None = None,
        spans: Mapping[str, Any] | None = None,
        meta: Mapping[str, Any] | None = None,
        examples: Sequence["Prompt"] = (),
    ) -> "Prompt":
        """A context whose choices are not shown, but scored whole as its continuations. They are labelled A, B, C, …

        Args:
            context: Fed as it is. Empty for minimal pairs, whose choices are whole sentences.
            choices: The continuations, of any length.
            answer: A label, or an index from 0.
            ending: The text after a blank. The choices then fill the blank unscored, and this is scored.
            join: See `Prompt`. With an ending, it stands on both sides of the blank.
            id: See `Prompt`.
            spans: See `Prompt`.
            meta: See `Prompt`.
            examples: See `with_examples`.

        Example:
            >>> prompt = tlt.Prompt.cloze("Question: Which is a metal?\\nAnswer:", ["tin foil", "oak bark"], 0)
            >>> prompt.options, prompt.answer, prompt.answer_kind
            (('A', 'B'), 'A', 'whole')
        """
        name = _name(id, context)
        texts = choice_texts(name, choices)
        if not 2 <= len(texts) <= MAX_OPTIONS:
            raise TrajectoryError(f"{name} has {len(texts)} choice(s), but needs from 2 to {MAX_OPTIONS}.")
        labels = letters(len(texts))
        label = answer_label(name, answer, labels)
        prompt = cls(context, labels, label, id, spans or {}, meta or {}, choices=texts, ending=ending, join=join)
        return prompt.with_examples(examples)

    @classmethod
    def chat(
        cls,
        messages: Sequence[Message],
        options: Options = (),
        answer: str | int | None = None,
        *,
        choices: Sequence[str] = (),
        opening: str = "",
        join: str | None = None,
        tools: Sequence[Tool] = (),
        id: str | None = None,
        spans: Mapping[str, Any] | None = None,
        meta: Mapping[str, Any] | None = None,
        examples: Sequence["Prompt"] = (),
    ) -> "Prompt":
        """A conversation, read where the assistant writes next. `text` is the user's last turn and the opening.

        Args:
            messages: Each ``{"role": …, "content": …}`` or a pair. A last one of the assistant is the opening.
            options: Labels, words or sets of words. See `Prompt`.
            answer: A label or an index from 0; with neither options nor choices, the text of an open answer.
            choices: In place of options, texts that are scored whole, as in `cloze`.
            opening: What the assistant has written so far. It is the span ``cue``.
            join: See `Prompt`.
            tools: See `Prompt`.
            id: See `Prompt`.
            spans: Parts of the user's last turn. By default all of it is the span ``question``.
            meta: See `Prompt`.
            examples: Answered prompts, shown as earlier turns.

        Example:
            >>> turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Is ice cold?"}]
            >>> prompt = tlt.Prompt.chat(turns, ["yes", "no"], "yes", opening="I say")
            >>> prompt.history, prompt.text
            ((('system', 'Be brief.'),), 'Is ice cold?\\nI say')
        """
        turns = list(as_turns(messages))
        if turns and turns[-1][0] == "assistant" and not opening:
            _, opening = turns.pop()
        if not turns or turns[-1][0] != "user":
            raise TrajectoryError(
                f"The messages have the roles {listing(role for role, _ in turns)}. "
                "End them with the user's turn, and then at most one opening of the assistant's."
            )
        _, message = turns.pop()
        name = _name(id, message)
        if not isinstance(opening, str):
            raise TrajectoryError(f"{name} has opening={opening!r}. Give the text that opens the assistant's turn.")
        texts = choice_texts(name, choices)
        if texts and len(options):
            raise TrajectoryError(f"{name} has options and choices. Give options for one token, or choices for texts.")
        labels = letters(len(texts)) if texts else checked_options(name, options)
        label = answer_label(name, answer, labels)
        turn = cls(message + "\n" if opening else message, id=id, spans=spans or {})
        placed = dict(turn.spans or {"question": (0, len(turn.text))})
        if opening:
            placed["cue"] = (len(turn.text), len(turn.text) + len(opening))
        prompt = cls(turn.text + opening, labels, label, id, placed, meta or {}, choices=texts, is_chat=True)
        return replace(prompt, history=turns, tools=tools, join=join).with_examples(examples, as_turns=True)

    def compact(self) -> "Prompt":
        """This prompt with the labels A, B, C, …, and its option words in `choices`, scored as before.

        A run has a column for every label of any prompt. Where each prompt has words of its own, this form
        keeps the run's size linear in the prompts. A run with more than a hundred labels takes it by itself.

        Example:
            >>> prompt = tlt.Prompt("John gave the bag to", ["John", "Mary"], "Mary").compact()
            >>> prompt.options, prompt.choices, prompt.answer
            (('A', 'B'), ('John', 'Mary'), 'B')
        """
        if self.choices:
            return self
        if not self.options:
            raise TrajectoryError(f"{self.name} has no options, so it has no compact form and needs none.")
        labels = letters(len(self.options))
        label = self.answer and labels[self.options.index(self.answer)]
        options = SetNames.of(labels, self.word_sets) if self.word_sets else labels
        prompt = replace(self, options=options, answer=label, choices=self.options, first_token=True, is_compact=True)
        return prompt._set(_content=self._content_hash())

    def with_examples(self, examples: Sequence["Prompt"], *, as_turns: bool = False) -> "Prompt":
        """A copy that first shows these prompts with their answers (few-shot).

        Args:
            examples: Answered prompts of any kind. They form the span ``examples``, behind any ``instruction``.
            as_turns: Shows each as a turn of the user and one of the assistant, and so makes a conversation.

        Example:
            >>> solved = tlt.Prompt("The opposite of hot is", answer="cold")
            >>> tlt.Prompt("The opposite of up is", answer="down").with_examples([solved]).text
            'The opposite of hot is cold\\n\\nThe opposite of up is'
        """
        check_flags(as_turns=as_turns)
        if not isinstance(examples, Sequence) or not all(isinstance(example, Prompt) for example in examples):
            raise TrajectoryError(f"{self.name}: examples must be a list of prompts. read_prompts makes them.")
        if not examples:
            return self
        return after_examples(self, examples, as_turns)._set(_content=self._content_hash())


def _name(id: object, text: object) -> str:
    return f"Prompt {id if id is not None else str(text)[:40]!r}"


def without_answer(prompt: Prompt) -> Prompt:
    """The prompt with nothing to score: no options, choices or answer."""
    return replace(prompt, options=(), answer=None, choices=(), ending="", first_token=False, join=None)


def input_hash(prompt: Prompt) -> str:
    """A hash of the text, the turns and the choices in any order. A position or a cut has that of its parent."""
    choices = () if prompt.is_compact else prompt.choices
    return prompt._parents_input or digest(prompt.text, prompt.history, sorted(choices))


def prompt_hash(prompt: Prompt) -> str:
    """A hash of all in a prompt that affects its numbers."""
    return digest(prompt.text, prompt.options, prompt.answer, prompt.spans, *prompt._hashed_fields())
