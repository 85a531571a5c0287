"""The rotary embedding is the only one of FlashAttention's fused ops that is offered."""
