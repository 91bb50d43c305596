"""Ask an exported model the questions of examples/fashion_mnist.py, with transformers alone."""

import argparse
import itertools
import json
from pathlib import Path
from typing import Any

from transformers import AutoModelForImageTextToText, AutoProcessor


def prompt(chat: dict[str, Any], folder: Path) -> list[dict[str, Any]]:
    image, messages = {"type": "image", "path": str(folder / chat["images"][0])}, []
    for message in chat["messages"][:-1]:
        pieces = [piece for piece in message["content"].partition("<image>") if piece] or [""]
        content = [image if piece == "<image>" else {"type": "text", "text": piece} for piece in pieces]
        messages.append({"role": message["role"], "content": content})
    return messages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("chats", type=Path)
    arguments = parser.parse_args()
    model: Any = AutoModelForImageTextToText.from_pretrained(arguments.model)
    processor = AutoProcessor.from_pretrained(arguments.model)
    chats, right = [json.loads(line) for line in arguments.chats.read_text().splitlines()], 0
    for batch in itertools.batched(chats, 10):  # All prompts are equally long, so none is padded.
        prompts = [prompt(chat, arguments.chats.parent) for chat in batch]
        inputs = processor.apply_chat_template(
            prompts, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        ).to(model.dtype)
        tokens = model.generate(**inputs, max_new_tokens=5, do_sample=False)[:, inputs["input_ids"].shape[1] :]
        answers = [answer.strip() for answer in processor.batch_decode(tokens, skip_special_tokens=True)]
        right += sum(answer == chat["messages"][-1]["content"] for answer, chat in zip(answers, batch, strict=True))
    print(f"{right} of {len(chats)} right ({right / len(chats):.1%})")


if __name__ == "__main__":
    main()
