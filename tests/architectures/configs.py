"""The tiny form of any config. Sizes shrink by the names of their fields, and every kind of layer stays."""

import copy
import dataclasses
import re
from contextlib import suppress

import transformers

from tests.architectures.exceptions import CHANGES

VOCABULARY, WIDTH, HEADS, HEAD, WINDOW, POSITIONS = 128, 64, 4, 16, 6, 96
ORDINARY_TOKENS = range(8, 100)

_LAYERS = re.compile(r"(.*_)?(layers?|depth|num_blocks|layers_per_stack)")
# The first pattern that a field's name matches gives its most. Other numbers stay.
_SIZES = {
    r".*vocab(_size)?(_per_layer_input|_base)?": VOCABULARY,
    r"first_k_dense_replace|num_dense_layers|max_window_layers|.*layer_offset|num_sparse_.*_layers": 1,
    r".*(_pattern|_period|_interval|_every_n_layers|_sparse_step|layer_group_size)": 2,
    r".*(positions|position_embeddings)|n_ctx|(max_seq|context|model_max)_len(gth)?": POSITIONS,
    r".*(sliding|attention|keep)_window(_size|_len)?|window_size|attention_chunk_size|local_(attention|radius)": WINDOW,
    r"index_topk|index_num_local_tokens|indexer_budget|floor_scale|log_scaling_n_floor|rel_extent|mem_len": 8,
    r".*(block_size|chunk_length)|(mamba_)?chunk_size|num_global_tokens|index_compression": 4,
    r".*(key_value|kv|kv_n)_heads|num_query_groups": 2,
    r"index(er)?_n_heads": 32,  # with few, many keys score exactly 0, and which of them are chosen is arbitrary
    r".*heads?": HEADS,
    r"(qk_)?(rope|nope)_head_dim|rotary_dim|.*state_size|.*d_state": HEAD // 2,
    r".*head_?(dim|size)|d_kv|d_head|dim_head|.*_d_head|kv_channels|.*rank": HEAD,
    r".*(experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts|n_groups?|expert_group|o_groups)": 2,
    r"topk_group|index_topk_blocks|num_random_blocks": 1,
    r".*shared_experts": 2,
    r".*experts|zero_expert_num": 4,
    r".*(intermediate_size.*|ffn_dim|ffn_hidden_size|feed_forward_size|mlp_dim)|d_ff|dff|dim_ff|d_inner|n_inner": 96,
    r".*(hidden_size.*|hidden_dim|embed(ding)?_(dim|size)|embed_proj_dim)|d_model|n_embd|emb_dim|lru_width": WIDTH,
    r".*(_channels?|(in|out|input|output|mid)_dim|input_size)": WIDTH,
    r"num_mel_bins": 8,
    r"num_filters|hc_sinkhorn_iters": 2,
    r"depths": 1,
}


def tiny_config(config_class):
    return config_class(**_arguments(config_class, None))


def _arguments(config_class, config):
    """`config` has the full sizes, or is `None` for the class's defaults."""
    if config is None:
        with suppress(Exception):  # a class that has no default for its parts
            config = config_class()
    values, arguments, lists = vars(config) if config else {}, {}, {}
    for field in dataclasses.fields(config_class):
        name, value = field.name, values.get(field.name)
        if isinstance(value, transformers.PreTrainedConfig):
            arguments[name] = _part(type(value), value)
        elif name == "text_config":
            arguments[name] = _part(transformers.CONFIG_MAPPING[config_class.model_type.replace("assistant", "text")])
        elif re.search("_token_(id|index)$", name):
            arguments[name] = _token(value)
        elif isinstance(value, list | tuple):
            lists[name] = [_size(name, item) if type(item) is int else item for item in value]
        elif type(value) is int and type(field.default) is int:  # any other default is to follow the other fields
            arguments[name] = _size(name, value)
    arguments |= _layers(config, arguments, lists)
    if heads := values.get("num_key_value_heads"):  # a model whose queries share no keys may have no code for that
        arguments["num_key_value_heads"] = HEADS if heads == values.get("num_attention_heads") else min(heads, 2)
    if "mrope_section" in (rope := values.get("rope_parameters") or {}):
        pairs = int(HEAD * rope.get("partial_rotary_factor", 1)) // 2
        arguments["rope_parameters"] = rope | {"mrope_section": [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]}
    return _merged(arguments, copy.deepcopy(CHANGES.get(config_class.model_type, {})))


def _part(config_class, config=None):
    named = {"model_type": config_class.model_type} if config_class.model_type else {}
    return _arguments(config_class, config) | named


def _merged(arguments, changes):
    if not isinstance(arguments, dict) or not isinstance(changes, dict):
        return changes
    return arguments | {name: _merged(arguments.get(name), change) for name, change in changes.items()}


def _size(name, value):
    most = next((most for pattern, most in _SIZES.items() if re.fullmatch(pattern, name)), None)
    return min(value, most or (2 if _LAYERS.fullmatch(name) else value))


def _token(value):
    """Special tokens stay apart from the ordinary ones."""
    if isinstance(value, list | tuple):
        return [_token(token) for token in value]
    if value is None or value < ORDINARY_TOKENS.start:
        return value
    return ORDINARY_TOKENS.stop + value % (VOCABULARY - ORDINARY_TOKENS.stop)


def _layers(config, arguments, lists):
    """Lists with an item for each layer keep only the layers that bring a new item, and at least two."""
    count = getattr(config, "num_hidden_layers", None)
    lists = {name: items for name, items in lists.items() if len(items) == count}
    if not lists:
        return {}
    kinds = [items for items in lists.values() if len(set(map(str, items))) <= 4]
    kept = sorted({items.index(item) for items in kinds for item in items} | {0})
    kept = kept if len(kept) > 1 else [0, 1]
    name = config.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    shortened = {name: [items[at] for at in kept] for name, items in lists.items()}
    return shortened | ({name: len(kept)} if name in arguments else {})
