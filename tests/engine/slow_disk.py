"""`accel_asr`, on a disk that takes eight seconds for each checkpoint."""

import time

from accel_asr.checkpoint import saver
from accel_asr.cli import app as cli


def write_slowly(*arguments, write=saver.write_checkpoint):
    write(*arguments)
    time.sleep(8)


saver.write_checkpoint = write_slowly
cli.main()
