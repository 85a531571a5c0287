"""Sliding-tile attention over a video latent: `python examples/sliding_tiles.py`.

Each tile of 4 x 4 x 4 tokens sees a window of tiles around itself, in time, height and width. With
the tokens in tile order, a tile is one block of 64, and the kernel skips all that are out of sight.
"""

import math
import time

import torch

import hotshoe


def tile_order(grid, tile):
    """The indices that take tokens from (frame, row, column) order to one tile after another."""
    split = [n for size, side in zip(grid, tile, strict=True) for n in (size // side, side)]
    return torch.arange(math.prod(grid)).view(split).permute(0, 2, 4, 1, 3, 5).flatten()


def sliding_tiles(grid, tile, window):
    """`window` counts tiles. At an edge it moves inwards, so that every tile sees as many."""
    visible = torch.ones(1, 1, dtype=torch.bool)
    for size, side, reach in zip(grid, tile, window, strict=True):
        places = torch.arange(size // side)
        first = (places - reach // 2).clamp(0, max(len(places) - reach, 0))[:, None]
        visible = torch.kron(visible, (first <= places) & (places < first + reach))
    return hotshoe.Blocks(visible, math.prod(tile))


def main(grid=(16, 24, 32), tile=(4, 4, 4), window=(3, 3, 3)):
    order, blocks = tile_order(grid, tile), sliding_tiles(grid, tile, window)  # once for a video
    q, k, v = torch.randn(3, 1, math.prod(grid), 2, 128, dtype=torch.bfloat16)

    def sparse():
        # A model would reorder its hidden states once, before its first layer.
        out = hotshoe.attention(q[:, order], k[:, order], v[:, order], block_mask=blocks)
        return out[:, order.argsort()]

    with hotshoe.record() as log:
        sparse()
    print(log)
    print(f"{len(order)} tokens, {blocks.visible.float().mean():.0%} of the blocks visible")
    for name, attend in {"dense": lambda: hotshoe.attention(q, k, v), "sparse": sparse}.items():
        start = time.perf_counter()
        attend()
        print(f"{name}: {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    main()
