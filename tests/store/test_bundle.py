import json
import shutil

import pytest
import torch

from tdahub import Benchmark
from tdahub.errors import IntegrityError
from tdahub.store.tensors import hash_tensors, load_checkpoint, load_tensors, save_checkpoint


@pytest.fixture
def folder(digits, tmp_path):
    return shutil.copytree(digits("class_detection").path, tmp_path / "copy")


def edit_manifest(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def test_a_moved_bundle_keeps_its_fingerprint(digits, folder):
    assert Benchmark.load_pretrained(folder).fingerprint == digits("class_detection").fingerprint


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "bytes, not"),
        (lambda path: path.write_bytes(path.read_bytes()[::-1]), "SHA-256"),
    ],
)
def test_damage_to_any_file_is_found_and_named(folder, damage, message):
    names = json.loads((folder / "manifest.json").read_text())["files"]
    on_disk = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    assert on_disk == {*names, "manifest.json"}
    for name in names:
        content = (folder / name).read_bytes()
        damage(folder / name)
        with pytest.raises(IntegrityError, match=f"{name} .*{message}"):
            Benchmark.load_pretrained(folder)
        (folder / name).write_bytes(content)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(format_version=4, files=None), "format_version 4.*Upgrade"),
        (lambda m: m.update(format_version="1"), "damaged"),
        (lambda m: m.pop("files"), "damaged"),
        (lambda m: m.update(fingerprint="0" * 64), "does not match the fingerprint"),
        (lambda m: m["files"].pop("truth.safetensors"), "truth.safetensors is not listed"),
        (lambda m: m["files"].pop("checkpoints/epoch_000020.safetensors"), "fingerprint"),
        (lambda m: m["files"].pop("data/train.parquet"), "lacks data/train.parquet"),
        *[
            (lambda m, p=path: m["files"].update({p: m["files"]["README.md"]}), "not a path inside")
            for path in ("../x", "/etc/x", "a/../../x", "C:\\x", "a//b", "")
        ],
    ],
)
def test_a_bad_manifest_is_refused(folder, change, message):
    edit_manifest(folder, change)
    with pytest.raises(IntegrityError, match=message):
        Benchmark.load_pretrained(folder)


def test_a_folder_without_a_manifest_is_no_bundle(folder):
    (folder / "manifest.json").unlink()
    with pytest.raises(IntegrityError, match="has no manifest.json"):
        Benchmark.load_pretrained(folder)


def test_a_checkpoint_that_the_manifest_does_not_list_is_never_used(folder):
    (folder / "checkpoints/epoch_999999.safetensors").write_bytes(b"stray")
    assert Benchmark.load_pretrained(folder).checkpoints[-1].name == "epoch_000020.safetensors"


def test_tied_weights_and_the_learning_rate_survive_a_checkpoint(tmp_path):
    def tied():
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
        model[1].weight = model[0].weight
        return model

    saved, loaded = tied(), tied()
    save_checkpoint(tmp_path / "c.safetensors", saved, 0.1 + 0.2)
    assert load_checkpoint(loaded, tmp_path / "c.safetensors") == 0.1 + 0.2
    assert hash_tensors(loaded.state_dict()) == hash_tensors(saved.state_dict())


def test_a_checkpoint_is_as_readable_as_any_new_file(tmp_path):
    save_checkpoint(tmp_path / "c.safetensors", torch.nn.Linear(1, 1), 0.1)
    (tmp_path / "other").touch()
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


def partly_frozen(value):
    model = torch.nn.Sequential(*(torch.nn.Linear(3, 3) for _ in range(3)))
    model[1].weight = model[0].weight
    model[0].weight.data.fill_(value)
    model[:2].requires_grad_(False)
    return model


def test_checkpoints_share_their_frozen_weights_and_lose_no_bit(tmp_path):
    saved, other, blank = map(partly_frozen, (0.5, 0.1, 2))
    paths = [tmp_path / "checkpoints" / f"{name}.safetensors" for name in "ab"]
    for path, model in zip(paths, (saved, other), strict=True):
        save_checkpoint(path, model, 0.1, frozen_once=True)
        assert load_checkpoint(blank, path) == 0.1
        assert hash_tensors(blank.state_dict()) == hash_tensors(model.state_dict())
    assert [len(load_tensors(path)) for path in paths] == [2, 6]
    frozen = load_tensors(tmp_path / "frozen.safetensors")
    assert [weight.itemsize for _, weight in sorted(frozen.items())] == [4, 2, 4]

    (tmp_path / "frozen.safetensors").unlink()
    save_checkpoint(paths[1], other, 0.1, frozen_once=True)
    with pytest.raises(IntegrityError, match="holds the trained weights only"):
        load_checkpoint(blank, paths[0])


def test_a_tensor_hashes_by_its_values_however_they_lie_in_memory():
    grid = torch.arange(12.0).view(3, 4)
    for view in (grid[1:2, 2], grid[:, 1], grid.T, grid[2, 3], grid[1:, 1:2].T):
        plain = torch.tensor(view.tolist())
        assert hash_tensors({"x": view}) == hash_tensors({"x": plain})
