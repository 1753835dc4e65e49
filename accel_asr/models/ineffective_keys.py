"""Warnings for keys that are valid but have no effect in their job. They are not refused: a stored job may have them.

Each rule gives some keys, the condition under which they do nothing, and the cause in words. Limits that are never
reached, such as `train.max_hours`, have none: they do what they say.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from accel_asr.data.index.corpus import Rows
from accel_asr.data.utterance import ReadFlag, Utterance
from accel_asr.job import Job
from accel_asr.job.changes import flat_settings
from accel_asr.job.schema import RESOLVED_AT_FIRST_START
from accel_asr.job.source import flatten
from accel_asr.models.family import Family
from accel_asr.models.registry import decode_settings
from accel_asr.utils.patterns import matches
from accel_asr.utils.text import format_count

BEAM = "decode.beam has no effect on greedy decoding. Set decode.method to beam."

# A stored job may have other values than the defaults for these, though its user chose none.
_FILLED_IN = (
    *RESOLVED_AT_FIRST_START,
    *("data.allow_overlap", "data.find_speech", "data.subtitles", "data.join", "augment.no_speech_share"),
)
_MOST_SEARCHED_ROWS = 100_000


@dataclass(frozen=True)
class Launch:
    """What only a start of training knows."""

    excludes_tensors: bool
    steps: int  # of the whole run
    ranks: int
    device: str  # its type


@dataclass(frozen=True)
class Start:
    """What is known once the data is read."""

    given: Collection[str]  # the keys that the user wrote for a new run, or changed in a resume
    sets: Sequence[Rows]  # for training, validation and tests
    inherited_assets: Collection[str] = ()  # from model.init_from
    is_fitted: bool = True  # whether the family has its assets
    launch: Launch | None = None

    @property
    def has_cues(self) -> bool:
        return any(rows.has_cues for rows in self.sets)

    @property
    def joins_cues(self) -> bool:
        return any(rows.joins_cues for rows in self.sets)

    def has_mark(self, mark: ReadFlag) -> bool:
        return any((rows.column("marks") & mark).any() for rows in self.sets)

    def no_row(self, condition: Callable[[Utterance], object]) -> bool:
        """False for data that would take too long to search."""
        is_small = sum(map(len, self.sets)) <= _MOST_SEARCHED_ROWS
        return is_small and not any(condition(row) for rows in self.sets for row in rows)


class Rule(NamedTuple):
    keys: str  # patterns, separated by spaces
    holds: bool
    cause: str  # follows "KEY has no effect"


def ineffective_key_warnings(job: Job, family: Family, start: Start | None = None) -> Iterator[str]:
    """A warning for each key that differs from its default and does nothing."""
    best, kept = job.checkpoint.average_best, job.checkpoint.keep_best
    if 0 < kept < best and _validates(job):
        yield f"checkpoint.average_best is {best}, but checkpoint.keep_best leaves only {kept} to average."
    methods = {decode_settings(job.decode, family).method}
    if _validates(job):
        methods.add(decode_settings(job.decode, family, validating=True).method)
    rules = [*_job_rules(job), *_decoding_rules(job, family, methods)]
    rules += _family_rules(job, family, start if start and start.is_fitted else None)
    if start is not None:
        rules += _data_rules(job, start)
        rules += _launch_rules(job, start.launch) if start.launch else []
    given = start.given if start else ()
    chosen = [key for key in _not_default(job, family) if key not in _FILLED_IN or key in given]
    yield from _warnings(chosen, rules)


def idle_overrides(job: Job, family: Family, given: Collection[str], is_pretrained: bool) -> Iterator[str]:
    """For the `--set` of a command that loads a model and does not train it."""
    rules = [
        Rule("decode.valid_method", True, "outside training. Set decode.method"),
        Rule("model.hub", not is_pretrained, "on a checkpoint, which names its own source"),
        *_decoding_rules(job, family, {decode_settings(job.decode, family).method}),
        *_source_rules(job, family, has_assets=True),
    ]
    return _warnings(given, rules)


def idle_in_command(given: Collection[str], keys: str, command: str) -> Iterator[str]:
    """For keys that a model's other commands read."""
    return _warnings(given, [Rule(keys, True, f"on `{command}`")])


