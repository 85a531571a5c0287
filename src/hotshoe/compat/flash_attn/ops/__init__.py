"""FlashAttention's fused ops, in plain torch."""
