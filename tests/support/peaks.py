"""Steps on one full row, and the peak that the planner gives for them."""

from tests.support.samples import chat, noise_image, write_jsonl
from vlmkit.engine.engine import Engine
from vlmkit.engine.starting_weights import starting_weights
from vlmkit.engine.steps import StepFunctions
from vlmkit.planning.devices import GPUS, device_of
from vlmkit.planning.estimate import planner_of
from vlmkit.verification.measure import training_data

PEAK_TOLERANCE = 0.1


def full_row_words(folder, is_real):
    """Four layers of Qwen3-VL 2B and a row of nearly 8,192 tokens, half of them of images. Or all of it small."""
    side, images, text = (1024, 4, 2000) if is_real else (128, 4, 150)
    files = [noise_image(folder / f"{number}.png", side, side, seed=number) for number in range(images)]
    sample = chat("<image>" * images + "x" * text, "y" * text, images=files)
    words = ["recipe=qwen3_vl_2b", "model.pretrained=null", f"data.train={write_jsonl(folder / 'row.jsonl', [sample])}"]
    words += ["train.global_batch=1", "train.steps=2", "train.recompute=none", "data.pack=false"]
    words += ["data.seq_length=8192", f"data.max_pixels={side * side}", "data.min_pixels=null"]
    depths = [
        "text_config.num_hidden_layers=4",
        "vision_config.depth=4",
        "vision_config.deepstack_visual_indexes=[0,1,2]",
    ]
    return [*words, *(f"model.overrides.{depth}" for depth in depths)] if is_real else [*words, "scale=tiny"]


def take_two_steps(job, grid):
    """The second is the first with Adam's moments. Return the row's tokens: all, of images, and supervised."""
    engine = Engine(job, grid, starting_weights(job), StepFunctions())
    optimizer = engine.prepare_training()
    for step in training_data(job).train_dataloader():
        batch = step.outlines[0]
        counts = batch.token_count, len(batch.image_slots), len(batch.supervised)
        optimizer.zero_grad()
        engine.accumulate_gradients(step.outlines)
        optimizer.step()
    return counts


def planned_peak(job, tokens, image_tokens, supervised, on_gpu=False):
    plan = job.config.plan  # As a user would state the data.
    plan.row_tokens, plan.image_share, plan.supervised_share = tokens, image_tokens / tokens, supervised / tokens
    device = GPUS["h100"] if on_gpu else device_of(job.config)
    return planner_of(job, device).estimate(job.layout, job.config.train.recompute).peak
