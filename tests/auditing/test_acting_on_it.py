"""What happens when a user acts on an audit's table."""

import numpy as np

import featcache


def test_accepting_every_suggestion_changes_no_held_out_label_and_a_run_counts_any_that_changed(imported, blobs):
    features, truth, given = blobs(300, wrong=0.15)
    cache = imported(features, label=given)
    table = featcache.audit(cache).table
    assert set(table["split"][table["suggested_label"] != given]) == {"train"}
    accepted = featcache.train_heads(cache, "auto", table=table.assign(label=table["suggested_label"]))
    assert not any("another label" in note for note in accepted.record.notes)
    changed = ((given != truth) & (table["split"] != "train")).sum()
    notes = featcache.train_heads(cache, "auto", table=table.assign(label=truth)).record.notes
    assert any(note.startswith(f"{changed} validation or test rows have another label") for note in notes)


def test_the_images_to_label_next_train_although_their_subjects_wait_in_test(imported, blobs):
    features, truth, _ = blobs(240)
    rows = np.arange(240)
    split = np.select([rows < 80, rows < 100, rows < 122], ["train", "val", "test"], "")
    cache = imported(features, label=np.where(rows < 122, truth, ""), split=split, patient_id=rows // 4)
    table = featcache.audit(cache, label_next=10).table
    chosen = table["label_next"].notna()
    run = featcache.train_heads(cache, "auto", table=table.assign(label=table["label"].mask(chosen, truth)))
    assert (run.record.rows["train"], run.record.rows["test"]) == (90, 22)


def test_newly_labelled_images_do_not_stop_other_draws_of_the_split(imported, blobs):
    features, truth, _ = blobs(200)
    cache = imported(features, label=np.where(np.arange(200) < 150, truth, ""))
    table = featcache.audit(cache).table.assign(label=truth)
    assert featcache.train_heads(cache, "auto", table=table, draws=2).record.splits == 2


def test_the_order_of_a_rows_labels_is_no_finding_and_a_users_column_is_kept(imported):
    random, names = np.random.default_rng(0), np.array(["zebra", "dog", "cat"])
    truth = random.random((200, 3)) < 0.5
    features = np.pad(9.0 * truth, ((0, 0), (0, 5))) + random.normal(size=(200, 8))
    found = featcache.audit(imported(features, label=["|".join(names[row]) or "[]" for row in truth], outlier="no"))
    assert found.table["suggested_label"].tolist() == found.table["label"].tolist()
    assert "rough" not in repr(found)
    assert set(found.table["outlier_"]) == {"no"}
