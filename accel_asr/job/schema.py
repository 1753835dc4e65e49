"""The pydantic schema of a job: every key that all model families share, with one class for each TOML section.

A job is the TOML file that describes one training run. A family is a kind of model, such as Conformer or Whisper. A
family adds keys of its own by subclassing `ModelSection`, `AugmentSection` or `DecodeSection`. The description of each
key is its documentation: `python -m scripts.job_reference` copies it into docs/job.md.
"""

import codecs
import inspect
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
    ValidationInterval,
    as_list,
    join_nested_keys,
    match_keyword,
)

Share = Annotated[float, Field(ge=0, le=1)]  # from 0 to 1
Fraction = Annotated[float, Field(ge=0, lt=1)]  # from 0 to below 1
# These limits are far above any real model. They keep a typing mistake from taking all time and memory.
Beam = Annotated[int, Field(gt=0, le=1000)]
Layers = Annotated[int, Field(gt=0, le=1000)]
Width = Annotated[int, Field(gt=0, le=65_536)]
VocabularySize = Annotated[int, Field(gt=0, le=1_000_000)]
BaseWeight = Share | Literal["auto"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]

# Each row is a section and two of its keys that set the same thing, so a job may have only one of the two. For example,
# `--set train.steps` removes the file's `epochs`, and `steps` in the file removes a family's default for `epochs`.
ALTERNATIVES = (
    ("data", "batch_seconds", "batch_size"),
    ("train", "epochs", "steps"),
    ("train", "accumulate", "batches_per_step"),
)

# A run works out what "auto" means for these keys when it is first launched, and stores the values in its copy of the
# job. A resumed run then keeps them, even on other hardware.
RESOLVED_AT_FIRST_LAUNCH = (
    "data.batch_seconds",
    "optim.warmup_steps",
    "train.log_every",
    "checkpoint.metric",
    "decode.piece_seconds",
)

_UNRESOLVED_BATCH_SECONDS = 60.0  # stands in for `batch_seconds = "auto"` where training has not measured it

# The keys that say how a manifest is read. The commands that take a manifest without a job accept them in --set.
MANIFEST_READING_KEYS = (
    "data.audio_root",
    "data.audio_column",
    "data.text_column",
    "data.encoding",
    "data.allow_pipes",
    "data.cache_dir",
)


def key(default: Any, description: str, **constraints: Any) -> Any:
    """Declares a key of a section. A default of `...` makes it required. The constraints are pydantic's."""
    return Field(default, description=description, **constraints)


