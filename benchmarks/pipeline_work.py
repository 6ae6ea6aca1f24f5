"""The work that every contender in pipeline.py does. Batches are dicts of NumPy columns."""

import threading
import time

import numpy as np

TIMES = {"began": "float64", "ended": "float64"}
LABELS = {"label": "int64", "decoded": "float64", **TIMES}


def decode(paths, side):
    from PIL import Image

    images = np.stack([np.asarray(Image.open(path).resize((side, side))) for path in paths])
    return {"image": images, "decoded": np.full(len(images), time.time())}


def decode_to_frame(paths, side):
    import pandas as pd

    batch = decode(paths, side)
    return pd.DataFrame({**batch, "image": list(batch["image"])})


def times_since(began, rows):
    return {"began": np.full(rows, began), "ended": np.full(rows, time.time())}


class Classify:
    """`model` is "small", "resnet-50", or the seconds of a wait that stands for a GPU."""

    def __init__(self, model):
        self.model = model
        if not isinstance(model, str):
            return
        import torch
        from torch import nn

        torch.manual_seed(0)
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        if model == "small":
            layers = nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()
            self.model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 15 * 15, 10))
        else:
            from transformers import ResNetConfig, ResNetForImageClassification

            # With random weights, which take the same time, since GPU hosts may have no network.
            self.model = ResNetForImageClassification(ResNetConfig(num_labels=1000))
        self.model.to(self.device).eval().requires_grad_(False)

    def labels(self, images):
        if not callable(self.model):
            time.sleep(self.model)
            return images[:, 0, 0, 0].astype("int64")
        import torch

        scores = self.model(torch.tensor(images).to(self.device).permute(0, 3, 1, 2) / 255)
        return getattr(scores, "logits", scores).argmax(1).cpu().numpy()

    def __call__(self, batch):
        began = time.time()
        labels = self.labels(np.stack(batch["image"]))
        decoded = np.asarray(batch["decoded"])
        return {"label": labels, "decoded": decoded, **times_since(began, len(labels))}


class Embed:
    def __init__(self, model):
        from transformers import AutoModel, AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.model = AutoModel.from_pretrained(model).eval().requires_grad_(False)

    def __call__(self, batch):
        import torch

        began = time.time()
        tokens = self.tokenizer(list(batch["text"]), padding=True, return_tensors="pt")
        states = self.model(**tokens).last_hidden_state * tokens.attention_mask.unsqueeze(-1)
        vectors = torch.nn.functional.normalize(states.sum(dim=1)).numpy()
        ids = np.asarray(batch["id"])
        return {"id": ids, "embedding": vectors, **times_since(began, len(ids))}


_lock, _steps = threading.Lock(), []


def one_step(model, is_text):
    """For threads that share one GPU: the step, and the lock to call it under."""
    with _lock:
        if not _steps:
            _steps.append((Embed if is_text else Classify)(model))
    return _steps[0], _lock
