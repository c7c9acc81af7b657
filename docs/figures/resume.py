"""Draw docs/img/resume.png from what real loaders hand over, before and after a resume."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from redeal import Loader

SIZE, BATCH, CUT = 24, 6, 2
COLOURS = ["#9ecbff", "#ffd58a", "#a5e3b0"]


def loaders(world_size: int) -> list[Loader]:
    return [
        Loader(range(SIZE), global_batch_size=BATCH, rank=rank, world_size=world_size)
        for rank in range(world_size)
    ]


def draw_steps(axes: Axes, ranks: list[Loader], count: int, row: int) -> None:
    for _ in range(count):
        steps = [next(loader.steps()) for loader in ranks]
        x = steps[0].position * (1 + 0.8 / BATCH)
        for rank, step in enumerate(steps):
            for index in step.indices:
                axes.add_patch(Rectangle((x, row), 1, 1, fc=COLOURS[rank], ec="white", lw=1.5))
                axes.text(x + 0.5, row + 0.53, str(index), ha="center", va="center", fontsize=10)
                x += 1


figure = Figure(figsize=(10, 2.3), dpi=130, layout="constrained")
axes = figure.subplots()
before, after, steps = loaders(2), loaders(3), SIZE // BATCH
draw_steps(axes, loaders(1), steps, 0)
draw_steps(axes, before, CUT, 2)
for loader in after:
    loader.load_state_dict(before[0].state_dict())
draw_steps(axes, after, steps - CUT, 2)

stride = BATCH + 0.8
for number in range(steps):
    axes.text(number * stride + BATCH / 2, -0.3, f"step {number}", ha="center", color="#57606a")
axes.plot([CUT * stride - 0.4] * 2, [1.6, 3.9], color="#cf222e", lw=2)
axes.text(CUT * stride - 0.7, 3.7, "2 ranks, then stopped", ha="right", color="#cf222e")
axes.text(CUT * stride - 0.1, 3.7, "resumed on 3 ranks", ha="left")
axes.text(-0.3, 0.53, "never stopped", ha="right", va="center")
axes.text(-0.3, 2.53, "stopped, resumed", ha="right", va="center")
legend = [Patch(color=colour, label=f"rank {rank}") for rank, colour in enumerate(COLOURS)]
figure.legend(handles=legend, loc="outside lower right", ncols=3, frameon=False)
axes.set(xlim=(-3.9, steps * stride - 0.7), ylim=(4, -0.9), aspect="equal")
axes.axis("off")
figure.savefig(Path(__file__).parent.parent / "img" / "resume.png")
