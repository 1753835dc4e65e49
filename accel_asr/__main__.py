import sys
from pathlib import Path

if __name__ == "__main__":
    # `python -m` imports from the current folder first. That may be a run from someone else.
    if not sys.flags.safe_path and Path(sys.path[0]).resolve() != Path(__file__).resolve().parent.parent:
        del sys.path[0]

    from accel_asr.cli.app import main

    main()