class Section(BaseModel):
    """The base of every table in a job. It is immutable, refuses unknown keys, and does not convert between types."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _normalize_input(cls, value: Any, info: ValidationInfo) -> Any:
        """Refuses integers that TOML cannot store, and accepts keywords such as "AdamW" in any letter case."""
        if isinstance(value, int) and abs(value) >= 2**63:
            raise ValueError("should fit in 64 bits")
        annotation = cls.model_fields[info.field_name or ""].annotation
        return match_keyword(value, _literal_values(annotation))

    def refuse_ineffective(self, names: tuple[str, ...], condition: str) -> None:
        """Raises `ValueError` if any of these keys is not at its default, since it would have no effect.

        `condition` completes the message, as in "momentum has no effect on adamw".
        """
        for name in names:
            if getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"{name} has no effect {condition}. Remove it")


def _literal_values(annotation: Any) -> list[Any]:
    """Returns the values that a `Literal` allows, whether it is the whole annotation or one member of a union."""
    values: list[Any] = []
    for member in (annotation, *get_args(annotation)):
        if get_origin(member) is Literal:
            values += get_args(member)
    return values


class WeightedManifest(Section):
    """An entry of `data.train` that is written as a table."""

    path: JobPath = key(..., "The path of the manifest.")
    weight: PositiveFloat = key(
        1.0, "How often each epoch shows the manifest: 2 is twice, and 0.5 is a different half each time.", le=1000
    )
    audio_root: JobPath | None = key(None, "Replaces `data.audio_root` for this manifest.")


def _entry_tag(value: Any) -> str:
    """Tells pydantic whether an entry of `data.train` is a TOML table or a path.

    Otherwise pydantic would try both types of the union, and report an error for each.
    """
    return "table" if isinstance(value, dict | WeightedManifest) else "text"


TrainEntry = Annotated[
    Annotated[JobPath, Tag("text")] | Annotated[WeightedManifest, Tag("table")], Discriminator(_entry_tag)
]


class DataSection(Section):
    """The [data] section: which manifests to read, how to read them, and how to batch them.

    A cue is one timed piece of a long recording's transcript, such as a subtitle. Neighbouring cues are joined into
    longer segments to train on.
    """

    train: Annotated[list[TrainEntry], BeforeValidator(as_list)] = key(
        ...,
        'The manifest to train on, or a list of them. An entry may be a table: `{ path = "a.jsonl", weight = 2 }`.',
        min_length=1,
    )
    valid: NamedSets = key(
        {}, "The manifest to validate on, or a table of named ones. Checkpoints are ranked by the first."
    )
    hold_out: Fraction = key(0.0, "The share of the training utterances to validate on, if there is no `valid`.")
    hold_out_by: Literal["utterance", "speaker", "recording"] = key(
        "utterance", "Whether `hold_out` takes each `utterance` alone, or a whole `speaker` or `recording` at a time."
    )
    hold_out_order: Literal["key", "path"] = key(
        "key",
        "What decides which recordings are held out: the `key` of their utterances, or the `path` of their files. "
        "With `path`, a corpus that is moved gets another validation set.",
    )
    test: NamedSets = key({}, "The manifest to score when training ends, or a table of named ones.")
    allow_overlap: bool = key(False, "Whether to train on audio that is also in a validation or test set.")
    audio_root: JobPath | None = key(
        None, "The folder where relative audio paths start. By default they start at their manifest."
    )
    audio_column: str | None = key(None, "The field or column that names the audio file, if it is not detected.")
    text_column: str | None = key(None, "The field or column that holds the transcript, if it is not detected.")
    encoding: str = key(
        "utf-8", "The text encoding of all manifests, subtitles and `.txt` files, such as cp1252. It is never guessed."
    )
    allow_pipes: bool = key(False, "Whether to run the shell commands that a manifest gives in place of audio files.")
    trust_duration: bool = key(
        True, "Whether to take the lengths in a large training manifest from `duration`. `false` measures all audio."
    )
    cache_dir: JobPath | None = key(
        None, "The folder for the manifests' indexes. The default is `$ACCEL_ASR_CACHE`, or `~/.cache/accel-asr`."
    )
    batch_seconds: Annotated[float, Field(gt=0, le=1e6)] | Literal["auto"] | None = key(
        None, "The seconds of audio in a micro-batch, padding included. `auto` finds the most that fits in memory."
    )
    batch_size: PositiveInt | None = key(
        None, "The number of utterances in a micro-batch. Give this or `batch_seconds`.", le=10**6
    )
    min_seconds: NonNegativeFloat = key(0.0, "Training utterances that are shorter than this are left out.")
    max_seconds: PositiveFloat = key(
        30.0, "Training utterances that are longer than this are left out. Cues are joined up to this length."
    )
    subtitles: bool = key(
        True, "Whether to read the `.srt` or `.vtt` file beside a recording. It is preferred to a `.txt` file."
    )
    join: Literal["auto", True, False] = key(
        "auto",
        "Whether to join neighbouring cues into longer utterances. `auto` joins subtitles, and tables that have a "
        "start and an end. `true` joins any rows that have times.",
    )
    max_gap_seconds: NonNegativeFloat = key(10.0, "Cues that are further apart than this are not joined.")
    gap_share: Share = key(
        0.0, "The share of the silent gaps between joined cues that are trained on, with an empty transcript."
    )
    find_speech: bool = key(
        True,
        "Whether to look for speech in the gaps between cues and in clips with no text, so that it is not learnt as "
        "silence.",
    )
    max_left_out: Share | Literal["auto"] = key(
        "auto",
        "The share of the training rows that may be left out. `auto` allows 20% of the rows, and always at least five.",
    )
    max_unreadable: NonNegativeInt = key(
        100, "The run stops if the audio of more utterances than this fails to decode in one epoch."
    )
    workers: Annotated[int, Field(ge=0, le=1024)] | Literal["auto"] = key(
        "auto", "The number of processes that decode audio for each rank. `auto` uses none when training on a CPU."
    )
    slices: PositiveInt = key(
        1, "Each epoch visits the corpus in this many parts, and holds only one part in memory.", le=100_000
    )

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, name: str) -> str:
        """Returns Python's own name for a text encoding."""
        try:
            # This is called only so that it can raise. `codecs.lookup` alone would accept a codec such as "hex", which
            # is not for text. Manifests are read with the same error handler.
            "a".encode(name, "surrogateescape")
        except (LookupError, ValueError):
            raise ValueError('should be an encoding that Python knows, such as "cp1252", "gbk" or "utf-16"') from None
        return codecs.lookup(name).name

    @model_validator(mode="after")
    def _refuse_ineffective_data_keys(self) -> Self:
        if not self.hold_out:
            self.refuse_ineffective(("hold_out_by",), "without hold_out")
        if self.join is False:
            self.refuse_ineffective(("max_gap_seconds", "gap_share"), "with join = false")
        return self

    @property
    def budget_seconds(self) -> float | None:
        """`batch_seconds` as a number, or None if it is not set.

        Training replaces "auto" with a measured value. If that has not happened, a small, safe size is used.
        """
        return _UNRESOLVED_BATCH_SECONDS if self.batch_seconds == "auto" else self.batch_seconds

    @property
    def corpora(self) -> list[WeightedManifest]:
        """The entries of `data.train`, all as `WeightedManifest`. A plain path gets the weight 1."""
        return [entry if isinstance(entry, WeightedManifest) else WeightedManifest(path=entry) for entry in self.train]


