"""Shared rows give the loss and gradients of each formula over transformers' logits, where every answer runs alone."""

import functools
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from tests.support.commands import make_job
from tests.support.marks import rarely
from tests.support.measuring import KINDS, assert_equal, measured
from tests.support.post_training import checksum, drawn, post_tune
from tests.support.ranks import run_alone
from vlmkit.config.objectives import objective_keys
from vlmkit.data.conversation import rejected_side
from vlmkit.data.encoding.task_encoder import cook_record
from vlmkit.data.media.images import load_image
from vlmkit.data.order import Cursor
from vlmkit.engine.inputs import training_plan
from vlmkit.verification import oracle
from vlmkit.verification.measure import Measurement, training_data


def logits_and_labels(model, encoder, sample):
    labels = torch.from_numpy(encoder.encode_sample(sample).labels)
    return oracle.oracle_logits(model, encoder.processor, sample)[labels >= 0].double(), labels[labels >= 0]


def dpo_loss(model, other, encoder, samples, keys):
    def log_probs(of, sample):
        return -F.cross_entropy(*logits_and_labels(of, encoder, sample), reduction="none")

    losses, chosen_tokens = [], []
    for pair in samples:
        sides = replace(pair, rejected=[]), rejected_side(pair)
        ours = [log_probs(model, side) for side in sides]
        won, lost = (
            keys.beta * (own.sum() - log_probs(other, side).sum()) for own, side in zip(ours, sides, strict=True)
        )
        losses.append(-0.8 * F.logsigmoid(won - lost) - 0.2 * (F.logsigmoid(won) + F.logsigmoid(-lost)))
        chosen_tokens.append(ours[0])
    return torch.stack(losses).mean() - torch.cat(chosen_tokens).mean()


def distill_loss(model, other, encoder, samples, keys):
    ours, theirs = (
        torch.cat([logits_and_labels(of, encoder, sample)[0] for sample in samples]).softmax(1) for of in (model, other)
    )
    mixed = keys.beta * theirs + (1 - keys.beta) * ours
    return (keys.beta * theirs * (theirs / mixed).log() + (1 - keys.beta) * ours * (ours / mixed).log()).sum(1).mean()


def answer_log_probs(model, processor, sample, ids):
    turns = [
        {
            "role": turn["role"],
            "content": [{"type": "text", "text": part} if part else {"type": "image"} for part in turn["parts"]],
        }
        for turn in sample.turns[:-1]
    ]
    text = processor.apply_chat_template(turns, add_generation_prompt=True, enable_thinking=False)
    images = [load_image(path) for path in sample.images] or None
    inputs = dict(
        processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt").to(torch.float32)
    )
    for name in inputs.keys() & {"attention_mask", "mm_token_type_ids", "cross_attention_mask"}:
        inputs[name] = torch.cat([inputs[name], *[inputs[name][:, -1:]] * len(ids)], dim=1)
    inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([ids])], dim=1)
    logits = model(**inputs, use_cache=False).logits[0, -len(ids) - 1 : -1].double()
    return -F.cross_entropy(logits, torch.tensor(ids), reduction="none")


def grpo_loss(model, other, encoder, samples, keys):
    losses = []
    for sample in samples:
        answers = drawn()["".join(sample.turns[-1]["parts"]).strip()]
        rewards = torch.tensor(checksum(answers), dtype=torch.float64)
        for ids, advantage in zip(answers, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
            ours, theirs = (answer_log_probs(of, encoder.processor, sample, ids) for of in (model, other))
            ratio = (ours - ours.detach()).exp()
            losses.append(ratio * (keys.beta * ((theirs - ours).exp() - (theirs - ours) - 1) - advantage))
    return torch.cat(losses).mean()


def by_formula(job, folder, other_folder):
    data, keys = training_data(job), objective_keys(job.config)
    rows, _ = next(training_plan(job.config, data.train_corpus, 1).steps(Cursor(), job.config.train.global_batch))
    samples = [cook_record(data.train_corpus.reader()[number]) for row in rows for number in row]
    assert any(sample.images for sample in samples) and len(samples) > len(rows)
    model, other = oracle.load_oracle(folder), oracle.load_oracle(other_folder).requires_grad_(False)
    model.get_input_embeddings().padding_idx = None  # An answer may draw that token, whose row it would not train.
    matrices = oracle._merge_adapters(model, job)
    formula = {"dpo": dpo_loss, "distill": distill_loss, "grpo": grpo_loss}[job.config.objective["method"]]
    (loss := formula(model, other, data.encoder, samples, keys)).backward()
    gradients = oracle._published_gradients(model, job, matrices)
    return Measurement([loss.item()], [math.hypot(*(each.norm().item() for each in gradients.values()))], gradients)


def cases():
    """Each way in which a layer sees a row is usual under DPO."""
    usual = {("dpo", kind) for kind in ("qwen3_vl", "llama4", "mllama", "qwen3_5", "gemma4", "gemma4_e")}
    usual |= {("grpo", "qwen3_5_moe"), ("grpo", "mllama"), ("distill", "gemma4_moe")}
    every = ((objective, kind) for objective in ("dpo", "distill", "grpo") for kind in KINDS)
    return [case if case in usual else rarely(*case) for case in every]


@pytest.mark.parametrize(("objective", "kind"), cases())
def test_loss_and_every_gradient(objective, kind, checkpoint, chats):
    folder, other = checkpoint(kind), checkpoint(kind, seed=1)
    words = (*post_tune(objective, folder, other, chats), "model.router_loss=0", "data.seq_length=400")
    assert_equal(measured(*words, steps=1), run_alone(functools.partial(by_formula, make_job(*words), folder, other)))


@pytest.mark.parametrize(
    ("objective", "kind", "more"),
    [
        ("dpo", "qwen3_vl_moe", "freeze=vision freeze.projector=true"),
        ("grpo", "smolvlm", "freeze=none"),
        rarely("dpo", "mllama", "freeze=none"),
    ],
)
def test_under_lora_the_reference_is_the_model_with_its_adapters_off(objective, kind, more, checkpoint, chats):
    folder = checkpoint(kind)
    words = (*post_tune(objective, folder, "null", chats), "peft=lora", *more.split())
    words += ("model.router_loss=0", "data.seq_length=400")
    job = make_job(*words)
    assert job.second is None
    assert_equal(measured(*words, steps=1), run_alone(functools.partial(by_formula, job, folder, folder)))
