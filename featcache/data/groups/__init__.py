"""Which rows belong together, and the splits and folds that keep them so."""
