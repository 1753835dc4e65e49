"""`init`: a short job that fits some data."""

import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tomlkit
import torch
from rich.filesize import decimal

from accel_asr import scoring
from accel_asr.data.corpus import Corpus
from accel_asr.data.cues import cues_of
from accel_asr.data.formats.tree import SUBTITLE_SUFFIXES
from accel_asr.data.manifest import Utterance
from accel_asr.data.selection import Selection
from accel_asr.engine import memory
from accel_asr.engine.devices import choose_device_type
from accel_asr.errors import UserError, import_extra, listed
from accel_asr.job.source import JobSource, parse_override
from accel_asr.job.values import absolute, model_source
from accel_asr.models.registry import FAMILIES, family_for, resolve_job
from accel_asr.reporting.findings import size_in_words
from accel_asr.run import outputs
from accel_asr.run.drafts import Keys, spelled, to_text, with_overrides
from accel_asr.run.jobs import device_setting, job_around
from accel_asr.run.survey import Survey, set_name

_BASES = {
    "whisper": "openai/whisper-small",
    "ctc": "facebook/wav2vec2-base-960h",
    "speech-llm": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "funasr": "iic/SenseVoiceSmall",
}
# From this many hours on: the Conformer's size, its epochs, and a pretrained model's epochs.
_BY_HOURS = {
    0: ("tiny", 40, 5),
    5: ("small", 60, 4),
    50: ("base", 50, 3),
    2000: ("large", 15, 1),
    20_000: ("large", 4, 1),
}
_FEW_HOURS, _SUBWORD_HOURS = 5, 50
_SLICE_ROWS = 5_000_000
_SAMPLED = 5000
_WINDOW_SECONDS = 15


def write_job(data: Path, family: str | None, pretrained: str | None, target: Path, overrides: Sequence[str]) -> str:
    """Returns what was done, in words."""
    output = outputs.claim_file(target)
    data, folder = absolute(data), absolute(target).parent
    name = set_name(data) if target.stem == "job" else target.stem
    if data.suffix.lower() in (".yaml", ".yml") or all((data / one).is_file() for one in ("config.yaml", "model.pt")):
        if (family or "funasr").lower() != "funasr":
            raise UserError(f"{data} is FunASR's, so --family can only be funasr.")
        text, notes = _translated(data, pretrained, name, folder, overrides)
    else:
        text, notes = _fitted(data, _family(family, pretrained), pretrained, name, folder, overrides)
    output.write(text.encode())
    quoted = shlex.quote(str(target))
    next_steps = ["Next:", f"  accel-asr check {quoted}", f"  accelerate launch -m accel_asr train {quoted}"]
    return "\n".join([f"Wrote {target}:", "", text, *notes, *next_steps])


def _fitted(
    data: Path, family: str, pretrained: str | None, name: str, folder: Path, overrides: Sequence[str]
) -> tuple[str, list[str]]:
    """The job for some data, and notes on it."""
    given = [one for one in overrides if parse_override(one)[0].startswith("data.")]
    survey = Survey.of(data, resolve_job(job_around({"train": str(data)}, given)).data)
    corpus = Corpus.of(survey.rows)
    keys: Keys = {"output_dir": (f"runs/{name}", ""), **_data_keys(survey, corpus, family, folder)}
    keys |= _model_keys(family, pretrained, corpus, folder)
    if survey.rows.has_cues and family == "whisper":
        keys["model.window"] = ("full", "these windows are long, so trimming them saves little")
        keys["data.batch_seconds"] = (60, "")
    keys |= _gpu_budget(overrides)
    heading = f"{size_in_words(len(corpus), float(corpus.seconds.sum()))}. Relative paths start at this file."
    text = with_overrides(to_text(keys, [heading], folder), overrides, folder)
    settings = resolve_job(JobSource(folder / "job.toml", text=text)).data
    left_out = Selection.without_a_model(survey.rows, survey.scored_rows, settings).left_out
    notes = [*survey.notes, *(f"To be left out: {line}" for line in left_out.lines())]
    if uncovered := survey.rows.uncovered_seconds:
        notes.append(
            f"No text covers {uncovered:,.1f} s of the speech, so it is not trained on. `check` gives the places."
        )
    if family == "conformer" and corpus.seconds.sum() < 3600 * _FEW_HOURS:
        notes.append("This is little speech to learn from scratch. --family whisper fine-tunes a pretrained model.")
    return text, notes


