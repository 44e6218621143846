import gzip
import struct
from pathlib import Path

import datasets
import pyarrow.parquet
import pytest
import torch

import trainlib as tl
from tests.recipes.images.photos import COLOURS, class_folders, content, everything, load


def as_dataset(folder, plain=False):
    files = sorted(Path(folder).glob("*/*.png"))
    columns = {
        "img": [file.read_bytes() for file in files],
        "class": [file.parent.name for file in files],
    }
    features = datasets.Features(
        {"img": datasets.Image(), "class": datasets.ClassLabel(names=sorted(COLOURS, reverse=True))}
    )
    return datasets.Dataset.from_dict(columns, features=None if plain else features)


@pytest.mark.parametrize("kind", ["parquet", "plain parquet", "disk", "hub"])
def test_packed_datasets_equal_class_folders(kind, monkeypatch):
    folders = {"train": class_folders("photos/train"), "validation": class_folders("photos/val", 2)}
    splits = datasets.DatasetDict(
        {n: as_dataset(f, "plain" in kind).shuffle(0) for n, f in folders.items()}
    )
    if kind == "disk":
        splits.save_to_disk("org/name")
    elif kind == "hub":
        monkeypatch.setattr(datasets, "load_dataset", {"org/name": splits}.get)
    else:
        for name, rows in splits.items():
            rows.to_parquet(f"org/name/data/{name}-00000-of-00001.parquet")
    assert content(data := load("org/name")) == content(load("photos"))
    assert data["train"].info["classes"] == sorted(COLOURS, reverse="plain" not in kind)


def test_a_name_that_the_hub_does_not_have_is_a_mistake(monkeypatch):
    def refuse(name):
        raise FileNotFoundError(f"Dataset '{name}' doesn't exist")

    monkeypatch.setattr(datasets, "load_dataset", refuse)
    with pytest.raises(tl.UserError, match="data.path: a/b .*Dataset 'a/b'"):
        load("a/b")


def test_idx_files_plain_or_gzipped():
    Path("idx").mkdir()
    for prefix, pack, suffix in (("train", gzip.compress, ".gz"), ("t10k", bytes, "")):
        pixels = bytes(range(12) if prefix == "train" else range(12, 24))
        Path(f"idx/{prefix}-images-idx3-ubyte{suffix}").write_bytes(
            pack(struct.pack(">4I", 2051, 2, 2, 3) + pixels)
        )
        Path(f"idx/{prefix}-labels-idx1-ubyte{suffix}").write_bytes(
            pack(struct.pack(">2I", 2049, 2) + b"\1\0")
        )
    data = load("idx", class_names=["zero", "one"])
    for split, pixels in zip(("train", "test"), torch.arange(24).view(2, 2, 1, 2, 3), strict=True):
        batch = everything(data[split])
        torch.testing.assert_close(batch["image"], pixels / 255)
        assert batch["label"].tolist() == [1, 0] and data["val"].info["classes"] == ["zero", "one"]
    Path("idx/t10k-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 2049, 2))
    with pytest.raises(tl.UserError, match="t10k-labels-idx1-ubyte is cut short"):
        load("idx")


def test_the_bundled_sample_is_small_and_balanced():
    from recipes.images import SAMPLE

    data = load(SAMPLE)
    assert (data["train"].labels.bincount().tolist(), data["val"].labels.bincount().tolist()) == (
        [300] * 10,
        [100] * 10,
    )
    assert sum(file.stat().st_size for file in SAMPLE.glob("*.parquet")) < 2e6


def test_a_split_column_counts_and_a_labels_name_beats_another_columns_type():
    rows = as_dataset(class_folders("photos")).rename_column("class", "camera")
    rows = rows.add_column("label", list("xy") * 6).add_column(
        "split", ["train", "Train"] * 4 + ["valid"] * 4
    )
    rows.to_parquet("all.parquet")
    data = load("all.parquet")
    assert (len(data["train"]), len(data["val"]), data["val"].info["classes"]) == (8, 4, ["x", "y"])


@pytest.mark.parametrize("kind", ["paths alone", "some bytes", "large bytes", "categories"])
def test_an_image_column_holds_bytes_or_paths_from_its_files_folder(kind):
    files = sorted(Path(class_folders("photos")).glob("*/*.png"))
    names = [str(file.relative_to("photos")) for file in files]
    cells = [{"bytes": None, "path": name} for name in names]
    columns = {
        "paths alone": cells,
        "some bytes": [{"bytes": files[0].read_bytes(), "path": "gone.png"}, *cells[1:]],
        "large bytes": pyarrow.array([f.read_bytes() for f in files], pyarrow.large_binary()),
        "categories": pyarrow.array(names).dictionary_encode(),
    }
    table = pyarrow.table({"image": columns[kind], "label": [file.parent.name for file in files]})
    expected = content(load("photos", holdout=0))
    pyarrow.parquet.write_table(table, "photos/all.parquet")
    assert content(load("photos/all.parquet", holdout=0)) == expected
