"""A digest that tells one model's weights from another's, wherever their files lie. Nothing here imports torch."""

import hashlib

from shardwright.convert.megatron.folder import is_megatron, iteration_folder
from shardwright.store.transfer import read_blocks
from shardwright.store.url_path import AnyPath, sorted_by_name

_WEIGHT_SUFFIXES = (".distcp", ".safetensors", ".bin", ".pt")
_BLOCK_BYTES = 4096
_MOST_BLOCKS = 4096


def weights_digest(folder: AnyPath) -> str:
    """Hash the sizes of a checkpoint's weight files, and 16 MiB that are spread evenly over them.

    Reading all of a large model would delay every start, and training changes nearly every block.
    """
    found = iteration_folder(folder).rglob("*") if is_megatron(folder) else folder.iterdir()
    sizes = {path: path.stat().st_size for path in sorted_by_name(found) if path.suffix in _WEIGHT_SUFFIXES}
    stride = max(sum(sizes.values()) // _MOST_BLOCKS, _BLOCK_BYTES)
    digest = hashlib.sha256(str(list(sizes.values())).encode())
    for path, size in sizes.items():
        for block in read_blocks(path, range(0, size, stride), _BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()[:16]