def _gpu_budget(overrides: Sequence[str]) -> Keys:
    """For a job that will take a GPU. The families' own budgets are sized for a CPU."""
    setting, comment = device_setting(overrides), "the first start finds the largest micro-batch for the GPU"
    if setting in ("auto", "cuda") and choose_device_type("auto") == "cuda":
        size = decimal(memory.total(torch.device("cuda")))
        return {"data.batch_seconds": ("auto", f"{comment} ({torch.cuda.get_device_name()}, {size})")}
    return {"data.batch_seconds": ("auto", comment)} if setting == "cuda" else {}


def _translated(
    config: Path, pretrained: str | None, name: str, folder: Path, overrides: Sequence[str]
) -> tuple[str, list[str]]:
    """The job for a FunASR config, and notes on it."""
    import_extra("omegaconf", "funasr")
    from accel_asr.run.translating import Translation

    made, notes = Translation.of(config, model_source(pretrained, None) if pretrained else None), []
    keys: Keys = {"output_dir": (f"runs/{name}", ""), "data.train": ("train.jsonl", ""), **made.keys}
    if not keys.keys() & {"data.batch_seconds", "data.batch_size"}:
        keys |= _gpu_budget(overrides)
    if "data.train" not in {*made.keys, *dict(map(parse_override, overrides))}:
        notes.append("The config names no training data: set data.train, and data.valid, in the job.")
    heading = [f"Translated from FunASR's {spelled(made.path, folder)}. Relative paths start at this file."]
    heading += ["These options have no equivalent:"] * bool(made.left)
    heading += [f"  {line}" for line in made.without_equivalent]
    try:
        resolve_job(JobSource(folder / "job.toml", text=(text := to_text(keys, heading, folder))))
    except UserError as error:
        raise UserError(f"{made.path} makes no sound job: {str(error).partition(': ')[2]}") from None
    return with_overrides(text, overrides, folder), notes


def _family(family: str | None, pretrained: str | None) -> str:
    if family is None and pretrained is not None:
        return family_for(model_source(pretrained, None), "--pretrained")
    family = (family or "conformer").lower()
    if family not in FAMILIES:
        raise UserError(f'--family is one of {listed(FAMILIES)}, not "{family}".')
    if family == "conformer" and pretrained is not None:
        raise UserError("--pretrained has no effect on the conformer, which trains from scratch.")
    return family


