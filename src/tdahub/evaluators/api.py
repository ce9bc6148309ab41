"""A language model behind an OpenAI-compatible server."""

import json
import math
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from tdahub._progress import notice
from tdahub.config.settings import home
from tdahub.errors import ConfigError, EvaluatorError
from tdahub.evaluators.api_config import ApiConfig
from tdahub.evaluators.echo import NEEDS, Echo
from tdahub.evaluators.generative_model import Continuation, GenerativeModel, Tokens
from tdahub.store.disk import write_text
from tdahub.store.manifest import hash_json

# Raise this with any change to what a reply is taken to mean: it empties the caches.
_FORMAT_VERSION = 1
_NOISE = 0.03  # between two runs of one model, on a server that batches in half precision
_UNFINISHED = "Counting up: 1, 2, 3, 4,"


def api_to_generative_model(model: str, config: ApiConfig | None = None) -> "ApiModel":
    """Return the model that a server calls `model`, for `GenerativeEvaluator`. Nothing is sent.

    Without `config`, the address and the key come from the environment: see `ApiConfig`.
    """
    if not isinstance(model, str) or not model.strip() or not isinstance(config, ApiConfig | None):
        raise ConfigError(
            "Give the server's name for the model first, and then any ApiConfig: "
            'api_to_generative_model("name", ApiConfig(base_url=...)).'
        )
    return ApiModel(model, config or ApiConfig())


_ADVICE = {
    404: "Check the model's name, and base_url, which usually ends in /v1.",
    429: "Lower max_concurrency or raise max_retries.",
}


class Client:
    def __init__(self, model: str, config: ApiConfig) -> None:
        try:
            import openai  # noqa: F401
        except ImportError as error:
            raise ConfigError(
                "A model behind an API needs the openai package: pip install 'tdahub[api]'."
            ) from error
        self._model, self._config = model, config
        self._slots = threading.Semaphore(config.max_concurrency)
        self._counting = threading.Lock()
        self.sent = 0
        self.server = f"{model} at {config.base_url}"

    def require(self, count: int) -> None:
        """Refuse `count` more requests if they would pass the limit."""
        limit = self._config.max_requests
        if limit is not None and self.sent + count > limit:
            raise EvaluatorError(
                f"This needs {count:,} request{'s' * (count > 1)} to {self.server}, and "
                f"max_requests={limit:,} leaves {limit - self.sent:,}. Raise it, or ask for less."
            )

    def complete(self, text: str) -> bytes:
        """Return the body of the reply that echoes `text` and adds one token."""
        import openai

        with self._counting:
            self.require(1)
            self.sent += 1
            client = self._openai
        body = {"model": self._model, "prompt": text, "echo": True, "logprobs": 1}
        body |= {"max_tokens": 1, "temperature": 0}
        attempts = f"{self._config.max_retries + 1} attempt{'s' * bool(self._config.max_retries)}"
        try:
            with self._slots:
                # Only this endpoint can echo, and the package has deprecated its method for it.
                return client.post("/completions", body=body, cast_to=bytes)
        except openai.APITimeoutError:
            fault = (
                f"timed out after {self._config.timeout:g} s in {attempts}. Raise timeout or "
                "lower max_concurrency."
            )
        except openai.APIStatusError as error:
            fault = self._refusal(error.status_code, error.response.text)
        except openai.OpenAIError:
            fault = f"could not be reached in {attempts}. Check base_url, and that it is running."
        # Outside the handlers, so that no chained error carries the request and its headers.
        raise EvaluatorError(f"{self.server} {fault}")

    @cached_property
    def _openai(self) -> Any:
        import openai

        return openai.OpenAI(
            base_url=self._config.base_url,
            api_key=self._config._key or "none",
            timeout=self._config.timeout,
            max_retries=self._config.max_retries,
            # Prompts go to the address that the user gave, and to no other.
            http_client=openai.DefaultHttpxClient(follow_redirects=False),
        )

    def _refusal(self, status: int, body: str) -> str:
        if status in (401, 403):  # Such replies tend to quote a part of the key.
            return f"refused the key ({status}). Set api_key or OPENAI_API_KEY."
        if status < 400:
            return f"answered {status}, a redirect. Give the final address as base_url."
        if key := self._config._key:
            # Any word with a piece of the key goes, however the server cut or escaped it.
            pieces = {key[start : start + 6] for start in range(max(len(key) - 5, 1))}
            words = body[:2000].split()
            body = " ".join("<key>" if any(p in word for p in pieces) else word for word in words)
        advice = _ADVICE.get(status, NEEDS if status < 500 else "See the server's log.")
        return f"answered {status}: {body[:300]!r}. {advice}"


