from dataclasses import dataclass

import pytest
import yaml

from redeal import SamplerError, StateError
from redeal.streams import (
    BaseNode,
    BaseTransform,
    ShuffleTransform,
    ShuffleTransformConfig,
    build_transform,
    register_transform,
)
from tests.streams.model import (
    MODES,
    ByEpoch,
    Counter,
    assert_exact_at_every_cut,
    restored,
    shuffled,
    survive,
    take,
)

SHARD = {"_name": "shard", "world_size": 2}
BATCH = {"_name": "batch", "batch_size": 3}
SHUFFLE = {"_name": "shuffle", "buffer_size": 4}


def pipeline(source, *stages, rank=0):
    config = {"_name": "compose", "transforms": stages}
    return build_transform(config, rank=rank, seed=0).build(source)


def batches(items, size=3):
    return [list(items[at : at + size]) for at in range(0, len(items), size)]


def test_a_configuration_gives_the_transform_with_its_rank_and_seed():
    transform = build_transform({"_name": "shuffle", "buffer_size": 4096}, rank=1, seed=2)
    assert type(transform) is ShuffleTransform
    assert (transform.cfg, transform.rank, transform.seed) == (ShuffleTransformConfig(4096), 1, 2)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("rank", [0, 2])
def test_a_pipeline_from_yaml_resumes_at_every_cut_and_passes_its_epoch_down(mode, rank):
    config = yaml.safe_load(f"""
        _name: compose
        transforms:
          - {{_name: shard, world_size: 3}}
          - {{_name: shuffle, buffer_size: 4, checkpoint: {mode}}}
          - {{_name: batch, batch_size: 3}}
    """)

    def make():
        return build_transform(config, rank=rank, seed=5).build(ByEpoch(28))

    def expected(epoch):
        mine = range(100 * epoch + rank, 100 * epoch + 28, 3)
        return batches(shuffled(mine, 4, rank, 5, epoch))

    assert assert_exact_at_every_cut(make) == [expected(epoch) for epoch in range(3)]
    (node := make()).set_epoch(4)
    next(node)
    node.reset()
    assert list(node) == expected(4)


@pytest.mark.parametrize("count", [0, 1, 7, 9])
def test_shards_are_every_wth_item(count):
    for rank in range(3):
        config = {"_name": "shard", "world_size": 3}
        transform = build_transform(config, rank=rank)
        passes = assert_exact_at_every_cut(lambda t=transform: t.build(range(count)))
        assert passes[1] == list(range(rank, count, 3))


