"""COCO's JSON, which iNaturalist and COCO Camera Traps share, and Karpathy's splits of caption data sets."""

import posixpath
from collections import defaultdict
from typing import Any

from featcache.data.readers.json_records import cells_of, is_records, top_object
from featcache.data.tables.name_lists import class_names
from featcache.data.tables.source import Rows, Source
from featcache.data.tables.table import NO_LABELS
from featcache.errors import FeatcacheError

_NOT_KEPT = {"id", "file_name", "width", "height", "license", "coco_url", "flickr_url", "date_captured"}


def coco(source: Source) -> Rows | None:
    """An image's labels are the categories of its annotations. An image with captions has a row for each."""
    images: Any = top_object(source).get("images")
    if not is_records(images) or not source.document.keys() & {"annotations", "categories"} or not _name(images[0]):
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
        kept = {name: v for name, v in image.items() if name not in _NOT_KEPT and not isinstance(v, list | dict)}
        row = kept | {"image": _name(image)} | ({"label": "|".join(labels.get(key, [unmarked]))} if labels else {})
        rows += [row | {"text": caption} for caption in captions[key]] or [row]
    return Rows(cells_of(rows), group="location" if has_locations else None, named_classes=True)


def karpathy(source: Source) -> Rows | None:
    """Read one row for each sentence. The split "restval" is used for training, as is the convention."""
    images: Any = top_object(source).get("images")
    if not is_records(images) or not all("filename" in i and isinstance(i.get("sentences"), list) for i in images):
        return None
    rows = []
    for image in images:
        path, split = posixpath.join(image.get("filepath") or "", image["filename"]), image.get("split")
        for entry in image["sentences"] or [""]:
            text = (entry.get("raw") or " ".join(entry.get("tokens", []))) if isinstance(entry, dict) else entry
            rows.append({"image": path, "text": text, "split": "train" if split == "restval" else split})
    return Rows(cells_of(rows))


def _name(image: dict[str, Any]) -> str:
    """Return the image's path. LVIS gives only COCO's URL, which ends in the folder and the file name."""
    return image.get("file_name") or "/".join(str(image.get("coco_url", "")).split("/")[-2:])
