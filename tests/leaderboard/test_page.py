import json
import random
import shlex
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle

import pytest

from tdahub.errors import ConfigError
from tdahub.explainers import GradDot
from tdahub.hub.repo import Repo
from tdahub.leaderboard import Leaderboard, page
from tdahub.leaderboard.page import cost_plots
from tdahub.leaderboard.views import View, text_table, views
from tests.browser import HOSTILE, PAPER, PHONE, browser, cut_off, eventually, firefox, visit  # noqa: F401
from tests.leaderboard.boards import QUERIES, built, fitted, noise

# ruff: noqa: F811
NAMES = "section.current tbody tr:not([hidden])"
DOTS = "section.current .axes .dot:visible"
# What the Hub allows a Space's frame.
SANDBOX = "allow-downloads allow-forms allow-modals allow-popups allow-same-origin allow-scripts"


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
    submit = partial(board.submit, hardware=HOSTILE)
    submit("honest", GradDot, seconds=2, code_url="https://example.org/code?a=1")
    cheat = {"lds": (fitted(bench, queries), queries.ids), "classes": (noise(2), queries.ids)}
    submit("fitted", attributions=cheat, seconds=0, code_url="javascript:alert(1)")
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
    """The page of 100 entries, made from the records of one."""
    document, stream = board.to_dict(), random.Random(0)
    crowd = [f"entry {number} " + "W" * (number % 70) for number in range(100)]
    document["entries"] = dict.fromkeys(crowd, document["entries"]["honest"])
    for table in document["benchmarks"].values():
        [row] = [row for row in table["rows"] if row["name"] == "honest"]
        table["rows"] = [
            row | {"name": name, "rank": at + 1, "score": 0.4 - at / 2000, "seconds": cost}
            for at, name in enumerate(crowd)
            for cost in [10 ** stream.uniform(-2, 5)]
        ]
    path = tmp_path_factory.mktemp("crowd") / "index.html"
    path.write_text(page.render(document))
    return path, document


def test_hostile_names_and_links_are_text(board, visit):
    seen = visit(board.render())
    tab = seen.page
    assert tab.inner_text("h1") == HOSTILE
    links = {}
    for name in (HOSTILE[:80].strip(), "fitted", "honest"):
        tab.get_by_role("button", name=name, exact=True).click()
        assert tab.inner_text("dialog h2") == name
        links[tab.inner_text("dt:text-is('Code') + dd")] = tab.locator(
            "dt:text-is('Code') + dd a"
        ).count()
        if name not in ("fitted", "honest"):
            assert tab.inner_text("dt:text-is('Method') + dd") == HOSTILE
        tab.keyboard.press("Escape")
        tab.wait_for_url(lambda url: "entry=" not in url)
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
        assert tab.locator(DOTS).count() == 3
        with tab.expect_download() as download:
            tab.click("#download")
        assert json.loads(download.value.path().read_text()) == board.to_dict()


def test_without_scripts_every_table_shows(board, browser):
    with browser.new_context(offline=True, java_script_enabled=False) as context:
        tab = context.new_page()
        tab.goto(board.render().as_uri())
        assert tab.locator("section h2:visible").all_inner_texts() == [
            "lds",
            "Mean of 2 benchmarks",
            "classes",
            "How to take part",
        ]


def test_filters_hide_rows_and_dots_but_never_move_the_best_baseline(board, visit):
    tab = visit(board.render()).page
    line = tab.locator("#benchmark-lds .axes .best")
    height = line.get_attribute("style")
    tab.uncheck("[name=baselines]")
    tab.uncheck("[name=flagged]")
    assert set(names(tab)) == {"honest", HOSTILE[:80].strip()}
    tab.check("[name=untrained]")
    assert (names(tab), tab.locator(DOTS).count()) == (["honest"], 1)
    tab.uncheck("[name=untrained]")
    tab.fill("[name=search]", "graddot")
    assert (names(tab), tab.inner_text("#count")) == (["honest"], "1 of 7 rows")
    assert (line.is_visible(), line.get_attribute("style")) == (True, height)


