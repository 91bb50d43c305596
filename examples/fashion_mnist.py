"""Write Fashion-MNIST as a folder of images and chats, for docs/tutorial.md.

The images and their labels are Zalando Research's, under the MIT licence. Debian has them as dataset-fashion-mnist.
"""

import argparse
import gzip
import json
from pathlib import Path

import numpy as np
from PIL import Image

NAMES = ("top", "trousers", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot")
SIDE = 28
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Marks nothing but where an answer starts and ends, as LLaVA does when it aligns a projector.
PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.content + '<|im_end|>' if message.role == 'assistant' else message.content }}"
    "{% endfor %}{{ '<|im_start|>' if add_generation_prompt }}"
)


def read(path: Path, header_bytes: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


def prompt(question: str | None) -> list[dict[str, str]]:
    if question is not None:
        return [{"role": "user", "content": f"<image>{question}"}]
    # The fewest tokens, for recipe=fashion_mnist. With no system turn, SmolLM2's template writes a long one.
    return [{"role": "system", "content": ""}, {"role": "user", "content": "Item?<image>"}]


def write_split(source: Path, prefix: str, count: int, out: Path, split: str, question: str | None) -> None:
    images = read(source / f"{prefix}-images-idx3-ubyte.gz", 16).reshape(-1, SIDE, SIDE)[:count]
    labels = read(source / f"{prefix}-labels-idx1-ubyte.gz", 8)[:count]
    (out / split).mkdir(parents=True, exist_ok=True)
    with (out / f"{split}.jsonl").open("w") as chats:
        for number, (pixels, label) in enumerate(zip(images, labels, strict=True)):
            image = f"{split}/{number}.png"
            Image.fromarray(pixels).save(out / image)
            messages = [*prompt(question), {"role": "assistant", "content": NAMES[label]}]
            chats.write(json.dumps({"messages": messages, "images": [image]}) + "\n")
    print(f"{out / split}.jsonl: {len(labels):,} chats")


def write_plain_tokenizer(folder: Path) -> None:
    from transformers import AutoTokenizer

    AutoTokenizer.from_pretrained(SMOLLM2, chat_template=PLAIN_TEMPLATE).save_pretrained(folder)
    print(f"{folder}: SmolLM2's tokenizer with a plain chat template")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--source", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--train", type=int, default=8000, help="how many of the training images")
    parser.add_argument("--test", type=int, default=1000, help="how many of the test images")
    parser.add_argument("--question", help="what to ask of each image")
    parser.add_argument("--plain", action="store_true", help="no question, and a tokenizer with a short template")
    arguments = parser.parse_args()
    if arguments.plain:
        arguments.question = arguments.question or ""
        write_plain_tokenizer(arguments.out / "tokenizer")
    try:
        write_split(arguments.source, "train", arguments.train, arguments.out, "train", arguments.question)
        write_split(arguments.source, "t10k", arguments.test, arguments.out, "test", arguments.question)
    except FileNotFoundError as error:
        parser.error(f"{error.filename} is missing; run `apt install dataset-fashion-mnist`, or give --source")


if __name__ == "__main__":
    main()
