"""Audio that a decoder alone would silently misread. Each file is compared with the wave that it was made from."""

import io
import json
import struct
import tarfile
from fractions import Fraction
from pathlib import Path
from unittest import mock

import av
import numpy as np
import pyarrow.parquet
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from accel_asr.data.audio import audio_io, containers
from accel_asr.data.audio.quirks import Quirk
from accel_asr.data.manifests import read_manifest
from accel_asr.data.utterance import Utterance
from tests.support import checked, command, write_job

RATE = 16_000
ID3 = b"ID3\x03\x00\x00\x00\x00\x08\x00" + bytes(1024)
ID3V1 = b"TAG" + b"A title".ljust(125, b"\0")


def tone(hertz, seconds=2.0, rate=RATE):
    return (0.4 * np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)).astype(np.float32)


def noise(seconds, seed=0):
    return np.random.default_rng(seed).normal(0, 0.1, round(RATE * seconds)).astype(np.float32)


def pitch(wave):
    return np.abs(np.fft.rfft(wave)).argmax() * RATE / len(wave)


def written(wave, form="WAV", subtype=None, rate=RATE, endian=None):
    buffer = io.BytesIO()
    soundfile.write(buffer, wave, rate, subtype, endian, form)
    return buffer.getvalue()


def audio_frame(wave, rate=RATE, start=0.0):
    planes = np.ascontiguousarray(wave.reshape(len(wave), -1).T)
    frame = av.AudioFrame.from_ndarray(planes, format="fltp", layout="mono" if len(planes) == 1 else "stereo")
    frame.sample_rate = rate
    frame.time_base = Fraction(1, rate)
    frame.pts = round(start * rate)
    return frame


def encoded(wave, form, codec, rate=RATE, **options):
    buffer = io.BytesIO()
    frame = audio_frame(wave, rate)
    with av.open(buffer, "w", format=form, options=options) as output:
        stream = output.add_stream(codec, rate=rate, layout=frame.layout.name)
        output.mux([*stream.encode(frame), *stream.encode()])
    return buffer.getvalue()


def saved(content, **fields):
    Path("clip").write_bytes(content)
    return Utterance("key", "clip", **fields)


def segment(offset, duration, name="clip"):
    return Utterance("key", name, offset=offset, duration=duration)


def quirks(utterance):
    return Quirk(audio_io.measure(utterance, with_fingerprint=True).quirks)


ENCODERS = {
    "mp3": lambda wave, rate: encoded(wave, "mp3", "mp3", rate),
    "mp3 with tags": lambda wave, rate: ID3 + written(wave, "MP3", rate=rate) + ID3V1,
    "bare mp3": lambda wave, rate: encoded(wave, "mp3", "mp3", rate, write_xing="0", id3v2_version="0"),
    "bare mp3 with tags": lambda wave, rate: encoded(wave, "mp3", "mp3", rate, write_xing="0") + ID3V1,
    "aac": lambda wave, rate: encoded(wave, "adts", "aac", rate),
    "aac with tags": lambda wave, rate: ID3 + encoded(wave, "adts", "aac", rate) + ID3V1,
    "vorbis": lambda wave, rate: written(wave, "OGG", "VORBIS", rate),
    "opus with one serial": lambda wave, rate: encoded(wave, "ogg", "libopus", rate, fflags="+bitexact"),
    "m4a": lambda wave, rate: encoded(wave, "ipod", "aac", rate),
    "webm": lambda wave, rate: encoded(wave, "webm", "libopus", rate),
    "live webm": lambda wave, rate: encoded(wave, "webm", "libopus", rate, live="1"),
    **{
        form: lambda wave, rate, form=form: written(wave, form, rate=rate)
        for form in ("WAV", "WAVEX", "RF64", "W64", "AIFF", "AU", "CAF", "NIST", "FLAC")
    },
}


def assert_tones(utterance, pitches):
    """Asserts that the audio is tones of these pitches, 2 s each. A lossy file may keep its encoder's padding."""
    wave = audio_io.load(utterance, RATE)
    seconds = audio_io.measure(utterance).seconds
    assert seconds == pytest.approx(2 * len(pitches), abs=0.15 * len(pitches))
    assert len(wave) / RATE == pytest.approx(seconds, abs=0.06)
    for number, hertz in enumerate(pitches):
        start = 2 * number + 0.75
        of_whole = wave[round(start * RATE) :][:RATE]
        alone = audio_io.load(Utterance("key", utterance.source, span=utterance.span, offset=start, duration=1.0), RATE)
        assert pitch(of_whole) == pitch(alone) == hertz
        assert of_whole.std() == pytest.approx(0.4 / 2**0.5, rel=0.15)


