import shutil

import pytest

from reports.analysis import compare_rows
from reports.formats import render_rows
from tests.reports.charts.chart_fixtures import add_steady_loop
from tests.reports.row_fixtures import (
    SPECIAL_CHARACTER_NAMES,
    add_samples,
    create_failed_row,
    create_row,
    create_sustained_row,
    create_table14_rows,
)

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")


@pytest.fixture(scope="module")
def page_and_events(tmp_path_factory):
    """Yield the page in a browser, and a list of its network requests, console messages, errors and dialogs."""
    from playwright.sync_api import sync_playwright

    rows = [
        *create_table14_rows(),
        *(
            add_steady_loop(create_row(name, 9 + index, warnings=[name]))
            for index, name in enumerate(SPECIAL_CHARACTER_NAMES)
        ),
    ]
    rows[0].spoiled = ["under-voltage"]
    rows = [*map(add_samples, rows), create_failed_row("broken"), create_sustained_row()]
    path = tmp_path_factory.mktemp("page") / "report.html"
    path.write_text(render_rows(rows, "html", comparison=compare_rows(rows)), encoding="utf-8")
    with sync_playwright() as playwright:
        page, events = playwright.chromium.launch(executable_path=CHROMIUM).new_page(offline=True), []
        page.on("request", lambda request: request.url.startswith(("data:", path.as_uri())) or events.append(request))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda payload: events.append(payload))
        page.goto(path.as_uri())
        yield page, events


@pytest.fixture
def page(page_and_events):
    page, _ = page_and_events
    page.set_viewport_size({"width": 1280, "height": 800})
    page.emulate_media(media="screen", color_scheme="light")
    return page


def test_page_is_self_contained_and_escapes_names(page, page_and_events):
    names = page.locator("#results td:first-child").all_text_contents()
    assert {name.replace("\x1b", r"\x1b") for name in SPECIAL_CHARACTER_NAMES} <= set(names)
    assert page.locator("script").count() == 1
    assert page_and_events[1] == []


def test_page_contains_charts_histograms_flags_and_environment(page):
    charts = page.eval_on_selector_all(
        "img", "elements => elements.filter(img => img.naturalWidth).map(img => img.alt)"
    )
    assert [chart.split(" on ")[0] for chart in charts] == [*["Latency against FLOPs"] * 2, "net (sustained)"]
    heights = page.eval_on_selector_all("#samples path", "elements => elements.map(path => path.getBBox().height)")
    assert len(heights) == 10 + len(SPECIAL_CHARACTER_NAMES) + 1 and min(heights) > 0
    assert set(page.locator("#results td.warning").all_text_contents()) == {"84.2 SPOILED", "failed"}
    assert "Cortex-A53" in page.inner_text("#environment")


def test_page_shows_deployment_figures_and_call_histograms(page):
    name = SPECIAL_CHARACTER_NAMES[0]
    row = add_steady_loop(create_row(name, 9))
    p50, p95, p99 = (f"{ms:.0f}" for ms in (row.call_ms_p50, row.call_ms_p95, row.call_ms_p99))
    headers = page.locator("#deployment th").all_text_contents()
    cells = dict(
        zip(headers, page.locator("#deployment tr", has_text=name).locator("td").all_text_contents(), strict=True)
    )
    assert [cells[header] for header in ("Model", "p99 (ms)", "Load (ms)", "File (MB)")] == [name, p99, "12.5", "0.250"]
    figure = page.locator("#calls figure").first
    assert figure.locator("b").text_content() == name
    assert figure.locator("text.percentile").all_text_contents() == [f"p50 {p50} ms", f"p95 {p95} ms", f"p99 {p99} ms"]
    assert figure.locator("rect").evaluate_all("bars => Math.min(...bars.map(bar => bar.getBBox().height))") >= 2


def test_column_sorts_numerically_in_both_directions_with_failures_last(page):
    for descending in (False, True):
        page.locator("#results thead tr:last-child th:nth-last-child(2)").click()
        cells = page.locator("#results td:nth-last-child(2)").all_text_contents()
        times = [float(cell.split()[0]) for cell in cells[:-2]]
        assert times == sorted(times, reverse=descending) and set(cells[-2:]) == {"failed", "-"}


@pytest.mark.parametrize(("media", "width"), [("screen", 360), ("print", 720)])
def test_page_fits_mobile_and_print_widths(page, media, width):
    page.emulate_media(media=media)
    page.set_viewport_size({"width": width, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_dark_mode_applies_on_screen_but_not_in_print(page):
    def get_background_colour():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    page.emulate_media(color_scheme="dark")
    assert get_background_colour() == "rgb(20, 20, 20)"
    page.emulate_media(media="print", color_scheme="dark")
    assert get_background_colour() == "rgb(255, 255, 255)"
