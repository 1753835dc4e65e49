"""SenseVoice: CTC, after four tags of language, emotion, event and inverse text normalisation (ITN)."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from accel_asr.data.sampling.batches import Inputs
from accel_asr.data.sampling.selection import Problem
from accel_asr.data.utterance import Utterance
from accel_asr.errors import UserError
from accel_asr.models.conformer.search import ctc_greedy
from accel_asr.models.funasr.architectures.base import Architecture, Network
from accel_asr.models.funasr.frontend import Frontend
from accel_asr.models.funasr.options import FunasrDecoding, FunasrOptions
from accel_asr.utils.text import format_list

_TAG = re.compile(r"<\|([^|]*)\|>")
_FIELDS = ("text_language", "emo_target", "event_target", "with_or_wo_itn")
_STYLES = ("woitn", "withitn")
_EMOTION_AND_EVENT = (1, 2)  # the rows of the model's queries


def _bare(tag: object) -> str:
    return str(tag).strip().removeprefix("<|").removesuffix("|>")


def _defaults(options: FunasrOptions) -> list[str]:
    return [_bare(one) for one in (options.language, options.emotion, options.event, _STYLES[options.itn])]


def _tags(utterance: Utterance, defaults: Sequence[str]) -> list[str]:
    given = [utterance.language, *map(utterance.extra.get, _FIELDS[1:])]
    tags = [_bare(one) if one else default for one, default in zip(given, defaults, strict=True)]
    return [re.split("[-_]", tags[0])[0] if tags[0][2:3] in ("-", "_") else tags[0], *tags[1:]]  # en-GB is en


class SenseVoice(Architecture):
    adaptable = ("encoder",)
    own_options = ("model.language", "model.emotion", "model.event", "model.itn", "decode.language", "decode.tags")

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if not hasattr(self.tokenizer, "sp"):
            raise UserError(f"{self.place}: SenseVoice needs the SentencepiecesTokenizer, which holds its tags.")
        pieces = map(self.tokenizer.sp.id_to_piece, range(self.tokenizer.get_vocab_size()))
        self._ids = {_bare(one).lower(): number for number, one in enumerate(pieces) if _TAG.fullmatch(one)}
        self._defaults, self.ctc_weight = _defaults(self.options), 1.0
        for name, tag in zip(self.own_options, self._defaults, strict=False):
            if tag.lower() not in self._ids:
                raise UserError(f"{name}: the vocabulary has no <|{tag}|>. Its tags are {format_list(self._ids, 20)}.")

    @classmethod
    def tags(cls, utterances: Iterable[Utterance], options: FunasrOptions) -> list[str]:
        defaults = _defaults(options)
        found = sorted({tag for one in utterances for tag in _tags(one, defaults)})
        return [f"<|{tag}|>" for tag in {tag.lower(): tag for tag in (*found, *defaults, *_STYLES)}.values()]

    @property
    def metrics(self) -> tuple[str, ...]:
        return ("ctc_loss", "tag_acc")

    def notes(self) -> list[str]:
        tags = "".join(f"<|{tag}|>" for tag in self._defaults)
        return [f"a row's missing tags are {tags}, by model.language, model.emotion, model.event and model.itn"]

    def decoding_config(self) -> dict[str, Any]:
        return {"use_itn": self.options.itn}

    def network(self, whole: Any, frontend: Frontend) -> Network:
        # FunASR has the tags' numbers in the published vocabulary built in. Any other has its own.
        whole.lid_int_dict = {self._ids[tag]: row for tag, row in whole.lid_dict.items() if tag in self._ids}
        whole.textnorm_int_dict = {self._ids[tag]: row for tag, row in whole.textnorm_dict.items() if tag in self._ids}
        return super().network(whole, frontend)

    def _is_known(self, field: str, tag: str) -> bool:
        return tag.lower() in self._ids and (field != _FIELDS[-1] or tag.lower() in _STYLES)

    def problem(self, utterance: Utterance, stacks: int) -> Problem | None:
        for field, tag in zip(_FIELDS, _tags(utterance, self._defaults), strict=True):
            if not self._is_known(field, tag):
                return Problem(f'with a "{field}" that the model lacks', f"<|{tag}|>")
        if found := _TAG.search(utterance.target):
            return Problem("with a tag in the text, where it belongs in a field of its own", found[0])
        return super().problem(utterance, stacks)

    def collate(self, utterances: Sequence[Utterance], stacks: Sequence[int]) -> Inputs:
        labels, styles = [], []
        for one in utterances:  # a row with an unknown tag is still decoded
            given = zip(_FIELDS, _tags(one, self._defaults), self._defaults, strict=True)
            tags = [(tag if self._is_known(field, tag) else default).lower() for field, tag, default in given]
            labels.append([*(self._ids[tag] for tag in tags), *self.label(one)])
            styles.append(tags[-1])
        # Both of its losses are means over the utterances, whatever weight it reports.
        return {**self._batch(labels), "count": len(labels), "styles": styles}

    def decode(self, model: Network, inputs: Inputs, settings: FunasrDecoding) -> list[str]:
        whole, (features, stacks) = model.whole, model.frontend(inputs["waves"], inputs["frames"])
        if (language := whole.lid_dict.get(_bare(settings.language).lower())) is None:
            raise UserError(f'decode.language is "{settings.language}", but can be {format_list(whole.lid_dict, 12)}.')
        if whole.normalize is not None:
            features, stacks = whole.normalize(features, stacks)
        rows = [[language, *_EMOTION_AND_EVENT, whole.textnorm_dict[style]] for style in inputs["styles"]]
        queries = whole.embed(stacks.new_tensor(rows))
        memory, lengths = self.encoded(whole.encoder, torch.cat([queries, features], 1), stacks + len(_FIELDS))
        found = ctc_greedy(whole.ctc.log_softmax(memory), lengths.tolist())
        texts = [self.tokenizer.decode(list(tokens)) for tokens in found]
        return texts if settings.tags else [" ".join(_TAG.sub("", text).split()) for text in texts]
