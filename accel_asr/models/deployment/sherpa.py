"""What sherpa-onnx needs besides the graphs: `tokens.txt`, and the code that loads an export.

The runtime computes the features itself. It passes a graph's inputs and outputs by position, and reads the model's
sizes from the graph's metadata.
"""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from accel_asr.errors import import_extra
from accel_asr.models.biasing.spelling import TokenTexts
from accel_asr.models.deployment.exporter import Deployment
from accel_asr.models.deployment.int8 import quantize_graphs
from accel_asr.models.deployment.onnx_graph import require_onnx

FORMAT = "sherpa-onnx"
TOKENS_FILE = "tokens.txt"
BLANK_SYMBOL = "<blk>"

_MAX_THREADS = 4
_WORD_MARK = "▁"  # the runtime writes it as a space at the start of a symbol
# The runtime leaves these out of a CTC model's text. It looks for the first symbol of that name.
_DROPPED_SYMBOLS = ("SIL", "</s>")
# The runtime takes a vocabulary for byte-level BPE if this is the highest byte of its symbols, as it is with "ư".
_HIGHEST_BYTE_OF_BYTE_BPE = 0xC6
GUARD_SYMBOL = "⁇"

# Parakeet and Whisper centre their first frame on the first sample, and the runtime centres it 80 samples later.
ALIGNING_CODE = "wave = numpy.pad(wave, (80, 0))  # this puts the runtime's frames where accel-asr has them\n"
_TRANSCRIBE_CODE = """\
stream = recognizer.create_stream()
{options}stream.accept_waveform(16000, wave)
recognizer.decode_stream(stream)
text = stream.result.text
"""


def require_packages() -> None:
    require_onnx(FORMAT)
    import_extra("sherpa_onnx", FORMAT)


def describe(
    folder: Path, loader: str, arguments: Mapping[str, object], stream_code: str = "", remarks: Sequence[str] = ()
) -> Deployment:
    """Returns the export in the folder. `loader` is the method of `OfflineRecognizer` that takes its files.

    `arguments` are the loader's others, and `stream_code` has lines to run before the stream takes the wave.
    """
    files = [*sorted(folder.glob("*.onnx")), folder / TOKENS_FILE]
    lines = [
        "import numpy, sherpa_onnx" if "numpy" in stream_code else "import sherpa_onnx",
        "",
        f"recognizer = sherpa_onnx.OfflineRecognizer.{loader}(",
    ]
    lines += [f'    {file.stem}=f"{{folder}}/{file.name}",' for file in files]
    threads = min(torch.get_num_threads(), _MAX_THREADS)  # more threads than free cores make the runtime very slow
    lines += [f"    {name}={value!r}," for name, value in {**arguments, "num_threads": threads}.items()]
    load_code = "\n".join([*lines, ")\n"])
    transcribe_code = _TRANSCRIBE_CODE.format(options=stream_code)
    return Deployment(load_code, transcribe_code, functools.partial(quantize_graphs, folder), remarks)


def to_symbol(token_text: str) -> str:
    """Returns a token as `tokens.txt` spells it. That file has no way to write other white space than a leading one."""
    symbol = "".join(token_text.split())
    return _WORD_MARK + symbol if token_text[:1].isspace() else symbol


def needs_guard_symbol(symbols: Sequence[str]) -> bool:
    """Returns whether the runtime would mistake these symbols for byte-level BPE, and garble their text."""
    all_bytes = "".join(symbol.removeprefix(_WORD_MARK) for symbol in symbols).encode()
    return max(all_bytes) == _HIGHEST_BYTE_OF_BYTE_BPE


def write_symbols(folder: Path, symbols: Mapping[int, str]) -> None:
    lines = [f"{symbol} {token}\n" for token, symbol in symbols.items()]
    (folder / TOKENS_FILE).write_bytes("".join(lines).encode())


def write_ctc_tokens(folder: Path, token_texts: TokenTexts, blank: int) -> None:
    """Writes the tokens of a CTC model whose graph ends in `TextOnly`."""
    symbols = [to_symbol(text) or f"<unused-{token}>" for token, text in enumerate(token_texts)]
    symbols[blank] = BLANK_SYMBOL
    # These have ids that the model never writes. They come first, and keep the runtime off the real tokens.
    guards = [symbol for symbol in _DROPPED_SYMBOLS if symbol in symbols]
    if needs_guard_symbol(symbols):
        guards.append(GUARD_SYMBOL)
    write_symbols(folder, dict(enumerate(guards, len(symbols))) | dict(enumerate(symbols)))


class TextOnly(nn.Module):
    """Gives the blank the score of the likeliest token without text, such as <unk>, which the runtime would print."""

    has_text: Tensor
    is_blank: Tensor

    def __init__(self, token_texts: TokenTexts, blank: int) -> None:
        super().__init__()
        self.register_buffer("has_text", torch.tensor([bool(text) for text in token_texts]))
        self.register_buffer("is_blank", torch.arange(len(token_texts)) == blank)

    def forward(self, log_probs: Tensor) -> Tensor:
        best_without_text = log_probs.masked_fill(self.has_text, -torch.inf).amax(-1, keepdim=True)
        return best_without_text.where(self.is_blank, log_probs.masked_fill(~self.has_text, -torch.inf))
