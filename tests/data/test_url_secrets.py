"""A URL's password or signature reaches its server, and nothing else."""

import base64
import json
import os
import re
import shutil
from pathlib import Path

import pytest

from shardwright import urls
from shardwright.conf.identity import trial_name
from shardwright.data.storage import absolute
from shardwright.errors import UserError
from shardwright.launch import command
from shardwright.tools import average, batch, report
from tests.data.support import contents, json_lines
from tests.support import ANY_LENGTH, column, make_documents

SECRET = "hunter2"
HEADER = "Basic " + base64.b64encode(f"me:{SECRET}".encode()).decode()
QUERY = f"?expires=9&sig={SECRET}%2F%2B"


def has_password(request):
    return request.headers["Authorization"] == HEADER


def with_password(url):
    return url.replace("://", f"://me:{SECRET}@")


def leaks(folder="."):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    return [str(path) for path in files if SECRET.encode() in path.read_bytes() + bytes(path)]


def test_a_run_stores_no_password_or_signature_and_resumes_with_a_new_one(server, train, call):
    server.admits = lambda request: has_password(request) and request.path.endswith(QUERY)
    link = f"{with_password(server.url)}/out{QUERY}"
    settings = ["parallel.data=2", "checkpoint.every=3", "logger=tensorboard"]
    printed = [train("run", f"data.path='{link}'", *settings, "train.stop_at=3")]
    os.environ[urls.VARIABLE] = ""  # as in a new shell
    server.admits = lambda request: request.path.endswith(QUERY + "new")
    printed += [train("run", f"data.path='{server.url}/out{QUERY}new'", *settings)]
    printed += [call(report.main, "run"), call(average.main, *Path("run/checkpoints").iterdir(), "--out", "mean")]
    printed += [call(batch.main, "run", "--step", 5)]
    assert [result.code for result in printed] == [0] * 5
    assert list(Path().rglob("*.html"))
    assert SECRET not in str(printed)
    assert leaks() == []
    train("disk", "data.path=out", "parallel.data=2")
    assert column("run") == column("disk")


def test_a_password_that_an_earlier_release_stored_still_serves_and_goes_no_further(server, train, call):
    settings = [f"data.path={server.url}/out", "checkpoint.keep=1"]
    train("run", *settings, "train.stop_at=3")
    for path in [*Path("run").rglob("*.json"), Path("run/config.yaml")]:
        path.write_text(path.read_text().replace(server.url, with_password(server.url)))
    server.admits = has_password
    Path("pages").mkdir()
    assert call(report.main, "run", "--out", "pages/run.html").code == 0
    assert leaks("pages") == []
    train("run", *settings)
    assert leaks() == []


def test_nor_does_one_that_it_stored_in_a_sources_name(server, prepare, train):
    Path("other.jsonl").write_text(json_lines(make_documents(60, seed=5)))
    prepare("other.jsonl", out="other")
    stages = [f"data.path={server.url}/out", "stages=[{steps:2},{steps:3,data:{path:other}}]", "checkpoint.keep=1"]
    train("run", *stages, "train.stop_at=3", "eval.every=1", settings=ANY_LENGTH)
    name = with_password(server.url).partition("//")[2] + "/out"
    shutil.rmtree("run/checkpoints/step_00000002")  # which would stay, as the end of a stage
    for path in [*Path("run").rglob("*.json"), Path("run/metrics.jsonl")]:
        path.write_text(re.sub(r'("name": "|loss/)out"', rf'\g<1>{name}"', path.read_text()))
    assert {"run/metrics.jsonl", "run/checkpoints/step_00000003/checkpoint.json"} <= set(leaks())
    assert SECRET not in train("run", *stages, settings=ANY_LENGTH).out
    assert leaks() == []


