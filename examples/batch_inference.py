"""Batch inference that survives a killed worker and finishes on another number of processes.

    python examples/batch_inference.py [FOLDER]

Three workers of different speeds score a dataset, and the slowest is killed between writing a
batch of results and saving its state. Two new workers then share exactly what is unfinished.

A cursor alone gives "at least once", because a worker can die after writing and before saving.
For "exactly once", a worker writes one line for each index, in order, and the lines past its saved
`committed` count are cut off before the work is dealt out again.
"""

from __future__ import annotations

import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections import Counter
from itertools import islice
from multiprocessing.synchronize import Event
from pathlib import Path

import redeal

EXAMPLES = 1000
BATCH = 16


def model(index: int) -> int:
    return index * index % 97


def work(
    folder: Path,
    todo: redeal.ConsolidatedSamplerState,
    rank: int,
    world_size: int,
    hung: Event | None,
) -> None:
    """Score this rank's part. With `hung`, stop dead in the fifth batch and wait to be killed."""
    sampler = redeal.StatefulShardSampler.reshard(todo, rank, world_size)
    with (folder / f"results-{rank}.jsonl").open("w") as results:
        redeal.save_state(folder / f"rank-{rank}.json", sampler.state_dict())
        while indices := sampler.next_indices(BATCH):
            time.sleep(0.002 * (rank + 1))
            for index in indices:
                print(json.dumps({"index": index, "score": model(index)}), file=results)
            results.flush()
            os.fsync(results.fileno())
            if hung and sampler.issued == 5 * BATCH:
                hung.set()
                time.sleep(60)
            sampler.commit(len(indices))
            redeal.save_state(folder / f"rank-{rank}.json", sampler.state_dict())


def run(
    folder: Path, todo: redeal.ConsolidatedSamplerState, world_size: int, kill: int | None = None
) -> redeal.ConsolidatedSamplerState:
    """Run one round in a folder of its own, and return what is left to do."""
    folder.mkdir(parents=True)
    context = multiprocessing.get_context("spawn")
    hung = context.Event()
    workers = [
        context.Process(
            target=work, args=(folder, todo, rank, world_size, hung if rank == kill else None)
        )
        for rank in range(world_size)
    ]
    for worker in workers:
        worker.start()
    if kill is not None:
        hung.wait(timeout=60)
        workers[kill].kill()
    for worker in workers:
        worker.join()

    states = [redeal.load_state(folder / f"rank-{rank}.json") for rank in range(world_size)]
    for rank, state in enumerate(states):
        with (folder / f"results-{rank}.jsonl").open("r+b") as results:
            results.truncate(sum(map(len, islice(results, state["committed"]))))
        fate = ", then was killed" if rank == kill else ""
        print(f"rank {rank} of {world_size} committed {state['committed']}{fate}")
    left = redeal.consolidate(states)
    print(f"{left.consumed} done, {len(left.remaining)} to do")
    return left


def main(folder: Path) -> None:
    # A fresh epoch is one in which nothing is committed, so starting and resuming are the same.
    fresh = redeal.StatefulShardSampler("squares", EXAMPLES, 0, 1, shuffle_seed=7)
    todo = redeal.consolidate([fresh.state_dict()])
    todo = run(folder / "round-0", todo, world_size=3, kill=2)
    run(folder / "round-1", todo, world_size=2)

    seen = Counter(
        json.loads(line)["index"]
        for path in folder.glob("round-*/results-*.jsonl")
        for line in path.read_text().splitlines()
    )
    if seen != Counter(range(EXAMPLES)):
        sys.exit("some results are missing or repeated")
    print(f"each of the {EXAMPLES} examples has exactly one result")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else scratch))
