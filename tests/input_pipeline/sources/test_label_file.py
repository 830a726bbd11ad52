import cProfile

import pyarrow.csv
import pyarrow.parquet
import pytest

from input_pipeline.errors import DataError
from input_pipeline.sources.discover import open_dataset

CLEAN = "file,label,split\ni/1.jpg,cat,train\ni/2 é.jpg,dog,train\ni/3.jpg,dog,val\n"


@pytest.fixture
def open_csv(write_images):
    root = write_images("i/1.jpg", "i/2 é.jpg", "i/3.jpg")

    def open_text(text, encoding="utf-8"):
        (root / "labels.csv").write_bytes(text.replace("ROOT", str(root)).encode(encoding))
        return open_dataset(root / "labels.csv")

    return open_text


def test_clean_file(open_csv, contents, tmp_path):
    dataset = open_csv(CLEAN)
    assert contents(dataset, "train") == {"i/1.jpg": "cat", "i/2 é.jpg": "dog"}
    assert contents(dataset, "val") == {"i/3.jpg": "dog"}
    assert open_dataset(tmp_path).fingerprint == dataset.fingerprint  # The folder gives no classes.


SAME_AS_CLEAN = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces after commas": CLEAN.replace(",", ", "),
    "byte-order mark": "\ufeff" + CLEAN,
    "Windows line ends": CLEAN.replace("\n", "\r\n"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,\n\n"),
    "title": "My labels; by file, 2024\n\n" + CLEAN.replace(",", ";"),
    "Excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "other headings": CLEAN.replace("file,label,split", '"File Name", Class ,SPLIT'),
    "notes": CLEAN.replace("\n", ',"two\nlines"\n'),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "header and rows twice": CLEAN + CLEAN,
    "other order": "split,label,file\nval,dog,i/3.jpg\nTrain,dog,i/2 é.jpg\ntrain,cat,i/1.jpg",
    "backslashes": CLEAN.replace("i/", ".\\i\\"),
    "absolute paths": CLEAN.replace("i/", "ROOT/i/"),
    "decomposed accent": CLEAN.replace("é", "e\u0301"),
    "padded label": CLEAN.replace("dog,val", "dog\xa0 ,val"),
}


@pytest.mark.parametrize("variant", SAME_AS_CLEAN)
def test_reads_the_same_however_it_was_saved(open_csv, variant):
    assert open_csv(SAME_AS_CLEAN[variant]).fingerprint == open_csv(CLEAN).fingerprint


def test_a_padded_label_is_reported_by_row(open_csv, caplog):
    open_csv(SAME_AS_CLEAN["padded label"])
    assert "row 4" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("cat", " "), "row 2: the label of 'i/1.jpg' is blank"),
        ("Title\n\n" + CLEAN.replace("i/3.jpg", ""), "row 6: the file is blank"),
        (CLEAN + "./i/1.jpg,dog,train", "row 5: 'i/1.jpg' has the label 'dog', but 'cat' in row 2"),
        (CLEAN + "i/1.jpg,cat,val", "row 5: .* split 'validation', but 'train' in row 2"),
        (CLEAN.replace("dog,val", "Dog,val"), "row 4: the label 'Dog' is nearly 'dog' of row 3"),
        (CLEAN.replace("dog,val", "d og,val"), "row 4: the label 'd og' is nearly 'dog'"),
        (CLEAN.replace("cat", "cat\0"), "row 2: .* control character"),
        (CLEAN.replace("3.jpg", "4.jpg"), "row 4: there is no file 'i/4.jpg'"),
        (CLEAN.replace(",val", ","), "row 4: the split is ''"),
        (CLEAN.replace("cat", "cat,tabby"), "row 2 has more cells"),
        (CLEAN.replace("cat", '"cat'), "row 2 has .* unclosed quote"),
        ('file,label,note\ni/1.jpg,cat,"5 inch\ni/3.jpg,dog,\n', "row 2 has an unclosed quote"),
        ("file,label,split,group\ni/1.jpg,a,train,g\ni/3.jpg,a,val,G", "row 3: the group 'g'"),
        ("file,class,category\ni/1.jpg,a,b", "any of the columns 'class', 'category'"),
        ("i/1.jpg,cat\n", "needs a header row"),
        ("", "needs a header row"),
        ("file,label\n", "no rows"),
        ("file,label\ni/1.jpg,\ni/3.jpg,", r"labels\.csv has no labels"),
    ],
)
def test_mistakes_are_named(open_csv, text, message):
    with pytest.raises(DataError, match=message):
        open_csv(text)


def test_another_encoding_is_refused_with_the_remedy(open_csv):
    with pytest.raises(DataError, match=r"line 3 is not UTF-8.*CSV UTF-8"):
        open_csv(CLEAN, "cp1252")


def test_a_group_is_held_out_whole(write_images, contents):
    files = [f"{patient}-{scan}.jpg" for patient in range(40) for scan in range(3)]
    table = write_images(*files) / "labels.csv"
    rows = (f"{file},{index % 2},{file.split('-')[0]}" for index, file in enumerate(files))
    table.write_text("\n".join(["file,label,group", *rows]))
    dataset = open_dataset(table)
    train, held = ({file.split("-")[0] for file in contents(dataset, s)} for s in ("train", "val"))
    assert not dataset.has_own_splits
    assert held
    assert not train & held
    assert len(train | held) == 40


@pytest.mark.parametrize("row", ["p{0}/0.jpg,{1},", "0,{1},p{0}"])
def test_matching_is_linear_when_every_directory_has_the_same_file_name(tmp_path, row):
    def count_calls(count):
        root = tmp_path / str(count)
        for index in range(count):
            (root / f"images/p{index}").mkdir(parents=True)
            (root / f"images/p{index}/0.jpg").touch()
        rows = (row.format(index, index % 2) for index in range(count))
        (root / "labels.csv").write_text("\n".join(["file,label,directory", *rows]))
        with cProfile.Profile() as profile:
            assert len(open_dataset(root / "labels.csv", version=1).split("all")) == count
        return sum(entry.callcount for entry in profile.getstats())

    assert count_calls(400) < 5 * count_calls(100)


def test_a_parquet_table_labels_the_files_beside_it(open_csv, tmp_path):
    expected = open_csv(CLEAN).fingerprint
    table = pyarrow.csv.read_csv(tmp_path / "labels.csv")
    (tmp_path / "labels.csv").unlink()
    pyarrow.parquet.write_table(table, tmp_path / "metadata.parquet")
    assert open_dataset(tmp_path).fingerprint == expected
