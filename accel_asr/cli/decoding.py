"""What the commands that run a trained model have in common."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from accel_asr.cli.streams import stdout_to_stderr
from accel_asr.utils.terminal import show

if TYPE_CHECKING:
    from accel_asr.engine.ranks import Ranks


@contextmanager
def decoding_process(overrides: Sequence[str]) -> Iterator["Ranks"]:
    """Joins the ranks, and keeps standard output free for the command's result."""
    with stdout_to_stderr():
        from accel_asr.inference.recognizer import decoding_ranks

        with closing(decoding_ranks(overrides)) as ranks:
            yield ranks


def show_result(result: Any, lines: Iterable[str], as_json: bool) -> None:
    """Prints a command's result, which is a dataclass, as JSON or as these lines."""
    if as_json:
        print(json.dumps(asdict(result), default=str))
    else:
        show("\n".join(lines))
