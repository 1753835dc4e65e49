from pathlib import Path

from accel_asr.run_dir.layout import RunDir

RUN_FILES = [path.name for path in RunDir(Path()).reserved_paths]
