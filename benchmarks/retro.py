"""What retrieval adds to a training step on the CPU, beside what it adds to the arithmetic."""

import argparse
import os
import tempfile
from dataclasses import replace

from benchmarks.measure import machine
from benchmarks.race import Runner, in_turns, print_table
from benchmarks.workloads import CPU
from shardwright.conf.schema import Config, RetrievalConfig
from shardwright.launch.machine import fit_to_machine
from shardwright.launch.run import plan_start
from shardwright.models.spec import model_spec


def products_per_token(config: Config) -> int:
    """Count the multiplications in a forward pass's matmuls. Causal attention counts half its keys."""
    model = config.model
    width = model.num_attention_heads * model.head_size
    query_and_output = 2 * model.hidden_size * width
    key_and_value = 2 * model.hidden_size * model.query_groups * model.head_size

    def layer(keys: int) -> int:
        return query_and_output + key_and_value + 2 * keys * width + 3 * model.hidden_size * model.ffn_hidden_size

    total = model.num_layers * layer(config.train.seq_length // 2) + model.vocab_size * model.hidden_size
    spec = model_spec(model)
    if spec.retrieval_layers:
        chunk_size = model.chunk_size
        retrieved = 2 * config.retrieval.neighbors  # the tokens of neighbours for every token of text
        encoder_cross_attention = retrieved * (query_and_output + 2 * chunk_size * width) + key_and_value
        decoder_cross_attention = query_and_output + retrieved * key_and_value + 2 * retrieved * chunk_size * width
        total += retrieved * model.enc_num_layers * layer(2 * chunk_size)
        total += sum(bool(layer.cross_attention) for layer in spec.encoder_layers) * encoder_cross_attention
        total += len(spec.retrieval_layers) * decoder_cross_attention
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=9)
    args = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    print(machine("torch", "megatron-core"))
    with tempfile.TemporaryDirectory() as folder:
        plain, retro = (CPU["llama"].config(f"{folder}/{name}") for name in ("plain", "retro"))
        model = replace(retro.model, arch="retro", version=2, dec_cross_attention=[1, 3])
        configs = {
            "transformer": plain,
            "RETRO": replace(retro, model=model, retrieval=RetrievalConfig(embedder="lexical")),
        }
        starts = {name: plan_start(fit_to_machine(config, 0, None), print) for name, config in configs.items()}
        runners = {name: Runner("shardwright", start) for name, start in starts.items()}
        print_table(in_turns(runners, args.turns, 2), ["transformer"])
    print(f"RETRO has {products_per_token(configs['RETRO']) / products_per_token(plain):.2f} × the FLOPs")


if __name__ == "__main__":
    main()
