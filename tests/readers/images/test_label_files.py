import shutil
import sys
import zipfile
from itertools import count
from pathlib import Path

import datasets
import pytest

import trainlib as tl
from tests.recipes.images.photos import class_folders, content, everything, load, photo
from trainlib.readers.images.index import Labels
from trainlib.readers.images.label_files import read_label_files

ROWS = [(f"img/é {n}.png", label) for n, label in enumerate(["007", "NB", "café, noir"] * 2)]


@pytest.fixture
def expected():
    for number, (file, label) in enumerate(ROWS):
        photo(f"set/{file}"), photo(f"folders/{label}/é {number}.png")
    return content(load("folders"))


def table(head="file,label\n", row='{file},"{label}"\n', change=str):
    return head + "".join(row.format(file=change(file), label=label) for file, label in ROWS)


VARIANTS = {
    "clean": table().encode(),
    "semicolons": table("file;label\n", "{file};{label}\n").encode(),
    "tabs in UTF-16": table("File Name\tCLASS\r\n", "{file}\t{label}\r\n").encode("utf-16"),
    "BOM and CRLF": table().replace("\n", "\r\n").encode("utf-8-sig"),
    "Windows": table(change=lambda f: f.upper().replace("/", "\\")).encode(),
    "another machine's paths": table(change=lambda f: "C:\\Data\\" + f.replace("/", "\\")).encode(),
    "bare ids": table("id,label\n", change=lambda f: Path(f).stem).encode(),
    "title and empty rows": table(
        "sep=,\nMy photos, 2024\n,\nfile,label\n\n", '{file},"{label}"\n,\n'
    ).encode(),
    "repeated rows": (table() + table("")).encode(),
    "spaces": table("", "{file} '{label}'\n".replace("'", '"'), lambda f: f'"{f}"').encode(),
    "paths from the folder above": table(change=lambda f: f"set/{f}").encode(),
    "no header": table("").encode(),
    "title and no header": table("Photos,\n").encode(),
    "other header": table("Datei;Klasse\n", "{file};{label}\n").encode(),
    "more columns": table(",Label,note,Path\n", '1, "{label}",x, {file} \n').encode(),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_label_files_as_people_save_them_equal_class_folders(expected, variant):
    Path("set/labels.csv").write_bytes(VARIANTS[variant])
    assert content(load("set/labels.csv")) == content(load("set")) == expected


def test_splits_come_from_a_column_or_from_the_files_names(expected):
    lines = table("").splitlines(keepends=True)
    Path("set/all.csv").write_text(
        "file,label,Split\n"
        + "".join(f"{line[:-1]},{'Valid' if n > 3 else 'train'}\n" for n, line in enumerate(lines))
    )
    Path("set/train.csv").write_text("".join(lines[:4]))
    Path("set/val.csv").write_text("".join(lines[4:]))
    assert content(load("set")) == content(load("set/all.csv"))
    assert load("set")["val"].labels.tolist() == [2, 1]


def test_faults_name_their_line(expected):
    rest = "other/é 0.png,NB\nimg/é 1.png,007\nimg/é 2.png,café, noir\n"
    Path("set/labels.csv").write_text(table() + rest)
    with pytest.raises(tl.UserError) as caught:
        load("set/labels.csv")
    for fault in (
        "is missing (labels.csv, line 8)",
        "both 'NB' and '007' (labels.csv, line 9)",
        "more cells",
    ):
        assert fault in str(caught.value)
    assert content(load("set/labels.csv", skip_bad=True)) == expected


def test_an_unclear_label_column_is_asked_for(expected):
    Path("set/labels.csv").write_text(table("file,age,Breed\n", '{file},3,"{label}"\n'))
    with pytest.raises(tl.UserError, match="data.label_column to one of: file, age, Breed"):
        load("set/labels.csv")
    assert content(load("set/labels.csv", label_column="breed")) == expected


def test_a_label_file_in_a_folder_beats_folders_that_are_no_classes(caplog):
    rows = ["file,label"]
    for number in range(9):
        photo(f"set/part_{number % 2}/{number}.png")
        rows.append(f"{number},{'photo' if number < 4 else 'drawing'}")
    Path("set/labels.csv").write_text("\n".join(rows[:-1]))
    assert load("set")["train"].info["classes"] == ["drawing", "photo"]
    assert "set/part_0/8.png" in caplog.text


def test_each_split_folder_may_have_its_own_label_file():
    for split in ("train", "val"):
        photo(f"set/{split}/1.png"), photo(f"set/{split}/2.png")
        Path(f"set/{split}/metadata.csv").write_text("file_name,label\n1.png,b\n2.png,a\n")
    assert load("set")["val"].labels.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "file,label,data set\nimg/é 0.png,a,train\nimg/é 0.png,a,valid\n",
            "both 'train' and 'val'",
        ),
        ('file,label\nimg/é 0.png,"a\nimg/é 1.png,b\n', "quote is not closed"),
        ("Bild,Klasse\n1.heic,a\nimg/é 0.png,a\n", "1.heic is missing"),
    ],
)
def test_what_would_leak_or_lose_rows_is_refused(expected, text, message):
    Path("set/labels.csv").write_text(text)
    with pytest.raises(tl.UserError, match=message):
        load("set/labels.csv")


