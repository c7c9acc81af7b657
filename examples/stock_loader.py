"""Keep torchdata's StatefulDataLoader, and resume it in the middle of an epoch with no replay.

    python examples/stock_loader.py

This works on an unchanged world size. For another, use redeal.torch.DataLoader.
"""

from itertools import islice

from torchdata.stateful_dataloader import StatefulDataLoader

from redeal.torch import DistributedSampler

dataset = range(24)

sampler = DistributedSampler(dataset, num_replicas=2, rank=0, seed=0)
loader = StatefulDataLoader(dataset, batch_size=4, sampler=sampler)
sampler.set_epoch(3)
print("never stopped:", [batch.tolist() for batch in loader])
before = [batch.tolist() for batch in islice(loader, 1)]
state = loader.state_dict()

sampler = DistributedSampler(dataset, num_replicas=2, rank=0, seed=0)
loader = StatefulDataLoader(dataset, batch_size=4, sampler=sampler)
loader.load_state_dict(state)  # the epoch and the place in it
after = [batch.tolist() for batch in loader]
print("resumed:      ", before + after)
