"""Random chains of changes to datasets, beside a plain model of what each should then hold.

Every step goes through the commands. It matches the model, or it is refused with nothing changed,
and then the command that the refusal names is run. `WDS_SEEDS=500` tries more chains.
"""

import json
import os
import random
import re
import shlex
import shutil
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.making import picture
from tests.rewrite import life_model as model
from tests.rewrite.conftest import jsonl
from wds_build.cli import main as wds_build
from wds_build.upload.cli import main as wds_upload
from wds_load import Dataset
from wds_load.inspect.cli import main as wds_inspect

STEPS = 14
FLAGS = ["--model", "builtin", "--keep-column", "level", "--keep-column", "serial"]
# Few enough that twins and shared images are common.
QUESTIONS = 5
IMAGES = 4
# Test fractions and seeds.
RULES = [(0, 0), (0.4, 0), (0.4, 0), (0.4, 1)]


@dataclass
class Known:
    """A dataset's model, the folder of rows that it goes on from, and what has made its samples."""

    held: model.Held
    source: str
    makers: list = field(default_factory=list)


def split_flags(rule):
    return ["--test-fraction", str(rule[0]), "--split-seed", str(rule[1])]


def files_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


class Life:
    def __init__(self, seed, capsys):
        self.random = random.Random(seed)
        # Draws that depend on stored bytes, which must not decide the rest of the chain.
        self.harm = random.Random(seed)
        self.capsys = capsys
        self.names = (f"n{number}" for number in count())
        self.serials = count()
        self.sources = {}
        self.datasets = {}
        self.rows = []
        self.codes = {}
        self.log = []

    # Rows

    def new_rows(self):
        """Some are copies of earlier rows, which may have been taken down since."""
        rows = []
        for _ in range(self.random.randint(1, 4)):
            image = self.random.choice([None, *range(IMAGES)])
            question = f"Q{self.random.randrange(QUESTIONS)}"
            rows.append(model.Row(next(self.serials), question, image, self.random.randrange(3)))
        if self.rows and self.random.random() < 0.6:
            gone = sorted((r for k in self.datasets.values() for r in k.held.excluded), key=repr)
            rows.append(self.random.choice(gone or self.rows))
        self.rows += rows
        return rows

    def new_source(self, files):
        """A folder that never changes, so that whatever was built from it can be repaired."""
        name = next(self.names)
        for file, rows in files.items():
            cells = [vars(row) | {"answer": "A"} for row in rows]
            for each in cells:
                each["image"] = None if each["image"] is None else f"{each['image']}.png"
            jsonl(Path(name, file), cells)
        for seed in range(IMAGES):
            Path(name, f"{seed}.png").write_bytes(picture(32, 32, seed))
        self.sources[name] = files
        return name

    # Running and comparing

    def run(self, *words, command=wds_build):
        """The error's text, or None. A refusal must have changed nothing."""
        self.log.append(shlex.join(words))
        before = files_of(".")
        status = command(list(words))
        error = self.capsys.readouterr().err
        if status == 0:
            return None
        self.log.append(error)
        assert files_of(".") == before
        return error

    def must(self, *words, **options):
        assert self.run(*words, **options) is None

    def named(self, error):
        """The words of the command in a refusal."""
        return shlex.split(re.findall(r"wds-build (.*)", error)[-1])

    def check(self, name, known):
        found = Counter()
        for sample in Dataset(name, split=None):
            columns = sample.columns
            row = next(row for row in self.rows if row.serial == columns["serial"])
            assert [part.text for part in sample.parts if part.text] == [row.question, "A"]
            codes = bytes(sample.record["codes"])
            assert self.codes.setdefault(row.image, codes) == codes
            place = sample.source["file"], sample.source["row"]
            found[model.Item(row, *place, sample.split, columns.get("score"))] += 1
        assert len(set(self.codes.values())) == len(self.codes)
        assert found == Counter(known.held.items)
        self.datasets[name] = known

    def pick(self):
        """A dataset, most often one of the last. Its items are put in their stored order."""
        name = self.random.choice([*self.datasets][-3:] + [*self.datasets][-1:])
        return name, self.stored_order(name)

    def stored_order(self, name):
        items = list(self.datasets[name].held.items)
        ordered = []
        for sample in Dataset(name, split=None):
            columns, source = sample.columns, sample.source
            key = (
                columns["serial"],
                source["file"],
                source["row"],
                columns.get("score"),
                sample.split,
            )
            places = [(i.row.serial, i.file, i.number, i.score, i.split) for i in items]
            ordered.append(replace(items.pop(places.index(key))))
        return replace(self.datasets[name], held=replace(self.datasets[name].held, items=ordered))

    def rewrite(self, name, known, change, *flags):
        new = next(self.names)
        error = self.run(name, new, *flags)
        try:
            held = change(known.held)
        except model.Refused:
            assert re.search("every sample is left out|of no sample of SOURCE", error)
        else:
            assert error is None
            self.check(new, Known(held, known.source, [[name, "OUT", *flags]]))

    # The steps

    def build(self):
        names = self.random.choice([["train.jsonl"], ["train.jsonl", "test.jsonl"]])
        source = self.new_source({name: self.new_rows() for name in names})
        name = next(self.names)
        self.build_from(source, name, self.random.choice(RULES))

    def build_from(self, source, name, rule):
        flags = [*FLAGS, *split_flags(rule)]
        self.must(source, name, *flags)
        held = model.built(self.sources[source], rule)
        self.check(name, Known(held, source, [[source, "OUT", *flags]]))

    def merge_instead(self, error, name, known, added, source):
        """Run the merge that a refused append names."""
        new = next(self.names)
        words = [{"ADDED": added, "NEW": new}.get(word, word) for word in self.named(error)]
        self.must(*words)
        held = model.merged_in_place_of_append(known.held, self.stored_order(added).held)
        self.check(new, Known(held, source, [[name, added, "OUT"]]))

    def append(self):
        """To a copy, so that what was made from the dataset can still be repaired from it."""
        old, known = self.pick()
        name = next(self.names)
        shutil.copytree(old, name)
        files = dict(self.sources[known.source])
        if self.random.random() < 0.8:
            files[f"{self.random.choice(['train', 'train', 'test'])}-{name[1:]}.jsonl"] = (
                self.new_rows()
            )
        source = self.new_source(files)
        error = self.run(source, name, "--append")
        try:
            held = model.appended(known.held, files)
        except model.Refused:
            assert "ADDED" in error
            self.build_from(source, added := next(self.names), known.held.rule)
            self.merge_instead(error, name, known, added, source)
        else:
            assert error is None
            makers = [*known.makers, [source, "OUT"]]
            self.check(name, Known(held, source, makers))

    def append_dataset(self):
        old, known = self.pick()
        self.build()
        added, name = [*self.datasets][-1], next(self.names)
        more = self.stored_order(added).held
        shutil.copytree(old, name)
        error = self.run(added, name, "--append")
        if error and "Add --new-ids" in error:
            error = self.run(added, name, "--append", "--new-ids")
        try:
            held = model.appended_dataset(known.held, more)
        except model.Refused:
            self.merge_instead(error, name, known, added, known.source)
        else:
            assert error is None
            self.check(name, Known(held, known.source, [*known.makers, [added, "OUT"]]))

    def mend(self):
        """Edit, delete and move rows, be refused, and do as the refusal says."""
        name, known = self.pick()
        files = dict(self.sources[known.source])
        rows = [*files["train.jsonl"][1:], *self.new_rows()]
        self.random.shuffle(rows)
        files["train.jsonl"] = rows
        source = self.new_source(files)
        rule = known.held.rule
        flags = self.random.choice([[], [*FLAGS, *split_flags(rule)]])
        error = self.run(source, name, *flags, "--append")
        assert "train.jsonl has changed" in error
        new = next(self.names)
        words = [new if word == "NEW" else word for word in self.named(error)]
        error = self.run(*words)
        if len(known.held.splits) > 1 and not flags:
            assert "to split it anew, give that flag too" in error
            error = self.run(*words, *split_flags(rule))
        try:
            held = model.mended(known.held, files, rule)
        except model.Refused:
            assert "every row is left out" in error
        else:
            assert error is None
            self.check(new, Known(held, source, [[source, "OUT"]]))

    def exclude(self):
        """By a plain id of this dataset, or by a bound id from any that has had the row."""
        name, known = self.pick()
        number = self.random.randrange(len(known.held.items))
        gone = known.held.items[number]
        names = [Dataset(name, split=None)[number].sample_id]
        if [item.row for item in known.held.items].count(gone.row) == 1:
            everywhere = Dataset([*self.datasets], split=None)
            names += [s.bound_id for s in everywhere if s.columns["serial"] == gone.row.serial]
        file = Path(f"{next(self.names)}.json")
        file.write_text(json.dumps([self.random.choice(names)]))
        error = self.run(name, "trial", "--exclude", str(file), "--dry-run")
        if offered := re.findall(r"has it now is (\S+)", error or ""):
            file.write_text(json.dumps(offered))
        self.rewrite(name, known, lambda held: model.excluded(held, gone), "--exclude", str(file))

    def join(self):
        """Scores for some rows of any dataset, by their bound ids."""
        name, known = self.pick()
        scored = Dataset(self.random.choice([name, self.pick()[0]]), split=None)
        ids = {s.columns["serial"]: s.bound_id for s in scored if self.random.random() < 0.7}
        if not ids:
            return
        scores = {row: self.random.randrange(99) for row in self.rows if row.serial in ids}
        table = [{"bound_id": ids[row.serial], "score": score} for row, score in scores.items()]
        pq.write_table(pa.Table.from_pylist(table), file := f"{next(self.names)}.parquet")
        self.rewrite(name, known, lambda held: model.joined(held, scores), "--join", file)

    def where(self):
        level = self.random.choice([1, 1, 2])
        flags = ["--where", f"level>={level}"]
        self.rewrite(*self.pick(), lambda held: model.filtered(held, level), *flags)

    def split_anew(self):
        rule = self.random.choice(RULES)
        self.rewrite(*self.pick(), lambda held: model.split_anew(held, rule), *split_flags(rule))

    def dedupe(self):
        self.rewrite(*self.pick(), model.deduped, "--dedupe")

    def merge(self):
        names = [self.pick()[0], self.random.choice([*self.datasets])]
        parts = [self.stored_order(name) for name in names]
        new = next(self.names)
        held = model.merged([part.held for part in parts])
        if error := self.run(*names, new):
            if not held.items:
                assert "every sample is left out" in error
                return
            assert "Add --new-ids" in error
            self.must(*names, new, "--new-ids")
        self.check(new, Known(held, parts[0].source, [[*names, "OUT"]]))
        for part in parts:
            self.must(part.source, new, "--verify")

    def repair(self):
        """Damage a file. Other datasets repair it rightly or not at all, and its makers do."""
        name, known = self.pick()
        sound = files_of(name)
        # The others are not part of the dataset, or are the tables of an earlier append's manifest.
        manifest = Path(name, "dataset.json").read_text()
        named = sorted(path for path in sound if str(path.relative_to(name)) in manifest)
        path = self.harm.choice(named + [each for each in named if each.suffix == ".tar"])
        data = bytearray(sound[path])
        data[self.harm.randrange(len(data))] ^= 1
        path.write_bytes(data)
        assert self.run("verify", name, command=wds_inspect) is not None
        others = [other for other in self.datasets if other != name]
        strangers = [[self.random.choice(others), "OUT"]] if others else []
        for maker in [*strangers, *known.makers]:
            if not self.run(*[name if word == "OUT" else word for word in maker], "--repair"):
                break
        assert files_of(name) == sound

    def upload(self):
        name, known = self.pick()
        self.must(name, "bucket", "--replace", command=wds_upload)
        shards = {path.name for path in Path(name).rglob("*.tar")}
        assert {path.name for path in Path("bucket").rglob("*.tar")} == shards
        copy = next(self.names)
        shutil.copytree("bucket", copy)
        self.must("verify", copy, command=wds_inspect)
        self.check(copy, known)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("WDS_SEEDS", 8))))
def test_a_chain_of_changes_gives_the_models_samples(seed, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    # Files this small often share most of their rows by chance, and would be taken for copies.
    monkeypatch.setattr("wds_build.readers.copies._suspects", lambda files, contents: [])
    life = Life(seed, capsys)
    steps = [life.build, life.append, life.append, life.mend, life.exclude, life.exclude, life.join]
    steps += [life.where, life.dedupe, life.merge, life.merge, life.repair, life.upload]
    steps += [life.append_dataset, life.repair, life.split_anew]
    try:
        for step in [life.build, life.build, *life.random.choices(steps, k=STEPS)]:
            step()
    finally:
        print("\n".join(life.log))
