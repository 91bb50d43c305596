"""A parallel layout with every degree settled."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    stage_layers: tuple[int, ...]  # Decoder layers in each model chunk, in the order in which tokens pass them.
    dp: int = 1
    tp: int = 1
    sp: bool = False
    pp: int = 1
    vpp: int = 1
    cp: int = 1
    ep: int = 1
    etp: int = 1
    encoder_pp: int = 0
    encoder_tp: int = 1

    @property
    def stages(self) -> int:
        return self.pp + self.encoder_pp

    @property
    def sequence_shards(self) -> int:
        """The ranks of a stage that work on the same rows. Token and patch counts are padded to a multiple of this."""
        return self.tp * self.cp

    @property
    def ranks_per_stage(self) -> int:
        return self.sequence_shards * self.dp

    @property
    def world(self) -> int:
        return self.ranks_per_stage * self.stages

    def padded(self, vocab: int) -> int:
        """The rows of an embedding or output layer, of which each tensor rank holds as many."""
        return vocab + -vocab % self.tp

    def layers_of(self, chunk: int) -> range:
        """Chunk c lives on stage c % stages."""
        first = sum(self.stage_layers[:chunk])
        return range(first, first + self.stage_layers[chunk])

    def __str__(self) -> str:
        degrees = {"dp": self.dp, "tp": self.tp, "pp": self.pp, "vpp": self.vpp, "cp": self.cp, "ep": self.ep}
        words = [f"{name}={degree}" for name, degree in degrees.items() if degree > 1]
        words += [f"etp={self.etp}"] * (self.etp != self.tp)
        words += ["sp"] * self.sp + ["encoder_pp=1"] * self.encoder_pp
        words += [f"encoder_tp={self.encoder_tp}"] * (self.encoder_tp != self.tp)
        return " ".join(words) or "no parallelism"
