"""The classifier, on features and models whose worth is known."""

import numpy as np
import pytest
from PIL import Image

import mmicl
from fakes import Fake, guess
from helpers import image, save_table, tinted
from mmicl.classifier import ridge, voting
from mmicl.classifier.config import ClassifierConfig
from mmicl.classifier.core import Classifier
from mmicl.classifier.examples import Examples
from mmicl.io.images.bank import ImageBank
from mmicl_eval.metrics.calibration import calibration_error


class World(Fake):
    """An image is one pixel that holds its class. Its features are the class's, with noise."""

    def __init__(self, noise, sees=False, **more):
        super().__init__(self.look if sees else guess, **more)
        self.noise, self.classes, self.encoded = noise, {}, 0

    def image_features(self, hashes, images):
        self.encoded += len(hashes)
        pixels = [images(digest).getpixel((0, 0)) for digest in hashes]
        self.classes |= {digest: pixel[0] for digest, pixel in zip(hashes, pixels, strict=True)}
        return np.array([normal(p[0]) + self.noise * normal(1, *p) for p in pixels])

    def look(self, prompt, candidates):
        """The word beside the demonstration of the query's class."""
        *shown, query = (self.classes[digest] for digest in prompt.images)
        parts = [part for part in prompt.text.split("\n\n") if "图" in part]
        return parts[shown.index(query) if query in shown else 0].split()[-1].rstrip(".")


def normal(*seed):
    return np.random.default_rng(seed).normal(size=32)


def pixels(classes, numbers):
    return [(Image.new("RGB", (1, 1), (c, n, 7)), f"c{c}") for c in classes for n in numbers]


def fitted(model, pairs, **settings):
    return Classifier(model, Examples.check(pairs), ClassifierConfig(**settings))


def tried(classifier, pairs):
    predictions = classifier.predict([pair[0] for pair in pairs])
    return predictions, np.array(
        [p.label == pair[1] for p, pair in zip(predictions, pairs, strict=True)]
    )


@pytest.mark.parametrize("kind", ["names", "made up", "replies"])
def test_a_model_that_sees_what_the_features_miss_gets_the_vote(kind):
    model = World(3, sees=True)
    model.made_up_labels, model.scores_any_text = kind == "made up", kind != "replies"
    model.score_prompts = lambda prompts, candidates, _: [
        [0.0 if c == model.look(p, ()) else -9.0 for c in row]
        for p, row in zip(prompts, candidates, strict=True)
    ]
    examples, queries = pixels(range(5), range(4)), pixels(range(5), range(4, 24))
    assert tried(fitted(model, examples, context=0), queries)[1].mean() < 0.7
    predictions, right = tried(classifier := fitted(model, examples), queries)
    assert right.mean() > 0.97 and "of the 20 least sure it got 20 right" in classifier.describe()
    assert set(predictions[0].probabilities) == {f"c{n}" for n in range(5)}


def test_a_model_that_guesses_is_dropped_and_the_confidence_is_calibrated():
    classifier = fitted(model := World(1.7), pixels(range(60), range(5)))
    assert classifier.share == 0 and len(model.asked) == 24
    assert all(p.images[-1] not in p.images[:-1] and len(p.images) == 6 for p in model.asked)
    predictions, right = tried(classifier, pixels(range(60), range(5, 20)))
    assert len(model.asked) == 24 and 0.3 < right.mean() < 0.8
    assert calibration_error(np.array([p.confidence for p in predictions]), right) < 0.06


def test_the_model_is_skipped_exactly_where_no_vote_could_change_the_answer():
    rng, seen = np.random.default_rng(0), set()
    for row, share in zip(rng.dirichlet([0.4] * 8, 300), rng.random(300) * 0.6, strict=True):
        top = np.argsort(-row)[:3].tolist()
        votes = [{n: float(n == winner) for n in top} for winner in top]
        changes = any(voting.mix(row, vote, share).argmax() != top[0] for vote in votes)
        assert voting.can_change(row, 3, share) == changes
        seen.add(changes)
    assert seen == {True, False}


