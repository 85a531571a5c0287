"""A program that knows nothing of hotshoe. Try `hotshoe watch examples/unchanged.py`."""

import torch
from torch import nn

model = nn.Transformer(64, nhead=4, num_encoder_layers=2, num_decoder_layers=6, batch_first=True)
model.decoder.eval()  # the encoder is left in training mode, by mistake
model(torch.randn(1, 50, 64), torch.randn(1, 20, 64))
