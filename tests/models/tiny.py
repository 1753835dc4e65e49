"""Tiny random models in the hub's layout, and a job for each family."""

import json

import tokenizers
import torch
import transformers as hf
from safetensors.torch import save_file
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from accel_asr.models.pretrained import granite_features
from tests.support import MICRO, write_job

BYTES = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
SIZES |= {"initializer_range": 0.15}  # at the usual 0.02, the audio would fade out in a frozen model this narrow
CONVOLUTIONS = {
    "conv_dim": (16, 16, 16),
    "conv_stride": (10, 8, 4),
    "conv_kernel": (20, 8, 4),
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
}
LETTERS = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ABCDE'"]
PIECES = ["<unk>", "▁", *"abcde", "▁a", "bc"]
FAST_CONFORMER = {**SIZES, "num_key_value_heads": 2, "subsampling_factor": 4, "subsampling_conv_channels": 8}
CANARY_TEMPLATE = (
    "<|startofcontext|>{% for part in messages[0].content if part.type == 'text' %}"
    "<|{{ part.source_language }}|><|{{ part.target_language }}|><|{{ 'pnc' if part.punctuation else 'nopnc' }}|>"
    "{% endfor %}{% for turn in messages[1:] %}{{ turn.content }}<|endoftext|>{% endfor %}"
)
QWEN_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role[0] }}:{% for part in turn.content %}"
    "{{ part.text if part.type == 'text' else '<|audio_start|><|audio_pad|><|audio_end|>' }}{% endfor %}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>a:{% endif %}"
)


def save(folder, model, *others):
    for component in (model, *others):
        component.save_pretrained(folder)


def whisper(folder, bins=80, seconds=30, text_tokens=256, timed=False):
    """Saves a tiny Whisper. CTranslate2 takes it as multilingual if the last of 50,257 text tokens is empty."""
    pieces = [*BYTES, *(f"#{number}" if number else "" for number in reversed(range(text_tokens - len(BYTES))))]
    special = ["startoftranscript", *list(LANGUAGES)[:99], "translate", "transcribe", "startoflm", "startofprev"]
    tokenizer = hf.WhisperTokenizer(vocab={piece: n for n, piece in enumerate([*pieces, "<|endoftext|>"])}, merges=[])
    tokenizer.add_special_tokens({"extra_special_tokens": [f"<|{n}|>" for n in (*special, "nospeech", "notimestamps")]})
    tokenizer.add_tokens([f"<|{n * 0.02:.2f}|>" for n in range(50 * seconds + 1 if timed or text_tokens > 256 else 1)])
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 48}
    config = hf.WhisperConfig(
        vocab_size=len(tokenizer),
        num_mel_bins=bins,
        d_model=32,
        max_source_positions=50 * seconds,
        decoder_start_token_id=text_tokens + 1,
        suppress_tokens=[BYTES.index("("), BYTES.index("#")],
        begin_suppress_tokens=[text_tokens],
        init_std=0.1,
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], text_tokens),
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
    )
    model = hf.WhisperForConditionalGeneration(config)
    model.proj_out.weight.data[text_tokens].normal_(0, 0.1)  # the end token is also the padding, which starts at 0
    model.model.decoder.layer_norm.weight.data *= 2  # so that it can be sure of a token while its head is frozen
    config.suppress_tokens = config.begin_suppress_tokens = None  # they stay in the generation settings
    save(folder, model, tokenizer, hf.WhisperFeatureExtractor(bins, chunk_length=seconds))


def _letters(folder):
    folder.mkdir(parents=True)
    (folder / "vocab.json").write_text(json.dumps({token: n for n, token in enumerate(LETTERS)}))
    return hf.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"))


def raw(folder, name="Wav2Vec2", norm="group", **more):
    config = getattr(hf, f"{name}Config")(
        vocab_size=len(LETTERS), feat_extract_norm=norm, **SIZES, **CONVOLUTIONS, **more
    )
    extractor = hf.Wav2Vec2FeatureExtractor(return_attention_mask=norm == "layer")
    save(folder, getattr(hf, f"{name}ForCTC")(config), _letters(folder), extractor)


def w2v_bert(folder):
    """Saves a tiny w2v-BERT. Like the real model, it has no head and no vocabulary."""
    config = hf.Wav2Vec2BertConfig(conv_depthwise_kernel_size=3, **SIZES)
    save(folder, hf.Wav2Vec2BertModel(config), hf.SeamlessM4TFeatureExtractor())


