"""A real browser, at the widths of a laptop and of a phone."""

import shutil

import pytest

import tl_trajectory as tlt


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture(params=[1366, 390])
def page(browser, request):
    is_phone = request.param < 500
    page = browser.new_page(viewport={"width": request.param, "height": 800}, has_touch=is_phone, is_mobile=is_phone)
    faults = []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or faults.append(request.url))
    yield page
    assert faults == [] and page.evaluate("document.documentElement.scrollWidth") <= request.param
    page.close()


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """The address of a report, which is made once for each name."""
    folder = tmp_path_factory.mktemp("pages")

    def publish(name, make, **options):
        path = folder / f"{name}.html"
        return (path if path.exists() else tlt.report(make(), path, **options).path).as_uri()

    return publish