@pytest.mark.parametrize("count", [4, 20])
def test_ridge_is_scikit_learns(count):
    from sklearn.linear_model import Ridge

    x, classes = np.random.default_rng(0).normal(size=(3 * count, 30)), np.arange(3 * count) % 3
    theirs = Ridge(alpha=x.var(0).sum() / 2).fit(x, np.eye(3)[classes])
    slopes, biases = ridge.fit(x, classes)
    assert x @ slopes + biases == pytest.approx(theirs.predict(x))


def test_a_class_with_one_example_is_not_drowned_by_a_large_one():
    classifier = fitted(World(1), pixels([0], range(80)) + pixels([1], [0]), context=0)
    assert tried(classifier, pixels([1], range(1, 60)))[1].mean() > 0.8


def test_few_examples_seldom_reject_images_of_their_own_classes():
    rejected = []
    for first in range(0, 60, 2):
        classes = [first, first + 1]
        classifier = fitted(World(0.7), pixels(classes, range(3)), context=0)
        rejected += [not p.familiar for p in tried(classifier, pixels(classes, range(3, 13)))[0]]
    assert np.mean(rejected) <= 0.05


def test_an_image_of_another_class_is_unfamiliar():
    classifier = fitted(World(0.4), pixels(range(3), range(6)))
    own, others = (tried(classifier, pixels(c, range(6, 16)))[0] for c in ([0, 1], [8, 9]))
    assert sum(p.familiar for p in own) >= 18 and not any(p.familiar for p in others)
    assert max(p.confidence for p in others) < 0.5 < min(p.confidence for p in own)


def test_examples_are_encoded_once_and_their_order_does_not_matter():
    model, examples = World(2), pixels(range(4), range(3))
    queries = [query for query, _ in pixels(range(4), range(3, 9))]
    first, before = model.classify(queries, examples), model.encoded
    assert model.classify(queries[:1], list(examples)) == first[:1] and model.encoded == before + 1
    assert model.classify(queries, examples[::-1]) == first
    examples[0][0].putpixel((0, 0), (0, 99, 7))
    before = model.encoded
    model.classify(queries[:1], examples[::-1])
    assert model.encoded > before + 12


def test_a_small_prompt_keeps_the_likeliest_labels():
    classifier = fitted(World(0.1, most_images=3), pixels(range(9), [0]), context=0)
    for number, prediction in enumerate(
        classifier.predict([p[0] for p in pixels(range(9), [1])], explain=True)
    ):
        assert len(prediction.vote.shares) == 2 and number in prediction.vote.shares
    with pytest.raises(mmicl.UserError, match="cannot hold two demonstrations"):
        fitted(World(0.1, most_images=2), pixels(range(3), [0]), context=1).predict([image(0)])


@pytest.mark.parametrize(
    ("reply", "share"),
    [("Red beet.", 1), ("<think>a beet?</think> It is a red_beet", None), ("beet", 0), ("?", None)],
)
def test_a_reply_counts_only_if_it_names_one_label(reply, share):
    model = Fake(lambda *_: reply)
    model.scores_any_text = False
    classifier = fitted(model, [(image(1), "beet"), (image(2), "red_beet")])
    assert classifier.predict([image(3)])[0].vote.shares.get(1) == share


@pytest.mark.parametrize(
    ("labels", "seeds", "message"),
    [
        ("aa", (1, 2), "only one label, 'a'"),
        ("ab", (1, 1), "number 0 is 'a', and number 1 is 'b'"),
        ("a ", (1, 2), "number 1 has no label"),
    ],
)
def test_bad_examples_are_named(labels, seeds, message):
    with pytest.raises(mmicl.UserError, match=message):
        Fake(guess).classify([image(0)], list(zip(map(image, seeds), labels, strict=True)))


