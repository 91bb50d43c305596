"""Each scorer on cases that were worked out from its definition, and what becomes of a user's scorer that fails."""

import numpy as np
import pytest
import torch
from scipy import stats

from vlmkit.config.schema import EvalConfig
from vlmkit.scoring.choices import options_in
from vlmkit.scoring.names import BUILT_IN
from vlmkit.scoring.panel import Answered, Panel
from vlmkit.scoring.scorers import SCORERS
from vlmkit.scoring.statistics import change, estimate

QUESTION = "Which is it?\nA. a cat\nB. a dog\nC. -1\nD. 1"
RECEIPT = '{"shop": "Ivy", "total": 3.50, "items": [{"name": "tea"}, {"name": "jam"}]}'
CAT, DOG = ('{"bbox_2d": [0, 0, 10, 10], "label": "%s"}' % name for name in ("cat", "dog"))  # noqa: UP031
CASES = {
    "exact_match": [(" ab\n", ["x", "ab"], 1), ("Ab", ["ab"], 0), ("ab.", ["ab"], 0)],
    "normalized_match": [("The  Boot.", ["boot"], 1), ("boots", ["boot"], 0), ("", ["A"], 0), ("a.", ["A"], 1)],
    "choice": [
        *((answer, ["B"], 1) for answer in ("B", "b", "(B)", "B. A dog", "a dog", "**B**", "It is a dog.")),
        *(
            (answer, ["B"], 1)
            for answer in ("The answer is B.", "A cat? No: B", "Not (A) but (B)", "Answer: (B), not A")
        ),
        *((answer, ["B"], 1) for answer in ("The answer is B because A is small.", "B\nOption A is wrong.")),
        *((answer, ["B"], 0) for answer in ("A", "E", "I cannot tell.", "", "It could be A, C or B.")),
        *(("B, because A is small", ["B"], 1), ("1.", ["D"], 1)),
        *((QUESTION, ["A"], 0), (QUESTION, ["D"], 0), (f"{QUESTION}\nB", ["B"], 1)),
        ("B", ["a dog"], 1),
        ("1", ["D"], 1),
        ("B", ["a fox"], None),
    ],
    "anls": [
        ("CocaCola", ["Coca Cola", "Coca Cola Company"], 8 / 9),
        ("The Coca", ["Coca Cola", "Coca Cola Company"], 0),
        ("abxy", ["abcd"], 0),  # A distance of one half is too far.
        ("A  bcx", ["a bcd"], 0.8),
    ],
    "relaxed_accuracy": [
        *(("104.9", ["100"], 1), ("95.1", ["100"], 1), ("105.1", ["100"], 0), ("-10.2", ["-10"], 1)),
        *(("42%", ["0.42"], 1), ("42%", ["42"], 0), ("0.0", ["0"], 0), ("0", ["0"], 1), ("YES", ["no", "yes"], 1)),
    ],
    "vqa_accuracy": [
        *(
            ("Two.", ["2"] * votes + ["3"] * (10 - votes), score)
            for votes, score in enumerate((0, 0.3, 0.6, 0.9, 1, 1))
        ),
        *(
            (answer, [wanted] * 10, 1)
            for answer, wanted in (("dont", "don't"), ("1,000", "1000"), ("a t-shirt", "t shirt"))
        ),
        ("15", ["1.5"] * 10, 0),
        ("red", ["red"], 1),
    ],
    "cer": [("kitten", ["sitting"], 3 / 7), ("abcdef", ["ab"], 2), ("猫", ["犬", "猫猫"], 0.5), ("", ["ab"], 1)],
    "json_fields": [
        ('```json\n{"total": "3.5", "items": [{"name": "jam"}, {"name": "tea"}], "shop": " Ivy"}\n```', [RECEIPT], 1),
        ('Here: {"shop": "Ivy", "total": 3.6, "items": [{"name": "tea"}, {"name": "jam"}]}.', [RECEIPT], 3 / 4),
        *((answer, [RECEIPT], 2 / 5) for answer in ('{"shop": "Ivy"}', 'The `shop`: `{"shop": "Ivy"}`')),
        ('{"shop": "Ivy", "tax": 1}', ['{"shop": "Ivy", "tip": null}'], 2 / 3),
        ('{"id": 7}', ['{"id": "007"}'], 0),
        *((answer, [RECEIPT], 0) for answer in (RECEIPT[:-2], "Ivy", "[" * 5000, "")),
        ("{}", ["no JSON"], None),
    ],
    "box_iou": [
        ("[5, 5, 15, 15]", ["[0, 0, 10, 10]"], 25 / 175),
        ("<|box_start|>(0,0),(10,5)<|box_end|>", ["[0, 0, 10, 10]"], 0.5),
        ("[[20, 20, 30, 30], [0, 0, 10, 10], [50, 50, 60, 60]]", ["[0, 0, 10, 10] and [20, 20, 30, 30]"], 2 / 3),
        # Taking the closest pair first would give 9/11 + 5/15.
        ("[1, 0, 11, 1] [-2, 0, 8, 1]", ["[0, 0, 10, 1] [3, 0, 13, 1]"], 8 / 12),
        *((f"[{CAT}]", [f"[{CAT}]"], 1), (f"[{DOG}]", [f"[{CAT}]"], 0), ("[0, 0, 10, 10]", [CAT], 1)),
        *((CAT.replace('"cat"', label), [CAT.replace('"cat"', "1")], int(label == "1")) for label in "12"),
        ("[]", ['{"x1": 0, "y1": 0, "x2": 9, "y2": 9, "tags": []}'], None),
        *(
            ("[]", ["[]"], 1),
            (CAT, ["[]"], 0),
            ("left", [CAT], 0),
            ("[10, 10, 0, 0]", [CAT], 0),
            (CAT, ["a cat"], None),
        ),
    ],
}


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_scorer_gives_the_worked_values(name):
    answers, references, scores = zip(*CASES[name], strict=True)
    columns = {"prompts": [QUESTION] * len(answers), "references": references, "own": answers}
    for before in ("", "<think>A. [1, 1, 2, 2] {}</think>\n", "A, or 7?</think>"):
        found = SCORERS[name](completions=[before + answer for answer in answers], **columns)
        assert list(zip(answers, found, strict=True)) == list(zip(answers, map(pytest.approx, scores), strict=True))


