from promptvet.stats import Draw, by_group, significant_losses


def test_a_group_is_one_draw_with_its_mean_and_size():
    assert by_group([("a", 1), ("b", -1), ("a", 0)]) == [Draw(0.5, size=2), Draw(-1)]


def test_a_loss_is_significant_only_beyond_what_is_tolerated():
    losses = {"small": [Draw(-0.1)] * 200, "large": [Draw(-0.5)] * 200}
    assert significant_losses(losses, alpha=0.05, tolerated=0.2) == ["large"]
    assert set(significant_losses(losses, alpha=0.05)) == {"small", "large"}
