"""A CUDA graph repeats its kernels on the same memory, and runs no Python."""

from unittest import mock

import pytest
import torch
from gpu_support import build, take_steps
from support import BASICS, MODEL, PRETENDING, needs_gpu

from icvit import compiler
from icvit.commands.train import open_run
from icvit.data.loader import stream
from icvit.training.trainer import make_trainer

pytestmark = needs_gpu
only_pretending = pytest.mark.skipif(not PRETENDING, reason="only the pretend GPU counts launches")

STEPS = 12
RECIPES = [
    "pretrain dinov2 drop_path=0.2",
    "pretrain ibot loss.targets=centering accumulate=2 optimizer.kind=adamw head.freeze=0.5 recompute=true",
    "pretrain dino channels.mode=hcs",
    "finetune channelvit mix.strength=0.3",
    "finetune dichavit dcvit",
    "finetune chamaevit dcvit distort={pad:2,rotate:1,warp:1,defocus:1,holes:1}",
]


def train(sources, recipe, precision, graphs):
    """The teacher's temperature, the rates, the weight decay and the images all change from step to step."""
    trainer, batches = build(sources, f"{recipe} steps={STEPS} cuda_graph={graphs}", "cuda", precision)
    logged = take_steps(trainer, batches, STEPS)
    assert bool(trainer.graphs and trainer.graphs.captured) == graphs
    return {"logged": logged, "state": trainer.state(), "report": trainer.objective.report()}


@pytest.mark.parametrize(("recipe", "precision"), [*((recipe, "fp32") for recipe in RECIPES), (RECIPES[0], "fp16")])
def test_cuda_graphs_take_the_same_steps(sources, recipe, precision):
    replayed, plain = (train(sources[:2], recipe, precision, graphs) for graphs in (True, False))
    if PRETENDING:
        torch.testing.assert_close(replayed, plain, rtol=0, atol=0, equal_nan=True)
    else:  # a GPU adds up gradients in no fixed order
        losses = [torch.stack([row["loss"] for row in each["logged"]]) for each in (replayed, plain)]
        torch.testing.assert_close(*losses, rtol=0.02, atol=0)


@only_pretending
@pytest.mark.parametrize(("recipe", "processes"), [*((recipe, 1) for recipe in RECIPES), (RECIPES[0], 2)])
def test_a_captured_cuda_step_is_a_few_launches_and_no_wait(sources, monkeypatch, recipe, processes):
    from bench.simulation.pretend_gpu import counts

    monkeypatch.setattr("icvit.distributed.world_size", lambda: processes)
    monkeypatch.setattr(torch.distributed, "broadcast", lambda *_: None)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda *_: counts.update(["launches", "all-reduces"]))
    trainer, batches = build(sources, recipe, "cuda", "bf16")
    steps = stream(batches, [1] * 3, 0, trainer.device)
    for _ in range(2):
        trainer(next(steps), 1)
    counts.clear()
    trainer(next(steps), 1)
    assert counts["replays"] == 1 + counts["all-reduces"] and counts["waits"] == 0
    assert counts["launches"] <= (12 if processes == 1 else 32)


def test_a_cuda_step_that_cannot_be_captured_goes_on_without_a_graph(sources, capsys):
    expected = take_steps(*build(sources, "pretrain cuda_graph=false", "cuda", "fp32"), 4)
    trainer, batches = build(sources, "pretrain", "cuda", "fp32")
    trainer.objective.register_forward_hook(lambda task, inputs, outputs: outputs[0].item() and None)
    logged = take_steps(trainer, batches, 4)
    assert capsys.readouterr().err.count("the CUDA graph failed") == 1
    torch.testing.assert_close(logged, expected, rtol=1e-2, atol=1e-3)


def test_a_spoiled_cuda_capture_leaves_the_allocator_and_the_generator_usable(sources, monkeypatch):
    trainer, batches = build(sources, "pretrain", "cuda", "fp32")
    trainer.objective.register_forward_hook(lambda task, inputs, outputs: outputs[0].item() and None)
    if PRETENDING:  # it has neither, so only the calls can be seen
        calls, end = mock.Mock(), torch.cuda.CUDAGraph.capture_end
        calls.end.side_effect = [RuntimeError("operation failed due to a previous error during capture"), None]
        monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_end", lambda graph: end(graph) or calls.end())
        monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", calls.leave_pool)
        monkeypatch.setattr(torch._C, "_cuda_releasePool", calls.release_pool)
        take_steps(trainer, batches, 2)
        assert [name for name, *_ in calls.mock_calls] == ["end", "leave_pool", "release_pool", "end"]
        return
    take_steps(trainer, batches, 2)
    before = torch.cuda.memory_reserved()
    for _ in range(16):
        torch.rand(2**24, device="cuda").record_stream(torch.cuda.Stream())
        torch.cuda.synchronize()
    assert torch.cuda.memory_reserved() - before < 2**28


