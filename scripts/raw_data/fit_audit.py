"""Fits the weights of `audit`, and writes them to `accel_asr/inference/auditing/weights.py`. It reads no test split.

    python -m scripts.raw_data.fit_audit [--precision P]

It also prints the share of the rows that are suspect in a cross-validation, for each model, corpus and corruption.
"""

import itertools
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import torch
import typer

from accel_asr.data.index.corpus import Corpus
from accel_asr.data.utterance import Utterance
from accel_asr.inference.auditing import suspicion, weights
from accel_asr.inference.auditing.evidence import decode_without_text, gather_evidence
from accel_asr.inference.auditing.signs import ModelSigns, TextSigns, measure_signs
from accel_asr.inference.recognizer import Recognizer, decoding_ranks
from scripts.raw_data import material
from scripts.raw_data.corruptions import Corruption, can_corrupt, corrupt

_ALL_SIGNS = TextSigns._fields + ModelSigns._fields
_L2_PENALTY = 0.2
_FOLDS = 5
_HEADER = f'''"""The weight of each sign of a wrong transcript, as `scripts.raw_data.fit_audit` wrote it."""

from collections.abc import Mapping, Sequence

# A sign has a weight for each kind of wrong transcript: {", ".join(Corruption)}.
Table = Mapping[str, Sequence[float]]
'''


class Example(NamedTuple):
    """A clip with a right or a wrong transcript, as one model heard it."""

    group: str  # the model and the corpus
    row: int  # the clip's position in its corpus
    corruption: Corruption | None  # None for a right transcript
    signs: dict[str, float]  # empty if the model heard just that transcript


def read_corpora() -> dict[str, list[Utterance]]:
    corpora = {
        "speechocean": material.read_split("speechocean", "valid"),
        "librispeech": material.read_split("librispeech", "train")[::2],
    }
    return {name: list(filter(can_corrupt, clips)) for name, clips in corpora.items()}


def gather_examples(model: material.Model, corpus: str, clips: Sequence[Utterance]) -> Iterator[Example]:
    """Audits each clip with its right transcript, and with a wrong one."""
    generator = random.Random(model.name)
    kinds = list(itertools.islice(itertools.cycle(Corruption), len(clips)))
    generator.shuffle(kinds)
    right = Corpus.measured(clips)
    wrong_clips = [corrupt(clip, kind, clips, generator) for clip, kind in zip(clips, kinds, strict=True)]
    with closing(decoding_ranks([])) as ranks:
        recognizer = Recognizer.load(model.name, model.settings, None, ranks, "audit")
        decoded = decode_without_text(recognizer, right, recognizer.progress("Decoding", float(right.seconds.sum())))
        for rows in (right, Corpus(wrong_clips, right.seconds)):
            evidence = gather_evidence(recognizer, rows, decoded)
            for row, kind in enumerate(kinds):
                signs = measure_signs(evidence[row]) if row in evidence else {}
                yield Example(f"{model.name} {corpus}", row, None if rows is right else kind, signs)


def fit_regression(examples: Sequence[Example], names: Sequence[str]) -> list[float]:
    """Returns the weights of these signs, and then the bias, that tell the wrong transcripts from the right ones."""
    inputs = torch.tensor([[*(example.signs[name] for name in names), 1.0] for example in examples]).double()
    is_wrong = torch.tensor([example.corruption is not None for example in examples]).double()
    parameters = torch.zeros(len(names) + 1, dtype=torch.double, requires_grad=True)
    optimizer = torch.optim.LBFGS([parameters], max_iter=500, line_search_fn="strong_wolfe")

    def compute_loss() -> torch.Tensor:
        optimizer.zero_grad()
        loss = torch.nn.functional.binary_cross_entropy_with_logits(inputs @ parameters, is_wrong, reduction="sum")
        loss = loss + _L2_PENALTY * parameters[:-1].square().sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return [round(weight, 2) for weight in parameters.tolist()]


def fit_table(examples: Sequence[Example], names: Sequence[str]) -> weights.Table:
    usable = [example for example in examples if example.signs.keys() >= set(names)]
    of_faults = [
        fit_regression([example for example in usable if example.corruption in (None, kind)], names)
        for kind in Corruption
    ]
    return dict(zip([*names, "bias"], zip(*of_faults, strict=True), strict=True))


def cross_validate(examples: Sequence[Example]) -> None:
    """Prints the share of suspects, where each clip is judged by weights that were fitted without it."""
    suspects: Counter[tuple[str, Corruption | None]] = Counter()
    for fold in range(_FOLDS):
        others = [example for example in examples if example.row % _FOLDS != fold]
        tables = {frozenset(names): fit_table(others, names) for names in (TextSigns._fields, _ALL_SIGNS)}
        for group, row, corruption, signs in examples:
            if row % _FOLDS == fold and signs:
                verdict = suspicion.Verdict("", suspicion.weigh(signs, tables[frozenset(signs)]))
                suspects[group, corruption] += verdict.is_suspect
    totals = Counter((example.group, example.corruption) for example in examples)
    for group in dict.fromkeys(example.group for example in examples):
        shares = {kind or "right": suspects[group, kind] / totals[group, kind] for kind in (None, *Corruption)}
        material.report(group, shares, {})


def write_weights(examples: Sequence[Example]) -> None:
    lines = [_HEADER]
    for name, signs in (("WITH_MODEL_SIGNS", _ALL_SIGNS), ("TEXT_ONLY", TextSigns._fields)):
        rows = [f'    "{sign}": {values},' for sign, values in fit_table(examples, signs).items()]
        lines += [f"{name}: Table = {{", *rows, "}"]
    Path(weights.__file__).write_text("\n".join(lines) + "\n")


def main(precision: material.Precision = "auto") -> None:
    examples = [
        example
        for name in (material.WAV2VEC2, material.WHISPER_TINY, material.PARAKEET)
        for corpus, clips in read_corpora().items()
        for example in gather_examples(material.Model(name, precision), corpus, clips)
    ]
    cross_validate(examples)
    write_weights(examples)


if __name__ == "__main__":
    typer.run(main)
