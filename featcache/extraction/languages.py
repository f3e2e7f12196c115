"""Whether a table's texts go beyond English, the only language that most text towers know."""

import re

import pandas as pd

_ENGLISH_TAG = re.compile(r"(en|eng|english)([-_].*)?", re.IGNORECASE)
_ENGLISH = {"the", "of", "and", "with", "is", "are", "on", "to", "his", "her", "that"}
_OTHER = {
    *("der", "das", "und", "ein", "eine", "einem", "mit", "auf", "le", "la", "les", "un", "une", "et", "dans", "sur"),
    *("el", "los", "una", "con", "y", "il", "di", "che", "um", "uma", "de", "het", "een", "en", "och", "na", "yang"),
}
_SAMPLE, _SHARE = 2000, 0.05


def beyond_english(frame: pd.DataFrame) -> str | None:
    """The reason to think that some texts are not English, or None."""
    if "language" in frame and (tags := set(frame["language"].unique()) - {""}):
        others = sorted(tag for tag in tags if not _ENGLISH_TAG.fullmatch(tag))
        return f"the table's languages include {', '.join(others[:5])}" if others else None
    distinct = frame["text"].drop_duplicates()
    texts = distinct.sample(min(len(distinct), _SAMPLE), random_state=0).tolist()
    share = sum(map(_looks_foreign, texts)) / len(texts)
    return f"about {share:.0%} of the texts do not look English" if share > _SHARE else None


def in_english(frame: pd.DataFrame) -> pd.Series:
    """For each row, whether its text is English: by its `language`, or by its looks where it has none."""
    tags = frame["language"] if "language" in frame else pd.Series("", frame.index)
    looks = {text: not _looks_foreign(text) for text in frame["text"][tags == ""].unique()}
    tagged = {tag: bool(_ENGLISH_TAG.fullmatch(tag)) for tag in tags.unique()}
    return tags.map(tagged).where(tags != "", frame["text"].map(looks)).astype(bool)


def _looks_foreign(text: str) -> bool:
    words = set(re.findall(r"[^\W\d_]+", text[:300].lower()))
    return not words & _ENGLISH and bool(words & _OTHER or not all(word.isascii() for word in words))
