"""A torchrun script, which training.py also runs unchanged as a gang."""

import json
import statistics
import time

import torch


def train():
    torch.distributed.init_process_group("gloo")
    torch.distributed.all_reduce(torch.ones(1))
    reduced_at = time.time()
    layers = [torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 256)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimiser, batch = torch.optim.SGD(model.parameters(), lr=0.01), torch.rand(128, 256)
    steps = []
    for _ in range(250):
        started = time.perf_counter()
        optimiser.zero_grad()
        model(batch).square().mean().backward()
        optimiser.step()
        steps.append(time.perf_counter() - started)
    is_first = torch.distributed.get_rank() == 0
    torch.distributed.destroy_process_group()
    return {"at": reduced_at, "step": statistics.mean(steps[50:]) * 1000} if is_first else None


if __name__ == "__main__" and (figures := train()):
    print(json.dumps(figures))
