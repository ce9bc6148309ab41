"""Time-outs, retries and error messages for every call to the Hub.

The client retries and resumes the transfer of a file itself. Its other requests have no time-out
and are sent once, so `call` adds both.
"""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TypeVar

import httpx2
from huggingface_hub import constants, errors, get_session
from huggingface_hub.utils import (
    disable_progress_bars,
    hf_raise_for_status,
    parse_ratelimit_headers,
)

from tdahub._progress import notice
from tdahub.errors import HubError

T = TypeVar("T")

TIMEOUT = 20.0  # seconds of silence
COMMIT_TIMEOUT = 3  # times as long: the Hub checks every file before it answers
PAUSES = (0.5, 2.0, 4.0)  # seconds before each further attempt
LONGEST_WAIT = 300.0  # seconds in all for a rate limit, whose window is five minutes

LOG_IN = "Log in with `hf auth login`, or set HF_TOKEN."
# What a token needs, by how an action begins.
_WRITE = "with write access to that namespace"
_RIGHTS = {
    ("read", "list", "download", "search"): "that may read the repo",
    ("open a pull",): (
        "that may open pull requests: one of the type Write, or a fine-grained one that may "
        "interact with discussions. You need no right to write to the repo itself"
    ),
    ("close pull",): "that may interact with the repo's discussions",
}


class Unreachable(HubError):
    """The Hub gave no usable answer, so a write may or may not have landed."""


class NotFound(HubError):
    """The repo, revision or file is missing, or hidden from this token."""


class Conflict(HubError):
    """Someone else was first: the branch has moved, or the name is taken."""


def is_offline() -> bool:
    """Return whether ``HF_HUB_OFFLINE`` forbids requests."""
    return constants.is_offline_mode()


def host() -> str:
    """Return the name of the machine that the client takes for the Hub."""
    return httpx2.URL(constants.ENDPOINT).host


def call(action: str, request: Callable[[], T], landed: Callable[[], T | None] | None = None) -> T:
    """Return ``request()``, which uses the client, or raise a `HubError` that names `action`.

    A write that must not happen twice gives `landed`. It is asked after each attempt whose
    outcome is unknown, and returns the result if the write took effect, else None.
    """
    pauses, patience, in_doubt = list(PAUSES), LONGEST_WAIT, False
    while True:
        try:
            with _with_time_outs():
                return request()
        except json.JSONDecodeError:  # a captive portal, say
            raise Unreachable(
                f"Cannot {action}: what answered is not a Hub. Check the network and HF_ENDPOINT."
            ) from None
        except Exception as error:
            fault = _root(error)
            if fault is None:
                raise
        wait = _wait_after(fault)
        in_doubt = in_doubt or wait is not None
        if in_doubt and landed and (result := landed()) is not None:
            return result
        # Never chained: the client's exceptions hold the request, and with it the token.
        if wait is None or not pauses or wait > patience:
            raise _explain(action, fault) from None
        if wait:
            notice(f"The Hub asks for a pause; trying again in {wait:.0f} s.")
        patience -= wait
        time.sleep(max(wait, pauses.pop(0)))


def _wait_after(fault: BaseException) -> float | None:
    """Return the seconds that the Hub asks to wait, or None if another attempt cannot help."""
    if not isinstance(fault, errors.HfHubHTTPError):
        return 0.0 if isinstance(fault, httpx2.TransportError) else None
    is_passing = fault.response.status_code in (408, 429) or fault.response.is_server_error
    return _asked_wait(fault.response) if is_passing else None


def _asked_wait(response: httpx2.Response) -> float:
    limit = parse_ratelimit_headers(response.headers)
    if limit and limit.remaining == 0:
        return limit.reset_in_seconds
    after = response.headers.get("Retry-After", "")
    return float(after) if after.isdecimal() else 0.0


def _root(error: BaseException | None) -> BaseException | None:
    """Return the Hub's failure, which the client may have wrapped in another exception."""
    known = (httpx2.HTTPError, errors.OfflineModeIsEnabled, errors.FileMetadataError)
    while error is not None and not isinstance(error, known):
        error = error.__cause__
    return error


def _explain(action: str, fault: BaseException) -> HubError:
    start = f"Cannot {action}:"
    if isinstance(fault, errors.OfflineModeIsEnabled):
        return Unreachable(f"{start} HF_HUB_OFFLINE is set. Unset it to use the Hub.")
    later = "Check the network and HF_ENDPOINT, or try later."
    if not isinstance(fault, errors.HfHubHTTPError):
        return Unreachable(f"{start} the Hub did not answer ({fault}). {later}")
    if (wait := _wait_after(fault)) is not None:
        asked = f" and asks to wait {wait:.0f} s" if wait else ""
        return Unreachable(f"{start} the Hub answered {fault.response.status_code}{asked}. {later}")
    if isinstance(fault, errors.GatedRepoError):
        return HubError(f"{start} the repo is gated. Ask for access on its page. {LOG_IN}")
    if isinstance(fault, errors.RepositoryNotFoundError):
        return NotFound(
            f"{start} the repo does not exist, or it is private and you have no token that may "
            f"read it. Check the name. {LOG_IN}"
        )
    if isinstance(fault, errors.RevisionNotFoundError):
        return NotFound(f"{start} the repo has no such version, branch or commit.")
    status = fault.response.status_code
    if status == 401:
        return HubError(f"{start} the token is missing or not valid. {LOG_IN}")
    said = f"the Hub answered {status} ({fault.server_message or fault.response.reason_phrase})."
    if status == 403:
        rights = (right for verbs, right in _RIGHTS.items() if action.startswith(verbs))
        return HubError(f"{start} {said} Use a token {next(rights, _WRITE)}.")
    return {404: NotFound, 409: Conflict, 412: Conflict}.get(status, HubError)(f"{start} {said}")


_running_calls: list[object] = []


@contextmanager
def _with_time_outs() -> Iterator[None]:
    # The session may be the user's own, with proxies and certificates, so it only gets hooks.
    if _add_time_out not in (hooks := get_session().event_hooks)["request"]:
        hooks["request"].append(_add_time_out)
        hooks["response"].append(_refuse_long_wait)
    shows_bars = sys.stderr.isatty() or "ipykernel" in sys.modules
    _running_calls.append(this := object())
    try:
        with nullcontext() if shows_bars else disable_progress_bars():
            yield
    finally:
        _running_calls.remove(this)


def _add_time_out(request: httpx2.Request) -> None:
    if _running_calls and not request.extensions.get("timeout", {}).get("read"):
        seconds = TIMEOUT * (COMMIT_TIMEOUT if "/commit/" in request.url.path else 1)
        request.extensions["timeout"] = httpx2.Timeout(seconds).as_dict()


def _refuse_long_wait(response: httpx2.Response) -> None:
    """The client would sleep for as long as it is asked to."""
    if _running_calls and response.is_error and _asked_wait(response) > LONGEST_WAIT:
        hf_raise_for_status(response)
