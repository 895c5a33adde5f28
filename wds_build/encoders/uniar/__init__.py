"""UniAR's image tokenizer: Qwen3-VL's vision transformer with binary spherical quantisation.

This file describes a checkpoint, without importing torch. `network` runs it, and `attention` has
its rotary positions and attention.
"""

from dataclasses import replace

from wds_build.encoders.protocol import Encoder, Vision
from wds_build.encoders.uniar.config import UniARConfig
from wds_load.codecs.checkpoint import Checkpoint, hash_files, read_geometry
from wds_load.errors import DatasetError
from wds_load.format.manifest import dump_json, from_json

FOLDER = "bsq_encoder/"
# The mergers and the output projections play no part in the codes.
_USED_WEIGHTS = ("patch_embed.", "pos_embed.", "blocks.", "bsq_input_proj")


def uniar_vision(model: Checkpoint) -> Vision:
    settings = model.json(f"{FOLDER}config.json")
    if settings is None:
        raise DatasetError(
            f"{model.location} has no {FOLDER}config.json, so it is not a UniAR checkpoint: "
            "use --vision pixels for a model with its own vision tower, or name an --encoder "
            "(UniAR, Chameleon, Emu3, Janus, AutoencoderKL, VQModel or package.module:factory)"
        )
    config = from_json(UniARConfig, settings, f"{model.location}/{FOLDER}config.json")
    if config.hidden_act != UniARConfig.hidden_act:
        raise DatasetError(f"the encoder's hidden_act {config.hidden_act!r} is not supported")
    geometry = read_geometry(model)
    geometry = replace(geometry, patch=config.patch_size, merge=config.spatial_merge_size)

    def hash_weights() -> str:
        return hash_files(model.weight_files(FOLDER, _USED_WEIGHTS), dump_json(config))

    def load(device: str, dtype: str) -> Encoder:
        from wds_build.encoders.uniar.network import UniARNetwork, overlapping

        weights = model.read_weights(FOLDER, _USED_WEIGHTS)
        return overlapping(UniARNetwork(config, geometry, weights, device, dtype), device)

    return Vision("uniar", config.codes, geometry, hash_weights, load)
