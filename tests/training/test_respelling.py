"""Fields that a query shares with a demonstration are misspelt in both, so that they are copied."""

import json

import pytest

from mmicl.episodes.records import Episode, Sample, Template
from mmicl.models.config import ModelConfig
from mmicl.models.loading import build_skeleton
from mmicl.training.data.examples import ExampleMaker
from mmicl.training.data.respelling import respelt

STREET = '12 "Old" Mill Road, Leeds'


def bill(name, street, total="5.00"):
    answer = f'{{"street": {json.dumps(street, ensure_ascii=False)}, "total": {total}}}'
    return Sample(name, "fields", question="Read it.", answers=(answer,))


def episode(query, *shown):
    return Episode(query, shown, Template("{question}"))


def streets(episode):
    samples = (*episode.demonstrations, episode.query)
    return [json.loads(sample.answers[0])["street"] for sample in samples]


@pytest.mark.parametrize("street", [STREET, "улица Старая Мельница"])
def test_only_the_shared_field_changes_and_alike_in_both(street):
    original = episode(bill("q", street), bill("a", "3 New Hall Lane"), bill("b", street))
    changed = respelt(original, 1).episode
    other, shown, asked = streets(changed)
    assert other == "3 New Hall Lane" and shown == asked
    assert 1 <= sum(old != new for old, new in zip(street, asked, strict=True)) <= 2
    assert changed.query.answers[0].endswith('"total": 5.00}')
    assert respelt(original, 1).episode == changed


@pytest.mark.parametrize(("own", "shown"), [(STREET, "3 New Hall Lane"), ("Leeds", "Leeds")])
def test_fields_that_differ_or_are_short_are_left_alone(own, shown):
    assert respelt(episode(bill("q", own), bill("a", shown)), 1) is None


def test_the_chance_is_the_share_of_episodes():
    episodes = [episode(bill(f"q{n}", STREET), bill("a", STREET)) for n in range(400)]
    assert not any(respelt(each, 0) for each in episodes)
    assert 75 < sum(bool(respelt(each, 0.25)) for each in episodes) < 125


def test_a_new_spelling_carries_loss_only_in_the_query():
    tokens = build_skeleton(ModelConfig(pretrained="HuggingFaceTB/SmolVLM-256M-Instruct")).tokens
    shown = bill("a", "3 New Hall Lane", "7.25"), bill("b", STREET, "9.50")
    example = ExampleMaker(tokens, "all", respell=1)(episode(bill("q", STREET), *shown))
    decode = tokens.tokenizer.decode
    assert decode([example.ids[place] for place in example.supervised]) == (
        ' {"street": "3 New Hall Lane", "total": 7.25}<end_of_utterance>'
        ' {"street": "", "total": 9.50}<end_of_utterance>'
    )
    taught = json.loads(decode(example.answers[0][:-1]))["street"]
    assert taught != STREET and json.dumps(taught) in decode(example.ids)
