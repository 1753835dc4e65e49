decoder: ParaformerSANMDecoder
decoder_conf:
  att_layer_num: 1
  attention_heads: 2
  kernel_size: 5
  linear_units: 8
  num_blocks: 1
  sanm_shfit: 0
encoder: SANMEncoder
encoder_conf:
  attention_heads: 2
  input_layer: pe
  kernel_size: 5
  linear_units: 8
  num_blocks: 2
  output_size: 8
frontend: WavFrontend
frontend_conf:
  lfr_m: 3
  lfr_n: 2
  n_mels: 8
model: Paraformer
model_conf:
  ctc_weight: 0.0
  length_normalized_loss: true
  lsm_weight: 0.1
  predictor_bias: 1
  predictor_weight: 1.0
  sampling_ratio: 0.75
predictor: CifPredictorV2
predictor_conf:
  idim: 8
  l_order: 1
  r_order: 1
  tail_threshold: 0.45
specaug: SpecAugLFR
specaug_conf:
  apply_time_warp: false
  freq_mask_width_range:
  - 0
  - 4
  lfr_rate: 6
  time_mask_width_range:
  - 0
  - 2
tokenizer: CharTokenizer
tokenizer_conf:
  unk_symbol: <unk>
