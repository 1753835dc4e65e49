"""Collects the assets of a new FunASR run: the files, by name, that each of its checkpoints stores.

They are the model's config and the files that it names. If the model has no tokenizer files or no feature statistics,
those are made from the training data. *Inherited* assets are those of the checkpoint in `model.init_from`.
The corpus is empty when a pretrained model is opened only to decode with it, and nothing can be made then.
"""

import copy
import json
import logging
from collections.abc import Mapping

from accel_asr.data.index.corpus import Corpus
from accel_asr.errors import UserError
from accel_asr.models.components.features import load_sample_waves
from accel_asr.models.funasr import config as config_utils
from accel_asr.models.funasr import files, library, tokens
from accel_asr.models.funasr.architectures import find_architecture
from accel_asr.models.funasr.config import Config
from accel_asr.models.funasr.frontend import FrontendSettings, measure_cmvn
from accel_asr.models.funasr.options import FunasrOptions
from accel_asr.models.funasr.origin import Origin
from accel_asr.models.weights.pickles import read_pickle

logger = logging.getLogger(__name__)

VOCABULARY_TENSORS = ("ctc", "decoder.embed", "decoder.output_layer")  # these have one row for each token

_ASSET_BY_TOKENIZER = {"CharTokenizer": files.TOKEN_LIST, "SentencepiecesTokenizer": files.SENTENCEPIECE}
# The config keys of Fun-ASR-Nano's CTC branch, from which FunASR takes timestamps.
_TIMESTAMP_KEYS = ("ctc_decoder", "ctc_decoder_conf", "ctc_tokenizer", "ctc_tokenizer_conf")


def fit_assets(options: FunasrOptions, corpus: Corpus, seed: int, inherited: Mapping[str, bytes]) -> dict[str, bytes]:
    """Returns the assets for the job's model. What is in `inherited` is not made again from the data."""
    origin = Origin.open(options.pretrained, options.hub, options.config)
    place = str(origin.config_path)
    config_utils.check_size_limits(origin.config, place)

    assets = {}
    code_path = origin.config_path.with_name(files.REMOTE_CODE)
    if options.trust_remote_code and code_path.is_file():
        # The model's own model.py may register the classes that its config names, so it has to run first.
        assets[files.REMOTE_CODE] = code_path.read_bytes()
        library.run_remote_code(assets[files.REMOTE_CODE], place)
    find_architecture(origin.config, place)  # refuses an unsupported model before any of its files is read

    config, model_files = _read_model_files(origin)
    assets |= model_files
    _check_same_tokens(assets, inherited, place)

    # Build the tokenizer's files if the model has none. A language model's tokenizer is never built.
    available = {*assets, *inherited}
    tokenizer_asset = _ASSET_BY_TOKENIZER.get(config.get("tokenizer", ""))
    has_inline_tokens = bool(config_utils.get(config, "tokenizer_conf.token_list"))  # listed in the config itself
    sets_vocabulary_size = options.vocabulary_size != FunasrOptions.model_fields["vocabulary_size"].default
    if tokenizer_asset and tokenizer_asset not in available and not has_inline_tokens:
        assets |= _build_tokenizer_files(origin, options, corpus, tokenizer_asset)
    elif sets_vocabulary_size and tokenizer_asset not in inherited:  # for inherited tokens, `training_key_rules` warns
        raise UserError(f"model.vocabulary_size has no effect: {place} has its tokens. Remove it.")

    # Measure feature statistics (CMVN) only for random weights: trained ones expect the features they were trained on.
    settings = FrontendSettings.from_config(config, place)
    is_normalized = files.CMVN in available or config.get("normalize") is not None
    if _has_random_weights(origin, options) and not is_normalized and len(corpus):
        logger.debug("The model has no %s, so it is measured on the training data", files.CMVN)
        assets[files.CMVN] = measure_cmvn(settings, load_sample_waves(corpus, seed, settings.fs))

    description = {"about": origin.identity, "config": config, "has_weights": origin.weights_path is not None}
    assets[files.DESCRIPTION] = json.dumps(description, ensure_ascii=False, indent=1).encode()
    return assets


def _has_random_weights(origin: Origin, options: FunasrOptions) -> bool:
    return origin.weights_path is None and options.init_from is None


def _read_model_files(origin: Origin) -> tuple[Config, dict[str, bytes]]:
    """Returns the config without its file paths, and the content of those files as assets."""
    config = copy.deepcopy(origin.config)
    file_keys = files.FILE_KEYS
    if _lacks_timestamp_weights(origin):
        logger.debug("%s has no CTC branch, so the config's is dropped", origin.weights_path)
        for key in _TIMESTAMP_KEYS:
            config_utils.drop(config, key)
            config_utils.drop(config, f"dataset_conf.{key}")
        file_keys = {key: file_key for key, file_key in file_keys.items() if "ctc_tokenizer" not in key}

    assets = {}
    for key, file_key in file_keys.items():
        path = origin.find_file(key)
        if path is not None:
            assets[file_key.asset] = file_key.read(path)
        if isinstance(config_utils.get(config, key), str):  # a path; other values are content, such as a token list
            config_utils.drop(config, key)
    return config, assets


def _lacks_timestamp_weights(origin: Origin) -> bool:
    """Returns whether the config has Fun-ASR-Nano's CTC branch but the weights do not. It reads the weights file.

    One published Fun-ASR-Nano is like that. FunASR also drops the branch in that case.
    """
    if origin.weights_path is None or origin.config.get("ctc_decoder") is None:
        return False
    return not any(name.startswith("ctc_decoder.") for name in read_pickle(origin.weights_path))


def _check_same_tokens(assets: Mapping[str, bytes], inherited: Mapping[str, bytes], place: str) -> None:
    """Raises `UserError` if the model's tokens differ from those that `model.init_from` was trained with."""
    for name in _ASSET_BY_TOKENIZER.values():
        if name in assets and name in inherited and assets[name] != inherited[name]:
            raise UserError(
                f"{place} has another {name} than model.init_from. To start the parts that depend on it afresh, name "
                f"those of {json.dumps(VOCABULARY_TENSORS)} that the model has in model.init_exclude."
            )


def _build_tokenizer_files(origin: Origin, options: FunasrOptions, corpus: Corpus, asset: str) -> dict[str, bytes]:
    """Returns tokenizer files that are built from the training text. `asset` names the file that the model lacks."""
    place = str(origin.config_path)
    # Trained weights fit only the tokens that they were trained with, unless the job starts some tensors afresh.
    may_have_new_tokens = _has_random_weights(origin, options) or options.init_exclude
    if not may_have_new_tokens or not len(corpus):
        raise UserError(f"{place}: the weights cannot be used without their {asset}. Put it beside the config.")
    logger.debug("The model has no %s, so it is built from the training text", asset)

    if asset == files.TOKEN_LIST:
        texts = (utterance.target for utterance in corpus.utterances)  # every word needs an entry, so not a sample
        unknown_token = config_utils.get(origin.config, "tokenizer_conf.unk_symbol", "<unk>")
        return tokens.build_char_tokenizer_files(texts, options.vocabulary_size, unknown_token)
    sample = corpus.sample()
    tags = find_architecture(origin.config, place).list_tags(sample, options)
    return tokens.build_sentencepiece_files((utterance.target for utterance in sample), options.vocabulary_size, tags)
