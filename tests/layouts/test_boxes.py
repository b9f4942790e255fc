"""Pascal VOC and YOLO, and the layouts that are refused by name."""

import json

import numpy as np
import pytest
from PIL import Image

from helpers import built, save_image, save_text
from mmicl.classifier.examples import Examples, read_examples
from mmicl.classifier.queries import read_queries
from mmicl.io.errors import UserError
from mmicl.io.images.bank import ImageBank
from mmicl.layouts.rows import Row
from mmicl.layouts.source import Source

# Each image is 100 by 50, with a red square on the left and a blue one on the right.
OBJECTS = {"red": (10, 10, 30, 40), "blue": (60, 5, 90, 25)}
YOLO = "0 0.2 0.5 0.2 0.6\r\n1 0.6 0.1 0.9 0.1 0.9 0.5 0.6 0.5\r\n"
SPLITS = {"a": "train", "b": "train", "c": "validation", "d": "test"}
FOLDERS = {"train": "train", "validation": "valid", "test": "test"}


def scene(path, scale=1):
    shade = 255 - 30 * "abcd".index(path.stem)
    image = Image.new("RGB", (100, 50), (shade,) * 3)
    image.paste((shade, 0, 0), OBJECTS["red"])
    image.paste((0, 0, shade), OBJECTS["blue"])
    path.parent.mkdir(parents=True, exist_ok=True)
    image.resize((100 * scale, 50 * scale), Image.Resampling.NEAREST).save(path)


def xml(name, more=""):
    box = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    objects = "".join(
        f"<object><name>{label}</name><bndbox>{box.format(*corners)}</bndbox></object>"
        for label, corners in OBJECTS.items()
    )
    size = "<size><width>100</width><height>50</height></size>"
    return f"<annotation><filename>{name}.png</filename>{size}{objects}{more}</annotation>"


def voc(root, scale=1):
    for name in SPLITS:
        scene(root / f"JPEGImages/{name}.png", scale)
        save_image(root / f"SegmentationClass/{name}.png")
        save_text(root / f"Annotations/{name}.xml", xml(name))
    for file, names in {"train": "ab", "val": "c", "trainval": "abc", "test": "d"}.items():
        save_text(root / f"ImageSets/Main/{file}.txt", "\r\n".join(names))
    return root


def voc_beside(root):
    for name, split in SPLITS.items():
        scene(root / FOLDERS[split] / f"{name}.png")
        save_text(root / FOLDERS[split] / f"{name}.xml", xml("renamed"))
    return root


def ultralytics(root):
    for name, folder in zip(SPLITS, ("one", "one", "two", "three"), strict=True):
        scene(root / f"images/{folder}/{name}.png")
        save_text(root / f"labels/{folder}/{name}.txt", YOLO)
    places = "train: images/one\nval: /home/x/set/images/two\ntest: [images/three]\n"
    save_text(root / "data.yaml", f"{places}names: {{0: red, 1: blue}}")
    return root


def roboflow(root):
    for name, split in SPLITS.items():
        scene(root / FOLDERS[split] / f"images/{name}.png")
        save_text(root / FOLDERS[split] / f"labels/{name}.txt", YOLO)
    save_text(root / "data.yaml", "train: ../train/images\nnames: [red, blue]")
    return root


def darknet(root):
    for name in SPLITS:
        scene(root / f"obj/{name}.png")
        save_text(root / f"obj/{name}.txt", YOLO)
    for file, text in {"obj.names": "red\nblue\n", "valid.txt": "data/obj/c.png"}.items():
        save_text(root / file, text)
    return save_text(root / "test.txt", "data\\obj\\d.png").parent


FORMS = {
    "VOC": voc,
    "VOC, resized": lambda root: voc(root, scale=2),
    "VOC beside its images": voc_beside,
    "Ultralytics": ultralytics,
    "its YAML file": lambda root: ultralytics(root) / "data.yaml",
    "Roboflow": roboflow,
    "Darknet": darknet,
}


def colour(image):
    bank = ImageBank()
    red, green, blue = np.asarray(bank(bank.add(image))).reshape(-1, 3).mean(0)
    return "mixed" if green > 20 else "red" if red > blue else "blue"


