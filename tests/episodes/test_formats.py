"""Episodes as turns, and in a family's wording."""

from dataclasses import replace

import pytest

from mmicl.episodes.fewshot import TERSE
from mmicl.episodes.formats import TURNS, Format, family_wording
from mmicl.episodes.prompt import Image, render, render_answers, truncate
from mmicl.episodes.records import Episode, ImageRef, Sample, Template, Turn
from mmicl.io.errors import UserError

SMOLVLM = Format(turns=True, wording=family_wording("smolvlm"))
CHOICE = Template("{question} {options} Answer:", kind="choice")


def shown(name, answer, question="", **more):
    return Sample(name, "vqa", tuple(map(ImageRef, name)), question, (answer,), **more)


def test_made_up_labels_are_bare_images_and_bare_labels():
    episode = Episode(shown("c", "cat"), (shown("a", "cat"), shown("b", "dog")), TERSE)
    prompt = render(replace(episode, labels={"cat": "fig", "dog": "yak"}), SMOLVLM)
    assert prompt.messages() == [
        ("user", (Image("a"),)),
        ("assistant", ("fig",)),
        ("user", (Image("b"),)),
        ("assistant", ("yak",)),
        ("user", (Image("c"),)),
    ]
    assert prompt.target == "fig"


def test_each_sample_gets_the_familys_phrase_for_its_kind():
    query = shown("b", "blue", "Which {colour}?", options=("red", "blue"))
    episode = Episode(query, (shown("a", "two", "How many?"),), CHOICE)
    assert render(episode, SMOLVLM).text == (
        "User: 图How many?\nGive a very brief answer.\nAssistant: two\n"
        "User: 图Question: Which {colour}?\nChoices:\nA. red\nB. blue\nAnswer with the letter."
    )
    assert render(episode, SMOLVLM).target == "Answer: B"
    said = render_answers(episode, ["red", "I don't know"], SMOLVLM)
    assert said == ["Answer: A", "I don't know"]
    assert render(episode, Format(True, family_wording("qwen"))).target == "B"


def test_a_statement_is_answered_as_the_family_would():
    template = Template("{question} Is this true? Answer yes or no. Answer:", kind="statement")
    prompt = render(Episode(shown("a", "no", "It is red."), (), template), SMOLVLM)
    assert prompt.text == "User: 图It is red.\nIs this true? Answer yes or no."
    assert prompt.target == "No."


def test_a_users_template_is_kept():
    episode = Episode(shown("a", "x", "Why?"), (), Template("Of {image}, say: {question}"))
    assert render(episode, SMOLVLM).text == "User: 图Of the image, say: Why?"


def test_images_that_the_text_names_are_named_through_the_whole_prompt():
    query = shown("bc", "{image_1}", "Is {image_0} older?", links="names")
    prompt = render(Episode(query, (shown("a", "x", "Q"),), Template("{question}")), TURNS)
    assert prompt.text == (
        "User: 图Q\nAssistant: x\nUser: image 1 is 图\nimage 2 is 图\nIs image 1 older?"
    )
    assert prompt.target == "image 2"


def test_system_text_and_instructions_come_first_in_both_formats():
    episode = Episode(shown("b", "y"), (shown("a", "x"),), TERSE, instruction="Go on.")
    form = Format(system="Be brief.", instruction="Learn.")
    assert render(episode, replace(form, turns=True)).text == (
        "System: Be brief.\nUser: Learn.\n\nGo on.\n\n图\nAssistant: x\nUser: 图"
    )
    assert render(episode, form).text == (
        "Be brief.\n\nLearn.\n\nGo on.\n\nimage 0 is <image0>图 x.\n\nimage 1 is <image1>图"
    )


def test_a_conversation_keeps_its_turns_and_its_images_places():
    turns = [("system", "In French."), ("user", "Hi"), ("assistant", "Oui")]
    turns += [("user", "And {image_1}? Like {image_1}?")]
    query = shown("ab", "Non", "flat", links="names", turns=tuple(Turn(*t) for t in turns))
    episode = Episode(query, (), Template("User: {question}\nAssistant:"))
    assert render(Episode.from_dict(episode.to_dict()), SMOLVLM).messages() == [
        ("system", ("In French.",)),
        ("user", (Image("a"), "Hi")),
        ("assistant", ("Oui",)),
        ("user", ("And ", Image("b"), "? Like image 1?")),
    ]


@pytest.mark.parametrize(("most", "kept"), [(6, "bcdef"), (4, "cef"), (3, "ef"), (1, "")])
def test_truncating_takes_from_the_commonest_label(most, kept):
    samples = tuple(shown(name, label) for name, label in zip("abcdef", "xxyxxz", strict=True))
    episode, _ = truncate(Episode(shown("q", "w"), samples, TERSE), lambda p: len(p.images) <= most)
    assert "".join(sample.id for sample in episode.demonstrations) == kept


@pytest.mark.parametrize("answer", "xyz")
def test_an_episode_keeps_a_demonstration_of_every_label_or_is_refused(answer):
    samples = tuple(shown(name, label) for name, label in zip("abcdef", "xxyxxz", strict=True))
    episode = Episode(shown("q", answer), samples, TERSE)
    kept, _ = truncate(episode, lambda prompt: len(prompt.images) <= 4)
    assert [sample.id for sample in kept.demonstrations] == ["c", "e", "f"]
    with pytest.raises(UserError, match="needs 3 of the demonstrations, and only 2 fit"):
        truncate(episode, lambda prompt: len(prompt.images) <= 3)


def test_a_template_stored_without_its_kind_gets_that_of_its_text():
    record = Episode(shown("a", "x"), (), Template(CHOICE.text)).to_dict()
    assert Episode.from_dict(record).template.kind is None
    del record["template"]["kind"]
    assert Episode.from_dict(record).template.kind == "choice"
