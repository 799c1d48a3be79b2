# Layers and the activations between them are split over pairs of ranks.
tensor: 2
sequence: true