def test_without_the_usual_encoder_other_features_must_be_asked_for(monkeypatch, tmp_path):
    monkeypatch.delenv("MMICL_ENCODER")
    monkeypatch.setattr("mmicl.classifier.features.USUAL_ENCODER", str(tmp_path))
    with pytest.raises(mmicl.UserError, match="MMICL_ENCODER=model"):
        fitted(World(0.1), pixels([0, 1], [0]))
    monkeypatch.setenv("MMICL_ENCODER", "model")
    assert World(0.1).classify([pixels([1], [5])[0][0]], pixels([0, 1], [0])) == ["c1"]
    with pytest.raises(mmicl.UserError, match=r"no config\.json"):
        fitted(World(0.1), pixels([0, 1], [0]), encoder=str(tmp_path))


def test_dinov2_gives_its_stock_class_token_and_tells_colours_apart(models):
    import transformers

    from mmicl.classifier.features import choose_features
    from tiny_models import saved_dinov2

    stock = transformers.AutoModel.from_pretrained(encoder := str(saved_dinov2(models)))
    normalised = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    processor = transformers.BlipImageProcessorPil(size={"height": 224, "width": 224}, **normalised)
    token = stock(**processor(image(1), return_tensors="pt")).pooler_output[0].detach()
    digest = (bank := ImageBank()).add(image(1))
    ours = choose_features(encoder, Fake(guess), digest, bank)([digest], bank)
    assert ours[0, :16] == pytest.approx((token / token.norm()).numpy(), abs=1e-5)

    def pairs(seeds):
        return [(tinted(colour, n), colour) for colour in ("red", "green", "blue") for n in seeds]

    classifier = fitted(Fake(guess), pairs(range(3)), encoder=encoder)
    assert tried(classifier, pairs(range(3, 6)))[1].all()


def test_real_groceries_are_labelled_and_an_accordion_is_none_of_them(samples):
    folders = sorted((samples / "grocery").iterdir())[1::27]
    pairs = [(path, folder.name) for folder in folders for path in sorted(folder.iterdir())[:3]]
    examples = [pair for number, pair in enumerate(pairs) if number % 3]
    classifier = fitted(Fake(guess), examples, encoder="facebook/dinov2-small")
    assert tried(classifier, pairs[::3])[1].all()
    (prediction,) = classifier.predict([min((samples / "caltech101/accordion").iterdir())])
    assert not prediction.familiar and prediction.confidence < 0.7


def test_a_chat_model_votes_in_turns(models):
    from tiny_models import saved_model

    model = mmicl.load(saved_model("qwen3-vl", models))
    examples = [(image(n), f"c{n % 3}") for n in range(6)]
    (prediction,) = fitted(model, examples, context=1, shots=2).predict([image(9)])
    assert prediction.vote.prompt.count("assistant") == 7 and len(prediction.vote.shown) == 6
    assert [*prediction.probabilities.values()] == pytest.approx([*prediction.vote.shares.values()])


def test_a_query_of_an_examples_group_is_not_scored(tmp_path):
    patients = {"train": ["ann", "bob", "", ""], "test": ["ann", "cat", "", "dan"]}
    for offset, (split, groups) in enumerate(patients.items()):
        rows = []
        for n, (picture, label) in enumerate(pixels([0, 1], [offset, offset + 2])):
            picture.save(tmp_path / f"{split}{n}.png")
            rows.append({"image": f"{split}{n}.png", "label": label, "group": groups[n]})
        save_table(tmp_path / f"{split}.csv", rows)
    result = mmicl.classify(tmp_path / "test.csv", World(0.1), tmp_path / "train.csv")
    assert result.to_pandas().correct.tolist() == [None, True, True, True]
    assert "1 of the queries share a group with an example" in str(result)


def test_its_own_table_is_scored_against_the_true_labels_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    queries, examples = [], pixels([0, 1], [0])
    for n, (picture, _) in enumerate(pixels([0, 1], [1, 2])):
        picture.save(f"{n}.png")
        queries.append((f"{n}.png", "c0" if n < 3 else "c1"))
    (tmp_path / "out").mkdir()
    mmicl.classify(queries, World(0.1), examples, "out/labels.csv")
    assert mmicl.classify("out/labels.csv", World(0.1), examples).metrics["accuracy"] == 75
