"""Waveforms to talkers: the context, the estimate, the stages and the recipes that list them."""
