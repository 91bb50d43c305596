"""The whole config, and a layout with every degree settled. docs/configuration.md says what each key does."""

from dataclasses import dataclass, field
from typing import Any

ALL_LINEAR = "all-linear"
# The keys that only one kind of launcher reads.
KEYS_OF_KIND = {
    "local": ("node_rank", "master_addr"),
    "slurm": (
        *("account", "partition", "qos", "time", "gpu_type", "request_gpus", "cpus_per_task", "sbatch", "srun"),
        *("setup", "python", "container", "mounts", "job_dir", "warn_seconds", "retries", "wait"),
    ),
}
CONFIG_FORMAT = 1
COLUMNS = {"columns": True}  # A column's name, or a list of them. OmegaConf has no type for that.
SWITCH = {"switch": True}  # `auto`, true or false. Nor for that.


def one_of(default: str | None, *choices: str) -> Any:
    return field(default=default, metadata={"choices": choices})


def at_least(minimum: float, default: float | None) -> Any:
    return field(default=default, metadata={"minimum": minimum})


@dataclass
class ModelConfig:
    pretrained: str | None = None
    revision: str | None = None  # A hub branch, tag or commit of `pretrained`. Once resolved, the commit.
    revision_name: str | None = None  # Recorded: the branch or tag that `revision` was resolved from.
    commits: dict[str, Any] | None = None  # Recorded: the commit of each hub id among the sources.
    language_from: str | None = None
    vision_from: str | None = None
    projector_from: str | None = None
    processor: str | None = None
    architecture: dict[str, Any] | None = None  # In the form of a Hugging Face config.json.
    overrides: dict[str, Any] | None = None
    backend: str = one_of("auto", "auto", "torch", "te")
    router_loss: float | None = at_least(0, None)
    capacity_factor: float | None = at_least(0.01, None)
    pad_to_capacity: bool = False


@dataclass
class FreezeConfig:
    language: bool = False
    vision: bool = False
    projector: bool = False
    patterns: list[str] = field(default_factory=list)
    except_patterns: list[str] = field(default_factory=list)


@dataclass
class ParallelConfig:
    auto: bool = False  # Ask the planner. A resolved config holds its answer instead.
    tp: int = at_least(1, 1)
    sp: bool = True
    pp: int = at_least(1, 1)
    vpp: int = at_least(1, 1)
    pp_layers: list[int] | None = None
    cp: int = at_least(1, 1)
    ep: int = at_least(1, 1)
    etp: int | None = at_least(1, None)
    encoder_pp: int = at_least(0, 0)
    encoder_tp: int | None = at_least(1, None)
    overlap: bool = True


@dataclass
class PeftConfig:
    method: str = one_of("none", "none", "lora", "qlora")
    rank: int = at_least(1, 16)
    alpha: float = at_least(0.001, 32.0)
    dropout: float = at_least(0, 0.0)
    targets: list[str] = field(default_factory=lambda: [ALL_LINEAR])
    modules_to_save: list[str] = field(default_factory=list)


@dataclass
class DataConfig:
    train: str | None = None
    blend: dict[str, Any] | None = field(default_factory=dict)  # Paths and their weights, in place of `train`.
    val: str | None = None
    val_fraction: float = at_least(0, 0.0)
    val_by: str = one_of("sample", "sample", "image")  # What `val_fraction` keeps whole, on one side.
    subset: str | None = None  # Of a hub dataset or a folder; or a workbook's sheet.
    split: str | None = None
    val_split: str | None = None
    media_root: str | None = None
    prompt: str | None = None
    question_key: str | None = None
    answer_key: Any = field(default=None, metadata=COLUMNS)
    rejected_key: str | None = None
    image_key: Any = field(default=None, metadata=COLUMNS)
    video_key: Any = field(default=None, metadata=COLUMNS)
    options_key: Any = field(default=None, metadata=COLUMNS)
    ignore_keys: Any = field(default=None, metadata=COLUMNS)
    choice_answer: str = one_of("auto", "auto", "letter", "text", "from0", "from1", "keep")
    literal_marks: bool = False
    caption_prompt: str = "Describe this image."
    pixel_boxes: bool = False
    seq_length: int = at_least(2, 8192)
    max_sample_length: int | None = at_least(2, None)
    pack: bool = True
    shuffle: bool = True
    workers: int | None = at_least(0, None)
    min_pixels: int | None = at_least(1, None)
    max_pixels: int | None = at_least(1, None)
    max_image_tokens: int | None = at_least(1, None)
    fast_decode: bool = False
    video_fps: float | None = at_least(0.001, None)
    video_max_frames: int | None = at_least(2, None)
    on_error: str = one_of("fail", "fail", "skip")
    max_skipped: float = at_least(0, 0.25)


@dataclass
class TrainConfig:
    steps: int | None = at_least(1, None)
    epochs: int | None = at_least(1, 1)
    global_batch: int = at_least(1, 128)
    micro_batch: int = at_least(1, 1)
    precision: str | None = one_of(None, "bf16", "fp32", "fp8")
    recompute: str = one_of("none", "none", "selective", "full")
    compile: Any = field(default="auto", metadata=SWITCH)
    seed: int = at_least(0, 1234)
    val_every: int = at_least(0, 500)
    val_at_start: bool = False
    max_skipped_updates: int = at_least(0, 3)  # In a row.
    stall_seconds: int = at_least(0, 1800)
    cache_features: Any = field(default=False, metadata=SWITCH)  # Without a recipe it is `auto`.
    feature_cache_gb: float = at_least(0, 20.0)
    pool_towers: Any = field(default="auto", metadata=SWITCH)


