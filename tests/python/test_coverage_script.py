"""The script behind docs/models.md must not count a comparison that cannot fail."""

from tools.coverage import special, training


def test_a_model_that_does_not_repeat_itself_counts_as_untested(monkeypatch):
    monkeypatch.setitem(special._SETTINGS["reformer"], "hidden_dropout_prob", 0.1)
    result = training.compare("reformer")
    assert result["verdict"] == "not built"
    assert "stock's own results move by" in result["reason"]