def labelled(labels, head="file,label", row='{number}.png,"{label}"', folder="set"):
    """A photo for each label, and their table."""
    for number in range(len(labels)):
        photo(f"{folder}/{number}.png")
    lines = [row.format(number=number, label=label) for number, label in enumerate(labels)]
    Path("set/labels.csv").write_text("\n".join([head, *lines]))


def labels_by_stem(data):
    batches = map(everything, data.values())
    classes = data["train"].info["classes"]
    return {
        Path(file).stem: classes[label]
        for batch in batches
        for file, label in zip(batch["file"], batch["label"], strict=True)
    }


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        *((cell, "several labels") for cell in ("cat,dog", "dog|cat", "cat; bird", "dog cat")),
        *((cell, "several labels") for cell in ("['cat', 'dog']", "cat/dog", "Cat and dog")),
        *((cell, "no label") for cell in ("NA", "n/a", "#N/A", "NaN", "NULL", "None", "?")),
        *((cell, "another spelling of 'cat'") for cell in ("Cat", "cat.")),
    ],
)
def test_a_label_that_is_not_one_class_is_a_fault_unless_it_is_declared(cell, cause):
    labelled(["cat", "cat", "dog", "dog", cell])
    with pytest.raises(tl.UserError, match=f"1 of 5 files.*\n  4.png .*{cause}.*class_names"):
        load("set")
    assert load("set", skip_bad=True)["train"].info["classes"] == ["cat", "dog"]
    declared = ["cat", "dog", cell]
    assert load("set", class_names=declared)["train"].info["classes"] == declared


def test_ordinary_names_of_several_words_are_classes():
    names = ["hot dog", "dog", "tench, Tinca tinca", "T-shirt/top", "R&B", "nano", "none", "+", "-"]
    labelled(names * 2)
    assert sorted(load("set")["train"].info["classes"]) == sorted(names)


def test_a_parquet_column_of_text_has_the_same_faults():
    labelled(labels := ["cat", "cat", "dog", "cat|dog"])
    columns = {"file": [f"{number}.png" for number in range(4)], "label": labels}
    datasets.Dataset.from_dict(columns).to_parquet("set/all.parquet")
    with pytest.raises(tl.UserError, match="3.png .*several labels"):
        load("set/all.parquet")


@pytest.mark.parametrize("split", ["trian", "vla", "tset", "tr", "NA"])
def test_a_misspelt_split_is_a_fault_and_one_of_the_users_own_is_not(split):
    rows = ["a,train", "b,train", "a,val", "a,test_night", "b,extra", f"b,{split}"]
    labelled(rows, "file,label,split", "{number}.png,{label}")
    with pytest.raises(tl.UserError, match=f"1 of 6 files.*\n  5.png is in the split '{split}'"):
        load("set")
    assert load("set", skip_bad=True).keys() == {"train", "val", "test_night", "extra"}