@dataclass
class OptimConfig:
    lr: float = at_least(0, 2e-5)
    min_lr: float | None = at_least(0, None)
    vision_lr: float | None = at_least(0, None)
    projector_lr: float | None = at_least(0, None)
    warmup: float = at_least(0, 0.03)
    schedule: str = one_of("cosine", "cosine", "linear", "constant")
    weight_decay: float = at_least(0, 0.1)
    clip: float = at_least(0, 1.0)
    beta1: float = at_least(0, 0.9)
    beta2: float = at_least(0, 0.95)
    eps: float = at_least(0, 1e-8)
    offload: bool = False


@dataclass
class CheckpointConfig:
    every: int = at_least(0, 500)
    keep: int = at_least(1, 2)
    keep_best: bool = False
    best_by: str | None = None
    async_save: bool = True

    @property
    def keeps_best(self) -> bool:
        return self.keep_best or bool(self.best_by)


@dataclass
class EvalConfig:
    generate: bool = False
    scorers: list[str] = field(default_factory=list)
    lower_is_better: list[str] = field(default_factory=list)  # Of the user's own scorers.
    max_new_tokens: int | None = at_least(1, None)
    samples: int = at_least(0, 8)  # Answered for the report, at each validation of a training run.
    sample_tokens: int = at_least(1, 64)
    # The rest are the arguments of `vlmkit eval`.
    step: str | None = None
    predictions: str | None = None
    keep_scores: bool = False  # In the run's folder, for its report.


@dataclass
class PlanConfig:
    gpu: str | None = None
    row_tokens: int | None = at_least(1, None)
    sample_tokens: int | None = at_least(1, None)
    image_share: float | None = at_least(0, None)
    supervised_share: float = at_least(0, 0.25)


@dataclass
class VerifyConfig:
    real_width: bool | None = None
    architecture: dict[str, Any] | None = None  # Recorded: `model.architecture`, before `verify` shrinks that.


@dataclass
class LauncherConfig:
    kind: str = one_of("local", "local", "slurm")
    nodes: int | None = at_least(1, None)
    devices: int | None = at_least(1, None)
    accelerator: str = one_of("auto", "auto", "cpu", "cuda")
    check_fit: bool = True
    env: dict[str, Any] = field(default_factory=dict)
    master_port: int | None = at_least(1, None)

    node_rank: int | None = at_least(0, None)
    master_addr: str | None = None

    account: str | None = None
    partition: str | None = None
    qos: str | None = None
    time: str | None = None
    gpu_type: str | None = None
    request_gpus: bool = True
    cpus_per_task: int | None = at_least(1, None)
    sbatch: dict[str, Any] = field(default_factory=dict)
    srun: list[str] = field(default_factory=list)
    setup: list[str] = field(default_factory=list)
    python: str | None = None
    container: str | None = None
    mounts: list[str] = field(default_factory=list)
    job_dir: str | None = None
    warn_seconds: int | None = at_least(1, None)
    retries: int = at_least(0, 1)
    wait: bool = False

    ssh_host: str | None = None
    ssh_options: list[str] = field(default_factory=list)
    ssh_dir: str = "~"
    ssh_python: str = "python3"


@dataclass
class ClusterConfig:
    """The cluster of 80 GB H100s that a recipe is sized for."""

    nodes: int = at_least(1, 1)
    devices: int = at_least(1, 1)


@dataclass
class RunConfig:
    dir: str | None = None


@dataclass
class Config:
    name: str = ""
    resolved_format: int | None = None  # Set in a run's config.yaml, where `scale` has already been applied.
    choose: list[str] = field(default_factory=list)  # Keys whose values are left to vlmkit.
    chosen: list[str] = field(default_factory=list)  # Those that it has settled.
    scale: str = one_of("full", "full", "tiny")
    profile: bool = False
    sized_for: ClusterConfig = field(default_factory=ClusterConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    freeze: FreezeConfig = field(default_factory=FreezeConfig)
    peft: PeftConfig = field(default_factory=PeftConfig)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    loggers: dict[str, Any] = field(default_factory=dict)  # By a name: a `_target_` and its arguments.
    callbacks: dict[str, Any] = field(default_factory=dict)  # In the same form.
    objective: dict[str, Any] = field(default_factory=dict)  # A `method` or a `_target_`. Empty is supervised tuning.
    second_model: dict[str, Any] | None = None  # Recorded: the `model` section of the objective's teacher or reference.
    plan: PlanConfig = field(default_factory=PlanConfig)
    verify: VerifyConfig = field(default_factory=VerifyConfig)
    launcher: LauncherConfig = field(default_factory=LauncherConfig)
    run: RunConfig = field(default_factory=RunConfig)

    @property
    def has_recipe(self) -> bool:
        """Without one, a job is sized for the machine that it meets."""
        return "sized_for.devices" not in (*self.choose, *self.chosen)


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
