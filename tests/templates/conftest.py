import pytest

from tests.templates.chats import every_tag


@pytest.fixture(scope="session")
def tagged(smollm2, tmp_path_factory):
    """A checkpoint for any stock template: SmolLM2's tokenizer, with all their control tokens."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(smollm2)
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tokenizer.add_tokens(every_tag(), special_tokens=True)
    folder = tmp_path_factory.mktemp("tagged")
    tokenizer.save_pretrained(folder)
    return folder, AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="session")
def smol_tokenizer(smollm2):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(smollm2)
