"""Every key of a job that does not belong to one model family."""

import codecs
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Tag,
    ValidationInfo,
    field_validator,
    model_validator,
)

from accel_asr.job.values import (
    Interval,
    JobPath,
    NamedSets,
    Names,
    SaveInterval,
    Size,
    ValidInterval,
    as_list,
    match_keyword,
)

Share = Annotated[float, Field(ge=0, le=1)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
# These limits are far above any real model. They keep a slip of the hand from taking all time and memory.
Beam = Annotated[int, Field(gt=0, le=1000)]
Layers = Annotated[int, Field(gt=0, le=1000)]
Width = Annotated[int, Field(gt=0, le=65_536)]
VocabularySize = Annotated[int, Field(gt=0, le=1_000_000)]
Precision = Literal["auto", "fp32", "bf16", "fp16"]

# Two ways to say one thing. Giving one, by --set over the file or by the file over a default, drops the other.
ALTERNATIVES = (
    ("data", "batch_seconds", "batch_size"),
    ("train", "epochs", "steps"),
    ("train", "accumulate", "batches_per_step"),
)

# A run's first start works out what "auto" means for these, and its own job holds the result.
RESOLVED_AT_FIRST_START = (
    "data.batch_seconds",
    "optim.warmup_steps",
    "train.log_every",
    "checkpoint.metric",
    "decode.piece_seconds",
)


def key(default: Any, description: str, **constraints: Any) -> Any:
    return Field(default, description=description, **constraints)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _as_people_write_it(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, int) and abs(value) >= 2**63:
            raise ValueError("should fit in 64 bits")
        kind = cls.model_fields[info.field_name or ""].annotation
        words = [word for part in (kind, *get_args(kind)) if get_origin(part) is Literal for word in get_args(part)]
        return match_keyword(value, words)

    def refuse_unread(self, names: tuple[str, ...], why: str) -> None:
        """A setting that would have no effect is an error, not a surprise."""
        for name in names:
            if getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"{name} has no effect {why}. Remove it")


class Weighted(Section):
    path: JobPath = key(..., "A manifest.")
    weight: PositiveFloat = key(1.0, "How often an epoch shows it: 2 is twice, and 0.5 is a fresh half.", le=1000)
    audio_root: JobPath | None = key(None, "In place of `data.audio_root`, for this manifest.")


def _kind_of_entry(value: Any) -> str:
    return "table" if isinstance(value, dict | Weighted) else "text"


Entry = Annotated[Annotated[JobPath, Tag("text")] | Annotated[Weighted, Tag("table")], Discriminator(_kind_of_entry)]


class DataSection(Section):
    train: Annotated[list[Entry], BeforeValidator(as_list)] = key(
        ..., 'A manifest, or a list of them. An entry may be `{ path = "a.jsonl", weight = 2 }`.', min_length=1
    )
    valid: NamedSets = key({}, "A manifest, or a table of named ones. The first ranks the checkpoints.")
    hold_out: Fraction = key(0.0, "In place of `valid`: the share of the training utterances to validate on.")
    hold_out_by: Literal["utterance", "speaker", "recording"] = key(
        "utterance", "What is held out whole: utterance, speaker or recording."
    )
    test: NamedSets = key({}, "A manifest, or a table of named ones. Scored once, when training ends.")
    allow_overlap: bool = key(False, "Train also on audio that is in a validation or test set.")
    audio_root: JobPath | None = key(None, "Where relative audio paths start, if not at their manifest.")
    audio_column: str | None = key(None, "The field or column of the audio file, where its name does not tell.")
    text_column: str | None = key(None, "The field or column of the transcript, where its name does not tell.")
    encoding: str = key("utf-8", "Of all manifests, subtitles and `.txt` files, such as cp1252. It is never guessed.")
    allow_pipes: bool = key(False, "Run the shell commands that a manifest gives in place of audio files.")
    trust_duration: bool = key(True, "False measures all training audio, even in a large manifest with `duration`.")
    cache_dir: JobPath | None = key(
        None, "Where indexes are kept. Default: `$ACCEL_ASR_CACHE`, or `~/.cache/accel-asr`."
    )
    batch_seconds: Annotated[float, Field(gt=0, le=1e6)] | Literal["auto"] | None = key(
        None, "Padded audio per micro-batch. The family gives a default; auto is the most that fits in memory."
    )
    batch_size: PositiveInt | None = key(None, "Utterances per micro-batch, in place of `batch_seconds`.", le=10**6)
    min_seconds: NonNegativeFloat = key(0.0, "Shorter training utterances are left out.")
    max_seconds: PositiveFloat = key(30.0, "Longer training utterances are left out. Cues are joined up to this.")
    subtitles: bool = key(True, "Read a recording's `.srt` or `.vtt` file, also where it has a `.txt` too.")
    join: Literal["auto", True, False] = key(
        "auto", "Join neighbouring cues. auto joins subtitles and tables with start and end; true any timed rows."
    )
    max_gap_seconds: NonNegativeFloat = key(10.0, "Cues that are further apart are not joined.")
    gap_share: Share = key(0.0, "The share of the gaps between windows that become windows of no speech.")
    find_speech: bool = key(
        True, "Search gaps between cues, and clips with no text, so that no speech is learnt as silence."
    )
    max_left_out: Share | Literal["auto"] = key(
        "auto", "The share of the training rows that may be left out. auto is 0.2, or any five."
    )
    max_unreadable: NonNegativeInt = key(100, "Utterances per epoch that may fail to decode before the run stops.")
    workers: Annotated[int, Field(ge=0, le=1024)] | Literal["auto"] = key(
        "auto", "Audio-decoding processes per rank; auto is 0 on a CPU."
    )
    slices: PositiveInt = key(1, "Parts that an epoch visits the corpus in, one in memory at a time.", le=100_000)

    @field_validator("encoding")
    @classmethod
    def _is_a_text_encoding(cls, name: str) -> str:
        try:
            "a".encode(name, "surrogateescape")
        except (LookupError, ValueError):
            raise ValueError('should be an encoding that Python knows, such as "cp1252", "gbk" or "utf-16"') from None
        return codecs.lookup(name).name

    @model_validator(mode="after")
    def _holds_out_what_it_says(self) -> Self:
        if not self.hold_out:
            self.refuse_unread(("hold_out_by",), "without hold_out")
        if self.join is False:
            self.refuse_unread(("max_gap_seconds", "gap_share"), "with join = false")
        return self

    @property
    def budget_seconds(self) -> float | None:
        """Only training finds out what "auto" means. Anything else takes a small budget."""
        return 60.0 if self.batch_seconds == "auto" else self.batch_seconds

    @property
    def corpora(self) -> list[Weighted]:
        return [one if isinstance(one, Weighted) else Weighted(path=one) for one in self.train]


