"""The files of results and comparisons: JSON with a format version, checked when it is read."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tdahub.config import documents
from tdahub.errors import ConfigError, IntegrityError
from tdahub.store.disk import write_text
from tdahub.store.manifest import format_version

# Version 2 added a result's summary, credit and recipe, and version 3 its sizes in bytes.
FORMAT_VERSION = 3


@contextmanager
def reading(data: Any, kind: str, where: str) -> Iterator[None]:
    """Check the version of `data`, and report what the block finds missing or wrong in it."""
    format_version(data, FORMAT_VERSION, f"{where}, as a {kind},")
    try:
        yield
    except ValidationError as error:
        fault = error.errors()[0]
        place = "".join(f"{part}: " for part in fault["loc"])
        raise IntegrityError(f"{where} is not a whole {kind}: {place}{fault['msg']}.") from None
    except KeyError as error:
        raise IntegrityError(f"{where} is not a whole {kind}: it lacks {error}.") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise IntegrityError(f"{where} is not a whole {kind}: {error}.") from None


def read_json(path: str | Path) -> Any:
    try:
        return documents.read_json(Path(path), max_bytes=documents.LARGE_JSON_BYTES)
    except ConfigError as error:
        raise IntegrityError(str(error)) from error


def write_json(data: Mapping[str, Any], path: str | Path | None) -> str:
    return write_output(json.dumps(data, allow_nan=False) + "\n", path)


def write_output(text: str, path: str | Path | None) -> str:
    """Return `text`, and write it to `path` if there is one."""
    if path is not None:
        try:
            write_text(Path(path), text)
        except OSError as error:
            raise IntegrityError(f"Cannot write {path}: {error.strerror}.") from error
    return text
