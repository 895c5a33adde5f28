"""`--model`: the tokenizer and the vision side that a build uses. No weights are loaded here."""

import sys
from dataclasses import dataclass

from tokenizers import Tokenizer

from wds_build.encoders import Vision, choose_vision
from wds_build.encoders.checkpoint import Checkpoint
from wds_build.settings import SampleSettings
from wds_load.errors import DatasetError
from wds_load.format.manifest import TOKENIZER_NAME, FileRef, TokenizerInfo
from wds_load.layout.settings import CONTROL_TOKENS
from wds_load.layout.vocabulary import Vocabulary, builtin_vocabulary


@dataclass(frozen=True)
class Model:
    name: str
    vocabulary: Vocabulary
    vision: Vision

    def tokenizer_info(self) -> TokenizerInfo:
        words = self.vocabulary
        file = FileRef.of(TOKENIZER_NAME, words.definition.encode())
        return TokenizerInfo(file, words.size, words.pad_id, words.eos_id, words.control_ids)


def open_model(model: str, settings: SampleSettings, encoder: str | None = None) -> Model:
    checkpoint = None if model == "builtin" else Checkpoint(model)
    vision = choose_vision(model, encoder, settings)
    vocabulary = _vocabulary(checkpoint, settings) if checkpoint else builtin_vocabulary()
    vocabulary.require(settings.layout.required_tokens)
    for token in settings.layout.allow_tokens:
        if token not in vocabulary.added:
            raise DatasetError(f"--allow-token {token}: the tokenizer has no such added token")
    codes = settings.layout.code_offset
    if codes is not None:
        taken = range(codes, codes + (vision.codebook_size or 0))
        if clash := [t for t, i in vocabulary.control_ids.items() if i in taken]:
            raise DatasetError(
                f"--code-offset {codes} puts a code on the id of {clash[0]}: the first id after "
                f"the vocabulary is {vocabulary.size}"
            )
    step = vision.geometry.step
    squares = (settings.canvas or step, settings.crop or step)
    if any(side % step for side in squares) or (settings.cap or step) < step:
        raise DatasetError(
            f"a position of this model is {step} pixels: --canvas and --crop must be multiples "
            "of that, and --max-long-edge at least that"
        )
    return Model(checkpoint.name if checkpoint else model, vocabulary, vision)


def _vocabulary(checkpoint: Checkpoint, settings: SampleSettings) -> Vocabulary:
    from transformers import AutoTokenizer, PretrainedConfig

    try:
        # A tokenizer that names its class needs no model config, and UniAR's is unknown there.
        named = "tokenizer_class" in (checkpoint.json("tokenizer_config.json") or {})
        options = {"config": PretrainedConfig()} if named else {}
        loaded = AutoTokenizer.from_pretrained(
            checkpoint.location, trust_remote_code=False, **options
        )
        tokenizer = Tokenizer.from_str(loaded.backend_tokenizer.to_str())
    except (OSError, ValueError, TypeError, AttributeError, ImportError) as error:
        raise DatasetError(f"{checkpoint.location} has no usable tokenizer: {error}") from None
    if settings.add_control_tokens:
        present = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        if missing := [token for token in CONTROL_TOKENS if token not in present]:
            tokenizer.add_special_tokens(missing)
            size = tokenizer.get_vocab_size()
            print(f"added {' '.join(missing)}: the vocabulary size is now {size}", file=sys.stderr)
    ends = [i for i in (loaded.eos_token_id, loaded.sep_token_id) if i is not None]
    if not ends:
        raise DatasetError(f"the tokenizer of {checkpoint.location} has no end token")
    pad_id = ends[0] if loaded.pad_token_id is None else loaded.pad_token_id
    return Vocabulary(tokenizer.to_str(), pad_id=pad_id, eos_id=ends[0])
