import csv
import gzip
import io
import json
import tracemalloc

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmprof_magic import FileError, load, read_prompts
from llmprof_magic.bench.prompts import read_prompt_file

TEXTS = ["Café au lait, s'il vous plaît", 'She said "no"; twice']
TABLE = 'id,Prompt\n1,"Café au lait, s\'il vous plaît"\n2,"She said ""no""; twice"\n'


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_prompts(tmp_path / name, **options)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(tmp_path, encoding, newline):
    (tmp_path / "p.csv").write_bytes(TABLE.replace("\n", newline).encode(encoding))
    prompts, notes = read_prompt_file(tmp_path / "p.csv", None, None, None)
    assert prompts == TEXTS
    assert [note.code for note in notes] == ["encoding_guessed"] * (encoding == "cp1252")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize(
    "text",
    ["Müller", "Perché è così?", "aBcD ÀÉÎ 日本 Привет ☃☃☃☃", "# coding: cp1251 é", "a~{b~} +AGE-"],
)
def test_unicode_is_read_however_short_or_odd_the_text(read, text, encoding):
    assert read("p.txt", f"{text}\n".encode(encoding)) == [text]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Não sei, é uma questão"),
        ("cp1252", "What does £5 buy?"),
        ("cp1252", "What's 5 \N{MULTIPLICATION SIGN} 3?"),
        ("cp1252", "Qual è la città più bella d'Italia?"),
        ("cp1250", "Dlaczego niebo jest niebieskie, proszę?"),
        ("cp1255", "למה השמיים כחולים?"),
        ("cp949", "하늘은 왜 파란가요?"),
        ("cp1251", "Почему небо голубое?"),
        ("cp932", "空はなぜ青いのですか。"),
    ],
)
def test_the_code_pages_of_windows_are_told_apart(read, encoding, text):
    assert read("p.txt", f"{text}\r\n".encode(encoding) * 3) == [text] * 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("shift", range(4))
def test_a_character_may_lie_across_the_end_of_the_first_mib(read, encoding, shift):
    texts = ["a" * (shift + 1), *["😀" * 99] * 3000]
    assert read("p.txt", "\n".join(texts).encode(encoding)) == texts


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", f"\n{TEXTS[0]}\n  \n{TEXTS[1]}"),
        ("p.CSV", f"My prompts, 2nd try\n\n{TABLE},\n\n"),
        ("p.csv", f"Text\n{TABLE}"),
        ("p.csv", f'sep=;\nTitle;;\n;;\n TEXT ;n;\n{TEXTS[0]};1,5;\n"She said ""no""; twice";2;\n'),
        ("p.csv", f"text\n{TEXTS[0]}\n{TEXTS[1]}\n"),
        ("p.tsv", f"id\tinput_text\n1\t{TEXTS[0]}\nid\tinput_text\n2\t{TEXTS[1]}\n"),
        ("p.txt", f"id\tprompt\n1\t{TEXTS[0]}\n2\t{TEXTS[1]}\n"),
        (
            "p.jsonl",
            f'{json.dumps({"Text": TEXTS[0]})}\n\n{{"text": null}}\n{json.dumps(TEXTS[1])}',
        ),
        ("p.json", json.dumps([{"prompt": text} for text in TEXTS], indent=2)),
    ],
)
def test_files_as_people_save_them(read, name, content):
    assert read(name, content) == TEXTS


def lines(*records):
    return "\n".join(map(json.dumps, records))


def turns(role, content, *pairs):
    return [{role: who, content: text} for who, text in pairs]


CHAT = turns("role", "content", ("system", "Be brief"), ("user", " a "), ("assistant", "no"))
SHARED = turns("from", "value", ("gpt", "Hello"), ("human", "a"), ("human", "b"))
ALPACA = [{"instruction": "Add", "input": "1 2", "output": "3"}, {"instruction": "Go", "input": ""}]


@pytest.mark.parametrize(
    ("name", "content", "prompts"),
    [
        ("p.jsonl", lines({"messages": CHAT}, CHAT), [" a ", " a "]),
        ("p.json", json.dumps([{"id": 1, "conversations": SHARED}], indent=1), ["a"]),
        ("p.jsonl", lines({"question_id": 81, "turns": ["a", "b"]}), ["a"]),
        ("p.json", json.dumps(ALPACA), ["Add\n\n1 2", "Go"]),
        ("p.json", json.dumps({"name": "x", "prompts": ["a", "b"]}, indent=1), ["a", "b"]),
        ("p.txt", lines({"prompt": "a"}, {"prompt": "b"}), ["a", "b"]),
        ("p.txt", "a\tb\ntext\nc\td\n", ["a\tb", "text", "c\td"]),
        ("p.csv", 'id,prompt\n1,"Sum up:\nid;text\n1;2"\n2,b\n', ["Sum up:\nid;text\n1;2", "b"]),
    ],
)
def test_datasets_as_people_publish_them(read, name, content, prompts):
    assert read(name, content) == read(f"{name}.gz", gzip.compress(content.encode())) == prompts


