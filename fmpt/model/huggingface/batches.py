"""What the names in a transformers batch say of a leaf and the attention mask."""

from collections.abc import Collection, Iterable

_INPUTS = """input_ids inputs_embeds token_type_ids position_ids mm_token_type_ids special_tokens_mask
    completion_ids completion_mask assistant_masks offset_mapping bbox"""
_ROLES = {
    **dict.fromkeys(_INPUTS.split(), "input"),
    **dict.fromkeys(["labels", "shift_labels"], "label"),
    **dict.fromkeys(["pixel_values", "pixel_values_videos", "pixel_mask"], "apart"),
    # A span's softmax is over all positions, and a sound's convolutions and norms run over its padding.
    **dict.fromkeys(["start_positions", "end_positions", "input_values"], "counts padding"),
}


def has_a_decoder(models: Iterable[object]) -> bool:
    """Tell whether labels belong to another sequence than the inputs."""
    configs = [getattr(model, "config", None) for model in models]
    return any(getattr(config, "is_encoder_decoder", False) for config in configs)


def role(name: str, prefix: str, names: Collection[str], with_decoder: bool) -> str | None:
    """Give a leaf's role, as in `_ROLES`, or None if its name says nothing. `prefix` is that of the mask's name."""
    if with_decoder or any(other.startswith("decoder_") for other in names):
        is_decoders = name.startswith("decoder_") or name == "labels"
        if is_decoders != (prefix == "decoder_"):
            return "apart"
    if name == "labels":
        return "label"
    if not name.startswith(prefix):
        return None
    return _ROLES.get(name.removeprefix(prefix))
