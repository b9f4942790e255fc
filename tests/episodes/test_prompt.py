import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import sample, save_text
from mmicl.episodes.prompt import Image, Proxy, render, render_answers, truncate
from mmicl.episodes.records import Episode, Template, escape_mentions
from mmicl.episodes.templates import builtin_templates, load_templates
from mmicl.io.errors import UserError

ASK = Template("Look at {image}. {question} Answer:")
TRICKY = ["图", "<image3>", "{x}", "image 0", "{image_0}", "{{image_1}}", "{question}", "</s>", "}"]
tricky_text = st.lists(st.sampled_from([*TRICKY, " ", "a"]), min_size=1).map("".join)


def test_a_one_shot_prompt_is_worded_as_in_the_paper():
    shown, query = sample("a", answer="a goat", question="Who?"), sample("b", question="What?")
    prompt = render(Episode(query, (shown,), ASK))
    assert prompt.text == (
        "image 0 is <image0>图. Look at image 0. Who? Answer: a goat\n\n"
        "image 1 is <image1>图. Look at image 1. What? Answer:"
    )
    assert (prompt.images, prompt.target) == (["ax0", "bx0"], "yes")


@given(st.lists(st.integers(0, 4), min_size=1, max_size=9))
def test_numbers_run_from_zero_and_slots_match_images(counts):
    *shown, query = [sample(f"s{i}", n, question="Why?") for i, n in enumerate(counts)]
    prompt = render(Episode(query, tuple(shown), ASK))
    numbers = list(range(sum(counts)))
    assert [s.number for s in prompt.segments if isinstance(s, Proxy)] == numbers
    assert [int(n) for n in re.findall(r"image (\d+) is ", prompt.text)] == numbers
    assert prompt.images == [image.hash for s in (*shown, query) for image in s.images]


@given(tricky_text, st.booleans())
def test_users_text_stays_text(text, linked):
    fields = {"question": escape_mentions(text), "links": "names"} if linked else {"question": text}
    prompt = render(Episode(sample("q", **fields), (sample("d", 2, **fields),), ASK))
    assert Counter(map(type, prompt.segments))[Image] == 3
    assert sum(f". {text} Answer:" in s for s in prompt.segments if isinstance(s, str)) == 2


def test_mentions_follow_their_images_through_the_prompt():
    fields = {"question": "Is {image_1} like image 0?", "links": "names", "answer": "{image_0}"}
    episode = Episode(sample("q", 2, **fields), (sample("d", 2, **fields),), ASK)
    prompt = render(episode)
    assert "Is image 1 like image 0? Answer: image 0" in prompt.text
    assert prompt.text.endswith("Look at image 2 and image 3. Is image 3 like image 0? Answer:")
    assert prompt.target == "image 2"
    assert render_answers(episode, ["{image_1}"]) == ["image 3"]


def test_without_declarations_images_are_bare():
    prompt = render(Episode(sample("q", question="Why?"), (), ASK, declarations=False))
    assert prompt.text == "图. Look at the image. Why? Answer:"


def test_truncation_drops_whole_demonstrations_evenly_over_the_labels():
    shown = tuple(sample(f"d{i}", answer=label) for i, label in enumerate("abbcca"))
    episode = Episode(sample("q"), shown, Template(""))
    kept, prompt = truncate(episode, lambda prompt: len(prompt.images) <= 4)
    assert [s.id for s in kept.demonstrations] == ["d2", "d4", "d5"]
    assert prompt.images[-1] == "qx0"
    with pytest.raises(UserError, match="'q' is too long"):
        truncate(episode, lambda prompt: False)


def test_an_episode_survives_its_stored_form():
    query = sample("q", 2, question="{image_1}?", links="names", options=("a", "b"), group="g")
    episode = Episode(query, (sample("d"),), ASK, {"yes": "fig"}, False, "source")
    assert Episode.from_dict(episode.to_dict()) == episode


def test_each_task_has_about_ten_distinct_templates():
    tasks = {
        task: set(templates)
        for task, templates in builtin_templates().items()
        if task not in ("verbatim", "fields", "list", "long_text")  # They have one wording.
    }
    assert len(tasks) >= 10
    assert min(map(len, tasks.values())) >= 8


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('vqa: ["{questoin}"]', "unknown field"),
        ('vqa: ["{question.__class__}"]', "unknown field"),
        ('vqa: ["No question"]', "must use {question}"),
        ("vqa: [{question}]", "is not text"),
    ],
)
def test_bad_templates_are_refused_when_loaded(tmp_path, text, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_templates([save_text(tmp_path / "mine.yaml", text)])
