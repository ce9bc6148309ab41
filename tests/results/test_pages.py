import csv
from xml.etree import ElementTree

import pytest

from tdahub.results.layout import to_latex
from tdahub.results.pages import to_html
from tdahub.results.report import report_html
from tdahub.results.tables import scores_table
from tests.browser import HOSTILE, PAPER, PHONE, brightness, browser, cut_off, visit  # noqa: F401
from tests.results.samples import standings, with_pictures


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    path.write_text(report_html([with_pictures(HOSTILE), with_pictures()]), encoding="utf-8")
    return path


@pytest.fixture
def seen(visit, report):  # noqa: F811
    return visit(report)


def test_the_report_draws_every_picture_with_no_request(seen):
    assert seen.page.evaluate("[...document.images].map(i => i.naturalWidth > 0)") == [True] * 12
    assert seen.requests == []
    assert seen.problems == []
    assert seen.page.locator(".planted mark").all_inner_texts() == ["planted"] * 2
    assert seen.page.locator(".tag").all_inner_texts() == ["fails audit"] * 2
    assert "hold for this one trained model" in seen.page.inner_text("main")


def test_hostile_names_and_examples_are_text(seen):
    assert seen.page.locator("script, [onerror]").count() == 0
    assert seen.page.title() == "2 benchmarks · tdahub"
    for place in ("h2", "nav a", "thead th", "tbody th", "summary bdi", ".example p", ".example b"):
        assert HOSTILE in seen.page.locator(place).all_inner_texts(), place
    assert seen.page.locator(".reason").first.inner_text() == f"refused: no layer in {HOSTILE}"


@pytest.mark.parametrize(("media", "size"), [("screen", PHONE), ("print", PAPER)])
def test_nothing_is_cut_off_on_a_phone_or_on_paper(seen, media, size):
    seen.page.set_viewport_size(size)
    seen.page.emulate_media(media=media)
    assert cut_off(seen.page) == []
    assert seen.page.locator("td:not(:empty):not(:visible)").count() == 0
    # A plot is drawn anew for a phone. Shrunk to fit, its lettering could not be read.
    seen.page.wait_for_function(
        "[...document.querySelectorAll('.plot img')].every(i => i.width > 0.8 * i.naturalWidth)"
    )


def test_on_a_phone_the_contents_are_at_the_top_and_always_one_tap_away(seen):
    seen.page.set_viewport_size(PHONE)
    seen.page.locator("nav a").last.click()
    assert seen.page.locator("nav").bounding_box()["y"] < 0
    seen.page.mouse.click(PHONE["width"] - 40, PHONE["height"] - 25)
    assert seen.page.evaluate("scrollY") < 200
    assert 0 <= seen.page.locator("nav").bounding_box()["y"] < 200


def test_the_dark_theme_is_for_screens_alone(seen):
    for media, dark in (("screen", True), ("print", False)):
        seen.page.emulate_media(media=media, color_scheme="dark")
        paper, ink = (brightness(seen.page, "body", part) for part in ("backgroundColor", "color"))
        assert (paper < 50 < 200 < ink) if dark else (ink < 50 < 200 < paper)


def test_a_gallery_marks_counts_and_explains_hits_and_misses(seen):
    part = seen.page.locator("#benchmark-2")
    assert part.locator(".example .verdict").all_inner_texts() == ["✓ hit", "✗ miss"]
    assert part.locator("summary").inner_text() == "tracin 1 hit, 1 miss (at most 1 can hit)"
    assert part.locator(".legend dt").all_inner_texts() == ["✓ hit", "✗ miss", "planted"]
    assert "A box on tracin." in part.locator(".legend").inner_text()
    assert {"score", "gap to first", "audit"} <= set(part.locator("dt").all_inner_texts())


def test_tables_and_figures_download_under_the_pages_own_policy(report, browser):  # noqa: F811
    with browser.new_context(offline=True) as context:
        tab, files = context.new_page(), {}
        tab.goto(report.as_uri())
        for link in tab.locator("#benchmark-2 a[download]").all():
            with tab.expect_download() as download:
                link.click()
            files[download.value.suggested_filename] = download.value.path().read_text("utf-8")
    assert files.pop("tracin.tex") == to_latex(scores_table(with_pictures()))
    assert next(csv.DictReader(files.pop("tracin.csv").splitlines()))["score"] == "0.91234"
    assert "| grad_dot |" in files.pop("tracin.md")
    assert "tracin_gallery.svg" in files
    assert [ElementTree.fromstring(text).tag[-3:] for text in files.values()] == ["svg"] * 4


def test_a_notebook_table_shows_hostile_names_as_text(visit, tmp_path):  # noqa: F811
    path = tmp_path / "cell.html"
    path.write_text(to_html(scores_table(standings(HOSTILE, bench_id=HOSTILE))), encoding="utf-8")
    seen = visit(path)
    assert seen.page.locator("tbody th").nth(1).inner_text() == HOSTILE
    assert seen.page.locator("script, img").count() == 0
