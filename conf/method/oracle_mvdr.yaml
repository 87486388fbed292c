name: torchbss.experiments.baselines.oracles.beamformer
label: oracle_mvdr
oracle: true
options:
  kind: mvdr # or gev, wpd