class ModelSection(Section):
    """The [model] section. A family subclasses it to declare its own keys."""

    family: str = key("conformer", 'The model family: a built-in one, or your own as `"my.module:MyFamily"`.')
    code_dir: JobPath | None = key(
        None, "The folder that your own modules are imported from. The default is the job's folder."
    )
    init_from: JobPath | None = key(
        None, "A checkpoint, run, safetensors file or `model.pt` whose weights training starts from."
    )
    init_exclude: Names = key([], "Tensors that match these patterns are not taken from `init_from`.")
    init_rename: dict[str, str] = key(
        {}, "A table that maps prefixes of the tensor names in `init_from` to their prefixes in this model."
    )
    freeze: Names = key([], "Tensors that match these patterns stay fixed. That includes running statistics.")

    @model_validator(mode="after")
    def _refuse_ineffective_init_keys(self) -> Self:
        if self.init_from is None:
            self.refuse_ineffective(("init_exclude", "init_rename"), "without init_from")
        return self


class AugmentSection(Section):
    """The [augment] section. A family may subclass it to add keys, such as those of SpecAugment."""

    enabled: bool = key(True, "`false` turns off all augmentation.")
    speeds: list[Annotated[float, Field(ge=0.5, le=2)]] = key(
        [0.9, 1.0, 1.1], "Each micro-batch is played at one of these speeds.", min_length=1
    )
    noise: JobPath | None = key(None, "Background noise to mix in: an audio file, a folder or a manifest.")
    noise_share: Share = key(0.5, "The share of the utterances that get noise.")
    noise_snr: list[Annotated[float, Field(ge=-100, le=100)]] = key(
        [5.0, 20.0], "The lowest and the highest signal-to-noise ratio, in decibels.", min_length=2, max_length=2
    )
    reverb: Share = key(0.0, "The share of the utterances that are heard in a room.")
    impulses: JobPath | None = key(
        None, "Impulse responses to use in place of the simulated rooms: an audio file, a folder or a manifest."
    )
    telephone: Share = key(0.0, "The share of the utterances that pass through an 8 kHz telephone line.")

    @model_validator(mode="after")
    def _check_effects(self) -> Self:
        low, high = self.builtin_keys.noise_snr
        if low > high:
            raise ValueError("noise_snr should give the lowest ratio first, as in [5, 20]")
        return self

    @property
    def builtin_keys(self) -> "AugmentSection":
        """The section without what a family has declared itself. A family's own `noise` may mean something else."""
        subclasses = [cls for cls in type(self).__mro__ if cls not in AugmentSection.__mro__]
        declared = {name for cls in subclasses for name in inspect.get_annotations(cls)} - {"enabled"}
        names = AugmentSection.model_fields.keys() - declared
        return AugmentSection.model_construct(**{name: getattr(self, name) for name in names})

    @property
    def active_speeds(self) -> list[float]:
        """The speeds that training uses, which is only the original one if augmentation is off."""
        return self.speeds if self.enabled else [1.0]


