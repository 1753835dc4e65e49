"""What the families `seq2seq` and `audio_llm` share: one published model that writes a transcript after a prompt."""
