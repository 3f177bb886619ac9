"""GRPO in plain PyTorch. The worker samples, scores and gives advantages; this takes the gradient steps."""

from collections.abc import Iterator
from pathlib import Path

import httpx
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.optim.lr_scheduler import LambdaLR

from rollout_worker.client import Client


def train(model, worker: Client, server: httpx.Client, batches: list, folder: Path) -> Iterator[dict]:
    """Takes one step for each batch of requests, and yields its figures."""
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    schedule = LambdaLR(optimizer, lambda step: min(1, 2 * (1 - step / len(batches))))
    for step, requests in enumerate(batches):
        publish(model, step, worker, server, folder)
        worker.submit_many(requests)
        lease = worker.lease(len(requests), min_groups=len(requests), wait_s=300)
        if not (samples := lease.samples()):
            raise RuntimeError("no group was ready in time; see the worker's log")

        ids = padded(sample.input_ids for sample in samples).long()
        is_sampled = padded(sample.completion_mask for sample in samples)[:, 1:].bool()
        old_logprobs = padded(sample.old_log_probs for sample in samples)[:, 1:]
        advantages = torch.tensor([[sample.advantage] for sample in samples])
        policy = torch.distributions.Categorical(logits=model(ids[:, :-1], use_cache=False).logits)
        ratio = (policy.log_prob(ids[:, 1:]) - old_logprobs).exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        gain += 0.05 * policy.entropy()  # else it can settle on a wrong answer, where no advantage is left

        optimizer.zero_grad()
        (-gain[is_sampled].mean()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        worker.ack(lease, step=step)

        reward = sum(sample.metrics["reward"] for sample in samples) / len(samples)
        yield {"step": step, "reward": reward, "ratio_error": (ratio[is_sampled] - 1).abs().max().item()}


def publish(model, version: int, worker: Client, server: httpx.Client, folder: Path) -> None:
    """vLLM and the worker's local model take the same calls."""
    model.save_pretrained(folder)
    reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
    server.post("/pause", params={"mode": "abort"}).raise_for_status()
    server.post("/collective_rpc", json=reload).raise_for_status()
    server.post("/update_weight_version", json={"new_version": str(version)}).raise_for_status()
    worker.set_policy(version)
    server.post("/resume").raise_for_status()


def padded(arrays) -> torch.Tensor:
    return pad_sequence([torch.tensor(array) for array in arrays], batch_first=True)
