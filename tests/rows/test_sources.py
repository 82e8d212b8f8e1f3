"""Where data lives: packed files, workbooks, folders, several files and data sets."""

import gzip
import json
import re
import zipfile
from decimal import Decimal
from pathlib import Path
from unittest.mock import patch

import pytest
from conftest import assistant, pretrain, user, write_jsonl

from data_loader import LoaderSettings
from evaluate import evaluate_models
from sentiment_experiment import SentimentSettings
from sft_train import train_sft
from support.checkpoint.run_file import read_run
from support.cli import run_script
from support.data.loading import load_data, stored_keys
from support.errors import UserError
from support.rows.reading import read_data_file, read_prompts
from support.rows.records import ask
from support.settings import DataSettings


def rows(name, size=2):
    return [{"question": f"{name} {n}?", "answer": f"{name} {n}"} for n in range(size)]


def parse(settings, words):
    """The settings that a script gets from this command line."""
    parsed = []
    with patch("sys.argv", ["script.py", *words.split()]):
        run_script(parsed.append, settings, None)
    return parsed[0]


def replies(source, **options):
    return [record.reply for record in read_data_file(source, DataSettings(**options)).records]


def save(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pyarrow = pytest.importorskip("pyarrow")
        pytest.importorskip("pyarrow.parquet").write_table(pyarrow.Table.from_pylist(content), path)
    elif path.suffix == ".xlsx":
        workbook(path, Sheet=[list(content[0]), *(list(row.values()) for row in content)])
    elif path.suffix == ".gz":
        path.write_bytes(gzip.compress(write_jsonl(path, content).read_bytes()))
    else:
        write_jsonl(path, content)
    return path


def workbook(path, **sheets):
    book = pytest.importorskip("openpyxl").Workbook()
    book.remove(book.active)
    for name, lines in sheets.items():
        sheet = book.create_sheet(name)
        for line in lines:
            sheet.append(line)
    book.save(path)
    return path


PACKED = ["d.jsonl.gz", "d.parquet", "d.xlsx"]


@pytest.mark.parametrize("name", PACKED)
def test_a_packed_file_gives_its_rows_and_keeps_its_fingerprint_when_saved_again(name):
    first = read_data_file(save(name, rows("a")))
    assert [(r.prompt, r.reply) for r in first.records] == [
        (ask(f"a {n}?"), f"a {n}") for n in (0, 1)
    ]
    assert read_data_file(save(name, rows("a"))).fingerprint == first.fingerprint
    assert read_data_file(save(name, rows("b"))).fingerprint != first.fingerprint


@pytest.mark.parametrize("name", PACKED)
def test_the_size_limit_applies_after_unpacking(name, monkeypatch):
    path = save(name, [{"question": "a" * 30_000, "answer": "b"}] * 100)
    monkeypatch.setattr("support.rows.files.MAX_FILE_BYTES", 1_000_000)
    assert path.stat().st_size < 100_000
    with pytest.raises(UserError, match="over the limit"):
        read_data_file(path)


@pytest.mark.parametrize("name", PACKED)
def test_a_damaged_file_or_a_bad_row_in_it_is_named(name):
    path = save(name, [*rows("a"), {"question": "Why?", "answer": None}])
    with pytest.raises(UserError, match=rf'{name}, (line 3|row [34]): "answer"'):
        read_data_file(path)
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(UserError, match="Save it again"):
        read_data_file(path)


@pytest.mark.parametrize(("name", "package"), [("d.parquet", "pyarrow"), ("d.xlsx", "openpyxl")])
def test_a_missing_extra_gets_the_command_that_installs_it(name, package, monkeypatch):
    Path(name).write_bytes(b"PK")
    monkeypatch.setattr("support.settings.find_spec", lambda _: None)
    with pytest.raises(UserError, match=f"pip install {package}"):
        read_data_file(name)


def test_parquet_turns_keep_their_switches():
    chat = [user("Q", weight=None), assistant("No.", weight=0), user("Q"), assistant("Yes.")]
    [record] = read_data_file(save("d.parquet", [{"messages": chat}])).records
    assert ([turn.muted for turn in record.prompt], record.reply) == ([False, True, False], "Yes.")


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (("timestamp", "us"), 2**62),
        (("timestamp", "us", "Nowhere/Town"), 1),
        (("time64", "ns"), 1),
        (("time64", "us"), 2**62),
        (("duration", "s"), 2**62),
    ],
)
def test_a_parquet_time_that_python_cannot_hold_spoils_no_row_that_leaves_it_unused(kind, value):
    pyarrow, parquet = map(pytest.importorskip, ("pyarrow", "pyarrow.parquet"))
    times = pyarrow.array([None, value], getattr(pyarrow, kind[0])(*kind[1:]))
    parquet.write_table(
        pyarrow.Table.from_pylist(rows("a")).append_column("at", times), "d.parquet"
    )
    assert replies("d.parquet") == ["a 0", "a 1"]
    if value > 1:
        with pytest.raises(UserError, match=r"row 2: .*Store it as text"):
            replies("d.parquet", response_column="at")