def test_the_address_holds_the_view_through_back_and_reload(board, visit):
    seen = visit(board.render())
    tab, earlier = seen.page, []

    def view():
        controls = tab.input_value("[name=search]"), tab.is_checked("[name=baselines]")
        opened = tab.locator("dialog[open] h2").all_inner_texts()
        return tab.inner_text("section.current h2"), names(tab), controls, opened

    for act in (
        lambda: tab.click("nav a[href='#benchmark-classes']"),
        lambda: tab.uncheck("[name=baselines]"),
        lambda: tab.get_by_role("button", name="Entry").click(),
        lambda: tab.locator("[name=search]").press_sequentially("ro"),
        lambda: tab.get_by_role("button", name="__proto__").click(),
    ):
        earlier.append(view())
        act()
    last = view()
    assert last[2:] == (("ro", False), ["__proto__"])
    tab.reload()
    assert view() == last
    while earlier:
        tab.go_back()
        assert view() == earlier.pop()
    assert (seen.requests, seen.problems) == ([], [])


def test_rows_start_by_score_and_sort_by_rank_with_ties_in_that_order(board, visit, tmp_path):
    document = board.to_dict()
    for row, rank in zip(document["benchmarks"]["lds"]["rows"], cycle([1, 2]), strict=False):
        row["rank"] = rank
    (tmp_path / "page.html").write_text(page.render(document), encoding="utf-8")
    tab = visit(tmp_path / "page.html").page
    written = names(tab)
    assert written == [row["name"] for row in document["benchmarks"]["lds"]["rows"]]
    assert tab.locator("section.current [aria-sort]").count() == 0
    tab.get_by_role("button", name="Entry").click()
    assert names(tab) != written
    tab.get_by_role("button", name="Rank").click()
    assert names(tab) == written[::2] + written[1::2]


def test_the_page_defines_the_terms_that_a_table_uses(board, visit):
    tab = visit(board.render()).page
    terms = set(tab.locator("section.current dt").all_inner_texts())
    assert {"Sealed score", "Public score", "Baseline", "Flagged", "Rank"} < terms
    tab.click("nav a[href='#benchmark-classes']")
    assert "from the highest attribution down: 1." in tab.inner_text("section.current .about")
    assert "Sealed score" not in tab.locator("section.current dt").all_inner_texts()
    assert {"Measurement", "Margin", "Fresh runs"} < terms


def test_a_flag_and_a_caveat_follow_their_entry_to_other_tables(board, visit, tmp_path):
    document = board.to_dict()
    [row] = [row for row in document["benchmarks"]["lds"]["rows"] if row["name"] == "honest"]
    row["caveats"] = ["it did not converge"]
    (tmp_path / "page.html").write_text(page.render(document), encoding="utf-8")
    tab = visit(tmp_path / "page.html").page
    tab.click("nav a[href='#benchmark-classes']")
    assert "On lds, its public score exceeds" in tab.inner_text(f"{NAMES}[data-name=fitted]")
    assert "‡ On lds: it did not converge" in tab.inner_text(f"{NAMES}[data-name=honest]")
    tab.uncheck("[name=flagged]")
    assert {"fitted", "honest"} & {*names(tab)} == {"honest"}
    in_terminal = [row[0].text for row in text_table(views(document)[-1]).rows]
    assert {"fitted (flagged)", "honest ‡"} < {*in_terminal}


def test_back_does_not_reopen_a_closed_entry(board, visit):
    tab = visit(board.render()).page
    tab.click("nav a[href='#benchmark-classes']")
    for name in ("honest", "fitted"):
        tab.get_by_role("button", name=name).click()
        tab.get_by_role("button", name="Close").click()
        tab.wait_for_url(lambda url: "entry=" not in url)
    tab.go_back()
    assert (tab.inner_text("section.current h2"), tab.is_visible("dialog")) == ("lds", False)
    tab.goto(f"{tab.url}#benchmark-lds?entry=honest")  # a shared link has no step to undo
    tab.get_by_role("button", name="Close").click()
    tab.wait_for_url(lambda url: url.endswith("#benchmark-lds"))


def test_a_link_to_what_the_board_lacks_says_so(board, visit):
    tab = visit(board.render()).page
    assert not tab.is_visible("#missing")
    tab.goto(f"{tab.url}#benchmark-gone?entry=<b>nobody")
    said = tab.inner_text("#missing")
    assert ("no table “benchmark-gone”" in said, "no entry “<b>nobody”" in said) == (True, True)
    tab.click("nav a[href='#benchmark-classes']")
    assert not tab.is_visible("#missing")


def test_a_phone_shows_the_ceiling_and_the_first_result_at_once(board, visit, tmp_path):
    document = board.to_dict() | {"title": "Training data attribution on digits_core"}
    lds = document["benchmarks"]["lds"]
    document["benchmarks"] |= {
        f"digits_linear_datamodeling_{n}": lds | {"rows": []} for n in range(6)
    }
    (tmp_path / "page.html").write_text(page.render(document), encoding="utf-8")
    tab = visit(tmp_path / "page.html").page
    tab.set_viewport_size(PHONE)
    first = tab.locator(NAMES).first.bounding_box()
    assert first["y"] + first["height"] < 660  # what a phone's own bars leave
    assert f"ceiling is {lds['noise_ceiling']:.3f}" in tab.inner_text("section.current .about")
    tab.select_option("#tables", "benchmark-classes")
    assert tab.inner_text("section.current h2") == "classes"


