import io
import json

import PIL.Image
import pytest

from tdahub.config.dataset import DatasetSpec
from tdahub.data.sources import read_source
from tdahub.errors import DataError
from tdahub.hub.repo import Repo


def png(grey):
    PIL.Image.new("L", (1, 1), grey).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture
def read(hub, monkeypatch):
    monkeypatch.delenv("TDAHUB_DATA_MIRROR", raising=False)

    def read(files, **spec):
        (repo := Repo("alice/pets", "alice")).prepare()
        repo.commit(files, "Add images", parent=repo.resolve())
        return read_source(DatasetSpec(source=repo.id, **spec))[0]

    return read


def test_a_hub_data_set_of_image_folders_is_read(read):
    names = ["test/cat/a.png", "test/dog/a.png", "train/cat/a.png", "train/dog/a.png"]
    table = read({name: png(k) for k, name in enumerate(names)})
    assert (table.inputs.flatten().tolist(), table.labels.tolist()) == ([2, 3], [0, 1])


def test_a_path_outside_the_data_sets_files_is_not_read(read, tmp_path):
    (tmp_path / "mine.png").write_bytes(png(9))
    other = {"bytes": None, "path": str(tmp_path / "mine.png")}
    row = {"file_name": "0.png", "other": other, "label": 0}
    files = {f"train/{k}.png": png(k) for k in range(2)}
    with pytest.raises(DataError, match="none of its own image files"):
        read(files | {"train/metadata.jsonl": json.dumps(row).encode()}, input="other")
