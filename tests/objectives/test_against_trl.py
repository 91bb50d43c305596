"""On Qwen3-VL, a step's loss and every gradient equal those of TRL's own trainers, which run in `.venv-trl`."""

import json
import math
import os
import subprocess
from pathlib import Path

import pytest
import transformers as hf
from safetensors import safe_open

from tests.support.commands import make_job
from tests.support.measuring import assert_equal, fine_tune, measured
from tests.support.post_training import NOTED, REWARD, drawn
from tests.support.samples import noise_image, write_jsonl
from vlmkit.verification.measure import Measurement

pytestmark = pytest.mark.exhaustive

ROOT = Path(__file__).parents[2]
PYTHON = ROOT / ".venv-trl/bin/python"
GROUPS = {"num_generations": 4, "max_completion_length": 5}
CASES = {
    **{f"dpo {name}": {"loss_type": [name]} for name in ("sigmoid", "hinge", "ipo", "bco_pair", "sft")},
    "dpo MPO": {"loss_type": ["sigmoid", "bco_pair", "sft"], "loss_weights": [0.8, 0.2, 1.0], "beta": 0.3},
    "distill forward": {"beta": 0.0},
    "distill reverse": {},
    "distill between": {"beta": 0.3, "temperature": 2.0},
    "grpo dapo": GROUPS,
    "grpo grpo": GROUPS | {"loss_type": "grpo", "beta": 0.2, "temperature": 0.7},
    "grpo dr_grpo": GROUPS | {"loss_type": "dr_grpo", "importance_sampling_level": "sequence", "epsilon": 0.1},
}
ROWS = [("First?", "A cat", "No"), ("And the second?", "Two", "A long way off"), ("Third", "Yes, it is", "It is not")]


@pytest.fixture(scope="module")
def results(checkpoint, tmp_path_factory):
    """Ours and theirs, by the case."""
    if not PYTHON.exists():
        pytest.skip("make test-trl installs TRL")
    folder, model, other = tmp_path_factory.mktemp("trl"), checkpoint("qwen3_vl"), checkpoint("qwen3_vl", seed=1)
    tokenizer, ours, cases = hf.AutoTokenizer.from_pretrained(model), {}, []
    images = [[str(noise_image(folder / f"{each}.png", 64 + 32 * each, 96, each))] for each in range(len(ROWS))]
    rows = [
        dict(zip(("prompt", "chosen", "rejected", "images"), (*row, own), strict=True))
        for row, own in zip(ROWS, images, strict=True)
    ]
    pairs = write_jsonl(folder / "pairs.jsonl", rows)
    chats = write_jsonl(
        folder / "chats.jsonl",
        [{"prompt": row["prompt"], "answer": row["chosen"], "images": row["images"]} for row in rows],
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for name, keys in CASES.items():
            objective = name.split()[0]
            data, source = pairs if objective == "dpo" else chats, "teacher" if objective == "distill" else "reference"
            words = (*fine_tune(model, data), "data.pack=false", "train.global_batch=3", f"objective={objective}")
            words += (f"objective.{source}={other}", *(f"objective.{key}={value}" for key, value in keys.items()))
            words += (REWARD,) * (objective == "grpo")
            NOTED.unlink(missing_ok=True)
            ours[name], answers = (make_job(*words), measured(*words, steps=1)), {}
            for prompt, answer, _ in ROWS if objective != "dpo" else ():
                answers[prompt] = (
                    drawn()[answer] if objective == "grpo" else [[*tokenizer.encode(answer), tokenizer.eos_token_id]]
                )
            paths = {"model": model, "other": other, "data": data, "out": folder / f"{name}.safetensors"}
            cases.append(
                {"objective": objective, "keys": keys, "answers": answers}
                | {key: str(path) for key, path in paths.items()}
            )
    (folder / "cases.json").write_text(json.dumps(cases))
    command, env = (
        [PYTHON, Path(__file__).with_name("with_trl.py"), "cases.json"],
        os.environ | {"PYTHONPATH": str(ROOT)},
    )
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return {name: (*own, folder / f"{name}.safetensors") for name, own in ours.items()}


@pytest.mark.parametrize("case", CASES)
def test_loss_and_every_gradient(case, results):
    job, ours, file = results[case]
    with safe_open(file, "pt") as theirs:
        gradients = {name: theirs.get_tensor(job.architecture.transformers_name(name))[None] for name in ours.gradients}
        loss = float(theirs.metadata()["loss"])
    norm = math.hypot(*(each.norm().item() for each in gradients.values()))
    assert norm > 0
    assert_equal(ours, Measurement([loss], [norm], gradients, ours.loss_unit))
