"""The generated documents: true values, episodes that tell what is wanted, and held-out words."""

import io
import json
import re
from collections import Counter

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import mmicl
from fakes import Fake, evaluated
from helpers import built, digests, save_image, save_lines
from mmicl.episodes.prompt import render
from mmicl.io.errors import UserError
from mmicl.io.images.decoding import content_hash
from mmicl_data.generators.documents.printing import scan
from mmicl_data.generators.documents.vocabulary import vocabulary
from mmicl_data.generators.documents.writing import DocumentsConfig, plan_documents

SMALL = {"train": 60, "images": 12, "held_out": 6, "held_out_images": 12}
FORMS = {
    "json": r'"([^"]+)": "([^"]*)"',
    "tags": r"<([^/>]+)>(.*?)</",
    "equals": r"(?m)^([\w ]+)=(.*)$",
    "colon": r"(?m)(?:^| \| )([\w ]+): (.*?)(?= \| |$)",
}


def parsed(answer):
    """An answer's form, and its values by key."""
    if isinstance(answer, dict):
        return "json", answer
    pairs = {name: dict(re.findall(pattern, answer)) for name, pattern in FORMS.items()}
    return next((name, values) for name, values in pairs.items() if values)


def printed(document):
    return " ".join(cell for block in document.blocks for line in block for cell in line.cells)


def episodes_of(rows):
    by_id = {row["id"]: row for row in rows}
    asked = (row for row in rows if row["demonstrations"])
    return [[*map(by_id.get, row["demonstrations"]), row] for row in asked]


def plain(key):
    return re.sub(r"[ _]", "", key.lower())


@pytest.fixture(scope="module")
def plan():
    return plan_documents(DocumentsConfig(train=1500, images=300, shots=[1, 2, 3]))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return mmicl.documents(tmp_path_factory.mktemp("documents") / "out", **SMALL).path


def test_every_wanted_value_is_printed(plan):
    tables, documents = plan
    for row in (row for rows in tables.values() for row in rows):
        text = printed(documents[row["image"]]).upper()
        assert all(value.upper() in text for value in parsed(row["answer"])[1].values()), row


def test_the_sums_add_up_and_distract(plan):
    paid = [d.values for d in plan[1].values() if "paid" in d.values]
    cents = [{k: int(re.sub(r"\D", "", v[k])) for k in ("paid", "total", "change")} for v in paid]
    assert all(each["paid"] - each["total"] == each["change"] >= 0 for each in cents)
    assert sum(each["paid"] != each["total"] for each in cents) > 100


def test_an_episode_keeps_its_keys_and_form_and_the_next_has_others(plan):
    requests, forms = set(), Counter()
    for episode in episodes_of(plan[0]["train.jsonl"]):
        answers = [parsed(row["answer"]) for row in episode]
        ((form, keys),) = {(form, tuple(values)) for form, values in answers}
        assert len({row["image"] for row in episode}) == len(episode) > 1
        requests.add(keys), forms.update([form])
    assert len(requests) > 450 and forms.keys() == FORMS.keys()


def test_a_key_asks_for_one_field_and_a_meaningless_one_is_revealed_by_any_answer(plan):
    tables, documents = plan
    fields = vocabulary().fields
    meant = {plain(key): name for name, f in fields.items() for key in (*f.keys, *f.held_out)}
    assert len(meant) == sum(len(f.keys) + len(f.held_out) for f in fields.values())

    def fitting(row, key):
        document, value = documents[row["image"]], parsed(row["answer"])[1][key].upper()
        spellings = value, value.removeprefix(document.currency.upper())
        return {name for name, text in document.values.items() if text.upper() in spellings}

    for episode in (each for rows in tables.values() for each in episodes_of(rows)):
        for key in parsed(episode[-1]["answer"])[1]:
            fits = [fitting(row, key) for row in episode]
            if plain(key) in meant:
                assert all(meant[plain(key)] in names for names in fits), (key, episode)
            else:
                assert len(fits[0]) == 1 and all(names == fits[0] for names in fits)


def test_held_out_keys_and_issuers_are_not_those_of_training(plan):
    tables, documents = plan
    train, test = (
        {plain(key) for row in tables[name] for key in parsed(row["answer"])[1]}
        | {documents[row["image"]].values["address"] for row in tables[name]}
        for name in ("train.jsonl", "test.jsonl")
    )
    assert len(test) > 100 and not train & test


