"""Checking, before each save, that all replicas of a weight have the same bits. All ranks call this together."""

import platform
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from shardwright.errors import SharedError
from shardwright.parallel.placement import Piece, pieces_of
from shardwright.training.fingerprints import PieceHasher, listed
from shardwright.training.trainer import Trainer


class _ShardKey(NamedTuple):
    """Identifies a rank's shard of a weight. Ranks whose shards have the same key are replicas of each other."""

    name: str
    copy: str  # "master" for the optimizer's fp32 weights, or "model"
    offsets: tuple[int, ...]
    elements: int


class _RankHashes(NamedTuple):
    host: str
    hashes: dict[_ShardKey, int]


def compare_replicas(trainer: Trainer) -> None:
    """Raise an error that names the ranks whose copy of a weight differs from the others'.

    No checkpoint may be under way, since this shares the sockets that the leader has for saving.
    """
    world = trainer.world
    if world.layout.world_size == 1:
        return
    local_hashes = _RankHashes(platform.node(), _hash_shards(trainer))
    all_hashes: list[Any] = [None] * world.layout.world_size
    dist.gather_object(local_hashes, all_hashes if world.is_leader else None, group=world.host_groups.saving)
    message = "; ".join(_disagreements(all_hashes)) if world.is_leader else None
    leaders_message = world.gather(message)[0]
    if leaders_message:
        raise SharedError(leaders_message)


def _hash_shards(trainer: Trainer) -> dict[_ShardKey, int]:
    """Hash this rank's shard of each weight, both the master copy and the model's."""
    shards: dict[tuple[str, str], list[Piece]] = defaultdict(list)
    for piece in trainer.optimizer.pieces("weight"):
        shards[piece.name, "master"].append(piece)
    if trainer.world.layout.shard != "full":  # With FSDP, the model has no weights between passes.
        trainer.pipeline.parameter_all_gather.finish()
        for stage in trainer.stages:
            for piece in pieces_of(stage):
                shards[piece.name, "model"].append(piece)
    if not shards:
        return {}

    hasher = PieceHasher((piece for pieces in shards.values() for piece in pieces), trainer.world.device)
    keys = []
    hashes = []
    for (name, copy), pieces in shards.items():
        keys.append(_ShardKey(name, copy, pieces[0].offsets, sum(piece.values.numel() for piece in pieces)))
        hashes.append(sum(map(hasher, pieces), torch.zeros((), dtype=torch.int64)))
    return dict(zip(keys, torch.stack(hashes).tolist(), strict=True))


def _disagreements(all_hashes: Sequence[_RankHashes]) -> Iterator[str]:
    """Describe each set of ranks that differs from its replicas, with the weights in which it does."""
    replicas: dict[_ShardKey, dict[int, int]] = defaultdict(dict)
    for rank, rank_hashes in enumerate(all_hashes):
        for key, shard_hash in rank_hashes.hashes.items():
            replicas[key][rank] = shard_hash

    names_by_finding: dict[str, set[str]] = defaultdict(set)
    for key, hash_by_rank in replicas.items():
        usual_hash, count = Counter(hash_by_rank.values()).most_common(1)[0]
        if count == len(hash_by_rank):
            continue
        if 2 * count > len(hash_by_rank):
            suspects = [rank for rank, shard_hash in hash_by_rank.items() if shard_hash != usual_hash]
            compared_with = "the other replicas'"
        else:  # Without a majority, any of them may be the faulty one.
            suspects = list(hash_by_rank)
            compared_with = "each other"
        ranks = listed([f"rank {rank} on {all_hashes[rank].host}" for rank in suspects])
        names_by_finding[f"the weights of {ranks} differ from {compared_with}"].add(key.name)

    for finding, names in names_by_finding.items():
        yield f"{finding} in {listed(sorted(names))}"