def mms(folder):
    """Saves a tiny MMS. Its own weights hold the English adapter, and each language has a file and a vocabulary."""
    letters = {"eng": "abcde'", "fra": "éedcbaxy", "cmn-script_simplified": "我", "cmn-script_traditional": "們"}
    tokens = {code: {token: n for n, token in enumerate([*LETTERS[:5], *text])} for code, text in letters.items()}
    settings = {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "adapter_attn_dim": 4}
    folder.mkdir(parents=True)
    for code in reversed(letters):
        model = hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(vocab_size=len(tokens[code]), **settings, **SIZES, **CONVOLUTIONS))
        adapter = {name: one for name, one in model.state_dict().items() if "adapter" in name or "lm_head" in name}
        save_file(adapter, folder / f"adapter.{code}.safetensors")
    (folder / "vocab.json").write_text(json.dumps(tokens))
    tokenizer = hf.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"), target_lang="eng")
    save(folder, model, tokenizer, hf.Wav2Vec2FeatureExtractor(return_attention_mask=True))


def _subwords(pieces):
    model = tokenizers.models.BPE(
        {piece: n for n, piece in enumerate(pieces)}, [("▁", "a"), ("b", "c")], unk_token="<unk>"
    )
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    return backend


def parakeet(folder):
    tokenizer = hf.ParakeetTokenizer(tokenizer_object=_subwords(PIECES), unk_token="<unk>", pad_token="<pad>")
    config = hf.ParakeetCTCConfig(
        vocab_size=len(tokenizer), initializer_range=0.15, pad_token_id=len(PIECES), encoder_config=dict(FAST_CONFORMER)
    )
    save(folder, hf.ParakeetForCTC(config), tokenizer, hf.ParakeetFeatureExtractor())


def random_transducer(kind, tokens, **settings):
    """Returns a tiny Parakeet of the kind "tdt" or "rnnt", whose last token is the blank."""
    sizes = {"vocab_size": tokens, "blank_token_id": tokens - 1, "pad_token_id": 0, "decoder_hidden_size": 16}
    config = hf.AutoConfig.for_model(f"parakeet_{kind}", encoder_config=dict(FAST_CONFORMER), **sizes | settings)
    model = hf.AutoModel.from_config(config)
    # As it is initialised, it would write one token for ever, whatever it hears and has written.
    model.joint.head.weight.data *= 4
    model.decoder.embedding.weight.data *= 10
    model.decoder.decoder_projector.weight.data *= 10
    if kind == "tdt":
        model.joint.head.bias.data[tokens] = -4
    return model


def transducer(folder, kind, **settings):
    """Saves a tiny Parakeet transducer. As in v3, a digit is both a subword and an added token."""
    backend = _subwords([*PIECES, "1"])
    backend.add_tokens(["1"])
    backend.add_special_tokens(["<pad>", "<blank>"])
    backend.normalizer = tokenizers.normalizers.NFKC()
    tokenizer = hf.ParakeetTokenizer(tokenizer_object=backend, unk_token="<unk>", pad_token="<pad>")
    model = random_transducer(kind, len(tokenizer), pad_token_id=tokenizer.pad_token_id, **settings)
    model.joint.head.bias.data[tokenizer.convert_tokens_to_ids(["<unk>", "<pad>", "▁"])] = -9  # they are no text
    save(folder, model, hf.ParakeetProcessor(hf.ParakeetFeatureExtractor(), tokenizer, decoder_type=kind))


def granite_ctc(folder):
    """Saves a tiny Granite Speech 5. Like the real one, it is in bf16, has capitals, and has the blank first."""
    tokenizer = hf.ParakeetTokenizer(
        tokenizer_object=_subwords([*PIECES, *"ABCDE"]), unk_token="<unk>", pad_token="<unk>"
    )
    encoder = {**SIZES, "vocab_size": len(tokenizer), "num_mel_bins": 20, "context_size": 12, "subsample_layers": [0]}
    model = hf.GraniteSpeech5ForCTC(hf.GraniteSpeech5CTCConfig(vocab_size=len(tokenizer), encoder_config=encoder))
    save(folder, model.bfloat16(), tokenizer, granite_features.GraniteSpeech5FeatureExtractor(num_mel_bins=20))


