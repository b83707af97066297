import shutil

import pytest

import tl_trajectory as tlt

HOSTILE = "</script><img src=x onerror=document.title='broken'> {{7*7}} <!-- <b>"


@pytest.fixture(scope="module")
def page():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium).new_page()
        page.faults = []
        page.on("pageerror", lambda error: page.faults.append(error))
        page.on(
            "request", lambda request: request.url.startswith(("file:", "data:")) or page.faults.append(request.url)
        )
        yield page


def test_the_explorer(page, model, prompts, tmp_path):
    odd = tlt.Prompt(HOSTILE, ["<b>", "yes"], "yes", HOSTILE, {"s": "{{7*7}}"}, {"subject": HOSTILE})
    run = tlt.trace(model, [*prompts, odd], option_tokens={"<b>": 9})
    report = tlt.report(run, tmp_path / "report.html", effects=tlt.span_effects(model, [odd], option_tokens={"<b>": 9}))
    page.goto(report.path.as_uri())
    assert page.inner_text("#count") == "41 of 41 prompts" and "of the probability" in page.inner_text(".warning")
    assert page.evaluate("[...document.images].map(i => i.naturalWidth > 0)") == [True] * 8
    page.select_option("[data-field=subject]", "physics")
    page.select_option("[data-field=regime]", "stable_wrong")
    wanted = run.sel(prompt=(run.subject == "physics") & (tlt.regimes(run) == "stable_wrong"))
    assert page.locator("#rows button").count() == wanted.sizes["prompt"] > 1
    page.select_option("#sort", "most fragile first")
    order = (
        tlt.stability(wanted).to_dataframe().sort_values(["tail_flips", "tail_boundary"], ascending=[False, True]).index
    )
    page.locator("#rows button").last.click()
    last = run.sel(prompt=order[-1])
    assert page.text_content("#text") == last.text.item()
    assert page.evaluate("document.getElementById('terms').data.at(-1).y") == last.margin.values.round(3).tolist()
    page.reload()
    page.fill("#search", "ONERROR")
    assert page.text_content("#text") == HOSTILE and "Span effects" in page.inner_text("#effects")
    assert page.locator("#scores .legendtext").first.text_content() == "<b>"
    assert page.title() != "broken" and page.faults == []
    with pytest.raises(tlt.TrajectoryError, match="exists"):
        tlt.report(run, report.path)


def test_inline_and_without_options(page, model):
    page.set_content(tlt.report(tlt.trace(model, ["one", HOSTILE]))._repr_html_())
    assert page.frame_locator("iframe").locator("#count").inner_text() == "2 of 2 prompts" and page.faults == []