class ModelSection(Section):
    """A family subclasses this to declare its own keys."""

    family: str = key("conformer", 'A built-in family, or your own as `"my.module:MyFamily"`.')
    code_dir: JobPath | None = key(None, "Where your own modules are imported from. Default: the job's folder.")
    init_from: JobPath | None = key(
        None, "Start from the weights of this checkpoint, run, safetensors file or `model.pt`."
    )
    init_exclude: Names = key([], "Patterns of tensors not to take from `init_from`.")
    init_rename: dict[str, str] = key({}, "Prefixes of names in `init_from`, and what they are called here.")
    freeze: Names = key([], "Patterns of tensors that stay fixed, running statistics included.")

    @model_validator(mode="after")
    def _init_keys_need_a_source(self) -> Self:
        if self.init_from is None:
            self.refuse_unread(("init_exclude", "init_rename"), "without init_from")
        return self


class AugmentSection(Section):
    enabled: bool = key(True, "False turns off all augmentation.")
    speeds: list[Annotated[float, Field(ge=0.5, le=2)]] = key(
        [0.9, 1.0, 1.1], "Each micro-batch is played at one of these speeds.", min_length=1
    )

    @property
    def active_speeds(self) -> list[float]:
        return self.speeds if self.enabled else [1.0]


class OptimSection(Section):
    name: Literal["adamw", "adam", "sgd"] = key("adamw", "The optimizer: adamw, adam or sgd.")
    lr: NonNegativeFloat = key(1e-3, "The peak learning rate.")
    schedule: Literal["cosine", "linear", "inverse-sqrt", "tri-stage", "constant"] = key(
        "cosine", "After warm-up: cosine, linear, inverse-sqrt, tri-stage or constant."
    )
    warmup_steps: NonNegativeInt | Literal["auto"] = key("auto", "auto is a tenth of the run, at most 10,000 steps.")
    clip_norm: NonNegativeFloat = key(5.0, "The gradient's largest norm. 0 is no clipping.")
    weight_decay: NonNegativeFloat = key(0.01, "Applied to matrices and kernels, not to biases or norms.")
    betas: list[Fraction] = key([0.9, 0.98], "For adamw and adam.", min_length=2, max_length=2)
    eps: PositiveFloat = key(1e-8, "For adamw and adam.")
    momentum: Fraction = key(0.0, "For sgd.")

    @model_validator(mode="after")
    def _keys_fit_the_optimizer(self) -> Self:
        self.refuse_unread(("betas", "eps") if self.name == "sgd" else ("momentum",), f"on {self.name}")
        return self


