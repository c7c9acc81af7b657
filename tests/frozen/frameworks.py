"""The cases whose state sits inside a framework's checkpoint.

To resume, the saved part is put into a new checkpoint from another place in the run.
"""

import json
import tempfile
from itertools import islice
from pathlib import Path

import pytest


class TorchPass:
    def sampler(self):
        pytest.importorskip("torch")
        from redeal.torch import DistributedSampler

        return DistributedSampler(range(99), 2, 1, seed=1)

    def save(self):
        sampler = self.sampler()
        sampler.set_epoch(2)
        indices = iter(sampler)
        list(islice(indices, 9))
        return indices.state_dict()

    def resume(self, state):
        indices = iter(self.sampler())
        indices.load_state_dict(state)
        return indices


class Lightning:
    def fit(self, steps, path, resume=False):
        lightning = pytest.importorskip("lightning")
        import torch

        from redeal.lightning import ElasticData
        from redeal.torch import DataLoader

        seen = []

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.zeros(()))

            def training_step(self, batch):
                seen.extend(batch.tolist())
                return self.weight * 1

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())

        trainer = lightning.Trainer(max_steps=steps, callbacks=[ElasticData()], barebones=True)
        loader = DataLoader(range(50), global_batch_size=8, seed=1)
        trainer.fit(Module(), loader, ckpt_path=path if resume else None)
        trainer.save_checkpoint(path)
        return seen, torch.load(path)

    def save(self):
        with tempfile.TemporaryDirectory() as folder:
            return self.fit(9, Path(folder, "last.ckpt"))[1]["redeal"]

    def resume(self, state):
        torch = pytest.importorskip("torch")
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "last.ckpt")
            torch.save({**self.fit(1, path)[1], "redeal": state}, path)
            return self.fit(12, path, resume=True)[0]


class Transformers:
    def train(self, steps, folder, resume=None):
        transformers = pytest.importorskip("transformers")
        import torch

        from redeal.transformers import Trainer

        seen = []

        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.zeros(()))

            def forward(self, x):
                seen.extend(x.tolist())
                return {"loss": self.weight * 1}

        args = transformers.TrainingArguments(
            folder, max_steps=steps, per_device_train_batch_size=8, seed=1, use_cpu=True
        )
        rows = [{"x": index} for index in range(50)]
        Trainer(model=Model(), args=args, train_dataset=rows).train(resume)
        path = Path(folder, f"checkpoint-{steps}", "trainer_state.json")
        return seen, path, json.loads(path.read_text())

    def save(self):
        with tempfile.TemporaryDirectory() as folder:
            return self.train(9, folder)[2]["stateful_callbacks"]["RedealPosition"]

    def resume(self, state):
        with tempfile.TemporaryDirectory() as folder:
            _, path, saved = self.train(1, folder)
            saved["stateful_callbacks"]["RedealPosition"] = state
            path.write_text(json.dumps(saved))
            return self.train(12, folder, resume=True)[0]
