"""Which of transformers' classes a checkpoint is loaded as."""

from typing import Any

import transformers

from exjax_ir.errors import InputError, UnsupportedError


def model_classes(config: Any, generate: bool | None, where: str) -> list[Any]:
    """The classes to try, in order, until one finds all its weights."""
    named, bare = _named(config), bare_class(config)
    generator = _generator(config, named)
    if named and generates(named, config):
        # The text part of a multimodal model stands for it either way, so that both have the same names for weights.
        is_part = generator and generator.config_class is not type(config)
        classes = [generator if generator and (generate is not False or is_part) else named]
    elif named and named is not bare:
        classes = [] if generate else [named]
    elif generate is False:
        classes = [named or generator, bare]
    else:  # a bare model can generate if the head is tied to its embedding, as BART's is
        classes = [generator] if generate else [generator, bare]
    if classes := list(dict.fromkeys(filter(None, classes))):
        return classes
    if generate:
        raise cannot_generate(named.__name__ if named else f"{where}, a model of the type {config.model_type},")
    raise UnsupportedError(f"transformers has no class for {where}, whose architectures are {config.architectures}")


def bare_class(config: Any) -> Any:
    return _mapped(config, transformers.MODEL_MAPPING)


def generates(kind: Any, config: Any) -> bool:
    """BERT's family has classes that can generate, but only with a configuration that makes them decoders."""
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not config.is_encoder_decoder
    is_encoder = is_masked and not getattr(config, "is_decoder", getattr(config, "causal", True))
    return getattr(kind, "can_generate", bool)() and not is_encoder


def cannot_generate(name: str) -> InputError:
    return InputError(f"{name} does not generate; leave out generate=True to get its plain forward")


def config_for(kind: Any, config: Any) -> Any:
    """The class may be that of a multimodal model's text part."""
    if kind.config_class is not config.sub_configs.get("text_config", False):
        return config
    text = config.get_text_config()
    if settings := getattr(config, "quantization_config", None):
        text.quantization_config = settings
    return text


def _named(config: Any) -> Any:
    """A config.json may name a class of its own code, or one that transformers has since renamed."""
    for name in config.architectures or ():
        kind: Any = getattr(transformers, name, None) if isinstance(name, str) else None
        is_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
        if is_model and isinstance(config_for(kind, config), kind.config_class or ()):
            return kind
    return None


def _generator(config: Any, named: Any) -> Any:
    """An encoder-decoder may have one class for speech and one for text."""
    mappings = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING]
    if config.is_encoder_decoder:
        mappings = [
            transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING,
            transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
        ]
    kinds = [kind for mapping in mappings if (kind := _mapped(config, mapping)) and generates(kind, config)]
    return named if named in kinds else next(iter(kinds), None)


def _mapped(config: Any, mapping: Any) -> Any:
    kinds = mapping.get(type(config), None)
    if not isinstance(kinds, tuple | list):
        return kinds
    return next((kind for kind in kinds if kind.__name__ in (config.architectures or ())), kinds[0])
