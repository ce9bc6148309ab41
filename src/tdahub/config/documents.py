"""YAML as people write it, and JSON, within limits that keep a hostile file cheap to refuse."""

import io
import json
import re
from pathlib import Path
from typing import IO, Any

import yaml

from tdahub.errors import ConfigError

MAX_BYTES = 128 * 1024
MAX_VALUES = 20_000
MAX_DEPTH = 16
JSON_BYTES = 16 * 2**20
LARGE_JSON_BYTES = 256 * 2**20  # for what grows with the queries or the entries
JSON_DEPTH = 32


class _Loader(yaml.SafeLoader):
    """Counts what aliases expand to as it reads, since merge keys (``<<``) would copy it all."""

    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        self._sizes: dict[yaml.Node, int] = {}
        self._count = 0

    def compose_node(self, parent: Any, index: Any) -> yaml.Node:
        before, is_alias = self._count, self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        if is_alias and node not in self._sizes:  # it is inside its own anchor
            raise RecursionError
        self._count += self._sizes[node] if is_alias else 1
        self._sizes[node] = self._count - before
        if self._count > 2 * MAX_VALUES:  # here keys count too
            raise OverflowError
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            # PyYAML would keep the last of the two without a word.
            if key.value in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"the key {key.value!r} is given twice", problem_mark=key.start_mark
                )
            seen.add(key.value)
        return node

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        # YAML 1.1 reads 010 as eight.
        return int(node.value) if node.value.isdecimal() else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


# YAML 1.1 reads 1e-3 as text.
for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver(
        "tag:yaml.org,2002:float",
        re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"),
        list("-+.0123456789"),
    )


def read_yaml(path: Path) -> Any:
    content = io.BytesIO(_read(path, str(path), MAX_BYTES))
    content.name = str(path)  # for PyYAML's messages
    try:
        return parse_yaml(content, str(path))
    except ConfigError as error:
        before, found, _ = content.getvalue().partition("\u00a0".encode())
        if not found:
            raise
        line = before.count(b"\n") + 1
        raise ConfigError(
            f"{error}\nLine {line} has a no-break space (U+00A0), as text from a web page does. "
            "Replace each by a plain space."
        ) from None


def parse_yaml(text: str | IO[bytes], where: str) -> Any:
    try:
        document = yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{where} is not valid YAML: {error}") from error
    except RecursionError:
        raise _too_deep(where, MAX_DEPTH) from None
    except OverflowError:
        raise _too_many(where, MAX_VALUES) from None
    check_size(document, where)
    return document


def read_json(path: Path, where: str | None = None, *, max_bytes: int = JSON_BYTES) -> Any:
    where = where or str(path)
    return parse_json(_read(path, where, max_bytes), where, max_bytes=max_bytes)


def parse_json(content: bytes, where: str, *, max_bytes: int = JSON_BYTES) -> Any:
    """Parse at most `max_bytes`, and a sixteenth as many values: each costs far more parsed."""
    check_bytes(len(content), where, max_bytes)
    max_values = max(max_bytes // 16, MAX_VALUES)
    if sum(map(content.count, (b",", b"[", b"{"))) > max_values:
        raise _too_many(where, max_values)
    try:
        document = json.loads(content)
    except ValueError as error:
        raise ConfigError(f"{where} is not JSON: {error}") from None
    except RecursionError:
        raise _too_deep(where, JSON_DEPTH) from None
    check_size(document, where, JSON_DEPTH, max_values)
    return document


def to_yaml(document: Any) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def check_size(document: Any, where: str, depth: int = MAX_DEPTH, most: int = MAX_VALUES) -> None:
    """Refuse a document that is too deep or too large once its aliases are expanded."""
    level, count = [document], 0
    for _ in range(depth + 1):
        parents = [x for x in level if isinstance(x, (list, tuple)) or hasattr(x, "items")]
        if (count := count + sum(map(len, parents))) > most:
            raise _too_many(where, most)
        level = [child for x in parents for child in (x.values() if hasattr(x, "items") else x)]
    if level:
        raise _too_deep(where, depth)


def check_bytes(size: int, where: str, max_bytes: int) -> None:
    if size > max_bytes:
        limit = f"{max_bytes >> 20} MiB" if max_bytes >> 20 else f"{max_bytes >> 10} KiB"
        raise ConfigError(f"{where} is larger than the limit of {limit}.")


def _read(path: Path, where: str, max_bytes: int) -> bytes:
    try:
        check_bytes(path.stat().st_size, where, max_bytes)
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)  # a pipe has no size
    except OSError as error:
        raise ConfigError(f"Cannot read {where}: {error.strerror}.") from error
    check_bytes(len(content), where, max_bytes)
    return content


def _too_deep(where: str, limit: int) -> ConfigError:
    return ConfigError(f"{where} nests deeper than the limit of {limit} levels.")


def _too_many(where: str, limit: int) -> ConfigError:
    return ConfigError(f"{where} holds more than the limit of {limit:,} values.")
