normalization: rmsnorm
activation: swiglu
position_embedding_type: rope
bias: false
hidden_dropout: 0.0
attention_dropout: 0.0
