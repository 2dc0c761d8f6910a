"""`baton check` on Z-Image-Turbo and Qwen-Image at their published sizes. The weights are all holes."""

import json
import shutil

import diffusers
import pytest
import torch
import transformers

from baton.models.checkpoint import Checkpoint
from tests.support.meta import write_hollow_safetensors
from tests.support.pipelines import qwen_edit, qwen_image, z_image
from tests.support.servers import check


def z_image_parts():
    language = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_key_value_heads": 8}
    levels = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    plain = {"use_quant_conv": False, "use_post_quant_conv": False, "shift_factor": 0.1159, "latent_channels": 16}
    return {
        "text_encoder": transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**language, tie_word_embeddings=True)),
        "transformer": diffusers.ZImageTransformer2DModel(),
        "vae": diffusers.AutoencoderKL(block_out_channels=(128, 256, 512, 512), layers_per_block=2, **levels, **plain),
    }


def qwen_parts():
    language = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "num_attention_heads": 28}
    language |= {"num_key_value_heads": 4, "rope_scaling": {"rope_type": "default", "mrope_section": [16, 24, 24]}}
    vision = {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584}
    config = transformers.Qwen2_5_VLConfig(text_config=language, vision_config=vision)
    return {
        "text_encoder": transformers.Qwen2_5_VLForConditionalGeneration(config),
        "transformer": diffusers.QwenImageTransformer2DModel(),
        "vae": diffusers.AutoencoderKLQwenImage(),
    }


# The values in each component's published files: their bytes, headers included, by the bytes of a value.
Z_IMAGE = {"text_encoder": 8_044_982_000 / 2, "transformer": 24_619_690_888 / 4, "vae": 167_666_902 / 2}
QWEN = {"text_encoder": 16_584_414_544 / 2, "transformer": 40_861_028_288 / 2, "vae": 253_806_966 / 2}


def write_hollow_part(network, folder):
    shutil.rmtree(folder)
    folder.mkdir()
    is_encoder = isinstance(network, transformers.PreTrainedModel)
    config = network.config.to_dict() if is_encoder else dict(network.config)
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {
        name.replace("model.language_model.", "model.").replace("model.visual.", "visual."): tuple(tensor.shape)
        for name, tensor in network.named_parameters()
    }
    write_hollow_safetensors(folder / f"{'' if is_encoder else 'diffusion_pytorch_'}model.safetensors", shapes)


@pytest.mark.slow
def test_each_stage_is_built_and_fits_one_large_gpu(folder_of, tmp_path):
    models = [(z_image, z_image_parts, Z_IMAGE), (qwen_image, qwen_parts, QWEN), (qwen_edit, qwen_parts, QWEN)]
    for build, parts, values in models:
        folder = shutil.copytree(folder_of(build), tmp_path / build.__name__)
        with torch.device("meta"):
            networks = parts()
        for name, network in networks.items():
            assert network.num_parameters() == pytest.approx(values[name], rel=2e-4)
            write_hollow_part(network, folder / name)
        assert any(name.startswith("text_encoder.model.layers.") for name in Checkpoint(folder).shapes)
    done = check(*sorted(tmp_path.iterdir()), "--gpus", "3x80")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("Every tensor is in place.") == 3
    assert done.stdout.endswith("It fits.\n")
