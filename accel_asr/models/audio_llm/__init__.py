"""The `speech-llm` family for a job that names `model.pretrained`: a published audio LLM, such as Qwen3-ASR."""
