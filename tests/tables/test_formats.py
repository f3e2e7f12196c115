import json
import subprocess
import sys

import openpyxl
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from featcache import FeatcacheError
from featcache.data.readers.reading import read_table
from featcache.data.tables.cells import read_text
from featcache.data.tables.table_files import write_table

CLEAN = """image,label,words,text,split,language
pics/a.jpg,007,fur|small,"A cat, asleep",train,en
pics/b c.jpg,crème brûlée,,"It's ""sweet""; très bon",val,fr
pics/café.jpg,NA,soy sauce,,test,de
pics/d.jpg,None|007,null,two,train,en
pics/e.jpg,,x,,test,en
"""
ROWS = [
    ["pics/a.jpg", "007", "fur|small", "A cat, asleep", "train", "en"],
    ["pics/b c.jpg", "crème brûlée", "", 'It\'s "sweet"; très bon', "val", "fr"],
    ["pics/café.jpg", "NA", "soy sauce", "", "test", "de"],
    ["pics/d.jpg", "None|007", "null", "two", "train", "en"],
    ["pics/e.jpg", "", "x", "", "test", "en"],
]
FRAME = pd.DataFrame(ROWS, columns=["image", "label", "words", "text", "split", "language"])
LISTS = FRAME.assign(
    **{name: [cell.split("|") if cell else None for cell in FRAME[name]] for name in ("label", "words")}
)
HEADER, BODY = CLEAN.split("\n", 1)


def assert_clean(table):
    assert table.frame.assign(image=table.files).to_dict("records") == FRAME.to_dict("records")
    assert table.frame.index.tolist() == list(range(5))
    assert table.task == "multi"


SAVED = {
    "clean": CLEAN,
    "semicolons": FRAME.to_csv(index=False, sep=";"),
    "tabs": FRAME.to_csv(index=False, sep="\t"),
    "all quoted": FRAME.to_csv(index=False, quoting=1),
    "pandas index": FRAME.to_csv(),
    "pandas lists": LISTS.to_csv(index=False),
    "json lists": FRAME.assign(label=LISTS["label"].map(json.dumps, na_action="ignore")).to_csv(index=False),
    "windows lines": CLEAN.replace("\n", "\r\n"),
    "old mac lines": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "backslashes": CLEAN.replace("pics/", "pics\\"),
    "header case": f" Image ,LABELS,Words,Text,SPLIT,Language\n{BODY}",
    "stray spaces": CLEAN.replace(".jpg,", ".jpg , ").replace("|", " | ").replace("soy ", "soy\xa0 "),
    "repeats": CLEAN.replace("fur|small", "fur||small|fur|"),
    "empty rows": f"\n{HEADER}\n\n,,,,,\n{BODY} \n,,\n",
    "title": f'Images\n"Exported on 1 May; by label, split",,\n\n{CLEAN}',
    "title like a header": f"Images, with labels\n{CLEAN}",
    "excel sep line": "sep=;\n" + FRAME.to_csv(index=False, sep=";"),
    "trailing delimiters": f"{HEADER}\n" + BODY.replace("\n", ",\n"),
    "totals": f"{CLEAN}Total,5,,,,\n",
    "markdown fence": f"```csv\n{CLEAN}```\n",
    "header again": CLEAN.replace("pics/d.jpg", f"{HEADER}\npics/d.jpg"),
    "split spellings": CLEAN.replace("train", "Training").replace("val", "dev").replace("test", "Test set"),
    "decomposed accents": CLEAN.replace("è", "e\u0300").replace("û", "u\u0302"),
}


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_csv_as_people_save_it(read, text):
    assert_clean(read(text))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_encodings(write, encoding):
    assert_clean(read_table(write("t.csv", CLEAN, encoding)))


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "café"),
        ("cp1252", "men’s Käse"),
        ("cp1252", "Un éléphant et un zèbre boivent près de la rivière derrière le château où les garçons jouent"),
        ("cp1250", "Kočka spí na pohovce u okna a kůň běží přes řeku"),
        ("cp1251", "Большая кошка спит на диване возле окна"),
        ("gbk", "一只猫在沙发上睡觉，旁边有一条狗在看着它"),
    ],
)
def test_a_code_page_that_is_beyond_doubt(write, encoding, text):
    assert read_table(write("t.csv", f"image,text\na.jpg,{text}\n", encoding)).frame["text"].tolist() == [text]


