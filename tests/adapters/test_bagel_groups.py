"""What ThinkMorph's own dataset classes give for each group of its YAML files, written out."""

from itertools import islice
from types import SimpleNamespace

import pytest

from tests.adapters.test_bagel import VAE, VIT, Crop, endless, only_row
from tests.batch.drafting import drafted, image, talk
from tests.synthetic import write_dataset
from wds_build.trajectory import Trajectory
from wds_load import DatasetError
from wds_load.adapters import BagelDataset
from wds_load.errors import UsageError
from wds_load.layout.turns import Masked, Thought, Turn

SEEN = [("vae_image", 1, 0), ("vit_image", 1, 0)]
DRAWN = [("vae_image", 0, 1), *SEEN]


class Sharing(Crop):
    def __call__(self, given, img_num):
        self.img_num = img_num
        return super().__call__(given)


def plan(sample):
    """Each entry's text or type, its `enable_cfg` and its loss."""
    texts = (bytes(ids).decode() for ids in sample["text_ids_list"])
    return [
        (next(texts) if step["type"] == "text" else step["type"], step["enable_cfg"], step["loss"])
        for step in sample["sequence_plan"]
    ]


def stored(folder, *trajectories):
    return write_dataset(folder, drafted(*trajectories, keep_images=True))


def texts(dataset):
    return [(text, loss) for text, _, loss in plan(next(iter(dataset))) if text[3:] != "_image"]


@pytest.fixture(scope="module")
def row(tmp_path_factory):
    return only_row(tmp_path_factory.mktemp("row"), "builtin", "--max-long-edge", 960)


@pytest.mark.filterwarnings("error")
def test_the_interleaved_group(row):
    sample = next(iter(endless([row], dataset_name="unified_edit", num_used_data=[128])))
    first = "<think>Look left.</think><image_start>"
    second = "<image_end><think>It is open</think><answer>Left</answer>"
    assert plan(sample) == [*SEEN, ("Which way?", 1, 0), (first, 1, 1), *DRAWN, (second, 1, 1)]
    images = 6 * 3 + 7 * 4 + 2 * 4 * 8 + 5 * 9
    assert sample["num_tokens"] == images + len("Which way?" + first + second)


def test_markers_are_settings(row):
    changed = endless(row, markers={"thought": ["", "."], "answer": ["=", ""]})
    assert texts(changed)[1:] == [
        ("Look left..<image_start>", 1),
        ("<image_end>It is open.=Left", 1),
    ]
    for wrong in ("none", {"think": ["", ""]}, {"answer": "ab"}, {"image": ["a"]}, False):
        with pytest.raises(UsageError, match="markers"):
            endless(row, markers=wrong)


def test_only_a_marker_becomes_an_added_token_of_the_trainers(tmp_path):
    tokenizer = SimpleNamespace(
        encode=lambda text: [*text.encode()], get_added_vocab=lambda: {"<think>": 999}
    )
    dataset = stored(tmp_path, talk(["Why?"], [Thought("a <think>"), "b"]))
    sample = next(iter(endless(dataset, tokenizer=tokenizer)))
    assert sample["text_ids_list"][1] == [999, *b"a <think></think><answer>b</answer>"]


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (["plain"], [("plain", 1)]),
        (
            [image(), image()],
            [("<image_start>", 1), ("<image_end><image_start>", 1), ("<image_end>", 1)],
        ),
        (
            ["See ", image(), "it"],
            [("See <image_start>", 1), ("<image_end><answer>it</answer>", 1)],
        ),
        ([Thought("a"), "\n\nb"], [("<think>a</think><answer>b</answer>", 1)]),
        ([Thought("a"), "<answer>b</answer>"], [("<think>a</think><answer>b</answer>", 1)]),
        ([Masked(Thought("a")), "b"], [("<think>a</think>", 0), ("<answer>b</answer>", 1)]),
    ],
)
def test_all_text_between_two_images_is_one_entry(tmp_path, response, expected):
    assert texts(endless(stored(tmp_path, talk(["Why?"], response)))) == [("Why?", 0), *expected]


def test_the_chat_group(tmp_path):
    turns = [
        Turn("user", ["Which?\n", image(), image()]),
        Turn("assistant", [Thought("hm"), "B"]),
        Turn("user", ["Sure?"]),
        Turn("assistant", ["Yes"]),
    ]
    dataset = BagelDataset(
        [stored(tmp_path, Trajectory(turns))],
        dataset_name="vlm_sft",
        transform=(transform := Sharing(14)),
        frame_sampler=object(),
        shuffle_lines=True,
        shuffle_seed=0,
        num_used_data=[1000],
    )
    assert plan(next(iter(dataset))) == [
        *[("Which?", 0, 0), ("vit_image", 0, 0), ("vit_image", 0, 0)],
        *[("<think>hm</think><answer>B</answer>", 0, 1), ("Sure?", 0, 0), ("Yes", 0, 1)],
    ]
    assert transform.img_num == 2


def test_the_text_to_image_group(tmp_path, row):
    record = Trajectory([Turn("user", [image()])], kind="caption", captions=["a blur", "a haze"])
    options = {"dataset_name": "t2i_pretrain", "transform": VAE, "num_used_data": [10]}
    dataset = BagelDataset(stored(tmp_path, record, talk(["a fog"], [image()])), **options)
    assert {(*plan(sample),) for sample in islice(dataset, 24)} == {
        ((text, 1, 0), ("vae_image", 0, 1)) for text in ("a blur", "a haze", "a fog")
    }
    with pytest.raises(DatasetError, match="no given image"):
        next(iter(BagelDataset(row, **options)))


def test_num_used_data_counts_each_datasets_chats(tmp_path):
    samples = drafted(*(talk([f"{n}"], ["a"]) for n in range(10)))
    folders = [
        write_dataset(tmp_path / "a", samples[:6]),
        write_dataset(tmp_path / "b", samples[6:]),
    ]

    def used(**options):
        with pytest.warns(UserWarning, match="keeps 6 of 10"):
            dataset = BagelDataset(folders, transform=VIT, num_used_data=[2, 9], **options)
        return "".join(sorted(plan(sample)[0][0] for sample in islice(dataset, 6)))

    assert used() == "016789"
    drawn = {used(shuffle_lines=True, shuffle_seed=seed) for seed in range(3)}
    assert len(drawn) > 1 and all(each.endswith("6789") for each in drawn)
    with pytest.warns(UserWarning, match="source files"):
        endless(folders, num_used_data=[1, 3])
    with pytest.raises(UsageError, match="2 datasets"):
        endless(folders, num_used_data=[1])


@pytest.mark.filterwarnings("error")
def test_a_cap_below_the_transforms_size_is_warned_of(row):
    transform = Crop(16)
    transform.resize_transform = SimpleNamespace(max_size=960)
    BagelDataset(row, transform=transform, vit_transform=VIT)
    transform.resize_transform.max_size = 1024
    with pytest.warns(UserWarning, match=r"960 pixels.*--max-long-edge 1024"):
        BagelDataset(row, transform=transform, vit_transform=VIT)
