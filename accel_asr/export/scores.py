"""Finds the scores for an export's model card in the metrics of the run that the weights come from.

A checkpoint's `weight_steps` are the training steps that its weights come from: one step, or several for an average.
"""

from accel_asr.checkpoint.folder import Checkpoint
from accel_asr.run_dir.metrics import MetricsLine, find_base_line, read_metrics


def find_scores(checkpoint: Checkpoint) -> list[MetricsLine]:
    """Returns the "valid" and "test" lines that score exactly these weights, which may be an average.

    They are preceded by the scores of the model before training, at step 0, if those were measured in the same way.
    """
    lines = read_metrics(checkpoint.run) if checkpoint.run else []
    return _find_validation_scores(checkpoint, lines) + _find_test_scores(checkpoint, lines)


def _find_validation_scores(checkpoint: Checkpoint, lines: list[MetricsLine]) -> list[MetricsLine]:
    state = checkpoint.state
    validations = [line for line in lines if line["event"] == "valid"]
    scores = []
    before_training = [line for line in validations if line["step"] == 0]
    # The lines of step 0 are out of date if a resume has changed the validation data or the scoring. Such a resume
    # drops or replaces `state.first_scores`, the checkpoint's own copy of the scores before training. So the lines are
    # shown only if they still hold the values of that copy. (`<=` tests for a subset.)
    if before_training and state.first_scores and state.first_scores.items() <= before_training[0].items():
        scores += before_training
    if state.validations:  # an average carries its own scores
        scores += [{**fields, "event": "valid", "step": state.step} for fields in state.validations]
    else:
        # An average has several `weight_steps`, so no single step's line matches it.
        scores += [line for line in validations if [line["step"]] == state.weight_steps]
    return scores


def _find_test_scores(checkpoint: Checkpoint, lines: list[MetricsLine]) -> list[MetricsLine]:
    scores = []
    for line in lines:
        if line["event"] != "test" or line.get("steps") != checkpoint.state.weight_steps:
            continue
        base_line = find_base_line(line, lines)  # the same test set, scored before training
        if base_line is not None:
            scores.append({**base_line, "event": "test"})
        scores.append(line)
    return scores