@pytest.mark.parametrize("encoder", ENCODERS)
def test_files_joined_end_to_end_are_read_whole(encoder, capfd):
    clip = saved(b"".join(ENCODERS[encoder](tone(hertz), RATE) for hertz in (300, 500, 700)))
    assert_tones(clip, [300, 500, 700])
    is_one_stream = encoder in ("bare mp3", "aac", "aac with tags")
    assert quirks(clip) == (0 if is_one_stream else Quirk.JOINED)
    assert not quirks(segment(0.5, 1.0))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("count", range(2, 13))
def test_many_joined_flac_files_of_one_length_are_read_whole_however_well_they_compress(count):
    quiet_hum = 0.001 * tone(100)
    assert audio_io.measure(saved(written(quiet_hum, "FLAC") * count)).seconds == pytest.approx(2 * count)


@pytest.mark.parametrize("encoder", ["mp3", "bare mp3", "aac", "vorbis", "WAV", "FLAC"])
@pytest.mark.parametrize(
    "formats", [[(44_100, 1), (48_000, 1)], [(16_000, 1), (16_000, 2), (16_000, 1)], [(32_000, 2), (8000, 1)]]
)
def test_a_rate_or_channels_that_change_keep_their_length_and_pitch(encoder, formats):
    pitches = [300, 500, 700][: len(formats)]
    waves = [
        np.stack([tone(hertz, rate=rate)] * count, 1) for hertz, (rate, count) in zip(pitches, formats, strict=True)
    ]
    clip = saved(b"".join(ENCODERS[encoder](wave, rate) for wave, (rate, _) in zip(waves, formats, strict=True)))
    assert_tones(clip, pitches)
    assert quirks(clip) == Quirk.FORMAT_CHANGES
    rate = audio_io.measure(clip).rate
    for start in (1.5, 3.0):
        expected = audio_io.load(clip, rate)[round(start * rate) :][:rate]
        assert np.abs(audio_io.load(segment(start, 1.0), rate) - expected).max() < 0.01


@pytest.mark.parametrize(
    "encoders", [("mp3", "bare mp3"), ("bare mp3", "mp3"), ("WAV", "mp3"), ("mp3", "FLAC"), ("vorbis", "WAV")], ids=str
)
def test_files_of_different_formats_joined(encoders):
    assert_tones(saved(ENCODERS[encoders[0]](tone(300), RATE) + ENCODERS[encoders[1]](tone(500), RATE)), [300, 500])


@pytest.mark.parametrize("encoder", ["FLAC", "opus with one serial", "vorbis", "mp3"])
@pytest.mark.parametrize("lengths", [(6, 6), (6, 6, 6), (1, 20), (20, 1), (10, 14)], ids=str)
def test_joins_are_found_in_files_too_large_to_search(encoder, lengths):
    files = {seconds: ENCODERS[encoder](noise(seconds) / 30, RATE) for seconds in set(lengths)}
    assert audio_io.measure(saved(b"".join(map(files.get, lengths)))).seconds == pytest.approx(sum(lengths), abs=0.01)


def test_a_recording_of_a_stream_starts_inside_a_frame():
    content = ENCODERS["bare mp3"](tone(300, rate=44_100), 44_100) + ENCODERS["bare mp3"](tone(500), RATE)
    assert_tones(saved(content[100:]), [300, 500])


@pytest.mark.parametrize("form", ["mp3", "matroska"])
def test_a_change_of_rate_under_one_header(form):
    """`ffmpeg -f concat -c copy` writes such files."""
    time = Fraction(0)
    with av.open("clip", "w", format=form) as output:
        stream = output.add_stream("mp3", rate=44_100, layout="mono")
        for hertz, rate in ((300, 44_100), (500, 48_000), (700, 44_100)):
            with av.open(io.BytesIO(ENCODERS["bare mp3"](tone(hertz, rate=rate), rate))) as source:
                for packet in filter(lambda packet: packet.size, source.demux()):
                    packet.stream = stream
                    packet.pts = packet.dts = round(time / packet.time_base)
                    time += Fraction(1152, rate)
                    output.mux(packet)
    assert_tones(Utterance("key", "clip"), [300, 500, 700])
    assert quirks(Utterance("key", "clip")) == Quirk.FORMAT_CHANGES


