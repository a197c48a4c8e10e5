import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmprof_magic import FileError
from llmprof_magic.bench.prompts import read_prompts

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
def test_encodings_and_line_ends(read, encoding, newline):
    prompts, notes = read("p.csv", TABLE.replace("\n", newline).encode(encoding))
    assert prompts == TEXTS
    assert ["cp1252" in note.message for note in notes] == [True] * (encoding == "cp1252")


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
    assert read(name, content).prompts == TEXTS


def test_a_column_a_limit_and_an_encoding_can_be_chosen(read):
    content = "prompt,Отзыв\na,да\nb,нет\n".encode("cp1251")
    assert read("p.csv", content, column="ОТЗЫВ", limit=1, encoding="cp1251") == (["да"], [])


@given(
    st.lists(st.text('ab é,;\t"\n|').filter(str.strip), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
)
def test_what_a_csv_writer_wrote_comes_back(tmp_path_factory, texts, delimiter):
    content = io.StringIO()
    csv.writer(content, delimiter=delimiter).writerows([("id", "text"), *enumerate(texts)])
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(content.getvalue().encode())
    assert read_prompts(path).prompts == [text.strip() for text in texts]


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
        ("p.jsonl", '{"text": ["a"]}', "a list, not text"),
        ("p.xlsx", b"PK\3\4...", "save it as CSV"),
    ],
)
def test_an_unclear_file_is_refused_with_the_cause(read, name, content, cause):
    with pytest.raises(FileError, match=cause):
        read(name, content)


def test_a_file_over_256_mib_is_refused(tmp_path):
    with (tmp_path / "p.txt").open("wb") as file:
        file.truncate(256 * 2**20 + 1)
    with pytest.raises(FileError, match="256 MiB"):
        read_prompts(tmp_path / "p.txt")
