# A small SenseVoice for 8 kHz speech. Its subwords, its tags and am.mvn are built from the training data.
model: SenseVoiceSmall
model_conf: {length_normalized_loss: true}
encoder: SenseVoiceEncoderSmall
encoder_conf: {output_size: 96, attention_heads: 4, linear_units: 256, num_blocks: 3, tp_blocks: 1, kernel_size: 11}
frontend: WavFrontend
frontend_conf: {fs: 8000, n_mels: 40, lfr_m: 5, lfr_n: 3, dither: 0.0}
specaug: SpecAugLFR
specaug_conf: {apply_time_warp: false, lfr_rate: 4, freq_mask_width_range: [0, 8], num_freq_mask: 1, time_mask_width_range: [0, 3], num_time_mask: 1}
tokenizer: SentencepiecesTokenizer
