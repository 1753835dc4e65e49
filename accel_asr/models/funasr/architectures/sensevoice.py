"""SenseVoice, a CTC model that writes four tags before the text, such as `<|en|><|NEUTRAL|><|Speech|><|woitn|>`.

The tags give the language, the emotion, the audio event, and whether the text has inverse text normalisation (ITN),
that is, punctuation and numerals. Four learnt *query* embeddings go before the encoder's input, one for each tag.
The first and the last query tell the model which language to write, and whether to write it with ITN.
A *stack* is one frame of the encoder's input: several filter-bank frames that the front end has joined.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from accel_asr.data.sampling.batches import Inputs
from accel_asr.data.sampling.problems import Problem
from accel_asr.data.utterance import Utterance
from accel_asr.errors import UserError
from accel_asr.models.components.ctc_alignment import CtcAligner
from accel_asr.models.components.ctc_search import Tokens, ctc_greedy
from accel_asr.models.components.vocabulary import BLANK
from accel_asr.models.funasr import funasr_private
from accel_asr.models.funasr.architectures.base import Architecture
from accel_asr.models.funasr.config import Config
from accel_asr.models.funasr.frontend import Frontend
from accel_asr.models.funasr.network import Network
from accel_asr.models.funasr.options import FunasrDecoding, FunasrOptions
from accel_asr.models.transcript import Transcript
from accel_asr.utils.text import format_list


class Tags(NamedTuple):
    """One string for each of the four tags, in the model's order. A tag is held without its `<|` and `|>`."""

    language: str
    emotion: str
    event: str
    itn: str


# For each tag, the field of a manifest row that gives it, and the job key that gives it for rows without that field.
_MANIFEST_FIELDS = Tags("text_language", "emo_target", "event_target", "with_or_wo_itn")
_JOB_KEYS_OF_DEFAULTS = Tags("model.language", "model.emotion", "model.event", "model.itn")

_TAG_PATTERN = re.compile(r"<\|([^|]*)\|>")
_WITH_ITN = "withitn"
_WITHOUT_ITN = "woitn"
_EMOTION_AND_EVENT_QUERIES = (1, 2)  # these rows of the query embedding are the same for every utterance


def _strip_brackets(tag: object) -> str:
    return str(tag).strip().removeprefix("<|").removesuffix("|>")


def _read_default_tags(options: FunasrOptions) -> Tags:
    """Returns the tags that the job sets for manifest rows which lack their own."""
    return Tags(
        language=_strip_brackets(options.language),
        emotion=_strip_brackets(options.emotion),
        event=_strip_brackets(options.event),
        itn=_WITH_ITN if options.itn else _WITHOUT_ITN,
    )


def _read_tags(utterance: Utterance, defaults: Tags) -> Tags:
    """Returns the tags in the utterance's manifest row, with the defaults for those that it lacks."""
    # The manifest reader has already put "text_language" into `utterance.language`.
    values = [utterance.language, *(utterance.extra.get(field) for field in _MANIFEST_FIELDS[1:])]
    tags = Tags(
        *(_strip_brackets(value) if value else default for value, default in zip(values, defaults, strict=True))
    )
    has_region = tags.language[2:3] in ("-", "_")  # as in en-GB, whose tag is just `en`
    if has_region:
        return tags._replace(language=re.split("[-_]", tags.language)[0])
    return tags


