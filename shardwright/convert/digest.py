"""A digest that tells one model's weights from another's, wherever their files lie. Nothing here imports torch."""

import hashlib
from pathlib import Path

from shardwright.convert.megatron.folder import is_megatron, iteration_folder

_WEIGHT_SUFFIXES = (".distcp", ".safetensors", ".bin", ".pt")
_BLOCK_BYTES = 4096
_MOST_BLOCKS = 4096


def weights_digest(folder: Path) -> str:
    """Hash the sizes of a checkpoint's weight files, and 16 MiB that are spread evenly over them.

    Reading all of a large model would delay every start, and training changes nearly every block.
    """
    found = iteration_folder(folder).rglob("*") if is_megatron(folder) else folder.iterdir()
    sizes = {path: path.stat().st_size for path in sorted(found) if path.suffix in _WEIGHT_SUFFIXES}
    stride = max(sum(sizes.values()) // _MOST_BLOCKS, _BLOCK_BYTES)
    digest = hashlib.sha256(str(list(sizes.values())).encode())
    for path, size in sizes.items():
        with path.open("rb") as file:
            for offset in range(0, size, stride):
                file.seek(offset)
                digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()[:16]
