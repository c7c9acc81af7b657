"""Train a tiny byte-level language model on three corpora, and change the blend halfway.

    python examples/llm_mixture.py

Two ranks train and save a checkpoint. Three ranks resume it with a new blend. The corpora come with
Python and NumPy, so nothing is downloaded. It needs the `torch` and `files` extras.
"""

from __future__ import annotations

import argparse
import os
import socket
import sysconfig
import tempfile
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import redeal
import redeal.torch

GLOBAL_BATCH = 32
CONTEXT = 64
FIRST_BLEND = {"python": 0.6, "c": 0.3, "prose": 0.1}
SECOND_BLEND = {"python": 0.15, "c": 0.1, "prose": 0.75}


class ByteModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, 32)
        self.gru = nn.GRU(32, 64, batch_first=True)
        self.head = nn.Linear(64, 256)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.gru(self.embed(tokens))[0])


def write_corpora(folder: Path) -> None:
    """A token file for each corpus, with bytes for tokens. The prose is small enough to run out."""
    files = {
        "python": Path(sysconfig.get_path("stdlib")).glob("*.py"),
        "c": Path(np.get_include()).rglob("*.h"),
    }
    for name, paths in files.items():
        (folder / f"{name}.bin").write_bytes(b"".join(map(Path.read_bytes, sorted(paths))))
    (folder / "prose.bin").write_bytes("".join(topics.values()).encode()[:50_000])


def open_corpora(folder: Path) -> dict[str, Any]:
    """Each sequence has one token more than the context: the target of its last input."""
    options = {"dtype": "uint8", "sequence_length": CONTEXT + 1, "overlap": 1, "index_dir": folder}
    return {
        name: redeal.open(folder / f"{name}.bin", format="tokens", **options)
        for name in FIRST_BLEND
    }


def train(rank: int, world_size: int, folder: Path, total: int, schedule: dict[int, Any]) -> None:
    """One rank's work up to `total` sequences, from the checkpoint if there is one."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    store = dist.FileStore(str(folder / f"ranks-{total}"), world_size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)

    corpora = open_corpora(folder)
    mixture = redeal.MixtureSampler(corpora, FIRST_BLEND, total, schedule=schedule)
    loader = redeal.torch.DataLoader(
        redeal.ConcatSource(corpora), sampler=mixture, global_batch_size=GLOBAL_BATCH
    )
    model = nn.parallel.DistributedDataParallel(ByteModel())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    parts = {"model": model, "optimizer": optimizer, "data": loader}
    checkpoint = folder / "checkpoint.pt"
    saved = torch.load(checkpoint) if checkpoint.exists() else {"seen": []}
    for name in parts.keys() & saved.keys():
        parts[name].load_state_dict(saved[name])

    seen = saved["seen"]  # only for the report: resuming needs no more than the loader's state
    for step in loader.steps():
        tokens = step.data.long()
        logits = model(tokens[:, :-1]).transpose(1, 2)
        losses = nn.functional.cross_entropy(logits, tokens[:, 1:], reduction="none").mean(dim=1)
        # The weights give the global mean, although three ranks do not divide the batch.
        loss = (losses * step.weights).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        shares: list[Any] = [None] * world_size
        dist.all_gather_object(shares, (step.indices.tolist(), loss.item()))
        seen += [index for indices, _ in shares for index in indices]
        if rank == 0 and (number := step.position // GLOBAL_BATCH) % 10 == 0:
            mean = sum(part for _, part in shares) / world_size
            print(f"step {number:3} on {world_size} ranks: loss {mean:.3f}", flush=True)

    if rank == 0:
        states = {name: part.state_dict() for name, part in parts.items()}
        torch.save({**states, "seen": seen}, checkpoint)
    dist.destroy_process_group()


def report(folder: Path, change: int) -> None:
    """Compare what the ranks really trained on with the two blends."""
    corpora, seen = open_corpora(folder), torch.load(folder / "checkpoint.pt")["seen"]
    draws = list(map(redeal.MixtureSampler(corpora, FIRST_BLEND, len(seen)).locate, seen))
    print("\nstage  source  sequences  target")
    for stage, blend, part in (1, FIRST_BLEND, draws[:change]), (2, SECOND_BLEND, draws[change:]):
        counts = Counter(name for name, _ in part)
        for name, weight in blend.items():
            print(f"{stage:<6} {name:<7} {counts[name]:>9} {weight * len(part):>7.1f}")
    print("\nsource  passes  repeated early")
    for name, corpus in corpora.items():
        own = [index for source, index in draws if source == name]
        passes = [own[start : start + len(corpus)] for start in range(0, len(own), len(corpus))]
        early = sum(len(one) - len(set(one)) for one in passes)
        print(f"{name:<7} {len(own) / len(corpus):>6.2f} {early:>15}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100, help="steps with each blend")
    change = parser.parse_args().steps * GLOBAL_BATCH
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # the ranks talk over loopback
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_corpora(folder)
        torch.multiprocessing.spawn(train, (2, folder, change, {}), nprocs=2)
        # The second run is longer and has one more stage. Its past is the same, so the state loads.
        schedule = {change: SECOND_BLEND}
        torch.multiprocessing.spawn(train, (3, folder, 2 * change, schedule), nprocs=3)
        report(folder, change)


if __name__ == "__main__":
    main()
