"""The secrets that a URL may hold: its password, and the query of a signed link.

They are taken off when a path is read, so no config, file or message has them, and are put back for each request.
In between they stay in an environment variable, which reaches a run's ranks and its Slurm job without a file.
"""

import os
import re
from typing import Any, NamedTuple

from shardwright.errors import UserError

VARIABLE = "SHARDWRIGHT_URLS"  # This variable holds whole URLs, one on a line.
_PATH_KEYS = ("path", "val_path", "tokenizer", "location")
# fsspec chains file systems with "::", and the last of them is the server.
_URL = re.compile(r"(?P<scheme>(?:.*::)?[\w+.-]+://)(?P<login>[^/?#]*@)?(?P<host>[^/?#]*)(?P<rest>.*)")


class Url(NamedTuple):
    """The parts of a URL, which give the URL again when they are joined."""

    scheme: str
    login: str  # This includes the "@".
    host: str
    path: str
    query: str  # This includes the "?".

    @property
    def public(self) -> str:
        """The URL without its secrets."""
        return (self.scheme + self.host + self.path).rstrip("/")

    @property
    def stem(self) -> str:
        """The common prefix of the files that the URL stands for. A brace range and a .bin/.idx pair are several."""
        return re.sub(r"\{.*|\.(bin|idx)$", "", self.public)


def is_url(location: str) -> bool:
    return "://" in location


def _split(location: str) -> Url | None:
    """Split a URL into its parts, or return None if `location` is no URL."""
    if not (match := _URL.fullmatch(location)):
        return None
    scheme, login, host, rest = match.groups("")
    if scheme.endswith(("http://", "https://")):
        if "@" in rest and re.fullmatch(r"[^[]*:\d*\D.*", host):
            raise UserError("the password of a URL has a /, ? or # in it. Write these as %2F, %3F and %23.")
        path, mark, query = rest.partition("?")
        return Url(scheme, login, host, path, mark + query)
    # Elsewhere "?" is a glob, and abfs://container@account and github://owner:repository@commit are only names.
    if ":" in login and not scheme.endswith("github://"):
        return Url(scheme, login, host, rest, "")
    return Url(scheme, "", login + host, rest, "")


def _kept() -> list[Url]:
    """Return the whole URLs whose secrets have been set aside."""
    urls = [_split(line.strip()) for line in os.environ.get(VARIABLE, "").splitlines()]
    return [url for url in urls if url]


def set_secret_aside(location: str, is_stored: bool = False) -> str:
    """Return `location` without its secret, and keep that for `with_secret`.

    Two different secrets for one URL are an error, unless this one `is_stored` in a file. It then gives way to the one
    that the user has given.
    """
    url = _split(location)
    if url is None or not (url.login or url.query):
        return location
    earlier = next((kept for kept in _kept() if kept.public == url.public), None)
    if earlier is None:
        os.environ[VARIABLE] = f"{os.environ.get(VARIABLE, '')}\n{location}".strip()
    elif (earlier.login, earlier.query) != (url.login, url.query) and not is_stored:
        raise UserError(
            f"{url.public} is given with two different passwords or queries, in the command or in {VARIABLE}. A run "
            "stores neither, so it could not tell the two apart. Give one, or download the files."
        )
    return url.public


def set_secrets_aside(value: Any, is_stored: bool = False, key: str = "") -> Any:
    """Apply `set_secret_aside` to the paths in nested dictionaries and lists, such as a config."""
    if isinstance(value, dict):
        return {name: set_secrets_aside(entry, is_stored, name) for name, entry in value.items()}
    if isinstance(value, list):
        return [set_secrets_aside(entry, is_stored, key) for entry in value]
    return set_secret_aside(value, is_stored) if isinstance(value, str) and key in _PATH_KEYS else value


def signed_link_of(location: str) -> Url | None:
    """Return the link whose query a request for `location` needs: its own, or that of the nearest folder above it."""

    def covers_location(link: Url) -> bool:
        if not (location.startswith(f"{link.scheme}{link.host}/") and location.startswith(link.stem)):
            return False
        next_character = location[len(link.stem) :][:1]
        return "{" in link.path or next_character in ("", "/", ".")

    links = [link for link in _kept() if link.query and covers_location(link)]
    return max(links, key=lambda link: (link.public == location, len(link.stem)), default=None)


def with_secret(location: str) -> str:
    """Return the URL to request. As in .netrc, a password serves a whole host, and that of the nearest path wins."""
    url = _split(location)
    if url is None:
        return location
    logins = [kept for kept in _kept() if kept.login and (kept.scheme, kept.host) == (url.scheme, url.host)]
    nearest = max(logins, key=lambda kept: (location.startswith(kept.stem), len(kept.stem)), default=url)
    link = signed_link_of(location) or url
    return "".join(url._replace(login=url.login or nearest.login, query=url.query or link.query))
