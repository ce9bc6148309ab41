"""A Hub on this machine, and this process pointed at it."""

import os
import ssl
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import httpx2
from datasets import config as datasets_config
from huggingface_hub import HfApi, HfFileSystem, constants, set_client_factory
from huggingface_hub.utils import _http

from tdahub.errors import HubError
from tdahub.testing.hub_server.server import serve

_UNSET = (
    *("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_OIDC_RESOURCE", "HUGGINGFACE_CO_STAGING"),
    *("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "TRANSFORMERS_OFFLINE"),
)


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