def test_a_conversation_keeps_its_system_text_for_the_chat_template(read):
    assert read("p.jsonl", lines({"messages": CHAT}))[0].system == "Be brief"


def arrow_stream(frame, path):
    table = pa.Table.from_pandas(frame)
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table)


WRITERS = {
    "p.csv": pd.DataFrame.to_csv,
    "p.csv.gz": pd.DataFrame.to_csv,
    "p.json": lambda frame, path: frame.to_json(path, orient="records"),
    "p.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "p.parquet": pd.DataFrame.to_parquet,
    "p.feather": lambda frame, path: frame.to_feather(path, compression="uncompressed"),
    "p.arrow": arrow_stream,
    "p.xlsx": pd.DataFrame.to_excel,
}


@pytest.mark.parametrize("name", WRITERS)
def test_what_pandas_wrote_comes_back_though_a_row_looks_like_a_header(tmp_path, name):
    texts = ["Two\nlines", "text", "NA", "007", *TEXTS]
    WRITERS[name](pd.DataFrame({"prompt": texts, "kind": "question"}), tmp_path / name)
    assert read_prompts(tmp_path / name) == texts
    assert read_prompts(tmp_path / name, column="Kind", limit=1) == ["question"]


@pytest.mark.parametrize("name", ["p.parquet", "p.feather", "p.xlsx", "p.csv.gz"])
def test_a_file_that_is_cut_short_is_refused(tmp_path, read, name):
    WRITERS[name](pd.DataFrame({"prompt": TEXTS}), tmp_path / name)
    with pytest.raises(FileError, match=name):
        read(name, (tmp_path / name).read_bytes()[:-20])


@pytest.mark.parametrize(
    ("name", "start", "record"),
    [
        ("p.csv", "id,prompt\n", "1,a\n"),
        ("p.jsonl", "", '{"prompt": "a"}\n'),
        ("p.json", "[", '{"prompt": "a"},'),
        ("p.txt", "", "a\n"),
    ],
)
def test_with_a_limit_the_rest_of_a_huge_file_is_not_read(tmp_path, name, start, record):
    with (tmp_path / name).open("w") as file:
        file.write(start + record * (2**22 // len(record)))
        file.truncate(2**31)
    read_prompts(tmp_path / name, limit=1)  # This imports the libraries.
    tracemalloc.start()
    try:
        assert read_prompts(tmp_path / name, limit=100) == ["a"] * 100
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()


def test_a_huge_dataset_is_not_taken_for_a_result(tmp_path):
    with (tmp_path / "p.json").open("w") as file:
        file.write("[" + '{"prompt": "a"},' * 100_000)
        file.truncate(500 * 2**20)
    with pytest.raises(FileError, match="not an llmprof-magic result"):
        load(tmp_path / "p.json")


def test_a_column_a_limit_and_an_encoding_can_be_chosen(read):
    content = "prompt,Отзыв\na,да\nb,нет\n".encode("cp1251")
    assert read("p.csv", content, column="ОТЗЫВ", limit=1, encoding="cp1251") == ["да"]


@given(
    st.lists(st.text('ab é,;\t"\n|').filter(str.strip), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
)
def test_what_a_csv_writer_wrote_comes_back(tmp_path_factory, texts, delimiter):
    content = io.StringIO()
    csv.writer(content, delimiter=delimiter).writerows([("id", "text"), *enumerate(texts)])
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(content.getvalue().encode())
    assert read_prompts(path) == texts


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("p.csv", "prompt,text\na,b\n", "'prompt' and 'text' could each"),
        ("p.csv", "id,review\n1,b\n", "the columns are 'id' and 'review'"),
        ("p.csv", "Hello there\nGood day\n", "no header"),
        ("p.csv", "id,text\n1,a, b\n", "row 2 has 3 cells"),
        ("p.csv", 'id,text\n1,"a\n2,b\n', "quote is not closed"),
        ("p.csv", "id,text\n", "no prompts"),
        ("p.txt", "", "no prompts"),
        ("p.jsonl", '{"text": "a"}\n{"text": \n', "line 2"),
        ("p.jsonl", '{"text": [1]}', "a list of int, not text"),
        ("p.jsonl", lines(turns("role", "content", ("asker", "a"))), "line 1.*role is user"),
        ("p.xlsx", b"PK\3\4...", "damaged"),
        ("p.txt", bytes(range(256)) * 9, "not text"),
        ("p.csv", "id,review\n1,text\n2,b\n", "the columns are 'id' and 'review'"),
    ],
)
def test_an_unclear_file_is_refused_with_the_cause(read, name, content, cause):
    with pytest.raises(FileError, match=cause):
        read(name, content)


def test_a_file_over_256_mib_is_refused(tmp_path):
    with (tmp_path / "p.txt").open("wb") as file:
        file.truncate(256 * 2**20 + 1)
    with pytest.raises(FileError, match=r"256 MiB.*limit"):
        read_prompts(tmp_path / "p.txt")
