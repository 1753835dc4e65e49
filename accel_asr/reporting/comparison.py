"""Compares a run's model with its base, which is the model before the first step, for the terminal and the card.

A checkpoint's `weight_steps` are the training steps that its weights come from: one step, or several for an average.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from accel_asr.checkpoint.folder import Checkpoint
from accel_asr.checkpoint.state import State
from accel_asr.reporting.formatting import format_score
from accel_asr.run_dir.metrics import MetricsLine, find_base_line, read_metrics

# The base has a style if this share of its hypotheses show it. A model has dropped the style if it shows it less than
# half as often as the base.
_MIN_STYLE_SHARE = 0.5
_STYLES = {"cased": "capitals", "punctuated": "punctuation"}  # by their fields in a metrics line


class ScoredSet(NamedTuple):
    """The metrics lines of one set. Their event is "valid" or "test"."""

    before: MetricsLine | None  # the base's, if it was scored in the same way
    after: MetricsLine


def find_scores(checkpoint: Checkpoint) -> list[ScoredSet]:
    """Returns the sets on which exactly these weights were scored: the validation sets, and then the test sets."""
    lines = read_metrics(checkpoint.run) if checkpoint.run else []
    return [*_find_validation_scores(checkpoint.state, lines), *_find_test_scores(checkpoint.state, lines)]


def scores_these_weights(test_line: MetricsLine, state: State) -> bool:
    return test_line.get("steps") == state.weight_steps and test_line.get("base_weight", 0) == state.base_weight


def _find_validation_scores(state: State, lines: list[MetricsLine]) -> Iterator[ScoredSet]:
    validations = [line for line in lines if line["event"] == "valid"]
    before = [line for line in validations if line["step"] == 0]
    # The lines of step 0 are out of date if a resume has changed the validation data or the scoring. Such a resume
    # drops or replaces `state.first_scores`, the checkpoint's own copy of the scores before training. So the lines are
    # used only if they still hold the values of that copy. (`<=` tests for a subset.)
    if not (before and state.first_scores and state.first_scores.items() <= before[0].items()):
        before = []
    trials = state.blend.trials if state.blend else []
    before += [{**trial, "event": "valid", "step": 0} for trial in trials if trial["base_weight"] == 1]
    if state.validations:  # an average carries its own scores
        after = [{**fields, "event": "valid", "step": state.step} for fields in state.validations]
    else:
        # An average has several `weight_steps`, so no single step's line matches it.
        after = [line for line in validations if [line["step"]] == state.weight_steps and not state.base_weight]
    for line in after:
        yield ScoredSet(next((base_line for base_line in before if base_line["set"] == line["set"]), None), line)


def _find_test_scores(state: State, lines: list[MetricsLine]) -> Iterator[ScoredSet]:
    latest = {line["set"]: line for line in lines if line["event"] == "test" and scores_these_weights(line, state)}
    for line in latest.values():
        base_line = find_base_line(line, lines)
        yield ScoredSet(base_line and {**base_line, "event": "test"}, line)


def describe_dropped_style(scored_sets: Sequence[ScoredSet]) -> list[str]:
    """Returns a sentence if the model no longer writes its base's capitals or punctuation, and otherwise none."""
    dropped = []
    for field, style in _STYLES.items():
        shares = [(before.get(field, 0), after.get(field, 1)) for before, after in scored_sets if before]
        if any(share >= _MIN_STYLE_SHARE and new_share < share / 2 for share, new_share in shares):
            dropped.append(style)
    if not dropped:
        return []
    styles = " and ".join(dropped)
    return [f"The base wrote {styles}, and this model mostly does not. To keep that style, use it in your transcripts."]


def describe_blend(state: State, metric: str) -> list[str]:
    """Returns sentences on the base's share in an average, or none if no blend was asked for."""
    blend = state.blend
    if blend is None:
        return []
    how = "chosen on the validation data" if blend.requested == "auto" else "as requested"
    sentences = [f"The base's weight in the blend is {blend.weight:g}, {how}."]
    if state.averaged != blend.considered:
        sentences.append(f"It blends step {state.step} alone, which validated better than the average.")
    plain = next((trial for trial in blend.trials if trial["base_weight"] == 0), None)
    if blend.weight > 0 and plain and plain.get(metric) is not None:
        sentences.append(f"Without the base, it validates at {format_score(metric, plain[metric])}.")
    return sentences


def compare_with_base(checkpoint: Checkpoint, metric: str, name: str) -> Iterator[str]:
    """Yields the sentences that close a run: the blend, each set's score beside the base's, and any dropped style.

    `name` is what they call the model, such as "the result".
    """
    state = checkpoint.state
    scored_sets = find_scores(checkpoint)
    if state.blend:
        yield from describe_blend(state, metric)
        if state.blend.requested == "auto" and state.blend.weight > 0:
            yield "If it is only for speech like yours, give this run to `average-best` with `--base-weight 0`."
    validated = [scored for scored in scored_sets if scored.after["event"] == "valid"]
    # The state's own scores hold even where a resume has outdated the metrics lines.
    base_scores = state.base_scores
    if state.scores.get(metric) is not None:
        if base_scores.get(metric) is None:
            yield f"It validates at {format_score(metric, state.scores[metric])}."
        else:
            yield _describe_change("Validation", metric, base_scores, state.scores, name)
    for before, after in scored_sets[min(len(validated), 1) :]:
        if before and before.get(metric) is not None and after.get(metric) is not None:
            yield _describe_change(_name_set(after), metric, before, after, name)
    yield from describe_dropped_style(scored_sets)


def _name_set(line: MetricsLine) -> str:
    if line["event"] == "valid":
        return f"The validation set {line['set']}"
    return "The test" if line["set"] == "test" else f"The test set {line['set']}"


def _describe_change(title: str, metric: str, before: MetricsLine, after: MetricsLine, name: str) -> str:
    first_score = format_score(metric, before[metric])
    return f"{title} went from {first_score} at the start to {format_score(metric, after[metric])} in {name}."
