name: torchbss.experiments.baselines.torchiva.auxiva
label: torchiva_auxiva
n_iter: 50
