"""Predicts rows, and scores the predictions: metrics, intervals, groups, calibration and the baseline."""
