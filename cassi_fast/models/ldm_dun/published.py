"""Reads the checkpoints that LDM-DUN's authors released, under the name LADE-DUN."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .network import LDMDUN

_MOBILE = {
    "expand": "conv1",
    "depthwise": "conv2",
    "squeeze": "se.se.1",
    "excite": "se.se.3",
    "project": "conv3",
    "skip": "skip.0",
}
_BLOCK = {
    "spatial.norm": "spatial_branch.norm.body",
    **{f"spatial.mobile.{ours}": f"spatial_branch.inception.mb.{theirs}" for ours, theirs in _MOBILE.items()},
    "spatial.to_map": "spatial_interaction",
    "spectral.norm": "spectral_branch.norm.body",
    "spectral.map_down": "spectral_branch.spatial_int_down",
    "spectral.qk_down": "spectral_branch.qk.0",
    "spectral.qk_expand": "spectral_branch.qk.1",
    "spectral.qk_local": "spectral_branch.qkv_dwconv",
    "spectral.v_expand": "spectral_branch.qkv_v.0",
    "spectral.v_local": "spectral_branch.qkv_v.1",
    "spectral.v_down": "spectral_branch.qkv_v_down.0",
    "spectral.v_mix": "spectral_branch.qkv_v_down.1",
    "spectral.temperature": "spectral_branch.temperature",
    "spectral.up": "spectral_branch.project_out.0",
    "spectral.project": "spectral_branch.project_out.1",
    "exchange.squeeze": "spectral_interaction.0",
    "exchange.norm": "spectral_interaction.1.body",
    "exchange.excite": "spectral_interaction.3",
    "exchange.mix": "spatial_conv",
    "prior.query_down": "spec_to_prior_inter.0",
    "prior.query_mix": "spec_to_prior_inter.1",
    "prior.tokens": "HIM.qkv_zl",
    "prior.temperature": "HIM.temperature",
    "prior.up": "HIM.project_out.0",
    "prior.project": "HIM.project_out.1",
    "merge.first": "add_ss.0",
    "feed_forward.norm": "ffn.module.norm.body",
    "feed_forward.expand": "ffn.module.project_in",
    "feed_forward.depthwise": "ffn.module.dwconv",
    "feed_forward.project": "ffn.module.project_out",
}
_STAGE_INTERACTION = {"of_encoded": "st_inter_enc", "of_decoded": "st_inter_dec", "gain": "phi", "offset": "gamma"}
_BETWEEN_LEVELS = {
    "downs.{}.depthwise": "Downs.{}.down.1.0",
    "downs.{}.project": "Downs.{}.down.1.1",
    "block_interactions.{}.gather": "BlockInteractions.{}.conv.0",
    "block_interactions.{}.local": "BlockInteractions.{}.conv.2",
    "ups.{}.depthwise": "Ups.{}.up.1.0",
    "ups.{}.project": "Ups.{}.up.1.1",
    "ups.{}.fusion": "fusions.{}",
}
_PROJECTION = {
    **{
        f"mask_{layer}_{half + 1}": f"DL.{half}.{2 * position}"
        for half in range(2)
        for position, layer in enumerate(("expand", "depthwise", "project"))
    },
    "residual": "minus.0",
    "depthwise_1": "DL_grad.0.0",
    "project_1": "DL_grad.0.1",
    "depthwise_2": "DL_grad.1.0",
    "project_2": "DL_grad.1.2",
}
_ENCODER = {
    "features.first": "conv1.0",
    **{f"features.inner.{i}": f"blocks.{i}.0" for i in range(4)},
    **{f"features.outer.{i}": f"blocks.{i}.2" for i in range(4)},
    "features.last": "conv2",
    **{
        f"features.{block}.{ours}": f"{their_block}.{theirs}"
        for block, their_block in {
            "first": "conv1",
            "blocks.0": "blocks.0.0",
            "blocks.1": "blocks.1.0",
            "last": "conv2",
        }.items()
        for ours, theirs in _MOBILE.items()
    },
    "token_norm": "mlp.norm1",
    "channel_norm": "mlp.norm2",
    **{f"token_mixer.{i}": f"mlp.patch_mixer.{i}" for i in (0, 2)},
    **{f"channel_mixer.{i}": f"mlp.channel_mixer.{i}" for i in (0, 2)},
    "widen": "end.0",
}


def _within(ours: str, theirs: str, layers: Mapping[str, str]) -> dict[str, str]:
    return {f"{ours}.{our_layer}": f"{theirs}.{their_layer}" for our_layer, their_layer in layers.items()}


def published_names(model: LDMDUN) -> dict[str, str]:
    """For each of ``model``'s parameters, its name in the published files."""
    block = _BLOCK | {"merge.last": "add.0" if model.config.merge == "one-step" else "add_ssp.0"}
    denoiser = {"embedding": "embedding", "mapping": "mapping"}
    for i, theirs in enumerate(("Encoder.0", "Encoder.1", "BottleNeck", "Decoder.0", "Decoder.1")):
        denoiser |= _within(f"blocks.{i}", theirs, block)
        denoiser |= _within(f"stage_interactions.{i}", f"stage_interactions.{i}", _STAGE_INTERACTION)
    denoiser |= {ours.format(i): theirs.format(i) for ours, theirs in _BETWEEN_LEVELS.items() for i in range(2)}

    layers = _within("truth_encoder", "gt_le", _ENCODER) | _within("condition_encoder", "net_le_dm", _ENCODER)
    layers["diffusion.first"] = "net_d.resmlp.0"
    layers |= {f"diffusion.layers.{i}": f"net_d.resmlp.{i + 2}.resmlp.0" for i in range(4)}
    for i in range(2):
        layers |= _within(f"token_reductions.{i}", f"down_{i + 1}", {"across_tokens": "1", "across_channels": "3"})
    for i, stage in enumerate(("head_{}", "body_{}" if model.config.shared else "body_{}.0", "tail_{}")):
        layers |= _within(f"projections.{i}", stage.format("GD"), _PROJECTION)
        layers |= _within(f"denoisers.{i}", stage.format("PM"), denoiser)

    def translate(name: str) -> str:
        layer = layers[re.sub(r"(\.weight|[._]bias)$", "", name)]
        return layer if name.endswith("temperature") else f"{layer}.{'bias' if name.endswith('bias') else 'weight'}"

    return {name: translate(name) for name, _ in model.named_parameters()}


