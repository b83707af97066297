"""The report, in a real browser, at the widths of a laptop and of a phone."""

import re
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

import tl_trajectory as tlt

HOSTILE = "</script><img src=x onerror=document.title='broken'> {{7*7}} <!-- <b>"


@pytest.fixture(scope="module")
def study(model, tmp_path_factory):
    """Worked examples come before each question, and one prompt is hostile and has span effects."""
    examples = [tlt.Prompt.multiple_choice("Is a worked example?", ["yes", "no"], 0, template=tlt.Template(""))]
    prompts = tlt.sample_prompts(template=tlt.Template("Pick one."), examples=examples, shots=1)
    odd = tlt.Prompt(HOSTILE, ["<b>", "yes"], "yes", HOSTILE, {"s": "{{7*7}}"}, {"subject": HOSTILE})
    run = tlt.trace(model, [*prompts, odd], option_tokens={"<b>": 9})
    effects = tlt.span_effects(model, [odd], option_tokens={"<b>": 9})
    return run, tlt.report(run, tmp_path_factory.mktemp("report") / "report.html", effects=effects).path.as_uri()


def selected(page):
    return int(page.get_attribute("#rows [aria-pressed=true]", "data-index"))


def test_filters_and_orders(page, study):
    run, address = study
    page.goto(address)
    assert page.inner_text("#count") == "129 of 129 prompts" and "of the probability" in page.inner_text(".warning")
    assert page.evaluate("[...document.images].map(i => i.naturalWidth > 0)") == [True] * 8
    page.select_option("[data-field=subject]", "physics")
    page.select_option("[data-field=regime]", "stable_wrong")
    wanted = run.sel(prompt=(run.subject == "physics") & (tlt.regimes(run) == "stable_wrong"))
    assert page.locator("#rows button").count() == wanted.sizes["prompt"] > 1
    page.select_option("#sort", "most fragile first")
    order = tlt.stability(wanted).to_dataframe().sort_values(["tail_flips", "tail_boundary"], ascending=[False, True])
    page.locator("#rows button").last.click()
    last = run.sel(prompt=order.index[-1])
    assert page.text_content("#before") + page.text_content("#text") == last.text.item()
    assert page.evaluate("document.getElementById('terms').data.at(-1).y") == last.margin.values.round(3).tolist()


def test_a_link_reopens_the_prompt_the_filters_and_the_order(page, study):
    page.goto(study[1])
    page.select_option("[data-field=subject]", "biology")
    page.select_option("#sort", "most settled first")
    page.fill("#search", "question")
    page.locator("#rows button").nth(20).click()
    link, index, rows = page.url, selected(page), page.inner_text("#rows")
    page.goto("about:blank")
    page.goto(link)
    assert (selected(page), page.inner_text("#rows"), page.input_value("#search")) == (index, rows, "question")
    page.goto(f"{study[1]}#prompt={study[0].prompt.values[120]}")  # beyond the first page of rows
    page.wait_for_selector("#rows [data-index='120'][aria-pressed=true]")


def test_the_list_returns_to_its_top_and_follows_the_arrow_keys(page, study):
    page.goto(study[1])
    for change in (("#sort", "most fragile first"), ("[data-field=regime]", "stable_wrong")):
        page.locator("#rows button").nth(40).click()
        assert page.evaluate("document.getElementById('list').scrollTop") > 0
        page.select_option(*change)
        assert page.evaluate("document.getElementById('list').scrollTop") == 0
    listed = page.eval_on_selector_all("#rows button", "rows => rows.map(row => Number(row.dataset.index))")
    page.locator("#rows button").first.click()
    for key in ("ArrowUp", "ArrowDown", "ArrowDown", "ArrowDown", "ArrowUp"):
        page.keyboard.press(key)
    assert selected(page) == listed[2]


def test_rows_show_the_question_and_search_matches_all_words(page, study):
    run, address = study
    page.goto(address)
    rows = page.locator("#rows button > span").all_text_contents()
    assert len(set(rows)) == 100 and not any("Pick one" in text or "worked" in text for text in rows)
    assert page.text_content("#text").startswith("Question: ") and "worked" not in page.text_content("#text")
    page.fill("#search", "  PLANT  which ")
    wanted = sum("plant" in text.lower() and "which" in text.lower() for text in run.text.values)
    assert page.locator("#rows button").count() == wanted > 0


