"""Whether a job keeps its tower's output on disk (`train.cache_features`), and under which name."""

import functools
import hashlib
import itertools
import json
from importlib import metadata
from typing import Any

import torch
import torch.distributed as dist

from vlmkit.base.text import shown
from vlmkit.config.objectives import method_of
from vlmkit.data.cache import cache_root
from vlmkit.data.feature_store import FORMAT, FeatureStore
from vlmkit.data.index import code_digests
from vlmkit.engine.chat_data import ChatData
from vlmkit.engine.engine import Engine
from vlmkit.engine.inputs import parameter_dtype, training_plan
from vlmkit.engine.steps import StepFunctions
from vlmkit.job.job import Job
from vlmkit.models.vision_language import VisionLanguageModel
from vlmkit.nn.layers import trains
from vlmkit.weights.four_bit import stored_tensors

_PIXEL_PACKAGES = ("av", "pillow", "pillow-heif", "torch", "torchvision")


def caches_features(data: ChatData, functions: StepFunctions) -> bool:
    wish = data.job.config.train.cache_features
    return bool(wish) and not _obstacle(data.job, functions) and (wish is True or _repays(data))


def use_feature_cache(data: ChatData, engine: Engine) -> None:
    data.caches_features = caches_features(data, engine.functions)
    if data.caches_features:
        data.feature_store = functools.cache(lambda: open_store(data, engine.chunks[0]))


def feature_lines(data: ChatData, functions: StepFunctions) -> list[tuple[str, str]]:
    """For a run's summary."""
    train = data.job.config.train
    if caches_features(data, functions):
        size = f"up to {max(0.1, min(_gigabytes(data), train.feature_cache_gb)):,.1f} GB"
        return [("Features", f"the frozen tower's output is cached, {size} in {shown(cache_root())}")]
    if train.cache_features is True:
        return [("Warning", f"train.cache_features has no effect, as {_obstacle(data.job, functions)}")]
    return []


def _obstacle(job: Job, functions: StepFunctions) -> str | None:
    if _trains(job, "vision_model."):
        return "the tower trains; add freeze.vision=true"
    if method_of(job.config) == "distill":
        return "the teacher needs the pixels"
    if functions.may_read_pixels:
        return "a data_step or forward_step may change the pixels"
    return "a model_transform may change the tower" if functions.model_transform else None


def _trains(job: Job, module: str) -> bool:
    return any(key.startswith(module) and key not in job.frozen for key in job.weights)


def _repays(data: ChatData) -> bool:
    """It does if there are images, and either this run meets them again or a later one would find them all."""
    config, corpus, size = data.job.config, data.train_corpus, _gigabytes(data)
    if not (size and config.train.feature_cache_gb) or config.scale == "tiny":
        return False
    if size <= config.train.feature_cache_gb or not corpus:
        return size <= config.train.feature_cache_gb
    if not config.train.steps:
        return (config.train.epochs or 1) > 1
    return config.train.steps * config.train.global_batch > corpus.count_rows(training_plan(config, corpus, 1))


def _gigabytes(data: ChatData) -> float:
    """Of the features of all its images, if no two are the same."""
    job, tower, decoder = data.job, data.job.architecture.tower, data.job.architecture.decoder
    tokens = sum(float(each.image_tokens()[:, 0].sum()) for each in (data.train_corpus, data.val_corpus) if each)
    rows = tokens * (tower.patches_per_token if decoder.cross_layers else 1)
    width = tower.output_width if _trains(job, "projector.") else decoder.hidden
    return rows * (1 + decoder.deepstack_levels) * width * parameter_dtype(job).itemsize / 1e9


def open_store(data: ChatData, model: VisionLanguageModel) -> FeatureStore | None:
    """It holds the projector's output if that is frozen too, and else the tower's. Only the first stage has one."""
    if not model.pre_process:
        return None
    job, architecture, config = data.job, data.job.architecture, data.job.config
    is_projected = not trains(model.projector)
    described = [
        FORMAT,
        repr(architecture.projector if is_projected else architecture.tower),
        _weights_digests(model, [model.vision_model, *([model.projector] if is_projected else [])]),
        [str(parameter_dtype(job)), model.grid.device.type, config.model.backend],
        [type(data.encoder).__qualname__, data.encoder.media_settings(), config.data.fast_decode],
        code_digests(data.encoder, model.vision_model, model.projector),
        [each.version for name in _PIXEL_PACKAGES for each in metadata.distributions(name=name)],
    ]
    digest = hashlib.sha256(json.dumps(described, sort_keys=True, default=str).encode()).hexdigest()
    what = f"image features of {config.model.vision_from or config.model.pretrained or config.name}"
    return FeatureStore(digest, what, parameter_dtype(job), config.train.feature_cache_gb * 1e9, data.say)


def _weights_digests(model: VisionLanguageModel, modules: list[torch.nn.Module]) -> list[str]:
    """Of the values that are loaded, wherever they came from. Each tensor rank of the tower has some."""
    digest, group = hashlib.sha256(), model.grid.tower.tp
    held = (each for module in modules for each in (*module.parameters(), *module.buffers()))
    for tensor in itertools.chain.from_iterable(map(stored_tensors, held)):
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    digests: list[Any] = [digest.hexdigest()] * group.size()
    if group.size() > 1:
        dist.all_gather_object(digests, digests[0], group=group)
    return digests
