"""A short, seeded part of the accuracy run (`long/accuracy.py`)."""

import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).with_name("long")))

from contract import Judge, compiled
from hard_programs import HardProgram

_SEEDS = 16  # in each test


@pytest.mark.parametrize("first", range(0, 4 * _SEEDS, _SEEDS))
def test_random_programs_keep_their_accuracy_on_hard_data(first):
    judges = [x for seed in range(first, first + _SEEDS) if type(x := compiled(HardProgram(seed))) is Judge]
    verdicts = [(judge.program, kind, verdict) for judge in judges for kind, verdict in judge.verdicts()]
    assert len(judges) >= _SEEDS // 3
    assert not [f"{program}, {kind.__name__}: {x.detail}" for program, kind, x in verdicts if x.outcome == "FAULT"]
