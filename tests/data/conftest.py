import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tdahub.config.dataset import DatasetSpec
from tdahub.data.sources import read_sources


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """``publish(x=[...], label=[...])`` puts a split of org/name in a data mirror."""
    monkeypatch.setenv("TDAHUB_DATA_MIRROR", str(tmp_path))
    folder = tmp_path / "org/name"
    folder.mkdir(parents=True)
    return lambda split="train", **columns: pq.write_table(
        pa.table(columns), folder / f"{split}.parquet"
    )


@pytest.fixture
def save(tmp_path):
    def save(content, name="rows.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(tmp_path / name)

    return save


@pytest.fixture
def tables():
    """``tables(train=spec, eval=spec)`` reads them; a spec is a source or a dict."""

    def read(kind="tensors", labels="classes", **specs):
        specs = {
            role: DatasetSpec(**spec) if isinstance(spec, dict) else DatasetSpec(source=str(spec))
            for role, spec in specs.items()
        }
        return [table for table, _ in read_sources(specs, kind, labels=labels).values()]

    return read