def _data_keys(survey: Survey, corpus: Corpus, family: str, folder: Path) -> Keys:
    train = [spelled(path, folder) for path in survey.train]
    keys: Keys = {"data.train": (train[0] if len(train) == 1 else train, "")}
    if not survey.valid and len(corpus) > 1:
        share, by = survey.hold_out()
        keys["data.hold_out"] = (share, "the data has no validation set, so this share is kept back")
        keys |= {"data.hold_out_by": (by, f"no {by} is on both sides")} if by != "utterance" else {}
    for kind, sets in (("valid", survey.valid), ("test", survey.test)):
        named = tomlkit.inline_table()
        for path in sets:
            named[path.name if set_name(path) in named else set_name(path)] = spelled(path, folder)
        keys |= {f"data.{kind}": (named if len(sets) > 1 else next(iter(named.values())), "")} if sets else {}
    if survey.audio_root:
        keys["data.audio_root"] = (spelled(survey.audio_root, folder), "where the manifests' relative paths start")
    if survey.rows.has_cues and family == "whisper":
        # Subtitles cover all the speech, but a table may hold only a selection.
        is_subtitled = str(survey.rows[0].manifest).lower().endswith(SUBTITLE_SUFFIXES)
        keys["data.gap_share"] = (float(is_subtitled), "of the long gaps between cues, learnt as no speech")
    elif survey.rows.has_cues:
        longest = max(end - start for one in corpus.sample() for start, end, _ in cues_of(one) or [(0, 0, "")])
        keys["data.max_seconds"] = (int(np.clip(np.ceil(longest), _WINDOW_SECONDS, 30)), "cues are joined up to this")
    elif family != "whisper" and (longest := np.quantile(corpus.seconds, 0.99, method="higher")) > 30:
        keys["data.max_seconds"] = (int(min(np.ceil(longest), 120)), "longer utterances are left out")
    if len(corpus) > 2 * _SLICE_ROWS:
        keys["data.slices"] = (len(corpus) // _SLICE_ROWS, "an epoch visits the corpus in parts, to save memory")
    return keys


def _model_keys(family: str, pretrained: str | None, corpus: Corpus, folder: Path) -> Keys:
    hours, step = corpus.seconds.sum() / 3600, len(corpus) // _SAMPLED + 1
    size, epochs, tuning_epochs = _BY_HOURS[max(least for least in _BY_HOURS if least <= hours)]
    sample = Corpus(corpus.utterances[::step], corpus.seconds[::step])
    if family == "conformer":
        keys: Keys = {"model.size": (size, "tiny, small, base or large")}
        if hours >= _SUBWORD_HOURS and not scoring.is_unspaced(" ".join(one.target for one in sample.utterances)):
            keys["model.vocabulary"] = ("unigram", "subwords")
        else:
            keys |= _room_for_characters(sample)
        return keys | {"train.epochs": (epochs, "")}
    source = model_source(pretrained or _BASES[family], None)
    base = (spelled(source, folder) if isinstance(source, Path) else source, "a hub id or a folder")
    keys = {"model.family": (family, "")}
    if family == "speech-llm":
        keys |= {"model.encoder": (_BASES["whisper"], ""), "model.llm": base}
    else:
        keys["model.pretrained"] = base
    if family == "funasr" and isinstance(source, str):
        keys["model.hub"] = ("ms", "it is downloaded from ModelScope; hf is Hugging Face")
    elif family == "funasr" and Path(source).is_file():
        keys["model.pretrained"], tuning_epochs = (base[0], "the network, with random weights"), epochs
    keys |= _whisper_languages(corpus.sample()) if family == "whisper" else {}
    return keys | {"train.epochs": (tuning_epochs, "")}


def _room_for_characters(sample: Corpus) -> Keys:
    """CTC needs a frame for each character, and one between two that are the same."""
    needed = np.array([len(one.target) + sum(map(str.__eq__, one.target, one.target[1:])) for one in sample.utterances])
    choices: list[tuple[int, float, Keys]] = [
        (4, 0.0, {}),
        (4, 0.05, {"model.pad_seconds": (0.05, "some clips would have fewer frames than characters")}),
        (2, 0.0, {"model.subsampling": (2, "at the usual 4, some clips would have fewer frames than characters")}),
    ]
    short = [np.mean((sample.seconds + 2 * pad - 0.025) * 100 // rate < needed) for rate, pad, _ in choices]
    return next(keys for share, (*_, keys) in zip(short, choices, strict=True) if share <= min(short) + 0.005)


def _whisper_languages(utterances: Sequence[Utterance]) -> Keys:
    import_extra("transformers", "pretrained")
    from accel_asr.models.whisper.labels import is_known_language

    counts = Counter(one.language for one in utterances)
    languages, keys = [one for one, _ in counts.most_common() if one], Keys()
    if languages and (len(languages) == 1 or None in counts):
        keys["model.language"] = (languages[0], "")
    if new := [one for one in languages if not is_known_language(one)]:
        borrowed = tomlkit.inline_table()
        spare = (
            code for code in ("sw", "ha", "yo", "so", "mg", "sn", "ln", "haw", "mi", "su") if code not in languages
        )
        borrowed.update({one: next(spare, "en") for one in new})
        keys["model.borrow_language"] = (
            borrowed,
            "Whisper lacks it, so it takes another's token; a related one is best",
        )
    return keys