class SenseVoice(Architecture):
    """Puts each row's four tags before its label, and decodes its CTC head."""

    methods = ("greedy", "beam")
    biased_methods = ("beam",)
    lora_parts = ("encoder",)
    has_word_times = True
    exclusive_job_keys = (*_JOB_KEYS_OF_DEFAULTS, "decode.language", "decode.tags")

    def __init__(self, config: Config, tokenizer: Any, options: FunasrOptions, place: str) -> None:
        super().__init__(config, tokenizer, options, place)
        self.ctc_weight = 1.0  # SenseVoice has no decoder, whatever the config says
        sentencepiece = funasr_private.find_sentencepiece(tokenizer)
        if sentencepiece is None:
            raise UserError(f"{place}: SenseVoice needs the SentencepiecesTokenizer, which holds its tags.")

        self._tag_ids: dict[str, int] = {}  # maps each tag, in lower case and without brackets, to its token id
        for token_id in range(tokenizer.get_vocab_size()):
            piece = sentencepiece.id_to_piece(token_id)
            if _TAG_PATTERN.fullmatch(piece):
                self._tag_ids[_strip_brackets(piece).lower()] = token_id

        self._default_tags = _read_default_tags(options)
        for job_key, tag in zip(_JOB_KEYS_OF_DEFAULTS, self._default_tags, strict=True):
            if tag.lower() not in self._tag_ids:
                known_tags = format_list(self._tag_ids, 20)
                raise UserError(f"{job_key}: the vocabulary has no <|{tag}|>. Its tags are {known_tags}.")

    @classmethod
    def list_tags(cls, utterances: Iterable[Utterance], options: FunasrOptions) -> list[str]:
        defaults = _read_default_tags(options)
        used_tags = sorted({tag for utterance in utterances for tag in _read_tags(utterance, defaults)})
        # Tags that differ only in letter case become one token.
        spellings = {tag.lower(): tag for tag in (*used_tags, *defaults, _WITHOUT_ITN, _WITH_ITN)}
        return [f"<|{tag}|>" for tag in spellings.values()]

    @property
    def metrics(self) -> tuple[str, ...]:
        return ("ctc_loss", "tag_acc")

    def notes(self) -> list[str]:
        tags = "".join(f"<|{tag}|>" for tag in self._default_tags)
        return [f"a row's missing tags are {tags}, by model.language, model.emotion, model.event and model.itn"]

    def export_config(self) -> dict[str, Any]:
        return {"use_itn": self.options.itn}

    def build_network(self, funasr_model: Any, frontend: Frontend) -> Network:
        funasr_private.set_tag_ids(funasr_model, self._tag_ids)
        return super().build_network(funasr_model, frontend)

    def _is_valid_tag(self, field: str, tag: str) -> bool:
        """Returns whether the model can take that tag as the value of a manifest field."""
        if field == _MANIFEST_FIELDS.itn and tag.lower() not in (_WITH_ITN, _WITHOUT_ITN):
            return False
        return tag.lower() in self._tag_ids

    def find_problem(self, utterance: Utterance, stacks: int) -> Problem | None:
        for field, tag in zip(_MANIFEST_FIELDS, _read_tags(utterance, self._default_tags), strict=True):
            if not self._is_valid_tag(field, tag):
                return Problem(f'with a "{field}" that the model lacks', f"<|{tag}|>")
        if tag_in_text := _TAG_PATTERN.search(utterance.target):
            return Problem("with a tag in the text, where it belongs in a field of its own", tag_in_text[0])
        return super().find_problem(utterance, stacks)

    def _read_valid_tags(self, utterance: Utterance) -> Tags:
        """Returns the utterance's tags in lower case, with the default in place of any that the model lacks.

        Training leaves such a row out, but validation still decodes it.
        """
        tags = _read_tags(utterance, self._default_tags)
        valid_tags = []
        for field, tag, default in zip(_MANIFEST_FIELDS, tags, self._default_tags, strict=True):
            valid_tags.append(tag.lower() if self._is_valid_tag(field, tag) else default.lower())
        return Tags(*valid_tags)

    def collate(self, utterances: Sequence[Utterance], stacks: Sequence[int]) -> Inputs:
        labels = []
        itn_tags = []
        for utterance in utterances:
            tags = self._read_valid_tags(utterance)
            labels.append([self._tag_ids[tag] for tag in tags] + self.encode_transcript(utterance))
            itn_tags.append(tags.itn)
        # SenseVoice's CTC loss and tag loss are both means over the utterances, even with `length_normalized_loss`.
        return {**self._collate_labels(labels), "count": len(labels), "itn_tags": itn_tags}

    def decode(self, network: Network, inputs: Inputs, settings: FunasrDecoding) -> list[str]:
        hypotheses = self._search(*self._log_probs(network, inputs, settings), settings)
        detokenize = self.tokenizer.decode if settings.tags else self._detokenize_without_tags
        return [detokenize(list(token_ids)) for token_ids in hypotheses]

    def decode_with_words(self, network: Network, inputs: Inputs, settings: FunasrDecoding) -> list[Transcript]:
        log_probs, lengths = self._log_probs(network, inputs, settings)
        frontend = network.frontend.settings
        frame_seconds = frontend.lfr_n * frontend.hop_samples / frontend.fs
        # The frames of the queries come before those of the audio.
        aligner = CtcAligner(BLANK, self._detokenize_without_tags, frame_seconds, -len(Tags._fields) * frame_seconds)
        transcripts = []
        for row, token_ids in enumerate(self._search(log_probs, lengths, settings)):
            transcript = aligner.align(log_probs[row, : lengths[row]], token_ids, inputs["seconds"][row])
            if settings.tags:
                transcript = replace(transcript, text=self.tokenizer.decode(list(token_ids)))
            transcripts.append(transcript)
        return transcripts

    def _search(self, log_probs: torch.Tensor, lengths: list[int], settings: FunasrDecoding) -> list[Tokens]:
        """Returns each row's tags and text. The beam search finds only text, so the tags are always the greedy ones."""
        greedy_rows = ctc_greedy(log_probs, lengths, BLANK)
        if settings.method != "beam":
            return greedy_rows
        tag_ids = set(self._tag_ids.values())
        tag_rows = [tuple(token for token in row if token in tag_ids) for row in greedy_rows]
        text_rows = self._search_ctc_beam(log_probs, lengths, settings)
        return [tags + text for tags, text in zip(tag_rows, text_rows, strict=True)]

    def _detokenize_without_tags(self, token_ids: list[int]) -> str:
        return " ".join(_TAG_PATTERN.sub("", self.tokenizer.decode(token_ids)).split())

    def _log_probs(self, network: Network, inputs: Inputs, settings: FunasrDecoding) -> tuple[torch.Tensor, list[int]]:
        """Returns the tokens' log-probabilities as (batch, frames, tokens), and each row's number of frames."""
        model = network.funasr_model
        language_queries = funasr_private.language_queries(model)
        language_query = language_queries.get(_strip_brackets(settings.language).lower())
        if language_query is None:
            languages = format_list(language_queries, 12)
            raise UserError(f'decode.language is "{settings.language}", but can be {languages}.')

        features, stacks = network.frontend(inputs["waves"], inputs["frames"])
        if model.normalize is not None:
            features, stacks = model.normalize(features, stacks)
        itn_queries = funasr_private.itn_queries(model)
        query_ids = [[language_query, *_EMOTION_AND_EVENT_QUERIES, itn_queries[tag]] for tag in inputs["itn_tags"]]
        queries = model.embed(stacks.new_tensor(query_ids))  # (batch, 4, stack width)
        features = torch.cat([queries, features], 1)
        encoded, lengths = self._encode_for_decoding(model.encoder, features, stacks + queries.shape[1])
        return model.ctc.log_softmax(encoded), lengths.tolist()