def _warnings(chosen: Collection[str], rules: Sequence[Rule]) -> Iterator[str]:
    for key in chosen:
        for rule in rules:
            if rule.holds and any(matches(pattern, key) for pattern in rule.keys.split()):
                yield f"{key} has no effect {rule.cause}."
                break


def _not_default(job: Job, family: Family) -> Iterator[str]:
    model = job.model.model_dump(mode="json", exclude_none=True)
    family_defaults = {"train.valid_at_start": "init_from" in model, **family.defaults(model)}
    unlike_the_schema = flatten(job.model_dump(exclude_defaults=True))
    for key, value in flat_settings(job).items():
        differs = value != family_defaults[key] if key in family_defaults else key in unlike_the_schema
        if differs:
            yield from _leaves(key, value) if key == "model.config" else [key]


def _leaves(key: str, value: Any) -> Iterator[str]:
    if not isinstance(value, Mapping):
        yield key
        return
    for name, inner in value.items():
        yield from _leaves(f"{key}.{name}", inner)


def _validates(job: Job) -> bool:
    return bool(job.data.valid or job.data.hold_out)


def _job_rules(job: Job) -> list[Rule]:
    data, augment = job.data, job.augment.model_dump()
    augment_keys = " ".join(f"augment.{name}" for name in augment if name != "enabled")
    no_frequency_masks = augment.get("frequency_masks") == 0
    no_time_masks = augment.get("time_masks") == 0
    no_validation = "without data.valid or data.hold_out"
    no_scored_set = "without a validation set or a test set"
    is_scored = _validates(job) or bool(data.test)
    return [
        Rule(augment_keys, not job.augment.enabled, "with augment.enabled = false"),
        Rule("augment.frequency_width", no_frequency_masks, "with augment.frequency_masks = 0"),
        Rule("augment.time_width augment.time_share", no_time_masks, "with augment.time_masks = 0"),
        Rule(
            "augment.frequency_masks",
            not no_frequency_masks and augment.get("frequency_width") == 0,
            "with augment.frequency_width = 0",
        ),
        Rule(
            "augment.time_masks",
            not no_time_masks and 0 in (augment.get("time_width"), augment.get("time_share")),
            "when augment.time_width or augment.time_share is 0",
        ),
        Rule("checkpoint.metric checkpoint.average_best decode.valid_method", not _validates(job), no_validation),
        Rule("checkpoint.keep_best", not _validates(job) and job.checkpoint.keep_best > 0, no_validation),
        Rule("checkpoint.keep_last", job.checkpoint.keep_best == 0, "with checkpoint.keep_best = 0, which keeps all"),
        Rule("train.valid_at_start", not is_scored and job.train.valid_at_start, no_scored_set),
        Rule("data.allow_overlap", not is_scored, no_scored_set),
        Rule("train.try_batches", data.batch_seconds == "auto", 'with data.batch_seconds = "auto", which tries them'),
        Rule(
            "optim.schedule optim.warmup_steps optim.weight_decay optim.clip_norm",
            job.optim.lr == 0,
            "with optim.lr = 0",
        ),
    ]


def _decoding_rules(job: Job, family: Family, methods: set[str]) -> list[Rule]:
    piece, whole, most = job.decode.piece_seconds, job.decode.max_seconds, family.most_seconds
    longest_piece = most if whole == "auto" else min(whole, most)
    beam_way_out = ". Set decode.method to beam" if "beam" in family.methods else ""
    is_conformer = job.model.family == "conformer"
    return [
        Rule("decode.beam", methods == {"greedy"}, f"on greedy decoding{beam_way_out}"),
        Rule("decode.ctc_weight", is_conformer and "rescore" not in methods, "unless decode.method is rescore"),
        Rule("decode.max_seconds", whole != "auto" and whole > most, f"above the {most:g} s that the model takes"),
        Rule(
            "decode.piece_seconds",
            piece != "auto" and piece > longest_piece,
            f"above the {longest_piece:g} s that are decoded whole",
        ),
    ]


