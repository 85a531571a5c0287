"""The rotary embedding is the only one of FlashAttention's layers that is offered."""