def test_span_effects_can_be_found_and_text_stays_text(page, study):
    page.goto(study[1])
    page.select_option("[data-field='span effects']", "measured")
    assert page.inner_text("#count") == "1 of 129 prompts" and "removing each span" in page.inner_text("#effects")
    assert page.text_content("#text") == HOSTILE and page.title() != "broken"
    assert page.locator("#scores .legendtext").first.text_content() == "<b>"


def test_the_charts_share_their_layer_axis_and_let_a_swipe_scroll(page, study):
    page.goto(study[1])
    ticks = [
        page.eval_on_selector_all(
            f"#{chart} .xtick text", "all => all.map(t => [t.textContent, t.getBoundingClientRect().x])"
        )
        for chart in ("scores", "terms")
    ]
    assert ticks[0] == ticks[1] and [text for text, _ in ticks[0]] == ["0", "1", "2", "3"]
    page.locator("#terms").evaluate("chart => chart.scrollIntoView({block: 'center'})")
    box, before = page.locator("#terms").bounding_box(), page.evaluate("scrollY")
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    if page.viewport_size["width"] < 500:
        device = page.context.new_cdp_session(page)
        for kind, rise in (("touchStart", 0), *(("touchMove", 20 * step) for step in range(1, 8))):
            device.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y - rise}]})
        device.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    else:
        page.mouse.move(x, y)
        page.mouse.wheel(0, 140)
    page.wait_for_function(f"() => scrollY > {before} + 50", timeout=5000)


def test_inline_and_without_options(page, model):
    page.set_content(
        '<meta name="viewport" content="width=device-width">'
        + tlt.report(tlt.trace(model, ["one", HOSTILE]))._repr_html_()
    )
    assert page.frame_locator("iframe").locator("#count").inner_text() == "2 of 2 prompts"


@pytest.fixture(scope="module")
def kinds(model, questions, tmp_path_factory):
    facts = [tlt.Prompt("Who is\n", answer="Mary"), tlt.Prompt("the cat", answer="John")]
    plain = tlt.trace(model, questions, keep=())
    grid = tlt.patch_sweep(model, questions, "attention", sources="zeros", over="head")
    arguments = {
        "open": (tlt.trace(model, facts, keep="vocabulary"), {}),
        "whole": (tlt.trace(model, tlt.Prompt.cloze("Which?", ["tin foil", "oak bark"], 0), keep=()), {}),
        "steps": (tlt.trace_steps(model, questions[:2], ["One. Two.", "Three."]), {}),
        "conditions": (
            {"plain": plain, "<skip>": tlt.trace(model, questions, edits=tlt.SkipBlocks([1]))},
            {"results": grid},
        ),
        "map": (grid, {}),
    }
    folder = tmp_path_factory.mktemp("kinds")
    return {
        name: tlt.report(result, folder / f"{name}.html", **more).path.as_uri()
        for name, (result, more) in arguments.items()
    }


def test_every_kind_of_result_is_shown(page, kinds):
    def legend(chart):
        return page.locator(f"#{chart} .legendtext").all_text_contents()

    page.goto(kinds["open"])
    assert "rank" in legend("scores")[0] and page.locator("#top tr").count() == 4
    assert all(re.fullmatch(r"\S+ \d+%", cell) for cell in page.locator("#top td").all_text_contents())
    page.goto(kinds["whole"])
    assert legend("scores") == ["A. tin foil (answer)", "B. oak bark"] and "whole text" in page.inner_text(
        "#findings .terms"
    )
    assert page.locator("#choices li").all_text_contents() == ["A. tin foil (answer)", "B. oak bark"]
    page.goto(kinds["steps"])
    assert page.locator("#rows button > span").all_text_contents()[1:3] == ["… One.", "… Two."]
    assert page.inner_text("#count") == "5 of 5 cuts"
    assert np.shape(page.evaluate("document.getElementById('chain').data[0].z")) == (3, 4)
    page.goto(kinds["conditions"])
    assert legend("terms")[-2:] == ["plain", "<skip>"] and "From plain to <skip>" in page.inner_text("#findings")
    assert page.locator("img[alt='Patching map']").count() == 1
    page.goto(kinds["map"])
    assert page.locator("img[alt='Patching map']").count() == 1 and page.locator("#explorer").count() == 0


