"""Reports: self-contained pages that say what a run found.

Every run is written with its page, from `run_page`, which needs no torch, matplotlib, cache or image.
`reporting.report` adds whatever does.
"""
