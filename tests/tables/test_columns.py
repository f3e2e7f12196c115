import pytest

from featcache import FeatcacheError


def labels(*cells, text=None):
    extra = ("", "") if text is None else (",text", f",{text}")
    return f"image,label{extra[0]}\n" + "".join(f'{n}.jpg,"{cell}"{extra[1]}\n' for n, cell in enumerate(cells))


def test_only_image_is_required(read):
    table = read("image\na.jpg\n")
    assert table.frame.to_dict("records") == [{"image": "a.jpg", "label": "", "words": "", "text": "", "split": ""}]
    assert (table.task, table.given) == ("single", {"image"})


@pytest.mark.parametrize(
    ("text", "override", "task", "expected"),
    [
        (labels("007", "7", "7.0", "NA", "nan", ""), None, "single", ["007", "7", "7.0", "NA", "nan", ""]),
        (labels("a|b", "a"), None, "multi", ["a|b", "a"]),
        (labels("a", "b"), "multi", "multi", ["a", "b"]),
        (labels("['a' 'b']", "[]", "[2, 3]", "[b]"), None, "multi", ["a|b", "[]", "2|3", "[b]"]),
        (labels("yes", "no"), None, "single", ["yes", "no"]),
        (labels("Yes", "0", "TRUE", "", "1.0", text="t"), None, "pairs", ["YES", "NO", "YES", "", "YES"]),
        (labels("1", "0", text="t"), "single", "single", ["1", "0"]),
        (labels("0", "0", "1", "2", text="t"), None, "single", ["0", "0", "1", "2"]),
        (labels("", text="t"), "pairs", "pairs", [""]),
        (labels("tench, Tinca tinca", "cat"), None, "single", ["tench, Tinca tinca", "cat"]),
        (labels("Paris, Texas", "Paris"), "single", "single", ["Paris, Texas", "Paris"]),
        (labels("\x1b[31m", "..", "."), None, "single", ["\x1b[31m", "..", "."]),
    ],
)
def test_labels_and_task(read, text, override, task, expected):
    table = read(text, task=override)
    assert (table.task, table.frame["label"].tolist()) == (task, expected)


@pytest.mark.parametrize(
    ("text", "task", "message"),
    [
        (labels("cat", "cat", "Cat"), None, "row 4, column `label`: 'Cat' differs only in case"),
        (labels("a|men's", "men's", "men’s"), None, "row 4, column `label`.*punctuation"),
        (labels("cat", "cat, dog"), None, "row 3, column `label`.*join them by |"),
        (labels("a;b", "b;c", "c;a"), None, r"row 2 \(and 2 more\).*several labels"),
        (labels("[0, 1, 0]", "[1, 1, 0]"), None, "row 2.*flags"),
        (labels("a", "a|b"), "single", "row 3.*several labels"),
        (labels("yes", "no", "yse", text="t"), None, "row 4, column `label`: 'yse' is neither"),
        ("image,label,text\na,yes,t\nb,no,\n", None, "row 3, column `text`"),
        ('image,words\na,"red, small"\nb,blue\n', None, "row 2, column `words`.*commas"),
        ('image,words\na,red|small\nb,big|red\nc,"red,big"\n', None, "row 4, column `words`.*commas"),
        ("image,split\n\na,train\nb,trian\n", None, "row 4, column `split`: 'trian'"),
        ("image,language\na,en\nb,en\nc,EN\n", None, "row 4, column `language`"),
        ("image,label\na,x\n,y\n", None, "row 3, column `image`"),
        ("image\na\n", "mutli", "did you mean 'multi'"),
    ],
)
def test_what_is_ambiguous_names_row_column_and_cause(read, text, task, message):
    with pytest.raises(FeatcacheError, match=message.replace(" |", r" \|")):
        read(text, task=task)


def test_text_limit(read):
    assert len(read("image,words,text\na,," + "x" * 100_000).frame["text"][0]) == 100_000
    with pytest.raises(FeatcacheError, match=r"row 2, column `text`.*100,000 characters") as caught:
        read("image,text\na," + "x" * 100_001)
    assert len(str(caught.value)) < 400


def test_a_comma_inside_a_word_is_kept(read):
    assert read('image,words\na,"1,000|x"\nb,y|x\n').frame["words"].tolist() == ["1,000|x", "y|x"]


def test_text_supplies_words_only_where_the_column_is_absent(read):
    table = read('image,label,text\na,x,"The Cat, the café\'s cat!"\nb,y,\nc,y,红猫 बिल्ली\n')
    assert table.frame["words"].tolist() == ["cat|café", "", "红|猫|बिल्ली"]
    assert table.given == {"image", "label", "text", "words"}
    assert read("image,label,words,text\na,x,,a cat\n").frame["words"].tolist() == [""]
    assert read("image,label,text\na,yes,a cat\n").frame["words"].tolist() == [""]


def test_renaming_keeps_the_displaced_column(read):
    table = read("My title\nimage;File;Kind;Site\n17;a.jpg;cat;01\n", columns={"image": "file", "label": "Kind"})
    row = table.frame.iloc[0]
    assert (row["image"], row["label"], row["image_"], row["Site"]) == ("a.jpg", "cat", "17", "01")
    with pytest.raises(FeatcacheError, match="no column 'kind'"):
        read("image\na\n", columns={"label": "kind"})


def test_likely_mistakes_are_pointed_out(read, caplog):
    read("image,Caption\na,cat\n")
    assert "--column text=Caption" in caplog.text
    read("image,label\na,cat\na,dog\nb,cat\nb,cat\n")
    assert "1 images have rows with different labels, first at row 3" in caplog.text
