"""What a reply is taken to answer, on a user's own questions and on the official benchmarks."""

import json
from dataclasses import replace

import pytest

from fakes import configured
from helpers import save_text
from mmicl.episodes.records import Episode, Sample, Template
from mmicl_eval.benchmarks.scoring import summarise
from mmicl_eval.metrics.choosing import find_choice
from mmicl_eval.metrics.questions import Prediction, Question
from mmicl_eval.reports.views import trial_text

COLOURS, LETTERS = ["red", "blue", "green", "black"], list("ABCD")


def credit(benchmark, truth, reply, candidates=()):
    prediction = Prediction("q", [truth], reply, list(candidates))
    return configured(benchmark, "").score([[prediction]]).values[0]


@pytest.mark.parametrize(
    ("truth", "reply"),
    [
        *[("-5", "5"), ("12", "-12"), ("<3", ">3"), ("B+", "B-"), ("B", "B-"), ("C++", "C")],
        *[("C#", "C"), ("5%", "5"), ("$5", "5"), ("3.5", "35"), ("1,5", "15"), (".5", "5")],
        *[("1/2", "1 2"), ("x+y", "x-y"), ("[0,1)", "[0,1]"), ("x²", "x2"), ("?", "!")],
        *[("+", "-"), ("A+", "+"), ("vitamin A", "vitamin"), ("A", "the"), ("007", "7")],
        *[("about 5", "about -5"), ("1e5", "1e-5"), ("10-5", "10 5"), ("5", "Answer: -5")],
        *[("7", "<think>7"), ("7", "<think>Answer: 7</think>8"), ("7", "7\nhmm</think>\n8")],
        *[("5", "5\nNo, the answer is 7."), ("5", "Answer: 5. No wait, 7."), ("5", "")],
        *[("5", "The answer is not 5."), ("5", "Answer: 5 or 6"), ("3", "Answer: 3.5")],
        *[("5", "5\nOn second thoughts, 7"), ("json", "```json\n5\n```"), ("5", "```\n-5\n```")],
        *[("no", "No. 5"), ("yes", "Yes, or no."), ("yes", "Yes. Wait, no.")],
        ("dog", "cat\n\nQuestion: And this? Answer: dog"),
    ],
)
def test_wrong_open_replies(truth, reply):
    assert credit("table", truth, reply) == 0


