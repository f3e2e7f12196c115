"""Reports: self-contained pages that say what a run found.

Every run is written with its page, from `run_page`, which needs neither torch nor the cache nor the images.
`reporting.report` adds the parts that need them.
"""
