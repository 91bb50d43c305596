"""What transformers finds in an export."""

import shutil

import pytest
import torch
from transformers import AutoProcessor

from tests.support.checkpoints import FAMILIES
from tests.support.commands import make_job, metrics, train_on_ranks, vlmkit
from tests.support.exports import export, json_in, tensors_in, their_chats, their_inputs, their_loss, their_model, tiny
from tests.support.marks import rarely
from tests.support.measuring import fine_tune
from tests.support.runs import assert_same_tensors, saved_tensors, short_run
from tests.support.samples import chat, noise_image, write_jsonl
from vlmkit.engine.steps import StepFunctions

STILL = ("train.steps=1", "optim.lr=0", "optim.min_lr=0", "optim.weight_decay=0")
NORM = "language_model.decoder.final_layernorm.weight", "model.language_model.norm.weight"


@pytest.mark.parametrize("kind", FAMILIES)
def test_import_then_export_returns_every_tensor_bit_for_bit(kind, checkpoint, chats):
    train_on_ranks(*fine_tune(checkpoint(kind), chats), *STILL, "train.global_batch=1", "run.dir=run")
    export("run", "out", "--shard-gb", 0.001, "--skip-logits")
    found, published = tensors_in("out"), tensors_in(checkpoint(kind))
    assert_same_tensors(*({name: each.view(torch.int32) for name, each in of.items()} for of in (found, published)))
    index = json_in("out", "model.safetensors.index.json")
    assert index["weight_map"].keys() == found.keys() and len(set(index["weight_map"].values())) > 2
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in found.values())
    assert json_in("out", "config.json")["architectures"] == json_in(checkpoint(kind), "config.json")["architectures"]


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("qwen3_vl_moe", "parallel.tp=2 parallel.pp=2"),
        ("llama4", "parallel.ep=2"),
        *(rarely(kind, "parallel.tp=2 parallel.pp=2") for kind in FAMILIES if kind != "qwen3_vl_moe"),
        *(rarely(kind, "parallel.ep=2") for kind in ("qwen3_vl_moe", "llama4_maverick")),
    ],
)
def test_transformers_gives_the_runs_own_validation_loss(kind, layout, checkpoint, chats):
    words = (*fine_tune(checkpoint(kind), chats), *layout.split(), "train.steps=2", "data.max_pixels=9000")
    train_on_ranks(*words, f"data.val={chats}", "eval.samples=0", "run.dir=run")
    assert "transformers gives the run's within" in export("run", "out")
    found, expected = their_loss("out", chats), metrics("run")[-1]["val_loss"]
    print(f"relative difference {abs(found / expected - 1):.1e}")
    assert found == pytest.approx(expected, rel=1e-5)
    job, before, after = make_job(*words), tensors_in(checkpoint(kind)), tensors_in("out")
    trained = [name for key, weight in job.weights.items() if key not in job.frozen for name in weight.published]
    assert sum(torch.equal(after[name], before[name]) for name in trained) < len(trained) / 10


@pytest.mark.parametrize("recipe", ["mllama_11b", *map(rarely, ("llama4_omni_8b", "qwen3_vl_30b_a3b", "qwen3_vl_2b"))])
def test_a_fresh_model_gets_its_tokenizers_ids(recipe, chats):
    train_on_ranks(*tiny(recipe, chats))
    assert "transformers gives the run's within" in export("run", "out")
    model, processor = their_model("out"), AutoProcessor.from_pretrained("out")
    tokenizer, text = processor.tokenizer, model.config.text_config
    assert tokenizer.decode(model.config.image_token_id) in ("<|patch|>", "<|image|>", "<|image_pad|>")
    assert (text.bos_token_id, text.pad_token_id) == (tokenizer.bos_token_id, tokenizer.pad_token_id)
    assert tokenizer.decode(model.generation_config.eos_token_id) in ("<|eot|>", "<|eot_id|>", "<|im_end|>")