def test_a_code_page_is_told_and_can_be_named(write, caplog):
    caplog.set_level("INFO")
    for label in ("cheese", "Käse"):
        read_table(write("t.csv", f"image,label\na.jpg,{label}\n"))
    assert "--encoding" not in caplog.text
    read_table(write("t.csv", "image,label\na.jpg,Большая кошка\n", "cp1251"))
    assert "1251, which gives 'Большая'" in caplog.text
    path = write("t.csv", "image,label\na.jpg,dog\nb.jpg,kuş\n", "cp1254")
    assert read_table(path, encoding="cp1254").frame["label"].tolist() == ["dog", "kuş"]
    with pytest.raises(FeatcacheError, match=r"t\.csv, line 3 is not utf-8 text"):
        read_table(path, encoding="utf-8")
    with pytest.raises(FeatcacheError, match="no encoding 'latin-99'"):
        read_table(path, encoding="latin-99")


@settings(deadline=None, suppress_health_check=list(HealthCheck))
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=6))
def test_utf8_is_never_misread(write, label):
    text = f"image,label\na.jpg,{label}\n"
    assert read_text(write("t.csv", text)) == text


def test_one_accent_far_down_is_still_utf8(read):
    assert read("image,label\n" + "a.jpg,cat\n" * 30_000 + "b.jpg,猫\n").frame["label"].iloc[-1] == "猫"


@pytest.mark.parametrize("suffix", ["csv", "tsv", "xlsx", "jsonl", "parquet"])
def test_what_is_written_reads_back(tmp_path, suffix):
    write_table(FRAME, tmp_path / f"t.{suffix}")
    assert_clean(read_table(tmp_path / f"t.{suffix}"))
    assert [path.name for path in tmp_path.iterdir()] == [f"t.{suffix}"]


def test_lists(tmp_path):
    LISTS.set_index("image").to_parquet(tmp_path / "t.parquet")
    LISTS.to_json(tmp_path / "t.jsonl", orient="records", lines=True)
    LISTS.to_json(tmp_path / "t.json", orient="records", indent=2)
    for source in (LISTS, LISTS.set_index("image"), *tmp_path.iterdir()):
        assert_clean(read_table(source))


def test_typed_labels_are_names(tmp_path):
    frame = pd.DataFrame({"image": ["a", "b", "c"], "label": [3, None, 2.5]}, index=[7, 7, 2])
    frame.to_parquet(tmp_path / "t.parquet")
    frame.to_excel(tmp_path / "t.xlsx", index=False)
    frame.to_json(tmp_path / "t.jsonl", orient="records", lines=True)
    for source in (frame, frame.astype({"label": "category"}), *tmp_path.iterdir()):
        assert read_table(source).frame["label"].tolist() == ["3", "", "2.5"]


