# A small Paraformer for 8 kHz speech. Its tokens and am.mvn are built from the training data.
model: Paraformer
model_conf: {ctc_weight: 0.3, lsm_weight: 0.1, length_normalized_loss: false, predictor_weight: 1.0, predictor_bias: 1, sampling_ratio: 0.4}
encoder: SANMEncoder
encoder_conf: {output_size: 96, attention_heads: 4, linear_units: 256, num_blocks: 4, input_layer: pe, kernel_size: 11}
decoder: ParaformerSANMDecoder
decoder_conf: {attention_heads: 4, linear_units: 256, num_blocks: 1, att_layer_num: 1, kernel_size: 5, sanm_shfit: 0}
predictor: CifPredictorV2
predictor_conf: {idim: 96, l_order: 1, r_order: 1, tail_threshold: 0.45}
frontend: WavFrontend
frontend_conf: {fs: 8000, n_mels: 40, lfr_m: 5, lfr_n: 3, dither: 0.0}
specaug: SpecAugLFR
specaug_conf: {apply_time_warp: false, lfr_rate: 4, freq_mask_width_range: [0, 8], num_freq_mask: 1, time_mask_width_range: [0, 3], num_time_mask: 1}
tokenizer: CharTokenizer
tokenizer_conf: {unk_symbol: <unk>}
