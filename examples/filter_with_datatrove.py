"""Filter web text and remove its near-duplicates with datatrove, for `shardwright prepare OUT/kept`.

Run it as `python filter_with_datatrove.py RAW OUT`, where the folder RAW has JSON Lines files with a `text` field.
"""

import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup.minhash import (
    MinhashConfig,
    MinhashDedupBuckets,
    MinhashDedupCluster,
    MinhashDedupFilter,
    MinhashDedupSignature,
)
from datatrove.pipeline.filters import GopherQualityFilter
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter
from datatrove.utils.hashing import HashConfig


def main(raw: str, out: str) -> None:
    minhash = MinhashConfig(hash_config=HashConfig(hash_fc="sha1"))  # The default hash fails with a recent xxhash.
    filtered = f"{out}/filtered"
    # Each stage has its pipeline, and the number of tasks into which it is split.
    stages = [
        ([JsonlReader(raw), GopherQualityFilter(), JsonlWriter(filtered)], 1),
        ([JsonlReader(filtered), MinhashDedupSignature(f"{out}/signatures", minhash)], 1),
        ([MinhashDedupBuckets(f"{out}/signatures", f"{out}/buckets", config=minhash)], minhash.num_buckets),
        ([MinhashDedupCluster(f"{out}/buckets", f"{out}/duplicates", minhash)], 1),
        ([JsonlReader(filtered), MinhashDedupFilter(f"{out}/duplicates"), JsonlWriter(f"{out}/kept")], 1),
    ]
    for number, (pipeline, tasks) in enumerate(stages):
        LocalPipelineExecutor(pipeline, tasks=tasks, workers=1, logging_dir=f"{out}/logs/{number}").run()


if __name__ == "__main__":
    main(*sys.argv[1:])
