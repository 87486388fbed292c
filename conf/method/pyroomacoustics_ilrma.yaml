name: torchbss.experiments.baselines.pyroomacoustics.ilrma
label: pyroomacoustics_ilrma
n_iter: 50
