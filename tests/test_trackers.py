"""The rule, its settings, β and ε reach real trackers."""

import json

import pytest
import torch

from iwfit_hf import FineTuningConfig, WeightingConfig

from tests.tiny import fit

SETTINGS = {
    "weighting": WeightingConfig("soft_mixing", epsilon=0.25),
    "finetuning": FineTuningConfig(layerwise_lr_decay=0.5),
    "epochs": 3,
    "logging_strategy": "epoch",
}


def test_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    trainer = fit(tmp_path, report_to="tensorboard", **SETTINGS)
    [path] = tmp_path.rglob("events.out.tfevents.*")
    log = EventAccumulator(str(path)).Reload()
    parameters = json.loads(log.Tensors("args/text_summary")[0].tensor_proto.string_val[0])
    assert parameters["weighting_rule"] == "soft_mixing"
    assert parameters["finetuning_layerwise_lr_decay"] == 0.5
    assert [event.value for event in log.Scalars("train/mixing_beta")] == [1, 0.5, 0]
    assert [event.value for event in log.Scalars("train/epsilon")] == [0.25] * 3

    trainer.save_model()
    assert "to_dict" not in vars(torch.load(tmp_path / "training_args.bin", weights_only=False))


@pytest.mark.slow
def test_mlflow(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient

    fit(tmp_path, report_to="mlflow", **SETTINGS)
    client = MlflowClient()
    [run] = client.search_runs(["0"])
    assert run.data.params["weighting_rule"] == "soft_mixing"
    assert run.data.params["weighting_epsilon"] == "0.25"
    assert [entry.value for entry in client.get_metric_history(run.info.run_id, "mixing_beta")] == [1, 0.5, 0]
