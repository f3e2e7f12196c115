"""Users' data before any model sees it: tables, their readers, images, near copies, groups and splits."""
