"""wav2vec2, HuBERT, w2v-BERT, Parakeet and their like as a family."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal

import torch
import transformers
from torch import Tensor

from accel_asr.data.audio.audio_io import Wave
from accel_asr.data.index.corpus import Corpus
from accel_asr.data.sampling.batches import Inputs
from accel_asr.data.sampling.selection import Problem
from accel_asr.data.utterance import Utterance
from accel_asr.errors import UserError
from accel_asr.job import DecodeSection, Job
from accel_asr.job.schema import key
from accel_asr.models.components.vocabulary import ctc_frames
from accel_asr.models.ctc import export, vocabulary
from accel_asr.models.ctc.network import Network
from accel_asr.models.ctc.vocabulary import Vocabulary
from accel_asr.models.family import Exporter
from accel_asr.models.key_rules import VOCABULARY_IS_INHERITED, Rule, RunFacts
from accel_asr.models.pretrained import acoustic, tokens
from accel_asr.models.pretrained.description import Description
from accel_asr.models.pretrained.family import CASES, PretrainedFamily, names_in, tensors_of, uses_lora
from accel_asr.models.pretrained.options import OneModelOptions
from accel_asr.models.suggestions import (
    CommentedKeys,
    InitContext,
    suggest_fine_tuning,
    suggest_max_seconds,
)
from accel_asr.utils.patterns import matches
from accel_asr.utils.text import format_count, format_list

VOCABULARY_FILE = "vocabulary.zip"

_DEFAULT_MODEL = "facebook/wav2vec2-base-960h"
_TOKENIZER_FILES = ("vocab.json", "tokenizer.json")


class CtcOptions(OneModelOptions):
    vocabulary: Literal["auto", "keep", "extend", "new"] = key(
        "auto", "keep the model's, extend it by the text's other characters, or make a new one. auto extends if it can."
    )
    train_feature_encoder: bool = key(False, "Also train the convolutions that read the samples, as in wav2vec2.")


class CtcFamily(PretrainedFamily):
    Options = CtcOptions
    adaptable = ("encoder",)
    asset_tensors: ClassVar[Mapping[str, Sequence[str]]] = {VOCABULARY_FILE: ("ctc",), "pretrained.zip": ("encoder",)}
    exporters: ClassVar[Mapping[str, Exporter]] = {"hf": export.write_hf}
    options: CtcOptions

    @classmethod
    def defaults(cls, model: Mapping[str, Any]) -> dict[str, Any]:
        return super().defaults(model) | {
            "data.batch_seconds": 30.0,
            "optim.lr": 5e-4 if uses_lora(model) else 1e-4,
            "checkpoint.exclude": ["encoder"] if uses_lora(model) else names_in(model.get("freeze")),
        }

    @classmethod
    def suggest(cls, context: InitContext) -> CommentedKeys:
        return suggest_max_seconds(context) | suggest_fine_tuning(context, "model.pretrained", _DEFAULT_MODEL)

    def training_key_rules(self, job: Job, facts: RunFacts | None) -> Iterator[Rule]:
        yield from super().training_key_rules(job, facts)
        is_frozen = any(matches(pattern, "encoder.feature_extractor") for pattern in self.options.freeze)
        yield Rule("model.train_feature_encoder", is_frozen, "since model.freeze covers it")
        if facts is not None:
            reads_samples = hasattr(self.config, "conv_dim")
            yield Rule("model.train_feature_encoder", not reads_samples, "since the model reads features, not samples")
            is_inherited = VOCABULARY_FILE in facts.inherited_assets
            yield Rule("model.vocabulary model.text_case", is_inherited, VOCABULARY_IS_INHERITED)

    def fetch(self, key: str) -> Description:
        found, folder = Description.fetch(self.source(key))
        found.extractor = acoustic.read_extractor(self.source(key), folder, found.config)
        return found

    def fit(self, corpus: Corpus, seed: int, kept: Mapping[str, bytes]) -> dict[str, bytes]:
        model = self.described["pretrained"] = self.describe("pretrained", kept)
        assets = {"pretrained.zip": model.to_bytes()}
        if VOCABULARY_FILE not in kept:
            text = "".join({character for one in corpus.sample() for character in one.target})
            assets[VOCABULARY_FILE] = self._fit_vocabulary(model.config, text, training=len(corpus) > 0).to_bytes()
        elif self.options.vocabulary in ("extend", "new"):
            raise UserError(
                "The vocabulary comes along with model.init_from. For another, add model.init_exclude = "
                '["ctc"]; or export that model, and give the export as model.pretrained.'
            )
        return assets

    def _fit_vocabulary(self, config: Any, text: str, training: bool) -> Description:
        source, choice, case = self.source("pretrained"), self.options.vocabulary, str(self.options.text_case)
        folder = source.folder()
        has_head = any("ForCTC" in name for name in config.architectures or ())
        has_one = has_head and any((folder / name).exists() for name in _TOKENIZER_FILES)
        if not has_one and (choice in ("keep", "extend") or not training):
            hint = 'Train it with model.vocabulary = "new".' if training else "Fine-tune it first."
            raise UserError(f"{source} has no CTC head with a vocabulary. {hint}")
        if choice == "new" or not has_one:
            case = "keep" if case == "auto" else case
            tokenizer = vocabulary.new_tokenizer(Vocabulary(None, 0, case, 0).spelled(text))
            about: dict[str, Any] = {"case": case, "blank": 0, "rows": len(tokenizer), "trained_rows": 0, "added": []}
            return Description(about, tokenizer=tokenizer)

        tokenizer = source.read(folder, transformers.AutoTokenizer, "tokenizer")
        if "Phoneme" in type(tokenizer).__name__:
            raise UserError(f'{source} writes phonemes, not text. Set model.vocabulary = "new".')
        wrote_lower, rows, blank = getattr(tokenizer, "do_lower_case", False), config.vocab_size, config.pad_token_id
        if wrote_lower:
            tokenizer.do_lower_case = False  # it would turn the text into capitals behind our back
        own_case = vocabulary.case_of(tokenizer)
        case = own_case if case == "auto" else case
        added = Vocabulary(tokenizer, blank, case, rows).unknown(text) if choice != "keep" else []
        if added:
            tokenizer = vocabulary.extended(tokenizer, added, rows)
            Vocabulary(tokenizer, blank, case, len(tokenizer)).require(text)
        if case == "upper" and isinstance(tokenizer, transformers.Wav2Vec2CTCTokenizer):
            # A vocabulary of capitals then reads and writes lower case, as the transcripts do.
            lower = CASES["lower"](text) == text != text.upper() if training else wrote_lower
            tokenizer.do_lower_case = tokenizer.init_kwargs["do_lower_case"] = (
                lower and self.options.text_case == "auto"
            )
        about = {"case": case, "blank": blank, "rows": len(tokenizer) if added else rows, "trained_rows": rows}
        return Description({**about, "added": added}, tokenizer=tokenizer)

    def restore(self, assets: Mapping[str, bytes]) -> None:
        super().restore(assets)
        found, model = Description.from_bytes(assets[VOCABULARY_FILE]), self.described["pretrained"]
        self.about = about = found.about
        self.vocabulary = Vocabulary(found.tokenizer, about["blank"], about["case"], about["rows"])
        self.config, self.extractor = copy.deepcopy(model.config), model.extractor
        self.config.vocab_size, self.config.pad_token_id = about["rows"], about["blank"]
        if not about["trained_rows"]:
            self.config.bos_token_id = self.config.eos_token_id = None
        with torch.device("meta"):
            hollow = self.skeleton(acoustic.KIND, self.config)
        self.frames = acoustic.Frames(hollow, self.extractor)
        self.sample_rate = self.frames.sample_rate

    def notes(self) -> list[str]:
        about = self.about
        how = "new" if not about["trained_rows"] else "the model's own"
        added = f", and {format_list(map(repr, about['added']), 12)}" if about["added"] else ""
        case = "" if about["case"] == "keep" else f"; transcripts are read in its {about['case']} case"
        notes = [f"vocabulary: {format_count(about['rows'], 'token')}, {how}{added}{case}"]
        if self.options.lora and self.options.train_feature_encoder:
            notes.append("model.train_feature_encoder has no effect: model.lora freezes the whole encoder")
        return notes

    def problem(self, utterance: Utterance, seconds: float) -> Problem | None:
        label, frames = self.vocabulary.encode(utterance.target), self.frames.count(round(seconds * self.sample_rate))
        if frames < (needed := ctc_frames(label)):
            return Problem("too short for CTC to align the text", f"{format_count(frames, 'frame')}, needs {needed}")
        if unknown := self.vocabulary.unknown(utterance.target):
            is_kept = self.options.vocabulary == "keep"
            origin = "see model.vocabulary, model.text_case" if is_kept else "which was fixed when the run began"
            reason = f"with characters outside the vocabulary ({origin})"
            return Problem(reason, format_list(f'"{one}"' for one in unknown), has_loss=True)
        return None

    def build(self) -> Network:
        model = self.skeleton(acoustic.KIND, self.config)
        acoustic.fix_unused(model, self.options.train_feature_encoder)
        runner = acoustic.Runner(self.config, self.extractor, self.frames.hop / self.sample_rate, self.augment)
        network = Network(model, runner)
        network.ctc.reset_parameters()
        return self.adapted(network, ["encoder"])

    def weights_of(self, key: str) -> Iterator[tuple[str, Tensor]]:
        model, absent = acoustic.read_model(self.source(key), self.options.allow_pickle)
        yield from acoustic.encoder_tensors(model, absent)
        head = dict(tensors_of(model, absent, {"ctc": acoustic.parts_of(model)["ctc"]}))
        if self.about["trained_rows"] and "ctc.weight" not in head:
            raise UserError(f'{self.source(key)} lacks the weights of its CTC head. Set model.vocabulary = "new".')
        for name, rows in head.items() if self.about["trained_rows"] else ():
            # New tokens start out no likelier than the least likely, so that the model is as good as it was.
            fill = float(rows.min()) if name == "ctc.bias" else 0.0
            yield name, torch.cat([rows, rows.new_full((self.about["rows"] - len(rows), *rows.shape[1:]), fill)])

    def collate(self, utterances: Sequence[Utterance], waves: Sequence[Wave]) -> Inputs:
        labels = [self.vocabulary.encode(utterance.target) for utterance in utterances]
        return {
            **self.frames.collate(waves),
            "labels": tokens.padded([[*label, 0] for label in labels], 0),
            "label_lengths": [len(label) for label in labels],
        }

    def count(self, inputs: Inputs) -> int:
        """Tokens, and one more per utterance, so that silence counts too."""
        return sum(inputs["label_lengths"]) + len(inputs["label_lengths"])

    def decode(self, model: Network, inputs: Inputs, settings: DecodeSection) -> list[str]:
        inputs["log_probs"] = model.log_probs(**inputs)
        paths = zip(inputs["log_probs"].argmax(-1).tolist(), inputs["frames"], strict=True)
        return [self.vocabulary.decode(path[:frames]) for path, frames in paths]
