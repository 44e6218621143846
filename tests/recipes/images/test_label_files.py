from pathlib import Path

import pytest

import trainlib as tl
from tests.recipes.images.photos import content, load, photo

ROWS = [(f"img/é {n}.png", label) for n, label in enumerate(["007", "NA", "café, noir"] * 2)]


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
    "Windows": table(change=lambda f: f.upper().replace("/", "\\")).encode("cp1252"),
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
    rest = "other/é 0.png,NA\nimg/é 1.png,007\nimg/é 2.png,café, noir\n"
    Path("set/labels.csv").write_text(table() + rest)
    with pytest.raises(tl.UserError) as caught:
        load("set/labels.csv")
    for fault in (
        "is missing (labels.csv, line 8)",
        "both 'NA' and '007' (labels.csv, line 9)",
        "more cells",
    ):
        assert fault in str(caught.value)
    assert content(load("set/labels.csv", skip_bad=True)) == expected


def test_an_unclear_label_column_is_asked_for(expected):
    Path("set/labels.csv").write_text(table("file,age,Breed\n", '{file},3,"{label}"\n'))
    with pytest.raises(tl.UserError, match="data.label_column to one of: file, age, Breed"):
        load("set/labels.csv")
    assert content(load("set/labels.csv", label_column="breed")) == expected


def test_classes_that_look_alike_are_pointed_out(expected, caplog):
    Path("set/labels.csv").write_text(table().replace('"NA"', "na.", 1))
    assert len(load("set/labels.csv")["val"].info["classes"]) == 4
    assert "look alike, and are kept apart: ['NA', 'na.']" in caplog.text


def test_a_label_file_in_a_folder_beats_folders_that_are_no_classes(caplog):
    rows = ["file,label"]
    for number in range(9):
        photo(f"set/part_{number % 2}/{number}.png")
        rows.append(f"{number},{'photo' if number < 4 else 'drawing'}")
    Path("set/labels.csv").write_text("\n".join(rows[:-1]))
    assert load("set")["train"].info["classes"] == ["drawing", "photo"]
    assert "1 image(s) are not listed" in caplog.text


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
