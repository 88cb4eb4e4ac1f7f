"""`attn_implementation="attnkit"` for Hugging Face transformers."""

from attnkit.integrations._extras import require

__all__ = ["register"]


def register() -> None:
    """Lets models take `attn_implementation="attnkit"`. It changes no other model, and may be called again."""
    require("transformers", oldest="5.17")
    from transformers import AttentionInterface, AttentionMaskInterface

    from attnkit.integrations.transformers.continuous import admit_continuous_batching
    from attnkit.integrations.transformers.families import admit_models_with_own_attention
    from attnkit.integrations.transformers.layer import attend
    from attnkit.integrations.transformers.masks import create_mask

    AttentionInterface.register("attnkit", attend)
    AttentionMaskInterface.register("attnkit", create_mask)  # without this, transformers drops the padding
    admit_models_with_own_attention()
    admit_continuous_batching()
