"""Warns about keys that are valid but have no effect in their job, such as a beam size with greedy decoding.

A job is the TOML file that configures a run. Such keys are not refused, since an existing run may have them in the job
that it stored, and that run must still resume.
Each `Rule` gives some keys, the condition under which they do nothing, and the cause. This module has the rules that
hold for every family (kind of model), and built-in families add theirs.
A limit that is never reached, such as `train.max_hours`, gets no warning, because it still does what it says.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from accel_asr.data.utterance import ReadFlag, Utterance
from accel_asr.job import Job
from accel_asr.job.changes import flat_settings
from accel_asr.job.schema import RESOLVED_AT_FIRST_LAUNCH
from accel_asr.job.source import flatten
from accel_asr.models.biasing.options import biasing_keys
from accel_asr.models.builtin import BuiltinFamily
from accel_asr.models.family import Family
from accel_asr.models.key_rules import LaunchFacts, Rule, RunFacts
from accel_asr.models.resolution import decode_settings, family_of, model_defaults
from accel_asr.utils.patterns import matches
from accel_asr.utils.text import format_count

BEAM_WITH_GREEDY = "decode.beam has no effect on greedy decoding. Set decode.method to beam."

# In a stored job these keys may differ from their defaults though the user never set them: the run's first launch
# resolved them, or a migration (see `migration.py`) filled them in for a run of an earlier version.
_AUTOMATIC_KEYS = (
    *RESOLVED_AT_FIRST_LAUNCH,
    "data.allow_overlap",
    "data.find_speech",
    "data.hold_out_order",
    "augment.no_speech_share",
)


def ineffective_key_warnings(job: Job, fitted_family: Family | None, facts: RunFacts | None = None) -> Iterator[str]:
    """Yields a warning for each key of a training job that differs from its default and has no effect.

    `fitted_family` is the job's family with its assets, such as its vocabulary, loaded. It is None if those could not
    be made. `facts` is None if the data could not be read. Rules that need a missing argument are skipped.
    """
    family = fitted_family or family_of(job)
    average_best = job.checkpoint.average_best
    keep_best = job.checkpoint.keep_best
    if 0 < keep_best < average_best and _has_validation(job):
        yield f"checkpoint.average_best is {average_best}, but checkpoint.keep_best leaves only {keep_best} to average."

    methods = {decode_settings(job.decode, family).method}
    if _has_validation(job):
        methods.add(decode_settings(job.decode, family, validating=True).method)
    rules = [*_augment_rules(job), *_training_rules(job), *_decoding_rules(job, family, methods)]
    if isinstance(family, BuiltinFamily):
        family_facts = None if fitted_family is None else facts
        rules += family.source_key_rules(is_fitted=family_facts is not None)
        rules += family.training_key_rules(job, family_facts)
    if facts is not None:
        rules += _data_rules(job, facts)
        if facts.launch is not None:
            rules += _launch_rules(job, facts.launch)

    user_keys = facts.user_keys if facts else ()
    keys = [key for key in _non_default_keys(job, family) if key not in _AUTOMATIC_KEYS or key in user_keys]
    yield from _apply_rules(keys, rules)


def ineffective_override_warnings(
    job: Job, family: Family, keys: Collection[str], is_pretrained: bool
) -> Iterator[str]:
    """Yields warnings for the `--set` keys of a command that loads a model and does not train it.

    `is_pretrained` says whether the model is a pretrained one, as opposed to a checkpoint.
    """
    rules = [
        Rule("decode.valid_method", True, "outside training. Set decode.method"),
        Rule("model.hub", not is_pretrained, "on a checkpoint, which names its own source"),
        *_decoding_rules(job, family, {decode_settings(job.decode, family).method}),
    ]
    if isinstance(family, BuiltinFamily):
        rules += family.source_key_rules(is_fitted=True)
    return _apply_rules(keys, rules)


def unread_key_warnings(keys: Collection[str], unread_patterns: str, command: str) -> Iterator[str]:
    """Yields a warning for each of the `--set` keys that `command` does not read, though other commands do.

    `unread_patterns` holds patterns of such keys, separated by spaces.
    """
    return _apply_rules(keys, [Rule(unread_patterns, True, f"on `{command}`")])


def _apply_rules(keys: Collection[str], rules: Sequence[Rule]) -> Iterator[str]:
    """Yields one warning for each key that a rule applies to. The first such rule gives the cause."""
    for key in keys:
        for rule in rules:
            if rule.applies and any(matches(pattern, key) for pattern in rule.keys.split()):
                yield f"{key} has no effect {rule.cause}."
                break


def _non_default_keys(job: Job, family: Family) -> Iterator[str]:
    """Yields the keys whose values differ from the family's default or, where it has none, from the schema's."""
    family_defaults = model_defaults(type(family), job.model.model_dump(mode="json", exclude_none=True))
    differing_from_schema = flatten(job.model_dump(exclude_defaults=True))
    for key, value in flat_settings(job).items():
        is_default = value == family_defaults[key] if key in family_defaults else key not in differing_from_schema
        if is_default:
            continue
        if key == "model.config":  # a free-form table, whose entries have rules of their own
            yield from _leaf_keys(key, value)
        else:
            yield key


def _leaf_keys(key: str, value: Any) -> Iterator[str]:
    """Yields the dotted key of each value inside a nested table."""
    if not isinstance(value, Mapping):
        yield key
        return
    for name, inner in value.items():
        yield from _leaf_keys(f"{key}.{name}", inner)


def _has_validation(job: Job) -> bool:
    return bool(job.data.valid or job.data.hold_out)


def _augment_rules(job: Job) -> list[Rule]:
    """Returns the rules for [augment]. Not every family has the keys of SpecAugment, so they are read with `get`."""
    augment = job.augment.model_dump()
    all_keys = " ".join(f"augment.{name}" for name in augment if name != "enabled")
    no_frequency_masks = augment.get("frequency_masks") == 0
    no_time_masks = augment.get("time_masks") == 0
    effects = job.augment.builtin_keys
    ours = effects.model_fields_set  # without the keys that the family has declared itself
    return [
        Rule(all_keys, not job.augment.enabled, "with augment.enabled = false"),
        Rule("augment.noise_share", "noise_share" in ours and effects.noise is None, "without augment.noise"),
        Rule("augment.noise_snr", "noise_snr" in ours and effects.noise is None, "without augment.noise"),
        Rule("augment.noise", "noise" in ours and effects.noise_share == 0, "with augment.noise_share = 0"),
        Rule("augment.impulses", "impulses" in ours and effects.reverb == 0, "without augment.reverb, its share"),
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
    ]


def _training_rules(job: Job) -> list[Rule]:
    """Returns the rules for validation, checkpoints and the optimizer that follow from the job alone."""
    has_validation = _has_validation(job)
    has_scored_set = has_validation or bool(job.data.test)
    no_validation = "without data.valid or data.hold_out"
    no_scored_set = "without a validation set or a test set"
    is_auto_batched = job.data.batch_seconds == "auto"
    # checkpoint.keep_best = 0 keeps every checkpoint, so that value has an effect even without validation.
    return [
        Rule("checkpoint.metric checkpoint.average_best decode.valid_method", not has_validation, no_validation),
        Rule("checkpoint.keep_best", not has_validation and job.checkpoint.keep_best > 0, no_validation),
        Rule("checkpoint.keep_last", job.checkpoint.keep_best == 0, "with checkpoint.keep_best = 0, which keeps all"),
        Rule("train.valid_at_start", not has_scored_set and job.train.valid_at_start, no_scored_set),
        Rule("data.hold_out_order", job.data.hold_out_by != "recording", 'without data.hold_out_by = "recording"'),
        Rule("data.allow_overlap", not has_scored_set, no_scored_set),
        Rule("train.try_batches", is_auto_batched, 'with data.batch_seconds = "auto", which tries them'),
        Rule(
            "optim.lr_scale optim.schedule optim.warmup_steps optim.weight_decay optim.clip_norm",
            job.optim.lr == 0,
            "with optim.lr = 0",
        ),
    ]


def _decoding_rules(job: Job, family: Family, methods: set[str]) -> list[Rule]:
    """Returns the rules for [decode]. `methods` are the decoding methods that will run.

    Audio that is longer than `decode.max_seconds` is cut into pieces of at most `decode.piece_seconds`.
    """
    piece_seconds = job.decode.piece_seconds
    max_seconds = job.decode.max_seconds
    model_limit = family.most_seconds
    max_uncut_seconds = model_limit if max_seconds == "auto" else min(max_seconds, model_limit)
    beam_advice = ". Set decode.method to beam" if "beam" in family.methods else ""
    rules = [
        Rule("decode.beam", methods == {"greedy"}, f"on greedy decoding{beam_advice}"),
        Rule(
            "decode.max_seconds",
            max_seconds != "auto" and max_seconds > model_limit,
            f"above the {model_limit:g} s that the model takes",
        ),
        Rule(
            "decode.piece_seconds",
            piece_seconds != "auto" and piece_seconds > max_uncut_seconds,
            f"above the {max_uncut_seconds:g} s that are decoded whole",
        ),
    ]
    if isinstance(family, BuiltinFamily):
        biased_by = biasing_keys(job.decode)
        rules.append(Rule("decode.hotword_weight", "hotwords" not in biased_by, "without decode.hotwords"))
        rules.append(Rule("decode.lm_weight decode.word_bonus", "lm" not in biased_by, "without decode.lm"))
        rules += family.decoding_key_rules(methods)
    return rules


def _data_rules(job: Job, facts: RunFacts) -> list[Rule]:
    """Returns the rules for [data] that depend on what the manifests hold.

    A cue is a timed line of a transcript, such as a subtitle. Reading may join neighbouring cues into one utterance.
    """
    data = job.data
    no_joined_cues = not facts.joins_cues
    no_such_column = "since no manifest has such a column"
    paths = [*(corpus.path for corpus in data.corpora), *data.valid.values(), *data.test.values()]

    def is_read_from_audio_root(row: Utterance) -> bool:
        is_relative_to_root = row.root == data.audio_root and not Path(row.source).is_absolute()
        return is_relative_to_root or row.path.is_relative_to(data.audio_root or "")

    # `has_no_row` is slow, since it reads every row. So a condition calls it only if its key differs from the default.
    return [
        Rule("data.max_gap_seconds data.gap_share", no_joined_cues, "on data with no cues to join"),
        Rule(
            "data.join",
            data.join != "auto" and no_joined_cues and facts.has_no_row(lambda row: row.offset is not None),
            "on data with no timed rows",
        ),
        Rule(
            "data.find_speech",
            not data.find_speech and no_joined_cues and facts.has_no_row(lambda row: not row.target),
            "on data with no cues and no empty transcripts",
        ),
        Rule("data.audio_column", not facts.has_read_flag(ReadFlag.AUDIO_COLUMN), no_such_column),
        Rule("data.text_column", not facts.has_read_flag(ReadFlag.TEXT_COLUMN), no_such_column),
        Rule("data.encoding", all(path.suffix == ".parquet" for path in paths), "on Parquet, which is always UTF-8"),
        Rule("data.subtitles", all(path.is_file() for path in paths), "on manifests, but only on folders"),
        Rule(
            "data.allow_pipes",
            data.allow_pipes and facts.has_no_row(lambda row: row.is_command),
            "on data with no shell commands",
        ),
        Rule(
            "data.audio_root",
            data.audio_root is not None and facts.has_no_row(is_read_from_audio_root),
            "since no audio is read from there",
        ),
    ]


def _launch_rules(job: Job, launch: LaunchFacts) -> list[Rule]:
    """Returns the rules that depend on the run's length, its processes and its device."""
    interval = job.train.valid_every
    run_length = job.train.epochs if interval.unit == "epoch" else launch.steps  # in the unit of `interval`
    validations = math.ceil(run_length / interval.count) if run_length and interval.count else 0  # 0 means unknown
    warmup = job.optim.warmup_steps
    is_blended = job.checkpoint.base_weight not in ("auto", 0)
    # train.patience ends a run after that many validations without improvement, so it needs more validations than that.
    return [
        Rule(
            "train.patience",
            0 < validations <= job.train.patience,
            f"in a run of only {format_count(validations, 'validation')}",
        ),
        Rule("optim.schedule", warmup != "auto" and warmup >= launch.steps, "since the run ends within its warm-up"),
        Rule("train.stall_minutes", launch.ranks == 1, "on one process"),
        Rule("checkpoint.base_weight", is_blended and not launch.has_base, "since all trained parts begin at random"),
        Rule("train.tf32", launch.device != "cuda", "without an NVIDIA GPU"),
        Rule("checkpoint.exclude", not launch.excludes_tensors and bool(job.checkpoint.exclude), "with no frozen part"),
    ]
