"""The page in a browser that has no network."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright
from reported import MIB, logged, opening, write_hostile_run, write_log, write_start

from paceline.cli.main import main

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def browser():
    if (program := shutil.which("chromium")) is None:
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=program, args=flags)


@contextmanager
def opened(browser, folder):
    """The page, once it is drawn. It must request nothing, and raise nothing."""
    assert main(["report", str(folder)]) == 0
    url, requests, errors = (folder / "report.html").as_uri(), [], []
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.goto(url)
        page.wait_for_selector("body.drawn")
        yield page
    assert (requests, errors) == ([url], [])


def test_the_charts_are_drawn(browser, tmp_path):
    write_start(tmp_path, {"waiting": 0.4}, {"data": 0.4, "device_memory": MIB})
    losses = [1 / step for step in range(1, 5000)]
    write_log(tmp_path, opening(config={"lr": 0.125}), *logged("loss", [*losses, "NaN"]), *logged("accuracy", [0.9]))
    with opened(browser, tmp_path) as page:
        marks = {
            figure.locator("figcaption b").inner_text(): figure.locator(
                ":is(.scatterlayer, .barlayer) :is(.js-line, .point)"
            ).count()
            for figure in page.locator("figure").all()
        }
        assert list(marks)[1:] == [
            *("Steps a second", "Phases over time", "Peak memory", "Peak GPU memory", "loss", "accuracy")
        ]
        assert all(marks.values()) and (marks["Peak memory"], marks["loss"]) == (2, 2)
        assert page.locator(".bartext").all_text_contents() == ["40%", "50%", "50%", "40%", "5%", "5%"]
        assert page.locator(".finding b").all_inner_texts() == [
            "loss became NaN at step 4,999.",
            "Process 1 waits for data 40% of the time, 20 ms a batch.",
        ]
        assert "0.125" in page.locator("#settings").inner_text()


def test_text_stays_text(browser, tmp_path):
    write_hostile_run(tmp_path)
    with opened(browser, tmp_path) as page:
        for place in ("h1", "#findings", "#curves figcaption", "#texts", "#starts", "#settings"):
            assert "</script><img src=x onerror=" in page.locator(place).inner_text(), place
        assert page.title().startswith("</script><img") and r"<i>\x1b[2J" in page.locator("#notes").inner_text()
        names = ["1. <b>bold</b>&lt;%{x}", '2. </script><img src=x onerror="throw...']
        assert page.locator("#curves .legendtext").all_text_contents() == names
        page.locator("#curves .nsewdrag").hover(force=True)
        tooltip = page.wait_for_selector("#curves .hoverlayer .legend").text_content()
        assert all(name in tooltip for name in names)
        assert page.locator("img, a, i, b b").count() == 0
