"""`accel_asr`, where the second rank's device reports no free memory."""

import os

from accel_asr.cli import app as cli
from accel_asr.engine import memory

if os.environ["RANK"] == "1":
    memory.free_bytes = lambda device: 0
cli.main()
