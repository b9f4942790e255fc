"""Small generated inputs that many tests share."""

import csv
import hashlib
import io
import json
import zlib

import numpy as np
from PIL import Image

from mmicl.episodes.records import ImageRef, Sample
from mmicl.shards.reader import Dataset
from mmicl_data.build.inputs import load_data_config
from mmicl_data.build.pipeline import build


def image(seed, size=(48, 32)):
    """A smooth image that is like no other seed's."""
    cells = np.random.default_rng(zlib.crc32(str(seed).encode())).integers(256, size=(6, 6, 3))
    return Image.fromarray(cells.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)


def tinted(colour, seed):
    return Image.blend(image((colour, seed)), Image.new("RGB", (48, 32), colour), 0.7)


def image_bytes(seed, kind="PNG"):
    buffer = io.BytesIO()
    image(seed).save(buffer, kind)
    return buffer.getvalue()


def save_image(path, seed=None, size=(48, 32)):
    path.parent.mkdir(parents=True, exist_ok=True)
    image("/".join(path.parts[-2:]) if seed is None else seed, size).save(path)
    return path


def save_video(path, frames=18):
    """A clip whose frame `i` has the grey level `10 * i`."""
    import av

    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=9, width=32, height=32)
        for index in range(frames):
            image = Image.new("RGB", (32, 32), (10 * index,) * 3)
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
    return path


def save_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def save_json(path, value):
    return save_text(path, json.dumps(value))


def save_lines(path, records):
    return save_text(path, "".join(json.dumps(record) + "\n" for record in records))


def save_table(path, rows):
    """A CSV file. The images that it names are made too, unless they start with `missing`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.DictWriter(stream, list({key: 0 for row in rows for key in row}))
        writer.writeheader()
        writer.writerows(rows)
    for name in {v for row in rows for k, v in row.items() if k.startswith("image") and v}:
        if not name.startswith("missing") and not (path.parent / name).exists():
            save_image(path.parent / name, name)
    return path


def question_rows(count, pictures=None):
    return [
        {"id": f"r{i}", "image": f"{i % (pictures or count)}.png", "question": f"Q{i}?"}
        | {"answer": f"a{i % 3}"}
        for i in range(count)
    ]


def class_folders(root, classes, pictures):
    for name in range(classes):
        for number in range(pictures):
            save_image(root / f"kind_{name}" / f"{number}.png")
    return root


def last_of_each(*words):
    """Settings in which a later `key=value` replaces an earlier one, as a test's do the usual."""
    return list({str(word).partition("=")[0]: word for word in words}.values())


def built(source, out, *settings):
    build(load_data_config(str(source), last_of_each("workers=1", *settings)), out)
    return Dataset(out)


def episodes_by_id(dataset, split="train"):
    return {episode.query.id: episode for episode in dataset.episodes(split)}


def digests(folder):
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {str(p.relative_to(folder)): hashlib.sha256(p.read_bytes()).hexdigest() for p in files}


def sample(name, images=1, answer="yes", **fields):
    sources = tuple(ImageRef(f"{name}x{index}") for index in range(images))
    return Sample(name, images=sources, answers=(answer,), **fields)
