"""FlashAttention's losses, in plain torch."""
