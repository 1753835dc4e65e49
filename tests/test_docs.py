import re
import shlex
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
import soundfile
from accelerate.commands.launch import launch_command_parser

import accel_asr
from accel_asr.cli.demo import corpus, voices
from accel_asr.data.utterance import Utterance
from accel_asr.job.source import JobSource
from accel_asr.models.resolution import resolve_job
from accel_asr.reporting.transcripts import Format, format_subtitles
from scripts import job_reference, tones
from scripts.arpa import write_arpa
from tests.support import ROOT, command, sets, write_job


def code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_tables_of_keys_are_those_of_the_schema():
    assert job_reference.page() == job_reference.PAGE.read_text(), "run python -m scripts.job_reference"


def shown_commands(page):
    text = "".join(code_blocks(page, "sh")).replace("\\\n", " ")
    return [words for line in text.splitlines() if (words := shlex.split(line, comments=True))]


def write_what_the_pages_speak_of(folder, page, tiny):
    """A tiny Whisper lies where the hub's name points, and tiny data wherever a command names some."""
    shutil.copytree(tiny["whisper-timed"], folder / "openai/whisper-small")
    job = write_job(folder, {"train.epochs": 2, "checkpoint.every": 0})
    shutil.copytree("train", "clips")
    shutil.copy("train/0.wav", "clips/a1.wav")
    rows = [f"clips/{number}.wav,{text}\n" for number, text in enumerate(tones.texts(22))]
    for name in ("clips.csv", "test.csv"):
        Path(name).write_text("".join(["audio,text\n", *rows]))
    if page == "docs/data.md":
        tones.write_corpus(folder / "corpus/train.jsonl", tones.texts(22))
    elif page == "docs/recordings.md":
        for number, name in enumerate(("calls/0", "calls/1", "more-calls/0", "meeting")):
            cues = tones.write_recording(folder / f"{name}.wav", ["ab"], [0.3 + number / 10])
            Path(f"{name}.srt").write_text(format_subtitles(cues, Format.SRT))
    elif page == "docs/raw-data.md":
        shutil.copytree(tiny["wav2vec2"], folder / "facebook/wav2vec2-base-960h")
        for name in ("books/1", "podcasts/1", "talk"):
            tones.write_recording(folder / f"{name}.wav", ["ab", "cd"], [0.3, 0.6])
        Path("books/1.txt").write_text("Ab, cd.")
    elif page == "docs/decoding.md":
        pytest.importorskip("kenlm")
        shutil.copytree(tiny["wav2vec2"], folder / "facebook/wav2vec2-base-960h")
        shutil.copy(folder / "valid/0.wav", folder / "talk.wav")
        Path("names.txt").write_text("Ada\n")
        write_arpa(tones.texts(22), Path("domain.arpa"))
    elif page == "docs/funasr.md":
        Path("conf").mkdir()
        schedule = "train_conf: {max_epoch: 1}\ndataset_conf: {batch_size: 11}\n"
        Path("conf/train.yaml").write_text((ROOT / "examples/funasr/paraformer.yaml").read_text() + schedule)
    elif page == "docs/checkpoints.md":
        command("train", job, "--set", "train.epochs=3")
        Path("run/checkpoints/step-00001200").symlink_to("step-00000016")
    elif page == "docs/export.md":
        command(
            "train",
            tiny.job(
                folder,
                "whisper",
                {"model.pretrained": "whisper-128", "train.steps": 1, "train.epochs": None, "data.valid": None},
            ),
        )
    elif page == "docs/transducers.md":
        shutil.copytree(tiny["tdt"], folder / "nvidia/parakeet-tdt-0.6b-v3")
        shutil.copy(folder / "valid/0.wav", folder / "talk.wav")
        Path("test.csv").unlink()  # `init` would take it for the test set, and it has the training audio
    elif page == "docs/how-to/out-of-memory.md":
        command("train", job, "--set", "output_dir=runs/clips", stop_at=3)
    elif page == "docs/how-to/loss-does-not-fall.md":
        command("train", job, "--set", "output_dir=runs/clips")
        Path("few.csv").write_text("".join(["audio,text\n", *rows[:5]]))
    elif page == "docs/watching.md":
        for name in ("clips", "branch"):
            command("train", job, "--set", f"output_dir=runs/{name}")
    if any(words[1] == "init" for words in shown_commands(page)):
        job.unlink()


PAGES = [str(path.relative_to(ROOT)) for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])]
TUTORIAL = "docs/tutorial.md"


@pytest.mark.parametrize("page", [page for page in PAGES if shown_commands(page) and page != TUTORIAL])
def test_the_commands_of_a_page_run_in_their_order(tmp_path, tiny, page):
    """In this process. Installing, the launchers, SLURM and the benchmark have tests of their own."""
    write_what_the_pages_speak_of(tmp_path, page, tiny)
    for program, *words in shown_commands(page):
        if program == "accelerate":
            launch = launch_command_parser().parse_args(words[1:])
            assert launch.training_script == "accel_asr" and (ROOT / (launch.config_file or ".")).exists()
            command(*launch.training_script_args)
        elif program == "accel-asr":
            command(*(word.replace("train.steps=300", "train.steps=2") for word in words))
        elif program == "make":
            assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text()
        elif program == "pip":
            assert f"\n{words[1].rstrip(']').partition('[')[2]} =\n" in (ROOT / "setup.cfg").read_text()
        else:
            assert (ROOT / (words[0] if program == "sbatch" else f"{words[1].replace('.', '/')}.py")).is_file()
        if (page, words[0]) == ("docs/how-to/new-language.md", "init"):
            assert tomllib.loads(Path("job.toml").read_text())["model"]["borrow_language"] == {"rw": "sw"}


