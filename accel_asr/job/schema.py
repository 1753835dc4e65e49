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

    path: JobPath = key(..., "The rows are read from this manifest.")
    weight: PositiveFloat = key(
        1.0,
        "Each epoch shows the manifest this many times. 0.5 shows half of it, and the other half in the next epoch.",
        le=1000,
    )
    audio_root: JobPath | None = key(None, "This folder replaces `data.audio_root` for this manifest.")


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
        "The model trains on this manifest, or on a list of manifests. An entry may have a weight: `{ path = "
        '"a.jsonl", weight = 2 }`.',
        min_length=1,
    )
    valid: NamedSets = key(
        {},
        'The model is validated on this manifest, or on several named ones: `{ calls = "a.jsonl", books = "b.jsonl" '
        "}`. The score on the first one decides which checkpoints are best.",
    )
    hold_out: Fraction = key(
        0.0, "This share of the training utterances becomes the validation set. Use it if you have no `valid`."
    )
    hold_out_by: Literal["utterance", "speaker", "recording"] = key(
        "utterance",
        "`utterance` holds out single utterances. `speaker` and `recording` hold out whole speakers or whole "
        "recordings.",
    )
    hold_out_order: Literal["key", "path"] = key(
        "key",
        'With `hold_out_by = "recording"`, recordings are held out in a pseudo-random order. `"key"` derives that '
        'order from their utterance ids, so moving the corpus does not change it. `"path"` derives it from their '
        "file paths.\n"
        'Use `"path"` only to get the same validation set as a run of release 0.1.0.',
    )
    test: NamedSets = key(
        {}, "When training ends, the result is scored on this manifest, or on several named ones as in `valid`."
    )
    allow_overlap: bool = key(
        False,
        "`true` keeps training rows whose audio is also in a validation or test set. By default they are left out.",
    )
    audio_root: JobPath | None = key(
        None, "Relative audio paths start at this folder. By default they start at their manifest's folder."
    )
    audio_column: str | None = key(
        None, "This field or column holds the audio path. Set it if the column is not detected."
    )
    text_column: str | None = key(
        None, "This field or column holds the transcript. Set it if the column is not detected."
    )
    encoding: str = key(
        "utf-8",
        "All manifests, subtitles and `.txt` files are read in this text encoding, such as `cp1252`. The encoding is "
        "never guessed.",
    )
    allow_pipes: bool = key(
        False, "`true` runs the shell commands that a manifest gives in place of audio files, as Kaldi's `wav.scp` can."
    )
    trust_duration: bool = key(
        True,
        "`true` takes the lengths in a large training manifest from its `duration` field. `false` measures every "
        "audio file.",
    )
    cache_dir: JobPath | None = key(
        None,
        "The manifests' indexes are stored in this folder. The default is `$ACCEL_ASR_CACHE` if that is set, and "
        "otherwise `~/.cache/accel-asr`.",
    )
    batch_seconds: Annotated[float, Field(gt=0, le=1e6)] | Literal["auto"] | None = key(
        None,
        "A micro-batch holds up to this many seconds of audio, including padding. `auto` finds the largest value that "
        "fits in memory.",
    )
    batch_size: PositiveInt | None = key(
        None, "A micro-batch holds this many utterances. Set either this key or `batch_seconds`.", le=10**6
    )
    min_seconds: NonNegativeFloat = key(0.0, "Training utterances that are shorter than this are left out.")
    max_seconds: PositiveFloat = key(
        30.0,
        "Training utterances that are longer than this are left out. Cues are joined into utterances of up to this "
        "length.",
    )
    subtitles: bool = key(
        True,
        "`true` reads a recording's transcript from the `.srt` or `.vtt` file next to it, even if there is also a "
        "`.txt` file.",
    )
    join: Literal["auto", True, False] = key(
        "auto",
        "Neighbouring cues can be joined into longer utterances. `auto` does so for subtitle files, and for tables "
        "such as a CSV that have start and end columns. `true` does so for any manifest whose rows have times. "
        "`false` joins nothing.",
    )
    max_gap_seconds: NonNegativeFloat = key(10.0, "Cues that are further apart than this are not joined.")
    gap_share: Share = key(
        0.0,
        "A recording with cues has silent gaps between its utterances. This share of the gaps is added to the "
        "training data, with an empty transcript.",
    )
    find_speech: bool = key(
        True,
        "`true` searches for speech in the gaps between cues and in clips with an empty transcript. A gap or a clip "
        "that has speech is not trained on.\n"
        "It is on because training on speech with an empty transcript teaches the model to drop words.",
    )
    max_left_out: Share | Literal["auto"] = key(
        "auto",
        "The run does not start if more than this share of the training rows is left out. `auto` allows 20% of the "
        "rows or five rows, whichever is more.",
    )
    max_unreadable: NonNegativeInt = key(
        100, "The run stops if more utterances than this are unreadable in one epoch, or in a validation or test set."
    )
    workers: Annotated[int, Field(ge=0, le=1024)] | Literal["auto"] = key(
        "auto",
        "Each rank has this many worker processes that decode audio. On a CPU, `auto` uses none, because the model "
        "needs the cores more.",
    )
    slices: PositiveInt = key(
        1,
        "Each epoch goes through the corpus in this many slices, and plans the batches of one slice at a time. This "
        "saves memory on a very large corpus.",
        le=100_000,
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

    family: str = key(
        "conformer",
        'The job trains a model of this family. Give a built-in family, or your own class as `"my.module:MyFamily"`.',
    )
    code_dir: JobPath | None = key(
        None, "Your own modules are imported from this folder. The default is the job file's folder."
    )
    init_from: JobPath | None = key(
        None, "Training starts from the weights of this run, checkpoint, safetensors file or `model.pt`."
    )
    init_exclude: Names = key([], "Tensors that match these patterns are not loaded from `init_from`.")
    init_rename: dict[str, str] = key(
        {},
        'This table renames the tensors of `init_from`. Each entry replaces a prefix, so `{ "net.head" = "ctc" }` '
        "loads `net.head.weight` as `ctc.weight`.",
    )
    freeze: Names = key(
        [], "Tensors that match these patterns are not trained. Running statistics that match stay fixed too."
    )

    @model_validator(mode="after")
    def _refuse_ineffective_init_keys(self) -> Self:
        if self.init_from is None:
            self.refuse_ineffective(("init_exclude", "init_rename"), "without init_from")
        return self


class AugmentSection(Section):
    """The [augment] section. A family may subclass it to add keys, such as those of SpecAugment."""

    enabled: bool = key(True, "`false` turns off all augmentation.")
    speeds: list[Annotated[float, Field(ge=0.5, le=2)]] = key(
        [0.9, 1.0, 1.1], "Each micro-batch is played at one of these speeds, chosen at random.", min_length=1
    )
    noise: JobPath | None = key(
        None,
        "Background noise is mixed in from this audio file, folder or manifest.\n"
        "Noise helped whisper-tiny only a little, probably because Whisper was already pretrained on noisy audio.",
    )
    noise_share: Share = key(
        0.5,
        "This share of the utterances gets noise.\n"
        "With a higher share and a lower `noise_snr`, whisper-tiny tended to make more errors on clean audio.",
    )
    noise_snr: list[Annotated[float, Field(ge=-100, le=100)]] = key(
        [5.0, 20.0],
        "The signal-to-noise ratio is drawn from this range, in decibels.\n"
        "With louder noise on more of the utterances, whisper-tiny tended to make more errors on clean audio.",
        min_length=2,
        max_length=2,
    )
    reverb: Share = key(0.0, "This share of the utterances gets the reverberation of a room.")
    impulses: JobPath | None = key(
        None,
        "`reverb` takes its impulse responses from this audio file, folder or manifest. By default the rooms are "
        "simulated.",
    )
    telephone: Share = key(0.0, "This share of the utterances passes through a simulated 8 kHz telephone line.")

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

    name: Literal["adamw", "adam", "sgd"] = key("adamw", "The optimizer is `adamw`, `adam` or `sgd`.")
    lr: NonNegativeFloat = key(
        1e-3,
        "The learning rate peaks at this value.\n"
        "For Whisper without LoRA, the default is 3e-5. Of the rates that we tried on whisper-tiny, it was the best "
        "on two of three corpora. A lower rate made the model forget less. The other families' defaults were not "
        "compared in this way.",
    )
    lr_scale: dict[str, NonNegativeFloat] = key(
        {},
        "This table multiplies the learning rate of the tensors that match a pattern: `{ encoder = 0.1 }`. If several "
        "patterns match, the longest applies.\n"
        "`init` usually lowers the rate of Whisper's decoder, because whisper-tiny then forgot a little less.",
    )
    schedule: Literal["cosine", "linear", "inverse-sqrt", "tri-stage", "constant"] = key(
        "cosine",
        "After the warm-up, the learning rate follows this schedule: `cosine`, `linear`, `inverse-sqrt`, `tri-stage` "
        "or `constant`.\n"
        "With whisper-tiny, neither `linear` nor `constant` was clearly better than `cosine`.",
    )
    warmup_steps: NonNegativeInt | Literal["auto"] = key(
        "auto", "The warm-up lasts this many steps. `auto` is a tenth of the run, and at most 10,000 steps."
    )
    clip_norm: NonNegativeFloat = key(5.0, "The gradient is clipped to this norm. 0 turns clipping off.")
    weight_decay: NonNegativeFloat = key(
        0.01, "This weight decay applies to matrices and convolution kernels. Biases and normalisation layers get none."
    )
    betas: list[Fraction] = key([0.9, 0.98], "`adamw` and `adam` use these two betas.", min_length=2, max_length=2)
    eps: PositiveFloat = key(1e-8, "`adamw` and `adam` use this epsilon.")
    momentum: Fraction = key(0.0, "`sgd` uses this momentum.")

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

    epochs: PositiveInt | None = key(None, "The run lasts this many epochs. Set either this key or `steps`.")
    steps: PositiveInt | None = key(None, "The run lasts this many optimizer steps.")
    accumulate: PositiveInt | None = key(
        None, "Each rank accumulates the gradients of this many micro-batches in a step. The default is 1.", le=100_000
    )
    batches_per_step: PositiveInt | None = key(
        None,
        "A step has this many micro-batches in total, whatever the number of ranks. Set either this key or "
        "`accumulate`.",
        le=100_000,
    )
    device: Literal["auto", "cpu", "cuda", "mps"] = key(
        "auto",
        "Training runs on `cpu`, `cuda` or `mps`. `auto` chooses again at each launch: a CUDA GPU if there is one, "
        "and otherwise the CPU.",
    )
    precision: Precision = key(
        "auto",
        "Training runs in `fp32`, `bf16` or `fp16`. `auto` takes the launcher's precision, if it sets one. "
        "Otherwise the device decides:\n"
        "• bf16 on a CUDA GPU or a CPU with native bf16\n"
        "• fp16 on other CUDA GPUs\n"
        "• fp32 on all other devices\n"
        "In one comparison, whisper-tiny was about as accurate in bf16 as in fp32.",
    )
    tf32: bool = key(True, "`true` lets NVIDIA GPUs use TF32 for fp32 matrix products.")
    compile: Literal["auto", True, False, "graphs"] = key(
        "auto",
        "`true` compiles the model's repeated blocks, and `graphs` also uses CUDA graphs. For the built-in "
        "families, `auto` means `false`. A family of your own can make `auto` compile long runs, by "
        "[setting `compile_hours`](extending.md#training-and-compiling).\n"
        "Compiling gave the Conformer no clear gain on a CPU, and has not been measured on a GPU.",
    )
    try_batches: bool = key(
        True, "`true` starts each launch with a dry run, which checks that the largest micro-batches fit in memory."
    )
    gradient_checkpointing: bool = key(False, "`true` recomputes each block in the backward pass, which saves memory.")
    threads: Annotated[int, Field(gt=0, le=1024)] | Literal["auto"] = key(
        "auto", "Each rank uses this many CPU threads. `auto` divides the cores among the ranks."
    )
    log_every: PositiveInt | Literal["auto"] = key(
        "auto",
        "The log gets a `train` line at intervals of this many steps. `auto` is a twentieth of the run, and at most "
        "50 steps.",
    )
    valid_every: ValidationInterval = key(
        Interval(1, "epoch"),
        'The model is validated at this interval. Give a number of steps, or epochs as in `"5 epochs"`. Each '
        "validation also saves a checkpoint.",
    )
    valid_at_start: bool = key(
        False, "`true` scores the validation and test sets before the first step, as a baseline."
    )
    patience: NonNegativeInt = key(
        0, "Training ends after this many validations without an improvement. 0 turns early stopping off."
    )
    max_skipped_steps: PositiveInt = key(
        10, "The run stops after this many steps in a row whose gradient is not finite."
    )
    max_hours: PositiveFloat | None = key(None, "The run saves and stops this many hours after each launch.", le=1e6)
    stall_minutes: PositiveFloat = key(
        10.0, "A run on several ranks fails if a rank has not heard from all the others for this many minutes.", le=1e6
    )

    @model_validator(mode="after")
    def _require_a_length(self) -> Self:
        if self.epochs is None and self.steps is None:
            raise ValueError("needs a length: epochs = 40, or steps = 10000")
        return self


class CheckpointSection(Section):
    """The [checkpoint] section: when checkpoints are saved, and which are kept and averaged."""

    every: SaveInterval = key(
        Interval(30, "minute"),
        "A checkpoint is saved at this interval, in addition to those after validations. Give a time or a number of "
        "steps. 0 turns these saves off.",
    )
    keep_best: NonNegativeInt = key(10, "The run keeps this many of its best checkpoints. 0 keeps every checkpoint.")
    keep_last: NonNegativeInt = key(
        2, "The run also keeps this many of its latest checkpoints. The newest is always kept."
    )
    metric: str = key(
        "auto",
        "Checkpoints are ranked by `wer`, `cer`, `mer`, `loss` or `acc`. `auto` is `cer` for a script without spaces, "
        "such as Chinese, and otherwise `wer`.",
    )
    average_best: NonNegativeInt = key(
        5, "This many of the best checkpoints are averaged when training ends. 0 turns averaging off."
    )
    base_weight: BaseWeight = key(
        "auto",
        "When fine-tuning ends, the averaged model is blended with the base, the model that training started from. "
        "This is the base's share of the blend. 0 turns blending off, and `auto` validates several shares and picks "
        "one.\n"
        "With a higher share, whisper-tiny forgot less, but also kept less of what it had learnt. Giving each part of "
        "the model its own share did not help.",
    )
    exclude: Names = key(
        [],
        "Frozen tensors that match these patterns are left out of checkpoints. The pattern `auto` matches every "
        "frozen part, and the default [depends on the family](#defaults-that-depend-on-the-family). If an excluded "
        "tensor came from the Hugging Face Hub, it is loaded from the hub's cache when needed. Otherwise it is stored "
        "once, in the run's `base` folder.",
    )
    max_shard_size: Size = key(
        "2GB",
        "A checkpoint's tensors are split into files of at most this size. A larger tensor gets a file of its own.",
    )


class DecodeSection(Section):
    """The [decode] section: how text is decoded and scored. A family may subclass it to add keys."""

    method: str = key(
        "auto",
        "The test sets, `evaluate` and `transcribe` use this decoding method, such as `greedy` or `beam`. `auto` is "
        "the model's best method.",
    )
    valid_method: str = key("greedy", "Validation uses this decoding method.")
    precision: Precision = key(
        "auto",
        "The final test, `evaluate` and `transcribe` run in `fp32`, `bf16` or `fp16`. Averages and blends are "
        "validated in this precision too. On a CUDA GPU, `auto` is half precision unless `train.precision` is `fp32`. "
        "On other devices it is fp32.",
    )
    normalize: Literal["basic", "english", "none"] = key(
        "basic",
        "This normaliser is applied before scoring. `basic` ignores case and punctuation, and `none` counts them. "
        "`english` is Whisper's normaliser.",
    )
    max_seconds: Annotated[float, Field(ge=2, le=600)] | Literal["auto"] = key(
        "auto",
        "Audio up to this length is decoded whole. Longer audio is cut into pieces at its pauses. "
        "`auto` is twice `piece_seconds`, but at least 30 s.\n"
        "For example, with pieces of 20 s, only audio of over 40 s is cut. A model's own "
        "limit, such as Whisper's 30 s, also applies.",
    )
    piece_seconds: Annotated[float, Field(ge=2, le=600)] | Literal["auto"] = key(
        "auto",
        "The pieces of long audio last at most this many seconds. `auto` is the length of the longest training "
        "utterance, but at least 5 s and at most 30 s.\n"
        "`auto` follows the training data because a model does poorly on audio that is much longer than it was "
        "trained on.",
    )


class LogSection(Section):
    """The [log] section: where metrics go besides the run's own files."""

    trackers: Names = key(
        ["tensorboard"],
        "Metrics are logged to these experiment trackers. You can name any tracker that Accelerate supports.",
    )


class Job(Section):
    """A validated job: two top-level keys, and the sections."""

    output_dir: JobPath = key(..., "The run is written to this folder.")
    seed: NonNegativeInt = key(0, "This seed determines the initial weights, the data order, dropout and augmentation.")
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
