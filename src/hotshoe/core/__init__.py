"""Values that every layer shares. Only `call`, `offsets` and `validation` import torch."""