def test_the_tutorial_runs_from_its_recordings_to_its_exported_model(
    tiny, listener, tones_are_speech, short_hypotheses, monkeypatch, capsys
):
    """Tones stand in for the voices, and tiny models for the real ones. `make test-models` runs the real thing."""
    pytest.importorskip("sherpa_onnx")
    monkeypatch.setattr(voices, "load_voices", lambda: [lambda text, pace: (tones.speak(text), 16_000)])
    monkeypatch.setattr(corpus, "_TEMPLATES", ["ab {}", "de {}", "{} ca", "{} ed", "ba {}"])
    monkeypatch.setattr(corpus, "_DRUGS", ["ace", "bed", "cab", "dab", "ebd"])
    monkeypatch.setattr(corpus, "_PAUSE_SECONDS_RANGE", (2.2, 2.3))  # the tiny Whisper takes only one sentence
    monkeypatch.setattr(corpus, "TRANSCRIBED_RECORDINGS", 3)
    monkeypatch.setattr(corpus, "SENTENCES_PER_RECORDING", 4)
    printed = {}
    for program, *words in shown_commands(TUTORIAL):
        if program == "cd":
            monkeypatch.chdir(*words)
            shutil.copytree(listener, "facebook/wav2vec2-base-960h")
            shutil.copytree(tiny["whisper"], "openai/whisper-tiny")
        else:
            assert program == "accel-asr"
            # The model of tones was trained on clips of a second, and does not hear longer pieces well.
            short_pieces = sets({"decode.max_seconds": 2, "decode.piece_seconds": 2}) if words[0] == "align" else []
            printed[words[0]] = command(*words, *short_pieces).out
    exec(*code_blocks(TUTORIAL, "python"), {})
    assert capsys.readouterr().out.strip() and Path("model/encoder.onnx").is_file()

    assert "family: confidence" in printed["train"], "the run must say that it does not read this field"
    (shown_job,) = code_blocks(TUTORIAL, "toml")
    language = re.compile(r"language = .*\n")  # a random Whisper hears any
    assert language.sub("", shown_job) in language.sub("", Path("job.toml").read_text())
    (suggested,) = re.findall(r"^  (.* train job.toml)$", printed["init"], re.MULTILINE)
    for page in ("README.md", TUTORIAL):
        assert next(words for words in shown_commands(page) if "train" in words) == suggested.split()


@pytest.fixture
def importable(tmp_path, monkeypatch):
    """Makes the test's folder importable, and forgets the example modules afterwards."""
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for module in ("lstm", "letters", "more_letters"):
        sys.modules.pop(module, None)


@pytest.mark.parametrize("page", ["docs/extending.md", "tests/released/extending.md"])
def test_the_documented_encoder_and_family_train(tmp_path, importable, page):
    encoder, family, *_ = code_blocks(page, "python")
    (tmp_path / "lstm.py").write_text(encoder)
    (tmp_path / "letters.py").write_text(family)
    write_job(tmp_path, base={"data.train": "train.jsonl", "data.valid": "valid.jsonl"})
    for name, setting in (("encoder", "model.encoder=lstm:Lstm"), ("family", "model.family=letters:Letters")):
        overrides = ["--set", "train.steps=2", "--set", setting, "--set", f"output_dir={name}"]
        assert "Finished at step" in command("train", "job.toml", *overrides).out


def test_the_documented_family_suggests_keys_exports_and_times_its_words(tmp_path, importable):
    _, letters, more_letters = code_blocks("docs/extending.md", "python")
    (tmp_path / "letters.py").write_text(letters)
    (tmp_path / "more_letters.py").write_text(more_letters)
    tones.write_corpus(tmp_path / "train.jsonl", tones.texts(22))
    command("init", "train.jsonl", "--family", "more_letters:MoreLetters", "--set", "output_dir=run")
    assert "hop = 320  # samples per frame" in Path("job.toml").read_text()
    command("train", "job.toml", "--set", "train.steps=2")
    command("export", "run", "-o", "exported", "--set", "model.code_dir=.")
    assert Path("exported/weights.safetensors").is_file()
    (word,) = accel_asr.load_model("run", {"model.code_dir": "."}).transcribe("train/0.wav").words
    assert word.end == pytest.approx(soundfile.info("train/0.wav").duration, abs=0.02)


def test_the_docs_name_only_fields_that_an_utterance_has():
    table = (ROOT / "docs/extending.md").read_text().partition("| Field | Holds |")[2].partition("\n\n")[0]
    names = [name for row in table.splitlines() if row for name in re.findall(r"`(\w+)`", row.split("|")[1])]
    utterance = Utterance(key="a", source="a.wav")
    assert {"key", "target", "extra"} <= set(names) and [name for name in names if not hasattr(utterance, name)] == []


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.toml")), ids=lambda path: path.stem)
def test_each_example_is_a_valid_job(path):
    assert resolve_job(JobSource(path)).output_dir == ROOT.resolve() / "runs" / path.stem


def anchors(path):
    """The anchors that GitHub gives the headings of a page."""
    text = re.sub(r"```.*?```", "", path.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings_and_the_readme_links_every_page():
    broken = []
    for page in (ROOT / page for page in PAGES):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []
    readme = (ROOT / "README.md").read_text()
    assert [page for page in PAGES if f"]({page})" not in readme] == ["README.md"]


def test_the_readmes_figures_are_those_of_the_results():
    figures = re.findall(r"\d+\.\d+(?:%| times| s\b| GB)", (ROOT / "README.md").read_text())
    results = (ROOT / "docs/results.md").read_text()
    assert figures and [figure for figure in figures if figure.removesuffix(" times") not in results] == []