def _data_rules(job: Job, start: Start) -> list[Rule]:
    data, no_cues = job.data, not start.joins_cues
    paths = [*(corpus.path for corpus in data.corpora), *data.valid.values(), *data.test.values()]
    root = data.audio_root

    def reads_the_root(row: Utterance) -> bool:
        is_relative_to_it = row.root == root and not Path(row.source).is_absolute()
        return is_relative_to_it or row.path.is_relative_to(root or "")

    # Each search of the rows waits for a key that could need it.
    return [
        Rule("data.max_gap_seconds data.gap_share", no_cues, "on data with no cues to join"),
        Rule(
            "data.join",
            data.join != "auto" and no_cues and start.no_row(lambda row: row.offset is not None),
            "on data with no timed rows",
        ),
        Rule(
            "data.find_speech",
            not data.find_speech and no_cues and start.no_row(lambda row: not row.target),
            "on data with no cues and no empty transcripts",
        ),
        Rule("data.audio_column", not start.has_mark(ReadFlag.AUDIO_COLUMN), "since no manifest has such a column"),
        Rule("data.text_column", not start.has_mark(ReadFlag.TEXT_COLUMN), "since no manifest has such a column"),
        Rule("data.encoding", all(path.suffix == ".parquet" for path in paths), "on Parquet, which is always UTF-8"),
        Rule("data.subtitles", all(path.is_file() for path in paths), "on manifests, but only on folders"),
        Rule(
            "data.allow_pipes",
            data.allow_pipes and start.no_row(lambda row: row.is_command),
            "on data with no shell commands",
        ),
        Rule("data.audio_root", root is not None and start.no_row(reads_the_root), "since no audio is read from there"),
    ]


def _launch_rules(job: Job, launch: Launch) -> list[Rule]:
    train, every = job.train, job.train.valid_every
    length = train.epochs if every.unit == "epoch" else launch.steps
    validations = math.ceil(length / every.count) if length and every.count else 0  # 0 where it is not known
    warmup = job.optim.warmup_steps
    return [
        Rule(
            "train.patience",
            0 < validations <= train.patience,
            f"in a run of only {format_count(validations, 'validation')}",
        ),
        Rule("optim.schedule", warmup != "auto" and warmup >= launch.steps, "since the run ends within its warm-up"),
        Rule("train.stall_minutes", launch.ranks == 1, "on one process"),
        Rule("train.tf32", launch.device != "cuda", "without an NVIDIA GPU"),
        Rule("checkpoint.exclude", not launch.excludes_tensors and bool(job.checkpoint.exclude), "with no frozen part"),
    ]


def _source_rules(job: Job, family: Any, has_assets: bool) -> list[Rule]:
    """For the keys that say how a pretrained model is fetched."""
    model: Any = job.model
    if job.model.family == "funasr":
        is_local = isinstance(model.pretrained, Path)
        if has_assets:
            lacks_code = "model.py" not in family.assets
        else:
            lacks_code = is_local and not _folder_of(model.pretrained).joinpath("model.py").is_file()
        return [
            Rule("model.hub", is_local, "since model.pretrained is on this machine"),
            Rule("model.trust_remote_code", lacks_code, "since the model has no model.py"),
        ]
    if job.model.family in ("whisper", "ctc", "speech-llm") and model.allow_pickle:
        is_safe = all(family.source(key).has_safetensors() for key in family.source_keys)
        return [Rule("model.allow_pickle", is_safe, "since the model has safetensors files")]
    return []


def _folder_of(path: Path) -> Path:
    return path.parent if path.is_file() else path