def test_the_page_names_the_folder_that_it_is_opened_in_and_holds_no_path(board, visit, tmp_path):
    folder = shutil.copytree(board.render().parent, tmp_path / "Ann's board")
    path = Leaderboard(folder).render()
    assert str(tmp_path) not in path.read_text(encoding="utf-8")
    _, named, submit, *_ = visit(path).page.locator("#join pre").all_text_contents()
    assert shlex.split(named) == [f"BOARD={folder}"]
    assert submit.startswith('tdahub submit "$BOARD" ')


@pytest.fixture
def framed(board, tmp_path):
    """The address of a page that shows the board in a frame, from another origin."""
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), handler) for _ in range(2)]
    outer, inner = (f"http://127.0.0.1:{server.server_port}" for server in servers)
    board.render(tmp_path / "board.html")
    (tmp_path / "index.html").write_text(
        f'<iframe src="{inner}/board.html" sandbox="{SANDBOX}" width=900 height=600></iframe>'
    )
    for server in servers:
        threading.Thread(target=server.serve_forever, daemon=True).start()
    yield outer
    for server in servers:
        server.shutdown()
        server.server_close()


def use_the_board(click, evaluate):
    """Change the table, filter, sort, open and close an entry, and go back to the first table."""

    def shown():
        return evaluate(f"[...document.querySelectorAll('{NAMES}')].map(row => row.dataset.name)")

    first = shown()
    click("nav a[href='#benchmark-classes']")
    click("[name=baselines]")
    click("section.current [data-key=seconds] button")
    assert shown() == ["fitted", "honest", HOSTILE[:80].strip(), "__proto__"]
    click(f"{NAMES}[data-name=honest] button")
    assert evaluate("document.querySelector('dialog[open] h2').textContent") == "honest"
    click("dialog button")
    eventually(lambda: "entry=" not in evaluate("location.hash"))
    evaluate("history.go(-3)")
    eventually(lambda: shown() == first)


def test_the_page_works_in_a_frame(framed, browser):
    with browser.new_context() as context:
        tab = context.new_page()
        tab.goto(framed)
        frame = tab.frames[1]
        use_the_board(frame.click, frame.evaluate)
        assert cut_off(frame) == []
        with tab.expect_download() as download:
            frame.click("#download")
        assert download.value.suggested_filename == "leaderboard.json"


def test_the_page_works_in_a_frame_in_firefox(framed, firefox):
    firefox.send("Navigate", url=framed)
    firefox.send("SwitchToFrame", id=0)
    use_the_board(firefox.click, firefox.evaluate)
    for width in (900, PHONE["width"]):
        firefox.send("SwitchToParentFrame")
        firefox.evaluate(f"document.querySelector('iframe').width = {width}")
        firefox.send("SwitchToFrame", id=0)
        eventually(lambda width=width: firefox.evaluate("innerWidth") == width)
        assert firefox.cut_off() == []


def test_the_page_opens_on_what_is_sealed_or_audited_and_gives_each_verdict(board, visit, tmp_path):
    document = board.to_dict()
    sealed, plain = document["benchmarks"].values()
    verdicts = {"failed": {"passed": False, "reasons": [HOSTILE]}, "unknown": None}
    verdicts["passed"] = {"passed": True, "reasons": ["It leads by 0.3."]}
    document["benchmarks"] = {key: plain | {"audit": audit} for key, audit in verdicts.items()}
    document["benchmarks"]["lds"], document["entries"] = sealed, {}
    (tmp_path / "page.html").write_text(page.render(document))
    tab = visit(tmp_path / "page.html").page
    assert [text.strip() for text in tab.locator("nav a").all_inner_texts()] == [
        "lds sealed", "passed audited", "unknown", "Mean of 4 benchmarks fails audit",
        "failed fails audit",
    ]  # fmt: skip
    assert tab.inner_text("section.current h2") == "lds"
    for key, reason in (("failed", HOSTILE), ("unknown", "Not audited"), ("passed", "by 0.3")):
        assert reason in tab.text_content(f"#benchmark-{key} .audit")


