"""The keys that `init` suggests for some data, each with its comment."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.filesize import decimal

from accel_asr import scoring
from accel_asr.cli.init.dataset_layout import DatasetLayout, set_name
from accel_asr.cli.init.job_file import Keys
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.manifests.cues import cues_of
from accel_asr.data.manifests.tree import SUBTITLE_SUFFIXES
from accel_asr.engine import memory
from accel_asr.engine.devices import choose_device_type
from accel_asr.job.values import model_source
from accel_asr.run_dir.stored_job import device_setting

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
_SUBWORD_HOURS = 50
_SLICE_ROWS = 5_000_000
_SAMPLED = 5000
_WINDOW_SECONDS = 15


def set_keys(survey: DatasetLayout, given: Mapping[str, Any]) -> Keys:
    """For the sets that were found. `--set` adds its own later."""
    own_roots = survey.roots.own
    train = [{"path": path, "audio_root": own_roots[path]} if path in own_roots else path for path in survey.train]
    keys: Keys = {"data.train": (train if own_roots or len(train) > 1 else train[0], "")}
    if not survey.valid and len(survey.rows) > 1 and not {"data.valid", "data.hold_out"} & set(given):
        share, by = survey.hold_out()
        keys["data.hold_out"] = (share, "the data has no validation set, so this share is kept back")
        keys |= {"data.hold_out_by": (by, f"no {by} is on both sides")} if by != "utterance" else {}
    elif not survey.valid and given.get("data.hold_out") and (by := survey.hold_out()[1]) != "utterance":
        keys["data.hold_out_by"] = (by, f"no {by} is on both sides")
    for kind, sets in (("valid", survey.valid), ("test", survey.test)):
        gets_more = any(name.startswith(f"data.{kind}.") for name in given)
        named = dict[str, Path]()
        for path in sets:
            if not (gets_more and path in survey.chosen):
                named[path.name if set_name(path) in named else set_name(path)] = path
        if named:
            keys[f"data.{kind}"] = (named if gets_more or len(named) > 1 else next(iter(sets)), "")
    if survey.roots.shared:
        keys["data.audio_root"] = (survey.roots.shared, "where the manifests' relative paths start")
    return keys


def data_keys(survey: DatasetLayout, corpus: Corpus, family: str) -> Keys:
    keys = Keys()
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


def model_keys(family: str, pretrained: str | None, corpus: Corpus) -> Keys:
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
    if family not in _BASES:  # one of the user's own
        return {"train.epochs": (epochs, "")}
    source = model_source(str(pretrained or _BASES[family]), None)
    base = (source, "a hub id or a folder")
    keys = {"model.family": (family, "")}
    if family == "speech-llm":
        keys |= {"model.encoder": (_BASES["whisper"], ""), "model.llm": base}
    else:
        keys["model.pretrained"] = base
    if family == "funasr" and isinstance(source, str):
        keys["model.hub"] = ("ms", "it is downloaded from ModelScope; hf is Hugging Face")
    elif family == "funasr" and Path(source).is_file():
        keys["model.pretrained"], tuning_epochs = (base[0], "the network, with random weights"), epochs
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


def gpu_budget(overrides: Sequence[str]) -> Keys:
    """For a job that will take a GPU. The families' own budgets are sized for a CPU."""
    setting, comment = device_setting(overrides), "the first start finds the largest micro-batch for the GPU"
    if setting in ("auto", "cuda") and choose_device_type("auto") == "cuda":
        size = decimal(memory.total(torch.device("cuda")))
        return {"data.batch_seconds": ("auto", f"{comment} ({torch.cuda.get_device_name()}, {size})")}
    return {"data.batch_seconds": ("auto", comment)} if setting == "cuda" else {}