@pytest.mark.parametrize("form", FORMS)
def test_each_object_is_its_crop_with_its_label_in_its_split(tmp_path, form):
    path = FORMS[form](tmp_path / "in")
    rows = list(Source.resolve(path).reader().rows())
    seen = [(r.group[-5], r.split, r.answers[0], *map(colour, r.pictures)) for r in rows]
    expected = [(n, s, label, "mixed", label) for n, s in SPLITS.items() for label in OBJECTS]
    assert sorted(seen) == sorted(expected)
    dataset = built(path, tmp_path / "out", "shots=1")
    assert [dataset.count(split) for split in FOLDERS] == [4, 2, 2]


@pytest.mark.parametrize("write", [voc, ultralytics])
def test_crops_are_classes_examples_and_queries(tmp_path, write):
    root = write(tmp_path / "in")
    examples = read_examples(root)
    assert [(colour(image), label) for image, label in examples] == [(c, c) for c in OBJECTS] * 2
    assert Examples.check(examples).labels == ["blue", "red"]
    queries = read_queries(root, set(OBJECTS), {})
    assert [(colour(q.image), q.truth) for q in queries] == [(c, c) for c in OBJECTS] * 4
    episode = next(built(root, tmp_path / "out", "ways=2").episodes("train"))
    assert episode.query.group not in {shown.group for shown in episode.demonstrations}


def test_a_turned_photograph_is_boxed_as_it_is_shown(tmp_path):
    path = darknet(tmp_path) / "obj/a.png"
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(path).rotate(90, expand=True).save(path.with_suffix(".jpg"), exif=exif, quality=99)
    path.unlink()
    first, second, *_ = Source.resolve(tmp_path).labelled().rows()
    assert (colour(first.pictures[0]), colour(second.pictures[0])) == ("red", "blue")


@pytest.mark.parametrize(
    ("write", "name", "text", "message"),
    [
        (voc, "Annotations/a.xml", xml("a")[:-5], "a.xml: it is not valid XML"),
        (voc, "Annotations/a.xml", xml("a").replace(">60<", ">x<"), "xmin is 'x', not a number"),
        (voc, "Annotations/a.xml", xml("a").replace(">50<", ">100<"), "100 by 100 pixels"),
        (voc, "Annotations/a.xml", '<!DOCTYPE a [<!ENTITY b "c">]>' + xml("a"), "XML entities"),
        (voc, "Annotations/e.xml", xml("e"), "its image 'e.png' is missing"),
        (darknet, "obj/b.txt", "2 0.5 0.5 0.1 0.1", "its class '2' is not among the 2 names"),
        (darknet, "obj/b.txt", "1 0.5 0.5", "b.txt: .* is no box"),
    ],
)
def test_a_bad_annotation_is_named(tmp_path, write, name, text, message):
    save_text(write(tmp_path / "in") / name, text)
    with pytest.raises(UserError, match=message):
        built(tmp_path / "in", tmp_path / "out")


def test_difficult_and_empty_boxes_are_listed_as_left_out(tmp_path):
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>{0}</xmax><ymax>{0}</ymax></bndbox>"
    more = f"<object><name>x</name><difficult>1</difficult>{box.format(20)}</object>"
    more += f"<object><name>x</name>{box.format(1)}</object>"
    save_text(voc(tmp_path) / "Annotations/a.xml", xml("a", more))
    rows = [row for row in Source.resolve(tmp_path).reader().rows() if not isinstance(row, Row)]
    assert [(row.reason, row.fault) for row in rows] == [
        ("it is marked as difficult", False),
        ("it is smaller than 2 pixels", False),
    ]


@pytest.mark.parametrize(
    ("name", "content", "layout"),
    [
        ("annotations.xml", "<annotations><version>1.1</version></annotations>", "CVAT"),
        ("labels.json", {"classes": ["a"], "labels": {"1": 0}}, "FiftyOne"),
        ("images/1.json", {"shapes": [], "imagePath": "1.png"}, "LabelMe"),
        ("docs.jsonl", {"text_list": ["a"], "image_info": []}, "MMC4"),
        ("K.json", {"data": {"1": {"instruction": "?", "rel_ins_ids": []}}}, "MIMIC-IT"),
        ("masks/1.png", None, "segmentation masks"),
        ("train.tfrecord", "", "TFRecord"),
    ],
)
def test_a_known_layout_that_is_not_read_is_refused_by_name(tmp_path, name, content, layout):
    root = save_image(tmp_path / "in/images/1.png").parents[1]
    if content is None:
        save_image(root / name)
    else:
        save_text(root / name, content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(UserError, match=f"not read: .*{layout}"):
        built(root, tmp_path / "out")
    assert root / "images/1.png" in [query.image for query in read_queries(root, ["a"], {})]
