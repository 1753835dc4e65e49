"""Greedy decoding of a transducer, for all utterances of a micro-batch at once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from accel_asr.models.transducer.network import DecoderState, Network
from accel_asr.models.transducer.word_times import Token


def greedy_search(network: Network, encoded: Tensor, frames: Sequence[int]) -> list[list[Token]]:
    """Returns each row's tokens. `encoded` is (batch, frames, width), and `frames` has each row's length in it.

    In each step, every row takes its likeliest token and duration on its own frame.
    """
    device = encoded.device
    rows = torch.arange(len(frames), device=device)
    lengths = torch.tensor(frames, device=device)
    durations = torch.tensor(network.joint.durations, device=device, dtype=torch.long)
    frame = torch.zeros_like(rows)
    written_on_frame = torch.zeros_like(rows)
    state = network.advance(torch.full_like(rows, network.blank))
    steps = []
    is_running = True
    while is_running:
        on_frame = encoded[rows, frame.clamp_max(encoded.shape[1] - 1)]
        token_scores, duration_scores = network.joint.log_probs(on_frame, state.output)
        score, token = token_scores.max(1)
        duration = durations[duration_scores.argmax(1)] if len(durations) else torch.zeros_like(rows)
        writes = (token != network.blank) & (frame < lengths)
        step = (writes, token, frame, duration, score)

        written_on_frame += writes
        must_move = ~writes | (written_on_frame >= network.max_symbols)
        moved = duration.maximum(must_move)
        frame = frame + moved
        written_on_frame *= moved == 0
        has_written, is_running = torch.stack([writes.any(), (frame < lengths).any()]).tolist()
        if has_written:
            steps.append(step)
            state = _choose_rows(writes, network.advance(token, state), state)
    return _collect_tokens(steps, len(frames))


def _choose_rows(is_new: Tensor, new: DecoderState, old: DecoderState) -> DecoderState:
    return DecoderState(
        new.output.where(is_new[:, None], old.output),
        new.hidden.where(is_new[:, None, None], old.hidden),
        new.cell.where(is_new[:, None, None], old.cell),
    )


def _collect_tokens(steps: Sequence[tuple[Tensor, ...]], row_count: int) -> list[list[Token]]:
    """Each step says which rows wrote a token, and then has the fields of `Token` for every row."""
    tokens: list[list[Token]] = [[] for _ in range(row_count)]
    if steps:
        writes, *fields = (torch.stack(column, dim=1) for column in zip(*steps, strict=True))  # each is (rows, steps)
        columns = [field[writes].tolist() for field in fields]
        for row, *values in zip(writes.nonzero()[:, 0].tolist(), *columns, strict=True):
            tokens[row].append(Token(*values))
    return tokens
