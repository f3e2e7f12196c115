"""Label Studio's full JSON export. Its CSV and JSON-MIN exports are plain tables, whose cells `labels.py` unpacks."""

from collections import defaultdict
from typing import Any

from featcache.data.readers.json_records import cells_of, is_records
from featcache.data.tables.headers import column_option
from featcache.data.tables.labels import classes_in
from featcache.data.tables.source import Rows, Source
from featcache.errors import FeatcacheError


def tasks(source: Source) -> Rows | None:
    """Read a row for each distinct annotation of a task. Cancelled annotations and model predictions are ignored."""
    found = source.document if isinstance(source.document, list) else [source.document]
    if not is_records(found) or not all(isinstance(task.get("data"), dict) for task in found):
        return None
    rows = []
    questions: dict[str, None] = {}
    for task in found:
        annotations = task.get("annotations") or task.get("completions") or []
        done = [one for one in annotations if isinstance(one, dict) and not one.get("was_cancelled")]
        answers = [_answers(one) for one in [one for one in done if one.get("ground_truth")] or done]
        for at, (classes, texts) in enumerate(answers or [({}, {})]):
            if (classes, texts) not in answers[:at]:
                rows.append(task["data"] | texts | classes)
                questions |= dict.fromkeys(classes)
    cells = cells_of(rows)
    if "label" in source.renames or not questions or "label" in questions:
        return Rows(cells, named_classes=True)
    if len(questions) > 1:
        options = " or ".join(column_option("label", question) for question in questions)
        raise FeatcacheError(f"{source.name} has answers to {len(questions)} questions; choose one with {options}.")
    return Rows(cells.rename(columns={"label": "label_", next(iter(questions)): "label"}), named_classes=True)


def _answers(annotation: dict[str, Any]) -> tuple[dict[str, str], dict[str, str]]:
    """The classes and the typed texts, each by the name of its question."""
    classes: dict[str, set[str]] = defaultdict(set)
    texts = {}
    for result in annotation.get("result") or []:
        value, question = result.get("value") or {}, str(result.get("from_name", "label"))
        if names := set(classes_in(value)):
            classes[question] |= names
        elif isinstance(value.get("text"), list):
            texts[question] = " ".join(map(str, value["text"]))
    return {question: "|".join(sorted(names)) for question, names in classes.items()}, texts
