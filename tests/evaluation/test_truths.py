"""What each benchmark asks, stated apart from its reader: ids, images, questions and answers."""

import base64

import pytest

from fakes import configured
from helpers import built, image_bytes, save_text
from mmicl.io.errors import UserError
from mmicl.io.images.bank import ImageBank
from mmicl.io.images.decoding import content_hash
from published_data import HUB_FORMS, NAMES, hub_records, laid_out, saved

CAPTIONS = "a red bus on wet roads|two dogs chase one ball|fresh snow covers old barns|x y z w"
PAIRS = "|".join(["{image_0}, then {image_1}"] * 4)
SIDES = "With {image_0} on the left and {image_1} on the right: S"
MEME = 'This meme says: "{x}". Is it hateful?'

# The id, images and question of question number N, and then the answers of 0, 1, 2 and 3.
IN_FILES = {
    "winoground": ("N", "images/N_0.png images/N_1.png", "a on b N\nb on a N", PAIRS),
    "flickr30k": ("N.jpg", "flickr30k-images/N.jpg", "", CAPTIONS),
    "vqav2": ("N", "val2014/COCO_val2014_00000000000N.jpg", "QN?", "w0|w1|w2|w3"),
    "textvqa": ("N", "train_images/N.jpg", "QN", "w0|w1|w2|w3"),
    "vizwiz": ("VizWiz_val_N.jpg", "val/VizWiz_val_N.jpg", "QN", "unanswerable|b|c|d"),
    "websrc": ("bo010000N00001", "book/01/processed_data/010000N.png", "QN", "None|1|2|3"),
    "hateful_memes": ("N", "img/N.png", MEME, "no|yes|no|yes"),
    "nlvr2": ("dev-N-0-0", "dev/dev-N-0-img0.png dev/dev-N-0-img1.png", SIDES, "yes|yes|no|no"),
    "nlvr": ("N-0", "dev/images/0/dev-N-0-0.png", "S", "yes|yes|no|no"),
    "puzzlevqa": ("N", "data/N.png", "Q", "1|2|1|2"),
    "mmbench": ("N", "#0", "=QN", "None|b|c|None"),
    "iconqa": (
        "choose_img/N",
        "test/choose_img/N/image.png test/choose_img/N/0.png test/choose_img/N/1.png",
        "Q",
        "{image_1}|{image_2}|{image_1}|{image_2}",
    ),
    "nextqa": ("9_N", " ".join(["part"] * 8), "QN", "a|b|c|d"),
}
IN_FILES |= {"okvqa": IN_FILES["vqav2"], "winoground_mmicl": IN_FILES["winoground"]}
# Those whose questions follow no such pattern, in full.
SPELT_OUT = {
    "mme": [
        ("artwork/3.png#0", "artwork/images/3.png", "Is it 3?", "yes"),
        ("artwork/3.png#1", "artwork/images/3.png", "Is it not 3?", "no"),
        ("code_reasoning/2.png#0", "code_reasoning/2.png", "Is it 2?", "yes"),
        ("code_reasoning/2.png#1", "code_reasoning/2.png", "Is it not 2?", "no"),
        ("count/0.png#0", "count/0.png", "Is it 0?", "yes"),
        ("count/0.png#1", "count/0.png", "Is it not 0?", "no"),
        ("count/1.png#0", "count/1.png", "Is it 1?", "yes"),
        ("count/1.png#1", "count/1.png", "Is it not 1?", "no"),
    ],
    "coco": [
        ("1", "val2017/000000000001.jpg", "", "a red bus on wet roads"),
        ("2", "val2017/000000000002.jpg", "", "two dogs chase one ball"),
        ("3", "val2017/000000000003.jpg", "", "fresh snow covers old barns"),
        ("4", "val2017/000000000004.jpg", "", "x y z w"),
    ],
    "scienceqa": [
        ("0", "", "Q", "None"),
        ("1", "images/test/1/image.png", "Q", "b"),
        ("2", "images/test/2/image.png", "Q", "None"),
        ("3", "images/test/3/image.png", "Q", "b"),
    ],
    "vsr": [
        ("test-1", "train2017/000000000000.jpg", "C.", "no"),
        ("test-2", "train2017/000000000001.jpg", "C.", "yes"),
        ("test-3", "train2017/000000000002.jpg", "C.", "no"),
        ("test-4", "train2017/000000000003.jpg", "C.", "yes"),
    ],
    "pope": [
        (f"{subset}-{n}", f"val2014/COCO_val2014_00000000000{n}.jpg", "Q", answer)
        for subset in ("popular", "random")
        for n, answer in enumerate(["yes", "no", "yes", "no"])
    ],
    "visdial": [
        (f"{n}#{turn}", f"VisualDialog_val2018/VisualDialog_val2018_00000000000{n}.jpg", *texts)
        for n in (1, 2)
        for turn, texts in [
            (1, ("c. Question: is it?", "a")),
            (2, ("c. Question: is it? Answer: a. Question: is it?", "b")),
        ]
    ],
    "bongard_hoi": [
        ("seen_obj_seen_act-1-yes6", "part", "Does it show the same interaction?", "yes"),
        ("seen_obj_seen_act-1-no6", "part", "Does it show the same interaction?", "no"),
    ],
    "video_qa": [
        (f"test-{n + 1}", " ".join(["part"] * 8), f"Q{n}", answer)
        for n, answer in enumerate(["w0", "w1", "w2", "w3"])
    ],
}
# `#N` is the image that the seed N gives.
ON_THE_HUB = {
    "vqav2": ("N", "#N", "Q", "w0|w1|w2|w3"),
    "vizwiz": ("N", "#N", "Q", "w0|w1|w2|w3"),
    "websrc": ("N", "#N", "Q", "w0|w1|w2|w3"),
    "coco": ("N.jpg", "#N", "", CAPTIONS),
    "flickr30k": ("N", "#N", "", CAPTIONS),
    "iconqa": ("N", "#N #7 #8", "Q", "{image_2}|{image_1}|{image_2}|{image_1}"),
    "pope": ("-N", "#N", "Q", "yes|no|yes|no"),
    "mmbench": ("N", "#N", "Q", "None|c|None|c"),
    "nlvr2": ("N", "#N #9", SIDES, "yes|yes|no|no"),
    "puzzlevqa": ("N", "#N", "Q", "2|1|2|1"),
    "vsr": ("N", "#N", "C.", "no|yes|no|yes"),
    "hateful_memes": ("N", "#N", 'This meme says: "t". Is it hateful?', "no|yes|no|yes"),
    "mme": [
        ("count/0.jpg#0", "#0", "Q0", "yes"),
        ("count/0.jpg#1", "#0", "Q1", "no"),
        ("count/1.jpg#0", "#1", "Q2", "yes"),
        ("count/1.jpg#1", "#1", "Q3", "no"),
    ],
    "winoground": [
        (str(n), images, "a b\nb a", "{image_0}, then {image_1}")
        for n, images in enumerate(["#0 #9", "#1 #10", "#2 #11", "#3 #12"])
    ],
    "scienceqa": [
        ("test-0", "", "Q", "a"),
        ("test-1", "#1", "Q", "b"),
        ("test-2", "#2", "Q", "a"),
        ("test-3", "#3", "Q", "b"),
    ],
}
SEEDS = {content_hash(image_bytes(n)): f"#{n}" for n in range(13)}


