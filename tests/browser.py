"""Real Chromium, for tests of pages: ``from tests.browser import browser, visit``."""

import re
import shutil
from dataclasses import dataclass, field

import pytest

HOSTILE = (
    '</title></td><script>document.title="ran"</script><img src="missing.png" onerror="alert(1)">'
    " {{ 7*7 }} $\\frac{$ &amp; '"
)
_QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]

# Text or a picture that sticks out of the page, or out of a box that scrolls or clips.
_CUT_OFF = """() => [...document.querySelectorAll("body, body *")].filter((each) => {
    const box = each.getBoundingClientRect(), width = document.documentElement.clientWidth;
    const clips = getComputedStyle(each).overflow !== "visible" && !each.matches("dialog, input");
    const more = each.scrollWidth > each.clientWidth || each.scrollHeight > each.clientHeight;
    return box.width && (box.left < 0 || box.right > width + 1 || (clips && more));
}).map((each) => each.outerHTML.slice(0, 100))"""
PHONE, PAPER = {"width": 390, "height": 800}, {"width": 718, "height": 1000}  # A4 less margins


def cut_off(page):
    return page.evaluate(_CUT_OFF)


def brightness(page, selector, colour):
    """The mean of the channels of a CSS colour, from 0 to 255."""
    text = page.eval_on_selector(selector, f"each => getComputedStyle(each).{colour}")
    return sum(map(int, re.findall(r"\d+", text)[:3])) / 3


@dataclass
class Visit:
    """An open page, what it asked for besides itself, and its errors and dialogs."""

    page: object
    requests: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        chromium = driver.chromium.launch(executable_path=path, args=_QUIET)
        yield chromium
        chromium.close()


@pytest.fixture
def visit(browser):
    """``visit(path)`` opens a file, offline, and returns a `Visit`."""
    # With the page's own policy bypassed, a test sees what the markup would do without it.
    context = browser.new_context(offline=True, bypass_csp=True)

    def open_file(path):
        seen = Visit(context.new_page())
        own = (path.as_uri(), "data:")
        seen.page.on("request", lambda r: r.url.startswith(own) or seen.requests.append(r.url))
        seen.page.on("pageerror", lambda error: seen.problems.append(str(error)))
        seen.page.on("console", lambda message: seen.problems.append(message.text))
        seen.page.on("dialog", lambda box: (seen.problems.append(box.message), box.dismiss()))
        seen.page.goto(path.as_uri())
        return seen

    yield open_file
    context.close()
