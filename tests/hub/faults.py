"""A loopback Hub that misbehaves on request. Import the `hub` fixture from here."""

import re
import time
from types import SimpleNamespace

import huggingface_hub as hf
import pytest

from tdahub.hub import transport
from tdahub.hub.repo import accounts
from tdahub.testing.hub import redirected, serve
from tdahub.testing.hub_server.state import Response


@pytest.fixture
def hub(monkeypatch, tmp_path):
    impatient = SimpleNamespace(sleep=lambda seconds: None)  # for the client's own retries
    monkeypatch.setattr(transport, "PAUSES", (0, 0, 0))
    monkeypatch.setattr("huggingface_hub.utils._http.time", impatient)
    monkeypatch.setattr("huggingface_hub.file_download.time", impatient)
    accounts.clear()
    monkeypatch.setenv("TDAHUB_HOME", str(tmp_path / "home"))
    with serve({"lab": ["alice", "bob"]}) as server, redirected(server.url):
        yield server


def push_to(repo, number, add, delete=()):
    """Commit to a pull request with the plain client, and return the sha."""
    operations = [*map(hf.CommitOperationAdd, add, add.values())]
    operations += map(hf.CommitOperationDelete, delete)
    where = {"repo_type": "dataset", "revision": f"refs/pr/{number}"}
    return repo.api.create_commit(repo.id, operations, commit_message="More", **where).oid


def comments(repo, number):
    events = repo.api.get_discussion_details(repo.id, number, repo_type="dataset").events
    return [(each.author, each.content) for each in events if each.type == "comment"]


def inject(hub, pattern, fault, times=1):
    """Let ``fault(answer)`` respond to the next matching requests; return those that it met."""
    healthy, met = hub.respond, []

    def respond(request):
        if len(met) < times and re.search(pattern, f"{request.method} {request.path}"):
            met.append(request)
            return fault(lambda: healthy(request))
        return healthy(request)

    hub.respond = respond
    return met


def error_before(answer):
    return Response(503, b"<html>Service unavailable</html>")


def error_after(answer):
    answer()
    return Response(500)


def drop_before(answer):
    raise ConnectionAbortedError


def drop_after(answer):
    answer()
    raise ConnectionAbortedError


def rate_limit(answer):
    return Response(429)


def silence(answer):
    time.sleep(60)
    raise ConnectionAbortedError


def flip_a_byte(answer):
    response = answer()
    response.body = response.body[:-1] + bytes([response.body[-1] ^ 1])
    return response


def truncate(answer):
    response = answer()
    response.body = response.body[:-1]
    return response


def cut_off(answer):
    response = answer()
    response.headers["Content-Length"] = str(len(response.body))
    response.body = response.body[:-1]
    return response


PASSING_FAULTS = [error_before, error_after, drop_before, drop_after, rate_limit]
