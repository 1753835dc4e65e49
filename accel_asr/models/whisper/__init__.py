"""The `whisper` family, which fine-tunes OpenAI's Whisper and models of the same architecture."""