def test_a_link_that_is_signed_for_one_file_is_read(server, prepare, train, text):
    Path("a.jsonl").write_bytes(text.read_bytes())
    server.admits = lambda request: request.path == f"/a.jsonl{QUERY}"
    link = f"{server.url}/a.jsonl{QUERY}"
    printed = [prepare(link, "--shard-tokens", 1500, out="fetched")]
    assert contents(Path("fetched")) == contents(Path("out"))
    printed += [train("run", f"data.path='{link}'", "data.cache_dir=cache", "train.stop_at=1")]
    server.admits = lambda request: False  # it has expired
    printed += [train("late", f"data.path='{link}'", ok=False), train("unquoted", f"data.path={link}", ok=False)]
    assert "403" in printed[2].err
    assert "Hydra cannot parse" in printed[3].err
    assert SECRET not in str(printed)
    assert leaks() == []


def test_a_password_may_be_in_netrc(server, prepare, text, monkeypatch):
    Path("a.jsonl").write_bytes(text.read_bytes())
    Path("netrc").write_text(f"machine 127.0.0.1 login me password {SECRET}")
    monkeypatch.setenv("NETRC", "netrc")
    server.admits = has_password
    prepare(f"{server.url}/a.jsonl", out="fetched")


@pytest.mark.parametrize(
    ("given", "public", "requests"),
    [
        ("https://me:pw@h/a/", "https://h/a", {"https://h/a/x": "https://me:pw@h/a/x", "https://h2/a": "https://h2/a"}),
        (
            "https://token@h:1/a",
            "https://h:1/a",
            {"https://h:1/a": "https://token@h:1/a", "http://h:1/a": "http://h:1/a"},
        ),
        ("https://h/a?s=1", "https://h/a", {"https://h/a/x": "https://h/a/x?s=1", "https://h/ab": "https://h/ab"}),
        ("https://h?s=1", "https://h", {"https://h/x": "https://h/x?s=1", "https://h.org/x": "https://h.org/x"}),
        ("https://h/a.bin?s=1", "https://h/a.bin", {"https://h/a.idx": "https://h/a.idx?s=1"}),
        ("https://h/{0..3}.txt?s=1", "https://h/{0..3}.txt", {"https://h/2.txt": "https://h/2.txt?s=1"}),
        ("sftp://me:pw@h/a", "sftp://h/a", {"sftp://h/a/x": "sftp://me:pw@h/a/x"}),
        ("s3://bucket/a?.txt", "s3://bucket/a?.txt", {}),
        ("abfs://container@account/a", "abfs://container@account/a", {}),
    ],
)
def test_a_secret_is_put_back_only_where_it_belongs(monkeypatch, given, public, requests):
    monkeypatch.setenv(urls.VARIABLE, "")
    assert absolute(given) == public
    assert {url: urls.with_secret(url) for url in requests} == requests


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["https://h/get?id=1", "https://h/get?id=2"], "two different passwords or queries"),
        ([f"https://me:{SECRET}/x@h/a"], "Write these as %2F"),
    ],
)
def test_an_ambiguous_url_is_refused(monkeypatch, paths, message):
    monkeypatch.setenv(urls.VARIABLE, "")
    with pytest.raises(UserError, match=message) as refusal:
        urls.set_secrets_aside({"data": {"path": paths}})
    assert SECRET not in str(refusal.value)


def test_a_trials_name_has_no_secret():
    assert SECRET not in trial_name([f"data.path='https://me:{SECRET}@h/a{QUERY}'"])


@pytest.mark.parametrize(
    ("key", "url", "message"),
    [
        ("data.cache_dir", "s3://bucket/a", "data.cache_dir=s3://bucket/a is a URL"),
        *((key, "s3://me:hush@bucket/a", "has a password") for key in ("run.dir", "init_from", "resume_from")),
        ("run.dir", "https://127.0.0.1/a?hush", "on a disk or in a bucket"),
        ("run.dir", "s3:///a", "is not of the form"),
    ],
)
def test_a_url_that_cannot_be_a_folder_is_refused(call, key, url, message):
    result = call(command.main, "+exp=tiny", f"{key}={json.dumps(url)}")
    assert message in result.err
    assert "hush" not in result.err
    assert list(Path().iterdir()) == []
