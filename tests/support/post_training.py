"""Jobs of each objective, and rewards for them."""

import json
from pathlib import Path

from tests.support.measuring import fine_tune

NOTED = Path("drawn.jsonl")
REWARD = f"objective.rewards=[{__name__}.noted_checksum]"
GRPO = ("objective=grpo", REWARD, "objective.num_generations=3", "objective.max_completion_length=6")
MPO = ("objective.loss_type=[sigmoid,bco_pair,sft]", "objective.loss_weights=[0.8,0.2,1.0]")


def checksum(completion_ids, **_):
    return [float(sum(ids) % 5) for ids in completion_ids]


def noted_checksum(completion_ids, references, **_):
    """Leaves the drawn tokens in the working folder, with the answer that tells their sample."""
    with NOTED.open("a") as file:
        file.write(
            json.dumps([[accepted[0], ids] for accepted, ids in zip(references, completion_ids, strict=True)]) + "\n"
        )
    return checksum(completion_ids)


def drawn(step=0):
    """Return a step's answers, by each sample's own answer."""
    groups = {}
    for answer, ids in json.loads(NOTED.read_text().splitlines()[step]):
        groups.setdefault(answer.strip(), []).append(ids)
    return groups


def post_tune(objective, model, other, chats):
    """`other` is the teacher, or the reference. Fresh from one model, DPO's margins and the KL term would be zero."""
    if objective == "dpo":
        return (
            *fine_tune(model, chats.with_name("pairs.jsonl")),
            "objective=dpo",
            *MPO,
            f"objective.reference={other}",
        )
    if objective == "grpo":
        return (*fine_tune(model, chats), *GRPO, "objective.beta=0.5", f"objective.reference={other}")
    return (*fine_tune(model, chats), "objective=distill", f"objective.teacher={other}", "objective.beta=0.3")
