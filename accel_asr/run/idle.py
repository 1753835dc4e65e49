"""Settings that are valid but do less than they say. They are not refused, since a stored job may have them."""

from collections.abc import Iterator

from accel_asr.job import Job
from accel_asr.models.family import Family
from accel_asr.models.registry import decoding

BEAM = "decode.beam has no effect on greedy decoding. Set decode.method to beam."


def idle_settings(job: Job, family: Family) -> Iterator[str]:
    best, kept = job.checkpoint.average_best, job.checkpoint.keep_best
    if 0 < kept < best:
        yield f"checkpoint.average_best is {best}, but checkpoint.keep_best leaves only {kept} to average."
    methods = {decoding(job.decode, family, validating).method for validating in (False, True)}
    if methods == {"greedy"} and "beam" in job.decode.model_dump(exclude_defaults=True):
        yield BEAM
