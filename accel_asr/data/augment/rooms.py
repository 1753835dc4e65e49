"""Simulates the impulse responses of rooms with pyroomacoustics, and aligns simulated and recorded ones alike."""

import functools

import numpy as np

from accel_asr.data.audio.audio_io import Wave
from accel_asr.data.augment.effects import DIRECT_SOUND_SAMPLE
from accel_asr.errors import import_extra
from accel_asr.utils.seeding import Stream, generator

MAX_IMPULSE_SECONDS = 2.0  # a longer response is cut

_ROOM_COUNT = 64
# From a small office to a meeting room: the ranges of the length, the width and the height in metres.
_SMALLEST_ROOM = (3.0, 3.0, 2.4)
_LARGEST_ROOM = (10.0, 8.0, 4.0)
_ABSORPTION = (0.15, 0.6)  # the share of the energy that a wall takes at each reflection
_WALL_DISTANCE = 0.5  # of the speaker and the microphone, in metres
_FOLLOWED_DECIBELS = 30  # reflections are followed until the walls have taken this much from them
_JITTER_METRES = 0.08  # without it, the perfectly regular echoes of a box sound like a sweep
# The direct sound is the first sample that reaches this share of the peak. Coinciding reflections can be louder.
_DIRECT_SOUND_SHARE = 0.25


@functools.lru_cache(maxsize=1)
def simulate_rooms(seed: int, sample_rate: int) -> list[Wave]:
    """Returns the impulse responses of random rooms, each between a random speaker and microphone."""
    acoustics = import_extra("pyroomacoustics", "rooms")
    acoustics.constants.set("num_threads", 1)  # another number would add the reflections up in another order
    impulses = []
    for number in range(_ROOM_COUNT):
        random = generator(seed, Stream.ROOMS, index=number)
        acoustics.random.seed(int(random.integers(2**32)))
        size = random.uniform(_SMALLEST_ROOM, _LARGEST_ROOM)
        absorption = random.uniform(*_ABSORPTION)
        room = acoustics.ShoeBox(
            size,
            fs=sample_rate,
            materials=acoustics.Material(absorption),
            max_order=round(_FOLLOWED_DECIBELS / (-10 * np.log10(1 - absorption))),
            use_rand_ism=True,
            max_rand_disp=_JITTER_METRES,
        )
        room.add_source(random.uniform(_WALL_DISTANCE, size - _WALL_DISTANCE))
        room.add_microphone(random.uniform(_WALL_DISTANCE, size - _WALL_DISTANCE))
        room.compute_rir()
        impulses.append(align_impulse(room.rir[0][0].astype(np.float32), sample_rate))
    return impulses


def align_impulse(impulse: Wave, sample_rate: int) -> Wave:
    """Returns the response with its direct sound at `DIRECT_SOUND_SAMPLE`, so that it delays no word."""
    magnitudes = np.abs(impulse)
    direct = int(np.argmax(magnitudes >= _DIRECT_SOUND_SHARE * magnitudes.max()))
    aligned = np.pad(impulse, (DIRECT_SOUND_SAMPLE, 0))[direct:]
    return aligned[: round(MAX_IMPULSE_SECONDS * sample_rate)]