def _averaged_weights(checkpoint: Mapping[str, Any], phase: int) -> dict[str, Tensor]:
    """The published scores come from the averaged weights, which are stored without names."""
    tensors = dict(checkpoint["model"])
    unaveraged = ("diffusion.", "gt_le.") if phase == 2 else ("diffusion.",)
    names = [name for name in tensors if not name.startswith(unaveraged)]
    averages = checkpoint["ema"]["shadow_params"]
    if [tensors[name].shape for name in names] != [average.shape for average in averages]:
        raise ValueError(f"expected an average for each of the checkpoint's {len(names)} weights, got other tensors")
    return tensors | dict(zip(names, averages, strict=True))


def _variant(names: Mapping[str, Any], stages: int | None) -> dict[str, Any]:
    if "gt_le.conv1.0.weight" in names:
        variant = {"shared": True, "merge": "one-step", "encoder": "plain", "scaling": "peak"}
    elif "body_PM.0.embedding.weight" in names:
        variant = {}
    elif stages is None or stages < 3:
        raise ValueError(
            "this checkpoint's middle stages share their weights, and it does not record how many it was trained with: "
            f"pass stages= (--stages), which is 5, 9 or 10 for the published files; got {stages}"
        )
    else:
        return {"stages": stages, "shared": True, "prior": "last", "merge": "two-step-gelu"}
    if stages not in (None, 3):
        raise ValueError(f"this checkpoint has 3 stages, got stages={stages}")
    return variant


def from_published(checkpoint: Mapping[str, Any], stages: int | None = None) -> LDMDUN:
    """The model in a published file's contents, with its averaged weights."""
    try:
        phase = 2 if "net_d.resmlp.0.weight" in checkpoint["model"] else 1
        tensors = _averaged_weights(checkpoint, phase)
        width, bands = tensors["head_PM.embedding.weight"].shape[:2]
        model = LDMDUN(bands=bands, width=width, phase=phase, **_variant(tensors, stages))
        model.load_state_dict({ours: tensors[theirs] for ours, theirs in published_names(model).items()})
    except KeyError as error:
        raise ValueError(f"expected a published LDM-DUN checkpoint, got one without {error}") from error
    except (TypeError, AttributeError, IndexError, RuntimeError) as error:
        raise ValueError("expected a published LDM-DUN checkpoint, got one with other contents or shapes") from error
    return model.eval()
