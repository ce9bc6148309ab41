"""Real Chromium and Firefox, for tests of pages: ``from tests.browser import browser, visit``."""

import json
import re
import shutil
import socket
import subprocess
import time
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


def eventually(check):
    """Return what `check` returns, as soon as that is true."""
    for _ in range(600):
        if found := check():
            return found
        time.sleep(0.1)
    raise AssertionError("It never came true.")


class Firefox:
    """WebDriver's commands over Firefox's Marionette port. Playwright needs a patched build."""

    def __init__(self, connection):
        self._stream = connection.makefile("rwb")
        self._receive()  # its greeting
        self.send("NewSession")

    def _receive(self):
        length = b"".join(iter(lambda: self._stream.read(1).strip(b":"), b""))
        return json.loads(self._stream.read(int(length)))

    def send(self, command, **arguments):
        message = json.dumps([0, 0, f"WebDriver:{command}", arguments]).encode()
        self._stream.write(b"%d:%s" % (len(message), message))
        self._stream.flush()
        _, _, error, result = self._receive()
        assert not error, error
        return result.get("value")

    def evaluate(self, expression):
        return self.send("ExecuteScript", script=f"return {expression}", args=[])

    def click(self, selector):
        (element,) = self.send("FindElement", using="css selector", value=selector).values()
        self.send("ElementClick", id=element)

    def cut_off(self):
        return self.evaluate(f"({_CUT_OFF})()")


@pytest.fixture
def firefox(tmp_path):
    if not (path := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("firefox is not on PATH")
    (profile := tmp_path / "profile").mkdir()
    # Any free port, and no look-up of the hosts that a new profile would call.
    settings = 'user_pref("marionette.port", 0);\nuser_pref("network.dns.disabled", true);\n'
    (profile / "user.js").write_text(settings)
    command, port = [path, "--headless", "--marionette"], profile / "MarionetteActivePort"
    with subprocess.Popen([*command, "--profile", profile], stderr=subprocess.DEVNULL) as process:
        try:
            number = eventually(lambda: port.exists() and port.read_text())
            with socket.create_connection(("127.0.0.1", int(number)), timeout=120) as connection:
                yield Firefox(connection)
        finally:
            process.terminate()
