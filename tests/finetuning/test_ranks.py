"""Real processes on 127.0.0.1, forked from one that has done the slow imports."""

import multiprocessing
import runpy
import shutil
import socket
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import featcache

IMPORTS = ["featcache.heads.finetuning", "featcache.encoders.backends.from_timm", "featcache.extraction.encoding"]
TUNING = {"epochs": 3, "batch_size": 11, "precision": "fp32", "batch_norm": "frozen", "keep": "last", "width": 16}


def launch(ranks, *arguments, second_dies_in=None, gradients=None):
    """Run the command on each rank, and return their exit codes. The second dies in its second call of a method."""
    context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    context.set_forkserver_preload(IMPORTS)
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": str(ranks)}
    shared |= {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    processes = []
    for rank in reversed(range(ranks)):
        job = {
            "arguments": [*map(str, arguments), "--device", "cpu"],
            "environment": shared | {"RANK": str(rank)},
            "dies_in": second_dies_in if rank == 1 else None,
            "gradients": gradients and gradients.with_suffix(f".{rank}"),
        }
        processes.append(
            context.Process(target=runpy.run_path, args=(Path(__file__).with_name("rank.py"), {"JOB": job}))
        )
        processes[-1].start()
        if job["dies_in"] and arguments[0] != "finetune":  # or a quick first rank leaves it no work to die in
            processes[-1].join(120)
    for process in processes:
        process.join(120)
        process.kill()
    return [process.exitcode for process in reversed(processes)]


def options(settings):
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


@pytest.mark.parametrize("dies_in", [None, "featcache.store.writer:Writer.add"])
def test_two_ranks_give_one_processs_cache(dies_in, album, labelled, tiny_timm, tmp_path):
    arguments = album / "labels.csv", "--cache", tmp_path / "two", "--backbone", tiny_timm, "--text", "none"
    assert launch(2, "extract", *arguments, "--precision", "fp32", second_dies_in=dies_in) == [0, 9 if dies_in else 0]
    two, one = featcache.open_cache(tmp_path / "two"), featcache.open_cache(labelled)
    assert two.table.equals(one.table)
    np.testing.assert_allclose(two.features(), one.features(), atol=2e-3, rtol=2e-3)


def test_two_ranks_give_one_processs_sweep(cache, tmp_path):
    sweep = "--head", "cmltnet", "--seeds", 2, *options({"epochs": 2, "width": 8, "fusion": "max,add"})
    weights = []
    for ranks, dies_in in ((1, None), (2, None), (2, "featcache.heads.training.loop:StageTrainer.run")):
        shutil.rmtree(cache / "stages", ignore_errors=True)
        out = tmp_path / f"run-{len(weights)}"
        codes = launch(ranks, "train-heads", cache, *sweep, "--out", out, second_dies_in=dies_in)
        assert codes == [0, 9 if dies_in else 0][:ranks]
        files = [out / "results.csv", *sorted(out.glob("variants/*/weights.safetensors"))]
        weights.append([file.read_bytes() for file in files])
    assert weights[0] == weights[1] == weights[2]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache", "run-0", "run-1", "run-2"]


def test_ddp_gives_one_processs_gradients_and_its_run_after_a_death(cache, tmp_path, tuned_weights):
    def tune(ranks, name, settings, **extra):
        arguments = "finetune", cache, "--recipe", "paper", *options(TUNING | settings), "--out", tmp_path / name
        return launch(ranks, *arguments, **extra)

    assert tune(1, "one", {}, gradients=tmp_path / "one") == [0]
    assert tune(2, "two", {}, gradients=tmp_path / "two") == [0, 0]
    for rank in range(2):
        torch.testing.assert_close(
            load_file(tmp_path / f"two.{rank}"), load_file(tmp_path / "one.0"), atol=1e-5, rtol=1e-3
        )

    assert tune(2, "again", {}, second_dies_in="featcache.heads.training.loop:StageTrainer._epoch")[1] == 9
    assert len(list(cache.glob("stages/checkpoint*"))) == 1
    assert tune(1, "again", {"accumulate": 2}) == [0]
    for name in ("two", "again"):
        torch.testing.assert_close(
            tuned_weights(tmp_path / name), tuned_weights(tmp_path / "one"), atol=1e-4, rtol=1e-2
        )


def test_without_validation_rows_two_ranks_make_both_passes_as_one_process_does(cache, tmp_path, tuned_weights):
    table = featcache.open_cache(cache).table[["image", "label", "split"]].replace({"split": {"val": "train"}})
    table.to_csv(tmp_path / "table.csv", index=False)
    settings = TUNING | {"keep": "best", "epochs": 2}
    for ranks in (1, 2):
        arguments = "--head", "mlp", "--table", tmp_path / "table.csv", *options(settings | {"accumulate": 3 - ranks})
        assert launch(ranks, "finetune", cache, *arguments, "--out", tmp_path / f"run-{ranks}") == [0] * ranks
    record = featcache.open_run(tmp_path / "run-2").record
    assert (record.validation, record.rows["train"]) == ("hold-out", 32)
    assert [result.name for result in record.results if "val" in result.scores] == [
        "mlp-frozen",
        "mlp-tuned",
        "auto-frozen",
        "auto-tuned",
    ]
    folders = {path.name for path in (tmp_path / "run-2").iterdir() if path.is_dir()}
    assert folders == {"backbones", "thresholds", "variants"}
    torch.testing.assert_close(*(tuned_weights(tmp_path / f"run-{n}") for n in (1, 2)), atol=1e-4, rtol=1e-2)


def test_two_ranks_train_the_adapters_of_one_process(album, tiny_hf_vit, tmp_path):
    cache = featcache.extract(album / "labels.csv", tmp_path / "cache", backbones=tiny_hf_vit, text="none").path
    for ranks in (1, 2):
        settings = {"epochs": 2, "batch_size": 11, "precision": "fp32", "class_rows": 6, "accumulate": 3 - ranks}
        assert launch(ranks, "finetune", cache, *options(settings), "--out", tmp_path / str(ranks)) == [0] * ranks
    saved = (load_file(tmp_path / f"{n}/backbones/tiny_hf_vit/adapters.safetensors") for n in (1, 2))
    torch.testing.assert_close(*saved, atol=1e-4, rtol=1e-2)
