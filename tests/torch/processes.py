"""Ranks as torchrun would start them: fresh processes that talk over gloo on loopback.

They are forked from a server that has only imported the frameworks, which saves each the imports.
"""

import multiprocessing
import os
import pickle
import socket
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

LOOPBACK = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"}
_IMPORTS = [
    "pytest",
    "torch._dynamo",
    "torch.distributed.checkpoint.state_dict",
    "lightning.pytorch",
    "transformers.trainer",
    "transformers.models.bert.modeling_bert",
    "transformers.models.llama.modeling_llama",
]
_KILLED = 17


def launch(world_size, function, *args, **kwargs):
    """What `function` returned on each rank, or None where it called `die`."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_IMPORTS)
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        "127.0.0.1", port, is_master=True, master_listen_fd=listener.detach(), use_libuv=False
    )
    with tempfile.TemporaryDirectory() as folder:
        outs = [Path(folder, str(rank)) for rank in range(world_size)]
        ranks = [
            context.Process(target=_rank, args=(out, world_size, port, function, args, kwargs))
            for out in outs
        ]
        for process in ranks:
            process.start()
        try:
            _join(ranks, outs)
        finally:
            for process in ranks:
                process.kill()
                process.join()
            del store
        return [pickle.loads(out.read_bytes()) if out.exists() else None for out in outs]


def die():
    """End every rank at once, with no clean-up."""
    if dist.is_initialized():
        dist.barrier()
    for worker in multiprocessing.active_children():
        worker.kill()
    os._exit(_KILLED)


def _join(ranks, outs):
    deadline = time.monotonic() + 240
    while alive := [process.sentinel for process in ranks if process.is_alive()]:
        assert wait(alive, deadline - time.monotonic()), "the ranks hang"
        if any(process.exitcode not in (None, 0, _KILLED) for process in ranks):
            break
    errors = [path.read_text() for out in outs if (path := out.with_suffix(".error")).exists()]
    assert not errors, "\n".join(errors)
    assert {process.exitcode for process in ranks} <= {0, _KILLED}


def _rank(out, world_size, port, function, args, kwargs):
    os.environ.update(
        LOOPBACK,
        RANK=out.name,
        LOCAL_RANK=out.name,
        GROUP_RANK="0",
        WORLD_SIZE=str(world_size),
        LOCAL_WORLD_SIZE=str(world_size),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        TORCHELASTIC_RUN_ID="test",
        TORCHELASTIC_USE_AGENT_STORE="True",
    )
    os.chdir(out.parent)
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    try:
        out.write_bytes(pickle.dumps(function(*args, **kwargs)))
        if dist.is_initialized():
            dist.barrier()
    except BaseException:
        out.with_suffix(".error").write_text(traceback.format_exc())
        os._exit(1)
    sys.stdout.flush()
    for worker in multiprocessing.active_children():
        worker.kill()
    os._exit(0)
