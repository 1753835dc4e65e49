encoder: SenseVoiceEncoderSmall
encoder_conf:
  attention_heads: 2
  input_layer: pe
  kernel_size: 5
  linear_units: 8
  num_blocks: 2
  output_size: 8
  tp_blocks: 1
frontend: WavFrontend
frontend_conf:
  lfr_m: 3
  lfr_n: 2
  n_mels: 8
model: SenseVoiceSmall
model_conf:
  length_normalized_loss: true
tokenizer: SentencepiecesTokenizer
tokenizer_conf:
  bpemodel: null
