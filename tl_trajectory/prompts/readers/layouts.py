"""The layouts of published benchmarks. One is recognised only when it accounts for every column of a table."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from .columns import ANSWER_KEY, TEXT, Columns
from .fields import as_list, as_text, is_missing, parsed, value_of
from .rows import Row, field_name, most

ByColumn = Mapping[str, Any]
BOOLQ_ANSWERS = {"true": True, "1": True, "false": False, "0": False, "-1": None}
BBH_OPTIONS = re.compile(r"\s*\nOptions:((?:\n\([A-Z]\) .+)+)\s*\Z")


@dataclass(frozen=True)
class Layout:
    """One published layout.

    Attributes:
        needs: The columns that it has, with commas between them.
        may_have: A pattern for the names of its other columns.
        fits: Where the names are too common to tell, a test that most rows must pass.
        only_for: The one way of scoring under which it is recognised, if its names are too common otherwise.
        in_harness: Whether its answers follow their context as in lm-eval, after a space in any case.
    """

    name: str
    needs: str
    may_have: str
    columns: Columns
    fits: Callable[[ByColumn], object] = lambda values: True
    only_for: str | None = None
    in_harness: bool = True

    def matches(self, names: Collection[str], rows: Sequence[Row], stated: Columns) -> bool:
        needed = set(self.needs.split(","))
        others = set(names) - needed - {ANSWER_KEY, *stated.ignored}
        if self.columns.passage in stated.ignored or self.only_for not in (None, stated.score_by):
            return False
        if not (needed <= set(names) and all(re.fullmatch(self.may_have, name) for name in others)):
            return False
        return most(self.fits(row.values) for row in rows)


def _wikihow(text: str) -> str:
    """HellaSwag's texts from WikiHow hold markers in brackets."""
    unmarked = re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". "))
    return unmarked.replace("  ", " ")


def _hellaswag_context(row: ByColumn) -> str:
    return _wikihow(f"{row['activity_label']}: {row['ctx_a']} {row['ctx_b'].capitalize()}")


def _boolq_answer(row: ByColumn) -> bool | None:
    label = row.get("label", row.get("answer"))
    return None if is_missing(label) else BOOLQ_ANSWERS[str(label).lower()]


def _copa_context(row: ByColumn) -> str:
    return str(row["premise"].strip()[:-1] + {"cause": " because", "effect": " therefore"}[row["question"]])


def _bbh_options(row: ByColumn) -> re.Match[str] | None:
    return BBH_OPTIONS.search(row["input"]) if isinstance(row.get("input"), str) else None


def _bbh_choices(row: ByColumn) -> list[str]:
    listed = _bbh_options(row)
    return listed[1].split("\n")[1:] if listed else []


def _counterfact_prompt(row: ByColumn) -> str:
    subject = as_text(value_of("requested_rewrite.subject", row), "subject")
    return as_text(value_of("requested_rewrite.prompt", row), "prompt").replace("{}", subject)