@pytest.mark.parametrize(
    ("truth", "reply"),
    [
        *[("-5", "−5."), ("yes", "Yes."), ("B+", "b+!"), ("<3", "< 3"), ("2", "Two")],
        *[("cat", "A cat."), ("t-shirt", "T shirt"), ("1000", "1,000"), ("USA", "U.S.A.")],
        *[("don't", "dont"), ("(1,2)", "(1, 2)"), ("x-1", "x - 1"), ("?", "?"), ("*", "*.")],
        *[("café", "cafe\u0301"), ("猫", "猫。"), ("sea lion", "sea_lion"), ("7", '**"7"**.')],
        *[("7", "<think>\nThree and four.\n</think>\n7"), ("7", "Is it 8?\n</think>\n\n7")],
        *[("7", "7<think>Or is it"), ("7", "7 <think>Yes.</think>"), ("7", "[THINK]8[/THINK]7")],
        *[("7", " Answer: 7"), ("-7", "**Answer:** -7"), ("7", "**Final answer: 7**")],
        *[("7", "3 and 4.\nSo the answer is 7, because they add."), ("7", "Answer:\n7\nEasy.")],
        *[("7", "Answer: 5. No wait, 7."), ("7", "<answer>7</answer>"), ("7", "7\nIt adds up.")],
        *[(r"\frac{1}{2}", r"The answer is $\boxed{\frac{1}{2}}$."), ("7", "Answer: **7**")],
        *[("St. Louis", "Answer: St. Louis"), ("7", "```\n7\n```"), ("cat", "```cat\n```")],
        *[('{"a": 1, "b": "x"}', '```json\r\n{\r\n  "a": 1,\r\n  "b": "x"\r\n}\r\n```')],
        *[("7", "3 and 4.\nAnswer:\n```\n7\n```"), ("7", '{"answer": 7}'), ("7", "~~~\n7\n~~~")],
        *[("```\nx = 1\n```", "```\nx = 1\n```"), ("2**3**4", "2**3**4"), ("猫", "「猫」")],
        *[("yes", "Yes, there is a dog."), ("No", "No. It is empty.")],
        *[("7", "7\nThe answer is obtained by adding."), ("the answer is 42", "The answer is 42")],
        *[("cat", "cat\n\nQuestion: And this? Answer: dog"), ("a\nb", "a\nb")],
        *[("cat", "Cat</s>"), ("1.50", '{\n"sure": true,\n"answer": 1.50\n}')],
    ],
)
def test_right_open_replies(truth, reply):
    assert credit("table", truth, reply) == 1


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        (" Answer: D", "D"),
        ("Answer: D. black", "D"),
        ("**Answer:** (B)", "B"),
        ("<think>Is it red? Hardly.</think>\nB", "B"),
        ("A, surely.\n</think>B", "B"),
        ("<think>The answer is A", None),
        ("A is wrong, so the answer is B.", "B"),
        ("A is wrong, so B.", "B"),
        ("A is wrong.", None),
        ("A. red is incorrect. B. blue is correct.", "B"),
        ("Answer: A. No, on second thoughts, answer: B", "B"),
        ("Answer: A. No wait, B.", "B"),
        ("A. Actually, it's C.", "C"),
        ("Answer: A. No, the answer is purple.", None),
        ("The answer is not A.", None),
        ("Not A, but C.", "C"),
        ("B. The answer is not A.", "B"),
        ("B. The answer is based on the colour.", "B"),
        ("The correct option is C, because A is wrong.", "C"),
        ("A is close, but I choose D", "D"),
        ("A or B", None),
        ("Answer: A, B", None),
        ("A. red\nB. blue\nC. green", None),
        ("B\n\nQuestion: And this?\nAnswer: C", "B"),
        ("B-", None),
        (r"So $\boxed{\text{C}}$", "C"),
        ("Blue.", "B"),
        ("It isn't red, it's blue.", "B"),
        ("Red? No, green.", "C"),
        ("Red is wrong; the answer is black.", "D"),
        ("red or blue", None),
        ("```\nB\n```", "B"),
        ("Here it is:\n```text\nblue\n```\nI hope that helps.", "B"),
        ('```json\n{"answer": "C"}\n```', "C"),
        ("```D```", "D"),
        *[("b", "B"), ("(a)", "A"), ("c)", "C"), ("Answer: option d", "D"), ("B<|im_end|>", "B")],
        *[("I think A.", "A"), ("A - see the paint", "A"), ("B - see the paint", "B")],
        *[('{"why": "red is absent", "Choice": "B"}', "B"), ("There is no red", None)],
        *[("A goes with it", "A"), ("A most likely", "A"), ("A likely story", None)],
        ("A cat sits on a green mat.", "C"),
    ],
)
def test_a_choice_is_read_alike_however_its_candidates_are_worded(reply, letter):
    for candidates in (LETTERS, COLOURS, [f"Answer: {name}" for name in LETTERS]):
        options = [] if candidates is COLOURS else COLOURS
        answer = Prediction("q", [], reply, candidates, options=options).answer
        assert answer == (letter and candidates[LETTERS.index(letter)])


@pytest.mark.parametrize(
    ("reply", "candidates", "expected"),
    [
        ("-5", ["5", "12"], None),
        ("Answer: -5.", ["5", "-5"], "-5"),
        ("It is 3.5", ["3", "5"], None),
        ("I think >3", ["3", "<3", ">3"], ">3"),
        ("It is in C++.", ["C", "C++"], "C++"),
        ("Grade B-, I think", ["B+", "B-"], "B-"),
        ("A, I think", ["C", "A", "B"], "A"),
        ("Vitamin B, which is red.", ["red", "blue"], "red"),
        ("Yes.", ["yes", "no"], "yes"),
        ("yes", ["Yes.", "No."], "Yes."),
        ("Yes, no doubt.", ["yes", "no"], "yes"),
        ("No, it is not.", ["yes", "no"], "no"),
        ("Yes. Wait, no.", ["yes", "no"], "no"),
        ("Yes or no", ["yes", "no"], None),
        ("I have no idea", ["yes", "no"], None),
        ("There is no doubt: yes", ["yes", "no"], "yes"),
        ("It is not ripe.", ["ripe", "not ripe"], "not ripe"),
        ("Answer: b", LETTERS, "B"),
    ],
)
def test_candidates_with_signs_and_in_sentences(reply, candidates, expected):
    assert find_choice(reply, candidates) == expected


@pytest.mark.parametrize(
    "reply",
    [
        *["The answer is {} based on the paint.", "The answer is {} as the door is bright."],
        *["Option {} matches the picture.", "{} fits best.", "I think {} describes it."],
        *["The answer is {} most likely", "Answer: {} since it shines", "{} would be my guess."],
        *["Choice {} reflects the scene.", "It must be {} really", "{} accurately names it."],
    ],
)
def test_no_letter_is_taken_for_a_word(reply):
    for letter in "ABC":
        assert find_choice(reply.format(letter), LETTERS, COLOURS) == letter


