"""Well-known sets build with no flag. The rows are made up, in each set's own columns.

A shape follows the set's card or a public loader, unless its comment says `unchecked`: then it
could be compared with neither. PixMo's URLs, which need `--allow-urls`, are paths here.
"""

import json
import re
from dataclasses import dataclass

import pytest

from tests.making import build, cell, picture, write_parquet
from tests.sources.reading import assert_bad, read_one, said, spelt, write_jsonl
from wds_build import ToolCall
from wds_load import Dataset

#: Told apart by their widths, of one to three positions.
FILES = {f"{n}.png": picture(32 * n, 32, n) for n in (1, 2, 3)}
ONE, TWO, THREE = map(cell, FILES.values())
PROSE = "This sentence only comments on the row, at some length."
Q = "What is on the mat?"


@dataclass
class Published:
    """`text` has `role: words` for each turn, `@n` for image n, and `{}` round what has loss."""

    file: str
    row: dict
    text: str
    split: str = "train"
    captions: tuple = ()
    rejected: str = ""


def shared(*contents):
    return [{"from": ("human", "gpt")[n % 2], "value": c} for n, c in enumerate(contents)]


def votes(*answers, **more):
    return [
        {"answer": each, "answer_confidence": "yes", "answer_id": n} | more
        for n, each in enumerate(answers)
    ]


def hh(last):
    return f"\n\nHuman: Hi\n\nAssistant: Hello.\n\nHuman: Tea?\n\nAssistant: {last}"


CAT = f"user: @1{Q} assistant: {{cat}}"
TWO_ROUNDS = f"user: @1{Q} assistant: {{A cat.}} user: Asleep? assistant: {{Yes.}}"
EDIT = "user: @1Add a hat. assistant: {<image_gen> generate image 1 2@2}"
TIDE = {"name": "tide", "description": "The tide at a port", "parameters": {"type": "object"}}
HERMES_SYSTEM = f"Call these:\n<tools>\n{[{'type': 'function', 'function': TIDE}]}\n</tools>"
HERMES_CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Cork"}}\n</tool_call>'
HERMES_RESULT = '<tool_response>\n{"name": "tide", "content": "low"}\n</tool_response>'
GLAIVE_SYSTEM = f"You have these functions -\n{json.dumps(TIDE, indent=4)}\n"
GLAIVE_CALL = """<functioncall> {"name": "tide", "arguments": '{"port": "Cork"}'}"""
TRIVIA = {
    "question": Q,
    "question_id": "tc_1",
    "question_source": "http://example.org/",
    "entity_pages": {"title": ["Mat"], "wiki_context": [PROSE]},
    "search_results": {"rank": [0], "search_context": [PROSE]},
}