def expanded(truths):
    if isinstance(truths, list):
        return truths
    *patterns, answers = truths
    return [
        (*(pattern.replace("N", str(n)) for pattern in patterns), answer)
        for n, answer in enumerate(answers.split("|"))
    ]


def asked(name, data):
    """Each query, with its images by the names of their files. A crop or a frame is `part`."""
    files = (path for path in data.rglob("*") if path.is_file())
    names = SEEDS | {content_hash(p.read_bytes()): p.relative_to(data).as_posix() for p in files}
    (trial,) = configured(name, data).trials(ImageBank())
    return [
        (q.id, " ".join(names.get(i.hash, "part") for i in q.images), q.question, q.answers[0])
        for q in (question.episode.query for question in trial.questions)
        if name != "mmbench" or len(q.id) == 1  # Its rotated copies have a test of their own.
    ]


def test_every_published_benchmark_states_its_truths():
    assert set(NAMES) == {*IN_FILES, *SPELT_OUT, "raven"} and ON_THE_HUB.keys() == HUB_FORMS.keys()


@pytest.mark.parametrize("name", [*IN_FILES, *SPELT_OUT])
def test_the_publishers_files(tmp_path, name):
    assert asked(name, laid_out(name, tmp_path)) == expanded((IN_FILES | SPELT_OUT)[name])