@pytest.mark.parametrize("reply", ["A bus is there.", "Answer: A dog", "Hm. A small one.", "I see"])
def test_no_word_is_taken_for_a_letter(reply):
    assert find_choice(reply, list("ABCDEFGHIJ")) is None


@pytest.mark.parametrize("reply", ["**No**", "```\nNo\n```", '"No."', "**No**, sorry"])
def test_an_official_parser_gets_a_reply_without_its_wrapping(reply):
    assert credit("pope", "no", reply, ["yes", "no"]) == 1


@pytest.mark.parametrize(
    "listed", ["\nA. red\nB. blue\nReply.", " (A) red (B) blue", " A) red B) blue"]
)
def test_options_that_a_users_question_lists_are_known(listed):
    sample = Sample("q", question=f"Is vitamin C. red?{listed}", answers=("B",))
    blank = Prediction.blank(Question(Episode(sample, (), Template("{question}"))))
    replies = [
        [replace(blank, reply=reply)] for reply in ("B. blue", "(B)", "Blue.", "A. red", "?")
    ]
    assert blank.options == ["red", "blue"]
    assert configured("table", "").score(replies).values.tolist() == [1, 1, 1, 0, 0]


def test_official_rules_hold_for_what_follows_the_reasoning():
    assert credit("vqav2", "-5", "5") == credit("iconqa", "-5", "5") == 1
    assert credit("vqav2", "2", "Answer: 2") == credit("websrc", "2", "Answer: 2") == 0
    assert credit("vqav2", "2", "<think>3?</think>\ntwo") == 1
    assert credit("pope", "yes", "Hard to say. Answer: no", ["yes", "no"]) == 1
    assert credit("pope", "yes", "<think>There is no</think>Yes", ["yes", "no"]) == 1
    assert credit("pope", "yes", "<think>Perhaps", ["yes", "no"]) == 0


def test_replies_that_end_in_their_reasoning_are_counted():
    predictions = [Prediction(reply, ["7"], reply) for reply in ("<think>7", "<think></think>7")]
    text = trial_text(summarise(configured("table", ""), predictions))
    assert "50.0% of the answers were unparsable" in text and "1 replies hold only" in text


@pytest.fixture
def score(cli, tmp_path):
    questions = save_text(tmp_path / "q.csv", "id,question,answer\n1,France?,Paris\n2,Peru?,Lima\n")

    def run(text, *words, status=0):
        path = save_text(tmp_path / "p.csv", text)
        given = "score", "table", "--predictions", path, "--data", questions, "--json", *words
        outcome = cli(*given, status=status)
        return outcome.err if status else json.loads(outcome.out)["metrics"]["accuracy"]

    return run


@pytest.mark.parametrize("name", ["response", "text", "pred", "Model Answer", "llm_output", "m7b"])
def test_a_column_of_truths_is_not_taken_for_the_replies(score, name):
    text = f"id,question,answer,{name}\n1,France?,Paris,Rome\n2,Peru?,Lima,Lima\n"
    said = score(text, status=2)
    assert f"'answer' or '{name.lower().replace(' ', '_')}'" in said and "--column" in said
    assert (score(text, "--column", name), score(text, "--column", "answer")) == (50, 100)


def test_a_reply_that_its_file_marks_as_cut_is_no_answer(score):
    assert score("id,prediction,finish_reason\n1,Paris,length\n2,Lima,stop\n") == 50


def test_every_field_counts_where_the_truth_is_json():
    assert credit("table", '{"answer": "a", "n": 1}', '{"answer": "a", "n": 2}') == 0.5


def test_a_column_that_is_not_in_doubt_is_read(score):
    assert score("id,answer,prediction\n1,Paris,Rome\n2,Lima,Lima\n") == 50
    assert score("id,gt_answer,output\n1,Paris,Rome\n2,Lima,Lima\n") == 50
    assert score("id,answer,seconds\n1,Rome,3\n2,Lima,4\n") == 50
    assert score("id,question,answer\n1,France?,Paris\n2,Peru?,Lima\n") == 100
    assert "row 3 has none" in score("id,answer,prediction\n1,Paris,Rome\n2,Lima\n", status=2)
    assert "--column" in score("id,answer\n1,Paris\n2,Lima\n", "--column", "reply", status=2)
