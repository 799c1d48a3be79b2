"""The decoder and its parts. Activations are `[seq, batch, hidden]`."""
