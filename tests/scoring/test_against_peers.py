"""Our scorers against others' implementations, on seeded random answers. `make test-scorers` installs the rest."""

import ast
import json
import random
import re
import statistics
import typing
from pathlib import Path

import numpy as np
import pytest
import torch
from torchmetrics.functional.text import char_error_rate, squad
from torchvision.ops import box_iou

from vlmkit.scoring.scorers import SCORERS

PEERS = Path(__file__).parents[2] / ".venv-scorers"
WORDS = "the a An two 2 Two. red Red! dont don't t-shirt t shirt 1,000 1000 1.5 15 (no) no none 0 wouldve would've café"
CASES = 500


def ours(name, answer, references, prompt=""):
    return SCORERS[name](prompts=[prompt], completions=[answer], references=[references])[0]


def theirs(file, name, **names):
    """Run one definition of a peer's file, whose imports would need all of its dependencies."""
    if not PEERS.is_dir():
        pytest.skip("make test-scorers installs the peers")
    (node,) = (node for node in ast.parse((PEERS / file).read_text()).body if getattr(node, "name", "") == name)
    names |= vars(typing) | {"re": re, "statistics": statistics, "__name__": "peer"}
    exec("from __future__ import annotations\n" + ast.unparse(node), names)
    return names[name]


def phrases(count):
    """Yield an answer and `count` references, which are often alike."""
    chance = random.Random(0)
    for _ in range(CASES):
        start = chance.randrange(len(WORDS.split()) - 4)
        words = WORDS.split()[start : start + 5]
        answer, *references = (" ".join(chance.choices(words, k=chance.choice((1, 1, 2)))) for _ in range(count + 1))
        yield answer, references


def assert_agree(name, cases, score):
    cases = list(cases)
    expected = [float(score(*case)) for case in cases]
    assert [case for case, each in zip(cases, expected, strict=True) if abs(ours(name, *case) - each) > 1e-6] == []
    assert len(set(expected)) > 1


def test_cer_is_that_of_torchmetrics():
    assert_agree("cer", phrases(1), lambda answer, references: char_error_rate([answer], references))


def test_normalized_match_is_squads_in_torchmetrics():
    def score(answer, references):
        wanted = {"id": "0", "answers": {"text": references}}
        return squad({"id": "0", "prediction_text": answer}, wanted)["exact_match"] / 100

    assert_agree("normalized_match", (case for case in phrases(3) if re.search("[^the aAn]", case[0])), score)


def test_box_iou_is_that_of_torchvision():
    corners = torch.randint(1, 500, (CASES, 2, 2, 2), generator=torch.Generator().manual_seed(0)).cumsum(2).flatten(2)
    cases = [(str(one), [str(other)]) for one, other in corners.tolist()]
    assert_agree("box_iou", cases, lambda one, other: box_iou(*torch.tensor([[json.loads(one)], [json.loads(*other)]])))


@pytest.mark.exhaustive
def test_anls_is_that_of_its_package():
    distance = theirs("anls/metrics/dist.py", "levenshtein_distance")
    normalized = theirs("anls/metrics/dist.py", "normalized_levenshtein_distance", levenshtein_distance=distance)
    similar = theirs("anls/metrics/score.py", "similatiry_function", NL=normalized)
    assert_agree("anls", phrases(3), theirs("anls/metrics/score.py", "anls_score", similatiry_function=similar))


@pytest.mark.exhaustive
def test_vqa_accuracy_is_that_of_lmms_eval():
    words = theirs("lmms_eval/tasks/_task_utils/vqa_eval_metric.py", "EvalAIAnswerProcessor")
    judge = theirs("lmms_eval/tasks/textvqa/utils.py", "textvqa_process_results", EvalAIAnswerProcessor=words)
    # This peer splits off "'s" before it looks a word up, and VQA's own script does not.
    contractions = [(short, [whole] * 10) for short, whole in words.CONTRACTIONS.items() if "'s" not in short + whole]
    assert_agree(
        "vqa_accuracy",
        [*phrases(10), *contractions],
        lambda answer, references: judge({"answers": [*references], "question_id": 0}, [answer])["exact_match"],
    )


@pytest.mark.exhaustive
def test_relaxed_accuracy_is_that_of_lmms_eval():
    chance, judge = random.Random(0), theirs("lmms_eval/tasks/chartqa/utils.py", "relaxed_correctness")
    texts = [*map(str, range(95, 112)), "0", "0.0", "1.03", "100%", "104%", "-100", "-104", "1e2", "Yes", "yes"]
    cases = [(chance.choice(texts), [chance.choice(texts)]) for _ in range(CASES)]
    assert_agree("relaxed_accuracy", cases, lambda answer, references: judge(answer, references[0]))


@pytest.mark.exhaustive
def test_choice_is_mmmus_in_lmms_eval():
    parse = theirs("lmms_eval/tasks/_task_utils/mmmu_mcq_utils.py", "parse_mmmu_multi_choice_response", np=np)
    options = {"A": "red", "B": "green", "C": "dark blue", "D": "white"}
    prompt = "Colour?\n" + "\n".join(f"{letter}. {text}" for letter, text in options.items())
    forms = (
        "{0}",
        "{0}.",
        "({0})",
        "{0}. {1}",
        "The answer is {0}",
        "Not ({2}) but ({0})",
        "It looks to me like it is {1}",
    )
    answers = [form.format(*option, other) for form in forms for option in options.items() for other in options]
    cases = [(answer, [wanted], prompt) for answer in answers for wanted in options]
    assert_agree("choice", cases, lambda answer, references, _: parse(answer, list(options), options) == references[0])


@pytest.mark.exhaustive
def test_json_fields_is_donuts_f1():
    chance, judge = random.Random(0), theirs("donut/util.py", "JSONParseEvaluator")()

    def fields(*names):
        return {name: chance.choice(("x", "y", " y", "", None, 3, "3")) for name in names if chance.random() < 0.8}

    def receipt():
        items = [fields("name", "count") for _ in range(chance.randrange(4))]
        return json.dumps({"id": chance.choice("ab"), **fields("shop", "total"), "items": items})

    cases = [(receipt(), [receipt()]) for _ in range(CASES)]
    assert_agree("json_fields", cases, lambda answer, wanted: judge.cal_f1([json.loads(answer)], [json.loads(*wanted)]))
