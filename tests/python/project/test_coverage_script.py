"""The script behind docs/models.md must not count a comparison that cannot fail."""

from tools.coverage import special, training


def test_a_model_that_does_not_repeat_itself_counts_as_untested(monkeypatch):
    monkeypatch.setitem(special._SETTINGS["reformer"], "hidden_dropout_prob", 0.1)
    result = training.compare("reformer")
    assert result["verdict"] == "not built"
    assert "stock's own results move by" in result["reason"]


def test_an_error_beyond_even_a_large_sensitivity_is_wrong(monkeypatch):
    monkeypatch.setattr(training, "difference", lambda *_: 1.0)
    monkeypatch.setattr(training, "sensitivity_of", lambda *_: 0.1)
    assert training.compare("llama")["verdict"] == "wrong"