class ApiModel(GenerativeModel):
    """One request a continuation, unless the cache has it."""

    def __init__(self, model: str, config: ApiConfig) -> None:
        self._name, self._config = model, config
        self._client = Client(model, config)
        self._checking = threading.Lock()
        self._seen_to_align = False
        # Whether replies from an earlier run are seen to be this server's, and this run's own.
        self._cache_agrees, self._own = False, set[Continuation]()

    def __repr__(self) -> str:
        return f"<{self._name} at {self._config.base_url}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return ApiModel, (self._name, self._config)

    def __deepcopy__(self, memo: Any) -> Self:
        """Copies share the limits on requests."""
        return self

    def _identity(self) -> Any:
        return hash_json([_FORMAT_VERSION, self._config.base_url, self._name])

    def _count(self, continuations: Iterable[Continuation]) -> int:
        if not self._config.cache:
            return sum(1 for _ in continuations)
        cached = {each: bool(self._cached(each)) for each in {*continuations} - self._own}
        to_compare = any(cached.values()) and not self._cache_agrees
        return sum(not found for found in cached.values()) + to_compare

    def _announce(self, continuations: Iterable[Continuation]) -> None:
        if count := self._count(continuations):
            self._client.require(count)
            notice(f"{count:,} request{'s' * (count > 1)} to send to {self._client.server}")

    def _tokens(self, continuations: Sequence[Continuation]) -> list[Tokens]:
        failed = threading.Event()

        def fetch(continuation: Continuation) -> Tokens:
            try:
                return [] if failed.is_set() else self._fetch(continuation)
            except BaseException:
                failed.set()
                raise

        # On a failure or Ctrl-C, map drops what has not begun; the rest reaches the cache.
        with ThreadPoolExecutor(self._config.max_concurrency) as pool:
            return list(pool.map(fetch, continuations))

    def _fetch(self, continuation: Continuation) -> Tokens:
        if tokens := self._cached(continuation):
            with self._checking:
                if not self._cache_agrees and continuation not in self._own:
                    self._compare(continuation, tokens)
            return tokens
        echo = self._echo("".join(continuation))
        tokens = echo.output(continuation)
        with self._checking:
            if echo.stopped and not self._seen_to_align and self._echo(_UNFINISHED).stopped:
                raise EvaluatorError(
                    f"{self._client.server} generates nothing, even after {_UNFINISHED!r}, so its "
                    "log-probabilities cannot be checked for a shift. Check the model it serves."
                )
            self._seen_to_align = True
        if self._config.cache:
            path = self._path(continuation)
            self._own.add(continuation)
            try:
                write_text(path, json.dumps({"tokens": tokens, "sha256": hash_json(tokens)}))
            except OSError as error:
                raise EvaluatorError(
                    f"Cannot keep a reply in {path.parent}: {error}. Free some space, or give "
                    "ApiConfig another cache_dir."
                ) from error
        return tokens

    def _compare(self, continuation: Continuation, cached: Tokens) -> None:
        """Ask for one kept reply again, since other weights may have taken the model's name."""
        now = self._echo("".join(continuation)).output(continuation)
        before, after = (sum(log_prob for _, log_prob in tokens) for tokens in (cached, now))
        if not math.isclose(before, after, rel_tol=_NOISE, abs_tol=_NOISE):
            raise EvaluatorError(
                f"{self._client.server} now gives the log-probability {after:.3g} where it gave "
                f"{before:.3g}, so it serves another model. Delete the old replies in "
                f"{self._path(continuation).parent}."
            )
        self._cache_agrees = True

    def _echo(self, text: str) -> Echo:
        return Echo(self._client.complete(text), text, self._client.server)

    def _path(self, continuation: Continuation) -> Path:
        root = self._config.cache_dir or home() / "replies"
        return root / self._identity()[:16] / f"{hash_json(continuation)[:32]}.json"

    def _cached(self, continuation: Continuation) -> Tokens | None:
        if self._config.cache:
            with suppress(OSError, ValueError, KeyError, TypeError):
                entry = json.loads(self._path(continuation).read_bytes())
                if entry["sha256"] == hash_json(entry["tokens"]):
                    return [(token, log_prob) for token, log_prob in entry["tokens"]]
        return None