def test_the_findings_come_first_and_are_the_runs_numbers(run, tmp_path):
    report = tlt.report(run, tmp_path / "report.html", by="subject", max_prompts=10)
    text = " ".join(report.html.split())
    wanted = [
        "model-written sample",
        f"right on {float(run.correct.mean()):.0%}",
        "not clearly above chance",
        "at least 0.3",
        "the last 2 layers",
        "<th>llama, physics",
        "sample of 10 of the 40 prompts",
    ]
    assert all(text.index(first) < text.index(second) for first, second in pairwise(wanted))
    with pytest.raises(tlt.TrajectoryError, match="exists"):
        tlt.report(run, report.path)


def test_a_report_takes_arrays_and_named_results_of_any_kind(model, questions, run):
    grids = {part: tlt.patch_sweep(model, questions, part, sources="zeros", over=None) for part in ("attention", "mlp")}
    page = tlt.report(grids).html
    assert page.count('alt="Patching map"') == 1 and "<td>attention, 0</td>" in page and "<td>mlp, 0</td>" in page
    page = tlt.report(grids["mlp"], results=tlt.decompose(run, "net")).html
    assert (
        re.findall("<h2>(.*)</h2>", page) == ["Findings", "Patching MLP, by layer, with zeros", "Terms"]
        and 'alt="What moves the margin"' in page
    )
    for wrong, message in ((grids | {"run": run}, "one kind"), ("run.nc", "Expected a result")):
        with pytest.raises(tlt.TrajectoryError, match=message):
            tlt.report(wrong)


def test_the_findings_of_a_chain_are_of_its_two_ends(model, questions):
    steps = tlt.trace_steps(model, questions, ["One. Two."] * 6)
    steps["correct"] = (steps.step == 2) & (steps.parent != "q0")
    text = " ".join(tlt.report(steps).html.split())
    assert re.search(r"right on 0% \[.*?\] of the prompts with no reasoning, and on 83% \[.*?\] with the whole", text)


def test_the_findings_tell_where_correct_answers_form():
    margins = {"early": [-1, 1, 1, 1], "late": [-1, -1, -1, 1], "never": [-1, -1, -1, -1]}
    rows = [(name, layer, margin, 0, 0) for name, path in margins.items() for layer, margin in enumerate(path)]
    run = tlt.from_table(pd.DataFrame(rows, columns=["prompt", "layer", "margin", "attention", "mlp"]))
    text = " ".join(tlt.report(run).html.split())
    assert "leads at the end in 2 of the 3 prompts" in text and "typically commits at layer 2," in text


def test_the_cautions_name_a_skipped_tail(model, questions):
    for block, is_told in ((1, False), (3, True)):
        skipped = tlt.trace(model, questions, edits=tlt.SkipBlocks([block]), keep=())
        assert (f"Block {block} of the tail is skipped" in tlt.report(skipped).html) == is_told
    page = tlt.report({"plain": tlt.trace(model, questions, keep=()), "pruned": skipped}).html
    assert "<li>pruned: Block 3 of the tail" in page and page.count("<li>The plain lens reads") == 1


def test_a_legend_of_long_choices_is_whole(page, model, tmp_path):
    choices = ["the cat is the sum of all", "what is the sum of all", "who is the cat of Mary", "is Mary John or both"]
    run = tlt.trace(model, tlt.Prompt.cloze("Which?", choices, 0), keep=())
    page.goto(tlt.report(run, tmp_path / "report.html").path.as_uri())
    top = page.locator("#scores").bounding_box()["y"]
    entries = page.locator("#scores .legendtext").all()
    assert len(entries) == 4 and all(entry.bounding_box()["y"] >= top for entry in entries)
