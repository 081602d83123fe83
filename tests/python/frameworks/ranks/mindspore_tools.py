"""The tests that each of several ranks runs on MindSpore's stock tools under hsdp().

Each compares with an unsharded twin in the same process, which takes all ranks' inputs at once.
They share their processes, since importing MindSpore takes longer than most of them.
"""

import copy
import math
import os
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest

# Imported before any patch, as a program would.
from mindspore import amp, load_checkpoint, load_param_into_net, nn, ops, save_checkpoint
from mindspore.amp import all_finite
from mindspore.experimental import optim
from mindspore.ops import clip_by_global_norm, clip_by_norm
from mindspore.train import CheckpointConfig, Model, ModelCheckpoint

import gradbus.mindspore
from gradbus.mindspore import Norms, _patches, full_state_dict, hsdp

group = gradbus.world()
rank, RANKS = group.rank, group.world_size
FOLDER = Path(os.environ["TMPDIR"])
BATCHES = np.random.default_rng(0).standard_normal((RANKS, 3, 6), np.float32)
own, everyone = ms.Tensor(BATCHES[rank]), ms.Tensor(BATCHES.reshape(-1, 6))


class Base(nn.Cell):
    def construct(self, values):
        return values.square().mean()


class Net(Base):
    """Its parameters are replicated, sharded in uneven chunks, and on four ranks partly sharded."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Dense(6, 7), nn.Dense(7, 1)
        self.table = ms.Parameter(np.zeros((8, 3, 2), np.float32), "table")
        self.first.bias.hsdp_shard_size = 2

    def construct(self, values):
        return super().construct(self.project(self.encode(values)))

    def encode(self, values):
        return ops.tanh(self.first(values))

    def project(self, hidden):
        return self.last(hidden) * self.table.reshape(-1)

    def generate(self, values):
        yield self.project(self.encode(values))

    def mean_output(self, values):
        return self.project(self.encode(values)).mean()

    def weigh_table(self, weights):
        return (self.table * weights).sum()

    def clamp_table(self):
        ops.assign(self.table, self.table.clamp(-0.1, 0.1))

    def decaying(self):
        return [{"params": [self.table, self.first.weight]}]


def build(kind=Net, seed=1):
    net, random = kind(), np.random.default_rng(seed)
    for parameter in net.trainable_params():
        parameter.set_data(ms.Tensor(random.standard_normal(parameter.shape, np.float32) / 2))
    return net


def sharded(kind=Net, seed=1, **options):
    return hsdp(build(kind, seed), threshold=0, grad_scale=1 / RANKS, **options)


def close(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = [actual[name] for name in expected], list(expected.values())
    if isinstance(expected, (tuple, list)):
        for pair in zip(actual, expected, strict=True):
            close(*pair)
    else:
        np.testing.assert_allclose(
            actual.asnumpy(), expected.asnumpy(), rtol=2e-4, atol=2e-6, strict=True
        )


def same_parameters(net, alone):
    close(full_state_dict(net), dict(alone.parameters_and_names()))


def unchanged(gradients):
    return gradients


class Step(nn.Cell):
    def __init__(self, net, optimizer, change=unchanged):
        super().__init__(auto_prefix=False)
        self.net, self.optimizer, self.change = net, optimizer, change
        self.gradient = ms.grad(net, None, optimizer.parameters)

    def construct(self, values):
        self.optimizer(self.change(self.gradient(values)))
        return values.sum()  # A graph with branches may not compile without a result.


def train_both(make_optimizer=nn.SGD, steps=2, kind=Net, **options):
    """Trains a sharded and a plain net, checks that they agree, and returns their steps."""
    both = []
    for net, values in ((sharded(kind), own), (build(kind), everyone)):
        both.append(Step(net, make_optimizer(net.trainable_params()), **options))
        for _ in range(steps):
            both[-1](values)
    same_parameters(both[0].net, both[1].net)
    return both


@pytest.fixture(params=["pynative", "graph"])
def mode(request):
    ms.set_context(mode=ms.GRAPH_MODE if request.param == "graph" else ms.PYNATIVE_MODE)
    yield request.param
    ms.set_context(mode=ms.PYNATIVE_MODE)


def test_every_form_of_checkpoint_holds_whole_tensors():
    net, alone = sharded(), build()
    expected = alone.parameters_dict()
    listed = [{"name": name, "data": each} for name, each in net.parameters_dict().items()]
    sources = net, net.trainable_params(), net.parameters_dict(), listed
    for index, source in enumerate(sources):
        save_checkpoint(source, path := str(FOLDER / f"form{index}.ckpt"))
        close(load_checkpoint(path), expected)

    path = str(FOLDER / f"own{rank}.safetensors")
    extra = {"extra": net.first.weight}
    save_checkpoint(net, path, True, False, extra, choice_func="table".__eq__, format="safetensors")
    expected = {"table": alone.table, "extra": alone.first.weight}
    close(load_checkpoint(path, format="safetensors"), expected)
    close(net.state_dict(), alone.state_dict())


def test_every_way_of_loading_takes_whole_tensors():
    alone = build()
    save_checkpoint(alone, path := str(FOLDER / f"alone{rank}.ckpt"))
    for load in (
        lambda net: load_checkpoint(path, net),
        lambda net: load_param_into_net(net, load_checkpoint(path)),
        lambda net: load_param_into_net(net, sharded().parameters_dict()),
        lambda net: net.load_state_dict(alone.state_dict()),
        lambda net: [net.parameters_dict()[n].set_data(p) for n, p in alone.state_dict().items()],
    ):
        net = sharded(seed=2)
        net.prefetch()
        load(net)
        close(net(own), alone(own))
    with pytest.raises(gradbus.InvalidArgumentError, match=r"hsdp\(\) has sharded.*load whole"):
        load_param_into_net(net, {"table": ms.Parameter(net.table.asnumpy())})


@pytest.mark.parametrize("make_optimizer", [nn.Adam, nn.AdaFactor, optim.Adagrad])
def test_an_optimizers_state_resumes_under_another_shard_size(make_optimizer):
    step, alone = train_both(make_optimizer)
    save_checkpoint(step, path := str(FOLDER / "state.ckpt"))
    close(load_checkpoint(path), alone.parameters_dict())
    close(step.optimizer.state_dict(), alone.optimizer.state_dict())

    net = sharded(seed=2, shard_size=RANKS // 2)
    resumed = Step(net, make_optimizer(net.trainable_params()))
    assert load_param_into_net(resumed, load_checkpoint(path)) == ([], [])
    resumed(own)
    alone(everyone)
    same_parameters(net, alone.net)


def test_state_that_is_no_known_chunk_is_not_saved():
    net = sharded()
    optimizer = nn.SGD(net.trainable_params())
    optimizer.average = ms.Parameter(net.table.asnumpy(), "average")
    with pytest.raises(gradbus.UnsupportedError, match=r"'average' differs.*hsdp\(\).*clone"):
        save_checkpoint(optimizer, str(FOLDER / "refused.ckpt"))


def test_saving_on_one_rank_is_an_error():
    net = sharded()
    work = (lambda: save_checkpoint(net, str(FOLDER / "no.ckpt"))) if rank == 0 else net.unshard
    rule = r"hsdp\(\) has made, so call it on every rank" if rank == 0 else "disagree"
    with pytest.raises(gradbus.MismatchError, match=rule):
        work()
    gradbus.rejoin()


def test_every_rank_hears_that_a_checkpoint_was_not_written():
    with pytest.raises((IsADirectoryError, gradbus.GradbusError), match="is a directory"):
        save_checkpoint(sharded(), str(FOLDER))


def test_export_is_refused():
    with pytest.raises(gradbus.UnsupportedError, match=r"hsdp\(\) has sharded"):
        ms.export(sharded(), own, file_name=str(FOLDER / "net"), file_format="MINDIR")


@pytest.mark.parametrize("by", ["steps", "seconds"])
def test_model_checkpoint_keeps_whole_checkpoints(by):
    def fit(net, values, folder, **options):
        config = CheckpointConfig(keep_checkpoint_max=2, **options)
        callback = ModelCheckpoint(directory=str(FOLDER / folder), config=config)
        if "save_checkpoint_seconds" in options:  # Rank 0's clock alone says that one is due.
            callback._last_time = 0 if rank == 0 else math.inf
        data = ms.dataset.NumpySlicesDataset(([values.asnumpy()] * 3,), ["x"], shuffle=False)
        Model(net, optimizer=nn.Momentum(net.trainable_params(), 0.1, 0.9)).train(1, data, callback)
        return {path.name: load_checkpoint(str(path)) for path in (FOLDER / folder).glob("*.ckpt")}

    options = (
        {"save_checkpoint_seconds": 3600, "save_checkpoint_steps": 0} if by == "seconds" else {}
    )
    saved = fit(sharded(), own, by, **options)
    assert sorted(saved) == [f"CKP-1_{1 if options else 2}.ckpt", "CKP-1_3.ckpt"]
    close(saved["CKP-1_3.ckpt"], fit(build(), everyone, f"{by}{rank}")["CKP-1_3.ckpt"])


def by_global_norm(gradients):
    return clip_by_global_norm(gradients, 0.1)


def by_two_norms(gradients):
    first, second = clip_by_norm(gradients, 0.1, 4.0), clip_by_norm(gradients, 0.1, math.inf)
    return ops.HyperMap()(ops.add, first, second)


@pytest.mark.parametrize("clip", [by_global_norm, by_two_norms])
def test_clipping_takes_the_norm_of_all_chunks(mode, clip):
    step, _ = train_both(change=clip)
    replicas = np.empty((RANKS, 1, 7), np.float32)
    group.all_gather(step.net.last.weight.asnumpy(), replicas).wait()
    assert (replicas == replicas[0]).all()


def test_single_gradients_have_norms_but_are_not_clipped_by_their_shapes(mode):
    net, alone = sharded(), build()
    gradients = ms.grad(net, None, net.trainable_params())(own)
    wholes = ms.grad(alone, None, alone.trainable_params())(everyone)
    norms = Norms(net.trainable_params(), 1)(gradients)
    close(norms, ops.stack([each.abs().sum() for each in wholes]))
    limit = ms.Tensor([0.1], ms.float32)
    for clip in (lambda each: clip_by_norm(each, 0.1), lambda each: nn.ClipByNorm()(each, limit)):
        with pytest.raises(gradbus.UnsupportedError, match=r"hsdp\(\) has sharded.*Norms"):
            clip(gradients[0])
        close(clip(own[None] * (rank + 1)), own[None] * (0.1 / own.square().sum().sqrt()))


class ScaledStep(Step):
    def __init__(self, net):
        super().__init__(net, nn.SGD(net.trainable_params()))
        self.scaler = amp.DynamicLossScaler(1024, 2, 100)
        self.gradient = ms.grad(self.scaled_loss, None, self.optimizer.parameters)

    def scaled_loss(self, values, spike):
        return self.scaler.scale(self.net(values) + self.net.weigh_table(spike))

    def construct(self, values, spike):
        gradients = self.scaler.unscale(self.gradient(values, spike))
        finite = all_finite(gradients)
        if finite:
            self.optimizer(gradients)
        self.scaler.adjust(finite)
        return finite


@pytest.mark.parametrize(
    ("mode", "accumulates"), [("pynative", False), ("graph", True)], indirect=["mode"]
)
def test_an_overflow_in_one_chunk_skips_the_step_everywhere(mode, accumulates):
    step, alone = ScaledStep(sharded(enable_grad_accumulation=accumulates)), ScaledStep(build())
    step.net.set_requires_grad_sync(True)
    for size in (0, 1e38, 0):
        spike = np.zeros((8, 3, 2), np.float32)
        spike[7, 0, 0] = size
        assert bool(step(own, ms.Tensor(spike))) == (size == 0)
        alone(everyone, ms.Tensor(spike))
    assert float(step.scaler.scale_value) == 512
    same_parameters(step.net, alone.net)


def test_adafactor_takes_means_over_whole_parameters():
    """The test of resuming has the default options."""
    options = {"relative_step": False, "scale_parameter": False, "clip_threshold": 0.5}
    train_both(lambda each: nn.AdaFactor(each, 0.1, beta1=0.0, weight_decay=0.1, **options))


def test_other_optimizers_that_need_whole_parameters_are_refused():
    muon = type("Muon", (optim.SGD,), {})
    for make in (nn.Lamb, lambda each, rate: nn.LARS(nn.SGD(each, rate)), muon):
        with pytest.raises(gradbus.UnsupportedError, match=r"hsdp\(\) has sharded.*shard_size=1"):
            make(sharded().trainable_params(), 0.1)
        make(sharded().last.trainable_params(), 0.1)


def test_accumulation_starts_from_zero_after_each_step_and_after_zero_grads(mode):
    level = "level1" if mode == "graph" else "level2"
    net, alone = sharded(enable_grad_accumulation=True, optimizer_level=level), build()
    step = Step(net, nn.SGD(net.trainable_params(), 0.05))
    step_alone = Step(alone, nn.SGD(alone.trainable_params(), 0.15))
    step.gradient(own)
    net.zero_grads()
    for _ in range(3):
        net.set_requires_grad_sync(False)
        step(own)  # Its gradients are zeros, and the optimizer must not use the sums up.
        net.set_requires_grad_sync(True)
        step.gradient(own)  # Nor does a sync.
        step(own)
        step_alone(everyone)
    same_parameters(net, alone)


def test_a_deep_copy_is_a_sharded_model_of_its_own(mode):
    net, alone = build(), build()
    for cell in (net.last, net):
        hsdp(cell, threshold=0, grad_scale=1 / RANKS, shard_size=2, optimizer_level="level3")
    results = []
    for model, values in ((net, own), (alone, everyone)):
        average, part = copy.deepcopy(model), copy.deepcopy(model.first)
        Step(model, nn.SGD(model.trainable_params()))(values)
        before = average(own)
        for mean, each in zip(average.get_parameters(), model.get_parameters(), strict=True):
            ops.assign(mean, (mean + each) / 2)
        Step(average, nn.SGD(average.trainable_params()))(values)
        results.append((before, part(own), model(own), average.state_dict()))
    close(*results)


def test_other_methods_see_whole_parameters(mode):
    net, alone = sharded(), build()
    for use in (
        lambda model: model.project(model.encode(own)),
        lambda model: model.first(own),
        lambda model: model.construct(own),
        lambda model: list(model.generate(own)),
        lambda model: (ms.jit(model.encode)(own), ms.jit(model.project)(ops.ones((1, 7)))),
        lambda model: model.clamp_table() or model(own),
    ):
        close(use(net), use(alone))
    if rank == 0:
        assert "Dense" in repr(net)

    for model, values in ((net, own), (alone, everyone)):
        optimizer = nn.SGD(model.decaying())
        optimizer(ms.grad(model.mean_output, None, optimizer.parameters)(values))
    same_parameters(net, alone)


def test_a_parameter_may_be_unfrozen_later():
    def frozen():
        net = Net()
        net.table.requires_grad = net.last.weight.requires_grad = False
        net.table.set_data(ops.ones((8, 3, 2)))
        net.last.weight.set_data(ops.ones((1, 7)))
        return net

    net, alone = sharded(frozen), build(frozen)
    for model, values in ((net, own), (alone, everyone)):
        model.table.requires_grad = model.last.weight.requires_grad = True
        Step(model, nn.SGD(model.trainable_params()))(values)
    same_parameters(net, alone)


class Stateful(nn.Cell):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(8)
        weights = [ms.Parameter(np.zeros((8, 6), np.float32), f"w{index}") for index in range(2)]
        self.weights = ms.ParameterTuple(weights)

    def construct(self, values):
        return self.norm(ops.matmul(values, (self.weights[0] * self.weights[1]).T)).abs().mean()


def test_batch_statistics_and_tuples_of_parameters(mode):
    net, alone = sharded(Stateful).set_train(), build(Stateful).set_train()
    for model in (net, alone):
        Step(model, nn.SGD(model.trainable_params()))(everyone)
    assert net.weights[0].shape == (8 // RANKS, 6)
    assert alone.norm.moving_mean.asnumpy().all()
    same_parameters(net, alone)


def test_a_mindspore_whose_code_has_changed_is_refused(monkeypatch):
    monkeypatch.setattr(amp, "_all_finite", lambda tensors: True)
    with pytest.raises(gradbus.UnsupportedError, match=r"must adapt mindspore.amp._all_finite"):
        _patches.apply.__wrapped__()


def test_a_call_may_update_a_frozen_parameter():
    class Counting(nn.Cell):
        def __init__(self):
            super().__init__()
            self.counts = ms.Parameter(np.arange(8.0), requires_grad=False)

        def construct(self):
            ops.assign(self.counts, self.counts * 2)

    net = sharded(Counting)
    net()
    assert net.state_dict()["counts"].asnumpy().tolist() == list(range(0, 16, 2))
