"""Audio with its transcripts beside it: text or subtitles of the same name, or LibriSpeech's `.trans.txt`."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from accel_asr.data.manifests import cues
from accel_asr.data.manifests.fields import MAX_TRANSCRIPT_CHARACTERS, named_channel, row_of
from accel_asr.data.manifests.reading import NOT_TEXT, RECORDING_ROWS, ManifestOptions, Origin, Reading, Row, open_text
from accel_asr.data.manifests.subtitles import read_subtitles
from accel_asr.data.manifests.tree import AUDIO_SUFFIXES, SUBTITLE_SUFFIXES, TEXT_SUFFIXES
from accel_asr.data.utterance import NO_AUDIO, NO_TEXT, UNREADABLE, DataError, Fault, Utterance

CHAPTER = ".trans.txt"

_NOTES = re.compile(r"readme|licen[sc]e|copying|notice", re.IGNORECASE)
_TRACK = re.compile(r"(.+)\.([a-z]{2,3}([-_]\w+)?|left|right|ch\d{1,3})", re.IGNORECASE)
_TIMIT_TIMES = re.compile(r"^\d+ \d+ ")

Group = tuple[Path, list[str], list[str]]  # a folder, and the audio and the transcripts in it that belong together


def groups(folder: Path, files: list[str], is_innermost: bool = True) -> Iterator[Group]:
    audio = [name for name in files if name.lower().endswith(AUDIO_SUFFIXES)]
    texts = [name for name in files if name.lower().endswith(TEXT_SUFFIXES)]
    if chapters := [name for name in texts if name.lower().endswith(CHAPTER)]:
        yield folder, audio, chapters
    elif audio or is_innermost:  # further out, text files describe the corpus
        stems: dict[str, Group] = {}
        for name in audio:
            stems.setdefault(name.rpartition(".")[0], (folder, [], []))[1].append(name)
        owners = {name: stem for stem, group in stems.items() for name in group[1]}  # a.wav.txt goes with a.wav
        for name in texts:
            stem = owners.get(name.rpartition(".")[0], name.rpartition(".")[0])
            if stem not in stems and _is_subtitles(name) and (track := _TRACK.fullmatch(stem)):  # a.en.srt
                stem = owners.get(track[1], track[1])
            if stem in stems or not _NOTES.match(name):
                stems.setdefault(stem, (folder, [], []))[2].append(name)
        yield from stems.values()


def weight(group: Group) -> int:
    """How many rows it counts for in a part."""
    return RECORDING_ROWS if any(map(_is_subtitles, group[2])) else 1


def rows(top: Path, options: ManifestOptions, group: Group) -> Iterator[Row]:
    folder, audio, texts = group
    try:
        if texts and texts[0].lower().endswith(CHAPTER):
            yield from _chapter_rows(folder, audio, texts, options)
        elif not audio:
            yield Fault(folder / texts[0], 0, "no audio has this name.", NO_AUDIO)
        elif not texts:
            yield from (
                Fault(folder / name, 0, "no .txt, .lab, .srt or .vtt file has this name.", NO_TEXT) for name in audio
            )
        elif timed := list(filter(_is_subtitles, texts)):
            yield from _subtitled(top, (folder, audio, timed), options)
        else:
            yield _pair(top, group, options)
    except DataError as error:
        yield error.fault


def _is_subtitles(name: str) -> bool:
    return name.lower().endswith(SUBTITLE_SUFFIXES)


def _channel(name: str, audio: str) -> int | None:
    return named_channel(name[len(audio.rpartition(".")[0]) :].split(".")[-2])


def _subtitled(top: Path, group: Group, options: ManifestOptions) -> Iterator[Row]:
    folder, audio, names = group
    if len(audio) > 1:
        raise DataError(Fault(folder / names[0], 0, f"it could belong to {audio[0]} or to {audio[1]}. Keep one."))
    source, tracks = (folder / audio[0]).relative_to(top).as_posix(), dict[int | None, list[Utterance]]()
    for name in names:
        channel, rows = _channel(name, audio[0]), []
        subtitles = read_subtitles(folder / name, options)
        yield from subtitles.untimed
        for cue in subtitles.cues:
            row = Utterance(
                key=f"{name}@{cue.start:g}",
                source=source,
                target=cue.text,
                root=top,
                offset=cue.start,
                duration=round(cue.end - cue.start, 6),
                channel=channel,
                manifest=folder / name,
                line=cue.line,
                marks=cue.marks,
            )
            rows.append(row)
        if not rows:
            yield Fault(folder / name, 0, "this holds no cue.", NO_TEXT)
        elif [one.target for one in tracks.setdefault(channel, rows)] != [one.target for one in rows]:
            raise DataError(Fault(tracks[channel][0].manifest, 0, f"{name} beside it holds other subtitles. Keep one."))
    for rows in tracks.values():
        yield from cues.joined(rows, options.joining)


def _pair(top: Path, group: Group, options: ManifestOptions) -> Row:
    folder, audio, texts = group
    transcripts = {_transcript(folder / name, options) for name in texts}
    if len(transcripts) > 1:
        return Fault(folder / texts[0], 0, f"{texts[1]} beside it holds another transcript. Keep one.")
    if len(audio) > 1:
        return Fault(folder / texts[0], 0, f"it could be the transcript of {audio[0]} or of {audio[1]}. Keep one.")
    path = (folder / audio[0]).relative_to(top)
    values = {"key": path.with_suffix("").as_posix(), "source": f"./{path}", "target": transcripts.pop()}
    row = row_of(values, Origin(top, top, options), 0)
    return replace(row, file=folder / texts[0]) if isinstance(row, Fault) else replace(row, source=str(path))


def _transcript(path: Path, options: ManifestOptions) -> str:
    with open_text(path, options, UNREADABLE) as file:
        text = file.read(MAX_TRANSCRIPT_CHARACTERS + 1)
    if bad := NOT_TEXT.search(text):
        raise DataError(Fault(path, text.count("\n", 0, bad.start()) + 1, options.wrong_encoding))
    if len(text) > MAX_TRANSCRIPT_CHARACTERS:
        raise DataError(Fault(path, 0, f"the transcript is over {MAX_TRANSCRIPT_CHARACTERS:,} characters long."))
    is_timit = text[:1].isdigit() and path.with_suffix(".PHN" if path.suffix.isupper() else ".phn").exists()
    return " ".join((_TIMIT_TIMES.sub("", text) if is_timit else text).split())


def _chapter_rows(folder: Path, audio: list[str], chapters: list[str], options: ManifestOptions) -> Iterator[Row]:
    files, named, reading = {name.rpartition(".")[0]: name for name in audio}, set(), Reading(options)
    for chapter in chapters:
        origin = Origin(folder / chapter, folder, options)
        for number, line in reading.lines(folder / chapter):
            key, *text = line.split(maxsplit=1)
            named.add(key)
            values = {"key": key, "source": files.get(key, f"{key}.flac"), "target": "".join(text)}
            yield row_of({**values, "speaker": key.partition("-")[0]}, origin, number)
    yield from reading.faults
    for key in sorted(files.keys() - named):
        yield Fault(folder / files[key], 0, f"it is not in {chapters[0]}.", NO_TEXT)
