name: torchbss.experiments.baselines.torchiva.tiss
label: torchiva_tiss
n_iter: 50
options:
  n_taps: 5
  n_delay: 1
