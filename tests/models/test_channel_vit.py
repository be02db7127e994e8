import itertools

import pytest
import textbook
import torch
from textbook import attention, linear, under

from icvit.methods.supervised.decoder import Decoder
from icvit.models.attention import Across, Attention
from icvit.models.channel_vit import ChannelViT, ChannelViTConfig, EncoderConfig, Visible
from icvit.models.classifier import ClassifierConfig
from icvit.models.config import ViTConfig
from icvit.models.fusion import FUSIONS
from icvit.models.pooling import PoolingConfig, Tokens, build_pooling

VIT = ViTConfig(width=16, depth=3, heads=2, patch_size=4, image_size=12, registers=1)
CHANNELS = [["a", "b"], ["a", "c", "d", "e"]]


def randomized(module):
    for parameter in module.double().parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return module


def build(pooling=None, **encoder):
    config = ChannelViTConfig(EncoderConfig(**encoder), pooling or PoolingConfig(), ClassifierConfig())
    return randomized(ChannelViT(VIT, config, CHANNELS, [2, 3]))


def decoupled():
    layer = Attention(4, heads=2, qkv_bias=True)
    layer.alpha = torch.nn.Parameter(torch.zeros(2))
    return randomized(layer)


@pytest.mark.parametrize("masked", [False, True])
def test_decoupled_attention_matches_the_per_token_formula(masked):
    layer, tokens = decoupled(), torch.randn(2, 3, 5, 4).double()
    places = torch.rand(2, 3, 7).argsort()[..., :5] if masked else torch.arange(5).expand(2, 3, 5)
    actual = layer.mix(tokens, across=Across(1, places if masked else None, 7))
    q, k, v = layer.qkv(tokens).chunk(3, dim=-1)
    for b, c, n in itertools.product(range(2), range(3), range(5)):
        here = places[b] == places[b, c, n]  # the channels that are visible at this position
        within = attention(q[b, c, n, None], k[b, c], v[b, c], heads=2)
        across = attention(q[b, c, n, None], k[b][here], v[b][here], heads=2)
        torch.testing.assert_close(actual[b, c, n], ((1 - layer.alpha[1]) * within + layer.alpha[1] * across)[0])


def test_independent_masks_that_happen_to_agree_equal_the_papers_shared_form():
    model, patches = build(dsa=True, memory_tokens=2), torch.randn(2, 4, 9, 16).double()
    shared, channels = torch.rand(2, 1, 9).argsort()[..., :5], torch.tensor([0, 2, 3])
    expected = model.encode(patches, 1, visible=Visible(channels, shared))
    torch.testing.assert_close(model.encode(patches, 1, visible=Visible(channels, shared.expand(2, 3, 5))), expected)


@pytest.mark.parametrize("dsa", [False, True])
def test_hidden_patches_reach_neither_encoder_nor_decoder(dsa):
    model, decoder = build(dsa=dsa), randomized(Decoder(VIT))
    patches, embeddings = torch.randn(2, 4, 9, 16).double().requires_grad_(), torch.randn(4, 9, 16).double()
    visible = Visible(torch.tensor([1, 3]), torch.rand(2, 2, 9).argsort()[..., :4])
    tokens = model.encode(patches, 1, visible=visible)
    pixels, hidden = decoder(tokens, embeddings, visible)
    unread = torch.autograd.grad(pixels.square().sum(), patches)[0].flatten(1, 2).abs().sum(-1) == 0
    assert hidden.shape == (2, 28) and torch.equal(unread.nonzero()[:, 1], hidden.flatten())
    grid = decoder.mask_token[0].repeat(36, 1)  # the second image, put together by hand
    for c, n in itertools.product(range(2), range(4)):
        grid[visible.channels[c] * 9 + visible.positions[1, c, n]] = decoder.embed(tokens.patches[1, c, n])
    sequence = torch.cat([decoder.embed(tokens.leading[1].mean(0)), grid + embeddings.flatten(0, 1)])
    torch.testing.assert_close(
        pixels[1], decoder.pixels(decoder.norm(decoder.block(sequence[None, None])))[0, 0, 2:][hidden[1]]
    )


def reduce_by_hand(kind, weights, rows):
    if kind != "abmil":
        return torch.stack([column.mean() if kind == "mean" else column.max() for column in rows.T])
    scores = []
    for row in rows:
        hidden = linear(weights, "hidden", row).tanh()
        gate = linear(weights, "gate", row).sigmoid() if "gate.weight" in weights else 1
        scores.append((weights["score.weight"][0] @ (hidden * gate)).exp())
    return sum(score * row for score, row in zip(scores, rows, strict=True)) / sum(scores)


def random_tokens():
    return Tokens(torch.randn(2, 3, 2, 4).double(), torch.randn(2, 3, 5, 4).double())


@pytest.mark.parametrize("across", ["mean", "max", "abmil"])
@pytest.mark.parametrize(
    ("within", "gated"), [("cls", False), ("mean", True), ("max", False), ("abmil", False), ("abmil", True)]
)
def test_decoupled_aggregation_matches_the_per_token_formula(within, across, gated):
    pooling, tokens = (
        randomized(build_pooling(4, 2, PoolingConfig("dag", "none", within, across, 7, gated))),
        random_tokens(),
    )
    pooled, weights = pooling(tokens), pooling.state_dict()
    for b in range(2):
        channels = tokens.leading[b, :, 0]
        if within != "cls":
            channels = torch.stack(
                [reduce_by_hand(within, under(weights, "within."), rows) for rows in tokens.patches[b]]
            )
        torch.testing.assert_close(pooled.feature[b], reduce_by_hand(across, under(weights, "across."), channels))
        if across == "abmil":
            torch.testing.assert_close(pooled.channel_weights[b] @ channels, pooled.feature[b])
        if across == "max":
            torch.testing.assert_close(pooled.channel_weights[b], channels.argmax(0).bincount(minlength=3).double() / 4)


