"""Small random Llama models without vision, as transformers writes them."""

import json

import transformers as hf

from tests.support.checkpoints import llama_tokenizer, randomize

VOCAB = 320
# It joins strings, as most text-only templates do, and so fails on a turn that is a list of parts.
CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_SCALED = {"rope_theta": 1e3, "factor": 4.0, "original_max_position_embeddings": 32}
LLAMAS = {
    "tied": {"tie_word_embeddings": True},
    "llama3": {
        "head_dim": 24,
        "rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_SCALED},
    },
    "yarn": {"rope_parameters": {"rope_type": "yarn", **_SCALED}, "num_key_value_heads": 4},
}


def byte_level_tokenizer(template=CHATML, length=VOCAB):
    tokenizer = llama_tokenizer("begin_of_text im_start im_end", length, "<|im_end|>", None)
    tokenizer.chat_template = template
    return tokenizer


def sentencepiece_tokenizer():
    """Llama 2's kind, which has no token to mark a turn with."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"abcdefghijklmnopqrstuvwxyz"]
    tokenizer = hf.LlamaTokenizer(vocab={piece: id_ for id_, piece in enumerate(pieces)}, merges=[])
    tokenizer.chat_template = "{% for message in messages %}[{{ message.role }}] {{ message.content }}{% endfor %}"
    return tokenizer


def make_llama(folder, tokenizer=None, **settings):
    sizes = dict(vocab_size=VOCAB, num_hidden_layers=4, hidden_size=64, intermediate_size=96, num_attention_heads=4)
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes | {"num_key_value_heads": 2} | settings))
    randomize(model, seed=0)
    model.save_pretrained(folder)
    (byte_level_tokenizer() if tokenizer is None else tokenizer).save_pretrained(folder)
    return folder


def edit_config(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return folder
