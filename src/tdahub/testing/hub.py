"""A Hub on this machine, and this process pointed at it."""

import os
import ssl
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import parse_qs, unquote, urlsplit

import httpx2
from datasets import config as datasets_config
from huggingface_hub import HfApi, HfFileSystem, constants, set_client_factory
from huggingface_hub.utils import _http

from tdahub.errors import HubError
from tdahub.testing.hub_server import discussions, reading, writing  # noqa: F401 (their routes)
from tdahub.testing.hub_server.state import ROUTES, Hub, Refusal, Request, Response, reply

_UNSET = (
    *("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_OIDC_RESOURCE", "HUGGINGFACE_CO_STAGING"),
    *("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "TRANSFORMERS_OFFLINE"),
)


class Server(ThreadingHTTPServer):
    """Every request is logged in `requests` and given to `respond`, which a test may replace.

    If that raises `ConnectionError`, the connection is dropped.
    """

    request_queue_size = 64

    def __init__(self, hub: Hub) -> None:
        super().__init__(("127.0.0.1", 0), _Connection)
        self.hub = hub
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests: list[str] = []
        self.respond: Callable[[Request], Response] = self.answer
        self._lock = threading.Lock()

    def answer(self, request: Request) -> Response:
        """Return what a healthy Hub would."""
        try:
            with self._lock:
                content = self._dispatch(request)
        except Refusal as refusal:
            return refusal.response
        except (KeyError, ValueError) as error:
            return Refusal(400, f"Malformed request: {error!r}").response
        return content if isinstance(content, Response) else reply(content)

    def _dispatch(self, request: Request) -> Any:
        asked = "GET" if request.method == "HEAD" else request.method
        for method, pattern, handler in ROUTES:
            if method == asked and (match := pattern.fullmatch(request.path)):
                parts: dict[str, Any] = {
                    name: unquote(text) for name, text in match.groupdict().items() if text
                }
                if "repo_id" in parts:
                    kind = parts.pop("kind", "model")
                    parts["repo"] = self.hub.repo(request, kind, parts.pop("repo_id"))
                return handler(self.hub, request, **parts)
        raise Refusal(404, f"The local Hub does not serve {request.method} {request.path}")


class _Connection(BaseHTTPRequestHandler):
    server: Server
    disable_nagle_algorithm = True

    def _serve(self) -> None:
        url = urlsplit(self.path)
        self.server.requests.append(f"{self.command} {url.path}")
        with suppress(ConnectionError):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            request = Request(self.command, url.path, parse_qs(url.query), self.headers, body)
            response = self.server.respond(request)
            self.send_response(response.status)
            for name, value in ({"Content-Length": len(response.body)} | response.headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(response.body)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = _serve

    def log_message(self, format: str, *args: Any) -> None:
        """Keep stderr quiet."""


@contextmanager
def serve(organizations: Mapping[str, Collection[str]]) -> Iterator[Server]:
    with Server(Hub(organizations)) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def local_hub(*, organizations: Mapping[str, Collection[str]] | None = None) -> Iterator[str]:
    """Run an empty Hub on the loopback interface and yield its URL.

    A token is a user's name: ``alice`` may write under ``alice/``, and ``alice:read`` is her
    read-only token. ``alice:files`` may write, but not open or close pull requests. Until the block
    ends, this process and its children use that Hub, are logged out, and have empty Hub caches.
    ``TDAHUB_HOME`` is temporary too, unless it is set.

    Parameters
    ----------
    organizations : mapping, optional
        The users who may write under each further namespace.
    """
    with serve(organizations or {}) as server, redirected(server.url):
        yield server.url


@contextmanager
def redirected(url: str) -> Iterator[None]:
    """Point the Hub client at `url`. It read its settings at import, so they are set twice."""
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tdahub-hub-")))
        paths: dict[str, Any] = {
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN_PATH": str(home / "token"),
        }
        variables = {
            **paths,
            "HF_ENDPOINT": url,
            "HF_DATASETS_CACHE": str(home / "datasets"),
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "TDAHUB_HOME": os.environ.get("TDAHUB_HOME") or str(home / "tdahub"),
            "no_proxy": ",".join(filter(None, [os.environ.get("no_proxy"), "127.0.0.1"])),
        }
        stack.enter_context(patch.dict(os.environ, variables))
        for name in _UNSET:
            os.environ.pop(name, None)
        endpoint = _endpoint(url, instead_of={constants.ENDPOINT, constants._HF_DEFAULT_ENDPOINT})
        stack.enter_context(patch.object(HfApi, "endpoint", endpoint, create=True))
        stack.enter_context(
            patch.multiple(
                constants,
                ENDPOINT=url,
                HUGGINGFACE_CO_URL_TEMPLATE=url + "/{repo_id}/resolve/{revision}/{filename}",
                HF_STORED_TOKENS_PATH=str(home / "stored_tokens"),
                HF_HUB_DISABLE_XET=True,
                HF_HUB_DISABLE_TELEMETRY=True,
                HF_HUB_OFFLINE=False,
                **paths,
            )
        )
        stack.enter_context(
            patch.multiple(
                datasets_config,
                HF_ENDPOINT=url,
                HUB_DATASETS_URL=url + "/datasets/{repo_id}/resolve/{revision}/{path}",
                HF_DATASETS_CACHE=home / "datasets",
                DOWNLOADED_DATASETS_PATH=home / "datasets/downloads",
                EXTRACTED_DATASETS_PATH=home / "datasets/downloads/extracted",
                HF_UPDATE_DOWNLOAD_COUNTS=False,
                USE_PARQUET_EXPORT=False,
                HF_HUB_OFFLINE=False,
                HF_DATASETS_OFFLINE=False,
            )
        )
        stack.callback(set_client_factory, _http._GLOBAL_CLIENT_FACTORY)
        set_client_factory(_loopback_client)
        stack.callback(HfFileSystem.clear_instance_cache)
        HfFileSystem.clear_instance_cache()
        yield


def _endpoint(url: str, instead_of: Collection[str]) -> property:
    """Return an ``HfApi.endpoint`` that also redirects the clients that were made earlier."""

    def read(api: HfApi) -> str:
        own = vars(api)["endpoint"]
        return url if own in instead_of else own

    return property(read, lambda api, value: vars(api).update(endpoint=value))


def _loopback_client() -> httpx2.Client:
    hooks = [_stay_on_this_machine, _http.hf_request_event_hook]
    return httpx2.Client(
        event_hooks={"request": hooks},
        follow_redirects=True,
        timeout=None,
        trust_env=False,
        verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),  # plain HTTP: load no certificates
    )


def _stay_on_this_machine(request: httpx2.Request) -> None:
    if request.url.host not in ("127.0.0.1", "localhost"):
        raise HubError(f"local_hub() is active, so a request to {request.url.host} was not sent.")