@pytest.mark.parametrize("name", ON_THE_HUB)
def test_the_hugging_face_form(tmp_path, name):
    assert asked(name, saved(tmp_path, test=hub_records(name))) == expanded(ON_THE_HUB[name])


def test_the_right_candidate_of_an_iq_50_puzzle_is_its_answer_a(tmp_path):
    questions = asked("raven", laid_out("raven", tmp_path))
    assert len(questions) == 12
    for name, images, _, answer in questions:
        files = images.split()
        assert files[:3] == [f"{name}/query-{n}.png" for n in (1, 2, 3)]
        assert files[int(answer.strip("{image_}"))] == f"{name}/answer-a.png"


def test_mmbench_rotates_the_options_under_the_same_answer(tmp_path):
    (trial,) = configured("mmbench", laid_out("mmbench", tmp_path)).trials(ImageBank())
    queries = [question.episode.query for question in trial.questions[3:6]]
    assert [(query.id, query.options, query.answers) for query in queries] == [
        ("1", ("None", "b", "c"), ("b",)),
        ("1000001", ("b", "c", "None"), ("b",)),
        ("2000001", ("c", "None", "b"), ("b",)),
    ]


def lettered(tmp_path, cells):
    image = base64.b64encode(image_bytes(0)).decode()
    lines = ["index,question,A,B,C,D,E,answer,image", f"1,Q,{cells},{image}"]
    return save_text(tmp_path / "quiz_dev.tsv", "\n".join(lines).replace(",", "\t"))


@pytest.mark.parametrize(
    ("cells", "options", "answer"),
    [
        (",red,blue,green,,B", ("red", "blue", "green"), "red"),
        ("red,,blue,,,c", ("red", "blue"), "blue"),
        ("1,2,3,4,5,E", ("1", "2", "3", "4", "5"), "5"),
    ],
)
def test_an_answers_letter_names_a_column_even_after_an_empty_one(tmp_path, cells, options, answer):
    dataset = built(lettered(tmp_path, cells), tmp_path / "out", "kind=mmbench")
    (episode,) = dataset.episodes("validation")
    assert (episode.query.options, episode.query.answers) == (options, (answer,))


@pytest.mark.parametrize("letter", ["A", "AB", "F"])
def test_a_letter_without_an_option_is_refused(tmp_path, letter):
    with pytest.raises(UserError, match=f"row 2: its answer '{letter}' is not the letter of a fil"):
        asked("mmbench", lettered(tmp_path, f",red,blue,,,{letter}").parent)


def test_a_build_reads_the_hugging_face_form_with_the_data_sets_own_reader(tmp_path):
    data = saved(tmp_path / "in", train=hub_records("scienceqa", [1, 2]))
    dataset = built(data, tmp_path / "out", "kind=scienceqa", "shots=0", "workers=2")
    queries = [episode.query for episode in dataset.episodes("train")]
    by_answer = {q.answers[0]: dataset.image_bytes(q.images[0].hash) for q in queries}
    assert by_answer == {"b": image_bytes(1), "a": image_bytes(2)}