def test_a_cuda_graph_that_differs_is_dropped_before_it_changes_a_weight(sources, capsys):
    def spoil(task, inputs, outputs):
        return (-outputs[0], outputs[1]) if torch.cuda.is_current_stream_capturing() else None

    expected = take_steps(*build(sources, "pretrain cuda_graph=false", "cuda", "fp32"), 4)
    trainer, batches = build(sources, "pretrain", "cuda", "fp32")
    trainer.objective.register_forward_hook(spoil)
    logged = take_steps(trainer, batches, 4)
    assert capsys.readouterr().err.count("the CUDA graph failed (its loss differs by 200%)") == 1
    torch.testing.assert_close(logged, expected, rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize(("noise", "verdict"), [(2**-7, None), (1, "its gradient differs")])
def test_rounding_in_a_cuda_graphs_gradients_is_no_difference(sources, capsys, noise, verdict):
    """Muon makes much of it, where a few images give gradients of low rank."""
    trainer, batches = build(sources, "finetune batch_size=2 model.width=64 model.image_size=4", "cuda", "fp32")
    for weight in trainer.optimizer.parameters.values():
        errors = (1 + noise * torch.randn(2, *weight.shape)).to(weight.device)  # the plain step's and the graph's
        weight.register_hook(lambda grad, e=errors: grad * e[int(torch.cuda.is_current_stream_capturing())])
    for batch in stream(batches, [1, 1], 0, trainer.device):
        trainer(batch, 1)
    assert verdict in capsys.readouterr().err if verdict else trainer.graphs.captured


def test_cuda_graphs_give_way_when_steps_of_several_shapes_fill_the_gpu(sources):
    trainer, batches = build(sources[:1], "finetune", "cuda", "fp32")
    take_steps(trainer, batches, 8)
    assert trainer.graphs.captured
    with mock.patch.object(torch.cuda, "max_memory_allocated", return_value=2**40):
        odd = build(sources[:1], "finetune batch_size=2", "cuda", "fp32")[1]
        take_steps(trainer, odd, 8)
    assert not trainer.graphs.captured


@pytest.mark.parametrize("reserved", [2**20, 2**40])
def test_a_cuda_graph_that_fills_the_gpu_gives_way_to_validation_and_comes_back(sources, reserved):
    trainer, batches = build(sources[:1], "pretrain", "cuda", "fp32")
    take_steps(trainer, batches, 2)
    with mock.patch.object(torch.cuda, "memory_reserved", return_value=reserved):
        assert trainer.with_whole_weights(lambda: len(trainer.graphs.captured)) == (reserved == 2**20)
    take_steps(trainer, batches, 1)
    assert trainer.graphs.captured


@pytest.fixture
def all_reduces(monkeypatch):
    """The tensors that this process would exchange with a second one, which has the same values."""
    seen = []
    monkeypatch.setattr("icvit.distributed.copy_from_first", lambda tensors: None)
    monkeypatch.setattr("icvit.distributed.world_size", lambda: 2)

    def all_reduce(values, operation):
        seen.append(values.mul_(2) if operation == torch.distributed.ReduceOp.SUM else values)

    monkeypatch.setattr(torch.distributed, "all_reduce", all_reduce)
    return seen


def test_cuda_graphs_of_all_shapes_exchange_their_gradients_in_one_buffer(sources, all_reduces):
    trainer, batches = build(sources[:1], "finetune channelvit", "cuda", "fp32")
    take_steps(trainer, batches, 8)
    assert len(trainer.graphs.captured) > 1
    assert len({values.data_ptr() for values in all_reduces if values.ndim}) == 1


def test_a_cuda_process_that_stops_compiling_within_a_step_repeats_no_all_reduce(sources, all_reduces, monkeypatch):
    """The others would pair them with the wrong ones. Sinkhorn's come before the student runs."""

    def fail(task, inputs):
        assert not compiler.is_enabled()

    def step(compiled):
        trainer, batches = build(sources, "pretrain loss.targets=sinkhorn", "cuda", "fp32", compiled)
        trainer.compiled_unchecked = False
        trainer.objective.register_forward_pre_hook(fail)
        all_reduces.clear()
        return take_steps(trainer, batches, 1)[0]["loss"].item(), [values.shape for values in all_reduces]

    with torch.compiler.set_stance("force_eager"):
        (loss, shapes), (expected_loss, expected_shapes) = step(True), step(False)
    assert shapes == expected_shapes and loss == pytest.approx(expected_loss, rel=1e-4)


@pytest.mark.parametrize("method", ["coding-rate", "lejepa", "simdino", "distill teacher=random,model.depth=1"])
def test_cuda_graphs_replay_the_objectives_without_prototypes(method, data, tmp_path):
    def losses(graphs):
        words = [*f"method={method}".split(), *MODEL, *BASICS, f"cuda_graph={graphs}"]
        request = open_run("pretrain", *words, data=data[0], out=tmp_path)
        built = request.build(torch.device("cuda"))
        logged = take_steps(trainer := make_trainer(built, torch.device("cuda")), built.batches, 4)
        assert bool(trainer.graphs and trainer.graphs.captured) == graphs
        return torch.stack([row["loss"] for row in logged])

    torch.testing.assert_close(losses(True), losses(False), rtol=0.02, atol=1e-3)
