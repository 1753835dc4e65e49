"""Finds audio that needs no transcript, for `label` and for augmentation: in files, folders and manifests."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from accel_asr.data.audio.lengths import find_lengths
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.index.manifest_index import Index
from accel_asr.data.index.rows import Rows
from accel_asr.data.manifests import tree
from accel_asr.data.utterance import Fault, Utterance
from accel_asr.errors import UserError
from accel_asr.job.values import absolute

Recording = tuple[Utterance, float]  # with its length in seconds


@dataclass
class Recordings:
    """The audio that was found."""

    readable: list[Recording] = field(default_factory=list)
    unusable: list[str] = field(default_factory=list)  # a message for each file or row that cannot be read
    index_folders: set[Path] = field(default_factory=set)  # caches, out of which audio must be copied


def find_recordings(
    paths: Sequence[Path], open_manifest: Callable[[Path], Index], run_once: Callable[..., Any] = operator.call
) -> Recordings:
    """Returns the recordings in the order of the paths. One that is named twice counts once.

    `run_once` calls the function that it is given. With `Ranks.on_main`, only one rank measures the files.
    """
    found = Recordings()
    for path in paths:
        files = run_once(partial(_measure_audio_files, path))
        if files is not None:
            found.readable += files.readable
            found.unusable += files.unusable
            continue
        rows = Rows([open_manifest(path)])
        found.readable += Corpus.of(rows)
        found.unusable += [str(fault) for index in rows.indexes for fault, _ in index.faults()]
        found.index_folders |= {index.folder for index in rows.indexes}
    distinct: dict[object, Recording] = {}
    for utterance, seconds in found.readable:
        place = (utterance.path.resolve(), utterance.span, utterance.offset or 0.0, utterance.channel, seconds)
        distinct.setdefault(place, (utterance, seconds))
    found.readable = list(distinct.values())
    return found


def refuse_missing_audio(paths: Sequence[Path]) -> None:
    """Raises for a mistyped audio file, before the model is loaded."""
    for path in paths:
        if _is_audio(path) and not path.exists():
            raise UserError(f"{path} does not exist.")


def _is_audio(path: Path) -> bool:
    return path.name.lower().endswith(tree.AUDIO_SUFFIXES) and not path.is_dir()


def _measure_audio_files(path: Path) -> Recordings | None:
    """Returns the file itself, or the audio below a folder. Returns None if the path is to be read as a manifest."""
    if _is_audio(path):
        files = [path]
    elif path.is_dir() and not any(child.name.lower() in tree.FOLDER_MANIFESTS for child in tree.list_children(path)):
        files = list(tree.find_audio_files(path))
        if not files and not any(map(tree.has_manifest_name, tree.list_children(path))):
            raise UserError(f"{path} holds no audio files.")
    else:
        files = []
    if not files:
        return None

    found = Recordings()
    utterances = [Utterance(key=str(file), source=str(absolute(file))) for file in files]
    for utterance, measured in zip(utterances, find_lengths(utterances, trust=False, limit=False), strict=True):
        if isinstance(measured, Fault):
            found.unusable.append(str(measured))
        else:
            found.readable.append((utterance, measured.seconds))
    return found
