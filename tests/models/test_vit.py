import pytest
import textbook
import torch
from timm.models.vision_transformer import VisionTransformer

from icvit import config as configs
from icvit.methods.dino.config import PretrainConfig
from icvit.models.config import ViTConfig
from icvit.models.vit import ViT


def random_vit(**settings):
    model = ViT(ViTConfig(width=12, depth=3, heads=2, patch_size=4, image_size=16, **settings)).double()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def test_the_backbone_is_timms_vit_under_the_same_names():
    model, images = random_vit(layerscale=0.3), torch.randn(5, 1, 16, 16).double()
    theirs = VisionTransformer(16, 4, 1, num_classes=0, embed_dim=12, depth=3, num_heads=2, init_values=1.0).double()
    theirs.load_state_dict({name: value for name, value in model.state_dict().items() if name != "mask_token"})
    torch.testing.assert_close(model(images)[:, 0], theirs.forward_features(images))


@pytest.mark.parametrize("shape", [(8, 8), (16, 28), (100, 100)])
def test_any_input_size_matches_the_formulas(shape):
    model, image = random_vit(registers=2, swiglu=True), torch.randn(1, *shape).double()
    torch.testing.assert_close(model(image[None])[0, 0], textbook.vit(model.state_dict(), model.config, image))


def test_features_treat_each_channel_alone():
    model, images = random_vit(registers=1), torch.randn(2, 3, 16, 16).double()
    tokens = model(images.reshape(6, 1, 16, 16)).reshape(2, 3, 18, 12)
    torch.testing.assert_close(model.features(images), tokens[:, :, 0])
    wide = model.features(images, blocks=2, mean_patch=True)
    torch.testing.assert_close(wide[..., 12:], torch.cat([tokens[:, :, 0], tokens[:, :, 2:].mean(2)], dim=-1))
    del model.blocks[-1]
    torch.testing.assert_close(wide[..., :12], model.features(images))


@pytest.mark.parametrize(
    ("preset", "millions"), [("vit-s16", 21.5), ("vit-s14", 21.5), ("vit-b8", 85.7), ("vit-l16", 302.8)]
)
def test_size_presets_have_the_usual_parameter_counts(preset, millions):
    with torch.device("meta"):
        model = ViT(configs.load(PretrainConfig, [preset]).model)
    assert sum(parameter.numel() for parameter in model.parameters()) / 1e6 == pytest.approx(millions, abs=0.06)


@pytest.mark.parametrize("swiglu", [False, True])
@pytest.mark.parametrize("gradients", [False, True])
def test_the_fused_bf16_layers_follow_float64(swiglu, gradients):
    config = ViTConfig(16, 2, 2, 4, 16, layerscale=0.5, swiglu=swiglu, qkv_bias=not swiglu)
    model, images = ViT(config), torch.randn(1, 1, 16, 16)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    expected = textbook.vit(
        {name: value.double() for name, value in model.state_dict().items()}, config, images[0].double()
    )
    with torch.set_grad_enabled(gradients), torch.autocast("cpu"):
        actual = model(images)[0, 0]
    assert (actual - expected).norm() < 0.02 * expected.norm()
