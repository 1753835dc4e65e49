"""Chooses the utterances that an export is run on: those of `--valid`, or of the run's first validation set."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from accel_asr.data.audio import audio_io
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.index.indexer import Indexer
from accel_asr.data.index.rows import Rows
from accel_asr.data.sampling.selection import read_validation_rows
from accel_asr.engine.ranks import Ranks
from accel_asr.errors import UserError
from accel_asr.inference.evaluator import language_of
from accel_asr.inference.loading import ResolvedModel
from accel_asr.inference.recognizer import safe_data_settings
from accel_asr.job.changes import with_moved_paths
from accel_asr.job.values import absolute
from accel_asr.utils.seeding import Stream, generator
from accel_asr.utils.terminal import show_warning

_MAX_TOTAL_SECONDS = 1800.0
_MAX_CLIP_SECONDS = 30.0  # we would cut longer audio at its pauses, and a runtime does not


@dataclass(frozen=True)
class ValidationSample:
    """Some utterances of one set, in a random order that is the same each time."""

    corpus: Corpus
    waves: list[audio_io.Wave]
    languages: list[str | None]
    set_size: int  # the number of utterances in the whole set


def draw_sample(
    model: ResolvedModel,
    manifest: Path | None,
    override_keys: Collection[str],
    ranks: Ranks,
    count: int,
    max_seconds: float,
) -> ValidationSample | None:
    """Returns up to `count` utterances, or None without validation data. If a run's own are gone, it only warns.

    `max_seconds` is the longest audio that the runtime takes. All ranks call this together.
    """
    max_seconds = min(max_seconds, model.family.most_seconds, _MAX_CLIP_SECONDS)
    if manifest is not None:
        settings = safe_data_settings(model.job.data, manifest, override_keys)
        rows = Indexer(ranks, settings).scored_rows(absolute(manifest))
        return ranks.on_main(partial(_draw, model, rows, count, max_seconds))
    try:
        own_rows = _read_own_validation_rows(model, override_keys, ranks)
        return None if own_rows is None else ranks.on_main(partial(_draw, model, own_rows, count, max_seconds))
    except UserError as error:
        if ranks.is_main:
            show_warning(f"The run's validation set cannot be used. {error}")
        return None


def _read_own_validation_rows(model: ResolvedModel, override_keys: Collection[str], ranks: Ranks) -> Rows | None:
    settings = model.job.data
    if model.checkpoint is None or not (settings.valid or settings.hold_out):
        return None
    if model.checkpoint.run is not None:
        settings = with_moved_paths(settings, model.job.output_dir, model.checkpoint.run.path)
    settings = settings.model_copy(update={"valid": dict(list(settings.valid.items())[:1])})
    settings = safe_data_settings(settings, settings.corpora[0].path, override_keys)
    (rows,) = read_validation_rows(settings, Indexer(ranks, settings)).values()
    return rows


def _draw(model: ResolvedModel, rows: Rows, count: int, max_seconds: float) -> ValidationSample:
    seconds = rows.column("seconds")
    order = generator(0, Stream.VALIDATE).permutation(np.flatnonzero(seconds <= max_seconds))[:count]
    if not len(order):
        raise UserError(f"An export is run on utterances of up to {max_seconds:g} s, and the validation set has none.")
    costs = seconds[order].clip(min=model.family.least_decoded_seconds(model.job.decode))
    chosen = order[np.cumsum(costs) <= _MAX_TOTAL_SECONDS]
    waves = {}
    for row in chosen.tolist():
        try:
            waves[row] = audio_io.load(rows[row], model.family.sample_rate)
        except audio_io.AudioError as error:
            show_warning(f"The export is not run on this utterance. {error}")
    if not waves:
        raise UserError("None of the validation audio could be read.")
    utterances = [rows[row] for row in waves]
    languages = [language_of(utterance, model.family) for utterance in utterances]
    return ValidationSample(Corpus(utterances, seconds[list(waves)]), list(waves.values()), languages, len(rows))
