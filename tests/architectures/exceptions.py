"""What the names of a config's fields do not tell, by model type."""

_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"
_EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2, "first_k_dense_replace": 1}
_SHARED_KEYS = {"num_hidden_layers": 4, "layer_types": [_SLIDING, _FULL] * 2, "num_kv_shared_layers": 2}
_GEMMA4 = {**_SHARED_KEYS, "global_head_dim": 32}
_GEMMA4_ASSISTANT = {
    "backbone_hidden_size": 64,
    "text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "num_kv_shared_layers": 4},
}
_COMPASS_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
_INDEXER = {"n_heads": 32, "kv_heads": 1, "head_dim": 16, "budget": 8, "compress_ratio": 2}
_DOTS3_SLIDING = {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 16, "kv_lora_rank": 16}
_DOTS3_SLIDING |= {"head_dim": 16, "qk_nope_head_dim": 8, "v_head_dim": 16}
_CROSSED = {"decoder": {"is_decoder": True, "add_cross_attention": True}}
_ZAMBA = {"num_hidden_layers": 3, "layers_block_type": ["hybrid", _LINEAR, "hybrid"]}

# Kinds of layer that the released models have, and the defaults lack.
_LAYERS = {
    "bamba": {"attn_layer_indices": [1]},
    "gemma3n_text": {**_SHARED_KEYS, "intermediate_size": 96, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "granitemoehybrid": {"layer_types": [_LINEAR, _FULL]},
    "lfm2": {"layer_types": ["conv", _FULL], "full_attn_idxs": None},
    "lfm2_moe": {"layer_types": ["conv", _FULL]},
    "mllama_text_model": {"num_hidden_layers": 3, "cross_attention_layers": [1]},
    "qwen2": {"use_sliding_window": True, "layer_types": None},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
}

# Fields that have no default.
_MISSING = {
    "cohere_compass_text": {
        "layer_types": [_SLIDING, _FULL],
        "rope_parameters": {_SLIDING: _COMPASS_ROPE, _FULL: _COMPASS_ROPE},
        "logit_scale": 1.0,
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": _EXPERTS,
    "dots1": _EXPERTS,
    "encoder-decoder": _CROSSED,
    "gemma4_assistant": _GEMMA4_ASSISTANT,
    "gemma4_unified_assistant": _GEMMA4_ASSISTANT,
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16, "num_experts": 4, "moe_topk": 2},
    "ministral": {"head_dim": 16},
    "moonshine_streaming": {"num_key_value_heads": 4},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": {f"indexer_{name}": size for name, size in _INDEXER.items()},
    "speech-encoder-decoder": _CROSSED,
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
}

# Sizes that must fit together, or that no field declares.
_FITTED = {
    "blt": {"num_hidden_layers": 2},
    "blt_global_transformer": {"hidden_size": 128},
    "blt_local_decoder": {"hidden_size_global": 128},
    "blt_local_encoder": {"hidden_size_global": 128},
    "cohere_asr_v2": {"alignment_head_config": {"word_timestamp_layer": 0, "word_boundary_layer": 1}},
    "deepseek_v4": {"compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4}},
    "dory": {
        "num_hidden_layers": 3,
        "layer_types": [_SLIDING, _FULL, _SLIDING],
        "n_input_layers": 1,
        "n_output_layers": 1,
    },
    "dots3_note_text": {"sliding_window": 6, **{f"swa_{name}": size for name, size in _DOTS3_SLIDING.items()}},
    "falcon_h1": {"mamba_d_ssm": 64},
    "fun_asr_nano": {"adaptor_config": {"intermediate_size": 16}},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "inkling2_loop_text": {"loop_layer_index_start": 1, "loop_layer_index_end": 2, "n_layers_per_attn_res_block": 1},
    "kolibri1_1": {
        "num_hidden_layers": 3,
        "layer_types": [_SLIDING, "indexed_attention", "indexed_attention"],
        "kv_source_layers": [0, 1, 1],
        "mlp_only_layers": [0],
        "index_pool_size": 16,
        "index_num_heads": 2,
        "index_num_local_tokens": 2,
        "index_num_sink_tokens": 1,
    },
    "longcat_flash": {"head_dim": 8, "num_layers": 1},
    "mamba2": {"head_dim": 32},
    "mimi": {"upsample_groups": 64, "codebook_dim": 64, "vector_quantization_hidden_dimension": 64},
    "nemotron3_diarization": {"chunk_left_context": 1, "chunk_right_context": 1},
    "reformer": {"axial_pos_embds_dim": [16, 48], "axial_pos_shape": [8, 12], "lsh_attn_chunk_length": 32},
    "speecht5": {"conv_dim": [16] * 7},
    "voxtral_encoder": {"num_key_value_heads": 4},
    "wav2vec2": {"conv_dim": [16] * 7},
    "xlstm": {"hidden_size": 128},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA,
}

CHANGES = _LAYERS | _MISSING | _FITTED
