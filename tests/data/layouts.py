"""One small corpus, written in each layout that people bring."""

import csv
import gzip
import io
import json
import tarfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import soundfile

from scripts import tones

RATE = 16_000


@dataclass(frozen=True)
class Clip:
    key: str
    text: str
    samples: np.ndarray

    @property
    def seconds(self):
        return len(self.samples) / RATE

    def content(self, format_name="WAV"):
        soundfile.write(file := io.BytesIO(), self.samples, RATE, format=format_name)
        return file.getvalue()


def clips(folder, count=14):
    texts = tones.texts(count)
    tones.write_corpus(folder / "tones.jsonl", texts)
    waves = (soundfile.read(folder / f"tones/{n}.wav", dtype="int16")[0] for n in range(count))
    return [Clip(f"7-1-{n:04}", text, wave) for n, (text, wave) in enumerate(zip(texts, waves, strict=True))]


def files(folder, clips, inner="wav"):
    (folder / inner).mkdir(parents=True, exist_ok=True)
    for clip in clips:
        (folder / inner / f"{clip.key}.wav").write_bytes(clip.content())
    return [(clip, f"{inner}/{clip.key}.wav") for clip in clips]


def recording(folder, clips):
    """Writes all clips to one file. Returns each clip with its start in seconds."""
    soundfile.write(folder / "long.flac", np.concatenate([clip.samples for clip in clips]), RATE)
    return list(zip(clips, np.cumsum([0, *(len(clip.samples) for clip in clips)]) / RATE, strict=False))


def lines(path, rows):
    text = "".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows).encode()
    path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)
    return path


def table(path, rows, **dialect):
    with path.open("w", newline="") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def shard(path, members):
    with tarfile.open(path, "w") as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def funasr(folder, clips):
    rows = [{"key": c.key, "source": path, "source_len": 90, "target": c.text} for c, path in files(folder, clips)]
    return lines(folder / "train.jsonl", rows)


def funasr_list(folder, clips):
    rows = funasr(folder, clips).read_text().splitlines()
    return lines(
        folder / "all.txt", [lines(folder / f"{n}.jsonl", rows[n : n + 5]).name for n in range(0, len(rows), 5)]
    )


def funasr_scp(folder, clips):
    lines(folder / "train_text.txt", [f"{clip.key} {clip.text}" for clip in clips])
    return lines(folder / "train_wav.scp", [f"{clip.key} {path}" for clip, path in files(folder, clips)])


def chat(folder, clips):
    def turns(clip, path):
        asked = f"Transcribe: <|startofspeech|>!{path}<|endofspeech|>"
        return [
            {"role": role, "content": text}
            for role, text in {"system": "", "user": asked, "assistant": clip.text}.items()
        ]

    return lines(folder / "chat.jsonl", [{"messages": turns(*entry)} for entry in files(folder, clips)])


def nemo(folder, clips):
    rows = [
        {"audio_filepath": path, "duration": round(c.seconds, 1), "text": c.text} for c, path in files(folder, clips)
    ]
    return lines(folder / "manifest.json", rows)


def nemo_segments(folder, clips):
    rows = [
        {"audio_filepath": "long.flac", "offset": at, "duration": clip.seconds, "text": clip.text}
        for clip, at in recording(folder, clips)
    ]
    return lines(folder / "manifest.jsonl.gz", rows)


def wenet(folder, clips):
    rows = [
        {"key": clip.key, "wav": "long.flac", "txt": clip.text, "start": at, "end": at + clip.seconds}
        for clip, at in recording(folder, clips)
    ]
    return lines(folder / "data.list", rows)


def _lhotse(folder, clips):
    source = {"type": "file", "channels": [0], "source": "long.flac"}
    supervisions = [
        {"id": clip.key, "recording_id": "r", "start": at, "duration": clip.seconds, "channel": 0, "text": clip.text}
        for clip, at in recording(folder, clips)
    ]
    return {"id": "r", "sources": [source], "sampling_rate": RATE}, supervisions


def lhotse_cuts(folder, clips):
    audio, supervisions = _lhotse(folder, clips)
    pairs = [supervisions[n : n + 2] for n in range(0, len(clips), 2)]
    cuts = [
        {
            "id": f"cut{number}",
            "start": pair[0]["start"],
            "channel": 0,
            "supervisions": [{**supervision, "start": supervision["start"] - pair[0]["start"]} for supervision in pair],
            "recording": audio,
        }
        for number, pair in enumerate(pairs)
    ]
    (folder / "cuts.json").write_text(json.dumps(cuts, indent=2))
    return folder / "cuts.json"


def lhotse_supervisions(folder, clips):
    audio, supervisions = _lhotse(folder, clips)
    lines(folder / "x_recordings.jsonl.gz", [audio])
    return lines(folder / "x_supervisions.jsonl.gz", supervisions)


def kaldi(folder, clips):
    starts = recording(folder, clips)
    lines(folder / "wav.scp", ["r long.flac"])
    lines(folder / "segments", [f"{c.key} r {at} {-1 if c is clips[-1] else at + c.seconds}" for c, at in starts])
    lines(folder / "text", [f"{clip.key}\t{clip.text}" for clip in reversed(clips)])
    lines(folder / "utt2spk", [f"{clip.key} s{number % 4}" for number, clip in enumerate(clips)])
    return folder


def common_voice(folder, clips):
    rows = [f"s\t{Path(path).name}\t{clip.text}\t\ttw\t" for clip, path in files(folder, clips, "clips")]
    return lines(folder / "train.tsv", ["client_id\tpath\tsentence\tage\tlocale\tsegment", *rows])


def audiofolder(folder, clips):
    table(folder / "metadata.csv", [("file_name", "transcription"), *((p, c.text) for c, p in files(folder, clips))])
    return folder


def parquet(folder, clips):
    for number, start in enumerate((0, 9)):
        rows = [
            {"id": 1, "audio": {"bytes": c.content(), "path": None}, "sentence": c.text}
            for c in clips[start : start + 9]
        ]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / f"train-0000{number}.parquet", 4)
    return folder / "train-*.parquet"


def librispeech(folder, clips):
    (chapter := folder / "7/1").mkdir(parents=True)
    for clip in clips:
        (chapter / f"{clip.key}.flac").write_bytes(clip.content("FLAC"))
    lines(chapter / "7-1.trans.txt", [f"{clip.key} {clip.text}" for clip in clips])
    lines(folder / "CHAPTERS.TXT", ["notes"])
    return folder


def sidecars(folder, clips):
    for number, (clip, path) in enumerate(files(folder, clips)):
        (folder / path).with_suffix((".txt", ".lab", ".TXT")[number % 3]).write_text(f"\ufeff{clip.text}\r\n")
    (folder / "wav/README.txt").write_text("notes")
    (folder / "wav/._a.wav").write_text("left by macOS")
    return folder


def wenet_shards(folder, clips):
    for start in range(0, len(clips), 5):
        members = [
            member
            for clip in clips[start : start + 5]
            for member in ((f"{clip.key}.txt", clip.text.encode()), (f"{clip.key}.wav", clip.content()))
        ]
        shard(folder / f"shards_{start:09}.tar", members)
    return lines(folder / "data.list", [path.name for path in sorted(folder.glob("*.tar"))])


UNPACKED = [funasr, funasr_list, funasr_scp, chat, nemo, nemo_segments, wenet, lhotse_cuts, lhotse_supervisions, kaldi]
UNPACKED += [common_voice, audiofolder, parquet, librispeech, sidecars]


def written(layout, folder, clips):
    (folder / layout.__name__).mkdir()
    return layout(folder / layout.__name__, clips)
