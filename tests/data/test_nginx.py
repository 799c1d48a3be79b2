"""Corpora behind a real nginx on loopback. It answers for a folder with 403, or with a list of its files."""

import shutil
import socket
from contextlib import suppress
from pathlib import Path

import pytest

from shardwright.conf.schema import DataConfig
from shardwright.data.resolve import resolve
from shardwright.errors import UserError
from tests.data.support import documents_of, tokens_of, write_indexed
from tests.launch.support import started
from tests.support import wait_until

pytestmark = pytest.mark.cluster
CONFIG = """\
daemon off;
master_process off;
pid {folder}/nginx.pid;
events {{}}
http {{
  access_log off;
  client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
  uwsgi_temp_path {folder}; scgi_temp_path {folder};
  server {{ listen 127.0.0.1:{port}; root {root}; autoindex {listing}; }}
}}
"""


@pytest.fixture(params=["off", "on"], ids=["forbidden", "listed"])
def nginx(request, prepare, text, tmp_path, tmp_path_factory):
    assert shutil.which("nginx"), "install Debian's nginx-light"
    prepare(text, "--shard-tokens", 1500)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    folder = tmp_path_factory.mktemp("nginx")
    (folder / "conf").write_text(CONFIG.format(folder=folder, port=port, root=tmp_path, listing=request.param))
    with started("nginx", "-e", "stderr", "-c", folder / "conf") as process:

        def is_up():
            assert process.poll() is None, process.stderr.read()
            with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                return True

        wait_until(is_up)
        yield f"http://127.0.0.1:{port}"


def test_a_corpus_opens_as_from_disk_and_a_listing_is_no_text(nginx, tmp_path):
    def tokens(path, tokenizer=None):
        data = DataConfig(path=path, tokenizer=tokenizer, cache_dir="cache")
        return tokens_of(resolve(data, None, None, print).training[0])

    write_indexed("pair", [[document] for document in documents_of("out")])
    assert tokens(f"{nginx}/out") == tokens(f"{tmp_path}/out")
    for tokenizer in ("out", "out/", "out/tokenizer.json"):
        assert tokens(f"{nginx}/pair", f"{nginx}/{tokenizer}") == tokens(f"{tmp_path}/pair", f"{tmp_path}/out")
    Path("empty").mkdir()
    with pytest.raises(UserError, match="there is no file at"):
        tokens(f"{nginx}/empty")