def test_attributions_are_linked_only_from_a_page_beside_them(board, visit, tmp_path):
    tab = visit(board.render()).page
    tab.get_by_role("button", name="honest").click()
    link = tab.get_by_role("link", name="attributions").first.get_attribute("href")
    assert (board.render().parent / link).is_file()
    assert f'href="{link}"' not in board.render(tmp_path / "elsewhere.html").read_text()


@pytest.mark.parametrize(("media", "size"), [("screen", PHONE), ("print", PAPER)])
def test_no_row_or_column_of_100_entries_is_cut_off(crowded, visit, media, size):
    tab = visit(crowded[0]).page
    tab.set_viewport_size(size)
    tab.emulate_media(media=media)
    assert (len(names(tab)), cut_off(tab)) == (100, [])
    assert tab.locator("section.current td[data-value]:not(:visible)").count() == 0
    tab.goto(tab.url + "#join")
    assert cut_off(tab) == []


def test_100_entries_work_by_keyboard_on_a_phone(crowded, visit):
    path, document = crowded
    seen = visit(path)
    tab, rows = seen.page, document["benchmarks"]["classes"]["rows"]
    tab.set_viewport_size(PHONE)

    def tab_to(selector):
        for _ in range(12):
            tab.keyboard.press("Tab")
            if tab.evaluate("selector => document.activeElement.matches(selector)", selector):
                return
        raise AssertionError(f"Tab does not reach {selector}")

    tab_to("#tables")
    for _ in ("overall", "classes"):
        tab.keyboard.press("ArrowDown")
    assert names(tab) == [row["name"] for row in rows]
    tab_to("#benchmark-classes [data-key=seconds] button")
    by_cost = [row["name"] for row in sorted(rows, key=lambda row: row["seconds"])]
    for expected in (by_cost, by_cost[::-1]):
        tab.keyboard.press("Enter")
        assert names(tab) == expected
    for key in ("End", "ArrowUp", "Enter"):
        tab.keyboard.press(key)
    assert (tab.inner_text("dialog h2"), cut_off(tab)) == (by_cost[1].strip(), [])
    tab.keyboard.press("Escape")
    tab.wait_for_url(lambda url: "entry=" not in url)
    assert tab.evaluate("document.activeElement.textContent") == by_cost[1].strip()
    assert (seen.requests, seen.problems) == ([], [])


@pytest.mark.parametrize("scale", [1e-4, 1, 40])
def test_dots_and_ticks_share_their_axes_at_any_scale(scale):
    rows = [
        {"name": name, "score": score * scale, "ci": None, "seconds": cost, "baseline": not cost}
        for name, score, cost in (("a", 1, 100), ("b", 0.2, 1), ("c", 0.4, None), ("d", 0, None))
    ]
    rows = [row | {"hardware": "one"} for row in rows]
    [plot] = cost_plots(View("", "", "open", rows, None, [], None, "")).values()
    assert [(dot.letter, dot.x, dot.y) for dot in plot.dots] == [("A", 100, 100), ("B", 0, 20)]
    assert (plot.x_ticks, plot.levels["best"][1]) == ({"1": 0, "10": 50, "100": 100}, 40)
    assert 3 <= len(plot.y_ticks) <= 7
    assert {text: 100 * float(text) / scale for text in plot.y_ticks} == pytest.approx(plot.y_ticks)


@pytest.mark.parametrize("hardware", ["another", None])
def test_seconds_on_other_hardware_are_neither_sorted_nor_drawn_together(
    board, visit, tmp_path, hardware
):
    document = board.to_dict()
    document["entries"]["fitted"]["self_reported"]["hardware"] = hardware
    (tmp_path / "page.html").write_text(page.render(document), encoding="utf-8")
    tab = visit(tmp_path / "page.html").page
    assert (tab.locator(DOTS).count(), tab.locator(f"{DOTS}[data-name=fitted]").count()) == (2, 0)
    assert tab.locator("section.current [data-key=seconds]").count() == 0
    assert "hardware" in text_table(views(document)[0]).header


def test_a_private_boards_page_goes_to_a_private_static_space_only(on_hub, tmp_path):
    board = Leaderboard.init("alice/secret", "alice/classes", private=True, token="alice")
    board.render(tmp_path / "page.html", space="alice/page")
    space = Repo("alice/page", "alice", kind="space")
    assert space.api.space_info(space.id).private
    space.commit({"README.md": b"---\nsdk: gradio\n---\n"}, "An app", parent=space.resolve())
    with pytest.raises(ConfigError, match="not a static Space"):
        board.render(tmp_path / "page.html", space="alice/page")
