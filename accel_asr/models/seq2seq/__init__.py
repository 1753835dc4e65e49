"""The `seq2seq` family, which fine-tunes encoder-decoder models other than Whisper, such as Canary."""