def save_workbook(path, merge=None, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    if merge:
        sheet.merge_cells(merge)
    book.save(path)
    return path


def test_workbook_with_notes_a_title_and_merged_labels(tmp_path):
    rows = [["Birds"], [], [None, "Image", "Label"], [None, "a.jpg", "owl"], [None, "b.jpg"], [None, "c.jpg", "tit"]]
    path = save_workbook(tmp_path / "t.xlsx", "C4:C5", notes=[["Read me"]], data=rows)
    assert read_table(path).frame["label"].tolist() == ["owl", "owl", "tit"]


def test_workbook_faults_are_named(tmp_path, caplog):
    rows = [["image", "label"], ["a.jpg", "owl"]]
    with pytest.raises(FeatcacheError, match="sheets 'train' and 'test'"):
        read_table(save_workbook(tmp_path / "t.xlsx", train=rows, test=rows))
    with pytest.raises(FeatcacheError, match="cell B3 is a formula"):
        read_table(save_workbook(tmp_path / "t.xlsx", data=[*rows, ["b.jpg", "=B2"]]))
    read_table(save_workbook(tmp_path / "t.xlsx", data=[*rows, ["b.jpg", "#REF!"]]))
    assert "row 3 shows #REF!" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.csv", "", "is empty"),
        ("t.csv", "image,label\n", "no rows"),
        ("t.csv", "scan,label\na,b\n", "no column 'image'.*'scan', 'label'.*--column"),
        ("t.csv", "image,label,Label\na,b,c\n", "2 columns 'label'"),
        ("t.csv", "Title\nimage,text\na.jpg,x\nb.jpg,one, two\n", "row 4 has more cells"),
        ("t.csv", "Title\nimage,text\na.jpg,x\nb.jpg,1,2,3,4,5\n", "row 4 has more cells"),
        ("t.csv", "image,text,label,split\na.jpg,one, two,cat,\nb.jpg,x,dog,\n", "row 2 has more cells"),
        ("t.csv", "image,text,label\na.jpg,x,dog,\nb.jpg,one, two,,\n", "row 3 has more cells"),
        ("t.csv", 'image,text\na.jpg,x\nb.jpg,"open\nc.jpg,y\n', "row 3 opens a double quote"),
        ("t.tsv", 'image\ttext\na.jpg\t"open\nb.jpg\ty\nc.jpg\t5" tall\n', "row 2 opens a double quote"),
        ("t.jsonl", '{"image": "a"}\n\n{"image": \n', "line 4 is not valid JSON"),
        ("t.jsonl", '{"image": "a"}\n"b"\n', "row 2 is not a JSON object"),
        ("t.jsonl", '{"image": "a", "text": "cut \\ud83d"}', "half of a character"),
        ("t.xlsx", "image\na\n", "not a readable workbook"),
        ("t.parquet", "image\na\n", "not a readable Parquet"),
        ("t.zip", "", "not a readable zip"),
        ("t.csv", "cat,a.jpg\ndog,b.jpg\n", "'a.jpg' where its header should be"),
        ("t.csv", "image,a,b\n" + "x,1,0\n" * 5 + "y,0,n/a\n", "row 7, column `b`: 'n/a' is not a flag"),
        ("t.7z", "", "unpack it"),
        ("t.npz", "", "holds arrays.*featcache import"),
        ("t.csv", "image\na.jpg;b.jpg\n", "a cell names one image"),
        ("t.csv", "left,right\na.jpg,b.jpg\n", "both 'left' and 'right'.*--column image=left"),
        ("t.json", '{"images": [{"a": 1}], "notes": [{"b": 2}]}', "a form that is not known"),
        ("t.jsonl", '{"image": {"a": 1}, "label": "x"}', "is JSON, but a cell names one image"),
        ("t.txt", "a.jpg 3 7\nb.jpg 4 9\n", "--column label=column2"),
        ("t.txt", "a.jpg 3\nb 4\n", "line 2 does not start with an image"),
    ],
)
def test_a_broken_file_names_its_cause(write, name, content, cause):
    with pytest.raises(FeatcacheError, match=f"{name}.*{cause}"):
        read_table(write(name, content))


def test_a_missing_table(tmp_path):
    with pytest.raises(FeatcacheError, match=r"gone\.csv does not exist"):
        read_table(tmp_path / "gone.csv")


def test_paths(read, write, tmp_path):
    write("cafe\u0301.jpg")
    table = read(f"image\nsub\\a.jpg\ncafé.jpg\n{(tmp_path / 'b c.jpg').as_uri()}\nx, y.jpg\n")
    assert table.root == tmp_path
    assert table.frame["image"][0] == "sub\\a.jpg"
    assert (table.root / table.files[1]).exists()
    assert [table.files[0], *table.files[2:]] == ["sub/a.jpg", (tmp_path / "b c.jpg").as_posix(), "x, y.jpg"]
    assert read("image\na.jpg\n", root=tmp_path / "pics").root == tmp_path / "pics"


TEXTS = ["=1+1", "007", "#N/A", "a\rb", "a\nb", "\x1b[31m", "_x0041_", '"q", ;\t']


def test_csv_holds_values_verbatim(tmp_path):
    write_table(pd.DataFrame({"value": TEXTS}), tmp_path / "t.csv")
    assert pd.read_csv(tmp_path / "t.csv", dtype=str, na_filter=False)["value"].tolist() == TEXTS


def test_xlsx_holds_strings_as_text_and_scores_as_numbers(tmp_path):
    write_table(pd.DataFrame({"image": "a", "=head": TEXTS, "score": 0.5}), tmp_path / "t.xlsx")
    sheet = openpyxl.load_workbook(tmp_path / "t.xlsx").active
    assert {cell.data_type for cell in sheet["B"]} == {"s"}
    assert sheet["C2"].value == 0.5
    assert read_table(tmp_path / "t.xlsx").frame["=head"].tolist() == [text.strip() for text in TEXTS]


def test_a_refused_write_keeps_the_old_file(write):
    path = write("t.xlsx", "old")
    with pytest.raises(FeatcacheError, match=r"write it as \.csv"):
        write_table(pd.DataFrame({"text": ["x" * 40_000]}), path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


def test_reading_imports_nothing_heavy(write):
    code = "import sys, featcache.data.readers.reading as t; t.read_table(sys.argv[1]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code, write("t.csv", CLEAN)], text=True).split()
    assert not {"torch", "sklearn", "scipy", "openpyxl", "PIL"} & set(loaded)
