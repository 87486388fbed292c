name: torchbss.experiments.baselines.oracles.mask
label: oracle_mask
oracle: true
options:
  kind: wiener # or ratio, binary
