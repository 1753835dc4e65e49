"""Warnings about the transcripts of a job's sets, which both training and `check` give."""

from collections.abc import Iterable, Iterator, Mapping

from accel_asr import scoring
from accel_asr.data.checks.garbled import intended_text
from accel_asr.data.index.corpus import Corpus
from accel_asr.job import Job
from accel_asr.reporting.formatting import NO_WORDS

_SAMPLED_ROWS = 2000  # a wrong encoding garbles a whole file, so a sample is enough to find it


def wordless_set_warnings(job: Job, valid: Mapping[str, Corpus], test: Mapping[str, Corpus]) -> Iterator[str]:
    """Yields a warning for each validation or test set whose references are empty, or only tags and punctuation."""
    ranking_set = next(iter(valid.values()), None)  # the scores on the first validation set rank the checkpoints
    for title, sets, manifests in (("validation", valid, job.data.valid), ("test", test, job.data.test)):
        for name, corpus in sets.items():
            if scoring.has_words((utterance.target for utterance in corpus.utterances), job.decode.normalize):
                continue
            # A validation set that `data.hold_out` has split off from the training data has no manifest.
            warning = f"The {title} set ({manifests.get(name, 'held out')}) {NO_WORDS}."
            if corpus is ranking_set and job.checkpoint.metric in scoring.RATES:  # an error rate needs reference words
                warning += (
                    " No checkpoint is ranked or averaged, train.patience has no effect, and the latest checkpoint"
                    " is the result. To rank them, give a set with transcripts as the first of data.valid."
                )
            yield warning


def garbled_text_warnings(job: Job, sets: Iterable[Corpus]) -> Iterator[str]:
    """Yields a warning for each set with a transcript such as "Ã©tÃ©", which is UTF-8 read in another encoding."""
    encoding = job.data.encoding
    for corpus in sets:
        stride = len(corpus) // _SAMPLED_ROWS + 1  # at least 1, and large enough to take at most that many rows
        for utterance in corpus.utterances[::stride]:
            if intended_text(utterance.target, encoding):  # it returns None unless the text is garbled
                warning = f"{utterance.place}: the transcript looks like UTF-8 that was read in another encoding."
                if encoding != "utf-8":
                    warning += f' data.encoding = "{encoding}" applies to every file of the job, so save all in one.'
                yield f"{warning} `accel-asr check` counts such rows."
                break
