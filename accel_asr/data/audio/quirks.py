"""What can be unusual about an audio file, in ways that a plain reader would get wrong without a word."""

from enum import IntFlag


class Quirk(IntFlag):
    """An index keeps these for each row, so their values are part of its format."""

    JOINED = 1
    UNDERSTATED = 2
    FORMAT_CHANGES = 4
    CHANNELS_CANCEL = 8
    INTEGER_SCALE = 16
    SHIFTED = 32
    SILENT = 64
    TRAILER = 128


# Each continues a count, as in "3 that are several files joined end to end".
DESCRIPTIONS = {
    Quirk.JOINED: "that are several files joined end to end, and are read whole",
    Quirk.UNDERSTATED: "that hold more audio than their header says, and are read whole",
    Quirk.FORMAT_CHANGES: "whose sample rate or channels change on the way, and are converted",
    Quirk.CHANNELS_CANCEL: "whose channels cancel when mixed, so that one channel is used",
    Quirk.INTEGER_SCALE: "of floats on an integer scale, which are scaled down",
    Quirk.SHIFTED: "whose sound starts after the picture or has gaps, and is timed as a player would",
    Quirk.SILENT: "whose samples are all zero",
    Quirk.TRAILER: "with tags or padding after their samples, which are not read as audio",
}

# Each continues the name of one file.
WARNINGS = {
    Quirk.JOINED: "is several files joined end to end, and is read whole",
    Quirk.UNDERSTATED: "holds more audio than its header says, and is read whole",
    Quirk.FORMAT_CHANGES: "changes its sample rate or its channels on the way, and is converted",
    Quirk.CHANNELS_CANCEL: "has channels that cancel when mixed, so one channel is used",
    Quirk.INTEGER_SCALE: "holds floats on an integer scale, which are scaled down",
    Quirk.SHIFTED: "has sound that starts after the picture or has gaps, and is timed as a player would",
    Quirk.SILENT: "has only samples that are zero, so any text for it is made up",
    Quirk.TRAILER: "has tags or padding after its samples, which are not read as audio",
}