def test_bad_rows_are_blamed_on_the_file_that_has_them():
    paths = save("a.jsonl", rows("a")), save("b.jsonl", [{"question": "Q", "answer": ""}] * 2)
    with pytest.raises(UserError, match=r"^b\.jsonl has 2 bad rows"):
        read_data_file(paths)


def test_no_sheet_of_rows_is_left_out_on_a_guess():
    header = ["question", "answer"]
    path = workbook("d.xlsx", May=[header, ["A?", "a"]], June=[header, ["B?", "b"]])
    with pytest.raises(UserError, match="several names") as error:
        read_data_file(path)
    assert replies(re.findall('"(.*?)"', str(error.value))) == ["a", "b"]


def test_a_workbook_is_read_below_its_title_and_by_sheet():
    lines = [["Support answers"], [], ["Question", "Answer"], ["How many?", 3], ["Half?", 0.5]]
    path = workbook(
        "d.xlsx", Cover=[["Made in May"]], Rows=lines, Test=[lines[2], ["Other?", "Yes"]]
    )
    assert replies(path) == ["3", "0.5"]
    advice = re.search(r'give it as "(.*)"', " ".join(read_data_file(path).notes))[1]
    assert replies(advice) == ["Yes"]


@pytest.mark.parametrize(
    "names",
    [
        ("train-00000-of-00002.parquet", "train-00001-of-00002.parquet", "test-00000.parquet"),
        ("train/0.jsonl", "train/1.jsonl.gz", "test/0.jsonl"),
        ("part0.jsonl", "part1.jsonl", "my_Test_set.jsonl"),
    ],
)
def test_a_folders_test_split_is_read_only_by_name(names):
    for name, content in zip(names, "abc", strict=True):
        save(f"folder/{name}", rows(content, 1))
    assert replies("folder") == ["a 0", "b 0"]
    assert names[2] in read_data_file("folder").notes[0]
    assert replies("folder:test") == ["c 0"]


def test_a_folder_with_only_a_test_split_is_refused_and_the_advice_works():
    save("folder/test.jsonl", rows("a", 1))
    with pytest.raises(UserError, match='no split "train"') as error:
        replies("folder")
    assert replies(re.search(r'as in "(.*)"', str(error.value))[1]) == ["a 0"]


@pytest.mark.parametrize(
    "words",
    ["--data a --data b", "--data a b --row 1", "--data=a --row 1 --data b", "--config c.yaml"],
)
def test_every_data_flag_counts(words):
    Path("c.yaml").write_text("data: [a, b]")
    assert parse(LoaderSettings, words).data == (Path("a"), Path("b"))


def test_a_flag_replaces_all_of_a_config_files_data():
    Path("c.yaml").write_text("data: [a, b]")
    assert parse(LoaderSettings, "--config c.yaml --data c").data == (Path("c"),)


def test_a_script_that_reads_one_file_refuses_two():
    with pytest.raises(SystemExit, match="--data takes one name"):
        parse(SentimentSettings, "--data a --data b")


def test_a_second_validation_file_is_refused():
    with pytest.raises(SystemExit, match="takes one name"):
        parse(LoaderSettings, "--val-data a --val-data=b")


def test_later_steps_remember_several_files(tiny):
    files = [save("a.jsonl", rows("a", 20)), save("b.jsonl.gz", rows("b", 20))]
    train_sft(files, "out", model=tiny, max_steps=1, val_fraction=0.3)
    data = load_data(DataSettings(), "out")
    assert len(data.train + data.held_out) == 40
    assert sorted(stored_keys(data.held_out)) == read_run("out").held_out
    assert evaluate_models(models=["out"], max_new_tokens=2)["rows"] == len(data.held_out)


