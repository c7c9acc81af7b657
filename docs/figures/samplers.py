"""Draw docs/img/samplers.png from what the samplers yield: python docs/figures/samplers.py."""

from __future__ import annotations

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.patches import Patch, Rectangle

import redeal

SIZES = (12, 6, 3, 3)
COLOURS = ("#c9dff2", "#f6c478", "#8fd1b3", "#e3a6c8")
LABELS = np.repeat(np.arange(len(SIZES)), SIZES)
SIZE = len(LABELS)

ROWS = {
    "SequentialSampler(24)": redeal.SequentialSampler(SIZE),
    "RandomSampler(24)": redeal.RandomSampler(SIZE),
    "RandomSampler(24, replacement=True)": redeal.RandomSampler(SIZE, replacement=True),
    "WeightedRandomSampler.balanced(labels)": redeal.WeightedRandomSampler.balanced(LABELS),
    "SubsetRandomSampler(range(12, 24))": redeal.SubsetRandomSampler(range(12, 24)),
    "PKSampler(labels, k=3)": redeal.PKSampler(LABELS, k=3),
    "PKSampler(labels, k=2, p=3)": redeal.PKSampler(LABELS, k=2, p=3),
    "DistributedSampler(24, 3, rank=0)": redeal.DistributedSampler(SIZE, 3, rank=0),
}


def main() -> None:
    figure, axes = plt.subplots(figsize=(11, 4.2), layout="constrained")
    for row, sampler in enumerate(ROWS.values()):
        for position, index in enumerate(sampler):
            colour = COLOURS[LABELS[index]]
            axes.add_patch(Rectangle((position - 0.47, row - 0.4), 0.94, 0.8, facecolor=colour))
            axes.text(position, row, str(index), ha="center", va="center", fontsize=9)
    axes.set(xlim=(-0.6, SIZE - 0.4), ylim=(len(ROWS) - 0.5, -0.6), xticks=range(0, SIZE, 6))
    axes.set_xlabel("position in epoch 0; each cell shows the index there")
    axes.set_yticks(range(len(ROWS)), list(ROWS), family="monospace", fontsize=9)
    axes.tick_params(axis="y", length=0)
    axes.spines[:].set_visible(False)
    keys = [
        Patch(facecolor=COLOURS[label], label=f"class {label}: {size} examples")
        for label, size in enumerate(SIZES)
    ]
    axes.legend(handles=keys, ncols=4, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
    figure.savefig(Path(__file__).parent.parent / "img" / "samplers.png", dpi=130)


if __name__ == "__main__":
    main()
