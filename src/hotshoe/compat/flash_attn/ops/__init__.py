"""Of FlashAttention's fused operations, the rotary embedding."""