def canary(folder):
    special = [f"<|{name}|>" for name in ("startofcontext", "en", "de", "fr", "ja", "pnc", "nopnc")]
    backend = _subwords([*PIECES, "é", ".", "1"])
    backend.add_tokens(["1"])  # as in the real model, a digit is both a subword and an added token
    tokenizer = hf.TokenizersBackend(
        tokenizer_object=backend,
        unk_token="<unk>",
        pad_token="<pad>",
        eos_token="<|endoftext|>",
        extra_special_tokens=special,
    )
    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id, "vocab_size": len(tokenizer)}
    config = hf.CanaryConfig(
        encoder_config={**FAST_CONFORMER, "model_type": "parakeet_encoder", "num_mel_bins": 80},
        decoder_config={**SIZES, **ids, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 64},
        decoder_start_token_id=tokenizer.convert_tokens_to_ids(special[0]),
        initializer_range=0.15,
        **ids,
    )
    processor = hf.CanaryProcessor(hf.ParakeetFeatureExtractor(), tokenizer, CANARY_TEMPLATE)
    model = hf.CanaryForConditionalGeneration(config)
    model.proj_out.bias.data[tokenizer.convert_tokens_to_ids(special)] = -10  # or it would only repeat its prompt
    save(folder, model, processor)


def qwen3_asr(folder):
    audio_tokens = {
        "audio_token": "<|audio_pad|>",
        "audio_bos_token": "<|audio_start|>",
        "audio_eos_token": "<|audio_end|>",
    }
    tokenizer = hf.TokenizersBackend(
        tokenizer_object=_bytes(), eos_token="<|im_end|>", pad_token="<|endoftext|>", **audio_tokens
    )
    tokenizer.add_tokens(["<|im_start|>", "<asr_text>", "language ", "English"])
    encoder = {"encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 48, "downsample_hidden_size": 8}
    config = hf.Qwen3ASRConfig(
        audio_config={**encoder, "d_model": 32, "output_dim": 32, "num_mel_bins": 32, "initializer_range": 0.15},
        text_config={**SIZES, "vocab_size": len(tokenizer), "num_key_value_heads": 2, "head_dim": 16},
        audio_token_id=tokenizer.convert_tokens_to_ids("<|audio_pad|>"),
        pad_token_id=tokenizer.eos_token_id,
        eos_token_id=[tokenizer.pad_token_id, tokenizer.eos_token_id],
        initializer_range=0.15,
    )
    processor = hf.Qwen3ASRProcessor(hf.Qwen3ASRFeatureExtractor(32), tokenizer, QWEN_TEMPLATE)
    save(folder, hf.Qwen3ASRForConditionalGeneration(config).bfloat16(), processor)


def granite_llm(folder):
    """Saves a tiny Granite Speech. As in the first of them, the audio token has no embedding."""
    tokenizer = hf.TokenizersBackend(tokenizer_object=_bytes(), eos_token="<|end|>", pad_token="<|end|>")
    embeddings = len(tokenizer)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|audio|>"]})
    tokenizer.chat_template = "{% for turn in messages %}U:{{ turn.content }}{% endfor %} A:"
    encoder = {"input_dim": 40, "num_layers": 2, "hidden_dim": 32, "feedforward_mult": 2, "num_heads": 2}
    config = hf.GraniteSpeechConfig(
        encoder_config={**encoder, "context_size": 20, "max_pos_emb": 20, "conv_kernel_size": 3},
        projector_config={**SIZES, "encoder_hidden_size": 32, "num_hidden_layers": 1},
        text_config={**SIZES, "vocab_size": embeddings, "logits_scaling": 0.5, "embedding_multiplier": 2.0},
        audio_token_index=embeddings,
        has_lora_adapter=False,
        initializer_range=0.15,
    )
    extractor = granite_features.GraniteSpeechFeatureExtractor(n_mels=20)
    save(folder, hf.GraniteSpeechForConditionalGeneration(config), tokenizer, extractor)


def _bytes():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: n for n, piece in enumerate(BYTES)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


def llama(folder, seed=0):
    """Saves a tiny language model. Like SmolLM2, it is in bf16 and its head is tied to its embeddings."""
    tokenizer = hf.TokenizersBackend(tokenizer_object=_bytes(), eos_token="<|end|>")
    tokenizer.chat_template = "{% for turn in messages %}U:{{ turn.content }}<|end|>{% endfor %}A:"
    config = hf.LlamaConfig(vocab_size=len(tokenizer), tie_word_embeddings=True, **SIZES)
    torch.manual_seed(seed)
    model = hf.LlamaForCausalLM(config)
    model.model.norm.weight.data *= 2
    save(folder, model.bfloat16(), tokenizer)


MAKERS = {
    "whisper": lambda folder: whisper(folder, seconds=2),
    "whisper-30": whisper,
    "whisper-timed": lambda folder: whisper(folder, seconds=2, timed=True),
    "whisper-128": lambda folder: whisper(folder, bins=128, text_tokens=50_257),
    "wav2vec2": raw,
    "hubert": lambda folder: raw(folder, "Hubert", "layer"),
    "wavlm": lambda folder: raw(folder, "WavLM", "layer"),
    "rotary": lambda folder: raw(folder, "Wav2Vec2Conformer", "layer", position_embeddings_type="rotary"),
    "w2v-bert": w2v_bert,
    "parakeet": parakeet,
    "tdt": lambda folder: transducer(folder, "tdt"),
    "rnnt": lambda folder: transducer(folder, "rnnt"),
    # ZeRO-3 shards only a tensor of over 100,000 values, as this model's head and LSTM have.
    "tdt-wide": lambda folder: transducer(folder, "tdt", decoder_hidden_size=160, vocab_size=700),
    "mms": mms,
    "granite-ctc": granite_ctc,
    "canary": canary,
    "qwen3-asr": qwen3_asr,
    "granite-llm": granite_llm,
    "llama": llama,
    "other-llama": lambda folder: llama(folder, seed=1),
}
LORA = {"rank": 4}
_WHISPER = {"family": "whisper", "pretrained": "whisper", "language": "en", "margin_seconds": 0.1}
_SPEECH_LLM = {"family": "speech-llm", "encoder": "whisper", "llm": "llama", "stack": 2, "projector_width": 32}
MODELS = {
    "conformer": {key[6:]: value for key, value in MICRO.items() if key.startswith("model.")},
    "whisper": {**_WHISPER, "dropout": 0.1},
    "whisper-lora": {**_WHISPER, "lora": LORA},
    "ctc": {"family": "ctc", "pretrained": "wav2vec2"},
    "ctc-lora": {"family": "ctc", "pretrained": "parakeet", "lora": LORA},
    "speech-llm": {**_SPEECH_LLM, "prompt": "<audio>:"},
    "speech-llm-lora": {**_SPEECH_LLM, "lora": {**LORA, "dropout": 0.1}},
    "granite-ctc-lora": {"family": "ctc", "pretrained": "granite-ctc", "lora": LORA},
    "mms": {"family": "ctc", "pretrained": "mms", "language": "fr"},
    "tdt": {"family": "transducer", "pretrained": "tdt"},
    "tdt-lora": {"family": "transducer", "pretrained": "tdt", "lora": LORA},
    "tdt-wide": {"family": "transducer", "pretrained": "tdt-wide"},
    "rnnt": {"family": "transducer", "pretrained": "rnnt"},
    "seq2seq": {"family": "seq2seq", "pretrained": "canary", "language": "en"},
    "seq2seq-lora": {"family": "seq2seq", "pretrained": "canary", "language": "en", "lora": LORA},
    "qwen3-asr": {"family": "speech-llm", "pretrained": "qwen3-asr"},
    "qwen3-asr-lora": {"family": "speech-llm", "pretrained": "qwen3-asr", "language": "en", "lora": LORA},
    "granite-llm": {"family": "speech-llm", "pretrained": "granite-llm", "prompt": ":"},
    "granite-llm-lora": {
        "family": "speech-llm",
        "pretrained": "granite-llm",
        "lora": {**LORA, "parts": "llm, encoder"},
    },
}


class Tiny:
    """Maps a name in `MAKERS` to the folder of that model, which is made when it is first asked for."""

    def __init__(self, folder):
        self.folder = folder

    def __getitem__(self, name):
        if not (self.folder / name).exists():
            torch.manual_seed(0)
            MAKERS[name](self.folder / name)
        return self.folder / name

    def job(self, folder, case, settings=None, name="job.toml"):
        """Writes a job of one epoch of 4 steps, with augmentation. `settings` may name a tiny model from `MAKERS`."""
        base = {key: value for key, value in MICRO.items() if not key.startswith("model.")}
        base |= {
            "train.epochs": 1,
            "data.batch_size": 6,
            **{f"model.{key}": value for key, value in MODELS[case].items()},
        }
        table = {**base, **(settings or {})}
        for key in ("model.pretrained", "model.encoder", "model.llm"):
            if table.get(key) in MAKERS:
                table[key] = self[table[key]]
        return write_job(folder, table, name, {})