# fmt: off
SETS = {
    "ScienceQA": Published("data/train-0.parquet", {
        "image": ONE, "question": "Which is wet?", "choices": ["sand", "rain"], "answer": 1,
        "hint": "Look at the sky.", "task": "closed choice", "grade": "grade2",
        "subject": "natural science", "topic": "physics", "category": "Materials",
        "skill": "Compare the properties of two given objects", "lecture": PROSE, "solution": PROSE,
    }, "user: @1Which is wet?\nLook at the sky.\nA. sand\nB. rain assistant: {B}"),
    "DocVQA": Published("data/validation-0.parquet", {
        "questionId": 7, "question": Q, "question_types": ["layout"], "image": ONE, "docId": 3,
        "ucsf_document_id": "xnbl0037", "ucsf_document_page_no": "1", "answers": ["cat", "Cat"],
    }, CAT, "validation"),
    "DocVQA, with no answers": Published("data/test-0.parquet", {
        "questionId": 8, "question": Q, "image": ONE, "docId": 4, "answers": None,
    }, f"user: @1{Q} assistant:", "test"),
    "AI2D": Published("data/test-0.parquet", {
        "question": "Which is first?", "options": ["egg", "larva", "fly"], "answer": "1",
        "image": ONE,
    }, "user: @1Which is first?\nA. egg\nB. larva\nC. fly assistant: {B}", "test"),
    "A-OKVQA": Published("data/train-0.parquet", {  # `rationales` is unchecked
        "image": ONE, "question_id": "x1", "question": Q, "choices": ["dog", "cat"],
        "correct_choice_idx": 1, "direct_answers": "['cat', 'kitten']",
        "difficult_direct_answer": False, "rationales": [PROSE],
    }, f"user: @1{Q}\nA. dog\nB. cat assistant: {{B}}"),
    "MMBench": Published("en/dev-0.parquet", {
        "index": 1, "question": Q, "hint": "It purrs a lot.", "A": "dog", "B": "cat", "C": None,
        "answer": "B", "category": "attribute_recognition", "image": ONE, "source": "scienceqa",
    }, f"user: @1{Q}\nIt purrs a lot.\nA. dog\nB. cat assistant: {{B}}", "validation"),
    "MMMU": Published("Art/validation-0.parquet", {
        "id": "validation_Art_1", "question": "Is <image 1> older? Look at <image 1> again.",
        "options": "['Yes', '<image 2>']", "explanation": f"See <image 3>. {PROSE}",
        "image_1": ONE, "image_2": TWO, "image_3": THREE, "image_4": None,
        "img_type": "['Paintings']", "answer": "A", "topic_difficulty": "Easy",
        "question_type": "multiple-choice", "subfield": "Fine Arts",
    }, "user: Is @1 older? Look at <image 1> again.\nA. Yes\nB. @2 assistant: {A}", "validation"),
    "MathVista": Published("data/testmini-0.parquet", {
        "pid": "1", "question": "How heavy?", "image": "images/1.jpg", "decoded_image": ONE,
        "choices": None, "unit": "g", "precision": None, "answer": "1000",
        "question_type": "free_form", "answer_type": "integer",
        "metadata": {"context": "a natural image", "skills": ["numeric commonsense"]},
        "query": f"Hint: {PROSE}\nQuestion: How heavy? (Unit: g)",
    }, "user: @1How heavy?\nUnit: g assistant: {1000}", "test"),
    "ChartQA": Published("data/val-0.parquet", {
        "image": ONE, "query": Q, "label": ["cat"], "human_or_machine": 0,
    }, CAT, "validation"),
    "TextVQA": Published("data/train-0.parquet", {
        "image_id": "0a1", "question_id": 1, "question": Q, "question_tokens": Q.split(),
        "image": ONE, "image_width": 32, "image_height": 32,
        "flickr_original_url": "https://example.org/a.jpg",
        "flickr_300k_url": "https://example.org/b.jpg", "answers": ["dog", "cat", "cat"],
        "image_classes": ["Cat"], "set_name": "train", "ocr_tokens": ["WELCOME", "HOME"],
    }, CAT),
    "VQAv2": Published("data/validation-0.parquet", {
        "question_type": "what is on the", "multiple_choice_answer": "cat",
        "answers": votes("dog", "cat", "cat"), "image_id": 9, "answer_type": "other",
        "question_id": 9000, "question": Q, "image": ONE,
    }, CAT, "validation"),
    "OK-VQA": Published("data/train-0.parquet", {
        "image": ONE, "question_type": "Plants and Animals", "confidence": 3, "image_id": 9,
        "answers": votes("dog", "cat", "cat", raw_answer="a pet"), "answer_type": "other",
        "question_id": 95, "question": Q,
    }, CAT),
    "GQA": Published("train_balanced.jsonl", {  # `semantic` and those after it are unchecked
        "id": "02", "imageId": "n17", "question": Q, "answer": "cat",
        "fullAnswer": "A cat is on the mat.", "isBalanced": True,
        "semantic": [{"operation": "relate", "argument": "_,on,s (12)", "dependencies": [0]}],
        "semanticStr": "select: mat (11)->relate: _,on,s (12) [0]->query: name [1]",
        "types": {"structural": "query"},
    }, CAT),
    "RLAIF-V": Published("RLAIF-V-Dataset_000.parquet", {
        "ds_name": "RLAIF-V", "image": ONE, "question": Q, "chosen": "cat", "rejected": "dog",
        "origin_dataset": "OK-VQA", "idx": "4", "image_path": "coco2017/train2017/4.jpg",
        "origin_split": '{"model": "OmniLMM-12B", "type": "question_answering"}',
    }, CAT, rejected=f"user: @1{Q} assistant: {{dog}}"),
    "LLaVA-OneVision": Published("ai2d/train-0.parquet", {
        "id": "7.png", "image": ONE, "data_source": "ai2d(cauldron,llava_format)",
        "conversations": shared(f"<image>\n{Q}", "cat"),
    }, f"user: @1\n{Q} assistant: {{cat}}"),
    "LLaVA-Instruct": Published("llava_instruct_150k.jsonl", {
        "id": "1", "image": "1.png",
        "conversations": shared(f"{Q}\n<image>", "A cat.", "Asleep?", "Yes."),
    }, f"user: {Q}\n@1 assistant: {{A cat.}} user: Asleep? assistant: {{Yes.}}"),
    "PixMo-Cap": Published("data/train-0.parquet", {
        "image_url": "1.png", "caption": "A cat.", "transcripts": [PROSE],
    }, "user: @1 assistant: {A cat.}", captions=("A cat.",)),
    "PixMo-CapQA": Published("data/train-0.parquet", {
        "image_url": "1.png", "question": f"[USER]{Q}[ASSISTANT]A cat.[USER]Asleep?[ASSISTANT]",
        "answer": "Yes.", "messages": [Q, "A cat.", "Asleep?", "Yes."],
    }, TWO_ROUNDS),
    "PixMo-AskModelAnything": Published("data/train-0.parquet", {
        "image_url": "1.png", "image_sha256": "ab" * 32, "question": Q, "answer": "cat",
    }, CAT),
    "PixMo-Docs": Published("charts/train-0.parquet", {
        "image": ONE, "image_id": "c-1",
        "questions": {"question": [Q, "Asleep?"], "answer": ["A cat.", "Yes."]},
    }, TWO_ROUNDS),
    "CoSyn": Published("chart/train-0.parquet", {  # unchecked
        "id": "c-1", "image": ONE, "metadata": {"persona": PROSE}, "data": "a,b\n1, 2",
        "qa_pairs": {"question": [Q], "explanation": [PROSE], "answer": ["cat"]},
        "code": "import plots\nplots.draw()",
    }, CAT),
    "OCR-VQA": Published("data/train-0.parquet", {  # unchecked
        "image": ONE, "image_id": "1", "questions": [Q, "Asleep?"], "answers": ["A cat.", "Yes."],
        "title": "The Cat That Sat on the Mat All Day", "genre": "Pets",
    }, TWO_ROUNDS),
    "FineVision": Published("vqav2/train-0.parquet", {
        "images": [ONE], "source": "vqav2", "relevance_ratings": [5, 4], "relevance_min": 4,
        "texts": [{"user": Q, "assistant": "A cat."}, {"user": "Asleep?", "assistant": "Yes."}],
        "image_correspondence_ratings": [5, 5], "image_correspondence_min": 5,
    }, TWO_ROUNDS),
    "The Cauldron": Published("nlvr2/train-0.parquet", {
        "images": [ONE, TWO], "texts": [{"user": "Alike?", "assistant": "No.", "source": "NLVR2"}],
    }, "user: @1@2Alike? assistant: {No.}"),
    "COCO, by Karpathy": Published("data/train-0.parquet", {
        "filepath": "train2014", "sentids": [1, 2], "filename": "1.png", "imgid": 0, "cocoid": 9,
        "sentences": ["A cat.", "A pet."], "url": "https://example.org/1.jpg",
    }, "user: @1 assistant: {A cat.}", captions=("A cat.", "A pet.")),
    "COCO, as questions": Published("data/val-0.parquet", {
        "question_id": "9.jpg", "image": ONE, "question": Q, "answer": ["cat", "A pet."], "id": 9,
        "license": 3, "file_name": "9.jpg", "coco_url": "https://example.org/9.jpg",
    }, CAT, "validation"),
    "Flickr30k": Published("data/test-0.parquet", {
        "image": ONE, "caption": ["A cat.", "A pet."], "sentids": ["0", "1"], "img_id": "0",
        "filename": "1000.jpg",
    }, "user: @1 assistant: {A cat.}", "test", ("A cat.", "A pet.")),
    "Flickr8k": Published("data/train-0.parquet", {
        "image": ONE, "caption_0": "A cat.", "caption_1": "A pet.",
    }, "user: @1 assistant: {A cat.}", captions=("A cat.", "A pet.")),
    "InstructPix2Pix": Published("data/train-0.parquet", {  # the two prompts are unchecked
        "original_prompt": PROSE, "original_image": ONE, "edit_prompt": "Add a hat.",
        "edited_prompt": PROSE, "edited_image": TWO,
    }, EDIT, captions=("Add a hat.",)),
    "MagicBrush": Published("data/dev-0.parquet", {  # `mask_img` is unchecked
        "img_id": "9", "turn_index": 1, "source_img": ONE, "mask_img": THREE,
        "instruction": "Add a hat.", "target_img": TWO,
    }, EDIT, "validation", ("Add a hat.",)),
    "OmniEdit": Published("data/train-0.parquet", {
        "omni_edit_id": "task_1", "task": "addition", "src_img": ONE, "edited_img": TWO,
        "edited_prompt_list": ["Add a hat.", "Put a hat on."], "width": 32, "height": 32,
        "sc_score_1": 9, "sc_reasoning": PROSE, "pq_score": 8, "pq_reasoning": PROSE,
    }, EDIT, captions=("Add a hat.", "Put a hat on.")),
    "UltraEdit": Published("data/RegionBase-0.parquet", {
        "source_image": ONE, "edited_image": TWO, "mask_image": THREE, "edit_prompt": "Add a hat.",
        "source_caption": PROSE, "target_caption": PROSE, "clip_sim_dir": 0.3, "ssim": 0.8,
    }, EDIT, captions=("Add a hat.",)),
    "HQ-Edit": Published("data/train-0.parquet", {  # unchecked
        "input": PROSE, "input_image": ONE, "edit": "Add a hat.", "inverse_edit": PROSE,
        "output": PROSE, "output_image": TWO,
    }, EDIT, captions=("Add a hat.",)),
    "Alpaca": Published("data/train-0.parquet", {  # `text` is unchecked
        "instruction": "Add.", "input": "1, 2", "output": "3",
        "text": f"{PROSE}\n\n### Instruction:\nAdd.\n\n### Input:\n1, 2\n\n### Response:\n3",
    }, "user: Add.\n1, 2 assistant: {3}"),
    "Dolly": Published("databricks-dolly-15k.jsonl", {
        "instruction": "Who won?", "context": "Ann won.", "response": "Ann", "category": "qa",
    }, "user: Who won?\nAnn won. assistant: {Ann}"),
    "SQuAD": Published("plain_text/validation-0.parquet", {
        "id": "5a", "title": "The_race", "context": "Ann won.", "question": "Who won?",
        "answers": {"text": ["Ann won", "Ann", "Ann"], "answer_start": [0, 0, 0]},
    }, "user: Who won?\nAnn won. assistant: {Ann}", "validation"),
    "BoolQ": Published("data/train-0.parquet", {
        "question": "did ann win", "answer": True, "passage": "Ann won.",
    }, "user: did ann win\nAnn won. assistant: {True}"),
    "GSM8K": Published("main/test-0.parquet", {
        "question": "Two and two?", "answer": "2+2=<<2+2=4>>4\n#### 4",
    }, "user: Two and two? assistant: {2+2=<<2+2=4>>4\n#### 4}", "test"),
    "MMLU": Published("algebra/test-0.parquet", {
        "question": "1 + 1?", "subject": "algebra", "choices": ["1", "2", "3", "4"], "answer": 1,
    }, "user: 1 + 1?\nA. 1\nB. 2\nC. 3\nD. 4 assistant: {B}", "test"),
    "ARC": Published("ARC-Easy/train-0.parquet", {
        "id": "M1", "question": Q, "choices": {"text": ["dog", "cat"], "label": ["1", "2"]},
        "answerKey": "2",
    }, f"user: {Q}\n1. dog\n2. cat assistant: {{2}}"),
    "UltraChat": Published("data/train_sft-0.parquet", {  # unchecked
        "prompt": "how do I use a <video> in HTML?", "prompt_id": "ab",
        "messages": said("How do I use a <video> in HTML?", "Like <video src=a></video>."),
    }, "user: How do I use a <video> in HTML? assistant: {Like <video src=a></video>.}"),
    "UltraFeedback": Published("data/test_prefs-0.parquet", {
        "prompt": Q, "prompt_id": "ab", "chosen": said(Q, "cat"), "rejected": said(Q, "dog"),
        "messages": said(Q, "cat"), "score_chosen": 8.0, "score_rejected": 3.0,
    }, f"user: {Q} assistant: {{cat}}", "test", rejected=f"user: {Q} assistant: {{dog}}"),
    "HH-RLHF": Published("helpful-base/train.jsonl", {
        "chosen": hh("Yes."), "rejected": hh("No."),
    }, "user: Hi assistant: Hello. user: Tea? assistant: {Yes.}",
        rejected="user: Hi assistant: Hello. user: Tea? assistant: {No.}"),
    "OpenOrca": Published("1M-GPT4-Augmented.parquet", {
        "id": "niv.1", "system_prompt": "Be brief.", "question": Q, "response": "cat",
    }, f"system: Be brief. user: {Q} assistant: {{cat}}"),
    # The built-in template has no form for calls, so these two keep their own.
    "Glaive": Published("glaive-function-calling-v2.jsonl", {
        "system": f"SYSTEM: {GLAIVE_SYSTEM}",
        "chat": f"USER: Tide?\n\n\nASSISTANT: {GLAIVE_CALL} <|endoftext|>\n\n\n"
        'FUNCTION RESPONSE: {"tide": "low"}\n\n\nASSISTANT: Low. <|endoftext|>\n\n\n',
    }, f"system: {GLAIVE_SYSTEM} user: Tide? assistant: {{{GLAIVE_CALL}}} "
        'user: {"tide": "low"} assistant: {Low.}'),
    "Hermes": Published("func-calling.jsonl", {
        "id": "85", "category": "IoT and Home Automation", "subcategory": "Tides",
        "task": "Look Up the Tide at a Given Port",
        "tools": json.dumps([{"type": "function", "function": TIDE}]),
        "conversations": [
            {"from": "system", "value": HERMES_SYSTEM}, *shared("Tide?", HERMES_CALL),
            {"from": "tool", "value": HERMES_RESULT}, {"from": "gpt", "value": "Low."},
        ],
    }, f"system: {HERMES_SYSTEM} user: Tide? assistant: {{{HERMES_CALL}}} "
        f"user: {HERMES_RESULT} assistant: {{Low.}}"),
    "OpenAI's pairs": Published("pairs.jsonl", {
        "input": {"messages": said(Q), "tools": [], "parallel_tool_calls": True},
        "preferred_output": said(Q, "cat")[1:], "non_preferred_output": said(Q, "dog")[1:],
    }, f"user: {Q} assistant: {{cat}}", rejected=f"user: {Q} assistant: {{dog}}"),
    "Gemini's tuning files": Published("tuning.jsonl", {
        "systemInstruction": {"role": "user", "parts": [{"text": "Be brief."}]},
        "contents": [
            {"role": "user", "parts": [
                {"fileData": {"mimeType": "image/png", "fileUri": "1.png"}}, {"text": Q}]},
            {"role": "model", "parts": [{"text": "cat"}]},
        ],
    }, f"system: Be brief. {CAT}"),
    "SQuAD 2": Published("train.parquet", {
        "id": "5a", "title": "Mats", "context": "A mat.", "question": "Whose?",
        "answers": {"text": [], "answer_start": []},
    }, "user: Whose?\nA mat. assistant: {unanswerable}"),
    "TriviaQA": Published("rc/train-0.parquet", TRIVIA | {
        "answer": {"aliases": ["The Tabby Cat of the Old Mat", "cat"], "value": "cat", "type": "W"},
    }, f"user: {Q} assistant: {{cat}}"),
    "TriviaQA, with no answers": Published("rc/test-0.parquet", TRIVIA | {
        "answer": {"aliases": [], "normalized_value": "<unk>", "value": "<unk>", "type": ""},
    }, f"user: {Q} assistant:", "test"),
    "NQ-open": Published("nq_open/train-0.parquet", {
        "question": Q, "answer": ["cat", "a tabby"],
    }, f"user: {Q} assistant: {{cat}}"),
    "SciQ": Published("data/train-0.parquet", {
        "question": Q, "distractor3": "a dog", "distractor1": "a hen", "distractor2": "an owl",
        "correct_answer": "cat", "support": "Cats lie on mats.",
    }, f"user: {Q}\nCats lie on mats. assistant: {{cat}}"),
    # The next seven are unchecked.
    "HotpotQA": Published("train.parquet", {
        "id": "5a", "question": "Who?", "answer": "Al", "type": "bridge", "level": "hard",
        "supporting_facts": {"title": ["Al"], "sent_id": [0]},
        "context": {"title": ["Al"], "sentences": [["Al is."]]},
    }, 'user: Who?\n{"title": ["Al"], "sentences": [["Al is."]]} assistant: {Al}'),
    "OpenBookQA": Published("train.parquet", {
        "id": "7", "question_stem": "Wet is", "answerKey": "B",
        "choices": {"text": ["sand", "rain"], "label": ["A", "B"]},
    }, "user: Wet is\nA. sand\nB. rain assistant: {B}"),
    "MedMCQA": Published("train.parquet", {
        "question": "Wet?", "opa": "sand", "opb": "rain", "opc": "ash", "cop": 1, "exp": PROSE,
    }, "user: Wet?\nA. sand\nB. rain\nC. ash assistant: {B}"),
    "Magicoder": Published("data.jsonl", {
        "lang": "python", "raw_index": 3, "seed": PROSE, "problem": "Add.", "solution": "a + b",
    }, "user: Add. assistant: {a + b}"),
    "Medical-o1": Published("data.jsonl", {
        "Question": "Wet?", "Complex_CoT": "Hm.", "Response": "Yes.",
    }, "user: Wet? assistant: {Hm.Yes.}"),
    "Aya": Published("train.parquet", {
        "inputs": "Wet?", "targets": "Yes.", "language": "English",
    }, "user: Wet? assistant: {Yes.}"),
    "Llama-Nemotron": Published("SFT/chat.jsonl", {
        "input": said("Wet?"), "output": "Yes.", "reasoning": "off", "system_prompt": "Be brief.",
    }, "system: Be brief. user: Wet? assistant: {Yes.}"),
    "MiniCPM-V": Published("vl_finetune_data.jsonl", {
        "id": "0", "image": {"<image_00>": "1.png", "<image_01>": "2.png"},
        "conversations": said("<image_01> or <image_00>?", "Both."),
    }, "user: @2 or @1? assistant: {Both.}"),
}
# fmt: on


