"""A reader who lacks the manual, at a laptop and on a phone."""

import base64
import io
import re

import matplotlib.pyplot as plt
import numpy as np
import pytest

import tl_trajectory as tlt

pytestmark = pytest.mark.filterwarnings("ignore")
CIRCUIT = "#result3"


@pytest.fixture
def long(published, studied):
    """A run, a map of heads and a circuit."""
    return published("long", lambda: studied["run"], results=[studied["heads"], studied["circuit"]])


@pytest.fixture
def inside(published, studied):
    return published("inside", lambda: studied["neurons"], results=[studied["steering"]])


def is_in_view(page, selector):
    box = page.locator(selector).first.bounding_box()
    return -1 <= box["y"] < 760 and box["x"] + box["width"] > 0 and box["x"] < page.viewport_size["width"]


def await_view(page, selector):
    page.wait_for_function(
        "selector => Math.abs(document.querySelector(selector).getBoundingClientRect().top - 380) < 382", arg=selector
    )


def shown_prompt(page):
    return page.inner_text("#facts").split()[1]


def test_back_returns_to_the_cell_and_links_land_on_the_last_choice(page, long):
    page.goto(long)
    page.click("[data-cell='head 2.1']")
    opener = page.locator(".drivers button").nth(2)
    id = opener.inner_text()
    opener.press("Enter")
    assert shown_prompt(page) == id and is_in_view(page, "#facts")
    assert page.evaluate("Boolean(document.activeElement.closest('#explorer'))")
    page.go_back()
    await_view(page, ".chooser")
    assert page.locator(".value").first.inner_text().startswith("head 2.1")
    page.go_forward()
    await_view(page, "#facts")
    page.locator("#rows button").nth(5).click()
    page.go_back()
    page.wait_for_function("id => document.getElementById('facts').textContent.startsWith(`id: ${id} `)", arg=id)
    page.click("[data-cell='head 1.0']")
    link = page.url
    page.goto("about:blank")
    page.goto(link)
    assert "prompt=" in link and is_in_view(page, ".chosen") and page.get_attribute(".chosen", "title") == "head 1.0"
    page.goto(f"{long}#search=nothing+has+this&prompt=p17")
    await_view(page, "#facts")
    assert shown_prompt(page) == "p17" and page.input_value("#search") == ""


def test_a_long_page_opens_with_all_findings_and_its_contents(page, long):
    page.goto(long)
    run, heads, circuit = page.locator("#findings .findings").all_inner_texts()
    assert "is right on" in run and "head 2.1" in heads and "On 6 held-out prompts, the circuit keeps" in circuit
    assert is_in_view(page, "nav") and page.locator("nav a").all_inner_texts() == [
        *page.locator("h2").all_inner_texts(),
        "Provenance",
    ]
    page.click("nav a:text-is('Circuit')")
    assert is_in_view(page, f"{CIRCUIT} h2")
    page.go_back()
    await_view(page, "nav")

    sentences = re.findall(r"\S+ \[.*?\]", f"{run} {heads} {circuit}")
    rows = {row.split("|")[1]: row for row in cited_rows(page)}
    assert len(sentences) > 8 and all(re.search(r"\|\d+ .*prompts\|.*corrected", rows[own]) for own in sentences)

    text = page.locator("h1, nav, section").all_text_contents()
    assert not re.search(r"a\d+\.(h|kv)\d|\bm\d|<[qkv]>", " ".join(text)) and "head 0.1 → " in " ".join(text)
    terms = " ".join(page.locator("dfn").all_text_contents())
    assert all(terms.count(term) == 1 for term in ("margin", "edge", "L.N", "label_tie", "drift_r2"))
    assert "edge" in page.locator("#findings .terms").last.inner_text()


def cited_rows(page):
    return page.eval_on_selector_all(
        ".cited tr", "rows => rows.map(row => [...row.cells].map(cell => cell.textContent).join('|'))"
    )


