"""The tensors that one micro-batch leaves on a rank, block by block. A layer's spec says what that layer keeps."""

from dataclasses import replace

from vlmkit.base.hardware import LOSS_CHUNK_ENTRIES, LOSS_CHUNK_ROWS
from vlmkit.config.layout import Layout
from vlmkit.job.job import Job
from vlmkit.planning.blocks import BlockUse, skips_unread_rows
from vlmkit.planning.memory import weight_bytes
from vlmkit.specs.costs import Held, TensorSizes, Work
from vlmkit.specs.stack import Layer


class Activations:
    def __init__(self, job: Job, work: Work, layout: Layout, recompute: str, on_cpu: bool) -> None:
        self.job, self.work, self.layout, self.recompute, self.on_cpu = job, work, layout, recompute, on_cpu
        architecture, model, self._size = job.architecture, job.config.model, weight_bytes(job)
        self._decoder = TensorSizes(
            work=work,
            layout=layout,
            entry=self._size,
            skips=skips_unread_rows(job, layout),
            adapter_dropout=job.config.peft.dropout > 0,
            expert_padding=(model.capacity_factor or 1) if model.pad_to_capacity else 1,
            rows="tokens",
            width=architecture.decoder.hidden,
            tp=layout.tp,
            sp=layout.sp,
        )
        width = architecture.tower.encoder.hidden
        self._tower = replace(self._decoder, rows="patches", width=width, tp=layout.encoder_tp, sp=True)

    def of(self, use: BlockUse) -> Held:
        if use.layer:
            return self._layer(use, use.layer, self._tower if use.place == "tower" else self._decoder)
        if use.place == "head":
            return self._head(use)
        if use.place == "embedding":
            return self._embedding(use)
        if use.place == "patches":
            return Held(2 * self._tower.stream if use.backward else 0, 8 * self._tower.stream)
        inputs = [(self._tower.shard(product.rows, product.inputs), product.backward) for product in use.products]
        return Held(sum(size for size, is_kept in inputs if is_kept), sum(size for size, _ in inputs))

    def message(self) -> float:
        """What goes from one pipeline chunk to the next."""
        features = self.work.images.features if self.job.architecture.decoder.cross_layers else 0
        return self._decoder.stream * (1 + features / self.work.tokens)

    def inputs(self) -> float:
        """A micro-batch's pixels and rotary tables, which each rank holds whole."""
        tower, decoder = self.job.architecture.tower, self.job.architecture.decoder
        per_patch = tower.patch_values * self._size + (4 * tower.encoder.head_dim if tower.encoder.rotary else 0)
        return self.work.images.patches * per_patch + 4 * self.work.tokens * decoder.head_dim

    def _layer(self, use: BlockUse, layer: Layer, sizes: TensorSizes) -> Held:
        mixer, mlp = (sublayer.held(products, sizes) for sublayer, products in layer.with_products(use.products))
        stream, working = sizes.stream, max(mixer.working - mlp.saved, mlp.working) + self._weight_gradient(use, sizes)
        if not use.backward:
            return Held(0, 2 * stream + max(mixer.working, mlp.working))
        if self.recompute == "full":
            return Held(stream, mixer.saved + mlp.saved + stream + working)
        if self.recompute == "selective":
            return Held(mixer.saved + stream, stream + mlp.saved + working)
        return Held(mixer.saved + stream + mlp.saved, working)

    def _weight_gradient(self, use: BlockUse, sizes: TensorSizes) -> float:
        """The largest that a product makes before it is added into the buffer."""
        largest = 0.0
        for product in (product for product in use.products if product.trains):
            slices = self.layout.ep * self.layout.etp if product.routes else sizes.tp
            largest = max(largest, product.matrices * product.inputs * product.outputs / slices)
        return 0 if self._size == 4 and self.on_cpu else largest * self._size

    def _embedding(self, use: BlockUse) -> Held:
        """On a GPU, or split, its gradient is made whole before it is added into the buffer."""
        decoder = self.job.architecture.decoder
        is_made = any(each.trains for each in use.entries) and not (self.on_cpu and self.layout.tp == 1)
        return Held(0, decoder.vocab * decoder.hidden / self.layout.tp * self._size if is_made else 0)

    def _head(self, use: BlockUse) -> Held:
        (output,), size, layout, stream = use.products, self._size, self.layout, self._decoder.stream
        # One context rank may hold a whole answer.
        rows, vocabulary = min(self.work.supervised, self.work.tokens / layout.cp), output.outputs / layout.tp
        chunk = max(LOSS_CHUNK_ROWS * vocabulary, LOSS_CHUNK_ENTRIES["cpu" if self.on_cpu else "cuda"])
        chunk = min(rows * vocabulary, chunk)
        logits = chunk * (4 + size if size < 4 else 4)
        of_weight = vocabulary * output.inputs if size < 4 or rows > output.inputs else rows * vocabulary - chunk
        gradients = (rows * (1 + output.passes) * output.inputs + of_weight * output.trains) * size
        return Held(stream if use.backward else 0, stream + logits + gradients)
