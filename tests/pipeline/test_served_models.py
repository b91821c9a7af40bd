"""Which models the speedrun hands to the chat page."""

import pytest

from nanochat.pipeline import speedrun as pipeline
from scripts import speedrun


@pytest.mark.parametrize(("share", "served"), [(0.1, ["base/block-d2"]), (0, [])])
def test_a_block_base_model_is_served_if_it_fills_gaps(config, monkeypatch, share, served):
    schedules = []
    monkeypatch.setattr(pipeline, "dry_run", lambda plan: schedules.append(plan()))
    speedrun.main(
        [str(config), "--dry-run", "--objectives=block,diffusion", f"--set=base_train.block.fim-share={share}"]
    )
    assert schedules[0].served == ["diffusion-d2", "block-d2", "base/diffusion-d2", *served]