def test_a_joined_file_inside_a_shard():
    member = tarfile.TarInfo("a.mp3")
    content = ENCODERS["mp3"](tone(300), RATE) + ENCODERS["mp3"](tone(500), RATE)
    member.size = len(content)
    with tarfile.open("a.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
        archive.addfile(member, io.BytesIO(content))
        archive.addfile(member, io.BytesIO(content))
    assert_tones(Utterance("key", "a.tar", span=(512, len(content))), [300, 500])


def test_a_joined_file_inside_parquet():
    content = ENCODERS["vorbis"](tone(300), RATE) + ENCODERS["vorbis"](tone(500), RATE)
    rows = [{"audio": {"bytes": content, "path": "a.ogg"}, "text": "a"}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "a.parquet")
    assert checked("a.parquet")["problems"] == []
    assert checked("a.parquet")["sets"]["a.parquet"]["seconds"] == pytest.approx(4)


def test_a_file_that_was_cut_off_and_then_joined():
    first = ENCODERS["mp3"](tone(300, 4), RATE)
    assert_tones(saved(first[: len(first) // 2] + ENCODERS["mp3"](tone(500), RATE)), [300, 500])


def test_the_pieces_of_a_joined_recording_cost_one_pass():
    saved(ENCODERS["mp3"](tone(300), RATE) * 10)
    with mock.patch.object(containers, "split_into_parts", wraps=containers.split_into_parts) as split:
        lengths = [len(audio_io.load(segment(start, 3.0), RATE)) for start in range(0, 18, 3)]
    assert lengths == [3 * RATE] * 6 and split.call_count == 1


def understated(wave, frames, form, subtype=None, endian=None):
    """Returns a file that holds all of `wave`, but whose header states only `frames` frames."""
    whole, short = (written(samples, form, subtype, endian=endian) for samples in (wave, wave[:frames]))
    header = 26 if form == "FLAC" else len(written(wave[:0], form, subtype, endian=endian))
    return (
        whole[:18] + short[18:header] + whole[header:] if form == "FLAC" and frames else short[:header] + whole[header:]
    )


@pytest.mark.parametrize("frames", [2, RATE, 2 * RATE - 2000])
@pytest.mark.parametrize(
    "encoding",
    [
        *[(form,) for form in ("WAV", "WAVEX", "RF64", "W64", "AIFF", "AU", "CAF", "NIST", "FLAC")],
        *[("WAV", subtype) for subtype in ("PCM_U8", "PCM_24", "FLOAT", "ULAW")],
        ("WAV", "PCM_16", "BIG"),
    ],
    ids=str,
)
def test_a_header_that_understates_the_length(encoding, frames):
    wave = np.stack([noise(2), tone(300)], 1)
    expected = soundfile.read(io.BytesIO(written(wave, encoding[0], *encoding[1:2])), dtype="float32")[0]
    clip = saved(understated(wave, frames, *encoding))
    assert audio_io.measure(clip).seconds == 2
    np.testing.assert_array_equal(audio_io.decode(clip)[0], expected)
    np.testing.assert_array_equal(audio_io.decode(segment(1.5, 0.5))[0], expected[24_000:])
    assert quirks(clip) == (Quirk.UNDERSTATED if soundfile.info("clip").frames < len(wave) else 0)


@pytest.mark.parametrize("form", ["WAV", "WAVEX", "RF64", "W64", "AIFF", "AU", "NIST", "FLAC"])
def test_a_header_that_states_no_samples(form):
    content = written(noise(2), form)
    clip = saved(content[:22] + bytes(4) + content[26:] if form == "FLAC" else understated(noise(2), 0, form))
    assert audio_io.measure(clip).seconds == 2
    np.testing.assert_allclose(audio_io.load(clip, RATE), noise(2), atol=1e-4)


def test_a_segment_within_the_stated_length_has_no_quirk():
    saved(understated(noise(2), RATE, "WAV"))
    assert not quirks(segment(0.25, 0.5))
    assert quirks(segment(0.75, 0.5)) == Quirk.UNDERSTATED


def test_an_mp3_whose_table_understates_the_length():
    content = bytearray(encoded(np.concatenate([tone(300), tone(500)]), "mp3", "mp3"))
    struct.pack_into(">I", content, content.index(b"Info") + 8, 30)
    assert_tones(saved(content), [300, 500])


def chunk(name, body):
    return name + struct.pack("<I", len(body)) + body + bytes(len(body) % 2)


PICTURE = np.random.default_rng(0).bytes(20_001)
TRAILERS = {
    "chunks": chunk(b"LIST", b"INFO" + chunk(b"INAM", b"A title"))
    + chunk(b"id3 ", PICTURE)
    + chunk(b"bext", bytes(602)),
    "tag": b"ID3\x03\x00\x00\x00\x01\x1c\x21" + PICTURE + ID3V1,
    "short tag": ID3V1,
    "unknown chunk": chunk(b"Xy12", PICTURE),
    "chunk that was cut off": chunk(b"LIST", PICTURE)[:9000],
    "zeros": bytes(30_000),
    "erased flash": b"\xff" * 30_000,
    "text": b"<note>recorded in the hall</note>\n" * 500,
}


@pytest.mark.parametrize("trailer", TRAILERS)
@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24"])
def test_a_trailer_behind_the_samples_does_not_become_audio(trailer, subtype):
    clip = saved(written(noise(2)[1:], "WAV", subtype) + TRAILERS[trailer])
    np.testing.assert_allclose(audio_io.load(clip, RATE), noise(2)[1:], atol=1e-4)
    assert not quirks(clip)


@pytest.mark.parametrize("trailer", ["chunks", "tag", "short tag"])
@pytest.mark.parametrize("frames", [0, RATE])
def test_a_trailer_does_not_become_audio_behind_a_header_that_understates(trailer, frames):
    clip = saved(understated(noise(2), frames, "WAV") + TRAILERS[trailer])
    np.testing.assert_allclose(audio_io.load(clip, RATE), noise(2), atol=1e-4)


@pytest.mark.parametrize(("form", "frames"), [("W64", RATE), ("NIST", RATE), ("WAV", 0)])
def test_a_trailer_does_not_become_audio_where_the_decoder_would_read_to_the_end(form, frames):
    wave64_chunk = b"junk" + bytes(12) + struct.pack("<Q", 24 + 8000) + PICTURE[:8000]
    clip = saved(written(noise(1)[:frames], form) + (wave64_chunk if form == "W64" else TRAILERS["tag"]))
    assert len(audio_io.load(clip, RATE)) == frames
    assert quirks(clip) == Quirk.TRAILER


def test_surplus_bytes_that_may_not_be_audio_are_an_error():
    with pytest.raises(
        audio_io.AudioError, match="20,001 bytes more than its header says, which may or may not be audio"
    ):
        audio_io.measure(saved(written(noise(2)) + PICTURE))


@pytest.mark.parametrize("encoder", ["WAV", "FLAC", "mp3", "vorbis", "m4a"])
@pytest.mark.parametrize("gain", [1.0, 0.6])
def test_of_channels_that_cancel_the_loudest_is_used(encoder, gain):
    hiss = np.stack([noise(2, 1), noise(2, 2)], 1) / 100
    speech = tone(300) * (np.arange(2 * RATE) > 1.2 * RATE)  # the places that are probed hold only hiss
    clip = saved(ENCODERS[encoder](np.stack([-gain * speech, speech], 1) + hiss, RATE))
    assert audio_io.load(clip, RATE)[-8000:].std() == pytest.approx(0.4 / 2**0.5, rel=0.15)
    assert quirks(clip) == quirks(segment(1.0, 1.0)) == Quirk.CHANNELS_CANCEL
    assert not quirks(Utterance("key", "clip", channel=0))


@pytest.mark.parametrize(
    "right", [noise(2, 1), noise(2), np.zeros(2 * RATE), noise(2, 1) - noise(2) / 2, -noise(2) / 10], ids=range(5)
)
def test_other_channels_are_mixed(right):
    clip = saved(written(np.stack([noise(2), right], 1)))
    assert audio_io.load(clip, RATE).tobytes() == soundfile.read("clip", dtype="float32")[0].mean(axis=1).tobytes()
    assert not quirks(clip)


@pytest.mark.parametrize("encoder", [*ENCODERS, "ALAW", "ULAW"])
def test_silence_is_found_in_any_codec(encoder):
    def clip(wave, **fields):
        return saved(ENCODERS[encoder](wave, RATE) if encoder in ENCODERS else written(wave, "WAV", encoder), **fields)

    wave = np.zeros(3 * RATE, np.float32)
    assert quirks(clip(wave)) == Quirk.SILENT
    wave[-4000:-2000] = noise(0.125) / 30
    assert not quirks(clip(wave))
    assert quirks(segment(0.5, 1.0)) == Quirk.SILENT


def test_a_silent_channel_is_found_only_if_it_is_picked():
    assert not quirks(saved(written(np.stack([noise(1), np.zeros(RATE)], 1))))
    assert quirks(Utterance("key", "clip", channel=1)) == Quirk.SILENT


@pytest.mark.parametrize("bits", [16, 24, 32])
@pytest.mark.parametrize(("form", "subtype"), [("WAV", "FLOAT"), ("WAV", "DOUBLE"), ("AIFF", "FLOAT")])
def test_floats_on_an_integer_scale_are_scaled_alike_in_every_segment(bits, form, subtype):
    wave = np.concatenate([noise(1) / 2**bits, noise(1) / 1000, noise(1)])
    clip = saved(written(wave * 2.0 ** (bits - 1), form, subtype))
    for second in range(3):
        np.testing.assert_array_equal(audio_io.load(segment(second, 1.0), RATE), wave[second * RATE :][:RATE])
        assert quirks(segment(second, 1.0)) & Quirk.INTEGER_SCALE
    np.testing.assert_array_equal(audio_io.load(clip, RATE), wave)
    assert quirks(clip) == Quirk.INTEGER_SCALE


@pytest.mark.parametrize("wave", [tone(300) * 3, tone(300) * 20, np.append(noise(2), np.float32(900))], ids=range(3))
def test_floats_that_overshoot_or_click_stay_as_they_are(wave):
    clip = saved(written(wave, "WAV", "FLOAT"))
    np.testing.assert_array_equal(audio_io.load(clip, RATE), wave)
    np.testing.assert_array_equal(audio_io.load(segment(1.0, None), RATE), wave[RATE:])
    assert not quirks(clip)


def write_video(name, codec, sounds, picture_start=0, **options):
    """Writes a video with a tone for each (start, pitch) in `sounds`. A `picture_start` of None gives no picture."""
    with av.open(name, "w", options=options) as output:
        sound = output.add_stream(codec, rate=RATE, layout="mono")
        packets = []
        if picture_start is not None:
            picture = output.add_stream("libvpx" if name.endswith("webm") else "mpeg4", rate=2, width=16, height=16)
            for number in range(2 * picture_start, 2 * round(sounds[-1][0] + 3)):
                frame = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
                frame.pts = number
                packets += picture.encode(frame)
            packets += picture.encode()
        output.start_encoding()
        for start, hertz in sounds:
            encoder = av.CodecContext.create(codec, "w")
            encoder.sample_rate, encoder.layout, encoder.format = RATE, "mono", sound.format
            for packet in [*encoder.encode(audio_frame(tone(hertz), start=start)), *encoder.encode()]:
                packet.stream = sound
                packets.append(packet)
        output.mux(sorted(packets, key=lambda packet: packet.pts * packet.time_base))


def assert_tones_play_at(name, sounds):
    whole = audio_io.load(Utterance("key", name), RATE)
    assert audio_io.measure(Utterance("key", name)).seconds == pytest.approx(len(whole) / RATE, abs=0.1)
    assert len(whole) / RATE == pytest.approx(sounds[-1][0] + 2, abs=0.15)
    for start in np.arange(0, sounds[-1][0] + 1.75, 0.5):
        playing = [hertz for first, hertz in sounds if first <= start < first + 2]
        for wave in (
            whole[round((start + 0.125) * RATE) :][:4000],
            audio_io.load(segment(start + 0.125, 0.25, name), RATE),
        ):
            assert len(wave) == 4000
            if playing:
                assert pitch(wave) == playing[0] and min(wave[:400].std(), wave[-400:].std()) > 0.2
            else:
                assert np.abs(wave).max() < 0.01


VIDEOS = [("a.mkv", "aac"), ("a.mkv", "mp3"), ("a.mp4", "aac"), ("a.mov", "aac"), ("a.webm", "libopus")]


@pytest.mark.parametrize(("name", "codec"), [*VIDEOS, ("a.mkv", "pcm_s16le"), ("a.mov", "pcm_s16le")])
@pytest.mark.parametrize(
    ("picture", "sound", "played_at"), [(0, 2, 2), (10, 13, 3), (10, 10, 0), (1, 0, 0), (None, 10, 0)]
)
def test_a_videos_sound_has_a_players_times(name, codec, picture, sound, played_at):
    write_video(name, codec, [(sound, 400)], picture)
    assert_tones_play_at(name, [(played_at, 400)])
    assert bool(quirks(Utterance("key", name)) & Quirk.SHIFTED) == (played_at > 0)


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        *[(name, codec, {}) for name, codec in VIDEOS],
        ("a.webm", "libopus", {"live": "1"}),
        ("a.mp4", "aac", {"movflags": "frag_keyframe+delay_moov"}),
    ],
)
@pytest.mark.parametrize("picture", [0, None])
def test_a_gap_in_the_sounds_times_is_silence(name, codec, options, picture):
    sounds = [(0, 400), (5, 600), (7.5, 800)]
    write_video(name, codec, sounds, picture, **options)
    assert_tones_play_at(name, sounds)
    assert quirks(Utterance("key", name)) == quirks(segment(1.0, 5.0, name)) == Quirk.SHIFTED
    assert not quirks(segment(0.5, 1.0, name))


def test_check_names_a_transcript_over_zeros_and_not_an_empty_one():
    soundfile.write("a.wav", np.concatenate([noise(1), np.zeros(2 * RATE)]), RATE)
    rows = [{"source": "a.wav", "target": text, "offset": at, "duration": 1} for at, text in enumerate(["a", "b", ""])]
    Path("data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (problem,) = checked("data.jsonl")["problems"]
    assert problem["line"] == 2 and "all zeros" in problem["reason"]


def test_training_skips_zeros_that_the_index_missed_and_validation_scores_them(tmp_path):
    job = write_job(tmp_path, {"train.epochs": 1})
    for name in ("train.jsonl", "valid.jsonl"):
        path = read_manifest(tmp_path / name)[0].path
        soundfile.write(path, np.zeros(soundfile.info(path).frames), soundfile.info(path).samplerate)
    with mock.patch.object(audio_io, "_find_sample_quirks", return_value=0):
        output = command("train", job).text
    (line,) = [line for line in output.splitlines() if "all zeros" in line]
    assert "Skipped in epoch" in line and "train.jsonl:1" in line


def test_an_unsupported_format_is_refused_with_that_cause():
    Path("a.ts").write_bytes(encoded(tone(440), "mpegts", "aac"))
    Path("m.jsonl").write_text('{"source": "a.ts", "target": "a"}\n')
    assert "its format is not supported" in str(checked("m.jsonl")["problems"])


def test_transcribe_warns_of_a_quirk(finished):
    write_video("late.mkv", "aac", [(2, 400)])
    Path("loud.wav").write_bytes(written(tone(400) * 32768, "WAV", "FLOAT"))
    Path("plain.wav").write_bytes(written(tone(400), "WAV", "FLOAT"))
    result = command("transcribe", finished, "late.mkv", "loud.wav", "plain.wav", "--json")
    _, loud, plain = map(json.loads, result.out.splitlines())
    assert loud["segments"] == plain["segments"]
    assert "Warning: late.mkv has sound that starts after the picture" in result.err
    assert "Warning: loud.wav holds floats on an integer scale" in result.err
    assert "plain.wav" not in result.err


def test_a_cue_gets_the_sound_that_a_player_plays_at_its_time():
    write_video("a.mkv", "aac", [(2, 400), (4.2, 600)])
    Path("a.srt").write_text("1\n00:00:02,100 --> 00:00:03,100\nlow\n")
    (cue,) = read_manifest(Path("a.srt"))
    assert pitch(audio_io.load(cue, RATE)) == pytest.approx(400, abs=1)


@pytest.fixture(scope="module")
def samples():
    files = [encode(noise(0.5), RATE) for encode in ENCODERS.values()]
    return [*files, ENCODERS["aac"](np.stack([noise(0.5)] * 2, 1), 44_100)]


@given(data=st.data())
def test_damaged_and_joined_files_give_audio_or_a_named_error(samples, data):
    content = bytearray()
    for file in data.draw(st.lists(st.sampled_from(samples), min_size=1, max_size=3)):
        start = len(content)
        content += file[: data.draw(st.none() | st.integers(1, len(file)))]
        for place, byte in data.draw(st.lists(st.tuples(st.integers(0, 80), st.integers(0, 255)), max_size=3)):
            content[min(start + place, len(content) - 1)] = byte
    clip = saved(content, offset=data.draw(st.sampled_from([None, 0.3, 1.1])))
    try:
        if audio_io.measure(clip, with_fingerprint=True).seconds < 100:
            assert np.isfinite(audio_io.decode(clip)[0]).all()
    except audio_io.AudioError as error:
        assert str(error).startswith("clip ")
