"""The job, which is the TOML file that describes one training run: its schema, its parsing, and how two differ."""

from accel_asr.job.schema import (
    AugmentSection,
    CheckpointSection,
    DataSection,
    DecodeSection,
    Job,
    LogSection,
    ModelSection,
    OptimSection,
    Section,
    TrainSection,
)
from accel_asr.job.values import JobPath

__all__ = [
    "AugmentSection",
    "CheckpointSection",
    "DataSection",
    "DecodeSection",
    "Job",
    "JobPath",
    "LogSection",
    "ModelSection",
    "OptimSection",
    "Section",
    "TrainSection",
]