@pytest.mark.parametrize("between", ["\n", " "])
def test_an_initial_is_no_option(between):
    prompt = between.join(["Who?\nA. John F. Kennedy", "B. John Q. Adams", "C. Neither"])
    assert options_in(prompt) == {"A": "John F. Kennedy", "B": "John Q. Adams", "C": "Neither"}


def answered(completion, expected="x", cut=False, **columns):
    return Answered(f"file:{completion}", QUESTION, expected, [expected], columns, completion, cut)


def test_a_cut_or_unreadable_answer_is_wrong_and_each_field_has_a_figure():
    wanted = '{"a": 1, "b": {"c": 2}}'
    answers = [answered('{"a": 1, "b": {"c": 3}}', wanted), answered("no", wanted), answered(wanted, wanted, cut=True)]
    Panel(EvalConfig(scorers=["json_fields", "cer"])).score(answers)
    assert list(answers[0].scores) == ["json_fields", "json_fields_parsed", "json_fields.a", "json_fields.b.c", "cer"]
    assert [list(each.scores.values()) for each in answers] == [
        [0.5, 1, 1, 0, 1 / 23],
        [0, 0, 0, 0, 1],
        [0, 0, 0, 0, 1],
    ]


@pytest.mark.parametrize(
    ("scorer", "scores", "fault"),
    [
        (lambda completions, **_: [1 / int(each) for each in completions], [1, None, 0.5], "ZeroDivisionError"),
        (lambda completions, **_: [int(each) or exit(3) for each in completions], [1, None, 2], "SystemExit"),
        (lambda **_: [1.0], [None] * 3, "not a list of 3"),
        (lambda **_: 1.0, [None] * 3, "returned 1.0"),
        (lambda **_: [1, "1", 2], [1, None, 2], "no finite number"),
        (lambda **_: np.array([1, np.nan, 2]), [1, None, 2], "no finite number"),
        (lambda **_: torch.ones(3, 2), [None] * 3, "no finite number"),
        (lambda kind, absent, **_: [kind[0] == "k", absent[1], torch.tensor(2.0)], [1, None, 2], None),
    ],
)
def test_a_users_scorer_costs_only_the_samples_that_it_fails_on(scorer, scores, fault):
    panel, answers = Panel(EvalConfig(scorers=["cer"])), [answered("1", kind="k"), answered("0"), answered("2")]
    panel.scorers["own"] = scorer
    panel.score(answers, ["absent"])
    assert [each.scores for each in answers] == [{"cer": 1, "own": score} for score in scores]
    assert fault in answers[1].errors["own"] if fault else not any(each.errors for each in answers)


def test_intervals_and_paired_tests_are_those_of_scipy():
    random, ones = np.random.default_rng(0), [1] * 40
    before, after = (random.random((2, 40)) < [[0.4], [0.7]]).astype(float)
    for right in (after, 0 * after):
        found, wilson = estimate(right, ones), stats.binomtest(int(right.sum()), 40).proportion_ci(method="wilson")
        assert (found.low, found.high) == pytest.approx(tuple(wilson))
    found = change(before, after, ones, is_lower_better=False)
    assert found.p == pytest.approx(stats.binomtest(found.better, int((before != after).sum())).pvalue)
    assert (found.verdict, change(after, after, ones, False).verdict) == ("better", "")

    before = 10 * random.random(40)
    after = before + random.normal(0.1, 0.1, 40)  # Far inside the spread between samples, and yet no noise.
    found = change(before, after, ones, is_lower_better=True)
    assert (found.after.low, found.after.high) == pytest.approx(stats.ttest_1samp(after, 0).confidence_interval())
    assert (found.p, found.verdict) == (pytest.approx(stats.ttest_rel(before, after).pvalue), "worse")


def test_the_interval_of_a_loss_covers_the_true_one_in_19_of_20_draws():
    random = np.random.default_rng(0)
    tokens = random.integers(1, 60, (1000, 200))
    losses = 1 + tokens / 30 + random.normal(0, 0.5, tokens.shape)
    truth, found = np.average(losses, weights=tokens), map(estimate, losses, tokens)
    assert 930 <= sum(each.low <= truth <= each.high for each in found) <= 970
