import io

import numpy as np
import PIL.Image
import pytest
import torch

from tdahub.config.dataset import DatasetSpec
from tdahub.data.table import Table
from tdahub.errors import DataError

PIXELS = np.random.default_rng(0).integers(256, size=(6, 4, 5), dtype=np.uint8)


def write(folder, change=lambda image, row: image, suffix=".png"):
    for row, pixels in enumerate(PIXELS):
        path = folder / ("cat", "dog")[row // 3] / f"{row}{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        change(PIL.Image.fromarray(pixels), row).save(path)
    return folder


def coded(image):
    image.save(file := io.BytesIO(), "PNG")
    return {"bytes": file.getvalue(), "path": None}


def test_mixed_modes_and_stray_files_change_nothing(tmp_path, tables, capfd):
    def another_mode(image, row):
        if row == 5:
            return PIL.Image.fromarray(np.asarray(image).astype(np.uint16) * 257)
        return image.convert(("RGB", "L", "RGBA", "P", "LA")[row])

    folder = write(tmp_path, another_mode, ".PNG")
    for name in (".DS_Store", "cat/._0.png", "cat/notes.txt", "cover.png", "__MACOSX/cat/0.png"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("no image")
    (folder / "empty").mkdir()
    (table,) = tables(train=folder)
    assert table.inputs.tolist() == PIXELS[:, None].tolist()
    assert (table.coding.classes, table.labels.tolist()) == (["cat", "dog"], [0, 0, 0, 1, 1, 1])
    assert "left out: 2, such as cat/notes.txt" in capfd.readouterr().err


def test_images_are_read_as_a_viewer_shows_them(tmp_path, tables):
    folder, exif = write(tmp_path), PIL.Image.Exif()
    exif[0x0112] = 6  # "turn a quarter clockwise"
    PIL.Image.fromarray(np.rot90(PIXELS[0])).save(folder / "cat/0.png", exif=exif)
    PIL.Image.new("LA", (5, 4), (0, 0)).save(folder / "cat/1.png")
    images = tables(train=folder)[0].inputs
    assert (images[0, 0].tolist(), images[1].unique().tolist()) == (PIXELS[0].tolist(), [255])


def test_held_out_images_get_the_training_images_channels(tmp_path, tables):
    colour = write(tmp_path / "a", lambda image, _: image.convert("RGB"))
    assert tables(train=colour, eval=write(tmp_path / "b"))[1].row_shape == [3, 4, 5]


def test_faulty_folders_name_the_file(tmp_path, tables):
    folder = write(tmp_path / "a", lambda image, row: image.resize((9, 8)) if row == 4 else image)
    with pytest.raises(DataError, match=r"cat/0.png is \[4, 5\] and dog/4.png is \[8, 9\]"):
        tables(train=folder)
    with pytest.raises(DataError, match="has no classes"):
        tables(train=folder / "cat")
    (folder / "dog/3.png").write_text("no image")
    with pytest.raises(DataError, match="decode the image in dog/3.png"):
        tables(train=folder)


def test_hub_images_of_mixed_sizes_and_modes_are_resized(publish, tables):
    images = [PIL.Image.new("L", (3, 3), 7), PIL.Image.new("RGB", (8, 5), (1, 2, 3))]
    publish(image=[coded(image) for image in images], label=["b", "a"])
    (table,) = tables(train={"source": "org/name", "transforms": [{"resize": [2, 4]}]})
    assert (table.row_shape, table.labels.tolist()) == ([3, 2, 4], [1, 0])
    assert table.inputs[:, :, 0, 0].tolist() == [[7, 7, 7], [1, 2, 3]]


def test_the_path_in_an_image_cell_is_never_read(tmp_path, publish, tables):
    publish(image=[{"bytes": b"", "path": str(write(tmp_path) / "cat/0.png")}], label=[0])
    with pytest.raises(DataError, match="only a path for 'image'"):
        tables(train="org/name")


def test_transforms_past_the_limit_are_refused_even_if_they_end_small():
    rows = Table(torch.zeros(5000, 1, 2, 2, dtype=torch.uint8), torch.zeros(5000).long())
    spec = DatasetSpec(source="a/b", transforms=[{"channels": 3}, {"resize": 1024}, {"resize": 2}])
    with pytest.raises(DataError, match="3×1024×1024 .* 58.6 GiB, over the limit of 32.0 GiB"):
        rows.prepared(spec)
