"""Model families, and what a user needs to write one."""

from accel_asr.data.sampling.selection import Problem
from accel_asr.models.family import Family, Output

__all__ = ["Family", "Output", "Problem"]
