import json
import random

import pytest

from tdahub.errors import ConfigError
from tdahub.explainers import GradDot
from tdahub.hub.repo import Repo
from tdahub.leaderboard import Leaderboard
from tdahub.leaderboard.display import page
from tests.browser import HOSTILE, browser, visit  # noqa: F401
from tests.leaderboard.boards import QUERIES, built, fitted, noise

# ruff: noqa: F811
NAMES = "section.current tbody tr:not([hidden])"


def names(tab):
    return tab.eval_on_selector_all(NAMES, "rows => rows.map(row => row.dataset.name)")


@pytest.fixture(scope="module")
def board(tmp_path_factory):
    board = Leaderboard.init(
        tmp_path_factory.mktemp("board"),
        [built("lds"), built("classes")],
        title=HOSTILE,
        max_eval_n=QUERIES,
    )
    bench, queries = board.benchmark("lds")
    board.submit("honest", GradDot, seconds=2, code_url="https://example.org/code?a=1")
    cheat = {"lds": (fitted(bench, queries), queries.ids)}
    board.submit("fitted", attributions=cheat, seconds=0, code_url="javascript:alert(1)")
    board.submit(
        HOSTILE[:80],
        attributions=dict.fromkeys(["lds", "classes"], (noise(), queries.ids)),
        method=HOSTILE,
        hyperparameters={HOSTILE: [HOSTILE], "__proto__": "<!--<script>"},
        code_url='https://example.org/"onfocus="alert(1)',
        versions={HOSTILE: HOSTILE},
        hardware=HOSTILE,
        seconds=30,
    )
    board.submit("__proto__", attributions={"classes": (noise(1), queries.ids)})
    board.review()
    return board


@pytest.fixture(scope="module")
def crowded(board, tmp_path_factory):
    """The page of 500 entries, made from the records of one."""
    document, stream = board.to_dict(), random.Random(0)
    crowd = [f"entry {number} " + "W" * (number % 70) for number in range(500)]
    document["entries"] = dict.fromkeys(crowd, document["entries"]["honest"])
    for table in (*document["benchmarks"].values(), *document["suites"].values()):
        [row] = [row for row in table["rows"] if row["name"] == "honest"]
        table["rows"] = [
            row | {"name": name, "rank": at + 1, "score": 0.4 - at / 2000, "seconds": cost}
            for at, name in enumerate(crowd)
            for cost in [10 ** stream.uniform(-2, 5)]
        ]
    path = tmp_path_factory.mktemp("crowd") / "index.html"
    path.write_text(page.render(document, board._place))
    return path, document


def test_hostile_names_and_links_are_text(board, visit):
    seen = visit(board.render())
    tab = seen.page
    assert tab.inner_text("h1") == HOSTILE
    links = {}
    for name in (HOSTILE[:80].strip(), "fitted", "honest"):
        tab.get_by_role("button", name=name, exact=True).click()
        assert tab.inner_text("dialog h2") == name
        links[tab.inner_text("dt:text-is('Code') + dd")] = tab.locator("dialog a").count()
        if name not in ("fitted", "honest"):
            assert tab.inner_text("dt:text-is('Method') + dd") == HOSTILE
        tab.keyboard.press("Escape")
    assert links == {
        'https://example.org/"onfocus="alert(1)': 0,
        "javascript:alert(1)": 0,
        "https://example.org/code?a=1": 1,
    }
    assert (tab.locator("img").count(), tab.locator("script").count()) == (0, 3)
    assert (seen.requests, seen.problems) == ([], [])


def test_under_its_own_policy_the_page_works_and_downloads_the_board(board, browser):
    with browser.new_context(offline=True) as context:
        tab = context.new_page()
        tab.goto(board.render().as_uri() + "#benchmark-lds")
        assert names(tab) == [row["name"] for row in board.show(baselines=True)["lds"]]
        text = tab.inner_text("#benchmark-lds")
        for shown in ("Noise ceiling", "same_label (baseline)", "flagged", "self-reported"):
            assert shown in text
        assert tab.locator("#benchmark-lds circle").count() == 3
        with tab.expect_download() as download:
            tab.click("#download")
        assert json.loads(download.value.path().read_text()) == board.to_dict()


def test_without_scripts_every_table_shows(board, browser):
    with browser.new_context(offline=True, java_script_enabled=False) as context:
        tab = context.new_page()
        tab.goto(board.render().as_uri())
        assert tab.locator("section h2:visible").all_inner_texts() == [
            "lds sealed",
            "classes open",
        ]


def test_filters_hide_rows_and_points(board, visit):
    tab = visit(board.render()).page
    tab.uncheck("#baselines")
    tab.uncheck("#flagged")
    assert set(names(tab)) == {"honest", HOSTILE[:80].strip()}
    tab.check("#untrained")
    assert (names(tab), tab.locator("#benchmark-lds circle").count()) == (["honest"], 1)
    tab.uncheck("#untrained")
    tab.fill("#search", "graddot")
    assert (names(tab), tab.inner_text("#count")) == (["honest"], "1 of 6 rows")


@pytest.mark.parametrize("width", [1280, 360])
def test_500_entries_fit_the_screen_and_work_by_keyboard(crowded, visit, width):
    path, document = crowded
    seen = visit(path)
    seen.page.set_default_timeout(120_000)
    tab, rows = seen.page, document["benchmarks"]["classes"]["rows"]
    tab.set_viewport_size({"width": width, "height": 740})

    def tab_to(selector):
        for _ in range(12):
            tab.keyboard.press("Tab")
            if tab.evaluate("selector => document.activeElement.matches(selector)", selector):
                return
        raise AssertionError(f"Tab does not reach {selector}")

    tab_to("a[href='#benchmark-classes']")
    tab.keyboard.press("Enter")
    assert names(tab) == [row["name"] for row in rows]
    assert tab.evaluate("document.documentElement.scrollWidth") <= width
    score = tab.locator("#benchmark-classes .score").first.bounding_box()
    assert score["x"] + score["width"] <= width
    tab_to("#benchmark-classes th:last-child button")
    by_cost = [row["name"] for row in sorted(rows, key=lambda row: row["seconds"])]
    for expected in (by_cost, by_cost[::-1]):
        tab.keyboard.press("Enter")
        assert names(tab) == expected
    for key in ("End", "ArrowUp", "Enter"):
        tab.keyboard.press(key)
    assert tab.inner_text("dialog h2") == by_cost[1].strip()
    assert tab.evaluate("(d => d.scrollWidth <= d.clientWidth)(document.querySelector('dialog'))")
    tab.keyboard.press("Escape")
    assert tab.evaluate("document.activeElement.textContent") == by_cost[1].strip()
    assert (seen.requests, seen.problems) == ([], [])


def test_a_private_boards_page_goes_to_a_private_static_space_only(on_hub, tmp_path):
    board = Leaderboard.init("alice/secret", "alice/classes", private=True, token="alice")
    board.render(tmp_path / "page.html", space="alice/page")
    space = Repo("alice/page", "alice", kind="space")
    assert space.api.space_info(space.id).private
    space.commit({"README.md": b"---\nsdk: gradio\n---\n"}, "An app", parent=space.resolve())
    with pytest.raises(ConfigError, match="not a static Space"):
        board.render(tmp_path / "page.html", space="alice/page")


def test_the_page_survives_a_frame_with_no_room(board, visit):
    tab = visit(board.render()).page
    tab.set_viewport_size({"width": 1, "height": 1})
    tab.reload()
    assert tab.locator("#benchmark-lds circle").count() == 3
