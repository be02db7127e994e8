"""Real steps, built for an H100 by Inductor, Triton and ptxas. `.ci/torch-versions` runs these under each torch."""

import os

import pytest
import torch
import torch.nn.functional as F

from bench.counting import DEFAULTS, count
from bench.inputs import images_and_shards
from icvit.models.block import Block, output_of
from icvit.models.config import ViTConfig
from icvit.models.fused_layers import Residual
from icvit.models.kernels import attend

builds = pytest.mark.skipif(not os.environ.get("ICVIT_BUILD_FOR_H100"), reason="needs ICVIT_BUILD_FOR_H100=1")
simulates = pytest.mark.skipif(torch.__version__ < "2.11", reason="older versions need a driver for tensors on a GPU")


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return [images_and_shards(tmp_path_factory.mktemp("h100"), 16, (count, 224, 224))[1] for count in (3, 8)]


def test_compiled_attention_over_a_long_sequence_is_fused():
    """Under torch 2.11, Dynamo says that it is exporting."""
    called = []

    def note_calls(graph, inputs):
        called.extend(node.target for node in graph.graph.nodes)
        return graph

    torch.compile(attend, backend=note_calls, fullgraph=True)(*torch.randn(3, 1, 2, 300, 8))
    assert F.scaled_dot_product_attention in called


@builds
@pytest.mark.parametrize("kept", [None, torch.tensor([[0, 2], [1, 2]]), torch.ones(2, 3)])
def test_the_blocks_kernels_build_for_an_h100(kept):
    from bench.simulation.compiler import Census, building_triton_kernels

    census, block, tokens = Census(), Block(ViTConfig()), torch.zeros(3, 1, 5, 384, requires_grad=True)
    with building_triton_kernels(census), torch.autocast("cpu"):
        output_of(block(Residual(tokens), kept)).sum().backward()
    assert census.counts["kernels"] == 3 + 3 + 4  # the sums, their backward passes, and those of q, k, v and GELU


@builds
@simulates
def test_the_default_pretraining_step_keeps_its_counts(shards):
    counts = count(2, "pretrain", shards[0], *DEFAULTS)
    assert counts["fused_attention"] == 12 * 5  # the teacher's pass, and the student's two at each size of crop
    assert counts["graphs"][0] == counts["graphs"][1] <= 16 and counts["kernels"] <= 2750
    assert counts["other_bytes"] <= 128e9 and counts["product_bytes"] <= 126e9
    assert counts["flop"] == pytest.approx(30e12, rel=0.02)


@builds
@simulates
def test_inductors_block_for_older_gpus_has_fused_attention(shards):
    counts = count(1, "pretrain", shards[0], *DEFAULTS, "precision=fp16", "model.depth=2", "head.prototypes=1024")
    assert counts["fused_attention"] == 2 * 5


@builds
@simulates
def test_new_shapes_of_finetuning_batches_compile_nothing_new(shards):
    """The graphs differ in whether there is one channel, a mask, or a last block."""
    settings = ["chamaevit", "dcvit", "model.depth=3", "steps=1000", "keep=last", "eval_every=0"]
    assert count(24, "finetune", ",".join(shards), *settings)["graphs"][-1] <= 8
