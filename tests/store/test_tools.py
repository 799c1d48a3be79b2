"""Every tool reads and writes URLs as it does folders."""

import shutil
from pathlib import Path

import pytest

from shardwright.convert.publish import UNFINISHED, published
from shardwright.errors import UserError
from shardwright.launch import command
from shardwright.store.url_path import UrlPath
from shardwright.tools import average, batch, convert, evaluate, generate, prepare, report
from tests.convert.families import difference, our_logits, save_model, their_logits
from tests.data.support import contents
from tests.recipes.test_prune import RUN
from tests.store.test_runs import in_small_tiles_and_files
from tests.support import ROOT, SMALL_RUN, column, python

pytestmark = pytest.mark.s3


def succeeds(result):
    assert (result.code, result.err) == (0, "")
    return result.out


def test_a_model_goes_from_url_to_url_through_training_and_every_format(bucket, call, train, tokenizer):
    url = bucket.url
    save_model("qwen3", Path("original"), tokenizer)
    bucket.server.client.put("original", f"{url}/original", recursive=True)
    train("disk", "init_from=original", settings=RUN)
    bucket.train("run", f"init_from={url}/original", settings=RUN, tampered=in_small_tiles_and_files)
    assert column(bucket.download("run")) == column("disk")

    assert "Verified" in succeeds(call(convert.main, f"{url}/run", f"{url}/hf", "--to=hf", "--shard-size=0.00005"))
    assert difference(their_logits(bucket.download("hf")), our_logits("disk")) < 1e-4
    assert "The source's logits" in succeeds(call(convert.main, f"{url}/hf", f"{url}/again", "--to=hf"))
    for to in ("megatron", "shardwright"):
        succeeds(call(convert.main, f"{url}/run", f"{url}/{to}", f"--to={to}"))
        assert difference(our_logits(f"{url}/{to}"), our_logits("disk")) == 0
    for source, destination in ((f"{url}/run", f"{url}/model.gguf"), ("disk", "model.gguf")):
        succeeds(call(convert.main, source, destination, "--to=gguf"))
    assert (bucket.path / "model.gguf").read_bytes() == Path("model.gguf").read_bytes()
    assert not [path for path in bucket.path.rglob("*") if ".partial" in str(path) or path.name == UNFINISHED]

    prompt = "--prompt", "a", "--temperature=0"
    assert succeeds(call(generate.main, f"{url}/run", *prompt)) == succeeds(call(generate.main, "disk", *prompt))
    assert succeeds(call(batch.main, f"{url}/run", "--step=2")) == succeeds(call(batch.main, "disk", "--step=2"))
    assert succeeds(call(evaluate.main, f"{url}/run")) == succeeds(call(evaluate.main, "disk"))
    assert python(ROOT / "tools/replay.py", f"{url}/run", "--steps=1-2").code == 0  # its ranks need the variables
    succeeds(call(average.main, f"{url}/run", f"{url}/shardwright", "--out", f"{url}/mean"))

    bucket.train("lora", "recipe=lora", f"init_from={url}/run", "train.stop_at=1", settings=RUN)
    bucket.train("lora", "recipe=lora", f"init_from={url}/run", settings=RUN)
    succeeds(call(convert.main, f"{url}/lora", f"{url}/adapter", "--to=peft"))
    bucket.train("small", "recipe=prune", f"init_from={url}/hf", "model.num_layers=1", "train.steps=1", settings=RUN)


def test_an_export_replaces_only_a_model_and_only_once_the_new_one_is_whole(bucket, call, tokenizer, monkeypatch):
    url = bucket.url
    save_model("llama", Path("first"), tokenizer)
    save_model("mistral", Path("second"), tokenizer)
    export = "--to=hf", "--no-verify", "--overwrite"
    succeeds(call(convert.main, "first", f"{url}/out", *export, "--shard-size=0.00005"))
    assert "exists already" in call(convert.main, "second", f"{url}/out", "--to=hf").err
    assert "would remove the source" in call(convert.main, f"{url}/out", f"{url}/out", *export).err
    (bucket.path / "mine/notes.txt").write_bytes(b"mine")
    assert "replaces only a model's folder" in call(convert.main, "first", f"{url}/mine", *export).err

    def fail(path, *_):
        raise OSError("the store is down")

    with monkeypatch.context() as patch:
        patch.setattr(UrlPath, "uploading", fail)
        assert "the store is down" in call(convert.main, "second", f"{url}/out", *export).err
    assert difference(our_logits(f"{url}/out"), our_logits("first")) == 0
    with monkeypatch.context() as patch:
        patch.setattr(UrlPath, "copy_to", fail)
        assert "the store is down" in call(convert.main, "second", f"{url}/out", *export).err
    assert "there is no checkpoint" in call(generate.main, f"{url}/out", "--prompt=a").err
    succeeds(call(convert.main, "second", f"{url}/out", "--to=hf", "--no-verify"))
    assert [path.name for path in (bucket.path / "out").glob("*.safetensors*")] == ["model.safetensors"]


def test_an_export_that_was_taken_over_publishes_nothing(bucket):
    with pytest.raises(UserError, match="has taken over"), published(bucket.path / "out") as folder:
        (folder / "config.json").touch()
        for entry in (bucket.path / ".out.partial/lease").iterdir():  # as if it had been silent for long
            entry.write_bytes(b'{"host": "far", "seconds": 0}')
        with published(bucket.path / "out") as theirs:
            (theirs / "theirs").touch()
    assert [path.name for path in (bucket.path / "out").iterdir()] == ["theirs"]


def test_a_corpus_is_prepared_in_parts_and_a_sweep_trains_on_it_and_is_reported(bucket, call, text, tokenizer):
    url = bucket.url
    shutil.copy(text, "copy.jsonl")
    abandoned = bucket.server.client.call_s3
    for name in ("00000-00000.tar", "mine.tar"):
        abandoned("create_multipart_upload", Bucket="bucket", Key=f"{bucket.path.name}/corpus/{name}")
    for out in (f"{url}/corpus", "corpus"):
        for part in ("0/2", "1/2"):
            arguments = "--out", out, "--tokenizer", tokenizer, "--shard-tokens=1500", "--part", part
            succeeds(call(prepare.main, text, "copy.jsonl", *arguments))
    assert contents(bucket.download("corpus")) == contents(Path("corpus"))
    uploads = abandoned("list_multipart_uploads", Bucket="bucket", Prefix=f"{bucket.path.name}/")["Uploads"]
    assert [Path(upload["Key"]).name for upload in uploads] == ["mine.tar"]

    sweep = "-m", *SMALL_RUN, f"data.path={url}/corpus", f"run.dir={url}/sweep", "optim.lr=1e-3,1e-2"
    assert succeeds(call(command.main, *sweep)).count("finished") == 2
    assert "lr_0.01" in succeeds(call(report.main, url, "--out", f"{url}/report.html"))
    assert b"<svg" in (bucket.path / "report.html").read_bytes()
