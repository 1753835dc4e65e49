"""Reads audio that has no manifest, but has its transcripts in files beside it, which are called sidecars.

There are three sorts of sidecar:

- a text file with the audio's stem, as a.txt or a.lab is for a.wav;
- subtitles with the audio's stem, such as a.srt, a.en.vtt or a.left.srt;
- LibriSpeech's chapter file, 7-1.trans.txt, which has a line for each audio file in its folder.

A chapter or a subtitle file can be given as the manifest. For a whole folder, folders.py calls `group_files`.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from accel_asr.data.manifests import tree
from accel_asr.data.manifests.fields import MAX_TRANSCRIPT_CHARACTERS, parse_channel_name, parse_row
from accel_asr.data.manifests.formats.subtitles import read_subtitles
from accel_asr.data.manifests.joining import join_cues
from accel_asr.data.manifests.reading import (
    INVALID_CHARACTER,
    RECORDING_WEIGHT,
    ManifestOptions,
    Origin,
    Part,
    ReadContext,
    Row,
    make_parts,
    open_text,
)
from accel_asr.data.utterance import NO_AUDIO, NO_TEXT, UNREADABLE, DataError, Fault, Utterance

_CHAPTER_SUFFIX = ".trans.txt"
_DOCUMENTATION_NAME = re.compile(r"readme|licen[sc]e|copying|notice", re.IGNORECASE)
# The stem of subtitles that names a language or a channel, such as "a.en" or "a.left". Group 1 is the audio's stem.
_TAGGED_STEM = re.compile(r"(.+)\.([a-z]{2,3}([-_]\w+)?|left|right|ch\d{1,3})", re.IGNORECASE)
_TIMIT_SAMPLE_RANGE = re.compile(r"^\d+ \d+ ")  # TIMIT's transcripts start with their first and last sample.


class FileGroup(NamedTuple):
    """The names of the audio files and the sidecars that belong together in one folder. Either list may be empty."""

    folder: Path
    audio: list[str]
    transcripts: list[str]


def try_read_chapter(path: Path, context: ReadContext) -> Iterator[Part] | None:
    """Returns the parts of a LibriSpeech chapter, or None if the file is not named like one."""
    if not path.name.lower().endswith(_CHAPTER_SUFFIX):
        return None
    chapter_id = path.name.partition(".")[0]
    names = [child.name for child in tree.list_children(path.parent) if child.name.startswith(chapter_id)]
    return make_parts(group_files(path.parent, names), partial(parse_group, path.parent, context.options))


def try_read_subtitles(path: Path, context: ReadContext) -> Iterator[Part] | None:
    """Returns the parts of the recording that a subtitle file belongs to, or None if the file has another suffix."""
    if not is_subtitle_file(path.name):
        return None
    context.stamp_joining_options()  # The cached index of these rows depends on how subtitles are joined.
    children = tree.list_children(path.parent)
    names = [child.name for child in children if child == path or child.suffix.lower() in tree.AUDIO_SUFFIXES]
    groups = (group for group in group_files(path.parent, names) if group.transcripts)
    return make_parts(groups, partial(parse_group, path.parent, context.options))


def is_subtitle_file(name: str) -> bool:
    return name.lower().endswith(tree.SUBTITLE_SUFFIXES)


def group_files(folder: Path, file_names: list[str], is_leaf_folder: bool = True) -> Iterable[FileGroup]:
    """Groups a folder's audio files with their sidecars. `is_leaf_folder` says that the folder has no subfolders."""
    audio = [name for name in file_names if name.lower().endswith(tree.AUDIO_SUFFIXES)]
    transcripts = [name for name in file_names if name.lower().endswith(tree.TRANSCRIPT_SUFFIXES)]
    chapters = [name for name in transcripts if name.lower().endswith(_CHAPTER_SUFFIX)]
    if chapters:
        return [FileGroup(folder, audio, chapters)]
    if not audio and not is_leaf_folder:  # Text files in such a folder describe the corpus, and are no transcripts.
        return []

    groups: dict[str, FileGroup] = {}  # by the audio's stem
    audio_stems = {name: name.rpartition(".")[0] for name in audio}
    for name, stem in audio_stems.items():
        if stem not in groups:
            groups[stem] = FileGroup(folder, [], [])
        groups[stem].audio.append(name)
    for name in transcripts:
        stem = name.rpartition(".")[0]
        stem = audio_stems.get(stem, stem)  # a.wav.txt goes with a.wav.
        if stem not in groups and is_subtitle_file(name):
            tagged = _TAGGED_STEM.fullmatch(stem)
            if tagged:
                stem = audio_stems.get(tagged[1], tagged[1])
        if stem in groups:
            groups[stem].transcripts.append(name)
        elif not _DOCUMENTATION_NAME.match(name):
            groups[stem] = FileGroup(folder, [], [name])
    return groups.values()


def weigh_group(group: FileGroup) -> int:
    """Returns how many rows the group counts as in a part, the chunk of rows that a worker process parses at once."""
    return RECORDING_WEIGHT if any(map(is_subtitle_file, group.transcripts)) else 1


def parse_group(top: Path, options: ManifestOptions, group: FileGroup) -> Iterator[Row]:
    """Yields the utterances and the faults of one group. `top` is the folder that was given as the manifest."""
    folder, audio, transcripts = group
    subtitle_files = list(filter(is_subtitle_file, transcripts))
    try:
        if transcripts and transcripts[0].lower().endswith(_CHAPTER_SUFFIX):
            yield from _parse_chapters(group, options)
        elif not audio:
            yield Fault(folder / transcripts[0], 0, "no audio has this name.", NO_AUDIO)
        elif not transcripts:
            for name in audio:
                yield Fault(folder / name, 0, "no .txt, .lab, .srt or .vtt file has this name.", NO_TEXT)
        elif subtitle_files:  # They are preferred to any plain text beside them.
            yield from _parse_subtitled_audio(top, FileGroup(folder, audio, subtitle_files), options)
        else:
            yield _parse_audio_with_text(top, group, options)
    except DataError as error:
        yield error.fault