def shown(sample):
    """A sample of the built-in model as `Published.text` has it, from its ids and labels alone."""
    start, end, image = 257, 258, 259
    text = ""
    has_loss = False
    widths = iter(sample.image_grid_thw[:, 2].tolist())
    learnt = (sample.labels != -100).tolist()
    for token, loss in zip(sample.input_ids.tolist(), learnt, strict=True):
        if loss and not has_loss:
            text += "{"
        has_loss = (has_loss or loss) and token != end
        if token == image:
            text += f"@{next(widths) // 2}"
        elif token == end and loss:
            text += "}"
        elif token < 256:
            assert loss == has_loss
            text += chr(token)
        elif token == start:
            text += "\0"
    return re.sub(r"\n?\0(\w+)\n", r" \1: ", text).strip()


@pytest.mark.parametrize("name", SETS)
def test_a_set_builds_with_no_flag(tmp_path, name):
    published = SETS[name]
    source = tmp_path / "source"
    write = write_parquet if published.file.endswith(".parquet") else write_jsonl
    write(source / published.file, [published.row])
    for file, data in FILES.items():
        if file in repr(published.row):
            (source / published.file).with_name(file).write_bytes(data)
    if name == "GQA":
        (source / "images").mkdir()
        (source / "images/n17.jpg").write_bytes(picture(32, 32, form="JPEG"))

    (sample,) = Dataset(build(source, tmp_path / "out"), split=None)
    texts = [shown(sequence) for sequence in sample.sequences]
    assert texts == list(filter(None, (published.text, published.rejected)))
    assert sample.split == published.split
    assert tuple(part.text for part in sample.parts if part.kind == "caption") == published.captions


def test_xlam_s_answers_are_calls_and_its_parameters_a_schema(tmp_path):
    bare = {"port": {"type": "str", "description": "Its name"}, "type": {"type": "str, optional"}}
    calls = [{"name": "tide", "arguments": {"port": port}} for port in ("Cork", "Brest")]
    tools = [TIDE | {"parameters": bare}, TIDE]
    row = {"id": 0, "query": "Tides?", "answers": json.dumps(calls), "tools": json.dumps(tools)}
    made = read_one(tmp_path, row)
    expected = [ToolCall("tide", {"port": "Cork"}), ToolCall("tide", {"port": "Brest"})]
    assert spelt(made.turns) == [("user", "Tides?"), ("assistant", *expected)]
    schemas = [tool["function"]["parameters"] for tool in made.tools]
    assert schemas == [{"type": "object", "properties": bare}, TIDE["parameters"]]


def test_in_another_set_a_list_may_be_the_parts_of_one_answer(tmp_path):
    row = {"question": "Which two colours?", "answer": ["red", "blue"]}
    assert_bad(read_one(tmp_path, row), "malformed row", "--column answer=")
