"""The papers' experiments at their quick size, as a user runs them."""

import pandas as pd

from torchbss.experiments import app


def summary(experiment, folder, figures):
    assert app.main([f"experiment={experiment}", f"out='{folder}'", f"cache='{folder}/responses'"]) == 0
    assert sorted(path.name for path in folder.glob("*.png")) == figures
    return pd.read_csv(folder / "summary.csv")


def test_the_scaled_gradient_ignores_a_level_at_which_the_unscaled_one_diverges(tmp_path):
    table = summary("scaled_ng", tmp_path, ["convergence.png", "stability.png"])
    table = table.set_index(["method.options.update", "method.options.step_size", "trials.level"]).sort_index()
    scaled, unscaled = table.loc["scaled_ng"], table.loc["ng"]
    assert (scaled.ici[0.5] < -14).all()
    assert (scaled.diverged == 0).all()
    assert unscaled.diverged.xs(60, level=1).tolist() == [10, 10]


def test_repair_and_the_prior_both_beat_unrepaired_ica(tmp_path):
    sir = summary("map_ica", tmp_path, ["scores.png"]).groupby("method").sir.mean()
    assert min(sir["fdica"], sir["map_ica"]) > sir["fdica_unrepaired"] + 5
    assert sir["map_ica"] > sir["map_ica_unaligned"]
    assert sir["map_ica"] > sir["map_ica_paper"] > sir["fdica_unrepaired"]


def test_both_scaled_gradients_beat_parras_method_in_the_laboratory(tmp_path):
    gain = summary("laboratory", tmp_path, ["scores.png"]).groupby("method").sir_improvement.mean()
    assert gain["time_domain_ng"] > 10
    assert gain["time_domain_ng"] > gain["st_fastica"] > gain["parra"]
    assert gain["fdica_beamformer"] > gain["parra_beamformer"]