def _parse_subtitled_audio(top: Path, group: FileGroup, options: ManifestOptions) -> Iterator[Row]:
    """Yields the utterances that are made by joining a recording's subtitles. Each channel may have its own file."""
    folder, audio, subtitle_files = group
    if len(audio) > 1:
        message = f"it could belong to {audio[0]} or to {audio[1]}. Keep one."
        raise DataError(Fault(folder / subtitle_files[0], 0, message))
    source = (folder / audio[0]).relative_to(top).as_posix()

    rows_by_channel: dict[int | None, list[Utterance]] = {}
    for name in subtitle_files:
        path = folder / name
        channel = _find_channel_in_name(name, audio[0])
        subtitles = read_subtitles(path, options)
        yield from subtitles.untimed
        rows = [
            Utterance(
                key=f"{name}@{cue.start:g}",
                source=source,
                target=cue.text,
                root=top,
                offset=cue.start,
                duration=round(cue.end - cue.start, 6),
                channel=channel,
                manifest=path,
                line=cue.line,
                marks=cue.marks,
            )
            for cue in subtitles.cues
        ]
        if not rows:
            yield Fault(path, 0, "this holds no cue.", NO_TEXT)
            continue
        # A second file for a channel, such as a.vtt beside a.srt, is fine if it has the same text. The first is used.
        first_rows = rows_by_channel.setdefault(channel, rows)
        if [row.target for row in first_rows] != [row.target for row in rows]:
            raise DataError(Fault(first_rows[0].manifest, 0, f"{name} beside it holds other subtitles. Keep one."))
    for rows in rows_by_channel.values():
        yield from join_cues(rows, options.joining)


def _find_channel_in_name(subtitle_name: str, audio_name: str) -> int | None:
    """Returns the channel that subtitles such as a.left.srt name just before their suffix, if any."""
    audio_stem = audio_name.rpartition(".")[0]
    tags_and_suffix = subtitle_name[len(audio_stem) :]  # such as ".left.srt", or ".srt", whose tag is ""
    return parse_channel_name(tags_and_suffix.split(".")[-2])


def _parse_audio_with_text(top: Path, group: FileGroup, options: ManifestOptions) -> Row:
    """Returns the utterance of one audio file and its plain transcript."""
    folder, audio, text_files = group
    texts = {_read_transcript(folder / name, options) for name in text_files}
    if len(texts) > 1:
        return Fault(folder / text_files[0], 0, f"{text_files[1]} beside it holds another transcript. Keep one.")
    if len(audio) > 1:
        return Fault(folder / text_files[0], 0, f"it could be the transcript of {audio[0]} or of {audio[1]}. Keep one.")
    path = (folder / audio[0]).relative_to(top)
    # The "./" keeps `parse_row` from expanding a name that starts with "~" or "$data_root". It is taken off afterwards.
    values = {"key": path.with_suffix("").as_posix(), "source": f"./{path}", "target": texts.pop()}
    row = parse_row(values, Origin(top, top, options), 0)
    if isinstance(row, Fault):
        return replace(row, file=folder / text_files[0])
    return replace(row, source=str(path))


def _read_transcript(path: Path, options: ManifestOptions) -> str:
    """Returns the text of a .txt or .lab file, with each run of whitespace made one space."""
    with open_text(path, options, fault_kind=UNREADABLE) as file:
        text = file.read(MAX_TRANSCRIPT_CHARACTERS + 1)
    invalid = INVALID_CHARACTER.search(text)
    if invalid:
        line = text.count("\n", 0, invalid.start()) + 1
        raise DataError(Fault(path, line, options.wrong_encoding_message))
    if len(text) > MAX_TRANSCRIPT_CHARACTERS:
        raise DataError(Fault(path, 0, f"the transcript is over {MAX_TRANSCRIPT_CHARACTERS:,} characters long."))
    if text[:1].isdigit() and _is_timit_transcript(path):
        text = _TIMIT_SAMPLE_RANGE.sub("", text)
    return " ".join(text.split())


def _is_timit_transcript(path: Path) -> bool:
    """Returns whether the transcript has a .phn file of phones beside it, as those of the TIMIT corpus do."""
    return path.with_suffix(".PHN" if path.suffix.isupper() else ".phn").exists()


def _parse_chapters(group: FileGroup, options: ManifestOptions) -> Iterator[Row]:
    """Yields the rows of a LibriSpeech folder. Each line of a chapter file is an audio file's stem and its text."""
    folder, audio, chapters = group
    audio_by_key = {name.rpartition(".")[0]: name for name in audio}
    transcribed_keys = set()
    context = ReadContext(options)
    for chapter in chapters:
        origin = Origin(folder / chapter, folder, options)
        for number, line in context.read_lines(folder / chapter):
            key, *rest = line.split(maxsplit=1)
            transcribed_keys.add(key)
            values = {
                "key": key,
                "source": audio_by_key.get(key, f"{key}.flac"),
                "target": rest[0] if rest else "",
                "speaker": key.partition("-")[0],  # A key is speaker-chapter-utterance.
            }
            yield parse_row(values, origin, number)
    yield from context.faults
    for key in sorted(audio_by_key.keys() - transcribed_keys):
        yield Fault(folder / audio_by_key[key], 0, f"it is not in {chapters[0]}.", NO_TEXT)
