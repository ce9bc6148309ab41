"""A file that someone else has published, pinned by its hash and fetched once."""

from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

import httpx2
from pydantic import Field, field_validator

from tdahub.config import settings
from tdahub.config.strict import Strict, in_lower_case
from tdahub.store.disk import atomic_path
from tdahub.store.manifest import hash_file

MAX_BYTES = 2 * 2**30


class PublishedFile(Strict):
    """A file on the web."""

    url: str = Field(pattern=r"^https?://\S+$", max_length=2000)
    sha256: str = Field(pattern=r"^[0-9a-fA-F]{64}$")

    _in_lower_case = field_validator("sha256", mode="before")(in_lower_case)

    def __str__(self) -> str:
        return self.url

    def fetched(self) -> Path:
        """Return the file in the mirror, or else downloaded; or raise a `ValueError`."""
        suffix = PurePosixPath(urlsplit(self.url).path).suffix
        kept, mirror = (
            settings.home() / "published" / f"{self.sha256}{suffix}",
            settings.data_mirror(),
        )
        for path in [*(mirror.glob(f"published/**/*{suffix}") if mirror else ()), kept]:
            if path.is_file() and hash_file(path) == self.sha256:
                return path
        with atomic_path(kept) as part:
            try:
                self._download(part)
            except (httpx2.HTTPError, httpx2.InvalidURL) as error:
                reason = str(error).partition("\n")[0]
                raise ValueError(f"{reason}. You can save the file as {kept} yourself") from None
            if (found := hash_file(part)) != self.sha256:
                raise ValueError(f"its sha256 is {found}, and the card has {self.sha256}")
        return kept

    def _download(self, path: Path) -> None:
        with (
            httpx2.stream("GET", self.url, follow_redirects=True) as reply,
            path.open("wb") as file,
        ):
            for chunk in reply.raise_for_status().iter_bytes():
                file.write(chunk)
                if file.tell() > MAX_BYTES:
                    raise ValueError(f"it is over the limit of {MAX_BYTES:,} bytes")
