import sys
from pathlib import Path

from featcache import load_model, train_heads

HEAD = """
from pathlib import Path

import beside_a_head
from featcache.heads import TrainedHead, TrainingConfig

class OwnConfig(TrainingConfig):
    notes: Path = Path("notes.txt")

class Own(TrainedHead):
    Config = OwnConfig

    def __init__(self, config, problem):
        super().__init__(config, problem)
        self.classify = self.classifier(problem.width)

    def forward(self, batch):
        return beside_a_head.GAIN * self.classify(batch.image)
"""


def test_a_head_runs_the_module_beside_it_as_it_is_now(single):
    def loss(folder, gain):
        Path(folder).mkdir(exist_ok=True)
        Path(folder, "own.py").write_text(HEAD)
        Path(folder, "beside_a_head.py").write_text(f"GAIN = {gain}")
        run = train_heads(single, f"{folder}/own.py", settings={"epochs": 1}, seeds=1)
        assert len(load_model(run, head=f"{folder}/own.py").predict(cache=single)) == len(single.table)
        return run.variant().kept.curve[-1].loss

    path = list(sys.path)
    first, edited, elsewhere = loss("a", 1), loss("a", 10), loss("b", 1)
    assert first == elsewhere != edited
    assert sys.path == path