def _family_rules(job: Job, family: Family, start: Start | None) -> list[Rule]:
    tables = _FAMILY_RULES.get(job.model.family, ())
    rules = [rule for table in tables for rule in table(job, family, start)]
    return [*_source_rules(job, family, has_assets=start is not None), *rules]


def _conformer_rules(job: Job, family: Any, start: Start | None) -> Iterator[Rule]:
    model = family.options
    no_decoder = "with model.ctc_weight = 1, which builds no decoder"
    yield Rule("model.label_smoothing", model.ctc_weight == 1, no_decoder)
    yield Rule("model.decoder_layers", model.ctc_weight == 1 and model.is_resized("decoder_layers"), no_decoder)
    has_no_convolutions = model.subsampling == 1 and model.encoder is None
    yield Rule(
        "model.subsampling_channels",
        has_no_convolutions and model.is_resized("subsampling_channels"),
        "with model.subsampling = 1",
    )
    if start is not None:
        yield Rule("model.vocabulary_size", "vocabulary.json" in start.inherited_assets, _INHERITED)


def _pretrained_rules(job: Job, family: Any, start: Start | None) -> Iterator[Rule]:
    if start is not None:
        yield Rule("model.dropout", not family.has_rate("dropout"), "since no part that learns has dropout")
        yield Rule("model.layerdrop", not family.has_rate("layerdrop"), "since no part that learns can skip blocks")


def _whisper_rules(job: Job, family: Any, start: Start | None) -> Iterator[Rule]:
    model = family.options
    yield Rule("model.margin_seconds", model.full_share == 1, "with model.full_share = 1")
    yield Rule("model.cut_share", model.timestamp_share == 0, "with model.timestamp_share = 0")
    if start is not None:
        yield Rule("model.timestamp_share model.prompt_share model.cut_share", not start.has_cues, "without cues")
        cannot_time = model.timestamp_share > 0 and not family.is_timed
        yield Rule("model.timestamp_share model.cut_share", cannot_time, "since no timestamps are trained")
        lent = {family.labels.code(new, "model.borrow_language") for new in model.borrow_language}
        yield Rule("model.borrow_language", lent.isdisjoint(family.languages), "since no row is in such a language")


def _ctc_rules(job: Job, family: Any, start: Start | None) -> Iterator[Rule]:
    is_frozen = any(matches(pattern, "encoder.feature_extractor") for pattern in job.model.freeze)
    yield Rule("model.train_feature_encoder", is_frozen, "since model.freeze covers it")
    if start is not None:
        reads_samples = hasattr(family.config, "conv_dim")
        yield Rule("model.train_feature_encoder", not reads_samples, "since the model reads features, not samples")
        yield Rule("model.vocabulary model.text_case", "vocabulary.zip" in start.inherited_assets, _INHERITED)


def _funasr_rules(job: Job, family: Any, start: Start | None) -> Iterator[Rule]:
    from accel_asr.models.funasr.building import OVERRIDDEN

    yield Rule(
        "model.config.specaug model.config.specaug_conf", not job.augment.enabled, "with augment.enabled = false"
    )
    yield Rule(" ".join(f"model.config.{key}" for key in OVERRIDDEN), True, "since the job's own keys decide that")
    if start is not None:
        is_inherited = not {"tokens.json", "bpe.model"}.isdisjoint(start.inherited_assets)
        yield Rule("model.vocabulary_size", is_inherited, _INHERITED)
        has_llm = family.config.get("tokenizer") == "HuggingfaceTokenizer"
        yield Rule("model.allow_unknown", has_llm, "since a language model can write any text")


_INHERITED = "since the vocabulary comes with model.init_from"
_FAMILY_RULES: dict[str, Sequence[Callable[[Job, Any, Start | None], Iterator[Rule]]]] = {
    "conformer": [_conformer_rules],
    "whisper": [_pretrained_rules, _whisper_rules],
    "ctc": [_pretrained_rules, _ctc_rules],
    "speech-llm": [_pretrained_rules],
    "funasr": [_funasr_rules],
}
