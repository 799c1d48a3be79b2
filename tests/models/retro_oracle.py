"""The retrieval decoder as docs/retro.md and its keys define it, one position and one neighbour at a time."""

import math
from functools import partial

import torch

from tests.models.oracle import Oracle

RETRO_DEFAULTS = {"turn_off_rop": False, "version": 1, "enc_num_layers": 2, "enc_cross_attention": [0]}


class RetroOracle(Oracle):
    def __init__(self, weights, training=True, **options):
        super().__init__(weights, training, **RETRO_DEFAULTS | {"reset_attention_mask": False} | options)

    def __call__(self, x, neighbors, neighbor_mask, mask=None, documents=None):
        self.neighbors, self.real, self.mask, self.encoded = neighbors, neighbor_mask, mask, None
        self.documents = torch.zeros(x.shape[:2]) if documents is None else documents
        masks = {"mask": mask, "documents": documents if self.reset_attention_mask else None}
        for layer in range(self.num_layers):
            parts = {"attention": partial(self.self_attention, **masks)}
            if layer in self.dec_cross_attention:
                parts["cross_attention"] = self.chunked
            x = self.block(x, f"layers.{layer}", parts | {"mlp": self.mlp_of(layer)})
        return x if self.transformer_block_type == "post_ln" else self.norm(x, "final_norm")

    def read(self, name, queries, query_places, keys, values, key_places):
        """Attention of `[count, groups, heads of a group, d]` queries to `[count, groups, d]` keys, all visible."""
        if self.qk_layernorm:
            queries, keys = self.norm(queries, f"{name}.query_norm"), self.norm(keys, f"{name}.key_norm")
        queries, keys = self.rotate(queries, query_places), self.rotate(keys, key_places)
        scores = torch.einsum("qghd,kgd->qghk", queries, keys)
        scores = scores / (math.sqrt(self.d) if self.normalize_attention_scores else 1)
        mixed = torch.einsum("qghk,kgd->qghd", scores.softmax(-1), values).flatten(1, 2)
        mixed = mixed * self.w[f"{name}.head_scale"][:, None] if self.headscale else mixed
        return self.linear(mixed.flatten(1), f"{name}.proj", self.bias)

    def rotate(self, x, places):
        r = 0 if self.turn_off_rop else min(self.d, 32)
        angles = torch.tensor([[place / 10000 ** (2 * i / r) for i in range(r // 2)] for place in places])
        turns = torch.exp(1j * angles.double()).view(len(x), *[1] * (x.ndim - 2), r // 2)
        pairs = torch.complex(x[..., : r // 2], x[..., r // 2 : r]) * turns
        return torch.cat([pairs.real, pairs.imag, x[..., r:]], -1)

    def encode(self, text, u, i, b):
        """The real tokens of one neighbour, and their places."""
        m = self.chunk_size
        places = self.real[:, u, i, b].nonzero()[:, 0].tolist()
        rows = [t for t in range(u * m, u * m + m) if self.mask is None or self.mask[t, b]]
        rows = [
            t for t in rows if not self.reset_attention_mask or self.documents[t, b] == self.documents[u * m + m - 1, b]
        ]

        def within(x, name):
            fused = self.project(x[:, None], f"{name}.qkv")[:, 0]
            return self.read(name, fused[:, :, :-2], places, fused[:, :, -2], fused[:, :, -1], places)

        def to_the_chunk(x, name):
            queries, fused = (
                self.project(x[:, None], f"{name}.query"),
                self.project(text[rows, b][:, None], f"{name}.kv"),
            )
            return self.read(name, queries[:, 0], places, *fused[:, 0].unbind(2), [t % m for t in rows])

        x = self.neighbors[places, u, i, b]
        for layer in range(self.enc_num_layers):
            cross = {"cross_attention": to_the_chunk} if layer in self.enc_cross_attention else {}
            x = self.block(x, f"encoder.layers.{layer}", {"attention": within} | cross | {"mlp": self.mlp})
        return self.norm(x, "encoder.final_norm"), places

    def chunked(self, text, name):
        m, (length, batch) = self.chunk_size, text.shape[:2]
        if self.encoded is None:
            self.encoded = {
                (u, b): [self.encode(text, u, i, b) for i in range(self.real.shape[2]) if self.real[:, u, i, b].any()]
                for u in range(length // m)
                for b in range(batch)
            }
        y, acts = torch.zeros_like(text), torch.zeros(length, batch, 1, dtype=torch.bool)
        for t in range(length):
            for b in range(batch):
                u, slot = (t + 1) // m - 1, (t + 1) % m
                if u < 0 or not self.encoded[u, b] or self.documents[t, b] != self.documents[u * m + m - 1, b]:
                    continue
                fused = self.project(torch.cat([x for x, _ in self.encoded[u, b]])[:, None], f"{name}.kv")[:, 0]
                places = [j - (m - 1) * (self.version == 2) for _, each in self.encoded[u, b] for j in each]
                query = self.project(text[t, b][None, None], f"{name}.query")[0]
                y[t, b], acts[t, b] = self.read(name, query, [slot], *fused.unbind(2), places)[0], True
        return y, acts
