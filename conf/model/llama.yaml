# The Llama family. A preset or the command line gives the sizes.
normalization: rmsnorm
activation: swiglu
position_embedding_type: rope
bias: false
hidden_dropout: 0.0
attention_dropout: 0.0
