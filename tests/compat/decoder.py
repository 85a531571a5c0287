"""A layer written against flash_attn alone. It saves what it computed, for the test to judge."""

import sys

import torch
from flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from flash_attn.bert_padding import pad_input, unpad_input
from flash_attn.layers.rotary import apply_rotary_emb

q, k, v, cos, sin, prompts = torch.load(sys.argv[1])
batch, length = q.shape[:2]
mask = torch.arange(length) < prompts[:, None]

packed_q, indices, offsets, longest, lengths = unpad_input(q, mask)
packed_k, packed_v = unpad_input(k, mask)[0], unpad_input(v, mask)[0]
packed_q, packed_k = (
    apply_rotary_emb(it, cos, sin, cu_seqlens=offsets, max_seqlen=longest)
    for it in (packed_q, packed_k)
)
out = flash_attn_varlen_func(
    packed_q, packed_k, packed_v, offsets, offsets, longest, longest, causal=True
)
out, k_cache, v_cache = (pad_input(it, indices, batch, length) for it in (out, packed_k, packed_v))

rows = torch.arange(batch)
for _ in range(length - longest):
    new_q, new_k, new_v = (it[rows, lengths, None] for it in (q, k, v))
    out[rows, lengths] = flash_attn_with_kvcache(
        new_q, k_cache, v_cache, new_k, new_v, cos, sin, lengths, rotary_interleaved=False
    )[:, 0]
    lengths += 1
torch.save(out, sys.argv[2])
