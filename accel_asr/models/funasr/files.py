"""The files that a config names: tokens, statistics and the LM's description. Checkpoints hold them as assets."""

import copy
import io
import json
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from accel_asr.errors import UserError
from accel_asr.models.funasr import config as configs
from accel_asr.utils import disk

TOKENS, WORDS, PIECES, STATISTICS, LLM, LLM_TOKENIZER, CODE = (
    *("tokens.json", "seg_dict", "bpe.model", "am.mvn"),
    *("llm.zip", "tokenizer.zip", "model.py"),
)

_LLM_FILES = ("config.json", "generation_config.json")
_TOKENIZER_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken")


def _lines(path: Path) -> list[str]:
    return [line.strip() for line in disk.read_text(path).split("\n") if line.strip()]


def _text(path: Path) -> bytes:
    """FunASR would take a byte-order mark for a letter, and fail on an empty row."""
    return "".join(f"{line}\n" for line in _lines(path)).encode()


def token_file(tokens: Sequence[str]) -> bytes:
    return json.dumps(list(tokens), ensure_ascii=False, indent=0).encode()


def _tokens(path: Path) -> bytes:
    tokens = configs.read_json(path) if path.suffix.lower() == ".json" else _lines(path)
    if not (isinstance(tokens, list) and tokens and all(isinstance(one, str) for one in tokens)):
        raise UserError(f"{path}: this should hold a list of tokens.")
    if len(set(tokens)) < len(tokens):
        raise UserError(f'{path}: the token "{Counter(tokens).most_common(1)[0][0]}" is given twice.')
    return token_file(tokens)


def statistics_file(shift: Sequence[float], scale: Sequence[float]) -> bytes:
    """In the text form of a Kaldi network."""
    size = f"{len(shift)} {len(shift)}"
    shifts, scales = (f"<LearnRateCoef> 0 [ {' '.join(map(repr, numbers))} ]" for numbers in (shift, scale))
    return (
        f"<Nnet>\n<Splice> {size}\n[ 0 ]\n<AddShift> {size}\n{shifts}\n<Rescale> {size}\n{scales}\n</Nnet>\n".encode()
    )


def parse_statistics(text: str) -> tuple[list[float], list[float]]:
    """The negated means, and the inverse deviations."""
    found = (re.search(rf"<{name}>[^[]*\[([^]]*)\]", text) for name in ("AddShift", "Rescale"))
    shift, scale = ([float(word) for word in one[1].split()] if one else [] for one in found)
    if not shift or len(shift) != len(scale):
        raise ValueError
    return shift, scale


def _statistics(path: Path) -> bytes:
    try:
        return statistics_file(*parse_statistics(disk.read_text(path)))
    except ValueError:
        raise UserError(f"{path}: this should hold as many numbers under <AddShift> as under <Rescale>.") from None


def _archive(files: Iterable[Path]) -> bytes:
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for path in sorted(filter(Path.is_file, files)):
            archive.writestr(zipfile.ZipInfo(path.name), path.read_bytes(), zipfile.ZIP_DEFLATED)  # with no date
    return content.getvalue()


def _llm(folder: Path) -> bytes:
    return _archive(folder / name for name in _LLM_FILES)


def _llm_tokenizer(folder: Path) -> bytes:
    return _archive(one for one in folder.iterdir() if one.suffix in _TOKENIZER_SUFFIXES and "index" not in one.name)


@dataclass(frozen=True)
class Slot:
    asset: str
    read: Callable[[Path], bytes] = Path.read_bytes
    usual_names: tuple[str, ...] = ()  # looked for where the config names no file
    tokenizer: str | None = None  # the one that reads it

    def is_read_by(self, config: configs.Config) -> bool:
        return self.tokenizer in (None, config.get("tokenizer"))


# By the config's key. Of two keys with one asset, the first is written.
SLOTS = {
    "tokenizer_conf.token_list": Slot(TOKENS, _tokens, (TOKENS, "tokens.txt"), "CharTokenizer"),
    "tokenizer_conf.seg_dict_file": Slot(WORDS, _text, (WORDS,), "CharTokenizer"),
    "tokenizer_conf.seg_dict": Slot(WORDS, _text),
    "tokenizer_conf.non_linguistic_symbols": Slot("symbols.txt", _text),
    "tokenizer_conf.bpemodel": Slot(PIECES, usual_names=(PIECES,), tokenizer="SentencepiecesTokenizer"),
    "tokenizer_conf.init_param_path": Slot(LLM_TOKENIZER, _llm_tokenizer),
    "llm_conf.init_param_path": Slot(LLM, _llm),
    "frontend_conf.cmvn_file": Slot(STATISTICS, _statistics, (STATISTICS,)),
    "normalize_conf.stats_file": Slot("statistics.npz"),
    "ctc_tokenizer_conf.vocab_path": Slot("ctc.tiktoken"),
    "dataset_conf.ctc_tokenizer_conf.vocab_path": Slot("ctc_dataset.tiktoken"),
}


def unpack(assets: Mapping[str, bytes], folder: Path) -> dict[str, str]:
    """Write the files that are among the assets. Returns each one's key in the config, and its name in the folder."""
    names, written = {}, set()
    for key, slot in SLOTS.items():
        if slot.asset in assets and slot.asset not in written:
            written.add(slot.asset)
            names[key] = "llm" if slot.asset.endswith(".zip") else slot.asset
            if slot.asset.endswith(".zip"):
                zipfile.ZipFile(io.BytesIO(assets[slot.asset])).extractall(folder / names[key])
            else:
                (folder / names[key]).write_bytes(assets[slot.asset])
    return names


def with_files(config: configs.Config, assets: Mapping[str, bytes], folder: Path) -> configs.Config:
    """The config, naming its files in that folder."""
    config = copy.deepcopy(config)
    for key, name in unpack(assets, folder).items():
        configs.put(config, key, str(folder / name))
    return config