class OptimSection(Section):
    """The [optim] section: the optimizer and its learning-rate schedule."""

    name: Literal["adamw", "adam", "sgd"] = key("adamw", "The optimizer: `adamw`, `adam` or `sgd`.")
    lr: NonNegativeFloat = key(1e-3, "The peak learning rate.")
    lr_scale: dict[str, NonNegativeFloat] = key(
        {},
        "Multiplies the rate of the tensors that match a pattern: `{ encoder = 0.1 }`. Where several patterns match, "
        "the longest holds.",
    )
    schedule: Literal["cosine", "linear", "inverse-sqrt", "tri-stage", "constant"] = key(
        "cosine", "The schedule after the warm-up: `cosine`, `linear`, `inverse-sqrt`, `tri-stage` or `constant`."
    )
    warmup_steps: NonNegativeInt | Literal["auto"] = key(
        "auto", "The number of warm-up steps. `auto` takes a tenth of the run, and at most 10,000 steps."
    )
    clip_norm: NonNegativeFloat = key(5.0, "The gradient is clipped to this norm. 0 turns clipping off.")
    weight_decay: NonNegativeFloat = key(
        0.01, "The weight decay. It applies to matrices and kernels, and not to biases or norms."
    )
    betas: list[Fraction] = key([0.9, 0.98], "The two betas of `adamw` and `adam`.", min_length=2, max_length=2)
    eps: PositiveFloat = key(1e-8, "The epsilon of `adamw` and `adam`.")
    momentum: Fraction = key(0.0, "The momentum of `sgd`.")

    @field_validator("lr_scale", mode="before")
    @classmethod
    def _join_dotted_patterns(cls, table: Any) -> Any:
        """TOML reads an unquoted `encoder.layers = 0.1` as nested tables. This makes it one pattern again."""
        return join_nested_keys(table) if isinstance(table, dict) else table

    @model_validator(mode="after")
    def _refuse_keys_of_other_optimizers(self) -> Self:
        ineffective = ("betas", "eps") if self.name == "sgd" else ("momentum",)
        self.refuse_ineffective(ineffective, f"on {self.name}")
        return self


class TrainSection(Section):
    """The [train] section: the length of the run, how it uses the hardware, and when it validates and stops."""

    epochs: PositiveInt | None = key(None, "The run's length in epochs. Give this or `steps`.")
    steps: PositiveInt | None = key(None, "The run's length in optimizer steps.")
    accumulate: PositiveInt | None = key(
        None, "The number of micro-batches that each rank takes in a step. The default is 1.", le=100_000
    )
    batches_per_step: PositiveInt | None = key(
        None,
        "The number of micro-batches in a step over all ranks, however many there are. Give this or `accumulate`.",
        le=100_000,
    )
    device: Literal["auto", "cpu", "cuda", "mps"] = key(
        "auto", "The device: `cpu`, `cuda` or `mps`. At each launch, `auto` takes a CUDA GPU, or else the CPU."
    )
    precision: Precision = key(
        "auto",
        "The precision of training: `fp32`, `bf16` or `fp16`. `auto` takes the launcher's, or else the "
        "device's fastest: bf16 or fp16 on a GPU, and on a CPU bf16 if its cores have it.",
    )
    tf32: bool = key(True, "Whether NVIDIA GPUs may use TF32 for fp32 matrix products.")
    compile: Literal["auto", True, False, "graphs"] = key(
        "auto",
        "`true` compiles the model's repeated blocks, and `graphs` adds CUDA graphs. `auto` compiles where that is "
        "known to save time.",
    )
    try_batches: bool = key(
        True, "Whether each launch first runs the largest micro-batches, to check that they fit in memory."
    )
    gradient_checkpointing: bool = key(False, "Whether to recompute each block in the backward pass, to save memory.")
    threads: Annotated[int, Field(gt=0, le=1024)] | Literal["auto"] = key(
        "auto", "The number of CPU threads for each rank. `auto` divides the cores among the ranks."
    )
    log_every: PositiveInt | Literal["auto"] = key(
        "auto", "The number of steps between `train` lines in the log. `auto` is 50, or a twentieth of a short run."
    )
    valid_every: ValidationInterval = key(
        Interval(1, "epoch"),
        'How often to validate: a number of steps, or like `"5 epochs"`. Each validation also saves a checkpoint.',
    )
    valid_at_start: bool = key(
        False, "Whether to score the validation and test sets before the first step, as a baseline."
    )
    patience: NonNegativeInt = key(
        0, "Training ends after this many validations without an improvement. 0 turns early stopping off."
    )
    max_skipped_steps: PositiveInt = key(
        10, "The run stops after this many steps in a row with a gradient that is not finite."
    )
    max_hours: PositiveFloat | None = key(None, "The run saves and stops this many hours after each launch.", le=1e6)
    stall_minutes: PositiveFloat = key(
        10.0, "A run on several ranks stops if one step takes this many minutes.", le=1e6
    )

    @model_validator(mode="after")
    def _require_a_length(self) -> Self:
        if self.epochs is None and self.steps is None:
            raise ValueError("needs a length: epochs = 40, or steps = 10000")
        return self


