"""The commands: a transfer run, a ULMFiT run and prediction."""