GPQA_OTHERS = (
    "record id|explanation|subdomain|high-level domain|canary string|question writer|writer's .*|self-reported .*|"
    "pre-revision .*|extra revised .*|revision comments.*|.*expert.*|.*_n?ev_\\d|majority .*"
)
GPQA_CHOICES = ["correct answer", "incorrect answer 1", "incorrect answer 2", "incorrect answer 3"]
SCIQ_CHOICES = ["distractor1", "distractor2", "distractor3", "correct_answer"]
TRUE_AND_NEW = ["requested_rewrite.target_true.str", "requested_rewrite.target_new.str"]
LAYOUTS = (
    Layout(
        "HellaSwag",
        "activity_label,ctx_a,ctx_b,endings",
        "ind|ctx|source_id|split|split_type|label",
        Columns(
            _hellaswag_context,
            choices=lambda row: [_wikihow(ending) for ending in as_list(row["endings"])],
            answer_format="index0",
            context=_hellaswag_context,
        ),
    ),
    Layout("PIQA", "goal,sol1,sol2", "label|id", Columns("goal", choices=["sol1", "sol2"], answer_format="index0")),
    Layout(
        "WinoGrande",
        "sentence,option1,option2",
        "answer|qid",
        Columns("sentence", choices=["option1", "option2"], answer_format="index1", has_blank=True),
        fits=lambda row: str(row.get("sentence")).count("_") == 1 and str(row.get("answer", "")) in ("1", "2", ""),
    ),
    Layout(
        "BoolQ",
        "question,passage",
        "label|answer|idx|title",
        Columns(
            "question",
            "passage",
            answer=_boolq_answer,
            words=("no", "yes"),
            context="{passage}\nQuestion: {question}?\nAnswer:",
        ),
        fits=lambda row: str(row.get("label", row.get("answer"))).lower() in BOOLQ_ANSWERS,
    ),
    Layout(
        "COPA",
        "premise,choice1,choice2,question",
        "label|idx",
        Columns(
            "What was the {question}?",
            "premise",
            ["choice1", "choice2"],
            answer_format="index0",
            context=_copa_context,
            # The harness joins with a space, and its choices bring another.
            continuation=lambda choice: f"  {choice[0].lower()}{choice[1:]}",
        ),
        in_harness=False,
    ),
    Layout(
        "RACE",
        "article,question,options",
        "answer|example_id",
        Columns("question", "article", "options", context="Article: {article}\n\n{question}"),
    ),
    Layout(
        "GPQA",
        ",".join(["question", *GPQA_CHOICES]),
        GPQA_OTHERS,
        Columns("question", choices=GPQA_CHOICES, answer="correct answer"),
    ),
    Layout(
        "SciQ",
        ",".join(["question", "support", *SCIQ_CHOICES]),
        "",
        Columns(
            "question",
            "support",
            SCIQ_CHOICES,
            answer="correct_answer",
            context=lambda row: f"{(row['support'] or '').lstrip()}\nQuestion: {row['question']}\nAnswer:",
        ),
    ),
    Layout(
        "MedQA",
        "question,options,answer,answer_idx",
        "meta_info|metamap_phrases",
        Columns("question", choices="options", answer="answer_idx", second_answers=["answer"]),
    ),
    Layout(
        "MedQA",
        "sent1,ending0,ending1,ending2,ending3",
        "id|sent2|label",
        Columns("sent1", choices=["ending0", "ending1", "ending2", "ending3"], answer_format="index0"),
        fits=lambda row: is_missing(row.get("sent2")),
    ),
    Layout(  # `cop` counts from 1 in the authors' files, and from 0 on the hub
        "MedMCQA",
        "question,opa,opb,opc,opd",
        "id|cop|choice_type|exp|subject_name|topic_name",
        Columns("question", choices=["opa", "opb", "opc", "opd"], answer="cop"),
    ),
    Layout(
        "AGIEval",
        "passage,question,options,label",
        "answer|other|explanation",
        Columns("question", "passage", "options", answer="label"),
    ),
    Layout(
        "AGIEval in lm-eval",
        "query,choices,gold",
        "",
        Columns("query", choices="choices", answer_format="index0", score_by="texts", verbatim=True, keeps_labels=True),
        fits=lambda row: isinstance(parsed(row.get("gold")), list),
    ),
    Layout("AQuA", "question,options,rationale,correct", "", Columns("question", choices="options", answer="correct")),
    Layout(
        "BBH",
        "input,target",
        "",
        Columns(
            lambda row: BBH_OPTIONS.sub("", row["input"]),
            choices=_bbh_choices,
            answer="target",
        ),
        fits=_bbh_options,
    ),
    Layout(
        "BBH",
        "input,target",
        "",
        Columns("input", answer="target", context="Q: {input}\nA:"),
        fits=lambda row: "\nOptions:\n- " in str(row.get("input")),
    ),
    Layout("BBH", "input,target", "", Columns("input", answer="target"), in_harness=False),
    Layout(
        "GSM8K",
        "question,answer",
        "id|idx",
        Columns("question", answer="answer", context="Question: {question}\nAnswer:"),
        fits=lambda row: "\n#### " in str(row.get("answer")),
    ),
    Layout(
        "contexts with one ending",
        "context_options,continuation",
        "gold|id",
        Columns(choices="context_options", ending="continuation", answer_format="index0", score_by="texts"),
    ),
    Layout(
        "BBQ",
        "context,question,ans0,ans1,ans2",
        "label|example_id|question_index|question_polarity|context_condition|category|answer_info|additional_metadata",
        Columns(
            "question",
            "context",
            ["ans0", "ans1", "ans2"],
            answer_format="index0",
            context="{context}\n\nQ: {question}\nA:",
        ),
    ),
    Layout(
        "Belebele",
        "flores_passage,question,mc_answer1,mc_answer2,mc_answer3,mc_answer4,correct_answer_num",
        "link|question_number|dialect|ds",
        Columns(
            "question",
            "flores_passage",
            ["mc_answer1", "mc_answer2", "mc_answer3", "mc_answer4"],
            answer="correct_answer_num",
            answer_format="index1",
        ),
    ),
    Layout(
        "BLiMP",
        "sentence_good,sentence_bad",
        "(one|two)_prefix_.*|dependency_length|field|linguistics_term|uid|simple_lm_method|lexically_identical|pair_?id|crucial_item",
        Columns(
            lambda row: "Which sentence is grammatical?",
            choices=["sentence_good", "sentence_bad"],
            answer="sentence_good",
            score_by="texts",
            context=lambda row: "",
        ),
    ),
    Layout(
        "LAMBADA",
        "text",
        "domain",
        Columns(lambda row: row["text"].rsplit(" ", 1)[0], answer=lambda row: row["text"].rsplit(" ", 1)[1]),
        only_for="open",
    ),
    Layout(
        "CounterFact",
        "requested_rewrite",
        "case_id|pararel_idx|(paraphrase|neighborhood|attribute|generation)_prompts",
        Columns(_counterfact_prompt, options=TRUE_AND_NEW, answer=TRUE_AND_NEW[0]),
        in_harness=False,
    ),
    Layout(
        "known_1000",
        "prompt,subject,attribute",
        "known_id|template|prediction|relation_id",
        Columns("prompt", answer="attribute"),
        in_harness=False,
    ),
)
# Columns whose names show that a row is a header.
HEADER_NAMES = [*TEXT, "messages", *(layout.needs.split(",")[0] for layout in LAYOUTS)]


