"""The files beside an export's weights: the base's own, and the model card."""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml
from transformers import AutoProcessor

from tests.support.commands import metrics, train_on_ranks
from tests.support.exports import export, json_in
from tests.support.measuring import fine_tune

SECRET = "hf_0123456789abcdef"


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, checkpoint, chats):
    """A LoRA run, and what its base held: files as transformers 4 wrote them, and a setting that nothing reads."""
    folder = tmp_path_factory.mktemp("tuned")
    base = shutil.copytree(checkpoint("qwen3_vl"), folder / "base")
    settings = json_in(base, "processor_config.json")
    (base / "processor_config.json").unlink()
    (base / "preprocessor_config.json").write_text(json.dumps(settings["image_processor"]))
    (base / "video_preprocessor_config.json").write_text(json.dumps(settings["video_processor"]))
    (base / "config.json").write_text(json.dumps(json_in(base, "config.json") | {"their_note": [1, 2]}))
    keys = ("peft=lora", "train.steps=2", "data.max_pixels=9000", f"launcher.env.HF_TOKEN={SECRET}")
    train_on_ranks(*fine_tune(base, chats), *keys, f"data.val={chats}", "eval.samples=0", f"run.dir={folder}/run")
    export(folder / "run", folder / "out", "--skip-logits")
    return folder


def test_the_bases_files_change_only_where_the_run_changed_something(tuned):
    base, out = tuned / "base", tuned / "out"
    for name in ("tokenizer.json", "chat_template.jinja", "generation_config.json"):
        assert (out / name).read_bytes() == (base / name).read_bytes(), name
    before, after = (json_in(folder, "preprocessor_config.json") for folder in (base, out))
    assert after == before | {"size": before["size"] | {"longest_edge": 9000}}
    assert json_in(out, "config.json")["their_note"] == [1, 2]


@pytest.mark.exhaustive
def test_an_adapters_tokenizer_splits_words_as_the_run_did(checkpoint, chats):
    """As published, Qwen3.5 names Qwen2's class, for which a vowel sign ends a word."""
    base = Path(shutil.copytree(checkpoint("qwen3_5"), "base"))
    assert json_in(base, "tokenizer_config.json")["tokenizer_class"] == "Qwen2Tokenizer"
    train_on_ranks(*fine_tune(base, chats), "peft=lora", "train.steps=1", "run.dir=run")
    export("run", "out", "--skip-logits", "--adapter")
    for folder in ("base", "out"):
        splitter = AutoProcessor.from_pretrained(folder).tokenizer.backend_tokenizer.pre_tokenizer
        assert len(splitter.pre_tokenize_str("नमस्ते दुनिया")) == 2


@pytest.mark.parametrize("options", [(), ("--adapter",)], ids=["merged", "adapter"])
def test_the_card_has_the_runs_facts_and_lines_that_load_it_and_no_path_or_secret(options, tuned, chats):
    export(tuned / "run", "out", "--skip-logits", *options)
    card = Path("out/README.md").read_text()
    settings, figures = map(yaml.safe_load, re.findall(r"```yaml\n(.*?)```", card, re.DOTALL))
    assert (settings["peft"]["rank"], settings["optim"]["lr"], figures["step"]) == (16, 1e-4, 2)
    assert figures["val_loss"] == pytest.approx(metrics(tuned / "run")[-1]["val_loss"], rel=1e-3)
    assert "the local folder `base`" in card and f"`{chats.name}`" in card
    assert not any(text in card for text in (SECRET, str(tuned.parent), tuned.name))
    exec(re.findall(r"```python\n(.*?)```", card, re.DOTALL)[0], names := {})
    assert names["model"].config.model_type == "qwen3_vl" and names["processor"].chat_template
