import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest

from helpers import built, episodes_by_id, image_bytes, save_image, save_table, save_text
from mmicl.episodes.prompt import render
from mmicl.io.errors import UserError
from mmicl.layouts.tables.table import Table

HEADER = ["image", "question", "answer"]
ANSWERS = ["007", "NA", "None", "3.10", "café"]
ROWS = [["img/a.png", f"Which, {n}?", answer] for n, answer in enumerate(ANSWERS)]


def delimited(separator=",", header=HEADER, end="\n", rows=ROWS):
    lines = [header, *([f'"{c}"' if "," in c else c for c in row] for row in rows)]
    return "".join(separator.join(line) + end for line in lines)


def moved(path):
    return delimited(rows=[[path, *row[1:]] for row in ROWS]).encode()


RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
FORMS = {
    "clean.csv": delimited().encode(),
    "bom-crlf.csv": delimited(end="\r\n").encode("utf-8-sig"),
    "semicolons.csv": ("sep=;\n" + delimited(";")).encode(),
    "unicode.txt": delimited("\t").encode("utf-16"),
    "spaces.csv": delimited(", ").encode(),
    "title.csv": ("My questions,,\n\n" + delimited(end="\n,,\n")).encode(),
    "case.tsv": delimited("\t", ["Image", " QUESTION", "Answer "]).encode(),
    "backslash.csv": moved("IMG\\A.png"),
    "drive.csv": moved("C:\\Users\\x\\img\\a.png"),
    "list.json": json.dumps(RECORDS, indent=1).replace('"3.10"', "3.10").encode("utf-8-sig"),
    "lines.jsonl": "\r\n\r\n".join(map(json.dumps, RECORDS)).encode("utf-8-sig"),
}


def cells(path):
    picture = save_image(path.parent / "img" / "a.png")
    rows = list(Table(path=str(path)).rows())
    assert {row.pictures[0].path for row in rows} == {str(picture)}
    return [["img/a.png", row.question, *row.answers] for row in rows]


@pytest.mark.parametrize("name", FORMS)
def test_a_table_as_people_save_it_reads_like_a_clean_one(tmp_path, name):
    (tmp_path / name).write_bytes(FORMS[name])
    assert cells(tmp_path / name) == ROWS


def test_a_workbook_reads_as_it_is_shown(tmp_path):
    book = openpyxl.Workbook()
    for row in [["A title"], [], HEADER, *ROWS]:
        book.active.append(row)
    for cell, value, style in (("C4", 7, "000"), ("C7", 3.1, "0.00")):
        book.active[cell].value, book.active[cell].number_format = value, style
    book.save(tmp_path / "t.xlsx")
    assert cells(tmp_path / "t.xlsx") == ROWS


def test_parquet_with_embedded_images_and_lists(tmp_path):
    rows = [{"image": {"bytes": image_bytes(n)}, "answer": [f"a{n}", "b"]} for n in range(3)]
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "t.parquet")
    dataset = built(tmp_path / "t.parquet", tmp_path / "out")
    query = episodes_by_id(dataset)["1"].query
    assert query.answers == ("a1", "b")
    assert dataset.image_bytes(query.images[0].hash) == image_bytes(1)


def test_several_images_options_and_mapped_columns(tmp_path):
    row = {"image_1": "a.png", "image_2": "b.png", "prompt": "Is {image_2} {x}?", "gold": "None"}
    path = save_table(tmp_path / "t.csv", [row | {"options": "None|{image_1}"}])
    dataset = built(path, tmp_path / "out", "columns.question=prompt", "columns.answer=gold")
    prompt = render(episodes_by_id(dataset)["0"])
    assert "Is image 1 {x}?" in prompt.text
    assert "option 0: None. option 1: image 0." in prompt.text
    assert (len(prompt.images), prompt.target) == (2, "None")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", "picture,text\na.png,b", "no header row"),
        ("t.csv", "", "It is empty"),
        ("t.csv", "image,answer\na.png,x,y", "row 2: it has 3 cells"),
        ("t.csv", 'image,answer\na.png,"x', "row 2"),
        ("t.csv", "image,answer,Answer\na.png,x,y", "two columns named 'answer'"),
        ("t.csv", "image,answer\na.png,x\nb.png,y", r"row 3: image .*b\.png does not exist"),
        ("t.csv", "image,answer\na.png,", "row 2: it has no answer"),
        ("t.csv", "image,answer\na.png," + "x" * 100_001, "longer than 100,000"),
        ("t.csv", "image_0,question,answer\na.png,{image_4},x", "no such image"),
        ("t.csv", "id,image,answer\n1,a.png,x\n1,a.png,y", "row 3: its id '1' is also"),
        ("t.json", "[" * 100_000, "nested more than 32"),
        ("t.jsonl", '{"image": "a.png", "answer": "x"}\n{"image"', "line 2"),
        ("t.xlsx", "image,answer", "not a readable xlsx"),
    ],
    ids=range(13),
)
def test_a_bad_table_is_named_with_its_row(tmp_path, name, text, message):
    save_image(tmp_path / "a.png")
    with pytest.raises(UserError, match=message):
        built(save_text(tmp_path / name, text), tmp_path / "out")
    assert not (tmp_path / "out").exists()