def test_a_taught_model_answers_and_stops_under_transformers_with_no_run_at_hand(tmp_path):
    image = noise_image(tmp_path / "a.png", 200, 200)
    data = write_jsonl(tmp_path / "chats.jsonl", [chat("<image>?", "yes", images=[image])])
    words = ("train.steps=25", "optim.lr=5e-3", "train.global_batch=1", "train.micro_batch=1", "data.pack=false")
    limits = ("data.max_pixels=1024", "data.video_fps=0.5", "data.video_max_frames=6")
    train_on_ranks(*short_run(data, "run", *words, *limits))
    export("run", "out")
    shutil.rmtree("run")
    processor, ((messages, images),) = AutoProcessor.from_pretrained("out"), their_chats(data)
    inputs = their_inputs(processor, messages[:1], images, add_generation_prompt=True)
    answer = their_model("out").generate(**inputs, max_new_tokens=20)[0, inputs["input_ids"].shape[1] :]
    assert processor.decode(answer) == "yes<|im_end|>"
    assert inputs["image_grid_thw"].tolist() == [[1, 4, 4]]  # 32 x 32 pixels, in patches of 8.
    assert (processor.video_processor.fps, processor.video_processor.max_frames) == (0.5, 6)
    assert str(tmp_path) not in "".join(file.read_text() for file in (tmp_path / "out").glob("*.json"))


@pytest.mark.exhaustive
def test_the_tuned_models_ways_of_sampling_and_stopping_carry_over(checkpoint, chats, tmp_path):
    base = shutil.copytree(checkpoint("qwen3_vl"), tmp_path / "base")
    (base / "generation_config.json").write_text('{"do_sample": true, "top_k": 20, "eos_token_id": [480]}')
    train_on_ranks(*fine_tune(base, chats), *STILL, "train.global_batch=1", "run.dir=run")
    shutil.rmtree(base)
    export("run", "out", "--skip-logits")
    settings, tokenizer = json_in("out", "generation_config.json"), AutoProcessor.from_pretrained("out").tokenizer
    assert (settings["do_sample"], settings["top_k"]) == (True, 20)
    assert tokenizer.decode(settings["eos_token_id"]) == "<|im_end|><|endoftext|>"


@pytest.mark.exhaustive
def test_a_bf16_run_exports_its_own_weights_or_its_optimizers_finer_ones(chats):
    train_on_ranks(*short_run(chats, "run", "train.steps=2", "train.precision=bf16", "data.seq_length=512"))
    saved = saved_tensors("run")
    own, master = saved[NORM[0]], saved[f"optimizer.state.param.{NORM[0]}"]
    assert not torch.equal(own.float(), master)
    for flags, expected in (([], own), (["--dtype", "fp32"], master), (["--dtype", "float16"], master.half())):
        export("run", "out", "--overwrite", *flags)
        assert {tensor.dtype for tensor in tensors_in("out").values()} == {expected.dtype}
        assert f"torch.{json_in('out', 'config.json')['dtype']}" == str(expected.dtype)
        assert torch.equal(tensors_in("out")[NORM[1]], expected)


@pytest.mark.exhaustive
def test_what_a_transform_froze_has_no_finer_copy_and_is_exported_as_it_is(chats):
    def freeze_norms(model):
        for name, parameter in model.named_parameters():
            parameter.requires_grad_("norm" not in name)

    words = short_run(chats, "run", "train.steps=1", "train.precision=bf16", "data.seq_length=512")
    train_on_ranks(*words, functions=StepFunctions(model_transform=freeze_norms))
    export("run", "out", "--dtype", "fp32")
    assert torch.equal(tensors_in("out")[NORM[1]], saved_tensors("run")[NORM[0]].float())


@pytest.mark.exhaustive
def test_a_second_stage_is_exported_when_the_first_is_gone(chats):
    train_on_ranks(*tiny("llama4_omni_8b", chats, "run.dir=first"))
    train_on_ranks(*tiny("llama4_omni_8b", chats, "model.pretrained=first"))
    shutil.rmtree("first")
    assert "transformers gives the run's within" in export("run", "out")


@pytest.mark.exhaustive
def test_square_experts_are_written_as_transformers_reads_them(chats):
    square = "model.overrides.text_config.moe_intermediate_size=32"  # Gate and up together are as wide as the model.
    train_on_ranks(*tiny("qwen3_vl_30b_a3b", chats, square, f"data.val={chats}"))
    assert "square expert matrices" in export("run", "out")
    assert their_loss("out", chats) == pytest.approx(metrics("run")[-1]["val_loss"], rel=1e-5)


@pytest.mark.exhaustive
def test_a_model_beyond_transformers_is_exported_with_a_warning(chats):
    shared = "model.overrides.text_config.shared_expert_intermediate_size=64"
    train_on_ranks(*tiny("qwen3_vl_30b_a3b", chats, shared, "peft=lora"))
    assert "not compared, as transformers' model has no shared expert" in export("run", "out")
    assert "model.language_model.layers.0.mlp.shared_expert.up_proj.weight" in tensors_in("out")
    vlmkit("export", "run", "adapter", "--adapter").refused("has no shared expert")