def test_without_dag_one_abmil_pools_all_tokens():
    pooling, tokens = randomized(build_pooling(4, 2, PoolingConfig("abmil"))), random_tokens()
    expected = reduce_by_hand("abmil", under(pooling.state_dict(), "reduce."), tokens.patches[1].flatten(0, 1))
    torch.testing.assert_close(pooling(tokens).feature[1], expected)


@pytest.mark.parametrize("hybrid", ["gate", "add"])
def test_hybrid_fusion_matches_the_formula(hybrid):
    pooling, tokens = randomized(build_pooling(4, 2, PoolingConfig(hybrid=hybrid))), random_tokens()
    weights, cls = pooling.state_dict(), tokens.leading[1, :, 0].mean(0)
    q = linear(weights, "q", weights["query"][0])
    read = (q + attention(q, *linear(weights, "kv", tokens.patches[1].flatten(0, 1)).chunk(2, -1), heads=2))[0]
    summary = read + linear(weights, "out", read).relu()
    torch.testing.assert_close(
        pooling(tokens).feature[1], cls * summary.sigmoid() if hybrid == "gate" else cls + summary
    )


def test_with_alpha_and_channel_embeddings_at_zero_each_channel_is_the_plain_vit():
    model, images = build(dsa=True), torch.randn(1, 4, 12, 12).double()
    for name, parameter in model.named_parameters():
        if name.endswith(("alpha", "channel_embed")):
            parameter.data.zero_()
    ids = model.ids_of(1, CHANNELS[1])
    tokens = torch.cat(model.encode(model.project(images, ids, 1) + model.embeddings(images, ids), 1), dim=2)
    for channel in range(4):
        torch.testing.assert_close(
            tokens[0, channel], textbook.vit(model.backbone.state_dict(), VIT, images[0, channel, None])
        )


def test_an_mc_vit_without_channel_embeddings_is_the_plain_vit_on_all_tokens():
    model, images = build(), torch.randn(1, 4, 12, 12).double()
    model.channel_embed.data.zero_()
    pooled, _ = model(images, model.ids_of(1, CHANNELS[1]), 1)
    torch.testing.assert_close(pooled.feature[0], textbook.vit(model.backbone.state_dict(), VIT, images[0])[0])


@pytest.mark.parametrize(
    ("pooling", "encoder"),
    [
        (PoolingConfig(), {}),
        (PoolingConfig(hybrid="gate"), {"memory_tokens": 2}),
        (PoolingConfig("dag"), {}),
        (PoolingConfig("dag", across="abmil"), {"dsa": True, "alpha_per_source": True}),
        (PoolingConfig("dag", within="cls"), {"dsa": True, "layers": [3]}),
        *[(PoolingConfig(), {"fusion": fusion}) for fusion in FUSIONS],
    ],
)
def test_channel_order_and_batch_mates_change_nothing_but_channel_names_do(pooling, encoder):
    model, images = build(pooling, **encoder), torch.randn(3, 3, 12, 12).double()

    def logits(images, names):
        return model(images, model.ids_of(1, names), 1)[1]

    expected = logits(images, "ace")
    assert expected.shape == (3, 3)
    torch.testing.assert_close(logits(images[:, [2, 0, 1]], "eac"), expected)
    torch.testing.assert_close(logits(images[1:2], "ace"), expected[1:2])
    assert not torch.allclose(logits(images, "eac"), expected)


def test_the_pruned_last_block_gives_the_same_cls_tokens():
    model, patches = build(dsa=True, layers=[1, 3]), torch.randn(2, 4, 9, 16).double()
    torch.testing.assert_close(
        model.encode(patches, 1, False).leading[:, :, 0], model.encode(patches, 1).leading[:, :, 0]
    )


def test_early_fusion_is_a_convolution_over_zero_filled_and_rescaled_channels():
    fusion, images = randomized(FUSIONS["early"](VIT, 4)), torch.randn(2, 4, 12, 12).double()
    expected = fusion.proj(images * torch.tensor([0, 2, 0, 2])[:, None, None]).flatten(2).mT
    torch.testing.assert_close(fusion(images[:, [3, 1]], torch.tensor([3, 1]), 0.5)[:, 0], expected)


def test_channels_are_shared_across_sources_only_on_request():
    assert build().channel_ids == [{"a": 0, "b": 1}, {"a": 2, "c": 3, "d": 4, "e": 5}]
    assert build(share_channels=True).channel_ids[1] == {"a": 0, "c": 2, "d": 3, "e": 4}


def test_channel_attention_is_in_blocks_4_6_and_8_of_12_by_default():
    model = ChannelViT(ViTConfig(width=12), ChannelViTConfig(EncoderConfig(dsa=True)), CHANNELS, [2, 2])
    alphas = {name: value.item() for name, value in model.state_dict().items() if "alpha" in name}
    assert alphas == pytest.approx({f"backbone.blocks.{index}.attn.alpha": 0.1 for index in (3, 5, 7)})