def test_a_shard_takes_the_launchers_rank_and_world_size(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert list(build_transform({"_name": "shard"}).build(range(10))) == [1, 5, 9]


def test_a_shard_refuses_another_layouts_state():
    next(node := pipeline(range(9), SHARD))
    for other in (pipeline(range(9), SHARD, rank=1), pipeline(range(9), {"_name": "shard"})):
        with pytest.raises(StateError, match=r"where this node has (rank|world_size)=1"):
            other.reset(node.state_dict())


@pytest.mark.parametrize("count", [0, 2, 6, 7])
@pytest.mark.parametrize("drop_last", [False, True])
def test_batches_keep_or_drop_the_short_one(count, drop_last):
    items = [None if at % 2 else at for at in range(count)]
    stage = {**BATCH, "drop_last": drop_last}
    expected = [batch for batch in batches(items) if len(batch) == 3 or not drop_last]
    assert assert_exact_at_every_cut(lambda: pipeline(items, stage)) == [expected] * 3


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("batch_first", [False, True])
def test_an_error_in_the_middle_of_a_batch_loses_nothing(mode, batch_first):
    stages = [{**SHUFFLE, "checkpoint": mode}, BATCH][:: -1 if batch_first else 1]
    bad, flaky = {2, 21, 22}, {9, 30, 41, 58}
    mine = [at for at in range(60) if at not in bad][1::2]
    expected = shuffled(batches(mine), 4, 1) if batch_first else batches(shuffled(mine, 4, 1))
    node, out, errors = pipeline(Counter(60, bad, flaky), SHARD, *stages, rank=1), [], 0
    while len(out) < len(expected):
        try:
            out.append(next(node))
        except OSError:
            errors += 1
        resumed = pipeline(Counter(60, bad), SHARD, *stages, rank=1)
        assert out + survive(restored(resumed, node.state_dict())) == expected
    assert errors == 7


def test_items_held_over_an_error_are_a_snapshot_and_load_under_a_smaller_batch():
    class Boxed(Counter):
        def next(self):
            return [super().next()]

    node = pipeline(Boxed(6, flaky=[4]), {**BATCH, "batch_size": 5})
    with pytest.raises(OSError, match="4"):
        next(node)
    state = node.state_dict()
    next(node)[0].clear()
    assert list(restored(pipeline(Boxed(6), BATCH), state)) == [[[0], [1], [2]], [[3], [4], [5]]]


def test_a_refusal_deep_in_a_pipeline_changes_no_stage():
    take(other := pipeline(range(50), SHARD, SHUFFLE, BATCH), 5)
    head = take(node := pipeline(range(40), SHARD, SHUFFLE, BATCH), 2)
    with pytest.raises(StateError, match="length=50"):
        node.reset(other.state_dict())
    assert head + list(node) == batches(shuffled(range(0, 40, 2), 4))


@dataclass
class ScaleConfig:
    factor: int


class ScaleNode(BaseNode):
    def __init__(self, source, factor):
        self.source, self.factor = source, factor

    def reset(self, initial_state=None):
        self.source.reset(initial_state)

    def next(self):
        return next(self.source) * self.factor

    def get_state(self):
        return self.source.state_dict()


@register_transform("scale", ScaleConfig)
class Scale(BaseTransform):
    def build(self, source):
        return ScaleNode(source, self.cfg.factor)


def test_a_users_transform_composes_and_lets_the_epoch_through():
    def make():
        return pipeline(ByEpoch(7), {"_name": "scale", "factor": -1}, SHUFFLE)

    assert assert_exact_at_every_cut(make)[1] == shuffled(range(-100, -107, -1), 4, epoch=1)


def test_an_empty_composition_is_its_source():
    assert assert_exact_at_every_cut(lambda: pipeline([1, 2]))[0] == [1, 2]


def test_a_name_is_taken_once_but_its_class_may_be_defined_again():
    assert register_transform("scale", ScaleConfig)(Scale) is Scale
    with pytest.raises(SamplerError, match="'shuffle' is taken"):
        register_transform("shuffle", ScaleConfig)(Scale)
    with pytest.raises(SamplerError, match="subclass BaseTransform"):
        register_transform("other", ScaleConfig)(ScaleNode)
    with pytest.raises(SamplerError, match="not a name and a class"):
        register_transform(ScaleConfig, "other")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"_name": "shufle"}, "'shufle' is not known.*'batch', 'compose'.*'shard', 'shuffle'"),
        ({"name": "shuffle"}, "names no transform.*'shuffle'"),
        ("shuffle", "names no transform"),
        ({"_name": "shuffle", "size": 4}, "'size'.*keys are 'buffer_size', 'checkpoint'"),
        ({"_name": "shuffle", 4: 4}, "keys are 'buffer_size', 'checkpoint'"),
        ({"_name": "batch", "size": 4}, "'size'.*keys are 'batch_size', 'drop_last'"),
        ({"_name": "batch"}, "missing.*'batch_size'"),
        ({**BATCH, "batch_size": 0}, "batch_size=0"),
        ({**BATCH, "drop_last": "no"}, "drop_last='no'"),
        ({**SHARD, "world_size": 1}, "rank=1 is outside world_size=1"),
        ({"_name": "compose", "transforms": SHARD}, "not a list"),
        ({"_name": "compose", "transforms": [{**SHUFFLE, "buffer_size": "1e4"}]}, "'1e4' is a str"),
        ({"_name": "compose", "transforms": [SHUFFLE, BATCH, SHARD]}, 'put "shard" first'),
    ],
)
def test_a_bad_configuration_is_refused_with_the_way_out(config, message):
    with pytest.raises(SamplerError, match=message):
        build_transform(config, rank=1, seed=0)