def test_only_the_own_issuers_address_may_be_copied(plan):
    tables, documents = plan
    kept = {"own issuer": Counter(), "namesake": Counter(), "other issuers": Counter()}
    for *_, shown, query in episodes_of(tables["test.jsonl"]):
        theirs, ours = (documents[row["image"]].values for row in (shown, query))
        kept[query["category"]].update(key for key in ours if ours[key] == theirs.get(key))
        if query["category"] == "namesake":
            words = zip(*(values["name"].split() for values in (theirs, ours)), strict=True)
            assert sum(one != other for one, other in words) <= 1
    assert [counts["address"] for counts in kept.values()] == [30, 0, 0]
    assert kept["own issuer"]["name"] == 30 > kept["namesake"]["name"] > 0
    assert not any(counts["date"] or counts["total"] for counts in kept.values())


def test_the_longest_and_widest_print_stays_dark_and_tall_enough_to_read(plan):
    def lines(document):
        return [line for block in document.blocks for line in block]

    def width(document):
        return max(len("".join(line.cells)) * line.scale for line in lines(document))

    documents = plan[1].values()
    cards = [document for document in documents if document.shape == "card"]
    hardest = [
        max(some, key=size)
        for some in (documents, cards)
        for size in (width, lambda document: len(lines(document)))
    ]
    for document in hardest:
        ink = np.asarray(Image.open(io.BytesIO(scan(document)))) < 190
        marks = ndimage.find_objects(ndimage.label(ink, np.ones((3, 3)))[0])
        letters = [rows for rows, _ in marks if 8 <= rows.stop - rows.start <= 60]
        assert len(letters) > 0.5 * sum(map(str.isalnum, printed(document)))


def test_a_seed_decides_the_bytes_and_the_command_is_the_call(cli, folder, tmp_path):
    cli("documents", "--out", tmp_path, *(f"{key}={value}" for key, value in SMALL.items()))
    assert digests(tmp_path) == digests(folder)
    assert plan_documents(DocumentsConfig(**SMALL, seed=1)) != plan_documents(
        DocumentsConfig(**SMALL)
    )


def test_a_build_keeps_every_answer_as_it_is_written(folder, tmp_path):
    rows = [json.loads(line) for line in (folder / "train.jsonl").read_text().splitlines()]
    written = {row["id"]: row["answer"] for row in rows}
    dataset = built(folder / "train.jsonl", tmp_path, "answer_form=text", "task=fields")
    targets = {episode.query.id: render(episode).target for episode in dataset.episodes("train")}
    assert targets == written


def test_copying_the_last_demonstration_fails_the_test_and_reading_passes(folder, tmp_path):
    table = folder / "test.jsonl"
    truths = {
        tuple(content_hash((folder / row["image"]).read_bytes()) for row in episode): episode
        for episode in episodes_of([json.loads(line) for line in table.read_text().splitlines()])
    }

    def answering(place):
        return Fake(lambda prompt, _: json.dumps(truths[tuple(prompt.images)][place]["answer"]))

    (read,) = evaluated("table", table, answering(-1), tmp_path / "read")["trials"]
    (copied,) = evaluated("table", table, answering(-2), tmp_path / "copied")["trials"]
    assert (read["n"], read["metrics"]["fields"]) == (6, 100)
    assert copied["categories"]["other issuers"]["metrics"]["fields"] == 0


@pytest.fixture
def bills(tmp_path):
    for split in ("train", "test"):
        rows = [
            {"image": f"{split}{n}.png", "answer": {"shop": f"S{n}", "day": "1 May", "sum": "2.50"}}
            for n in range(3)
        ]
        for row in rows:
            save_image(tmp_path / "bills" / row["image"])
        save_lines(tmp_path / "bills" / f"{split}.jsonl", rows)
    return tmp_path / "bills"


def test_other_keys_change_the_demonstrations_and_the_truth_alike(bills, tmp_path):
    model = Fake(lambda *_: '{"cost": "2.50", "who": "S1"}')
    settings = {"shots": 2, "fields": ["sum", "shop"], "keys": ["cost", "who"]}
    results = evaluated("other_keys", bills, model, tmp_path / "out", **settings)
    assert results["metrics"]["fields"] == pytest.approx(100 * 4 / 6)
    for prompt in model.asked:
        assert len(re.findall(r'\{"cost": "2.50", "who": "S\d"\}', prompt.words)) == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "Name the fields"),
        ({"fields": ["shop", "sun"]}, "'sun', which its answer lacks. Did you mean 'sum'"),
        ({"fields": ["shop"], "keys": ["a", "b"]}, "one of keys for each"),
        ({"fields": ["shop", "sum"], "keys": ["a", "a"]}, "only once"),
    ],
)
def test_other_keys_that_cannot_be_asked_are_refused(bills, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        evaluated("other_keys", bills, None, tmp_path / "out", **settings)
