"""UniAR's image tokenizer, as its checkpoint describes it. Only loading it imports torch."""

import dataclasses

from wds_build.encoders.checkpoint import Checkpoint, hash_files
from wds_build.encoders.pixels import read_geometry
from wds_build.encoders.protocol import Encoder, Vision
from wds_build.encoders.uniar.config import UniARConfig
from wds_load.errors import DatasetError
from wds_load.format.typed_json import dump_json, from_json

FOLDER = "bsq_encoder/"
# The mergers and the output projections play no part in the codes.
USED_WEIGHTS = ("patch_embed.", "pos_embed.", "blocks.", "bsq_input_proj")


def uniar_vision(model: Checkpoint) -> Vision:
    stated = model.json(f"{FOLDER}config.json")
    if stated is None:
        raise DatasetError(
            f"{model.location} has no {FOLDER}config.json, so it is not a UniAR checkpoint: "
            "use --vision pixels for a model with its own vision tower, or name an --encoder "
            "(UniAR, Chameleon, Emu3, an AutoencoderKL, or package.module:factory)"
        )
    config = from_json(UniARConfig, stated, f"{model.location}/{FOLDER}config.json")
    if config.hidden_act != UniARConfig.hidden_act:
        raise DatasetError(f"the encoder's hidden_act {config.hidden_act!r} is not supported")
    geometry = dataclasses.replace(
        read_geometry(model), patch=config.patch_size, merge=config.spatial_merge_size
    )

    def hash_weights() -> str:
        return hash_files(model.weight_files(FOLDER, USED_WEIGHTS), dump_json(config))

    def load(device: str, dtype: str) -> Encoder:
        from wds_build.encoders.passes import end_to_end, side_by_side
        from wds_build.encoders.uniar.network import UniARNetwork
        from wds_build.encoders.weights import read_weights

        weights = read_weights(model.weight_files(FOLDER, USED_WEIGHTS), USED_WEIGHTS)
        network = UniARNetwork(config, geometry, weights, device, dtype)
        if device.startswith("cuda"):
            return end_to_end(network)
        return side_by_side(network) if device == "cpu" else network

    return Vision("uniar", config.codes, geometry, hash_weights, load)