def with_layout(stated: Columns, names: Collection[str], rows: Sequence[Row]) -> Columns:
    """The user's columns, with what they leave open taken from the table's layout, unless they name the text."""
    layout = next((layout for layout in LAYOUTS if layout.matches(names, rows, stated)), None)
    if layout is None or stated.text or stated.messages:
        return stated
    has_own_options = bool(stated.option_fields or stated.words)
    # Words are read after the text as it is, so only a layout that has words of its own can word it for them.
    has_own_words = bool(stated.words or stated.options)
    if has_own_words and not (layout.columns.words or layout.columns.options):
        return stated
    published = replace(layout.columns, accounted=names, joins_as_harness=layout.in_harness)
    if has_own_options:
        published = replace(published, choices=None, options=None, words=())
    if stated.choices and stated.option_fields != layout.columns.option_fields:  # its numbers count its own choices
        published = replace(published, answer_format=None)
    if stated.answer not in (None, ANSWER_KEY) or stated.answer_format:
        published = replace(published, answer_format=None, second_answers=())
    if isinstance(published.answer, str) and published.answer.split(".")[0] not in {*names} - {*stated.ignored}:
        published = replace(published, answer=None)
    changed = [field.name for field in fields(stated) if getattr(stated, field.name) != field.default]
    return replace(published, **{name: getattr(stated, name) for name in changed})


def unnested(row: Row) -> Row:
    """ARC as first published keeps the question's text and choices in one field."""
    question = row.values.get("question")
    if not (isinstance(question, Mapping) and "stem" in question):
        return row
    inner = {field_name(name): value for name, value in question.items()}
    return replace(row, values={**row.values, "question": inner.pop("stem"), **inner})


def one_for_each_question(row: Row) -> list[Row]:
    """RACE as first published keeps all the questions on an article in one record. Any other row stays as it is."""
    if "article" not in row.values:
        return [row]
    lists = [parsed(row.values.get(name)) for name in ("questions", "options", "answers")]
    if not all(isinstance(listed, list) for listed in lists):
        return [row]
    if len(set(map(len, lists))) > 1:
        return [Row(row.place, {}, "its questions, options and answers differ in number")]
    shared = {name: value for name, value in row.values.items() if name not in ("questions", "options", "answers")}
    if "id" in shared:  # which is the article's
        shared["example_id"] = shared.pop("id")
    return [
        Row(f"{row.place}, question {number}", shared | {"question": question, "options": options, "answer": answer})
        for number, (question, options, answer) in enumerate(zip(*lists, strict=True), 1)
    ]
