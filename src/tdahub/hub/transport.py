"""One policy of time-outs, retries and error messages for every call to the Hub.

The client has no time-out on most requests, and where it retries it sleeps for as long as the
server asks. It is therefore given a session that fails fast during our calls, and `call` does the
waiting. Other requests in this process are sent as before.
"""

import json
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import httpx2
from huggingface_hub import constants, errors, get_session, set_client_factory
from huggingface_hub.utils import _http, disable_progress_bars, parse_ratelimit_headers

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


class _Transient(Exception):
    """A failure worth another attempt. The client does not know the type, so lets it through."""

    def __init__(self, reason: str, wait: float = 0.0) -> None:
        super().__init__(reason)
        self.wait = wait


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
            with _failing_fast():
                return request()
        except json.JSONDecodeError:  # a captive portal, say
            raise Unreachable(
                f"Cannot {action}: what answered is not a Hub. Check the network and HF_ENDPOINT."
            ) from None
        except Exception as error:
            fault = _root(error)
            if fault is None:
                raise
        in_doubt = in_doubt or isinstance(fault, _Transient)
        if in_doubt and landed and (result := landed()) is not None:
            return result
        # Never chained: the client's exceptions hold the request, and with it the token.
        if not isinstance(fault, _Transient) or not pauses or fault.wait > patience:
            raise _explain(action, fault) from None
        if fault.wait:
            notice(f"The Hub asks for a pause; trying again in {fault.wait:.0f} s.")
        patience -= fault.wait
        time.sleep(max(fault.wait, pauses.pop(0)))


def _root(error: BaseException | None) -> BaseException | None:
    """Return the Hub's failure, which the client may have wrapped in another exception."""
    known = (_Transient, httpx2.HTTPError, errors.OfflineModeIsEnabled, errors.FileMetadataError)
    while error is not None and not isinstance(error, known):
        error = error.__cause__
    return error


def _explain(action: str, fault: BaseException) -> HubError:
    start = f"Cannot {action}:"
    if isinstance(fault, errors.OfflineModeIsEnabled):
        return Unreachable(f"{start} HF_HUB_OFFLINE is set. Unset it to use the Hub.")
    if not isinstance(fault, errors.HfHubHTTPError):
        return Unreachable(f"{start} {fault}. Check the network and HF_ENDPOINT, or try later.")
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


_lock = threading.Lock()
_callers: list[int] = []  # the threads that are inside a call
_restore = ExitStack()  # the settings of the client, once the last of them leaves


@contextmanager
def _failing_fast() -> Iterator[None]:
    with _lock:
        if not isinstance(get_session(), _Session):
            set_client_factory(partial(_Session, _http._GLOBAL_CLIENT_FACTORY))
        if not _callers:
            # Xet transfers run in native code, out of reach of these time-outs.
            _restore.callback(
                setattr, constants, "HF_HUB_DISABLE_XET", constants.HF_HUB_DISABLE_XET
            )
            constants.HF_HUB_DISABLE_XET = True
            if not sys.stderr.isatty() and "ipykernel" not in sys.modules:
                _restore.enter_context(disable_progress_bars())
        _callers.append(threading.get_ident())
    try:
        yield
    finally:
        with _lock:
            _callers.remove(threading.get_ident())
            if not _callers:
                _restore.close()


class _Session(httpx2.Client):
    """Sends through a session of the earlier factory, whose proxies and certificates so hold."""

    def __init__(self, factory: Callable[[], httpx2.Client]) -> None:
        self._own = own = factory()
        settings = {name: getattr(own, name) for name in ("headers", "cookies", "timeout")}
        super().__init__(transport=httpx2.BaseTransport(), **settings)

    def close(self) -> None:
        self._own.close()

    def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        uploading = request.method == "PUT" and _callers  # from the client's own threads
        if not uploading and threading.get_ident() not in _callers:
            return self._own.send(request, **options)
        seconds = TIMEOUT * (COMMIT_TIMEOUT if "/commit/" in request.url.path else 1)
        request.extensions["timeout"] = httpx2.Timeout(seconds).as_dict()
        try:
            response = self._own.send(request, **options)
        except httpx2.TimeoutException:
            raise _Transient(f"the Hub did not answer for {seconds:g} s") from None
        except httpx2.TransportError as error:
            raise _Transient(f"the connection to the Hub failed ({error})") from None
        if response.status_code in (408, 429) or response.is_server_error:
            response.close()
            wait = _asked_wait(response)
            reason = f"the Hub answered {response.status_code} {response.reason_phrase}"
            raise _Transient(f"{reason} and asks to wait {wait:.0f} s" if wait else reason, wait)
        return response


def _asked_wait(response: httpx2.Response) -> float:
    limit = parse_ratelimit_headers(response.headers)
    if limit and limit.remaining == 0:
        return limit.reset_in_seconds
    after = response.headers.get("Retry-After", "")
    return float(after) if after.isdecimal() else 0.0
