"""COCO's JSON, which iNaturalist and COCO Camera Traps share, and Karpathy's splits of caption data sets."""

import posixpath
from collections import defaultdict
from typing import Any

from featcache.data.readers.json_records import cells_of, is_records
from featcache.data.tables.name_lists import class_names
from featcache.data.tables.source import Rows, Source
from featcache.data.tables.table import NO_LABELS
from featcache.errors import FeatcacheError

_NOT_KEPT = {"id", "file_name", "width", "height", "license", "coco_url", "flickr_url", "date_captured"}


def coco(source: Source) -> Rows | None:
    """An image's labels are the categories of its annotations. An image with captions has a row for each."""
    images = _images(source)
    if not images or not source.document.keys() & {"annotations", "categories"} or not _name(images[0]):
        return None
    annotations, categories = (source.document.get(key) or [] for key in ("annotations", "categories"))
    labels: dict[str, dict[str, None]] = defaultdict(dict)
    captions = defaultdict(list)
    try:
        names = class_names({str(entry["id"]): str(entry.get("name") or entry["id"]) for entry in categories})
        for annotation in annotations:
            key = str(annotation["image_id"])
            if "caption" in annotation:
                captions[key].append(annotation["caption"])
            for part in annotation.get("segments_info", [annotation]):
                if (category := part.get("category_id")) is not None:
                    labels[key][names[str(category)] if names else str(category)] = None
        ids = [str(image["id"]) for image in images]
    except (KeyError, TypeError, AttributeError) as error:
        raise FeatcacheError(
            f"{source.name} is COCO's JSON, but lacks the field or category {error}; give each image and category an "
            "`id`, and each annotation the `image_id` and `category_id` of one."
        ) from error
    has_locations = "location" in images[0]
    # In detection, an image without a box has none of the objects. Camera traps have the class "empty" for that.
    unmarked = NO_LABELS if not has_locations and any("bbox" in annotation for annotation in annotations) else ""
    rows = []
    for image, key in zip(images, ids, strict=True):
        kept = {
            name: cell for name, cell in image.items() if name not in _NOT_KEPT and not isinstance(cell, list | dict)
        }
        row = kept | {"image": _name(image)} | ({"label": "|".join(labels.get(key, [unmarked]))} if labels else {})
        rows += [row | {"text": caption} for caption in captions[key]] or [row]
    return Rows(cells_of(rows), group="location" if has_locations else None, named_classes=True)


def karpathy(source: Source) -> Rows | None:
    """A row for each sentence. The part "restval" is for training, as is usual."""
    images = _images(source)
    if not images or not all("filename" in image and isinstance(image.get("sentences"), list) for image in images):
        return None
    rows = [
        {
            "image": posixpath.join(image.get("filepath") or "", image["filename"]),
            "text": sentence.get("raw") or " ".join(sentence.get("tokens", []))
            if isinstance(sentence, dict)
            else sentence,
            "split": "train" if image.get("split") == "restval" else image.get("split"),
        }
        for image in images
        for sentence in image["sentences"] or [""]
    ]
    return Rows(cells_of(rows))


def _images(source: Source) -> list[dict[str, Any]]:
    document = source.document
    return document["images"] if isinstance(document, dict) and is_records(document.get("images")) else []


def _name(image: dict[str, Any]) -> str:
    """LVIS has only COCO's URL, which ends in the folder and the file."""
    return image.get("file_name") or "/".join(str(image.get("coco_url", "")).split("/")[-2:])
