"""The `demo` command, which fine-tunes a small Whisper on synthetic speech."""
