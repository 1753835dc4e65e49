"""Adapts a run that an earlier release scored, so that old and new error rates are never ranked together.

`scoring.VERSION` names the way in which text is normalised and scored, and each checkpoint records the version that
made its scores. The ranking orders the checkpoints by their scores on the first validation set, and decides which are
kept and averaged. Restarting the ranking forgets the validations so far. That is done only if the differences between
the versions can affect this run.

In the state, `history` holds the run's validations, `scores` those of the current step, and `first_scores` those of the
model before the first step. "Rates" are the error rates: WER, CER and MER.
"""

import unicodedata

from accel_asr import scoring
from accel_asr.checkpoint.comparable import latest_hypotheses, without_rates
from accel_asr.checkpoint.ranking import has_no_rates
from accel_asr.checkpoint.state import State
from accel_asr.inference.evaluator import language_of
from accel_asr.models.builtin import BuiltinFamily
from accel_asr.models.family import Family
from accel_asr.run_dir.layout import RunDir
from accel_asr.training.resume.data_changes import restart_ranking
from accel_asr.training.setup.data import RunData
from accel_asr.training.setup.plan import RunPlan


def apply_scoring_changes(plan: RunPlan, family: Family, data: RunData, state: State, old_run: RunDir) -> list[str]:
    """Updates the state for this release's scoring, and returns warnings. `old_run` is the checkpoint's run."""
    if data.ranking_set is None or not (state.history or state.first_scores):  # there are no old scores to rank
        state.scoring = scoring.VERSION
        return []
    metric = plan.job.checkpoint.metric
    normalizer = plan.job.decode.normalize
    has_words = scoring.has_words((utterance.target for utterance in data.ranking_set.utterances), normalizer)

    if state.scoring == scoring.VERSION:  # `state.scoring` is the version that made the checkpoint's scores
        # Only one case is left to handle. An earlier resume dropped the old error rates while the loss ranked the run,
        # and this resume sets `checkpoint.metric` to an error rate. The old validations then cannot be ranked.
        lacks_rates = any(has_no_rates(validation.scores) for validation in state.history)
        if metric in scoring.RATES and has_words and lacks_rates:
            return [_restart(state, f"Earlier checkpoints have no {metric.upper()} to compare.")]
        return []

    # A run that has ended validates nothing more, so old and new scores cannot mix. If the references have no words,
    # only the last step counts as an end: early stopping then watched an error rate that was meaningless.
    has_ended = plan.progress.is_over(state) if has_words else plan.progress.steps_left(state) == 0
    if has_ended and state.scores:  # without scores, its last validation is still to come
        return []

    if has_words:
        change = _find_relevant_change(normalizer, family, data, state, old_run)
    else:
        change = "references with no word give no error rate"
    state.scoring = scoring.VERSION
    if change is None:  # both versions give this run the same scores, so the old ones stay in the ranking
        return []

    state.oldest_comparable_scoring = scoring.VERSION  # the error rates in older checkpoints are ignored from now on
    reason = f"An earlier release scored this run, and scoring has changed since: {change}."
    if metric in scoring.RATES:
        return [_restart(state, reason)]
    state.first_scores = without_rates(state.first_scores)
    for validation in state.history:
        validation.scores = without_rates(validation.scores)
    return [f"{reason} Its earlier error rates are ignored. The ranking by {metric} goes on."]


def _restart(state: State, reason: str) -> str:
    """Restarts the ranking, and returns the warning."""
    restart_ranking(state)
    state.first_scores = {}
    return f"{reason} So the ranking and the patience start afresh. Earlier checkpoints are left alone."


def _find_relevant_change(normalizer: str, family: Family, data: RunData, state: State, old_run: RunDir) -> str | None:
    """Describes a change since scoring version 1 that can give this run other error rates, or returns None."""
    if isinstance(family, BuiltinFamily) and family.decodes_token_by_token:
        # Such a model can repeat a phrase up to its length limit. Version 1 scored that whole loop.
        return "repetition loops are cut from the hypotheses"
    assert data.ranking_set is not None
    references = data.ranking_set.utterances
    texts = [utterance.target for utterance in references]
    # Hypotheses are normalised too. They can hold any character of the training text. A pretrained model can also
    # write other characters, so its latest hypotheses are looked at as well.
    texts += [utterance.target for utterance in data.train.sample()]
    texts += [row.hypothesis for row in latest_hypotheses(old_run, state)]
    all_text = unicodedata.normalize("NFC", " ".join(texts))
    languages = {language_of(utterance, family) for utterance in references}
    if scoring.differs_from_version_1(all_text, languages, normalizer):
        return "the normaliser treats capitals, punctuation, tags or invisible characters in its text differently"
    return None