@pytest.mark.parametrize(
    ("head", "row"),
    [
        ("id_code,diagnosis", "{number},{label}"),
        ("diagnosis;id_code", "{label};{number}"),
        ("Eyes\nid_code\tdiagnosis", "{number}\t{label}"),
        ("", "{number},{label}"),
        ("id,id_code,label", "row{number},{number},{label}"),
    ],
)
def test_the_file_column_is_the_one_that_names_the_images(head, row):
    labelled("01101", head, row, "set/train_images")  # The labels name two images as well.
    assert labels_by_stem(load("set")) == dict(zip("01234", "01101", strict=True))


def test_a_first_row_whose_image_is_missing_is_not_taken_for_the_header():
    labelled("aabb", "id_code,diagnosis\n7,a\n8,b", "{number},{label}")
    with pytest.raises(tl.UserError, match=r"7 is missing \(labels.csv, line 2\)\n  8 is missing"):
        load("set")


def test_two_columns_that_both_name_the_images_are_asked_about():
    labelled("1032", "row,code,label", "{number},{label},a")
    with pytest.raises(tl.UserError, match="columns 1 and 2 could both name the images"):
        load("set")


def test_the_label_file_is_the_table_that_lists_the_images():
    labelled("aabb", "id,breed", "{number},{label}", "set/train")
    photo("set/test/9.png")
    Path("set/sample_submission.csv").write_text("id,breed\n9,a\n")
    Path("set/breeds.csv").write_text("id,name\na,Akita\nb,Beagle\n")
    assert labels_by_stem(load("set")) == dict(zip("0123", "aabb", strict=True))
    shutil.copy("set/labels.csv", "set/old.csv")
    with pytest.raises(tl.UserError, match="Several tables .*: labels.csv, old.csv. Point"):
        load("set")


def test_class_folders_beat_several_tables_unless_one_labels_their_images_otherwise():
    class_folders("set", classes="ab")
    Path("set/sizes.csv").write_text("file,width\na/test_0.png,8\n")
    Path("set/shops.csv").write_text("shop,town\nx,y\n")
    assert load("set")["train"].info["classes"] == ["a", "b"]
    Path("set/breeds.csv").write_text("file,breed\na/test_0.png,Akita\na/test_1.png,Beagle\n")
    with pytest.raises(tl.UserError, match="labels in set/breeds.csv, or do the folders"):
        load("set")


def test_one_hot_columns():
    labelled(
        ["1,0,0", "0.0,1.0,0.0", "TRUE,FALSE,FALSE", ",1,"], "image,MEL,NV,UNK", "{number},{label}"
    )
    assert labels_by_stem(load("set")) == {"0": "MEL", "1": "NV", "2": "MEL", "3": "NV"}
    labelled(["1,0", "0,0", "0,1"], "image,MEL,NV", "{number},{label}")
    with pytest.raises(tl.UserError, match="1.png has no label"):
        load("set")
    labelled(["1,0", "1,1", "0,1"], "image,MEL,NV", "{number},{label}")
    with pytest.raises(tl.UserError, match="line 3 .*MEL.*NV"):
        load("set")
    assert load("set", label_column="NV")["train"].info["classes"] == ["0", "1"]


@pytest.mark.parametrize(
    ("head", "cells", "message"),
    [
        ("image,MEL,NV", ["1,0", "0,1", "0.5,0"], "line 4 .*MEL.*0.5"),
        ("image,MEL,NV,age", ["1,0,40", "0,1,50"], "data.label_column .*MEL, NV, age"),
        ("image,label", ["", ""], "set has 0.*'label'"),
    ],
)
def test_a_table_that_gives_no_clear_labels_says_why(head, cells, message):
    labelled(cells, head, "{number},{label}")
    with pytest.raises(tl.UserError, match=message):
        load("set")


def test_a_test_table_may_list_bare_ids_alone():
    labelled("aabb", "id_code,diagnosis", "{number},{label}", "set/train_images")
    Path("set/labels.csv").rename("set/train.csv")
    photo("set/test_images/8.png"), photo("set/test_images/9.png")
    Path("set/test.csv").write_text("id_code\n8\n9\n")
    assert everything(load("set")["test"])["file"] == ["test_images/8.png", "test_images/9.png"]


