import io

import numpy as np
import PIL.Image
import pytest
import torch
from sklearn.datasets import load_digits

from tdahub.config.dataset import DatasetSpec
from tdahub.data import memory, stored, transforms
from tdahub.data.examples import Examples
from tdahub.data.sources import read_source
from tdahub.data.table import Table
from tdahub.errors import DataError


def png(pixels):
    coded = io.BytesIO()
    PIL.Image.fromarray(np.asarray(pixels, dtype=np.uint8)).save(coded, "PNG")
    return {"bytes": coded.getvalue(), "path": None}


def read(source="org/name", **spec):
    return read_source(DatasetSpec(source=source, **spec))[0]


def test_the_digits_splits_partition_scikit_learns_data():
    train, test = (read("builtin:digits", split=split) for split in ("train", "test"))
    rows = [
        (*(image.flatten() * 16).tolist(), int(label))
        for part in (train, test)
        for image, label in zip(part.inputs, part.labels, strict=True)
    ]
    original = load_digits()
    assert (len(train), len(test)) == (1200, 597)
    assert sorted(rows) == sorted(map(tuple, np.c_[original.data, original.target].tolist()))


def test_offset_and_limit_take_a_run_and_parts_are_disjoint():
    whole = read("builtin:digits")
    assert torch.equal(read("builtin:digits", offset=7, limit=5).inputs, whole.inputs[7:12])
    parts = [read("builtin:digits", part=part) for part in ({"stop": 0.25}, {"start": 0.25})]
    assert [len(part) for part in parts] == [300, 900]
    joined = torch.cat([part.inputs for part in parts])
    assert torch.equal(joined.unique(dim=0), whole.inputs.unique(dim=0))


def test_images_are_decoded_channels_first(publish):
    pixels = np.arange(24).reshape(2, 4, 3)
    publish(img=[png(pixels), png(pixels + 1)], label=[3, 1])
    table = read()
    assert table.inputs[1].tolist() == (pixels + 1).transpose(2, 0, 1).tolist()
    assert table.labels.tolist() == [3, 1]


def test_number_columns_are_joined_in_the_cards_order(publish):
    publish(a=[1.0, 2.0], b=[[3, 4], [5, 6]], y=[0, 1])
    assert read(input=["b", "a"], label="y").inputs.tolist() == [[3, 4, 1], [5, 6, 2]]


@pytest.mark.parametrize(
    ("columns", "spec", "message"),
    [
        ({"x": [1.0], "label": [0]}, {"split": "test"}, "not in the data mirror.*test.parquet"),
        ({"x": [1.0], "label": [0]}, {"offset": 1}, "has 1 rows"),
        ({"x": [1.0], "lable": [0]}, {}, "no column 'label'. Did you mean 'lable'"),
        ({"x": [1.0], "label": [0]}, {"input": ["x", "label"]}, "other than its label"),
        ({"x": [1.0, None], "label": [0, 1]}, {}, "no value for 'x' in row 1"),
        ({"x": [1.0, float("nan")], "label": [0, 1]}, {"offset": 1}, "no value for 'x' in row 1"),
        ({"x": [1.0, 2.0], "label": [0, -1]}, {}, "unlabelled in row 1"),
        ({"x": [1.0], "label": [0.5]}, {}, "not class numbers"),
        ({"x": [["text"]], "label": [0]}, {"input": "x"}, "neither numbers, text nor images"),
        ({"x": [png([[0]]), png([[0, 0]])], "label": [0, 1]}, {}, r"row 1 .* is \[1, 2\]"),
        ({"x": [{"bytes": b"junk", "path": "a"}], "label": [0]}, {}, "decode the image in row 0"),
    ],
)
def test_unfit_data_names_its_fault(publish, columns, spec, message):
    publish(**columns)
    with pytest.raises(DataError, match=message):
        read(**spec)


def test_transforms_apply_in_order():
    steps = [{"channels": 1}, {"resize": [2, 3]}, {"normalize": {"mean": 0.5, "std": 0.25}}]
    red = torch.tensor([255, 0, 0], dtype=torch.uint8).reshape(1, 3, 1, 1).repeat(1, 1, 4, 4)
    spec = DatasetSpec(source="org/name", transforms=steps)
    inputs = Table(red, torch.tensor([0])).prepared(spec).inputs
    torch.testing.assert_close(inputs, torch.full((1, 1, 2, 3), (0.299 - 0.5) / 0.25))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
@pytest.mark.parametrize("resident", [0, memory.RESIDENT_BYTES])
def test_a_table_survives_parquet_in_memory_or_on_disk(tmp_path, monkeypatch, dtype, resident):
    monkeypatch.setattr(memory, "RESIDENT_BYTES", resident)
    monkeypatch.setattr(stored, "_GROUP_BYTES", 50)
    table = Table(torch.arange(210).reshape(35, 1, 2, 3).to(dtype), torch.arange(35))
    stored.write_table(tmp_path / "t.parquet", table)
    assert stored.read_table(tmp_path / "t.parquet").content_hash() == table.content_hash()


def test_a_large_set_stays_bytes_and_reads_as_one_that_was_transformed_whole(monkeypatch):
    pixels = torch.randint(256, (9, 3, 5, 5), generator=torch.Generator().manual_seed(0)).byte()
    steps = [{"resize": 7}, {"normalize": {"mean": [0.1, 0.2, 0.3], "std": 0.5}}, {"channels": 1}]
    table, spec = Table(pixels, torch.arange(9)), DatasetSpec(source="a/b", transforms=steps)
    whole = table.prepared(spec).examples()
    monkeypatch.setattr(transforms, "_SMALL_BYTES", 0)
    monkeypatch.setattr(transforms, "_CHUNK_VALUES", 300)
    prepared, rows = table.prepared(spec), torch.tensor([8, 2, 2])
    lazy = prepared.examples()
    assert prepared.held.decoded is pixels
    assert lazy.content_hash() == whole.content_hash()
    for read in (lambda x: x.take(rows), lambda x: x[-1], lambda x: x.subset(rows)[1]):
        torch.testing.assert_close(read(lazy), read(whole), rtol=0, atol=0)
    prepared.inputs[0] = 5  # as a task plants
    assert (prepared.examples()[0][0].unique().tolist(), lazy[0][0].max() < 5) == ([5], True)


def test_a_reader_cannot_change_examples():
    examples = Examples(torch.ones(2, 3), torch.tensor([1, 1]))
    for read_out in (examples[0][0], examples.labels, *examples.take(torch.tensor([0]))):
        read_out.zero_()
    assert (examples[0][0].tolist(), examples[0][1]) == ([1, 1, 1], 1)


def test_mnist_starts_with_its_known_digits(mirror):
    table = read("ylecun/mnist", limit=5)
    assert (table.labels.tolist(), table.inputs.shape) == ([5, 0, 4, 1, 9], (5, 1, 28, 28))
