"""From padded chunks of tokens to unit vectors that lie close together for similar text."""

from pathlib import Path
from typing import Protocol

import numpy as np

from shardwright.data.tokenizer import Tokenizer
from shardwright.errors import UserError, missing_extra
from shardwright.files import refuse_pointer_at

LEXICAL = "lexical"
DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


class Embedder(Protocol):
    size: int

    def __call__(self, chunks: np.ndarray) -> np.ndarray:
        """Embed `[chunks, chunk size]` tokens, which are negative at padding, as `[chunks, size]` in fp32."""


def embedder_name(name: str) -> str:
    """Return the name that a database stores. For a folder that is its full path, which works from anywhere."""
    path = Path(name).expanduser()
    return str(path.absolute()) if name != LEXICAL and path.is_dir() else name


def load_embedder(name: str, tokenizer: Tokenizer) -> Embedder:
    return LexicalEmbedder() if name == LEXICAL else EncoderEmbedder(name, tokenizer)


def _normalized(vectors: np.ndarray) -> np.ndarray:
    return (vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)).astype(np.float32)


class LexicalEmbedder:
    """An embedder by feature hashing, which needs no model. Stored indexes depend on its exact results.

    Each distinct token and pair of tokens adds ±1 to a feature that its hash picks.
    """

    size = 384

    def __call__(self, chunks: np.ndarray) -> np.ndarray:
        tokens = (chunks + 1).astype(np.uint64)  # The shift makes padding 0.
        left, right = tokens[:, :-1], tokens[:, 1:]
        pairs = np.where((left > 0) & (right > 0), left << np.uint64(32) | right, np.uint64(0))
        terms = np.sort(np.concatenate([tokens, pairs], axis=1), axis=1)
        is_new = np.diff(terms, axis=1, prepend=np.uint64(0)) > 0
        hashes = terms * np.uint64(0x9E3779B97F4A7C15)
        hashes = ((hashes ^ hashes >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93) >> np.uint64(32)).astype(np.int64)
        cells = np.arange(len(chunks))[:, None] * self.size + (hashes >> 1) % self.size
        signs = (hashes[is_new] & 1) * 2.0 - 1
        sums = np.bincount(cells[is_new], weights=signs, minlength=len(chunks) * self.size)
        return _normalized(sums.reshape(len(chunks), self.size))


class EncoderEmbedder:
    """An embedder that takes the mean of a Hugging Face encoder's last states, on a GPU if there is one."""

    _BATCH = 64

    def __init__(self, name: str, tokenizer: Tokenizer) -> None:
        import torch

        try:
            import transformers
        except ImportError:
            raise missing_extra(f"the embedder {name}", "transformers", "transformers") from None
        transformers.utils.logging.disable_progress_bar()
        transformers.utils.logging.set_verbosity_error()
        try:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            self._model = transformers.AutoModel.from_pretrained(name, trust_remote_code=False, dtype=torch.float32)
        except Exception as error:  # The library's errors share no base class.
            for path in Path(name).glob("*"):
                refuse_pointer_at(path)
            raise UserError(
                f"the embedder {name} cannot be loaded ({str(error).strip().splitlines()[0]}). Give a Hugging Face "
                f"encoder's name or folder, or `{LEXICAL}`, which needs no download."
            ) from None
        config = self._model.config
        if self._tokenizer.pad_token is None or config.is_encoder_decoder:
            raise UserError(f"{name} is not a text encoder such as {DEFAULT_EMBEDDER}.")
        self._model.to("cuda" if torch.cuda.is_available() else "cpu").eval().requires_grad_(False)
        self._decoder = tokenizer.decoder()
        self.size = config.hidden_size
        self._max_length = min(self._tokenizer.model_max_length, 512)

    def __call__(self, chunks: np.ndarray) -> np.ndarray:
        texts = self._decoder.decode_batch([chunk[chunk >= 0].tolist() for chunk in chunks])
        vectors = np.empty((len(texts), self.size), np.float32)
        # A batch of texts of similar length needs little padding.
        by_length = np.argsort([len(text) for text in texts], kind="stable")
        for first in range(0, len(texts), self._BATCH):
            rows = by_length[first : first + self._BATCH]
            inputs = self._tokenizer(
                [texts[row] for row in rows],
                padding=True,
                truncation=True,
                max_length=self._max_length,
                return_tensors="pt",
            ).to(self._model.device)
            states = self._model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]
            vectors[rows] = states.sum(1).cpu().numpy()
        return _normalized(vectors)
