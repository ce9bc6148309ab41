"""Seeded property tests of manifests and cache keys."""

import json
from collections import OrderedDict
from contextlib import suppress

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tdahub.errors import IntegrityError
from tdahub.store.code_hash import hash_arguments
from tdahub.store.explanation_key import Key, Record
from tdahub.store.explanations import Entry
from tdahub.store.manifest import (
    Manifest,
    damaged_files,
    list_files,
    read_manifest,
    write_manifest,
)

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)

WORDS = st.text("abAB01_ :#'-é", max_size=4)  # no path, which would count by its content
FINITE = st.floats(allow_nan=False, allow_infinity=False)
SCALARS = st.none() | st.booleans() | st.integers() | FINITE | WORDS
JSON = st.recursive(
    SCALARS, lambda part: st.lists(part, max_size=3) | st.dictionaries(WORDS, part, max_size=3),
    max_leaves=6,
)  # fmt: skip
FILES = st.dictionaries(
    st.sampled_from(["a", "b.json", "c/d.safetensors", "c/e/f", "g-1_.x"]),
    st.binary(min_size=1, max_size=20),
    min_size=1,
)
TEXT = st.sampled_from(["x", "null", "no", "1e3", "010", "a: b", "#", "é", "0" * 64, "2020-01-01"])
FIELDS = {
    **dict.fromkeys(["model", "training_data", "measurement", "expl_kwargs", "offered"], TEXT),
    "name": st.sampled_from(["a", "a-b", "1.0"]),
    "explainer": st.sampled_from(["m.A", "n.A", "m.f.<locals>.A", "m./../A"]),
    "kind": st.sampled_from(["queries", "self_influence", "randomized"]),
    "max_eval_n": st.none() | st.integers(1),
    "eval_seed": st.none() | st.integers(),
    "split": st.none() | TEXT,
    "queries": TEXT,
    "seed": st.integers(0),
}
KEYS = st.builds(Key, **FIELDS)


def filled(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    write_manifest(folder, manifest := Manifest("0" * 64, list_files(folder)))
    return manifest


@seeded
@given(FILES, st.data())
def test_a_manifest_reads_back_and_finds_exactly_the_changed_file(tmp_path_factory, files, data):
    manifest = filled(folder := tmp_path_factory.mktemp("bundle"), files)
    assert read_manifest(folder) == manifest
    assert manifest.files.keys() == files.keys()
    assert damaged_files(folder, manifest) == {}
    name = data.draw(st.sampled_from(sorted(files)))
    content = bytearray(files[name])
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    (folder / name).write_bytes(content)
    assert list(damaged_files(folder, manifest)) == [name]


@pytest.mark.parametrize(
    "place", ["format_version", "fingerprint", "files", "files/a", "files/a/size", "files/a/sha256"]
)
@settings(seeded, max_examples=20)
@given(value=JSON)
def test_any_value_in_a_manifest_is_refused_or_read_exactly(tmp_path_factory, place, value):
    document = json.loads(filled(folder := tmp_path_factory.mktemp("b"), {"a": b"x"}).to_bytes())
    *above, last = place.split("/")
    part = document
    for key in above:
        part = part[key]
    part[last] = value
    (folder / "manifest.json").write_text(json.dumps(document))
    with suppress(IntegrityError):
        assert read_manifest(folder).to_bytes() == json.dumps(document, indent=1).encode() + b"\n"


@seeded
@given(st.lists(st.sampled_from(["a", ".", "..", "/", "\\", ":", "~", "\0", "\n"]), max_size=6))
def test_no_path_in_a_manifest_leaves_its_folder(tmp_path_factory, parts):
    entry = filled(folder := tmp_path_factory.mktemp("bundle"), {"a": b"x"}).files["a"]
    write_manifest(folder, Manifest("0" * 64, {"".join(parts): entry}))
    with suppress(IntegrityError):
        (name,) = read_manifest(folder).files
        assert folder.resolve() in (folder / name).resolve().parents
        assert "\\" not in name


@seeded
@given(KEYS, st.data())
def test_a_change_to_any_part_of_a_key_is_another_entry_and_is_named(key, data):
    assert FIELDS.keys() == Key.model_fields.keys()
    for part, values in FIELDS.items():
        other = key.model_copy(update={part: data.draw(values)})
        same = getattr(other, part) == getattr(key, part)
        assert (other.folder_name == key.folder_name) == same
        assert key.differing(other) == ([] if same else [part])


@seeded
@given(KEYS, st.dictionaries(WORDS.map(str.strip), JSON, max_size=2))
def test_a_key_read_from_its_entry_is_the_same_key(tmp_path_factory, key, arguments):
    root, hashes = tmp_path_factory.mktemp("cache"), {"source": "0", "python": "3.10"}
    record = Record(benchmark="b", shape=(1, 1), expl_kwargs=arguments, key=key, **hashes)
    entry = Entry.create(root / key.folder_name, record)
    assert entry.path.parent == root
    assert (entry.record, entry.record.key.digest) == (record, key.digest)


@seeded
@given(JSON, JSON)
def test_arguments_share_a_hash_only_if_they_are_the_same_in_type_and_value(one, other):
    text = json.dumps(one, sort_keys=True)
    assert hash_arguments({"x": json.loads(text)}) == hash_arguments({"x": one})
    assume(text != json.dumps(other, sort_keys=True))
    assert hash_arguments({"x": one}) != hash_arguments({"x": other})


@seeded
@given(st.permutations(range(4)))
def test_the_order_of_arguments_counts_only_in_an_ordered_dict(order):
    def hashed(kind, keys):
        return hash_arguments({"x": kind((key, -key) for key in keys)})

    assert hashed(dict, order) == hashed(dict, range(4))
    assert (hashed(OrderedDict, order) == hashed(OrderedDict, range(4))) == (order == [0, 1, 2, 3])


@seeded
@given(st.integers(1, 4), st.integers(1, 4), st.integers(0, 15))
def test_a_tensor_counts_by_shape_and_values_whatever_its_strides(rows, columns, place):
    tensor = torch.arange(rows * columns * 1.0).view(rows, columns)
    changed = tensor.clone()
    changed.view(-1)[place % tensor.numel()] += 0.5
    hashes = [
        hash_arguments({"x": each})
        for each in (tensor, tensor.T.contiguous().T, changed, tensor.flatten(), tensor.double())
    ]
    assert hashes[0] == hashes[1]
    assert len(set(hashes)) == 4
