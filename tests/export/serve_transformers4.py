"""Runs under transformers 4.57, with none of our code. Each line that it reads names a file of work to do."""

import sys
import traceback

import torch
import transformers


def count_patches_from_zero(model):
    """4.57's SmolVLM tower numbers a tile's rows and columns 0, 0, 1, 2 and so on, whatever the weights are."""

    def renumber(table, arguments):
        (found,) = arguments
        assert found[0, :3].tolist() == [0, 0, 1]
        return torch.arange(found.shape[1]).expand_as(found)

    model.model.vision_model.embeddings.position_embedding.register_forward_pre_hook(renumber)


@torch.no_grad()
def run(folder, chats, pixels):
    """Return each chat's inputs and logits. `pixels`, if given, stand in for those of the processor."""
    load = transformers.AutoModelForImageTextToText.from_pretrained
    model, report = load(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    if model.config.model_type == "idefics3":
        count_patches_from_zero(model)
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
