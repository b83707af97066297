"""The `Prompt`, and the step that gives every prompt of a collection its id."""

import copy
import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NoReturn

from ..errors import TrajectoryError, is_integer, listing, refuse_mapping, warn
from .template import Template, letters

MAX_OPTIONS = 1000


class FrozenDict(dict[str, Any]):
    """A read-only dictionary that, unlike a mapping proxy, can be sent to a worker."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("A Prompt is frozen. Make a changed copy with dataclasses.replace.")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),), vars(self)


class Spans(FrozenDict):
    """Spans that remember the text in which they were placed."""

    text: str | None = None


def digest(*parts: object) -> str:
    """A short hash of JSON-like values that is the same on every machine."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Prompt:
    """A text, and the options whose scores are read at its decision position.

    Attributes:
        text: Fed to the model verbatim.
        options: The labels to read, letters or words; none, or at least two.
        answer: The correct one of `options`, if it is known.
        id: Unique within a run. Without one, a run uses a hash of the content.
        spans: Named, disjoint parts of the text. Give each as ``(start, end)`` in characters, or
            as a piece of the text that occurs once.
        meta: Fields such as subject or language. Each becomes a variable of the run.

    Example:
        >>> prompt = tlt.Prompt("John gave the bag to", ["Mary", "John"], "Mary", spans={"giver": "John"})
        >>> prompt.spans["giver"]
        (0, 4)
    """

    text: str
    options: Sequence[str] = ()
    answer: str | None = None
    id: str | None = None
    spans: Mapping[str, Any] = field(default_factory=dict, hash=False)
    meta: Mapping[str, Any] = field(default_factory=dict, hash=False)
    # Set by `multiple_choice`: the wording, and a hash of the question that does not depend on it.
    template: Template | None = field(default=None, repr=False, compare=False, kw_only=True)
    _content: str | None = field(default=None, repr=False, compare=False, init=False)

    def __post_init__(self) -> None:
        if self.id is not None:
            object.__setattr__(self, "id", str(self.id))
        if not isinstance(self.text, str):
            raise TrajectoryError(f"A prompt's text must be a string, not {type(self.text).__name__}.")
        if not self.text.strip():
            raise TrajectoryError(f"{self.name} is empty. Give it text or leave it out.")
        try:
            self.text.encode()
        except UnicodeEncodeError as error:
            raise TrajectoryError(f"{self.name} has invalid Unicode at character {error.start}.") from None
        object.__setattr__(self, "options", self._checked_options())
        self._warn_of_stale_spans()
        spans = Spans(self._checked_spans())
        spans.text = self.text
        object.__setattr__(self, "spans", spans)
        object.__setattr__(self, "meta", FrozenDict({str(key): value for key, value in self.meta.items()}))

    @property
    def name(self) -> str:
        """How messages refer to this prompt."""
        return f"Prompt {self.id if self.id is not None else self.text[:40]!r}"

    def _checked_options(self) -> tuple[str, ...]:
        refuse_mapping("options", self.options, "a list of labels")
        options = tuple(self.options)
        if isinstance(self.options, str) or not all(isinstance(o, str) and o.strip() for o in options):
            raise TrajectoryError(f"{self.name} has options {self.options!r}. Give a list of non-empty strings.")
        if len(options) == 1 or len(options) > MAX_OPTIONS:
            raise TrajectoryError(f"{self.name} has {len(options)} option(s), but needs from 2 to {MAX_OPTIONS}.")
        if len(set(options)) < len(options):
            raise TrajectoryError(f"{self.name} lists an option twice: {listing(options)}.")
        if self.answer is not None and self.answer not in options:
            raise TrajectoryError(
                f"{self.name} has answer {self.answer!r}, but its options are {listing(options, 12)}. "
                "Correct the answer or add the option."
            )
        return options

    def _warn_of_stale_spans(self) -> None:
        """`dataclasses.replace` with a new text hands on the spans of the old one."""
        old = getattr(self.spans, "text", None)
        if old is None or old == self.text:
            return
        if stale := [name for name, (a, b) in self.spans.items() if old[a:b] != self.text[a:b]]:
            warn(
                f"{self.name} has a new text but the old spans, so {listing(stale)} now hold other characters. "
                "Use replace_text or insert_text, which move the spans, or pass spans= too."
            )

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
        return replace(self, text=self.text.replace(old, new), spans=kept)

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
        spans = {} if span is None else {span: (at, at + len(text))}
        for name, (start, end) in self.spans.items():
            spans[name] = (start + len(text), end + len(text)) if start >= at else (start, end)
        in_order = dict(sorted(spans.items(), key=lambda item: item[1]))
        return replace(self, text=self.text[:at] + text + self.text[at:], spans=in_order)

    def _checked_spans(self) -> dict[str, tuple[int, int]]:
        spans = {}
        for name, span in self.spans.items():
            if isinstance(span, str):
                start = self.text.find(span)
                if start < 0 or self.text.find(span, start + 1) >= 0:
                    raise TrajectoryError(
                        f"{self.name}: span {name!r} is {span!r}, which must occur exactly once. Give (start, end)."
                    )
                span = (start, start + len(span))
            pair = isinstance(span, tuple | list) and len(span) == 2 and all(map(is_integer, span))
            if not (pair and 0 <= span[0] < span[1] <= len(self.text)):
                raise TrajectoryError(
                    f"{self.name}: span {name!r} is {span!r}. "
                    f"Give (start, end) with 0 ≤ start < end ≤ {len(self.text)}."
                )
            spans[str(name)] = (int(span[0]), int(span[1]))
        for (first, a), (second, b) in pairwise(sorted(spans.items(), key=lambda item: item[1])):
            if b[0] < a[1]:
                raise TrajectoryError(
                    f"{self.name}: spans {first!r} {a} and {second!r} {b} overlap. Make them disjoint."
                )
        return spans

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

        Example:
            >>> prompt = tlt.Prompt.multiple_choice("2 + 2?", ["3", "4"], 1)
            >>> prompt.answer, list(prompt.spans)
            ('B', ['instruction', 'question', 'option_A', 'option_B', 'cue'])
        """
        name = f"Prompt {id if id is not None else str(question)[:40]!r}"
        if not isinstance(question, str) or not question.strip():
            raise TrajectoryError(f"{name} has an empty question. Give it text or leave it out.")
        if isinstance(choices, str | Mapping) or any(choice is None for choice in choices):
            raise TrajectoryError(f"{name} has choices {choices!r}. Give a list of the options' texts.")
        if not 2 <= len(choices) <= MAX_OPTIONS:
            raise TrajectoryError(f"{name} has {len(choices)} option(s), but needs from 2 to {MAX_OPTIONS}.")
        labels = letters(len(choices)) if labels is None else tuple(labels)
        if len(labels) != len(choices):
            raise TrajectoryError(f"{name} has {len(choices)} choices but {len(labels)} labels.")
        label: Any = answer
        if is_integer(label):
            if not 0 <= label < len(labels):
                raise TrajectoryError(f"{name} has answer {answer}, but its options count from 0 to {len(labels) - 1}.")
            label = labels[label]
        template, meta, texts = template or Template(), meta or {}, [str(choice) for choice in choices]
        shots = [example._as_example() for example in examples]
        text, spans = template.render(question, dict(zip(labels, texts, strict=True)), shots, meta.get("subject"))
        prompt = cls(text, labels, label, id, spans, meta, template=template)
        object.__setattr__(prompt, "_content", digest(question, texts))
        return prompt

    def _as_example(self) -> str:
        if self.answer is None:
            raise TrajectoryError(f"{self.name} has no answer, so it cannot be a few-shot example.")
        return f"{self.text[self.spans.get('question', (0,))[0] :]} {self.answer}"


Prompts = Prompt | str | Iterable[Prompt | str]


def as_prompts(prompts: Prompts) -> list[Prompt]:
    """Turn strings into prompts, and give each prompt without an id a unique one from its content."""
    if isinstance(prompts, Mapping) or hasattr(prompts, "columns") or not isinstance(prompts, Prompt | Iterable):
        raise TrajectoryError(f"Expected prompts or strings, not a {type(prompts).__name__}. Use read_prompts on it.")
    items = [prompts] if isinstance(prompts, Prompt | str) else list(prompts)
    if not items:
        raise TrajectoryError("There are no prompts. Give at least one.")
    result = []
    seen: Counter[str] = Counter()
    for index, item in enumerate(items):
        try:
            prompt = item if isinstance(item, Prompt) else Prompt(item)
        except TrajectoryError as error:
            raise TrajectoryError(f"Item {index}: {error}") from None
        if prompt.id is None:
            content = (prompt._content or digest(prompt.text, prompt.options))[:12]
            seen[content] += 1
            prompt = copy.copy(prompt)
            object.__setattr__(prompt, "id", content if seen[content] == 1 else f"{content}-{seen[content]}")
        result.append(prompt)
    if repeated := [id for id, n in Counter(prompt.id for prompt in result).items() if n > 1]:
        raise TrajectoryError(f"Prompt ids must be unique, but these repeat: {listing(repeated)}.")
    return result


def prompt_hash(prompt: Prompt) -> str:
    """A hash of all in a prompt that affects its numbers."""
    return digest(prompt.text, prompt.options, prompt.answer, prompt.spans)
