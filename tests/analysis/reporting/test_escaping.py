"""A user's text stays text in tables and figures."""

import warnings

import matplotlib.pyplot as plt
import pandas as pd
from hypothesis import given, strategies
from markdown_it import MarkdownIt

import tl_trajectory as tlt
from tl_trajectory.analysis.reporting.tables import IntervalTable
from tl_trajectory.plot.labels import drawable


def named(name):
    return IntervalTable({"n": [1]}, pd.Index([name], name="group"))


@given(strategies.text("ab1_*`[]()<>!&;#|\\~$:/東", min_size=1, max_size=12))
def test_a_markdown_cell_renders_as_its_text(name):
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(named(name).markdown())
    _, _, cell, number = (token.children for token in tokens if token.type == "inline")
    assert [(part.type, part.content) for part in (*cell, *number)] == [("text", name), ("text", "1")]


def test_latex_gets_macros_for_signs_and_keeps_other_scripts():
    row = named(r"*\input{x} α ≥ 1 Жук 東京").latex().splitlines()[4]
    assert row == r"{*}\textbackslash{}input\{x\} \ensuremath{\alpha} \ensuremath{\geq} 1 Жук 東京 & 1 \\"


def test_labels_are_drawn_as_they_are_written(run, caplog):
    names = ["東京の質問", "هل هذا صحيح؟", "$5 or $6"]
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # matplotlib warns of each missing glyph
        ax = tlt.plot.margins(dict.fromkeys(names, run))
        ax.figure.draw_without_rendering()
    shown = " ".join(text.get_text() for text in ax.get_legend().get_texts())
    assert all(name.replace("$", r"\$") in shown for name in names) and not caplog.records


def test_the_users_own_font_counts():
    sign = "\U0001d49c"  # which DejaVu Sans lacks
    with plt.rc_context({"font.family": "STIXGeneral"}):
        assert drawable(sign) == sign
    assert drawable("\U0010fffd\u200b") == r"\U0010fffd\u200b"
