"""One rank's model: how it is built, and how a step's micro-batches go through Megatron's schedule and DDP."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func

from vlmkit.base.errors import InputError, RunError
from vlmkit.base.process import changed
from vlmkit.data.batch import PackedBatch
from vlmkit.data.loader import StepBatch
from vlmkit.engine.features import ImageFeatures
from vlmkit.engine.four_bit import hold_in_four_bits, matrices_on_meta
from vlmkit.engine.inputs import parameter_dtype
from vlmkit.engine.optimizer import ShardedAdamW
from vlmkit.engine.starting_weights import Fill
from vlmkit.engine.steps import Loss, ModelTransform, Objective, StepFunctions, build_objective
from vlmkit.job.job import Job
from vlmkit.models.vision_language import CrossAttendingModel, VisionLanguageModel
from vlmkit.nn.backend import BuildOptions, load_backend
from vlmkit.nn.builders import decoder_config
from vlmkit.nn.fusion import fusing
from vlmkit.nn.layers import trains
from vlmkit.nn.lora import adapter_parameters, add_adapters
from vlmkit.nn.loss import Head
from vlmkit.parallel.gradient_buffers import claim_gradient_buffers
from vlmkit.parallel.groups import Grid, sum_tower_slices
from vlmkit.parallel.sequence import PlannedCommunicator, Shape, context_shards
from vlmkit.weights.fresh import fill_fresh
from vlmkit.weights.placement import placed_parameters


def build_chunks(job: Job, grid: Grid, fill: Fill | None) -> list[VisionLanguageModel]:
    """With no `fill` the weights are left empty, for a checkpoint."""
    config = job.config
    options = BuildOptions(
        grid=grid,
        backend=load_backend(config.model.backend, for_adapters=bool(job.adapters)),
        dtype=parameter_dtype(job),
        fp8=config.train.precision == "fp8",
        recompute=config.train.recompute,
        router_loss=config.model.router_loss,
        capacity_factor=config.model.capacity_factor,
        pad_to_capacity=config.model.pad_to_capacity,
        overlap=config.parallel.overlap,
    )
    megatron_config = decoder_config(job.architecture.decoder, options)
    model_class = CrossAttendingModel if job.architecture.decoder.cross_layers else VisionLanguageModel
    with torch.device(grid.device), matrices_on_meta() if job.quantized else contextlib.nullcontext():
        chunks = [model_class(megatron_config, job.architecture, options, chunk) for chunk in grid.chunks]
    parameters = placed_parameters(chunks)
    for placed in parameters:
        placed.local.requires_grad_(placed.key not in job.frozen)
    if job.quantized:
        hold_in_four_bits(parameters, job.quantized, grid.device)
    if fill:
        fill(parameters)
    return chunks


def lora_transform(job: Job) -> ModelTransform:
    """The model transform of `peft=lora`. Its adapters start as no change to the model."""

    def transform(chunk: torch.nn.Module) -> None:
        add_adapters(chunk, job.adapters, job.config.peft)
        fill_fresh(adapter_parameters([chunk]), job.weights, job.config.train.seed)

    return transform


@dataclass(frozen=True)
class Totals:
    """Sums over all ranks."""

    samples: int = 0
    tokens: int = 0
    supervised_tokens: int = 0
    divisor: float = 0.0  # The objective's count.
    loss_sum: float = 0.0
    router_loss: float = 0.0  # Summed over layers.

    @property
    def loss(self) -> float:
        return self.loss_sum / (self.divisor or 1)

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(*(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))


class Engine:
    def __init__(self, job: Job, grid: Grid, fill: Fill | None, functions: StepFunctions) -> None:
        self.job, self.grid, self.functions = job, grid, functions
        self.chunks = build_chunks(job, grid, fill)
        self.chunks[-1].register_forward_hook(self._score)  # So that to a forward step, `model(batch)` is the Loss.
        for transform in filter(None, (lora_transform(job) if job.adapters else None, functions.model_transform)):
            for chunk in self.chunks:
                transform(chunk)
        self.parameters = placed_parameters(self.chunks) + adapter_parameters(self.chunks)
        self.images = ImageFeatures(job, self.chunks[0])
        self.wrapped: list[Any] = list(self.chunks)
        self.expert_tokens: dict[int, list[int]] = {}  # Of the last step, by layer and expert, over all ranks.
        self.batches: Sequence[PackedBatch] = []  # The last step's micro-batches, as the objective prepared them.
        self.losses: list[Loss] = []  # Of each, on the last stage.
        self.fuses = False  # Whether the coming steps take compiled kernels.
        self.draws_blindly = False  # Whether rollouts ignore the logits, so that two precisions draw the same.
        self._overlap = False
        self._scoring: Callable[[Head, PackedBatch], Loss] | None = None  # In place of the objective's.
        self._known_scale: torch.Tensor | None = None

    @functools.cached_property
    def objective(self) -> Objective:
        """Built when a loss is first wanted, so that logits need none of a user's code."""
        return build_objective(self.job.config)

    def prepare_training(self) -> ShardedAdamW:
        """Allocate gradients and optimizer state, for the parameters that train and no others."""
        config, layout = self.chunks[0].config, self.job.layout
        self._overlap = self.job.config.parallel.overlap and layout.dp * layout.cp > 1
        ddp = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=True,
            overlap_grad_reduce=self._overlap,
            overlap_param_gather=self._overlap,
        )
        self.wrapped = [DistributedDataParallel(config, ddp, chunk) for chunk in self.chunks]
        for chunk in self.wrapped:
            claim_gradient_buffers(chunk)
        no_sync = [chunk.no_sync for chunk in self.wrapped]
        config.no_sync_func = no_sync if layout.vpp > 1 else no_sync[0]
        config.finalize_model_grads_func = self._finalize_gradients
        self.grid.accelerator.keep_freed_memory()
        return ShardedAdamW(self.wrapped, self.parameters, self.job.weights, self.job.config.optim)

    def accumulate_gradients(self, batches: Sequence[PackedBatch]) -> Totals:
        """Leave the gradient of the step's mean loss in DDP's buffers."""
        self.batches = batches = self.objective.prepare(batches)
        counts = self._counts(batches)
        _, per_token, _, loss_scale = counts.where(counts != 0, 1).reciprocal().float()
        for chunk, wrapped in zip(self.chunks, self.wrapped, strict=True):
            wrapped.zero_grad_buffer()
            chunk.train()
            chunk.language_model.start_step(per_token)
        self.losses = self._run_schedule(batches, loss_scale)
        router_loss = sum(chunk.language_model.router_loss_sum for chunk in self.chunks)
        self._sum_expert_tokens()
        return self._totals(counts, self.losses, router_loss)

    @torch.no_grad()
    def evaluate(self, batches: Sequence[PackedBatch], by_sample: list[torch.Tensor] | None = None) -> Totals:
        """Between training steps, call this inside `whole_parameters`.

        Under supervised tuning, `by_sample` gets [samples, 2] for each micro-batch on the last stage: the sum of each
        sample's losses on this context rank, and their count.
        """
        batches = self.objective.prepare(batches)
        if by_sample is None or self.job.config.objective or self.functions.may_read_pixels:
            losses = self._forward_only(batches, None)
        else:
            by_sample += (sums := self.read(batches, self._sample_sums))
            losses = [Loss(each[:, 0].sum()) for each in sums]
        return self._totals(self._counts(batches), losses, 0.0)

    @torch.no_grad()
    def read(
        self, batches: Sequence[PackedBatch], reading: Callable[[Head, PackedBatch], torch.Tensor]
    ) -> list[torch.Tensor]:
        """Return what `reading` makes of each micro-batch's head, on the last stage."""
        results, spared = [], list(self.images.spared)

        def scoring(head: Head, batch: PackedBatch) -> Loss:
            results.append(reading(head, batch))
            return Loss(torch.zeros((), device=self.grid.device))

        self._forward_only(batches, scoring)
        self.images.spared = spared  # A step's FLOPs are those of its training pass.
        return results

    @torch.no_grad()
    def for_several_passes(self, step: StepBatch) -> list[PackedBatch]:
        """Return its outlines. Their images are decoded once, and encoded once if nothing that does so trains."""
        model = self.chunks[0]
        if (
            not model.pre_process
            or self.functions.may_read_pixels
            or trains(model.vision_model)
            or trains(model.projector)
        ):
            step.keep_images()
            return step.outlines
        with self.grid.accelerator.fast_products(parameter_dtype(self.job)):
            return list(map(self.images.encoded, step.outlines))

    def _forward_only(
        self, batches: Sequence[PackedBatch], scoring: Callable[[Head, PackedBatch], Loss] | None
    ) -> list[Loss]:
        for chunk in self.chunks:
            chunk.eval()
        with changed(self.__dict__, {"_scoring": scoring}):
            return self._run_schedule(batches, loss_scale=None)

    @contextlib.contextmanager
    def whole_parameters(self) -> Iterator[None]:
        """With overlap, a step leaves each rank's new values to be gathered by the next forward pass. Do it now."""
        hooked = [chunk for chunk in self.wrapped if self._overlap and chunk.remove_forward_pre_hook_handles]
        for chunk in hooked:
            chunk.disable_forward_pre_hook(param_sync=True)
        yield
        for chunk in hooked:
            chunk.enable_forward_pre_hook()

    def _run_schedule(self, batches: Sequence[PackedBatch], loss_scale: torch.Tensor | None) -> list[Loss]:
        """Return a loss for each micro-batch on the last stage, and none elsewhere."""
        iterators = [map(functools.partial(self._data_step, chunk), batches) for chunk in self.chunks]

        def shape_into(micro_batch: int, chunk: int) -> Shape:
            return self.chunks[0].message_shape(batches[micro_batch], chunk)

        def scaled(loss: Loss) -> tuple[torch.Tensor, int, Loss]:
            # The scale is known before the step, which saves Megatron's pass over the gradients after it.
            total = loss.total if loss_scale is None else loss.total * loss_scale
            return total, 0, Loss(loss.total.detach())

        def forward(iterator: Iterator[PackedBatch], model: torch.nn.Module) -> tuple[Any, Any]:
            return self.functions.forward_step(model, next(iterator)), scaled

        is_plain = not self.job.config.objective and self.functions == StepFunctions()
        self._known_scale = loss_scale if is_plain else None
        accelerator = self.grid.accelerator
        with accelerator.fast_products(parameter_dtype(self.job)), fusing(self.fuses, accelerator.faster_uncompiled):
            return get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=iterators,
                model=self.wrapped,
                num_microbatches=len(batches),
                seq_length=1,  # Unused, as the communicator knows the shapes.
                micro_batch_size=1,
                forward_only=loss_scale is None,
                p2p_communicator=PlannedCommunicator(self.grid, self.chunks[0].config, len(batches), shape_into),
                pg_collection=self.grid.decoder,
            )

    def _score(self, chunk: torch.nn.Module, inputs: tuple[PackedBatch], output: Head | torch.Tensor) -> Loss | None:
        if not isinstance(output, Head):
            return None
        if self._scoring:
            return self._scoring(output, *inputs)
        loss = self.objective.score(replace(output, known_scale=self._known_scale), *inputs)
        if not (isinstance(loss, Loss) and torch.is_tensor(loss.total) and loss.total.ndim == 0):
            raise InputError(f"{type(self.objective).__name__}.score must return vlmkit.Loss(the sum, as a tensor)")
        return loss

    def _sample_sums(self, head: Head, batch: PackedBatch) -> torch.Tensor:
        losses = -head.label_log_probs().double()
        places = batch.supervised.index[batch.supervised.span(context_shards(self.grid))]
        ends = torch.tensor(batch.samples.lengths, device="cpu").cumsum(0).to(losses.device)
        owners, counted = (
            torch.searchsorted(ends, places, right=True),
            torch.stack([losses, torch.ones_like(losses)], 1),
        )
        return losses.new_zeros(batch.sample_count, 2).index_add_(0, owners, counted)

    def _data_step(self, chunk: VisionLanguageModel, batch: PackedBatch) -> PackedBatch:
        if self.functions.may_read_pixels:
            batch = batch.with_images(torch.device("cpu"))
        elif chunk.pre_process:
            batch = self.images.into(batch)
        moved = self.functions.data_step(batch, self.grid.device)
        if (len(moved.tokens), moved.image_slots.before_shard) != (len(batch.tokens), batch.image_slots.before_shard):
            raise RunError("the data step changed a batch's length or image slots, which other ranks rely on")
        return moved

    def _finalize_gradients(self, chunks: list[Any], tokens: torch.Tensor, **options: Any) -> None:
        finalize_model_grads(chunks, None, **options)
        sum_tower_slices((placed.local for placed in self.parameters), self.grid)

    def _counts(self, batches: Sequence[PackedBatch]) -> torch.Tensor:
        own = [(batch.sample_count, batch.token_count, len(batch.supervised)) for batch in batches]
        divisor = sum(map(self.objective.count, batches))
        counts = torch.tensor([*map(sum, zip(*own, strict=True)), divisor], dtype=torch.float64)
        counts = counts.to(self.grid.device, non_blocking=True)
        dist.all_reduce(counts, group=self.grid.decoder.dp)
        return counts

    def _sum_expert_tokens(self) -> None:
        if not (experts := self.job.architecture.decoder.experts):
            return
        own = {layer: tokens for chunk in self.chunks for layer, tokens in chunk.language_model.expert_tokens.items()}
        layers = self.job.architecture.decoder.expert_layers
        absent = torch.zeros(experts.count, device=self.grid.device)
        tokens = torch.stack([own.get(layer, absent) for layer in layers]).long()
        dist.all_reduce(tokens)
        self.expert_tokens = dict(zip(layers, (tokens // self.job.layout.sequence_shards).tolist(), strict=True))

    def _totals(self, counts: torch.Tensor, losses: list[Loss], router_loss: torch.Tensor | float) -> Totals:
        as_tensor = functools.partial(torch.as_tensor, dtype=torch.float64, device=self.grid.device)
        loss_sum = sum(loss.total.double() for loss in losses) / self.job.layout.tp  # Each tensor rank has all of it.
        sums = torch.stack([as_tensor(loss_sum), as_tensor(router_loss)])
        dist.all_reduce(sums)
        *whole_counts, divisor, loss_sum, router_sum = torch.cat([counts, sums]).tolist()
        samples, tokens, supervised = map(round, whole_counts)
        return Totals(samples, tokens, supervised, divisor, loss_sum, router_sum)
