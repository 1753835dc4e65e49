"""A run's assets: the model's own config and files, and from the training data whichever it has none of."""

import copy
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path

from accel_asr.data.index.corpus import Corpus
from accel_asr.errors import UserError
from accel_asr.models.components import features
from accel_asr.models.funasr import config as configs
from accel_asr.models.funasr import files, frontend, library, tokens
from accel_asr.models.funasr.building import architecture_of
from accel_asr.models.funasr.options import FunasrOptions
from accel_asr.models.funasr.origin import Origin
from accel_asr.models.weights.pickles import read_pickle

DESCRIPTION = "funasr.json"
TOKEN_TENSORS = ("ctc", "decoder.embed", "decoder.output_layer")

_TIMESTAMP_KEYS = ("ctc_decoder", "ctc_decoder_conf", "ctc_tokenizer", "ctc_tokenizer_conf")


def run_own_code(assets: Mapping[str, bytes], options: FunasrOptions, place: str) -> None:
    if options.trust_remote_code and files.CODE in assets:
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, files.CODE)).write_bytes(assets[files.CODE])
            library.run_code(path, place)


def fit_assets(options: FunasrOptions, corpus: Corpus, seed: int, kept: Mapping[str, bytes]) -> dict[str, bytes]:
    origin = Origin.open(options.pretrained, options.hub, options.config)
    config, place, assets = copy.deepcopy(origin.config), str(origin.file), {}
    configs.refuse_absurd_sizes(config, place)
    if options.trust_remote_code and (code := origin.file.with_name(files.CODE)).is_file():
        assets[files.CODE] = code.read_bytes()
        run_own_code(assets, options, place)
    architecture = architecture_of(config, place)
    dropped = _lacks_timestamps(origin)
    for key in (prefix + name for name in _TIMESTAMP_KEYS for prefix in ("", "dataset_conf.")) if dropped else ():
        configs.drop(config, key)
    for key, slot in files.SLOTS.items():
        if not (dropped and "ctc_tokenizer" in key) and (path := origin.path_of(key)):
            assets[slot.asset] = slot.read(path)
        if isinstance(configs.get(config, key), str):
            configs.drop(config, key)
    if other := [
        name for name in (files.TOKENS, files.PIECES) if name in kept and assets.get(name, kept[name]) != kept[name]
    ]:
        raise UserError(
            f"{place} has another {other[0]} than model.init_from. To start the parts that depend on it afresh, name "
            f"those of {json.dumps(TOKEN_TENSORS)} that the model has in model.init_exclude."
        )

    present, is_new = {*assets, *kept}, origin.weights is None and options.init_from is None
    wanted = {"CharTokenizer": files.TOKENS, "SentencepiecesTokenizer": files.PIECES}.get(config.get("tokenizer", ""))
    if wanted and wanted not in present and not configs.get(config, "tokenizer_conf.token_list"):
        if not (is_new or options.init_exclude) or not len(corpus):
            raise UserError(f"{place}: the weights mean nothing without their {wanted}. Put it beside the config.")
        if wanted == files.TOKENS:  # every word needs its entry, so no sample will do
            unknown = configs.get(config, "tokenizer_conf.unk_symbol", "<unk>")
            assets |= tokens.for_characters((one.target for one in corpus.utterances), options.vocabulary_size, unknown)
        else:
            sample = corpus.sample()
            tags = architecture.tags(sample, options)
            assets |= tokens.for_pieces((one.target for one in sample), options.vocabulary_size, tags)
    elif options.vocabulary_size != FunasrOptions.model_fields["vocabulary_size"].default and wanted not in kept:
        raise UserError(f"model.vocabulary_size has no effect: {place} has its tokens. Remove it.")
    settings = frontend.Settings.of(config, place)
    if is_new and files.STATISTICS not in present and config.get("normalize") is None and len(corpus):
        assets[files.STATISTICS] = frontend.measure_statistics(settings, features.some_waves(corpus, seed, settings.fs))
    description = {"about": origin.about, "config": config, "has_weights": origin.weights is not None}
    return {**assets, DESCRIPTION: json.dumps(description, ensure_ascii=False, indent=1).encode()}


def _lacks_timestamps(origin: Origin) -> bool:
    """One published Nano has the CTC parts in its config but not in its weights. FunASR too goes on without them."""
    if origin.weights is None or origin.config.get("ctc_decoder") is None:
        return False
    return not any(name.startswith("ctc_decoder.") for name in read_pickle(origin.weights))
