# No separation: microphone 0.
name: torchbss.experiments.baselines.mixture
label: mixture
