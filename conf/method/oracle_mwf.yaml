name: torchbss.experiments.baselines.oracles.beamformer
label: oracle_mwf
oracle: true
options:
  kind: mwf