class TrainSection(Section):
    epochs: PositiveInt | None = key(None, "The run's length. Give this or `steps`.")
    steps: PositiveInt | None = key(None, "The run's length in optimizer steps.")
    accumulate: PositiveInt | None = key(None, "Micro-batches per step on each rank. 1 if not given.", le=100_000)
    batches_per_step: PositiveInt | None = key(
        None, "Micro-batches per step over all ranks, whatever their number.", le=100_000
    )
    device: Literal["auto", "cpu", "cuda", "mps"] = key(
        "auto", "cpu, cuda or mps. At each start, auto takes a CUDA GPU if there is one, and otherwise the CPU."
    )
    precision: Precision = key(
        "auto", "fp32, bf16 or fp16. auto takes the launcher's, else bf16 or fp16 on a GPU and fp32 on a CPU."
    )
    tf32: bool = key(True, "Let NVIDIA GPUs use TF32 for fp32 products.")
    compile: Literal["auto", True, False, "graphs"] = key(
        "auto",
        "true compiles the repeated blocks, and graphs adds CUDA graphs. auto compiles where that is known to pay.",
    )
    try_batches: bool = key(True, "Try the largest micro-batches at each start, to see that they fit in memory.")
    gradient_checkpointing: bool = key(False, "Recompute each block in the backward pass, to save memory.")
    threads: Annotated[int, Field(gt=0, le=1024)] | Literal["auto"] = key(
        "auto", "CPU threads per rank; auto shares out the cores."
    )
    log_every: PositiveInt | Literal["auto"] = key(
        "auto", "Steps between `train` lines. auto is 50, or a twentieth of a short run."
    )
    valid_every: ValidInterval = key(Interval(1, "epoch"), 'Steps, or `"5 epochs"`. Each validation also saves.')
    valid_at_start: bool = key(False, "Score the validation and test sets before the first step, as the base to beat.")
    patience: NonNegativeInt = key(0, "Validations without a gain before training ends. 0 is off.")
    max_skipped_steps: PositiveInt = key(10, "Non-finite steps in a row that stop the run.")
    max_hours: PositiveFloat | None = key(None, "Save and stop this long after each start.", le=1e6)
    stall_minutes: PositiveFloat = key(10.0, "Several ranks stop when one step takes this long.", le=1e6)

    @model_validator(mode="after")
    def _has_a_length(self) -> Self:
        if self.epochs is None and self.steps is None:
            raise ValueError("needs a length: epochs = 40, or steps = 10000")
        return self


class CheckpointSection(Section):
    every: SaveInterval = key(Interval(30, "minute"), "Extra saves between validations: a time, or steps. 0 is off.")
    keep_best: NonNegativeInt = key(10, "How many of the best checkpoints stay. 0 keeps every checkpoint.")
    keep_last: NonNegativeInt = key(2, "How many of the latest stay too. The newest always does.")
    metric: str = key(
        "auto", "What ranks checkpoints: wer, cer, mer, loss, acc. auto is wer, or cer in a script without spaces."
    )
    average_best: NonNegativeInt = key(5, "How many are averaged when training ends. 0 is off.")
    exclude: Names = key([], "Patterns of frozen tensors to leave out of checkpoints. auto is every frozen part.")
    max_shard_size: Size = key("2GB", "The largest file of tensors, unless one tensor is larger.")


class DecodeSection(Section):
    method: str = key("auto", "For test sets, `evaluate` and `transcribe`. auto is the best that the model has.")
    valid_method: str = key("greedy", "For validation.")
    precision: Precision = key(
        "auto",
        "fp32, bf16 or fp16, for test sets, `evaluate` and `transcribe`. auto is half precision on a GPU, else fp32.",
    )
    normalize: Literal["basic", "english", "none"] = key(
        "basic", "basic ignores case and punctuation in scores; english is Whisper's normaliser; none changes nothing."
    )
    max_seconds: Annotated[float, Field(ge=2, le=600)] | Literal["auto"] = key(
        "auto", "Longer audio is cut at its pauses. auto is twice `piece_seconds`, and at least 30."
    )
    piece_seconds: Annotated[float, Field(ge=2, le=600)] | Literal["auto"] = key(
        "auto", "The longest piece. auto is the longest training utterance, within 5 to 30."
    )


class LogSection(Section):
    trackers: Names = key(["tensorboard"], "Any that Accelerate knows.")


class Job(Section):
    output_dir: JobPath = key(..., "The run's folder.")
    seed: NonNegativeInt = key(0, "Decides the first weights, the data order, dropout and augmentation.")
    data: DataSection
    model: ModelSection
    augment: AugmentSection
    optim: OptimSection
    train: TrainSection
    checkpoint: CheckpointSection
    decode: DecodeSection
    log: LogSection

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        for name, one, other in ALTERNATIVES:
            section = getattr(self, name)
            if getattr(section, one) is not None and getattr(section, other) is not None:
                raise ValueError(f"[{name}] has both {one} and {other}. Keep one")
        if self.data.valid and self.data.hold_out:
            raise ValueError("[data] has both valid and hold_out. Keep one")
        if self.train.patience and not (self.data.valid or self.data.hold_out):
            raise ValueError("train.patience counts validations, but there is no data.valid")
        return self
