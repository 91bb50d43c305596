"""The tensors that one micro-batch leaves on a rank, block by block. It mirrors what the layers in `nn/` keep."""

from typing import NamedTuple

from vlmkit.config.layout import Layout
from vlmkit.job.job import Job
from vlmkit.planning.blocks import Block, Linear, skips_unread_rows
from vlmkit.planning.memory import weight_bytes
from vlmkit.planning.work import Work

LOSS_CHUNK_ENTRIES = {"cuda": 1 << 28, "cpu": 1 << 23}
LOSS_CHUNK_ROWS = 256  # At least.
_ROUTER_BYTES = 24  # For each token and expert: scores, the choice, and the sort that orders the tokens.


class Held(NamedTuple):
    saved: float = 0  # From the forward pass until the backward pass.
    working: float = 0  # On top of that, while the block runs.


class Activations:
    def __init__(self, job: Job, work: Work, layout: Layout, recompute: str, on_cpu: bool) -> None:
        self.job, self.work, self.layout, self.recompute, self.on_cpu = job, work, layout, recompute, on_cpu
        self._size, self._skips = weight_bytes(job), skips_unread_rows(job, layout)

    def of(self, block: Block) -> Held:
        if block.kind == "head":
            return self._head(block)
        if block.kind == "embedding":
            return self._embedding(block)
        if not block.attention:
            return self._plain(block)
        stream = self._stream(block.kind == "tower")
        attention, mlp = self._attention(block), self._mlp(block)
        working = max(attention.working - mlp.saved, mlp.working) + self._weight_gradient(block)
        if not block.backward:
            return Held(0, 2 * stream + max(attention.working, mlp.working))
        if self.recompute == "full":
            return Held(stream, attention.saved + mlp.saved + stream + working)
        if self.recompute == "selective":
            return Held(attention.saved + stream, stream + mlp.saved + working)
        return Held(attention.saved + stream + mlp.saved, working)

    def message(self) -> float:
        """What goes from one pipeline chunk to the next."""
        decoder = self.job.architecture.decoder
        features = self.work.images.features if decoder.cross_layers else 0
        return self._stream(False) * (1 + features / self.work.tokens)

    def inputs(self) -> float:
        """A micro-batch's pixels and rotary tables, which each rank holds whole."""
        tower, decoder, patches = self.job.architecture.tower, self.job.architecture.decoder, self.work.images.patches
        pixels = self.job.weights["vision_model.patch_embedding.weight"].shape[1] * self._size
        return patches * (pixels + 4 * tower.head_dim * bool(tower.rotary)) + 4 * self.work.tokens * decoder.head_dim

    def _shard(self, rows: str, width: float) -> float:
        """The bytes of a tensor that all ranks of a sequence split, by its rows or its channels."""
        return self.work.count(rows, self._skips) * width * self._size / self.layout.sequence_shards

    def _between(self, rows: str, width: float, in_tower: bool) -> float:
        """The same for one that only sequence parallelism splits among the tensor ranks."""
        return self._shard(rows, width) * (1 if in_tower or self.layout.sp else self.layout.tp)

    def _stream(self, in_tower: bool) -> float:
        architecture = self.job.architecture
        if in_tower:
            return self._shard("patches", architecture.tower.hidden)
        return self._between("tokens", architecture.decoder.hidden, False)

    def _tp(self, block: Block) -> int:
        return self.layout.encoder_tp if block.kind in ("tower", "projector") else self.layout.tp

    def _kept_by(self, linear: Linear, block: Block, input_bytes: float, is_remade: bool) -> float:
        """A product keeps its input for a weight's gradient, unless it can make that again from what is kept."""
        is_remade = is_remade and linear.passes
        kept = input_bytes * (linear.trains and not is_remade)
        if not linear.ranks:
            return kept
        narrow = self._shard(linear.rows, linear.ranks * max(1, linear.routes)) * self._tp(block)
        if self.job.config.peft.dropout:
            return narrow + input_bytes * (1 + linear.passes / self._size)
        return narrow + input_bytes * (not is_remade)

    def _attention(self, block: Block) -> Held:
        assert block.attention
        in_tower, decoder = block.kind == "tower", self.job.architecture.decoder
        *firsts, output = (linear for linear in block.linears if not linear.in_mlp)
        stream = self._stream(in_tower)
        queries = self._shard(output.rows, block.attention.width)
        projected = sum(self._shard(linear.rows, linear.outputs) for linear in firsts)
        keys = (projected - queries) / 2
        if block.kind == "cross":
            core = projected + 2 * queries + 2 * self._shard("cross_keys", firsts[1].outputs / 2)
        elif in_tower and self.work.images.tower_keys:
            core = 2 * queries + 2 * self._shard("tower_keys", block.attention.width)
        else:
            core = projected + 2 * queries + keys
            if not in_tower and decoder.qk_norm == "learned":
                core += queries
            elif not in_tower and decoder.qk_norm:
                core += queries + keys
        saved = core * block.attention.backward + stream * firsts[0].passes
        saved += self._kept_by(firsts[0], block, stream, is_remade=True)
        saved += self._kept_by(output, block, queries, is_remade=self.layout.cp == 1)
        if block.kind == "cross":  # Each gate keeps what it scales, and these layers all keep the same features.
            features = self._between("features", decoder.hidden, False)
            saved += 2 * stream * output.trains + features * bool(firsts[1].trains or firsts[1].ranks) / len(
                decoder.cross_layers
            )
        return Held(saved, projected + 3 * queries)

    def _mlp(self, block: Block) -> Held:
        """The norm's input is the caller's to count."""
        stream = self._stream(block.kind == "tower")
        saved, working, model = 0.0, 0.0, self.job.config.model
        padding = (model.capacity_factor or 1) if model.pad_to_capacity else 1
        for linear in (linear for linear in block.linears if linear.in_mlp):
            copies = linear.routes * padding or 1
            inputs, outputs = (self._shard(linear.rows, copies * width) for width in (linear.inputs, linear.outputs))
            if linear.role == "router":
                saved += inputs + self.work.tokens / self.layout.sequence_shards * linear.outputs * _ROUTER_BYTES
            elif linear.role == "fc2":
                saved += self._kept_by(linear, block, inputs, is_remade=True)
            elif linear.routes:
                experts, gathered = self.job.architecture.decoder.experts, inputs * self.layout.etp
                assert experts
                saved += outputs + self._kept_by(linear, block, gathered, False) + gathered * experts.scale_input
                working = max(working, 1.5 * outputs + 3 * gathered)
            else:
                saved += outputs + self._kept_by(linear, block, stream, is_remade=True)
                gathered = stream * self._tp(block) if self.layout.sp or block.kind == "tower" else stream
                working = max(working, 1.5 * outputs + stream + gathered)
        return Held(saved, working)

    def _weight_gradient(self, block: Block) -> float:
        """The largest that a product makes before it is added into the buffer."""
        experts, layout = self.job.architecture.decoder.experts, self.layout
        largest = 0.0
        for linear in (linear for linear in block.linears if linear.trains):
            share = experts.count / (layout.ep * layout.etp) if experts and linear.routes else 1 / self._tp(block)
            largest = max(largest, share * linear.inputs * linear.outputs)
        return 0 if self._size == 4 and self.on_cpu else largest * self._size

    def _plain(self, block: Block) -> Held:
        """The patch embedding, or all between the tower and the decoder."""
        widths = [self._shard(linear.rows, linear.inputs) for linear in block.linears]
        if block.kind == "patches":
            return Held(2 * self._stream(True) * block.backward, 8 * self._stream(True))
        saved = sum(width for width, linear in zip(widths, block.linears, strict=True) if linear.backward)
        return Held(saved, sum(widths))

    def _embedding(self, block: Block) -> Held:
        """On a GPU, or split, its gradient is made whole before it is added into the buffer."""
        decoder = self.job.architecture.decoder
        whole = any(each.trains for each in block.entries) and not (self.on_cpu and self.layout.tp == 1)
        return Held(0, whole * decoder.vocab * decoder.hidden / self.layout.tp * self._size)

    def _head(self, block: Block) -> Held:
        (output,), size, layout = block.linears, self._size, self.layout
        # One context rank may hold a whole answer.
        rows, vocabulary = min(self.work.supervised, self.work.tokens / layout.cp), output.outputs / layout.tp
        chunk = max(LOSS_CHUNK_ROWS * vocabulary, LOSS_CHUNK_ENTRIES["cpu" if self.on_cpu else "cuda"])
        chunk = min(rows * vocabulary, chunk)
        logits = chunk * (4 + size * (size < 4))
        of_weight = vocabulary * output.inputs if size < 4 or rows > output.inputs else rows * vocabulary - chunk
        gradients = (rows * (1 + output.passes) * output.inputs + of_weight * output.trains) * size
        return Held(self._stream(False) * block.backward, self._stream(False) + logits + gradients)
