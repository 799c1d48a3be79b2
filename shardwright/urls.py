"""The secrets that a URL may hold: its password, and the query of a signed link.

They are taken off when a path is read, so no config, file or message has them, and are put back for each request.
In between they stay in an environment variable, which reaches a run's ranks and its Slurm job without a file.
"""

import os
import re
from typing import Any, NamedTuple

from shardwright.errors import UserError

VARIABLE = "SHARDWRIGHT_URLS"  # whole URLs, one on a line
_PATH_KEYS = ("path", "val_path", "tokenizer", "location")
# fsspec chains file systems with "::", and the last of them is the server.
_URL = re.compile(r"(?P<scheme>(?:.*::)?[\w+.-]+://)(?P<login>[^/?#]*@)?(?P<host>[^/?#]*)(?P<rest>.*)")


class Url(NamedTuple):
    scheme: str
    login: str  # with its "@"
    host: str
    path: str
    query: str  # with its "?"

    @property
    def public(self) -> str:
        return (self.scheme + self.host + self.path).rstrip("/")

    @property
    def stem(self) -> str:
        """How the names of the files that it stands for begin: a brace range and a .bin/.idx pair are several."""
        return re.sub(r"\{.*|\.(bin|idx)$", "", self.public)


def _split(location: str) -> Url | None:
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
    return [url for line in os.environ.get(VARIABLE, "").splitlines() if (url := _split(line.strip()))]


def set_secret_aside(location: str, is_stored: bool = False) -> str:
    """Return `location` without its secret, and keep that for `with_secret`.

    A secret that `is_stored` in the files of an earlier release gives way to one that the user has given.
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


def without_login(name: str) -> str:
    """Earlier releases named a source by the end of its URL, which may reach back to the password."""
    return re.sub(r"[^/:]*:[^/]*@", "", name) if "@" in name else name


def set_secrets_aside(value: Any, is_stored: bool = False, key: str = "") -> Any:
    """Apply `set_secret_aside` to the paths in nested dictionaries and lists, such as a config."""
    if isinstance(value, dict):
        if is_stored and "name" in value and "://" in str(value.get("location")):
            value = value | {"name": without_login(value["name"])}
        return {name: set_secrets_aside(entry, is_stored, name) for name, entry in value.items()}
    if isinstance(value, list):
        return [set_secrets_aside(entry, is_stored, key) for entry in value]
    return set_secret_aside(value, is_stored) if isinstance(value, str) and key in _PATH_KEYS else value


def signed_link_of(location: str) -> Url | None:
    """The link whose query a request for `location` needs: its own, or that of the nearest folder above it."""
    links = [url for url in _kept() if url.query and location.startswith(f"{url.scheme}{url.host}/")]
    links = [url for url in links if location.startswith(url.stem)]
    links = [url for url in links if "{" in url.path or location[len(url.stem) :][:1] in ("", "/", ".")]
    return max(links, key=lambda url: (url.public == location, len(url.stem)), default=None)


def with_secret(location: str) -> str:
    """The URL to request. As in .netrc, a password serves a whole host, and that of the nearest path is taken."""
    url = _split(location)
    if url is None:
        return location
    logins = [kept for kept in _kept() if kept.login and (kept.scheme, kept.host) == (url.scheme, url.host)]
    nearest = max(logins, key=lambda kept: (location.startswith(kept.stem), len(kept.stem)), default=url)
    link = signed_link_of(location) or url
    return "".join(url._replace(login=url.login or nearest.login, query=url.query or link.query))
