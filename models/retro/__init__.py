"""RETRO, the decoder that attends to retrieved text.

In this package, m is the chunk size and k is the number of neighbours of a chunk. A neighbour is 2m tokens long. The
neighbours' states are `[2m, chunks, k, batch, hidden]`, so that sequence parallelism splits their first dimension as
it does the text's.
"""
