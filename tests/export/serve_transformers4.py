"""Runs under transformers 4.57, with none of our code. Each line that it reads names a file of work to do."""

import sys
import traceback

import torch
import transformers


@torch.no_grad()
def run(folder, chats, pixels):
    """Return each chat's inputs and logits. `pixels`, if given, stand in for those of the processor."""
    load = transformers.AutoModelForImageTextToText.from_pretrained
    model, report = load(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    processor, results = transformers.AutoProcessor.from_pretrained(folder), []
    assert transformers.AutoTokenizer.from_pretrained(folder).get_vocab() == processor.tokenizer.get_vocab()
    for (messages, images), given in zip(chats, pixels, strict=True):
        text = processor.apply_chat_template(messages, tokenize=False)
        inputs = processor(text=[text], images=images or None, add_special_tokens=False, return_tensors="pt")
        inputs = dict(inputs.to(torch.float32))
        results.append((inputs, model(**inputs | given, use_cache=False).logits[0]))
    model.generate(**inputs, max_new_tokens=2)
    return results


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    print(transformers.__version__, file=answers, flush=True)
    for path in map(str.strip, sys.stdin):
        try:
            result = run(*torch.load(path, weights_only=False))
        except Exception:
            result = traceback.format_exc()
        torch.save(result, path)
        print("done", file=answers, flush=True)
