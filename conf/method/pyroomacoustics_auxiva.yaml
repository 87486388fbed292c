name: torchbss.experiments.baselines.pyroomacoustics.auxiva
label: pyroomacoustics_auxiva
n_iter: 50
