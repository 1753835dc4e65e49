"""Runs the command line for `python -m accel_asr` and `accelerate launch -m accel_asr`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # `python -m` puts the current folder first on the import path. That folder may be a run from someone else, whose
    # files must not be imported in place of a library. So the folder is taken off the path, unless this package itself
    # lies in it. With `safe_path` (`python -P`), Python has not added the folder in the first place.
    package_parent = Path(__file__).resolve().parent.parent
    if not sys.flags.safe_path and Path(sys.path[0]).resolve() != package_parent:
        del sys.path[0]

    from accel_asr.cli.app import main

    main()
