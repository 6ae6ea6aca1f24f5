"""A pretrained model, fine-tuned by our Trainer while its workers leave."""

import json
import subprocess
import time
from pathlib import Path

import numpy
import pandas
import psutil
import pytest
from support.clusters import running

from dask_rig import gang

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
STEPS, FIRST_NOTICE, EVALUATION = 7, 2, 4


def reviews(numbers):
    moods = ["a dull and tiring film", "a fine and moving film"]
    texts = [f"review {n}: {moods[n % 2]}" for n in numbers]
    return pandas.DataFrame({"text": texts, "label": [n % 2 for n in numbers]})


def fine_tune(folder, on_step=None, eval_steps=EVALUATION, metric_for_best_model=None):
    import torch
    import transformers

    from dask_rig.gang.huggingface import Trainer

    class Steps(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            gang.report(step=state.global_step)
            if on_step:
                on_step(state.global_step)

        def on_prediction_step(self, args, state, control, **_):
            if on_step:
                on_step("evaluation")

        def on_evaluate(self, *_, **__):
            gang.report(evaluated=True)

    def collate(rows):
        batch = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
        return {**batch, "labels": torch.tensor([row["label"] for row in rows])}

    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL)
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        per_device_train_batch_size=4,
        max_steps=STEPS,
        per_device_eval_batch_size=4,
        eval_strategy="steps",
        eval_steps=eval_steps,
        dataloader_num_workers=1,
        save_strategy="no",
        save_only_model=True,
        remove_unused_columns=False,
        restore_callback_states_from_checkpoint=True,
        report_to=[],
        disable_tqdm=True,
        metric_for_best_model=metric_for_best_model,
    )
    shard = gang.current().shard
    Trainer(model, arguments, collate, shard, shard, callbacks=[Steps]).train()
    gang.report(published=True)
    return model.classifier.weight.detach().numpy()


def drain(step):
    """In an epoch, in an evaluation, and in the last step. Later ones signal every process."""
    me = gang.current()
    if (me.attempt, step) in [(0, FIRST_NOTICE), (1, "evaluation"), (2, STEPS)]:
        if me.rank == 1:
            keeper = psutil.Process().parents()[1]
            (worker,) = (each for each in keeper.children() if "worker" in each.cmdline()[0][:16])
            worker.terminate()
        while not me.stopping:
            time.sleep(0.01)
        if me.attempt:
            # Not from the rank, since a loader's worker does end at its parent's signal.
            pids = " ".join(str(p.pid) for p in (psutil.Process(), *psutil.Process().children()))
            subprocess.run(f"kill {pids}", shell=True, check=True)
            time.sleep(0.5)  # For a loader's worker to die, if it would.


@pytest.mark.timeout(600)
def test_an_interrupted_trainer_ends_with_the_same_weights(tmp_path, capsys):
    # Another run's checkpoint, and one whose save was cut short.
    for name, state in [("checkpoint-90", json.dumps({"global_step": 90})), ("checkpoint-91", "{")]:
        (tmp_path / name).mkdir()
        (tmp_path / name / "trainer_state.json").write_text(state)

    env = {"HF_HUB_DISABLE_TELEMETRY": "1"}
    options = {"gpus": "none", "pre_import": "torch,torch._dynamo,pandas", "env": env}
    with running(n_workers=2, **options) as (_, client):
        data = {"data": client.map(reviews, [range(20), range(20, 40)]), "split": "ordered"}
        expected, _ = gang.run(client, fine_tune, str(tmp_path / "whole"), **data, timeout=200)
        handle = gang.submit(client, fine_tune, str(tmp_path), drain, **data, timeout=300)
        for weights in handle.result():
            numpy.testing.assert_allclose(weights, expected, atol=1e-7)

        # An evaluation that chooses the best model is finished, in spite of a notice.
        best = {"metric_for_best_model": "loss", "eval_steps": FIRST_NOTICE}
        arguments = fine_tune, str(tmp_path / "best"), drain
        choosing = gang.submit(client, *arguments, kwargs=best, max_interruptions=0, **data)
        with pytest.raises(gang.GangInterruptedError, match="max_interruptions"):
            choosing.result(200)
        state = tmp_path / f"best/checkpoint-{FIRST_NOTICE + 1}/trainer_state.json"
        assert json.loads(state.read_text())["best_metric"] > 0

    reports = [report for report in handle.reports() if report.rank == 0]
    steps = [(report.attempt, report["step"]) for report in reports if "step" in report]
    assert steps == [((n > FIRST_NOTICE) + (n > EVALUATION), n) for n in range(1, STEPS + 1)]
    assert not any("evaluated" in report for report in reports)
    assert [report.attempt for report in reports if "published" in report] == [3]
    assert f"resuming from {tmp_path}/checkpoint-{FIRST_NOTICE}\n" in capsys.readouterr().err

    from dask_rig.gang.huggingface import latest_checkpoint

    assert Path(latest_checkpoint(tmp_path)).name == "checkpoint-90"
    assert latest_checkpoint(tmp_path / "nowhere") is None


def with_lightning(folder):
    import lightning
    import torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            gang.report(step=self.global_step + 1, rows=batch.tolist())
            if gang.current().attempt == 0:
                drain(self.global_step + 1)
            return self.layer(batch.float()[:, None]).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    class SaveAtNotice(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            if gang.current().should_stop():
                trainer.save_checkpoint(f"{folder}/last.ckpt")
                raise SystemExit

    me = gang.current()
    trainer = lightning.Trainer(
        strategy="ddp",
        devices=me.local_size,
        max_epochs=1,
        callbacks=[SaveAtNotice(), lightning.pytorch.callbacks.ModelCheckpoint(folder)],
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(Model(), me.shard.loader(4, shuffle=True), ckpt_path="last" if me.attempt else None)
    return me.attempt


@pytest.mark.timeout(300)
def test_lightning_saves_at_a_notice_and_sees_every_row_once(tmp_path):
    with running(n_workers=2, gpus="none", pre_import="torch,torch._dynamo") as (_, client):
        data = client.map(numpy.array, [range(20), range(20, 40)])
        handle = gang.submit(client, with_lightning, str(tmp_path), data=data, timeout=200)
        assert handle.result() == [1, 1]
    assert sorted(row for report in handle.reports() for row in report["rows"]) == list(range(40))
