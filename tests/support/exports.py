"""Export a run, and ask transformers about the result."""

import json
import re
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support.commands import vlmkit
from vlmkit.verification.oracle import chat_text


def export(*words):
    """Return what it printed."""
    outcome = vlmkit("export", *words)
    assert (outcome.status, outcome.err) == (0, ""), outcome.out + outcome.err
    return outcome.out


def tiny(recipe, chats, *more):
    """A recipe's fresh small model, with the built-in tokenizer."""
    keys = ("scale=tiny", "parallel=single", "train.steps=1", "train.global_batch=1", "data.seq_length=512")
    return (f"recipe={recipe}", *keys, f"data.train={chats}", "run.dir=run", *more)


def tensors_in(folder):
    return {
        name: tensor for file in Path(folder).glob("model*.safetensors") for name, tensor in load_file(file).items()
    }


def json_in(folder, name):
    return json.loads((Path(folder) / name).read_text())


def their_model(folder):
    model, report = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return model


def their_chats(path):
    """Yield each line of a JSONL file as transformers' messages and images."""
    for sample in map(json.loads, path.read_text().splitlines()):
        for message in sample["messages"]:
            first, *others = ({"type": "text", "text": text} for text in message["content"].split("<image>"))
            parts = [first, *(part for text in others for part in ({"type": "image"}, text))]
            message["content"] = [part for part in parts if part.get("text") != ""] or [first]
        yield sample["messages"], [Image.open(path.parent / name) for name in sample["images"]]


def their_inputs(processor, messages, images, **options):
    text = (
        processor.apply_chat_template(messages, tokenize=False, **options)
        if options
        else chat_text(processor, messages)
    )
    inputs = processor(text=[text], images=images or None, add_special_tokens=False, return_tensors="pt")
    return inputs.to(torch.float32)


@torch.no_grad()
def their_logits(model, folder, chats):
    processor = AutoProcessor.from_pretrained(folder)
    return [model(**their_inputs(processor, *chat), use_cache=False).logits[0] for chat in their_chats(chats)]


@torch.no_grad()
def their_loss(folder, chats):
    """The mean over each answer's tokens, up to the one at which the folder says that generation stops."""
    model, processor, losses = their_model(folder), AutoProcessor.from_pretrained(folder), []
    ends = torch.tensor(model.generation_config.eos_token_id)
    for messages, images in their_chats(chats):
        inputs = their_inputs(processor, messages, images)
        ids, logits = inputs["input_ids"][0], model(**inputs, use_cache=False).logits[0]
        whole = chat_text(processor, messages)
        for turn in range(1, len(messages), 2):
            asked = processor.apply_chat_template(messages[:turn], tokenize=False, add_generation_prompt=True)
            # What follows the header is counted from the end, as a template may begin otherwise with a later image.
            header = asked.removeprefix(processor.apply_chat_template(messages[:turn], tokenize=False))
            header, *thought = re.split(r"(?s)((?:<\|channel>|<think>).*)", header)  # An empty one may be asked with.
            rest = header.join(whole.split(header)[1 + turn // 2 :]).removeprefix("".join(thought))
            later = images[len(images) - sum(p["type"] == "image" for m in messages[turn:] for p in m["content"]) :]
            tail = processor(text=[rest], images=later or None, add_special_tokens=False)["input_ids"][0]
            start = len(ids) - sum(int(id_) != processor.tokenizer.bos_token_id for id_ in tail)  # mllama's adds one.
            stop = start + 1 + int(torch.isin(ids[start:], ends).nonzero()[0])
            losses.append(F.cross_entropy(logits[start - 1 : stop - 1], ids[start:stop], reduction="none"))
    return torch.cat(losses).double().mean().item()
