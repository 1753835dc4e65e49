"""From an utterance to the inputs and the targets of Whisper's decoder."""

from collections.abc import Callable
from dataclasses import dataclass

from accel_asr.data.manifests.cues import CUES, PREVIOUS, Cue, cues_of
from accel_asr.data.sampling.selection import Problem
from accel_asr.data.utterance import Utterance
from accel_asr.models.pretrained.tokens import UNSCORED
from accel_asr.models.whisper.labels import SPECIAL_TOKEN, Labels
from accel_asr.models.whisper.timing import PROMPT

Example = tuple[list[int], list[int]]


@dataclass(frozen=True)
class Examples:
    labels: Labels
    case: Callable[[str], str]
    positions: int
    last_frame: int
    is_timed: bool
    marks_silence: bool  # false for the runs that began before silence had its token

    def problem(self, utterance: Utterance) -> Problem | None:
        try:
            for name in (CUES, PREVIOUS) if self.marks_silence else ():
                cues_of(utterance, name)
        except ValueError:
            return Problem(f'with "{CUES}" or "{PREVIOUS}" that are no rising list of a start, an end and a text')
        return None

    def of(self, utterance: Utterance, code: str | None) -> Example:
        """With timestamps if it has cues, and after a prompt if it has one, as far as each fits."""
        inputs, targets = self.untimed(utterance, code)
        cues = self._sound_cues(utterance)
        timed = None if cues is None else self._example(utterance, code, self._timed(cues), True)
        if is_timed := timed is not None and len(timed[0]) <= self.positions:
            inputs, targets = timed
        # Runtimes give at most half of the positions to the text before.
        room = min(self.positions // 2, self.positions - len(inputs)) - 1
        if room > 0 and (
            previous := [one for one in utterance.extra.get(PROMPT) or () if not SPECIAL_TOKEN.search(one[2])]
        ):
            untimed = (token for *_, text in previous for token in self.labels.encode(self.case(text)))
            prompt = [self.labels.before, *(self._timed(previous) if is_timed else list(untimed))[-room:]]
            return [*prompt, *inputs], [*[UNSCORED] * len(prompt), *targets]
        return inputs, targets

    def untimed(self, utterance: Utterance, code: str | None) -> Example:
        return self._example(utterance, code, self.labels.encode(self.case(utterance.target)), False)

    def _sound_cues(self, utterance: Utterance) -> list[Cue] | None:
        """A row that has no loss for its cues is still decoded."""
        try:
            return cues_of(utterance) if self.is_timed else None
        except ValueError:
            return None

    def _timed(self, cues: list[Cue]) -> list[int]:
        return self.labels.encode_cues([(start, end, self.case(text)) for start, end, text in cues], self.last_frame)

    def _example(self, utterance: Utterance, code: str | None, tokens: list[int], timed: bool) -> Example:
        heard = self.labels.languages[code] if code else UNSCORED
        heard = self.labels.no_speech if self.marks_silence and not utterance.target else heard
        return self.labels.example(code or "en", tokens, timed, heard)