@pytest.mark.parametrize("folder", [".", "set"])
def test_a_file_has_one_name_however_it_is_listed(folder):
    photo(f"{folder}/images/a.png")
    spellings = ["./images//a.png", "A", "C:/old/images/a.png", "images/a.png"]
    table = Path(folder, "labels.csv")
    table.write_text("file,label\n" + "".join(f"{name},cat\n" for name in spellings))
    listing = read_label_files({"all": table}, Labels(None, True))["all"]
    assert listing.files == ["images/a.png"] and not listing.faults
    assert Path(listing.paths[0]) == Path(folder, "images/a.png")


def test_a_spreadsheet_is_named_as_the_cause():
    photo("set/images/1.png"), photo("set/images/2.png")
    with zipfile.ZipFile("set/labels.xlsx", "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")
    for path in ("set", "set/labels.xlsx", shutil.copy("set/labels.xlsx", "renamed.csv")):
        with pytest.raises(tl.UserError, match="(labels.xlsx|renamed.csv).* as CSV"):
            load(path)
    shutil.copy("set/labels.xlsx", class_folders("photos"))
    with pytest.raises(tl.UserError, match="labels in photos/labels.xlsx, or do the folders"):
        load("photos")
    Path("photos/labels.xlsx").rename("photos/prices.xlsx")
    assert len(load("photos")["train"]) == 9


def test_labels_in_another_format_are_named(caplog):
    photo("set/1.png"), Path("set/labels.json").touch()
    with pytest.raises(tl.UserError, match="'label' of a CSV"):
        load("set")
    assert "set/labels.json" in caplog.text


@pytest.mark.parametrize("table", ["val/val_annotations.txt", "val_labels.csv"])
def test_validation_may_have_a_table_beside_trainings_class_folders(table):
    for number in range(4):
        photo(f"set/train/n{number % 2}/images/{number}.png")
        photo(f"set/val/images/val_{number}.png"), photo(f"set/test/images/test_{number}.png")
    Path("set/words.txt").write_text("n0\tcat\nn1\tdog\n")
    Path("set", table).write_text("".join(f"val_{n}.png\tn{n // 3}\t0\t{n}\n" for n in range(4)))
    data = load("set")
    assert data["val"].labels.tolist() == [0, 0, 0, 1] and data["test"].labels.tolist() == [-1] * 4
    Path("set", table).write_text("n0\nn0\nn0\nn1\n")
    with pytest.raises(tl.UserError, match="val/images/val_0.png"):
        load("set")


@pytest.mark.slow
def test_the_work_on_another_machines_paths_grows_as_the_rows_do():
    def lines_run(classes):
        names = [f"class{number}/{file}.png" for number in range(classes) for file in (1, 2)]
        for name in names:
            Path(f"set{classes}", name).parent.mkdir(parents=True, exist_ok=True)
            Path(f"set{classes}", name).touch()
        table = Path(f"set{classes}/labels.csv")
        table.write_text("".join(f"/home/ann/set/{name},{name[:-6]}\n" for name in names))
        events = count()

        def trace(frame, event, argument):
            next(events)
            return trace if frame.f_globals["__name__"].startswith("trainlib.readers") else None

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            listing = read_label_files({"all": table}, Labels(None, True))["all"]
        finally:
            sys.settrace(before)
        assert not listing.faults and listing.labels == [Path(p).parent.name for p in listing.paths]
        return next(events)

    lines_run(2)  # The first call imports.
    few, more, most = map(lines_run, (30, 60, 90))
    assert most - more < 1.02 * (more - few)


@pytest.mark.parametrize("extension", ["", ".png"])
@pytest.mark.parametrize("other", ["sample_submission.csv", "breeds.csv"])
def test_the_missing_files_of_a_partial_download_are_named(other, extension):
    for number in (3, 4):
        photo(f"set/train/dog{number}.png")
    rows = [f"dog{number}{extension},{'ab'[number % 2]}\n" for number in range(10)]
    Path("set/labels.csv").write_text("id,breed\n" + "".join(rows))
    Path("set", other).write_text("id,name\na,pug\nb,collie\n")
    with pytest.raises(tl.UserError, match=r"8 of 10 files cannot be used:\n.* is missing"):
        load("set")
