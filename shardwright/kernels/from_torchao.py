"""The one import of torchao. Its layer cannot stand in for a split one, so we take its function and settings."""

import logging

logging.disable(logging.WARNING)  # On import, torchao lists each kernel of its own that it cannot load. We use none.
try:
    from torchao.float8 import Float8LinearConfig
    from torchao.float8.float8_linear import Float8Linear, matmul_with_hp_or_float8_args
finally:
    logging.disable(logging.NOTSET)

matmul = matmul_with_hp_or_float8_args


def _settings(emulate: bool) -> tuple[object, object]:
    """Return the last two arguments that torchao's own layer passes to `matmul`."""
    layer = Float8Linear(1, 1, device="meta", config=Float8LinearConfig(emulate=emulate))
    return layer.linear_mm_config, layer.config


SETTINGS = {emulate: _settings(emulate) for emulate in (False, True)}
