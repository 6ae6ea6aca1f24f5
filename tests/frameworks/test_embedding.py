"""The main job on real input: examples/embed.py, against a plain loop over the same model."""

import subprocess
import sys

import embed
import numpy as np
import pandas as pd
import pytest
from support import ROOT


@pytest.mark.timeout(600)
def test_embeddings_equal_a_plain_loop(tmp_path):
    command = [sys.executable, ROOT / "examples/embed.py", "in", "out"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=400)
    source, found = (pd.read_parquet(tmp_path / name) for name in ("in", "out"))

    # Other batches than the cluster's, since a row's vector must not depend on its neighbours.
    by_length, model = (
        source.sort_values("text", key=lambda s: s.str.len()),
        embed.Embed(embed.MODEL),
    )
    batches = (by_length.iloc[at : at + 50] for at in range(0, len(source), 50))
    expected = np.concatenate([model(batch)["embedding"].numpy() for batch in batches])

    assert len(source) == 3000 and found.id.equals(source.id)
    np.testing.assert_allclose(np.stack(found.embedding[by_length.index]), expected, atol=1e-4)
