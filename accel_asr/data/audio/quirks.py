"""Lists the quirks: the ways in which an audio file can be unusual, so that a decoder alone would silently misread it.

The readers handle each quirk. These flags and phrases let the commands tell the user about them.
"""

from enum import IntFlag


class Quirk(IntFlag):
    """What is unusual about an utterance's audio.

    A manifest's index (its cached table of rows) stores these flags on the disk, so the values must not change.
    """

    JOINED = 1  # several files were joined end to end
    UNDERSTATED = 2  # the header states less audio than the file holds
    FORMAT_CHANGES = 4  # the sample rate or the number of channels changes within the file
    CHANNELS_CANCEL = 8  # the channels are out of phase, so their mix is nearly silent
    INTEGER_SCALE = 16  # float samples range up to 32768 or more, instead of up to 1
    SHIFTED = 32  # a video's sound starts after its picture, or the sound's timestamps have gaps
    SILENT = 64  # every sample is zero
    TRAILER = 128  # tags or padding follow the samples, and the decoder would read them as audio


# Each phrase follows a count of utterances, as in "3 that are several files joined end to end".
DESCRIPTIONS = {
    Quirk.JOINED: "that are several files joined end to end, and are read whole",
    Quirk.UNDERSTATED: "that hold more audio than their header says, and are read whole",
    Quirk.FORMAT_CHANGES: "whose sample rate or channels change partway through, and are converted",
    Quirk.CHANNELS_CANCEL: "whose channels cancel when mixed, so that one channel is used",
    Quirk.INTEGER_SCALE: "of floats on an integer scale, which are scaled down",
    Quirk.SHIFTED: "whose sound starts after the picture or has gaps, and is timed as a player would",
    Quirk.SILENT: "whose samples are all zero",
    Quirk.TRAILER: "with tags or padding after their samples, which are not read as audio",
}

# Each phrase follows the name of one file, as in "talk.mp3 is several files joined end to end".
WARNINGS = {
    Quirk.JOINED: "is several files joined end to end, and is read whole",
    Quirk.UNDERSTATED: "holds more audio than its header says, and is read whole",
    Quirk.FORMAT_CHANGES: "changes its sample rate or its channels partway through, and is converted",
    Quirk.CHANNELS_CANCEL: "has channels that cancel when mixed, so one channel is used",
    Quirk.INTEGER_SCALE: "holds floats on an integer scale, which are scaled down",
    Quirk.SHIFTED: "has sound that starts after the picture or has gaps, and is timed as a player would",
    Quirk.SILENT: "has only samples that are zero, so any text for it is made up",
    Quirk.TRAILER: "has tags or padding after its samples, which are not read as audio",
}
