"""Where other programs will run an export otherwise than the run did. Both the terminal and the model card say it."""

from collections.abc import Iterator

from vlmkit.data.encoding.task_encoder import ChatTaskEncoder
from vlmkit.export.adapter import PeftPlan
from vlmkit.job.job import Job

Note = tuple[str, str]  # "Note" or "Warning", and the text.

SQUARE_EXPERTS: Note = (
    "Warning",
    "transformers 5 would misread the square expert matrices in the published layout, so experts are written as it "
    "holds them, [experts, outputs, inputs]; transformers 4, vLLM and SGLang expect the published one",
)
_IMAGE_SIZES = ((32, 32), (2048, 8192), (8192, 8192))  # From a thumbnail to more than any processor keeps.


def model_notes(job: Job, encoder: ChatTaskEncoder) -> Iterator[Note]:
    if budget := job.config.data.max_image_tokens:
        yield from _budget_notes(budget, encoder)
    if job.config.model.capacity_factor:
        yield "Note", "other programs ignore model.capacity_factor, and give experts all their tokens"
    if feature := job.architecture.beyond_transformers:
        yield "Warning", f"transformers' model has no {feature}, so only vlmkit runs this export rightly"
    yield from (("Warning", text) for text in job.architecture.serving_warnings())


def _budget_notes(budget: int, encoder: ChatTaskEncoder) -> Iterator[Note]:
    costs = {encoder.image_cost(encoder.image_grid(*size)) for size in _IMAGE_SIZES}
    if len(costs) == 1:  # Training could not scale any image down either.
        return
    larger = "images" if max(costs) > budget else "a sample of several images"
    limit = f"data.max_image_tokens={budget} is for a whole sample and a processor's limit for each image"
    yield "Note", f"{limit}, so it may keep {larger} larger than training did"


def adapter_notes(job: Job, plan: PeftPlan) -> Iterator[Note]:
    merge = "to serve with them, export without --adapter"
    if parts := sorted({adapter.base.part for adapter in job.adapters} - {"language"}):
        where = " and the ".join("tower" if part == "vision" else part for part in parts)
        yield "Warning", f"by default vLLM and SGLang drop or refuse the adapters on the {where}; {merge}"
    if plan.whole:
        yield "Warning", f"vLLM and SGLang do not load an adapter's modules_to_save; {merge}"
