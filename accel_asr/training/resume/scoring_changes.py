"""Resuming a run that an earlier release scored. Its error rates are not ranked with later ones that may differ."""

import unicodedata
from pathlib import Path

from accel_asr import scoring
from accel_asr.checkpoint.comparable import latest_hypotheses, without_rates
from accel_asr.checkpoint.ranking import has_no_rates
from accel_asr.checkpoint.state import State
from accel_asr.inference.evaluator import language_of
from accel_asr.job import Job
from accel_asr.models.builtin import BuiltinFamily
from accel_asr.models.family import Family
from accel_asr.training.progress import TrainingProgress
from accel_asr.training.resume.state import restart_ranking
from accel_asr.training.setup.data import Data


def adopt_scoring(
    job: Job, family: Family, data: Data, progress: TrainingProgress, state: State, run: Path
) -> list[str]:
    """Fits the state to this release's scoring. Returns what to warn of."""
    if not data.valid or not (state.history or state.first_scores):
        state.scoring = scoring.VERSION
        return []
    references = (utterance.target for utterance in next(iter(data.valid.values())).utterances)
    has_words = scoring.has_words(references, job.decode.normalize)
    is_ranked_by_rate = job.checkpoint.metric in scoring.RATES

    if state.scoring == scoring.VERSION:
        # The run was ranked by another score when its older error rates were dropped.
        if is_ranked_by_rate and has_words and any(has_no_rates(validation.scores) for validation in state.history):
            return [_restart(state, f"Earlier checkpoints have no {job.checkpoint.metric.upper()} to compare.")]
        return []

    # A run that patience has ended stays so, unless that patience watched a false error rate.
    is_over = progress.is_over(state) if has_words else progress.steps_left(state) == 0
    if is_over and state.scores:
        return []  # it validates no further checkpoint, so its scores stay those of one scoring

    change = _change(job, family, data, state, run) if has_words else "references with no word give no error rate"
    state.scoring = scoring.VERSION
    if change is None:
        return []
    state.oldest_comparable_scoring = scoring.VERSION
    reason = f"An earlier release scored this run, and scoring has changed since: {change}."
    if is_ranked_by_rate:
        return [_restart(state, reason)]
    state.first_scores = without_rates(state.first_scores)
    for validation in state.history:
        validation.scores = without_rates(validation.scores)
    return [f"{reason} Its earlier error rates are ignored. The ranking by {job.checkpoint.metric} goes on."]


def _restart(state: State, reason: str) -> str:
    restart_ranking(state)
    state.first_scores = {}
    return f"{reason} So the ranking and the patience start afresh. Earlier checkpoints are left alone."


def _change(job: Job, family: Family, data: Data, state: State, run: Path) -> str | None:
    """A change since scoring 1 that can give this run other error rates, in words."""
    if isinstance(family, BuiltinFamily) and family.decodes_token_by_token:  # it can also write any character
        return "repetition loops are cut from the hypotheses"
    references = next(iter(data.valid.values())).utterances
    texts = [utterance.target for utterance in references]
    # The model writes the characters that it was trained on, and a pretrained one may write others.
    texts += [utterance.target for utterance in data.train.sample()]
    texts += [row.hypothesis for row in latest_hypotheses(run, state)]
    text = unicodedata.normalize("NFC", " ".join(texts))
    languages = {language_of(utterance, family) for utterance in references}
    if scoring.differs_from_version_1(text, languages, job.decode.normalize):
        return "the normaliser treats capitals, punctuation, tags or invisible characters in its text differently"
    return None
