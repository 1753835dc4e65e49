"""The files that a FunASR config names, such as its token list, and their conversion to and from assets.

*Assets* are a dict from a file's name to its bytes, which every checkpoint stores, so that a run does not depend on
the model's original folder. FunASR's classes take only paths, so the assets are unpacked into a folder for them.

CharTokenizer and SentencepiecesTokenizer are two of FunASR's tokenizer classes. Only Fun-ASR-Nano has a language model.
"""

import contextlib
import copy
import io
import json
import tempfile
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from accel_asr.errors import UserError
from accel_asr.models.funasr import config as config_utils
from accel_asr.models.funasr.cmvn import format_cmvn, parse_cmvn
from accel_asr.models.funasr.config import Config
from accel_asr.utils import disk

# The names of the assets.
DESCRIPTION = "funasr.json"  # the config's model keys, and the name of the pretrained model
TOKEN_LIST = "tokens.json"  # the tokens of a CharTokenizer, by id
WORD_PIECES = "seg_dict"  # how a CharTokenizer splits each word into tokens
SENTENCEPIECE = "bpe.model"
CMVN = "am.mvn"  # the features' means and deviations
LLM_CONFIG = "llm.zip"  # the language model's config files, without its weights
LLM_TOKENIZER = "tokenizer.zip"
REMOTE_CODE = "model.py"  # Python code that came with the model

_LLM_FOLDER = "llm"  # both archives are unpacked into this subfolder
_LLM_CONFIG_FILES = ("config.json", "generation_config.json")
_TOKENIZER_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken")


def format_token_list(tokens: Sequence[str]) -> bytes:
    """Returns the content of `tokens.json`."""
    return json.dumps(list(tokens), ensure_ascii=False, indent=0).encode()


def _read_lines(path: Path) -> list[str]:
    return [line.strip() for line in disk.read_text(path).split("\n") if line.strip()]


def _read_clean_text(path: Path) -> bytes:
    """Returns a text file without a byte-order mark or empty lines. FunASR misreads a mark, and fails on such lines."""
    return "".join(f"{line}\n" for line in _read_lines(path)).encode()


def _read_token_list(path: Path) -> bytes:
    """Returns a JSON list of tokens, or a text file with one token on each line, as `tokens.json`."""
    tokens = config_utils.read_json(path) if path.suffix.lower() == ".json" else _read_lines(path)
    if not (isinstance(tokens, list) and tokens and all(isinstance(token, str) for token in tokens)):
        raise UserError(f"{path}: this should hold a list of tokens.")
    most_common_token, count = Counter(tokens).most_common(1)[0]
    if count > 1:
        raise UserError(f'{path}: the token "{most_common_token}" is given twice.')
    return format_token_list(tokens)


def _read_cmvn(path: Path) -> bytes:
    try:
        return format_cmvn(parse_cmvn(disk.read_text(path)))
    except ValueError:
        raise UserError(f"{path}: this should hold as many numbers under <AddShift> as under <Rescale>.") from None


def _zip_files(paths: Iterable[Path]) -> bytes:
    """Returns a zip archive of those files that exist. It has no dates, so the same files give the same bytes."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for path in sorted(paths):
            if path.is_file():
                archive.writestr(zipfile.ZipInfo(path.name), path.read_bytes(), zipfile.ZIP_DEFLATED)
    return content.getvalue()


def _zip_llm_config(folder: Path) -> bytes:
    return _zip_files(folder / name for name in _LLM_CONFIG_FILES)


def _zip_llm_tokenizer(folder: Path) -> bytes:
    # The index of the weights' shards is JSON too, but does not belong to the tokenizer.
    paths = [path for path in folder.iterdir() if path.suffix in _TOKENIZER_SUFFIXES and "index" not in path.name]
    return _zip_files(paths)


@dataclass(frozen=True)
class FileKey:
    """Describes a config key whose value is the path of a file or a folder."""

    asset: str  # the name under which checkpoints store it
    read: Callable[[Path], bytes] = Path.read_bytes  # checks the file, and returns the asset's content
    default_names: tuple[str, ...] = ()  # the file names to try in the config's folder if the key is not set
    tokenizer: str | None = None  # if set, `default_names` are tried only for a config with this tokenizer class

    def is_needed_by(self, config: Config) -> bool:
        return self.tokenizer is None or self.tokenizer == config.get("tokenizer")


FILE_KEYS = {
    "tokenizer_conf.token_list": FileKey(TOKEN_LIST, _read_token_list, (TOKEN_LIST, "tokens.txt"), "CharTokenizer"),
    "tokenizer_conf.seg_dict_file": FileKey(WORD_PIECES, _read_clean_text, (WORD_PIECES,), "CharTokenizer"),
    "tokenizer_conf.seg_dict": FileKey(WORD_PIECES, _read_clean_text),  # FunASR accepts both names for this key
    "tokenizer_conf.non_linguistic_symbols": FileKey("symbols.txt", _read_clean_text),
    "tokenizer_conf.bpemodel": FileKey(
        SENTENCEPIECE, default_names=(SENTENCEPIECE,), tokenizer="SentencepiecesTokenizer"
    ),
    # In these two keys, `init_param_path` is the folder of a language model in the Hugging Face format.
    "tokenizer_conf.init_param_path": FileKey(LLM_TOKENIZER, _zip_llm_tokenizer),
    "llm_conf.init_param_path": FileKey(LLM_CONFIG, _zip_llm_config),
    "frontend_conf.cmvn_file": FileKey(CMVN, _read_cmvn, (CMVN,)),
    "normalize_conf.stats_file": FileKey("statistics.npz"),
    # These two are the vocabulary of Fun-ASR-Nano's CTC branch, which is not trained but is kept for the export.
    "ctc_tokenizer_conf.vocab_path": FileKey("ctc.tiktoken"),
    "dataset_conf.ctc_tokenizer_conf.vocab_path": FileKey("ctc_dataset.tiktoken"),
}


def unpack_assets(assets: Mapping[str, bytes], folder: Path) -> dict[str, str]:
    """Writes the assets that a config can name into the folder. Returns the name of each there, by its config key.

    An example is `{"frontend_conf.cmvn_file": "am.mvn"}`. If two keys share an asset, only the first is returned.
    """
    names = {}
    unpacked = set()
    for key, file_key in FILE_KEYS.items():
        asset = file_key.asset
        if asset not in assets or asset in unpacked:
            continue
        unpacked.add(asset)
        if asset.endswith(".zip"):
            zipfile.ZipFile(io.BytesIO(assets[asset])).extractall(folder / _LLM_FOLDER)
            names[key] = _LLM_FOLDER
        else:
            (folder / asset).write_bytes(assets[asset])
            names[key] = asset
    return names


@contextlib.contextmanager
def config_with_files(config: Config, assets: Mapping[str, bytes]) -> Iterator[Config]:
    """Unpacks the assets into a temporary folder, and yields a copy of the config that names the files there."""
    config = copy.deepcopy(config)
    with tempfile.TemporaryDirectory() as folder:
        for key, name in unpack_assets(assets, Path(folder)).items():
            config_utils.put(config, key, str(Path(folder, name)))
        yield config