def test_pretraining_reads_a_folder_of_texts_once_and_in_order(story):
    Path("folder").mkdir()
    for name in "ab":
        Path(f"folder/{name}.txt").write_text(story.read_text())
    pretrain("folder", val_fraction=0)
    [tokens] = Path("out.tokens").glob("*.bin")
    assert tokens.stat().st_size == 2 * (len(story.read_text()) + 1)  # a byte a token, and an end


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    library = pytest.importorskip("datasets")
    monkeypatch.setattr(library.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(library.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return library


def with_card(first, second):
    save("set/one.jsonl", first)
    save("set/two.jsonl", second)
    splits = [{"split": "train", "path": "one.jsonl"}, {"split": "test", "path": "two.jsonl"}]
    configs = json.dumps([{"config_name": "main", "data_files": splits}])
    Path("set/README.md").write_text(f"---\nconfigs: {configs}\n---\n")


def test_a_data_set_is_read_by_its_card(datasets):
    with_card(rows("a", 1), rows("b", 1))
    assert replies("set") == ["a 0"]
    assert replies("set:test") == replies("set:main:test") == ["b 0"]
    with pytest.raises(UserError, match='split "other"'):
        replies("set:other")


def test_a_data_set_with_turns_of_several_shapes_gives_their_text(datasets):
    mixed = [{"messages": [user("Q"), assistant(content)]} for content in ("A", [{"text": "B"}])]
    with_card(mixed, mixed)
    assert replies("set") == ["A", "B"]


def test_a_saved_data_set_is_read_by_split(datasets):
    splits = {name: datasets.Dataset.from_list(rows(name, 1)) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk("set")
    assert (replies("set"), replies("set:test")) == (["train 0"], ["test 0"])


TYPED = ["02134", "None", "N/A", "1.50", "true", "2024-01-05", "7"]


def with_files(train, **options):
    config = {"config_name": "main", "data_files": [{"split": "train", "path": train}], **options}
    Path("set").mkdir(exist_ok=True)
    Path("set/README.md").write_text(f"---\nconfigs: {json.dumps([config])}\n---\n")
    return Path("set", train)


@pytest.mark.parametrize("answers", [TYPED[:3], TYPED[3:4], TYPED[5:6], TYPED])
@pytest.mark.parametrize("name", ["d.csv", "d.tsv", "d.csv.gz", "d.zip", "d.jsonl", "d.json"])
def test_text_in_a_data_sets_files_stays_text(datasets, name, answers):
    content, path = [{"question": "Q", "answer": each} for each in answers], with_files(name)
    table = "".join(f"{q},{a}\n" for q, a in [content[0], *map(dict.values, content)])
    if name == "d.zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("d.csv", table)
    elif name == "d.csv.gz":
        path.write_bytes(gzip.compress(table.encode()))
    else:
        lines = "\n".join(map(json.dumps, content))
        texts = {".csv": table, ".tsv": table.replace(",", "\t"), ".json": json.dumps(content)}
        path.write_text(texts.get(path.suffix, lines))
    assert replies("set") == answers


def test_what_a_card_says_about_its_files_is_obeyed(datasets):
    with_files("d.csv", sep="|", column_names=["question", "answer"]).write_text("Q|02134\nQ|NA\n")
    assert replies("set") == ["02134", "NA"]
    with_files("d.json", field="b").write_text(json.dumps({"a": rows("a"), "b": rows("b", 1)}))
    assert replies("set") == ["b 0"]
    with_files("d.txt").write_text("007\nNone\n")
    assert replies("set") == ["007", "None"]


@pytest.mark.parametrize("name", ["saved", "d.parquet", "set"])
def test_a_class_is_learned_by_its_name(datasets, name):
    kind = datasets.ClassLabel(names=["ham", "spam"])
    features = {"question": datasets.Value("string"), "label": kind, "tags": datasets.List(kind)}
    content = [{"question": "Q", "label": n, "tags": [1, 0]} for n in (1, 0, -1)]
    data = datasets.Dataset.from_list(content, datasets.Features(features))
    data.save_to_disk("saved")
    data.to_parquet("d.parquet")
    write_jsonl(with_files("d.jsonl"), content)  # only its card has the names
    card = Path("set/README.md")
    about = json.dumps({"config_name": "main", "features": data.features._to_yaml_list()})
    card.write_text(card.read_text().replace("---\n", f"---\ndataset_info: {about}\n", 1))
    file = read_data_file(name, DataSettings(response_column="label", skip_bad_rows=True))
    assert ([record.reply for record in file.records], len(file.faults)) == (["spam", "ham"], 1)
    assert file.records[0].columns["tags"] == ["spam", "ham"]


@pytest.mark.parametrize(
    ("kind", "values", "learned"),
    [
        ("float64", [3.0, None, 0.1, 1e22], ["3", "0.1", "1e+22"]),
        ("float32", [0.1, 16.0, 2.675], ["0.1", "16", "2.675"]),
        ("float16", [0.1], ["0.1"]),
        ("int64", [2**62 + 1, None], [str(2**62 + 1)]),
        ("decimal", [Decimal("0.00000010")], ["0.00000010"]),
        ("list", [[0.1, 2.0]], ["[0.1, 2]"]),
    ],
)
def test_a_number_in_parquet_has_the_digits_that_it_was_given(kind, values, learned):
    pyarrow = pytest.importorskip("pyarrow")
    kinds = {"decimal": pyarrow.decimal128(9, 8), "list": pyarrow.list_(pyarrow.float32())}
    column = pyarrow.array(values, kinds.get(kind, kind))
    table = pyarrow.table({"question": ["Q"] * len(values), "answer": column})
    pytest.importorskip("pyarrow.parquet").write_table(table, "d.parquet")
    assert replies("d.parquet", skip_bad_rows=True, answer_list="one") == learned


def test_bytes_are_no_answer():
    with pytest.raises(UserError, match="not text"):
        replies(save("d.parquet", [{"question": "Q", "answer": b"abc"}]))


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize("split", ["train[:2]", "train[3:5]", "train[-1:]", "train[:25%]+test"])
def test_a_slice_of_a_split_is_what_the_library_gives(datasets, split, is_saved):
    with_card(rows("a", 10), rows("b", 2))
    location = str(Path("set").resolve())
    datasets.load_dataset(location).save_to_disk("saved")
    wanted = list(datasets.load_dataset(location, split=split)["answer"])
    assert replies(f"saved:{split}" if is_saved else f"set:main:{split}") == wanted


def test_only_the_split_that_is_read_counts_towards_the_limit(datasets, monkeypatch):
    with_card(rows("a", 1000), rows("b", 1))
    splits = [{"name": "train", "num_bytes": 10**6}, {"name": "test", "num_bytes": 20}]
    about = json.dumps({"config_name": "main", "splits": splits, "dataset_size": 10**6 + 20})
    card = Path("set/README.md")
    card.write_text(card.read_text().replace("---\n", f"---\ndataset_info: {about}\n", 1))
    monkeypatch.setattr("support.rows.files.MAX_FILE_BYTES", 10_000)
    assert replies("set:test") == ["b 0"]
    with pytest.raises(UserError, match="over the limit"):
        replies("set")


def test_a_saved_data_set_with_no_splits_has_no_test_split(datasets):
    datasets.Dataset.from_list(rows("a")).save_to_disk("set")
    assert (replies("set"), replies("set:train[:1]")) == (["a 0", "a 1"], ["a 0"])
    with pytest.raises(UserError, match="has no splits"):
        replies("set:test")


def test_a_data_sets_script_is_not_run(datasets):
    with_card(rows("a"), rows("b"))
    Path("set/set.py").write_text(f"open({str(Path('ran').resolve())!r}, 'w')")
    with pytest.raises(UserError, match="does not load"):
        replies("set")
    assert not Path("ran").exists()


def test_a_name_with_an_owner_goes_to_the_hub(datasets, monkeypatch):
    with_card(rows("a", 1), rows("b", 1))
    asked, load = [], datasets.load_dataset_builder

    def from_the_folder(name, config):
        asked.append((name, config))
        return load(str(Path("set").resolve()), config)

    monkeypatch.setattr(datasets, "load_dataset_builder", from_the_folder)
    assert replies("owner/name:main:test") == ["b 0"]
    for mistyped in ("owner/name.jsonl", "set/name", "pandas:train"):
        with pytest.raises(UserError, match="does not exist"):
            replies(mistyped)
    assert asked == [("owner/name", "main")]


@pytest.mark.parametrize(
    ("name", "options", "text"),
    [
        ("d.jsonl", {}, '{"question": "Q", "answer": "02134"}'),
        ("d.csv", {"sep": "|", "column_names": ["question", "answer"]}, "Q|02134\n"),
        ("d.txt", {}, "02134\n"),
    ],
)
def test_a_split_that_was_fetched_is_read_offline(datasets, monkeypatch, name, options, text):
    with_files(name, **options).write_text(text)
    load = datasets.load_dataset_builder

    def online(name, *config, **options):
        return load(str(Path("set").resolve()) if "/" in name else name, *config, **options)

    with monkeypatch.context() as patched:
        patched.setattr(datasets, "load_dataset_builder", online)
        before = read_data_file("owner/name")
    after = read_data_file("owner/name")
    assert (after.fingerprint, after.records[0].reply) == (before.fingerprint, "02134")
    with pytest.raises(UserError, match="does not load from the hub"):
        replies("owner/name:test")


def test_a_part_of_a_splits_files_does_not_pass_for_all_offline(datasets, monkeypatch):
    with_files("*.jsonl")
    save("set/a.jsonl", rows("a"))
    save("set/b.jsonl", rows("b"))
    builder = datasets.load_dataset_builder(str(Path("set").resolve()))
    with monkeypatch.context() as patched:
        patched.setattr(datasets, "load_dataset_builder", lambda *_: builder)
        assert replies("owner/name:train[:1]") == ["a 0"]
    with pytest.raises(UserError, match="does not load from the hub"):
        replies("owner/name")


@pytest.mark.parametrize("name", ["d.jsonl", *PACKED])
def test_prompts_come_with_each_rows_own_fields(name):
    content = [{"Id": str(n), "Question": f"Q{n}", "label": "0"} for n in range(3)]
    assert read_prompts(save(name, content)) == [(row, ask(row["Question"])) for row in content]
