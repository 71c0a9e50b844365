import shutil

import pytest

from tests.samples import hostile_report, mixed_report
from unrace import render

pytestmark = pytest.mark.browser
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
SPILLING_LABELS = """[...document.querySelectorAll("svg g text")].filter(text => {
    const [label, box] = [text.getBBox(), text.parentNode.querySelector("rect").getBBox()];
    return label.x + label.width > box.x + box.width;
}).map(text => text.textContent)"""


@pytest.fixture(scope="module")
def browser():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a report from disk, and fails the test if the page complains or loads anything else."""
    page = browser.new_page()
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))

    def open_report(report):
        (tmp_path / "report.html").write_text(render(report, "html"), encoding="utf-8")
        page.goto((tmp_path / "report.html").as_uri())
        return page

    yield open_report
    page.close()
    assert (len(requests), complaints) == (1, [])


def test_a_cell_of_the_matrix_leads_to_both_excerpts_and_the_timeline(opened):
    page = opened(mixed_report())
    verdicts = page.locator(".matrix td").all_inner_texts()
    assert [each.strip() for each in verdicts] == [
        "clean",
        "clean",
        "hazard",
        "hazard",
        "clean",
        "incomplete",
    ]
    page.locator(".matrix a.hazard").first.click()
    finding = page.locator(":target")
    first, second = finding.locator(".guilty").all_inner_texts()
    assert "warpgroup_mma(" in first and "async_load(" in second
    assert finding.locator(".lane text").all_text_contents() == ["warps 4-7", "tensor core", "warps 0-3"]
    assert (finding.locator(".marked").count(), finding.locator(".arrow").count()) == (2, 1)


def test_a_hang_shows_who_waits_for_whom(opened):
    waits = opened(mixed_report()).locator(".waits")
    parties = ["warps 0-3 of CTA 129", "warp 4 of CTA 128", "CTA 129"]
    assert waits.locator(".heading").all_text_contents() == parties
    assert waits.locator(".arrow").count() == 2


def test_the_page_fits_a_phone_and_labels_fit_their_boxes(opened):
    page = opened(mixed_report())
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert page.evaluate(SPILLING_LABELS) == []


def test_a_users_text_stays_text(opened):
    page = opened(hostile_report())
    assert (page.title(), page.locator("script").count()) == ("unrace: hazard", 0)
    assert page.locator(".message").inner_text().startswith('<script>document.title="run"</script>')


def test_findings_come_before_the_kernels():
    page = render(mixed_report(), "html")
    assert page.index("<h2>Findings") < page.index("<h2>Undecided") < page.index("<h2>Kernels")