class CheckpointSection(Section):
    """The [checkpoint] section: when checkpoints are saved, and which are kept and averaged."""

    every: SaveInterval = key(
        Interval(30, "minute"), "How often to save between validations: a time, or a number of steps. 0 is never."
    )
    keep_best: NonNegativeInt = key(10, "The number of best checkpoints to keep. 0 keeps every checkpoint.")
    keep_last: NonNegativeInt = key(2, "The number of latest checkpoints to keep as well. The newest is always kept.")
    metric: str = key(
        "auto",
        "The metric that ranks checkpoints: `wer`, `cer`, `mer`, `loss` or `acc`. `auto` is `wer`, or `cer` for a "
        "script without spaces.",
    )
    average_best: NonNegativeInt = key(
        5, "The number of best checkpoints to average when training ends. 0 turns averaging off."
    )
    base_weight: BaseWeight = key(
        "auto",
        "The share of the starting model in a fine-tune's result, which then forgets less: 0 is the average alone. "
        "`auto` chooses on the validation sets.",
    )
    exclude: Names = key(
        [], "Frozen tensors that match these patterns are not saved in checkpoints. `auto` matches every frozen part."
    )
    max_shard_size: Size = key("2GB", "The largest size of a file of tensors. A larger tensor gets a file of its own.")


class DecodeSection(Section):
    """The [decode] section: how text is decoded and scored. A family may subclass it to add keys."""

    method: str = key(
        "auto", "The decoding method for test sets, `evaluate` and `transcribe`. `auto` is the model's best."
    )
    valid_method: str = key("greedy", "The decoding method for validation.")
    precision: Precision = key(
        "auto",
        "The precision for test sets, `evaluate` and `transcribe`: `fp32`, `bf16` or `fp16`. `auto` is half precision "
        "on a GPU, and otherwise fp32.",
    )
    normalize: Literal["basic", "english", "none"] = key(
        "basic",
        "How text is normalised for scoring. `basic` ignores case and punctuation, `english` is Whisper's normaliser, "
        "and `none` changes nothing.",
    )
    max_seconds: Annotated[float, Field(ge=2, le=600)] | Literal["auto"] = key(
        "auto",
        "Audio that is longer than this is cut at its pauses, and decoded in pieces. `auto` is twice `piece_seconds`, "
        "and at least 30.",
    )
    piece_seconds: Annotated[float, Field(ge=2, le=600)] | Literal["auto"] = key(
        "auto",
        "The longest piece that such audio is cut into. `auto` is the length of the longest training utterance, kept "
        "between 5 and 30.",
    )


class LogSection(Section):
    """The [log] section: where metrics go besides the run's own files."""

    trackers: Names = key(["tensorboard"], "The experiment trackers to log to. Any that Accelerate supports will do.")


class Job(Section):
    """A validated job: two top-level keys, and the sections."""

    output_dir: JobPath = key(..., "The folder that the run is written to.")
    seed: NonNegativeInt = key(0, "The seed for the initial weights, the data order, dropout and augmentation.")
    data: DataSection
    model: ModelSection
    augment: AugmentSection
    optim: OptimSection
    train: TrainSection
    checkpoint: CheckpointSection
    decode: DecodeSection
    log: LogSection

    @model_validator(mode="after")
    def _refuse_conflicting_keys(self) -> Self:
        for name, first, second in ALTERNATIVES:
            section = getattr(self, name)
            if getattr(section, first) is not None and getattr(section, second) is not None:
                raise ValueError(f"[{name}] has both {first} and {second}. Keep one")
        if self.data.valid and self.data.hold_out:
            raise ValueError("[data] has both valid and hold_out. Keep one")
        if self.train.patience and not (self.data.valid or self.data.hold_out):
            raise ValueError("train.patience counts validations, but there is no data.valid")
        return self


SECTIONS = [name for name in Job.model_fields if name not in ("output_dir", "seed")]
