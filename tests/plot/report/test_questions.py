"""The questions that a reader asks next, in a real browser."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import tl_trajectory as tlt

pytestmark = pytest.mark.filterwarnings("ignore")
HOSTILE = "</script><img src=x onerror=document.title='broken'>"
PAIRS = [tlt.Prompt(f"{word} is the c", ["A", "B"], "A", word) for word in ("Mary", "John", "yes", "no", HOSTILE)]
SOURCES = [prompt.replace_text("the c", "the y") for prompt in PAIRS]


@pytest.fixture(scope="module")
def grid(model, prompts):
    return tlt.patch_sweep(model, prompts[:16], "attention", sources="zeros", over="head", positions="decision")


def shown_numbers(page, selector):
    return [float(text) for text in re.findall(r"[+-]\d[\d.e-]*", " ".join(page.locator(selector).all_inner_texts()))]


def drivers(page):
    return page.locator(".drivers .note").all_inner_texts()


def test_a_cell_of_a_map_leads_to_its_prompts(page, published, grid):
    page.goto(published("map", lambda: grid))
    assert "supports the answer" in page.inner_text(".findings")
    page.click("[data-cell='head 2.1']")
    cell = grid.sel(layer=2, head=1)
    wanted = [float(cell[f"mean_shift{end}"]) for end in ("", "_low", "_high")]
    assert shown_numbers(page, ".value") == pytest.approx(wanted, rel=0.05)
    ranked = cell["shift"].to_series().sort_values(ascending=bool(cell.mean_shift < 0))
    assert drivers(page) == [*ranked.index[:10], *ranked.index[-3:]]
    assert page.locator(".read").first.text_content() == grid.text.sel(prompt=ranked.index[0]).item()
    link = page.url
    page.goto("about:blank")
    page.goto(link)
    assert page.inner_text(".value").startswith("head 2.1") and page.get_attribute(".chosen", "title") == "head 2.1"
    page.goto(link.replace("2.1", "9.9"))
    assert "is not on this page" in page.locator(".chooser .warning").inner_text()


def test_a_prompt_of_a_cell_opens_in_the_explorer(page, published, run, grid):
    page.goto(published("both", lambda: run, results=grid))
    id = drivers(page)[1]
    page.locator(".drivers button").nth(1).click()
    assert page.inner_text("#facts").startswith(f"id: {id} ")


def test_a_neuron_leads_to_its_prompts(page, published, model, monkeypatch):
    monkeypatch.setattr("tl_trajectory.plot.report.choosers.MOST_COLUMNS", 8)
    neurons = tlt.patch_sweep(model, PAIRS, "mlp", sources=SOURCES, over="neuron", method="gradient", audit=0)
    page.goto(published("neurons", lambda: neurons))
    layer, neuron = tlt.summary(neurons).index[4]
    page.select_option(".chooser select", f"neuron {layer}.{neuron}")
    wanted = neurons["shift"].sel(layer=layer, neuron=neuron, prompt=drivers(page))
    assert shown_numbers(page, ".drivers td:first-child") == pytest.approx(wanted.values, rel=0.05)
    assert HOSTILE in drivers(page) and page.title() != "broken" and "100 of 192" in page.inner_text(".chooser")


def test_an_edge_of_a_circuit_leads_to_its_prompts(page, published, model):
    found = tlt.find_circuit(
        model, PAIRS, sources=SOURCES, size=12, method="ranked", metric="kl", test=(PAIRS, SOURCES)
    )
    page.goto(published("circuit", lambda: found))
    assert set(page.eval_on_selector_all("path", "all => all.map(path => path.dataset.cell)")) == set(
        found.edge.values[found.kept]
    )
    edge = found.kept_edge.values[3]
    page.locator(f"[data-cell='{edge}']").dispatch_event("click")
    assert shown_numbers(page, ".value")[0] == pytest.approx(float(found.mean_shift.sel(edge=edge)), rel=0.05)
    wanted = found["shift"].sel(kept_edge=edge, prompt=drivers(page))
    assert shown_numbers(page, ".drivers td:first-child") == pytest.approx(wanted.values, rel=0.05)


def test_steering_shows_its_texts_by_dose(page, published, model):
    direction = tlt.find_direction(model, tlt.sample_prompts("reviews"), label="sentiment")
    options = dict(layers=[1, 2], doses=[-30, 30], max_new_tokens=3, texts=["What is the sum of all?"])
    sweep = tlt.steering_sweep(model, PAIRS[:4], direction, **options)
    page.goto(published("steering", lambda: sweep))
    page.click("[data-cell='layer 2, dose 30']")
    cells = np.reshape(page.locator(".completions td").all_text_contents(), (3, 4))
    assert cells[:, 0].tolist() == ["-30", "0", "30"]
    assert cells[:, 2:].tolist() == sweep.completion.sel(layer=2).T.values.tolist()
    assert page.inner_text("body").count("directions from shuffled labels") == 1


def test_two_conditions_show_which_answers_changed_and_where_they_part(page, published, model, prompts, run):
    edited = tlt.trace(model, prompts, edits=tlt.Steer(np.linspace(-9, 9, 32), [2]), keep=())
    page.goto(published("changed", lambda: {"plain": run, "steered": edited}))
    page.select_option("[data-field=answers]", "changed")
    changed = run.prompt.values[run.prediction != edited.prediction]
    assert 0 < len(changed) < 40 and page.inner_text("#count") == f"{len(changed)} of 40 prompts"
    before, after = (own.sel(prompt=changed[0]) for own in (run, edited))
    assert f"changed: {before.prediction.item()} → {after.prediction.item()}" in page.inner_text("#rows button")
    parting = 2 if before.score[2].argmax() != after.score[2].argmax() else 3
    told = page.inner_text("#conditions")
    assert f"steered: predicts {after.prediction.item()}" in told and f"from plain at layer {parting}" in told
    assert "answers=changed" in page.url


TURNS = [("user", "Who is Mary?"), ("assistant", "A cat."), ("user", "Is she?")]
SPANNED = tlt.Prompt("Mary is no cat of John", ["A", "B"], "A", spans={"denial": "no "})
READ = {
    "chat": (
        tlt.Prompt.chat([{"role": role, "content": text} for role, text in TURNS], ["A", "B"], "A"),
        {"chat": True},
        "<s><user>Who is Mary?</s><assistant>A cat.</s><user>Is she?</s><assistant⟦>⟧",
    ),
    "ending": (tlt.Prompt.cloze("Mary is", ["a", "b"], 0, ending="of all"), {}, "<s>Mary⟦ is⟧ ___ of all"),
    "position": (SPANNED, {"position": 2}, "<s>Mary⟦ is⟧ no cat of John"),
    "deleted": (SPANNED, {"edits": tlt.DeleteSpan("denial")}, "<s>Mary is cat of⟦ John⟧"),
}


@pytest.mark.parametrize("case", READ)
def test_the_box_shows_what_the_model_read(page, published, model, case):
    prompt, options, wanted = READ[case]
    page.goto(published(case, lambda: tlt.trace(model, prompt, keep=(), **options)))
    assert page.text_content("#text") == wanted and page.is_visible("#fed-note")


def test_an_absent_prompt_is_said_to_be_absent(page, published, run):
    page.goto(published("run", lambda: run) + "#prompt=nowhere")
    assert "“nowhere” is not on this page" in page.inner_text("#missing") and not page.is_visible("#detail")
    page.locator("#rows button").first.click()
    assert page.is_visible("#detail") and not page.is_visible("#missing")


def test_a_chain_shows_its_predictions_and_stays_whole(page, published, model, questions):
    steps = tlt.trace_steps(model, questions[::3], ["One. Two. Three."] * 2, keep=())
    steps["prediction"] = steps.prediction.copy(data=np.array([*"DDBB"] * 2, object))
    page.goto(published("chain", lambda: steps, max_prompts=6))
    assert page.inner_text("#count") == "4 of 4 cuts" and "settles after sentence: 2" in page.inner_text("#facts")
    assert page.locator("#chain .ytick text").all_text_contents() == ["0: D", "1: D", "2: B", "3: B"]


def test_each_map_is_named_for_what_it_is(page, published, model, prompts, grid):
    from_sources = tlt.patch_sweep(model, PAIRS, "mlp", sources=SOURCES, over=None)
    page.goto(published("maps", lambda: grid, results=[from_sources, from_sources], by="subject"))
    of_mlps = "Patching MLP, by layer, with a source's activation"
    titles = ["Patching attention, by head, with zeros", f"{of_mlps} (1)", f"{of_mlps} (2)"]
    assert page.locator("h2").all_inner_texts() == ["Findings", *titles]
    subjects = sorted(set(grid.subject.values))
    assert sorted(page.locator("#result1 h3").all_inner_texts()) == subjects and len(subjects) > 1
    table = page.locator("details table.numbers").first.text_content()
    assert all(subject in table for subject in subjects)
    method = page.locator(".method").first.inner_text()
    assert "with zeros" in method and "source" not in method


def test_two_models_are_both_named_and_share_relative_depth(page, published, load, questions):
    def runs():
        return {
            name: tlt.trace(load(name), questions, keep=(), stack="encoder" if name == "t5" else None)
            for name in ("llama", "t5")
        }

    page.goto(published("models", runs))
    assert page.inner_text("h1") == "Trajectories of llama, t5" and "Relative depth" in page.text_content("#terms")
    assert page.evaluate("document.getElementById('terms').data.slice(-2).map(line => line.dx)") == [1 / 4, 1 / 3]


def test_the_list_behaves_as_any_list(page, published, run):
    page.goto(published("run", lambda: run))
    page.locator("#rows button").first.click()
    for key in ["ArrowDown"] * 25 + ["End", "Home", "PageDown"]:
        page.keyboard.press(key)
        box = page.locator(":focus").bounding_box()
        assert -1 <= box["y"] <= 801 - box["height"] and page.get_attribute(":focus", "aria-pressed") == "true"
        assert key != "End" or page.get_attribute(":focus", "data-index") == "39"
    page.keyboard.press("Tab")
    assert page.evaluate("Boolean(document.activeElement.closest('#detail'))")
    page.fill("#search", run.prompt.values[30])
    page.fill("#search", "")
    assert page.get_attribute("#rows [aria-pressed=true]", "data-index") == "30"


def test_a_number_is_rounded_once(page, published):
    table = pd.DataFrame({"prompt": "a", "layer": range(3), "margin": [0, 1, -0.69545], "attention": 0, "mlp": 0})
    page.goto(published("rounded", lambda: tlt.from_table(table)))
    assert "margin -0.70" in page.inner_text("#rows")


def test_japanese_groups_and_several_panels_can_be_read(page, published, model, questions):
    names = ["物理学", "生物学", "歴史"]
    grouped = [replace(prompt, meta={"科目": names[row % 3]}) for row, prompt in enumerate(questions)]
    run = tlt.trace(model, grouped, keep=())
    assert "物理学 (2)" in [text.get_text() for text in tlt.plot.regimes(run, by="科目").get_yticklabels()]
    page.goto(published("japanese", lambda: run, by="科目"))
    pixels_an_inch = page.evaluate("[...document.images].map(image => 130 * image.width / image.naturalWidth)")
    assert min(pixels_an_inch) > 52 and "物理学" in page.inner_text("[data-field=科目]")


def test_an_edit_of_a_sweep_leads_to_its_prompts(page, published, model):
    edits = {HOSTILE: tlt.Ablate("mlp", 1), "$x^$": tlt.Ablate("mlp", 2), "both": tlt.Ablate("mlp", [1, 2])}
    tried = tlt.sweep(model, PAIRS, edits)
    page.goto(published("sweep", lambda: tried))
    assert tlt.summary(tried).index[0] in page.inner_text(".findings") and page.locator("img").count() == 1
    page.select_option(".chooser select", HOSTILE)
    wanted = tried["shift"].sel(edit=HOSTILE, prompt=drivers(page))
    assert shown_numbers(page, ".drivers td:first-child") == pytest.approx(wanted.values, rel=0.05)
    assert page.title() != "broken"
