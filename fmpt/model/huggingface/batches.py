"""What the names in a transformers batch say of a leaf and the attention mask."""

from collections.abc import Collection, Iterable

_ROLES = {
    "input": """input_ids inputs_embeds token_type_ids position_ids mm_token_type_ids special_tokens_mask
        completion_ids completion_mask assistant_masks offset_mapping bbox""",
    "label": "labels shift_labels",
    "apart": "pixel_values pixel_values_videos pixel_mask",
    # A span's softmax is over all positions, and a sound's convolutions and norms run over its padding.
    "counts padding": "start_positions end_positions input_values",
}
_BY_NAME = {name: role for role, names in _ROLES.items() for name in names.split()}


def has_a_decoder(models: Iterable[object]) -> bool:
    """Whether labels belong to another sequence than the inputs."""
    return any(getattr(getattr(model, "config", None), "is_encoder_decoder", False) for model in models)


def role(name: str, prefix: str, names: Collection[str], with_decoder: bool) -> str | None:
    """One of the keys above, or None if the name says nothing. `prefix` is that of the mask's name."""
    if with_decoder or any(other.startswith("decoder_") for other in names):
        is_decoders = name.startswith("decoder_") or name == "labels"
        if is_decoders != (prefix == "decoder_"):
            return "apart"
    if name == "labels":
        return "label"
    return _BY_NAME.get(name.removeprefix(prefix)) if name.startswith(prefix) else None
