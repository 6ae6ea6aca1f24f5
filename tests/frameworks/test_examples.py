"""The examples that run models, each against a plain loop over the same model."""

import http.server
import itertools
import json
import sys
import threading
import time
import urllib.request

import classify_images
import convolve_tiles
import dask.dataframe as dd
import embed
import numpy as np
import pandas as pd
import pytest
import zarr
from PIL import Image
from support import ROOT

from dask_rig import bad_rows

pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def example(commands, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        process = commands.start(sys.executable, ROOT / "examples" / name, *arguments)
        assert process.wait(400) == 0, process.output
        assert "Traceback" not in process.output and "Unclosed" not in process.output
        return process.output

    return run


def paragraphs(count):
    texts = list(itertools.islice(embed.documentation_paragraphs(), count))
    table = pd.DataFrame({"id": range(count), "text": texts})
    dd.from_pandas(table, chunksize=10).to_parquet("in")
    return table


def test_embedding_and_reranking(example):
    source, query = paragraphs(150), "How do I read a compressed file?"
    example("embed.py", "in", "out", "--query", query)
    found = pd.read_parquet("out")

    # Other batches than the cluster's, since a row's vector must not depend on its neighbours.
    model = embed.Embed()
    vectors = np.concatenate([model.embed([text]) for text in source.text])
    is_close = vectors @ model.embed([query])[0].numpy() > embed.LEAST_SIMILARITY
    close = source[is_close]
    assert 0 < len(close) < len(source) / 2
    assert found[["id", "text"]].values.tolist() == close.values.tolist()
    np.testing.assert_allclose(np.stack(found.embedding), vectors[is_close], atol=1e-4)
    np.testing.assert_allclose(found.score, embed.Rerank(query)(close)["score"], atol=1e-3)


def test_images_with_three_corrupt_files(example, tmp_path):
    (folder := tmp_path / "photos").mkdir()
    random, paths = np.random.default_rng(0), [folder / f"{n:02}.jpg" for n in range(21)]
    for number, path in enumerate(paths):
        image = Image.fromarray(random.integers(256, size=(6, 8, 3), dtype="uint8"))
        image.resize((200 + 10 * number, 240)).convert("RGB" if number % 5 else "L").save(path)
    corrupt = {paths[0]: b"", paths[9]: b"<html>", paths[10]: paths[10].read_bytes()[:-900]}
    for path, content in corrupt.items():
        path.write_bytes(content)

    said = example("classify_images.py", "photos", "out")
    found, good = pd.read_parquet("out"), [str(path) for path in paths if path not in corrupt]
    assert [row.input["path"] for row in bad_rows("out")] == list(map(str, corrupt))
    assert said.count("left out") == 3 and found.path.tolist() == good
    model = classify_images.Classify(classify_images.MODEL)
    for path, logits in zip(good, found.logits, strict=True):
        one = pd.DataFrame({"pixels": [classify_images.read_image(path)]})
        np.testing.assert_allclose(logits, model(one).logits[0], atol=1e-3)


class WordCounter(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        text = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"]
        self.server.open.add(self)
        self.server.counts.append(len(self.server.open))
        time.sleep(self.server.latency)
        self.server.open.remove(self)
        self.send_response(500 if text == self.server.refused else 200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"words": len(text.split()), "upper": text.upper()}).encode())

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 64


def test_an_async_client(example):
    source = paragraphs(150)
    refused = source.text.drop_duplicates(keep=False).iloc[40]
    with Server(("127.0.0.1", 0), WordCounter) as server:
        vars(server).update(open=set(), counts=[], latency=0.4, refused=refused)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url, expected = f"http://127.0.0.1:{server.server_port}", []
        try:
            example("ask_a_server.py", url, "in", "out")
            server.latency = 0
            for id, text in source[source.text != refused].values:
                with urllib.request.urlopen(url, json.dumps({"text": text}).encode(), 30) as answer:
                    expected.append({"id": id, **json.load(answer)})
        finally:
            server.shutdown()
    assert pd.read_parquet("out").to_dict("records") == expected
    (record,) = bad_rows("out")
    assert record.input["text"] == refused and "500" in record.exception
    assert max(server.counts) == 32


def test_a_tiled_convolution(example):
    example("convolve_tiles.py", "in", "out")
    whole = convolve_tiles.Segment()(zarr.open_array("in")[:][None])[0]
    np.testing.assert_allclose(zarr.open_array("out"), whole.numpy(), atol=1e-5, strict=True)
