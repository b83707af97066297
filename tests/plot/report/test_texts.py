"""The report lists the texts whose score changed, and shades the sentences of a chain."""

import numpy as np

import tl_trajectory as tlt
from tl_trajectory.analysis.decisions.rollouts import rollout_statistics


def test_changed_texts_stand_together_and_stay_text(page, published, model):
    written = tlt.generate(model, ["One", "Two", "Three"], max_new_tokens=1)

    def scored(*texts):
        own = written.assign(completion=("prompt", np.array(texts, object)))
        return tlt.score_texts(own, refuses=lambda text, prompt: "No" in text)

    plain = scored("Yes.", "<b>Sure</b>", "No.")
    steered = scored("Yes!", "<i>No</i>", "No!")
    for name, make in {
        "texts": lambda: {"plain": plain, "steered": steered},
        "changes": lambda: tlt.compare(plain, steered),
    }.items():
        page.goto(published(name, make))
        assert page.locator(".changes td").all_inner_texts() == ["Two", "<b>Sure</b>", "<i>No</i>", "refuses: 0 → 1"]


def test_a_comparison_says_which_edit_it_is_of(model):
    plain, skipped = (
        tlt.score_texts(tlt.generate(model, "One", max_new_tokens=1, edits=edits), size=lambda text, prompt: len(text))
        for edits in ((), tlt.SkipBlocks([1]))
    )
    opening = tlt.report(tlt.compare(plain, skipped)).html.partition('<section id="result1">')[0]
    assert "What differs: edits" in opening and "SkipBlocks" in opening


def test_sentences_are_shaded_by_their_effect(page, published, model):
    def make():
        prompt = tlt.Prompt("Is it?\nAnswer:", ["yes", "no"], "yes")
        run = tlt.trace_steps(model, prompt, "One. Two. Three.", rollouts=8, max_new_tokens=1)
        shares = np.array([[0, 1], [0, 1], [1, 0], [0.75, 0.25]])[:, None].repeat(8, 1)
        return rollout_statistics(run.assign(rollout_share=run.rollout_share.copy(data=shares)))

    page.goto(published("rollouts", make))
    assert page.locator("#sentences b").all_inner_texts() == ["Two."]
    colors = page.locator("#sentences [title]").evaluate_all("all => all.map((own) => own.style.background)")
    assert colors == ["rgba(213, 94, 0, 0)", "rgba(0, 114, 178, 0.6)", "rgba(213, 94, 0, 0.15)"]
