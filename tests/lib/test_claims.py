import json
import math

import numpy as np
import pytest

from precisionlab import claims, record
from precisionlab.bench.estimates import Estimate

H100 = "NVIDIA H100 80GB HBM3"


@pytest.fixture
def recorded(monkeypatch, tmp_path):
    monkeypatch.setenv("PRECISIONLAB_STAGING", str(tmp_path))
    return lambda: json.loads((tmp_path / "records.jsonl").read_text().splitlines()[-1])


@pytest.mark.parametrize(
    ("number", "card", "verdict"),
    [
        (16, H100, "differs on this hardware"),
        (16, "NVIDIA GeForce RTX 4090", "does not hold"),
        (23, "Tesla V100-SXM2-16GB", "does not hold"),
        (5, "NVIDIA TITAN V", "does not hold"),
        (11, "NVIDIA RTX A1000", "differs on this hardware"),
        (19, H100, "does not hold"),
    ],
)
def test_only_its_own_card_refutes_a_claim_that_depends_on_the_card(recorded, number, card, verdict):
    record.claim(number, np.False_, "", test="", card=card)
    assert recorded()["verdict"] == verdict


def test_a_claim_that_depends_on_the_card_needs_its_name():
    with pytest.raises(ValueError, match="depends on the card"):
        record.claim(16, True, "", test="")


@pytest.mark.parametrize(
    ("speedup", "quoted", "verdict"),
    [
        (7.4, 6.0, "holds"),
        (8.1, 6.0, "does not hold"),
        (7.0, 1.9, "does not hold"),
        (1.0, (1.15, 1.25), "does not hold"),
        (2.0, (1.7, 1.9), "holds"),
        (15, (3, math.inf), "holds"),
        (Estimate(7.4, 7.2, 7.6), 6.0, "inconclusive"),
        (math.nan, 6.0, "inconclusive"),
        (Estimate(2.0, math.nan, 2.1), 6.0, "inconclusive"),
        (None, 6.0, "not run here"),
    ],
)
def test_one_rule_judges_every_quoted_speed(recorded, speedup, quoted, verdict):
    record.claim_speed(19, speedup, quoted, "")
    assert recorded()["verdict"] == verdict and recorded()["test"].startswith(claims.SPEED_RULE)


def test_an_undecided_speed_shows_the_interval_that_left_it_so(recorded):
    record.claim_speed(19, Estimate(7.9, 7.2, 8.6), 6.0, "Ours has 7.9×.")
    assert "interval is 7.20× to 8.60×" in recorded()["measured"]