def test_a_head_has_one_value_and_one_colour_and_all_is_within_reach(page, long, studied):
    page.goto(long)
    assert "works against the answer most: head 2.1, +1.29" in page.inner_text("#findings")
    page.click("[data-cell='head 2.1']")
    assert re.match(r"head 2.1: mean shift \+1.29.*works against", page.text_content(".chooser > :last-child"))
    red, _, blue, *_ = re.findall(r"[\d.]+", page.locator("td.chosen").evaluate("cell => cell.style.background"))
    assert float(red) > float(blue)
    # The figure on the page is that of the shift, in which the same head is red.
    ax = tlt.plot.patch_map(studied["heads"], "mean_shift")
    ax.figure.savefig(drawn := io.BytesIO(), dpi=130)
    source = page.get_attribute("img[alt='Patching map']", "src").partition(",")[2]
    assert np.array_equal(*(plt.imread(io.BytesIO(own)) for own in (drawn.getvalue(), base64.b64decode(source))))
    for value in ("mean_shift", "recovery"):
        image = tlt.plot.patch_map(studied["heads"], value).images[0]
        red, _, blue, _ = image.to_rgba(image.get_array())[2, 1]
        assert red > blue

    heights = page.eval_on_selector_all(
        "a, .chooser button, select, summary", "all => all.map(own => own.offsetHeight)"
    )
    assert min(filter(None, heights)) >= (44 if page.viewport_size["width"] < 500 else 24)
    menu = page.locator(f"{CIRCUIT} select")
    for name in [name for name in menu.locator("option").all_inner_texts() if "logits" in name or "input" in name][:6]:
        menu.select_option(name)
        menu.evaluate("menu => menu.scrollIntoView()")
        assert is_in_view(page, "path.chosen")


def test_no_edge_passes_behind_a_node(page, long):
    page.goto(long)
    n_boxes_met = page.evaluate(
        """() => {
          const boxes = [...document.querySelectorAll(".chooser rect")].map((box) => box.getBBox());
          return [...document.querySelectorAll(".chooser path")].map((path) => {
            const points = path.getAttribute("d").slice(1).split(" ").map((point) => point.split(",").map(Number));
            const holds = (box, [x, y]) => x > box.x && x < box.x + box.width && y > box.y && y < box.y + box.height;
            return boxes.filter((box) => points.some((point) => holds(box, point))).length;
          });
        }"""
    )
    assert n_boxes_met == [2] * 100


def test_neurons_are_named_on_both_sides_and_steering_says_what_was_done(page, inside, studied):
    page.goto(inside)
    neurons, steering = page.locator("#findings .findings").all_inner_texts()
    confirmed = tlt.summary(studied["neurons"]).confirmed_shift
    assert f"supports the answer most: neuron 3.5, estimated confirmed shift {confirmed[3, 5]:+.2f}" in neurons
    assert "against the answer most: neuron 0.1, " in neurons and "(estimated mean shift -1.00" in neurons
    assert "18 held-out prompts" in neurons and "luck" not in neurons

    method = page.locator(".method").last.inner_text()
    assert all(words in method for words in ("sentiment “positive”", "A dose is", "more than 50 cannot be the best"))
    shift = re.search(r"of 4 held-out prompts by (\S+ \[.*?\])", steering)[1]
    assert f"confirmed shift {shift}, of 4 held-out prompts" in page.inner_text("#result2 .value")
    assert "mean shift of all 8 prompts" in page.inner_text("#result2 .chooser")
    assert page.locator("#result2 details tr").count() == 1 + 2 * 9
    assert f"{float(studied['steering'].best_shift):.3f}" in page.text_content("#result2 details")


def test_two_conditions_say_where_they_part(page, published, studied):
    page.goto(published("parting", lambda: {"plain": studied["run"], "steered": studied["steered"]}))
    opening = page.inner_text("#findings")
    assert "the margins part at layer 2" in opening and "parting layer: the first at which" in opening
    assert page.locator("img[alt='Where the runs part']").count() == 1
    page.select_option("[data-field=answers]", "changed")
    layer = int(re.search(r"parts at layer (\d)", page.inner_text("#rows button"))[1])
    assert page.evaluate("document.getElementById('terms').layout.shapes.map(line => line.x0)") == [layer]
    assert "never again have the same leading option" in " ".join(page.inner_text("#prompts").split())


def test_crowded_figures_stay_legible(model, studied):
    lines, _ = tlt.plot.margins({f"run {n}": studied["run"] for n in range(20)}).get_legend_handles_labels()
    assert len({line.get_color() for line in lines}) == 20

    layers = tlt.patch_sweep(model, studied["prompts"][:6], "mlp", sources="zeros", over=None)
    ax = tlt.plot.patch_map(layers)
    assert not ax.images and np.array_equal(ax.lines[0].get_ydata(), layers.mean_shift)
    assert ax.collections[0].get_datalim(ax.transData).ymax == pytest.approx(float(layers.mean_shift_high.max()))

    ax = tlt.plot.steering(studied["steering"])
    assert not ax.texts and np.array_equal(ax.lines[0].get_xdata(), studied["steering"].dose)

    words = tlt.span_effects(model, tlt.Prompt(" ".join(f"w{n}" for n in range(30)), ["A", "B"], "A"), spans="words")
    largest = tlt.summary(words).centered_mean.abs().nlargest(20).index
    assert {text.get_text() for text in tlt.plot.span_effects(words).get_yticklabels()} == set(largest)
