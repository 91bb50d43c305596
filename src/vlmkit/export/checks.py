"""Hold an export to transformers: the names and shapes that it makes of the config, and its logits in fp32."""

import copy
import gc
import io
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from vlmkit.base.errors import RunError, one_line
from vlmkit.config.keys import with_keys
from vlmkit.config.schema import DataConfig, PeftConfig
from vlmkit.data.conversation import Conversation, SampleError, Turn
from vlmkit.data.encoding.task_encoder import ChatTaskEncoder
from vlmkit.engine.engine import Engine
from vlmkit.engine.inputs import task_encoder
from vlmkit.engine.steps import StepFunctions
from vlmkit.job.job import Job, Task
from vlmkit.models.architecture import Architecture
from vlmkit.parallel.groups import alone
from vlmkit.resolve.loading import in_one_process
from vlmkit.resolve.settle import job_of
from vlmkit.verification.oracle import oracle_logits
from vlmkit.weights.huggingface import published_shapes
from vlmkit.weights.stored import StoredWeights
from vlmkit.weights.table import StackedExperts, Weight

TOLERANCE = 1e-4  # Of the largest logit.
_PROBE_TOKENS = 1 << 20


class Outline:
    def __init__(self, config: dict[str, Any], architecture: Architecture) -> None:
        """Raises unless its tensors are the architecture's, which also checks a model that is too large to run here."""
        self._architecture = architecture
        self._experts = [each for each in architecture.weights.values() if isinstance(each.packing, StackedExperts)]
        try:
            with torch.device("meta"):
                self.model: Any = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**copy.deepcopy(config)))
        except Exception as error:  # Its validators raise many kinds.
            raise RunError(f"transformers refuses the run's model.architecture: {one_line(error)}") from None
        saved = self.model.state_dict().keys()
        tensors = (*self.model.named_parameters(), *(each for each in self.model.named_buffers() if each[0] in saved))
        self._shapes = {name: tuple(tensor.shape) for name, tensor in tensors}
        # One of a layer's two expert matrices may be square, but never both, so all are judged together.
        self.holds_experts_as_we_do = all(self._shapes.get(self.name(each)) == each.shape for each in self._experts)
        if not architecture.beyond_transformers:
            self._check()

    def name(self, weight: Weight) -> str:
        return self._architecture.transformers_name(weight.published[0])

    @property
    def misreads_published_experts(self) -> bool:
        """It transposes a published matrix only if the shape is wrong, which a square one's never is."""
        squares = (each for each in self._experts if each.is_transposed and each.shape[1] == each.shape[2])
        return self.holds_experts_as_we_do and any(squares)

    def _check(self) -> None:
        ours: dict[str, Any] = {}
        for weight in self._architecture.weights.values():
            as_we_do = self.holds_experts_as_we_do and isinstance(weight.packing, StackedExperts)
            shapes = [weight.shape] if as_we_do else published_shapes(weight)
            ours |= dict(zip(map(self._architecture.transformers_name, weight.published), shapes, strict=True))
        for name in ours | self._shapes:
            if ours.get(name) != self._shapes.get(name) and name not in self._architecture.carried:
                raise RunError(
                    f"transformers reads the config otherwise than vlmkit: its {name} has the shape "
                    f"{self._shapes.get(name)}, and ours {ours.get(name)}. Try the version in the run's manifest.json"
                )


def probe_job(job: Job, with_adapters: bool) -> Job:
    """The run's model and image limits, on the CPU."""
    keys = {"launcher.accelerator": "cpu", "model.backend": "torch", "model.processor": str(job.run.path)}
    config = with_keys(in_one_process(job.config, "fp32"), keys)
    limits = ("min_pixels", "max_pixels", "max_image_tokens", "video_fps", "video_max_frames")
    data = DataConfig(seq_length=_PROBE_TOKENS, **{name: getattr(config.data, name) for name in limits})
    # Weights that were held in 4 bits come dequantized.
    peft = replace(config.peft, method="lora") if with_adapters and job.adapters else PeftConfig()
    return job_of(replace(config, data=data, peft=peft), Task.EVAL)


def probe_encoder(job: Job) -> ChatTaskEncoder:
    """The image budget may shape its processor. After that the probe image is left to the processor, as users' are."""
    encoder = task_encoder(job)
    encoder.data = replace(encoder.data, max_image_tokens=None)
    return encoder


def _probe() -> Conversation:
    pixels = np.random.RandomState(0).randint(0, 256, (70, 90, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(image := io.BytesIO(), "PNG")
    turns = [Turn(role="user", parts=[None, "What is this?"]), Turn(role="assistant", parts=["Coloured noise."])]
    return Conversation.of(turns, [image.getvalue()], "the export's probe", 1)


@torch.no_grad()
def our_logits(job: Job, encoder: ChatTaskEncoder, stored: StoredWeights) -> torch.Tensor:
    """`job` is a probe job."""
    try:
        batch = encoder.batch([[encoder.encode_sample(encoder.fit(_probe())[0])]])
    except SampleError as error:
        raise _failure(f"logits cannot be compared on a question about one image: {error}") from None
    with alone(job.layout, torch.device("cpu")) as grid:
        engine = Engine(job, grid, None, StepFunctions())
        stored.load_into(engine.parameters)
        return engine.chunks[0].eval()(replace(batch, labels=None))[: batch.token_count]


@torch.no_grad()
def their_logits(folder: Path, base: Path | None, base_dtype: torch.dtype) -> torch.Tensor:
    """With a `base`, the folder is an adapter on it. A bf16 run saw an fp32 base rounded, so it is rounded here too."""
    gc.collect()  # Our model goes before theirs comes.
    try:
        load = AutoModelForImageTextToText.from_pretrained
        model, report = load(base or folder, dtype=base_dtype, output_loading_info=True)
        if unplaced := sorted({*report["missing_keys"], *report["unexpected_keys"]}):
            raise ValueError(f"it finds no match for {unplaced[0]}")
        model = _with_adapter(model.float(), folder) if base else model.float()
        return oracle_logits(model, AutoProcessor.from_pretrained(folder), _probe())
    except Exception as error:  # Whatever a user's own first call would raise.
        raise _failure(f"transformers cannot run the export ({type(error).__name__}: {str(error)[:400]})") from error


def _with_adapter(model: Any, folder: Path) -> Any:
    from peft import PeftModel

    return PeftModel.from_pretrained(model, folder, torch_device="cpu")


def largest_difference(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    """Raises if it is more than rounding explains."""
    if ours.shape != theirs.shape:
        raise _failure(f"transformers gives logits of {list(theirs.shape)} where the run gives {list(ours.shape)}")
    difference, allowed = (ours - theirs).abs().max().item(), TOLERANCE * max(1.0, ours.abs().max().item())
    if not difference <= allowed:
        raise _failure(f"transformers' logits differ from the run's by {difference:.2g}, and {allowed:.2g} is allowed")
    return difference


def _failure(what: str) -> RunError:
    return RunError(f"{what}. Nothing was written; --skip-logits exports it all the same")
